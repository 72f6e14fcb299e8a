"""The items of a response's output, each with the events that build it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator

from mlxserve.server.http.streaming import Json
from mlxserve.server.parsing.history import seal
from mlxserve.server.parsing.tools import custom_input
from mlxserve.server.responses.tools import Offer

# Parsing all of a long input at every token would take quadratic time, on the event loop.
_GROWTH_BETWEEN_PARSES = 1.01


class OutputItem(ABC):
    """Its events lack the item's id and index, which the writer adds."""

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
    id_prefix = "msg"

    def __init__(self) -> None:
        part = {"type": "output_text", "annotations": [], "logprobs": []}
        super().__init__({"type": "message", "role": "assistant", "content": []}, part)


class ReasoningItem(_TextItem):
    """Clients that ask for a summary show nothing else, so they get the thinking itself as one."""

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
    def __init__(self, fields: Json, call_id: str, offer: Offer) -> None:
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
    id_prefix = "fc"

    def __init__(self, call_id: str, offer: Offer) -> None:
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

    def __init__(self, call_id: str, offer: Offer) -> None:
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
