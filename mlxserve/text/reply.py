"""Reads one sequence's tokens as a reply: characters, then stop strings, then thinking, answer and calls."""

import math
from dataclasses import dataclass
from typing import Literal

from mlxserve.core.request import Output, Request
from mlxserve.text.calls.harmony import Harmony
from mlxserve.text.calls.reader import CallReader
from mlxserve.text.calls.transcript import Ending
from mlxserve.text.codec import TextCodec
from mlxserve.text.detokenizer import Detokenizer
from mlxserve.text.grammar import ReplyShape
from mlxserve.text.parts import AnswerText, Part, ReasoningText
from mlxserve.text.reasoning import ReasoningSplitter
from mlxserve.text.stops import StopStrings
from mlxserve.text.thinking_tags import THINK

Finish = Literal["stop", "length", "tool_calls"]
# A stream cannot take a call back. About 16 tokens' wait lets a short one that is malformed be only text.
_HELD_CHARS = 64


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    shape: ReplyShape
    stop: tuple[str, ...] = ()
    keep_stop: bool = False
    skip_special_tokens: bool = True
    streamed: bool = False

    @property
    def held_chars(self) -> float:
        """How much of a call's arguments is read before the client hears of it."""
        if not self.streamed:
            return math.inf
        # Under a grammar no call is malformed.
        return 0 if self.shape.restricts_calls or self.shape.output else _HELD_CHARS


@dataclass(frozen=True, slots=True)
class Piece:
    """The text that one token released, which may include text of earlier tokens, or be none."""

    parts: tuple[Part, ...]
    finish_reason: Finish | None
    offset_chars: int
    """Where the token itself begins in the reply's unparsed text."""
    stop_string: str | None = None
    """The one that ended the reply."""

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, ReasoningText))

    @property
    def content(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, AnswerText))


class ReplyReader:
    def __init__(self, codec: TextCodec, request: Request, reply_format: ReplyFormat) -> None:
        shape = reply_format.shape
        hidden = codec.control_tokens if reply_format.skip_special_tokens else frozenset()
        self._calls = None
        if shape.call_format and (shape.callable_tools or isinstance(shape.call_format, Harmony)):
            self._calls = CallReader(
                shape.call_format, shape.callable_tools, codec.written_calls, reply_format.held_chars
            )
            hidden -= codec.call_tokens
        self._detokenizer = Detokenizer(codec.vocabulary, hidden, request.prompt)
        self._stops = StopStrings(reply_format.stop, reply_format.keep_stop)
        self._splitter = ReasoningSplitter(shape.thinking, shape.tags or THINK)
        # Gemma's and Mistral's tags are special tokens, which only the splitter may see.
        self._opening_token = self._closing_token = None
        if shape.tags:
            tokens = (codec.vocabulary.added.get(tag) for tag in (shape.tags.open, shape.tags.close))
            self._opening_token, self._closing_token = (
                t if t in codec.control_tokens else None for t in tokens
            )
        self._keep_stop = reply_format.keep_stop
        self._min_tokens = request.min_tokens
        self._read_tokens = 0
        self._read_chars = 0

    def read(self, output: Output) -> Piece:
        finish_reason: Finish | None = output.finish_reason
        offset_chars, calls = self._read_chars, self._calls
        shown = finish_reason != "stop" or self._keep_stop
        # Arguments must arrive whole, and some formats have special tokens inside a call.
        in_call = calls is not None and calls.transcript.in_call and finish_reason != "stop"
        if output.token == self._opening_token and not in_call:
            self._splitter.expect_block()
        is_tag = output.token in (self._opening_token, self._closing_token) and self._splitter.reads_tags
        text = self._detokenizer.push(output.token, show_hidden=in_call or is_tag) if shown else ""
        self._read_tokens += 1
        self._read_chars += len(text)
        text = self._stops.push(text, armed=self._read_tokens > self._min_tokens)
        if self._stops.matched:
            finish_reason = "stop"
        elif finish_reason:
            text += self._stops.flush()
        reasoning, answer = self._splitter.push(text, last=finish_reason is not None)
        parts: list[Part] = [ReasoningText(reasoning)] if reasoning else []
        if calls:
            parts += calls.push(answer, self._ending(finish_reason))
            if finish_reason == "stop" and calls.transcript.whole_calls:
                finish_reason = "tool_calls"
        elif answer:
            parts.append(AnswerText(answer))
        return Piece(tuple(parts), finish_reason, offset_chars, self._stops.matched)

    def _ending(self, finish_reason: Finish | None) -> Ending | None:
        if finish_reason == "stop":
            return Ending.STOP_STRING if self._stops.matched else Ending.TURN
        return Ending.LENGTH if finish_reason else None
