"""Reads one sequence's tokens as a reply: characters, then thinking, answer and calls, then stop strings."""

import math
from dataclasses import dataclass
from typing import Literal

from mlxserve.core.request import Output, Request
from mlxserve.text.calls.reader import CallReader, UnclosedThinking
from mlxserve.text.calls.transcript import Ending
from mlxserve.text.codec import TextCodec
from mlxserve.text.grammar.reply_grammar import ReplyShape
from mlxserve.text.parts import AnswerText, CallStart, ReasoningText, ReplyPart
from mlxserve.text.prompt.call_text_cache import CallTextCache
from mlxserve.text.prompt.pieces import ByteCache
from mlxserve.text.reasoning import ReasoningSplitter
from mlxserve.text.stops import LineLimits, LineStops, StopStrings
from mlxserve.text.thinking_tags import THINK
from mlxserve.text.vocabulary import Detokenizer

Finish = Literal["stop", "length", "tool_calls"]
# A stream cannot take a call back. About 16 tokens' wait lets a short one that is malformed be only text.
_HELD_CHARS = 64


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """How the tokens of a reply are to be read."""

    shape: ReplyShape
    stop: tuple[str, ...] = ()
    keep_stop: bool = False
    skip_special_tokens: bool = True
    streamed: bool = False
    """The client may hear of a call before it is whole."""
    line_limits: LineLimits | None = None

    @property
    def held_chars(self) -> float:
        """How much of a call's arguments is read before the client hears of it."""
        if not self.streamed:
            return math.inf
        # Under a grammar no call is malformed.
        return 0 if self.shape.restricts_calls or self.shape.output else _HELD_CHARS


@dataclass(frozen=True, slots=True)
class ReplyPiece:
    """The text that one token released, which may include text of earlier tokens, or be none."""

    parts: tuple[ReplyPart, ...]
    finish_reason: Finish | None
    offset_chars: int
    """Where the token itself begins in the reply's unparsed text."""
    stop_string: str | None = None
    """The one that ended the reply."""
    broken_call: str | None = None
    """The tool of a call that the client has heard of, and that cannot become whole. The reply must fail."""

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, ReasoningText))

    @property
    def content(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, AnswerText))


class ReplyReader:
    """Turns each token of one sequence into a `ReplyPiece`."""

    def __init__(
        self, codec: TextCodec, request: Request, reply_format: ReplyFormat, cache_scope: str = ""
    ) -> None:
        shape = reply_format.shape
        # Under a format, a special token is either markup or text that the format has counted.
        hides = reply_format.skip_special_tokens and not shape.output
        hidden = codec.control_tokens if hides else frozenset()
        self._splitter = ReasoningSplitter(shape.thinking, shape.tags or THINK)
        self._calls = self._unclosed = None
        call_format, tools = shape.call_format, shape.callable_tools
        if call_format and (tools or call_format.wraps_reply):
            written = CallTextCache(codec.call_cache, cache_scope)
            self._calls = CallReader(
                call_format, tools, written, reply_format.held_chars, shape.output is not None
            )
            self._unclosed = UnclosedThinking(
                self._splitter,
                call_format.openers,
                lambda: CallReader(call_format, tools, CallTextCache(ByteCache(limit_bytes=0)), math.inf),
            )
            hidden -= codec.call_tokens
        self._detokenizer = Detokenizer(codec.vocabulary, hidden, request.prompt)
        stops, limits = (reply_format.stop, reply_format.keep_stop), reply_format.line_limits
        self._stops = LineStops(*stops, limits) if limits else StopStrings(*stops)
        # Gemma's and Mistral's tags are special tokens, which only the splitter may see.
        self._opening_token = self._closing_token = None
        if shape.tags and not shape.output:
            tokens = (codec.vocabulary.added.get(tag) for tag in (shape.tags.open, shape.tags.close))
            self._opening_token, self._closing_token = (
                t if t in codec.control_tokens else None for t in tokens
            )
        self._end_tokens = codec.end_tokens
        self._keep_stop = reply_format.keep_stop
        self._min_tokens = request.min_tokens
        self._read_tokens = 0
        self._read_chars = 0
        self._has_call = False

    def read(self, output: Output) -> ReplyPiece:
        offset_chars, ending = self._read_chars, self._ending(output)
        parts = self._parse(self._text_of(output), ending)
        parts = self._until_stop(parts, is_last=ending is not None)
        self._has_call |= any(isinstance(part, CallStart) for part in parts)
        finish_reason: Finish | None = "stop" if self._stops.matched else output.finish_reason
        if finish_reason == "stop" and self._has_call:
            finish_reason = "tool_calls"
        broken_call = self._calls.transcript.broken_call if self._calls else None
        return ReplyPiece(tuple(parts), finish_reason, offset_chars, self._stops.matched, broken_call)

    def _ending(self, output: Output) -> Ending | None:
        if output.finish_reason == "stop":
            return Ending.TURN if output.token in self._end_tokens else Ending.STOP_TOKEN
        return Ending.LENGTH if output.finish_reason else None

    def _text_of(self, output: Output) -> str:
        self._read_tokens += 1
        is_stop = output.finish_reason == "stop"
        if is_stop and not self._keep_stop:
            return ""
        # Arguments must arrive whole, and some formats have special tokens inside a call.
        in_call = not is_stop and self._is_in_call()
        if output.token == self._opening_token and not in_call:
            self._splitter.expect_block()
        is_tag = output.token in (self._opening_token, self._closing_token) and self._splitter.reads_tags
        text = self._detokenizer.push(output.token, show_hidden=in_call or is_tag)
        self._read_chars += len(text)
        return text

    def _is_in_call(self) -> bool:
        return bool(
            self._calls and self._unclosed and (self._calls.transcript.in_call or self._unclosed.in_call)
        )

    def _parse(self, text: str, ending: Ending | None) -> list[ReplyPart]:
        parts: list[ReplyPart]
        if self._calls and self._unclosed:
            reasoning, answer = self._unclosed.push(text, ending)
            parts = self._calls.push(answer, ending)
        else:
            reasoning, answer = self._splitter.push(text, last=ending is not None)
            parts = [AnswerText(answer)] if answer else []
        return [ReasoningText(reasoning), *parts] if reasoning else parts

    def _until_stop(self, parts: list[ReplyPart], is_last: bool) -> list[ReplyPart]:
        """Cut the parts at a stop string in the answer. In thinking or a call, one would lose the reply."""
        kept: list[ReplyPart] = []
        for part in parts:
            is_answer = isinstance(part, AnswerText)
            if isinstance(part, AnswerText):
                text = self._stops.push(part.text, armed=self._read_tokens > self._min_tokens)
            else:
                text = self._stops.flush()
            if text:
                kept.append(AnswerText(text))
            if self._stops.matched:
                return kept
            if not is_answer:
                kept.append(part)
        if is_last and (text := self._stops.flush()):
            kept.append(AnswerText(text))
        return kept
