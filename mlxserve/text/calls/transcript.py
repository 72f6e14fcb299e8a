"""Collects what a call format reads in a reply, and decides when the client hears of a call.

Where a reply can be read in two ways, the formats take the one that runs no wrong or partial call.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from enum import Enum, auto

from mlxserve.text.calls.json_text import JsonText, invalid_ending
from mlxserve.text.calls.scanner import MalformedError, Parsing, Scanner
from mlxserve.text.calls.xml_values import argument_type
from mlxserve.text.parts import AnswerText, CallArguments, CallStart, ReasoningText, ReplyPart
from mlxserve.text.prompt.call_text_cache import CallTextCache
from mlxserve.text.tools import TOOL_NAME, Tool

_STRING_END = re.compile(r'"\s*(}|,\s*")')
_STRAY_CLOSERS = re.compile(r"[\s\]},;]*")


class Ending(Enum):
    """Why a reply ended."""

    TURN = auto()
    """The model itself ended the reply."""
    STOP_TOKEN = auto()
    """A token at which the client asked to stop."""
    LENGTH = auto()


class Transcript:
    """The parts of one reply that a call format has read so far.

    A call is held back until it is announced. One that fails before that leaves no trace but its text.
    """

    def __init__(
        self,
        tools: Sequence[Tool],
        written: CallTextCache,
        held_chars: float,
        *,
        openers: Sequence[str],
        tags: Sequence[str],
        has_closer: bool,
        gap: str | None,
        has_output: bool,
    ) -> None:
        """A call is announced once it is whole, or its arguments are longer than `held_chars`."""
        self.scanner = Scanner()
        self.tools = {tool.name: tool for tool in tools}
        self.openers = openers
        self.has_closer = has_closer
        """The format has a tag that closes a call."""
        self.has_output = has_output
        """The answer is held to a format, so any markup in it is its own text."""
        self.ending: Ending | None = None
        self.broken_call: str | None = None
        """The tool's name, if a call was announced and then turned out not to be one."""
        self.whole_calls = 0
        self.leading_calls_chars = 0
        """Where the calls end that came before any text, a malformed one included."""
        self.in_call = False
        self.has_body = False
        """More than a mention of an opener was read, so what follows may be the text of an argument."""
        self._takes_any_name = False
        self._written = written
        self._markup = (*openers, *tags)
        self._gap = gap
        self._held_chars = held_chars
        self._parts: list[ReplyPart] = []
        self._space: list[str] = []
        self._has_text = self._after_call = False
        self._started_calls = 0
        self._forget_call()

    def _forget_call(self) -> None:
        self._call: CallStart | None = None
        self._announced = False
        self._arguments: list[str] = []
        self._argument_chars = 0
        self._unsent: list[str] = []

    def drain(self) -> list[ReplyPart]:
        parts, self._parts = self._parts, []
        return parts

    def reasoning(self, text: str) -> None:
        if text:
            self._parts.append(ReasoningText(text))

    def text(self, text: str) -> None:
        """Add to the answer.

        White space waits for what follows it, because around calls it is only layout.
        """
        if shown := text.rstrip():
            spaced = "".join(self._space) + shown
            self._space.clear()
            self._parts.append(
                AnswerText(spaced.lstrip() if self._after_call and not self._has_text else spaced)
            )
            self._has_text, self._after_call = True, False
        if space := text[len(shown) :]:
            self._space.append(space)

    def end(self) -> None:
        if self._space and not self._after_call:
            self._parts.append(AnswerText("".join(self._space)))

    @property
    def at_line_start(self) -> bool:
        """Whether no text stands on this line since the reply's start or its last call."""
        return not self._has_text or self._after_call or any("\n" in space for space in self._space)

    def tool(self, name: str) -> Tool:
        """Return the tool of this name. One that was not offered counts, so that the agent can object."""
        if not (TOOL_NAME.fullmatch(name) and (name in self.tools or (self.tools and self._takes_any_name))):
            raise MalformedError
        return self.tools.get(name) or Tool(name)

    def is_parameter(self, key: str) -> bool:
        """Return whether the tool being called has this argument. Before it is named, any tool counts."""
        tools = [self.tool(self._call.name)] if self._call else self.tools.values()
        return any(argument_type(tool.parameters, key, {}).types for tool in tools)

    def name(self, name: str, own_id: str = "") -> None:
        """Begin a call. Its id ends in the model's `own_id`, so that a template can be given that back."""
        self.tool(name)
        self._call = CallStart(self._started_calls, f"call_{secrets.token_hex(12)}{own_id}", name)

    def arguments(self, text: str) -> None:
        if not text:
            return
        self._arguments.append(text)
        self._argument_chars += len(text)
        self._unsent.append(text)
        if self._call and self._argument_chars > self._held_chars:
            # A brace may be the last one, and must wait until the call is known to be whole.
            self._send(self._call, "".join(self._unsent).removesuffix("}"))

    def json_arguments(self) -> Parsing[None]:
        if not (yield from self.scanner.sees("{")):
            raise MalformedError
        self.has_body = True
        yield from JsonText(self.scanner, self.arguments).value()

    def check_arguments_ended(self) -> Parsing[None]:
        """Raise MalformedError if the JSON only seemed to end, at a quote and a brace within a string.

        The rest of the string then comes before the format's next tag.
        """
        pieces: list[str] = []
        with self.scanner.looking_ahead():
            tag = yield from self.scanner.until(self._markup, pieces.append)
        rest = "".join(pieces)
        if not tag and self.ending is not Ending.TURN:
            yield from self.scanner.until((), len)
            raise MalformedError
        if _STRING_END.search(rest) or (tag and self.has_closer and not _STRAY_CLOSERS.fullmatch(rest)):
            raise MalformedError

    def _send(self, call: CallStart, text: str) -> None:
        """Announce the call if it is new, and send more arguments. From here on it cannot be taken back."""
        if not self._announced:
            # What the template will not write again stays in the text, so that the prefix cache holds.
            kept = "" if self._gap is None else "".join(self._space).removesuffix(self._gap)
            if kept and self._has_text and not self._after_call:
                self._parts.append(AnswerText(kept))
            self._space, self._after_call, self._announced = [], True, True
            self._started_calls += 1
            self._parts.append(call)
        if text:
            self._parts.append(CallArguments(call.index, text))
            self._unsent = ["".join(self._unsent)[len(text) :]]

    def finish_call(self, values: Mapping[str, str] | None = None) -> None:
        """End the call. `values` are the arguments as the model spelled them, where that was not JSON."""
        if not self._call:
            raise MalformedError
        self._send(self._call, "".join(self._unsent))
        self._written.remember(self._call.id, "".join(self._arguments), values)
        self.whole_calls += 1
        if not self._has_text:
            self.leading_calls_chars = self.scanner.position_chars
        self._forget_call()
        self.scanner.mark()

    def attempt(self, calls: Parsing[None], takes_any_name: bool) -> Parsing[str | None]:
        """Run the parser `calls`. What it cannot read as a call becomes text, unless it was announced.

        Return that text if it is the start of a malformed call, and not only a mention of an opener.
        """
        self.scanner.mark()
        self.in_call, self.has_body, self._takes_any_name = True, False, takes_any_name
        malformed = None
        try:
            yield from calls
        except MalformedError:
            taken = self.scanner.mark()
            if self.has_body:
                malformed = taken
                if not self._has_text:
                    self.leading_calls_chars = self.scanner.position_chars
            if not (self._call and self._announced):
                self.text(taken)
            elif self.ending is Ending.LENGTH and self.scanner.exhausted:
                sent = "".join(self._arguments).removesuffix("".join(self._unsent))
                self._parts.append(CallArguments(self._call.index, invalid_ending(sent)))
            else:
                self.broken_call = self._call.name
            self._forget_call()
        self.in_call = False
        return malformed
