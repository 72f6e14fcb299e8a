"""Writes replies and errors in the format of Anthropic's Messages API."""

import uuid
from collections.abc import Iterator

from pydantic_core import from_json

from mlxserve.server.events import TokenEvent, Usage
from mlxserve.server.http.errors import ApiError, PromptTooLongError
from mlxserve.server.http.streaming import Json
from mlxserve.server.parsing.history import seal
from mlxserve.server.pipeline import NamedEventWriter
from mlxserve.text.parts import AnswerText, CallArguments, CallStart, ReasoningText, ReplyPart
from mlxserve.text.reply import ReplyPiece

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Two minutes, at the usual pace of keep-alives.
_PINGS_BEFORE_EMPTY_BLOCK = 12
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def anthropic_error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    fields: Json = {"type": kind, "message": str(error)}
    if isinstance(error, PromptTooLongError):  # clients recognise an overflow by its first words
        fields["message"] = (
            f"prompt is too long: {error.size} tokens > {error.max_model_len - 1} maximum. "
            f"This model's context is {error.max_model_len} tokens, reply included. {error.remedy}"
        )
    if error.param == "thread":
        # The SDK's tool runner asks for a thread first. At this code it goes on without one.
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields}


class MessageWriter(NamedEventWriter):
    """Builds a Message block by block, and yields the event for each step."""

    def __init__(self, model_name: str, usage: Usage, *, shows_thinking: bool, prefill_only: bool) -> None:
        self._id = f"msg_{uuid.uuid4().hex}"
        self._model_name = model_name
        self._usage = usage
        self._shows_thinking = shows_thinking
        self._prefill_only = prefill_only
        self._thinking_tokens = 0
        self._is_holding = False
        """The latest token released nothing, as within a call, which is sent only once it is whole."""
        self._pings_while_holding = 0
        self._content: list[Json] = []
        self._open: str | None = None
        """The type of the last block, while it may grow."""
        self._text = bytearray()
        self._ending: Json = dict.fromkeys(("stop_reason", "stop_sequence", "stop_details", "container"))

    def opening_events(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.reply()}

    def token_events(self, event: TokenEvent) -> Iterator[Json]:
        piece = ReplyPiece((), "length", 0) if self._prefill_only else event.piece
        self._thinking_tokens += bool(piece.reasoning)
        self._is_holding = not piece.parts
        for part in piece.parts:
            self._pings_while_holding = 0
            yield from self._add(part)
        if piece.finish_reason:
            yield from self._close_block()
            self._ending["stop_reason"] = _STOP_REASONS[piece.finish_reason]
            if piece.finish_reason == "stop" and piece.stop_string:
                self._ending |= {"stop_reason": "stop_sequence", "stop_sequence": piece.stop_string}
            yield {"type": "message_delta", "delta": self._ending, "usage": self._usage_json()}
            yield {"type": "message_stop"}

    def keep_alive_events(self) -> Iterator[Json]:
        """Yield a ping, and in long work an empty delta too.

        Claude Code gives up after ten minutes or so of only pings.
        """
        yield {"type": "ping"}
        self._pings_while_holding += self._is_holding
        if self._open == "thinking":
            yield self._delta("thinking_delta", thinking="")
        elif self._pings_while_holding > _PINGS_BEFORE_EMPTY_BLOCK:
            yield from self._add(AnswerText(""))

    def failure_events(self, error: ApiError) -> Iterator[Json]:
        yield anthropic_error_body(error)

    def reply(self) -> Json:
        unknown = dict.fromkeys(("cache_creation", "inference_geo", "service_tier"))
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._model_name}
        return head | {"content": self._content, **self._ending, "usage": self._usage_json() | unknown}

    def _add(self, part: ReplyPart) -> Iterator[Json]:
        match part:
            case CallStart():
                call = {"id": part.id, "name": part.name, "input": {}, "caller": {"type": "direct"}}
                yield from self._open_block({"type": "tool_use", **call})
                return
            case CallArguments():
                yield self._delta("input_json_delta", partial_json=part.text)
            case AnswerText():
                if self._open != "text":
                    yield from self._open_block({"type": "text", "text": "", "citations": None})
                yield self._delta("text_delta", text=part.text)
            case ReasoningText():
                if self._open != "thinking":
                    yield from self._open_block({"type": "thinking", "thinking": "", "signature": ""})
                if self._shows_thinking:
                    yield self._delta("thinking_delta", thinking=part.text)
        self._text += part.text.encode()

    def _open_block(self, block: Json) -> Iterator[Json]:
        yield from self._close_block()
        self._content.append(block)
        self._open, self._text = block["type"], bytearray()
        yield self._block_event("start", content_block=block)

    def _close_block(self) -> Iterator[Json]:
        if self._open is None:
            return
        block, text = self._content[-1], self._text.decode()
        if self._open == "text":
            block["text"] = text
        elif self._open == "tool_use":
            block["input"] = from_json(text)
        else:
            # Thinking that is not shown travels in the signature, so that the next prompt has it.
            block["thinking"], hidden = (text, "") if self._shows_thinking else ("", text)
            block["signature"] = seal(hidden)
            yield self._delta("signature_delta", signature=block["signature"])
        self._open = None
        yield self._block_event("stop")

    def _delta(self, kind: str, **fields: str) -> Json:
        return self._block_event("delta", delta={"type": kind, **fields})

    def _block_event(self, step: str, **fields: Json) -> Json:
        return {"type": f"content_block_{step}", "index": len(self._content) - 1, **fields}

    def _usage_json(self) -> Json:
        # Unlike OpenAI's, this count of input leaves out what was cached.
        return {
            "input_tokens": self._usage.prompt_tokens - self._usage.cached_tokens,
            "cache_read_input_tokens": self._usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": 0 if self._prefill_only else self._usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self._thinking_tokens},
            "server_tool_use": None,
        }
