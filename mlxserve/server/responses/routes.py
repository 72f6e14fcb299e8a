"""POST /v1/responses, and GET and DELETE of a stored one"""

import asyncio
import functools
from array import array
from collections.abc import Iterator, Sequence

from pydantic_core import from_json, to_json
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.server.body import parse_json, read_fields
from mlxserve.server.course import begin, reply
from mlxserve.server.errors import ApiError
from mlxserve.server.events import Event, Usage
from mlxserve.server.history import leave_out_item
from mlxserve.server.model import model_named
from mlxserve.server.responses.cached_pages import CachedTokens
from mlxserve.server.responses.items import AdditionalTools, Item, Reference, as_items
from mlxserve.server.responses.request import Input, ResponseRequest
from mlxserve.server.responses.store import MAX_STORED_BYTES, ResponseStore, Stored
from mlxserve.server.responses.tools import offers
from mlxserve.server.responses.truncation import truncated_job
from mlxserve.server.responses.writer import ResponseWriter, response_id_of
from mlxserve.server.transport import Json
from mlxserve.server.turn import turn_job
from mlxserve.text.codec import TextCodec

_ECHOED_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
_QUOTED_ID_CHARS = 80
_LOST_ITEM = "[A part of an earlier answer stood here, which the server no longer has.]"


class _Call:
    def __init__(self, store: ResponseStore, body: bytes, codec: TextCodec, max_model_len: int) -> None:
        self._store = store
        data = parse_json(body)
        self.fields = fields = read_fields(data, ResponseRequest)
        own_items = self._resolved(fields.input, as_items([] if data.get("input") is None else data["input"]))
        raw_items = [*self._earlier_items(), *own_items]
        items = read_fields({"input": raw_items}, Input).input
        added = [tool for item in items if isinstance(item, AdditionalTools) for tool in item.tools]
        self.offers = offers([*fields.tools, *added])
        make_job = truncated_job if fields.truncation == "auto" else turn_job
        self.job = make_job(
            fields.turn(items, self.offers, codec.defaults.system_prompt), codec, max_model_len
        )
        self._input_items = to_json(raw_items, inf_nan_mode="null") if fields.store else b""
        self._tokens = array("i", self.job.requests[0].prompt)
        sampling = self.job.requests[0].sampling
        settings = fields.echo() | {name: getattr(sampling, name) for name in _ECHOED_SAMPLING}
        # A number such as 1e999 in a schema has been read as infinity, which an event could not hold.
        self.settings: Json = from_json(to_json(settings, inf_nan_mode="null"))

    def note(self, event: Event) -> None:
        self._tokens.append(event.output.token)

    def keep(self, response: Json) -> bool:
        salt = self.job.requests[0].cache_salt
        cached = CachedTokens(response["model"], salt, self._tokens)
        return self._store.put(response["id"], Stored(to_json(response), self._input_items, cached))

    def _earlier_items(self) -> list[Json]:
        if not (response_id := self.fields.previous_response_id):
            return []
        if not (stored := self._store.get(response_id)):
            raise _missing(response_id, param="previous_response_id", code="previous_response_not_found")
        return [*from_json(stored.input_items), *from_json(stored.response)["output"]]

    def _resolved(self, items: Sequence[Item], raw_items: Sequence[Json]) -> Iterator[Json]:
        referred_bytes = 0
        for item, raw in zip(items, raw_items, strict=True):
            if not isinstance(item, Reference):
                yield raw
                continue
            found = []
            if stored := self._store.get(response_id_of(item.id)):
                # A short request could otherwise name a long item without end.
                if (referred_bytes := referred_bytes + len(stored.response)) > MAX_STORED_BYTES:
                    raise ApiError("The input refers to too many stored items. Shorten it.", param="input")
                found = [each for each in from_json(stored.response)["output"] if each["id"] == item.id]
            if not found:  # as after a restart; the client will name it in every later request
                leave_out_item("item_reference")
            yield from found or [{"role": "assistant", "content": _LOST_ITEM}]


class _NotingWriter(ResponseWriter):
    """Shows each token to the call first, since a stored response must know the pages that it has left."""

    def __init__(self, call: _Call, settings: Json, usage: Usage) -> None:
        super().__init__(call.fields, call.offers, settings, usage, call.keep)
        self._call = call

    def read(self, event: Event) -> Iterator[Json]:
        self._call.note(event)
        return super().read(event)


def _missing(name: str, *, param: str | None = None, code: str | None = None, status: int = 400) -> ApiError:
    message = (
        f"{name[:_QUOTED_ID_CHARS]!r} was not found. This server keeps only its latest responses, "
        "and only until it stops. Send the whole conversation as input."
    )
    return ApiError(message, param=param, code=code, status=status)


async def create_response(request: Request) -> Response:
    call, model, generation = await begin(request, functools.partial(_Call, request.app.state.responses))
    settings = call.settings | {"model": model.name}
    writer = _NotingWriter(call, settings, generation.usage)
    return await reply(request, generation, writer, stream=call.fields.stream)


async def stored_response(request: Request) -> Response:
    store: ResponseStore = request.app.state.responses
    response_id = f"resp_{request.path_params['key']}"
    if request.query_params.get("stream", "false") != "false":
        message = "This server does not stream a stored response again. Leave out stream."
        raise ApiError(message, param="stream", code="unsupported_parameter")
    if request.method == "DELETE":
        return await _delete(request, response_id)
    if not (stored := store.get(response_id)):
        raise _missing(response_id, status=404)
    return Response(stored.response, media_type="application/json")


async def _delete(request: Request, response_id: str) -> Response:
    """Also removes the response's own pages, from which its text could be recovered."""
    store: ResponseStore = request.app.state.responses
    if not (deleted := await asyncio.to_thread(store.pop, response_id)):
        raise _missing(response_id, status=404)
    cached, kept_tokens = deleted
    engine = model_named(request.app.state.models, cached.model).engine
    if engine.info:  # it stays once the model has loaded, as it did for this response
        await engine.forget(await asyncio.to_thread(cached.keys_after, kept_tokens, engine.info.page_tokens))
    return JSONResponse({"id": response_id, "object": "response.deleted", "deleted": True})
