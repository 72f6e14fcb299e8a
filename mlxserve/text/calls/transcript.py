"""Where a call format writes down what it reads."""

import secrets
from collections.abc import Mapping, Sequence
from enum import Enum, auto

from mlxserve.text.calls.json_text import JsonText
from mlxserve.text.calls.scanner import MalformedError, Reading, Scanner
from mlxserve.text.parts import AnswerText, CallArguments, CallStart, Part, ReasoningText
from mlxserve.text.tools import Tool
from mlxserve.text.written import WrittenCalls


class Ending(Enum):
    TURN = auto()
    """The model itself ended the reply."""
    STOP_STRING = auto()
    LENGTH = auto()


class Transcript:
    """A call is held back until it is announced. One that fails before that leaves no trace but its text."""

    def __init__(
        self, tools: Sequence[Tool], written: WrittenCalls, gap: str | None, held_chars: float
    ) -> None:
        """A call is announced once it is whole, or its arguments are longer than `held_chars`."""
        self.scanner = Scanner()
        self.tools = {tool.name: tool for tool in tools}
        self.ending: Ending | None = None
        self.whole_calls = 0
        self.in_call = False
        self._written = written
        self._gap = gap
        self._held_chars = held_chars
        self._parts: list[Part] = []
        self._space = ""
        self._has_text = self._after_call = False
        self._started_calls = 0
        self._forget_call()

    def _forget_call(self) -> None:
        self._call: CallStart | None = None
        self._announced = False
        self._arguments: list[str] = []
        self._argument_chars = 0
        self._layout: tuple[str, bool] | None = None
        """`_space` and `_after_call` as they were before the call was announced."""

    def drain(self) -> list[Part]:
        parts, self._parts = self._parts, []
        return parts

    def reasoning(self, text: str) -> None:
        if text:
            self._parts.append(ReasoningText(text))

    def text(self, text: str) -> None:
        """Whitespace waits for what follows it, because around calls it is only layout."""
        text = self._space + text
        shown = text.rstrip()
        self._space = text[len(shown) :]
        if shown:
            self._parts.append(
                AnswerText(shown.lstrip() if self._after_call and not self._has_text else shown)
            )
            self._has_text, self._after_call = True, False

    def end(self) -> None:
        if self._space and not self._after_call:
            self._parts.append(AnswerText(self._space))

    def name(self, name: str, own_id: str = "") -> None:
        """The id ends in the model's `own_id`, so that a template can be given that back."""
        if name not in self.tools:
            raise MalformedError
        self._call = CallStart(self._started_calls, f"call_{secrets.token_hex(12)}{own_id}", name)

    def arguments(self, text: str) -> None:
        if not text:
            return
        self._arguments.append(text)
        self._argument_chars += len(text)
        if self._call and self._announced:
            self._parts.append(CallArguments(self._call.index, text))
        elif self._argument_chars > self._held_chars:
            self._announce()

    def json_arguments(self) -> Reading[None]:
        if not (yield from self.scanner.sees("{")):
            raise MalformedError
        yield from JsonText(self.scanner, self.arguments).value()

    def _announce(self) -> None:
        """From here on the call streams, and cannot be taken back. Does nothing while it has no name."""
        if self._announced or not self._call:
            return
        # What the template will not write again stays in the text, so that the prefix cache holds.
        kept = "" if self._gap is None else self._space.removesuffix(self._gap)
        if kept and self._has_text and not self._after_call:
            self._parts.append(AnswerText(kept))
            self._space = self._space.removeprefix(kept)
        self._layout = self._space, self._after_call
        self._space, self._after_call, self._announced = "", True, True
        self._started_calls += 1
        self._parts += [self._call, CallArguments(self._call.index, "".join(self._arguments))]

    def finish_call(self, values: Mapping[str, str] | None = None) -> None:
        """`values` are the arguments as the model spelled them, where that was not JSON."""
        if not self._call:
            raise MalformedError
        self._announce()
        self._written.remember(self._call.id, "".join(self._arguments), values)
        self.whole_calls += 1
        self._forget_call()
        self.scanner.mark()

    def attempt(self, calls: Reading[None]) -> Reading[None]:
        """Whatever `calls` takes and cannot read as a call is text."""
        self.scanner.mark()
        self.in_call = True
        try:
            yield from calls
        except MalformedError:
            if self._call and self._arguments and self.ending is Ending.LENGTH and self.scanner.exhausted:
                self._announce()
            else:
                # The text is the same whether or not the call was announced.
                self._space, self._after_call = self._layout or (self._space, self._after_call)
                self.text(self.scanner.mark())
            self._forget_call()
        self.in_call = False
