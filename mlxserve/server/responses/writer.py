"""Writes replies in the format of OpenAI's Responses API: each item of the output, and then the whole."""

import itertools
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping

from mlxserve.server.events import TokenEvent, Usage
from mlxserve.server.http.errors import ApiError
from mlxserve.server.http.streaming import Json
from mlxserve.server.openai.writer import openai_error_body
from mlxserve.server.parsing.history import seal
from mlxserve.server.parsing.tools import custom_input
from mlxserve.server.pipeline import NamedEventWriter
from mlxserve.server.responses.request import ResponseRequest
from mlxserve.server.responses.tools import OfferedTool
from mlxserve.text.parts import AnswerText, CallStart, ReasoningText, ReplyPart
from mlxserve.text.tools import Tool

_KEY_CHARS = 32
# Parsing all of a long input at every token would take quadratic time, on the event loop.
_GROWTH_BETWEEN_PARSES = 1.01


def response_id_of(item_id: str) -> str:
    """Return the id of an item's response. The item's id holds it, so the store needs no index of items."""
    return f"resp_{item_id.partition('_')[2][:_KEY_CHARS]}"


class OutputItem(ABC):
    """Builds one item of the output. Its events lack the item's id and index, which the writer adds."""

    id_prefix: str

    def __init__(self, fields: Json) -> None:
        self.json = fields | {"status": "in_progress"}
        self._text = bytearray()

    def opening(self) -> Iterator[Json]:
        return iter(())

    def add(self, text: str) -> Iterator[Json]:
        self._text += text.encode()
        yield self._delta(text)

    def closing(self) -> Iterator[Json]:
        return self._done(self._text.decode())

    @abstractmethod
    def _delta(self, text: str) -> Json: ...

    @abstractmethod
    def _done(self, text: str) -> Iterator[Json]: ...


class _TextItem(OutputItem):
    """An item that holds a list with one part."""

    _list, _part_event, _text_event = "content", "content_part", "output_text"

    def __init__(self, fields: Json, part: Json) -> None:
        super().__init__(fields)
        self._part = part | {"text": ""}
        self._extras: Json = {"logprobs": []} if "logprobs" in part else {}

    def opening(self) -> Iterator[Json]:
        self.json[self._list] = [self._part]
        yield self._event(f"{self._part_event}.added", part=self._part)

    def _delta(self, text: str) -> Json:
        return self._event(f"{self._text_event}.delta", delta=text, **self._extras)

    def _done(self, text: str) -> Iterator[Json]:
        self._part["text"] = text
        yield self._event(f"{self._text_event}.done", text=text, **self._extras)
        yield self._event(f"{self._part_event}.done", part=self._part)

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"response.{name}", f"{self._list}_index": 0, **fields}


class MessageItem(_TextItem):
    """The text of the answer."""

    id_prefix = "msg"

    def __init__(self) -> None:
        part = {"type": "output_text", "annotations": [], "logprobs": []}
        super().__init__({"type": "message", "role": "assistant", "content": []}, part)


class ReasoningItem(_TextItem):
    """The thinking. Clients that ask for a summary show nothing else, so they get it as the summary."""

    id_prefix = "rs"

    def __init__(self, *, as_summary: bool, is_sealed: bool) -> None:
        part = {"type": "summary_text" if as_summary else "reasoning_text"}
        super().__init__({"type": "reasoning", "summary": [], "content": []}, part)
        self._is_sealed = is_sealed
        self._text_event = "reasoning_summary_text" if as_summary else "reasoning_text"
        if as_summary:
            self._list, self._part_event = "summary", "reasoning_summary_part"

    def _done(self, text: str) -> Iterator[Json]:
        if self._is_sealed:
            self.json["encrypted_content"] = seal(text)
        return super()._done(text)


class CallItem(OutputItem):
    """A call of a tool."""

    def __init__(self, fields: Json, call_id: str, offer: OfferedTool) -> None:
        namespace = {"namespace": offer.namespace} if offer.namespace else {}
        super().__init__(fields | {"call_id": call_id, "name": offer.name} | namespace)
        self._arguments = bytearray()

    @property
    def is_whole(self) -> bool:
        try:
            json.loads(self._arguments.decode(), parse_int=str)
        except ValueError:
            return False
        return True


class FunctionCallItem(CallItem):
    """A call whose arguments stream as JSON text."""

    id_prefix = "fc"

    def __init__(self, call_id: str, offer: OfferedTool) -> None:
        super().__init__({"type": "function_call", "arguments": ""}, call_id, offer)

    def add(self, text: str) -> Iterator[Json]:
        self._arguments += text.encode()
        return super().add(text)

    def _delta(self, text: str) -> Json:
        return {"type": "response.function_call_arguments.delta", "delta": text}

    def _done(self, text: str) -> Iterator[Json]:
        self.json["arguments"] = text
        yield {"type": "response.function_call_arguments.done", "name": self.json["name"], "arguments": text}


class CustomCallItem(CallItem):
    """Streams the one string in the model's arguments."""

    id_prefix = "ctc"

    def __init__(self, call_id: str, offer: OfferedTool) -> None:
        super().__init__({"type": "custom_tool_call", "input": ""}, call_id, offer)
        self._chars = self._parsed_chars = self._sent_chars = 0

    def add(self, text: str) -> Iterator[Json]:
        self._arguments += text.encode()
        self._chars += len(text)
        if self._chars >= self._parsed_chars * _GROWTH_BETWEEN_PARSES:
            yield from self._send_news()

    def _send_news(self) -> Iterator[Json]:
        self._parsed_chars = self._chars
        if news := (custom_input(self._arguments.decode()) or "")[self._sent_chars :]:
            self._sent_chars += len(news)
            yield from super().add(news)

    def closing(self) -> Iterator[Json]:
        yield from self._send_news()
        arguments = self._arguments.decode()
        if not self._sent_chars and arguments and custom_input(arguments) is None:
            # The model made up other arguments. The tool's complaint about them will tell it so.
            yield from super().add(arguments)
        yield from super().closing()

    def _delta(self, text: str) -> Json:
        return {"type": "response.custom_tool_call_input.delta", "delta": text}

    def _done(self, text: str) -> Iterator[Json]:
        self.json["input"] = text
        yield {"type": "response.custom_tool_call_input.done", "input": text}


class ResponseWriter(NamedEventWriter):
    """Builds a Response item by item, and yields the event for each step."""

    def __init__(
        self,
        request: ResponseRequest,
        offers: Mapping[str, OfferedTool],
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
        """Repeat `in_progress`. Codex's timer ignores comments, and other clients refuse unknown events."""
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

    def _add(self, part: ReplyPart) -> Iterator[Json]:
        if isinstance(part, CallStart):
            offer = self._offers.get(part.name) or OfferedTool(Tool(part.name), part.name)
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
        """Drop a call that was cut off. Clients run any call in the output, whatever its status."""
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
