"""Where a call format writes down what it reads."""

import secrets
from collections.abc import Mapping, Sequence

from mlxserve.text.calls.json_text import JsonText
from mlxserve.text.calls.scanner import MalformedError, Reading, Scanner
from mlxserve.text.parts import AnswerText, CallArguments, CallStart, Part, ReasoningText
from mlxserve.text.tools import Tool
from mlxserve.text.written import WrittenCalls


class Transcript:
    """A call is held back until it is announced. One that fails before that leaves no trace but its text."""

    def __init__(self, tools: Sequence[Tool], written: WrittenCalls, gap: str | None) -> None:
        self.scanner = Scanner()
        self.tools = {tool.name: tool for tool in tools}
        self.cut_off = False
        """The reply ran out of tokens."""
        self.whole_calls = 0
        self.in_call = False
        self._written = written
        self._gap = gap
        self._parts: list[Part] = []
        self._space = ""
        self._has_text = self._after_call = False
        self._started_calls = 0
        self._call: CallStart | None = None
        self._announced = False
        self._arguments: list[str] = []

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
        if not name:
            raise MalformedError
        self._call = CallStart(self._started_calls, f"call_{secrets.token_hex(12)}{own_id}", name)

    def arguments(self, text: str) -> None:
        if text:
            self._arguments.append(text)
            if self._call and self._announced:
                self._parts.append(CallArguments(self._call.index, text))

    def json_arguments(self) -> Reading[None]:
        if not (yield from self.scanner.sees("{")):
            raise MalformedError
        yield from JsonText(self.scanner, self.arguments, self.announce).value()

    def announce(self) -> None:
        """From here on the call streams, and cannot be taken back. Does nothing while it has no name."""
        if self._announced or not self._call:
            return
        if self._has_text and not self._after_call and self._gap is not None:
            # What the template will not write again stays in the text, so that the prefix cache holds.
            self._space = self._space.removesuffix(self._gap)
            self.end()
        self._space, self._after_call, self._announced = "", True, True
        self._started_calls += 1
        self._parts += [self._call, CallArguments(self._call.index, "".join(self._arguments))]

    def finish_call(self, values: Mapping[str, str] | None = None) -> None:
        """`values` are the arguments as the model spelled them, where that was not JSON."""
        if not self._call:
            raise MalformedError
        self.announce()
        self._written.remember(self._call.id, "".join(self._arguments), values)
        self.whole_calls += 1
        self._call, self._announced, self._arguments = None, False, []
        self.scanner.mark()

    def attempt(self, calls: Reading[None]) -> Reading[None]:
        """Whatever `calls` takes and cannot read as a call is text."""
        self.scanner.mark()
        self.in_call = True
        try:
            yield from calls
        except MalformedError:
            if not (self._announced and self.cut_off and self.scanner.exhausted):
                self.text(self.scanner.mark())
            self._call, self._announced, self._arguments = None, False, []
        self.in_call = False
