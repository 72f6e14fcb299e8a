"""Reads one sequence's tokens as a reply: characters, then stop strings, then thinking and answer."""

from dataclasses import dataclass
from typing import Literal

from mlxserve.core.request import Output, Request
from mlxserve.text.codec import TextCodec
from mlxserve.text.detokenizer import Detokenizer
from mlxserve.text.parts import AnswerText, Part, ReasoningText
from mlxserve.text.reasoning import ReasoningSplitter, Thinking
from mlxserve.text.stops import StopStrings

Finish = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    thinking: Thinking = Thinking.OFF
    stop: tuple[str, ...] = ()
    keep_stop: bool = False
    skip_special_tokens: bool = True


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
        hidden = codec.control_tokens if reply_format.skip_special_tokens else frozenset()
        self._detokenizer = Detokenizer(codec.vocabulary, hidden, request.prompt)
        self._stops = StopStrings(reply_format.stop, reply_format.keep_stop)
        self._splitter = ReasoningSplitter(reply_format.thinking)
        self._keep_stop = reply_format.keep_stop
        self._min_tokens = request.min_tokens
        self._read_tokens = 0
        self._read_chars = 0

    def read(self, output: Output) -> Piece:
        finish_reason, offset_chars = output.finish_reason, self._read_chars
        shown = finish_reason != "stop" or self._keep_stop
        text = self._detokenizer.push(output.token) if shown else ""
        self._read_tokens += 1
        self._read_chars += len(text)
        text = self._stops.push(text, armed=self._read_tokens > self._min_tokens)
        if self._stops.matched:
            finish_reason = "stop"
        elif finish_reason:
            text += self._stops.flush()
        reasoning, content = self._splitter.push(text, last=finish_reason is not None)
        parts: tuple[ReasoningText | AnswerText, ...] = (ReasoningText(reasoning), AnswerText(content))
        return Piece(
            tuple(part for part in parts if part.text), finish_reason, offset_chars, self._stops.matched
        )
