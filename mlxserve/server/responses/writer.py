"""Writes replies in the format of OpenAI's Responses API."""

import itertools
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping

from mlxserve.server.events import TokenEvent, Usage
from mlxserve.server.http.errors import ApiError
from mlxserve.server.http.streaming import Json
from mlxserve.server.openai.writer import openai_error_body
from mlxserve.server.pipeline import NamedEventWriter
from mlxserve.server.responses.output import (
    CallItem,
    CustomCallItem,
    FunctionCallItem,
    MessageItem,
    OutputItem,
    ReasoningItem,
)
from mlxserve.server.responses.request import ResponseRequest
from mlxserve.server.responses.tools import Offer
from mlxserve.text.parts import AnswerText, CallStart, Part, ReasoningText
from mlxserve.text.tools import Tool

_KEY_CHARS = 32


def response_id_of(item_id: str) -> str:
    """An item's id holds that of its response, so the store needs no index of items."""
    return f"resp_{item_id.partition('_')[2][:_KEY_CHARS]}"


class ResponseWriter(NamedEventWriter):
    """Builds a Response item by item, and yields the event for each step."""

    def __init__(
        self,
        request: ResponseRequest,
        offers: Mapping[str, Offer],
        settings: Json,
        usage: Usage,
        keep: Callable[[Json], bool],
    ) -> None:
        """`keep` stores the finished response before the client hears of it, and says whether it could."""
        self._request = request
        self._offers = offers
        self._usage = usage
        self._keep = keep
        self._key = uuid.uuid4().hex
        self._numbers = itertools.count()
        self._reasoning_tokens = 0
        self._open: OutputItem | None = None
        self._output: list[Json] = []
        self._response: Json = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            **settings,
        }

    def opening_events(self) -> Iterator[Json]:
        yield self._event("response.created", response=self._response)
        yield from self.keep_alive_events()

    def token_events(self, event: TokenEvent) -> Iterator[Json]:
        self._reasoning_tokens += bool(event.piece.reasoning)
        for part in event.piece.parts:
            yield from self._add(part)
        if event.piece.finish_reason:
            yield from self._finish("incomplete" if event.piece.finish_reason == "length" else "completed")

    def keep_alive_events(self) -> Iterator[Json]:
        """Codex's timer ignores comments, and clients that check events refuse a type that they lack."""
        yield self._event("response.in_progress", response=self._response)

    def failure_events(self, error: ApiError) -> Iterator[Json]:
        self._drop_unfinished_call()
        # OpenAI's SDKs raise only at an event with the key "error", and Codex reads only response.failed.
        yield self._event(
            "error", code=error.code, message=str(error), param=error.param, **openai_error_body(error)
        )
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        yield self._event("response.failed", response=self._response)

    def reply(self) -> Json:
        return self._response

    def _add(self, part: Part) -> Iterator[Json]:
        if isinstance(part, CallStart):
            offer = self._offers.get(part.name) or Offer(Tool(part.name), part.name)
            yield from self._open_item(
                (CustomCallItem if offer.is_custom else FunctionCallItem)(part.id, offer)
            )
            return
        if isinstance(part, AnswerText) and not isinstance(self._open, MessageItem):
            yield from self._open_item(MessageItem())
        elif isinstance(part, ReasoningText) and not isinstance(self._open, ReasoningItem):
            is_sealed = "reasoning.encrypted_content" in self._request.include
            yield from self._open_item(
                ReasoningItem(as_summary=bool(self._request.summary), is_sealed=is_sealed)
            )
        assert self._open is not None
        yield from self._placed(self._open.add(part.text))

    def _open_item(self, item: OutputItem) -> Iterator[Json]:
        yield from self._close_item("completed")
        index = len(self._output)
        item.json["id"] = f"{item.id_prefix}_{self._key}{index:x}"
        self._open = item
        self._output.append(item.json)
        yield self._event("response.output_item.added", output_index=index, item=item.json)
        yield from self._placed(item.opening())

    def _close_item(self, status: str) -> Iterator[Json]:
        if item := self._open:
            yield from self._placed(item.closing())
            item.json["status"] = "completed" if isinstance(item, CallItem) else status
            yield self._event("response.output_item.done", output_index=len(self._output) - 1, item=item.json)

    def _drop_unfinished_call(self) -> None:
        """Clients run any call that is reported done or is in the output, whatever its status."""
        if isinstance(self._open, CallItem) and not self._open.is_whole:
            self._open = None
            self._output.pop()

    def _finish(self, status: str) -> Iterator[Json]:
        if not self._output:
            yield from self._open_item(MessageItem())
        self._drop_unfinished_call()
        yield from self._close_item(status)
        self._response |= {"status": status, "usage": self._usage_json()}
        if status == "completed":
            self._response["completed_at"] = int(time.time())
        else:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._response["store"] = self._request.store and self._keep(self._response)
        yield self._event(f"response.{status}", response=self._response)

    def _placed(self, events: Iterable[Json]) -> Iterator[Json]:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        return (self._event(event["type"], **event, **place) for event in events)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": name, "sequence_number": next(self._numbers), **fields}

    def _usage_json(self) -> Json:
        return {
            "input_tokens": self._usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self._usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": self._usage.prompt_tokens + self._usage.completion_tokens,
        }
