"""Serves OpenAI's Responses API: POST /v1/responses, and GET and DELETE of a stored response."""

import bisect
import functools
from array import array
from collections.abc import Callable, Iterator
from dataclasses import replace

from pydantic_core import from_json, to_json
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from mlxserve.core.request import Request as EngineRequest
from mlxserve.core.units import format_size
from mlxserve.server.events import Generation, TokenEvent
from mlxserve.server.http.errors import ApiError, PromptTooLongError
from mlxserve.server.http.streaming import Json, bytes_response
from mlxserve.server.job import Job
from mlxserve.server.job_memory import WRITING_BYTES
from mlxserve.server.memory import reservation_of
from mlxserve.server.model import ModelVersion
from mlxserve.server.monitoring.record import record_of
from mlxserve.server.openai.writer import openai_error_body
from mlxserve.server.parsing.body import JsonSize, parse_json, read_fields
from mlxserve.server.parsing.history import leave_out_item
from mlxserve.server.pipeline import Api, respond
from mlxserve.server.registry import registry_of
from mlxserve.server.responses.items import AdditionalTools, InputItem, Reference, as_items
from mlxserve.server.responses.request import MAX_ITEMS, Input, ResponseRequest
from mlxserve.server.responses.store import MAX_STORED_BYTES, CachedTokens, ResponseStore, StoredResponse
from mlxserve.server.responses.tools import offers
from mlxserve.server.responses.writer import ResponseWriter, response_id_of
from mlxserve.server.turn import Turn, turn_job, turn_tokens
from mlxserve.server.workers import add_size, run_in_thread
from mlxserve.text import cancellation
from mlxserve.text.codec import TextCodec

# The part of the context that is freed for the reply, unless the request asks for a shorter one.
_REPLY_SHARE = 1 / 4

_ECHOED_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
_FOR_WRITING = ("include", "reasoning", "store")
# Deleting names a page for each token, in a set that the engine gets a copy of.
_KEY_BYTES = 320
_QUOTED_ID_CHARS = 80
_LOST_ITEM = "[A part of an earlier answer stood here, which the server no longer has.]"

_Lookup = Callable[[str], StoredResponse | None]


def truncated_job(turn: Turn, codec: TextCodec, max_model_len: int) -> Job:
    """Build the job of a turn, without as few of its first messages as will make it fit.

    The system prompt and the last message always stay, and a tool's result stays with its call.
    """
    try:
        return turn_job(turn, codec, max_model_len)
    except PromptTooLongError:
        messages = turn.conversation.messages
        head = messages[:1] if messages[0]["role"] == "system" else []
        starts = [
            i for i in range(len(head) + 1, len(messages)) if messages[i]["role"] in ("user", "assistant")
        ]
        if not starts:
            raise

    def starting_at(start: int) -> Turn:
        return replace(turn, conversation=replace(turn.conversation, messages=[*head, *messages[start:]]))

    reply_tokens = min(turn.max_tokens or max_model_len, max(int(max_model_len * _REPLY_SHARE), 1))

    def fits(start: int) -> bool:
        return len(turn_tokens(starting_at(start), codec)) + reply_tokens <= max_model_len

    # If none leaves that room, the shortest is taken, which may still fit.
    first_fitting = bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)
    return turn_job(starting_at(starts[first_fitting]), codec, max_model_len)


class _ParsedResponse:
    """A checked request. Of its input it keeps only the JSON that is to be stored."""

    def __init__(self, lookup: _Lookup, body: bytes, codec: TextCodec, max_model_len: int) -> None:
        data = parse_json(body)
        fields = read_fields(data, ResponseRequest)
        items, texts = _conversation(lookup, fields, data)
        added = [tool for item in items if isinstance(item, AdditionalTools) for tool in item.tools]
        self.offers = offers([*fields.tools, *added])
        make_job = truncated_job if fields.truncation == "auto" else turn_job
        self.job = make_job(
            fields.turn(items, self.offers, codec.defaults.system_prompt), codec, max_model_len
        )
        self.stream = fields.stream
        self.input_items = texts if fields.store else ()
        sampling = self.job.requests[0].sampling
        settings = fields.echo() | {name: getattr(sampling, name) for name in _ECHOED_SAMPLING}
        # A number such as 1e999 in a schema has been read as infinity, which an event could not hold.
        self.settings: Json = from_json(_as_json(settings))
        self.fields = ResponseRequest.model_construct(
            **{name: getattr(fields, name) for name in _FOR_WRITING}
        )


def _as_json(value: object) -> bytes:
    return to_json(value, inf_nan_mode="null")


def _conversation(
    lookup: _Lookup, fields: ResponseRequest, data: Json
) -> tuple[list[InputItem], tuple[bytes, ...]]:
    """Return all the items of a request, with those that the store has of it, and the JSON of each."""
    entries: list[tuple[InputItem | None, bytes]] = []
    if response_id := fields.previous_response_id:
        if not (stored := lookup(response_id)):
            raise _missing(response_id, param="previous_response_id", code="previous_response_not_found")
        entries += ((None, text) for text in stored.items)
    entries += (
        (None, _referred(lookup, item.id)) if isinstance(item, Reference) else (item, _as_json(raw))
        for item, raw in zip(fields.input, as_items(data["input"]) if fields.input else (), strict=True)
    )
    from_store = [text for item, text in entries if item is None]
    # A short request could otherwise name a long item without end.
    if len(entries) > MAX_ITEMS or sum(map(len, from_store)) > MAX_STORED_BYTES:
        message = (
            f"With its stored items, the input has over {MAX_ITEMS:,} items or "
            f"{format_size(MAX_STORED_BYTES)}. Send a shorter conversation as input."
        )
        raise ApiError(message, param="input")
    size = functools.reduce(JsonSize.plus, from_store, JsonSize())
    add_size(size.work_bytes)
    cancellation.reserve(size.memory_bytes)
    read = iter(read_fields({"input": list(map(parse_json, from_store))}, Input).input)
    return [item or next(read) for item, _ in entries], tuple(text for _, text in entries)


def _referred(lookup: _Lookup, item_id: str) -> bytes:
    stored = lookup(response_id_of(item_id))
    if stored and item_id in stored.output_items:
        return stored.output_items[item_id]
    leave_out_item("item_reference")  # as after a restart; the client will name it in every later request
    return _as_json({"role": "assistant", "content": _LOST_ITEM})


class _StoringWriter(ResponseWriter):
    """Stores the finished response with its tokens, since it must know the pages that it has left."""

    def __init__(self, request: Request, parsed: _ParsedResponse, generation: Generation) -> None:
        model, sequence = generation.model, generation.job.requests[0]
        self._reply = array("I")
        # A bound method would make a cycle, which keeps the conversation until the collector runs.
        keep = functools.partial(_store, request, model, parsed.input_items, sequence, self._reply)
        settings = parsed.settings | {"model": model.name}
        super().__init__(parsed.fields, parsed.offers, settings, generation.usage, keep)

    def token_events(self, event: TokenEvent) -> Iterator[Json]:
        self._reply.append(event.output.token)
        return super().token_events(event)


def _store(
    request: Request,
    model: ModelVersion,
    input_items: tuple[bytes, ...],
    sequence: EngineRequest,
    reply_tokens: "array[int]",
    response: Json,
) -> bool:
    store: ResponseStore = request.app.state.responses
    if not (info := model.engine.info):  # its files have just been replaced
        return False
    tokens = array("I", sequence.prompt) + reply_tokens
    cached = CachedTokens.of(model.name, sequence.cache_salt, info.page_tokens, tokens, sequence.tiles)
    output_items = {item["id"]: to_json(item) for item in response["output"]}
    entry = StoredResponse(to_json(response), input_items, output_items, cached)
    return store.put(record_of(request).cache_scope, response["id"], entry)


def _missing(name: str, *, param: str | None = None, code: str | None = None, status: int = 400) -> ApiError:
    message = (
        f"{name[:_QUOTED_ID_CHARS]!r} was not found. This server keeps only its latest responses, "
        "and only until it stops. Send the whole conversation as input."
    )
    return ApiError(message, param=param, code=code, status=status)


async def create_response(request: Request) -> Response:
    lookup = functools.partial(request.app.state.responses.get, record_of(request).cache_scope)
    parse = functools.partial(_ParsedResponse, lookup)
    return await respond(request, parse, functools.partial(_StoringWriter, request))


async def stored_response(request: Request) -> Response:
    store: ResponseStore = request.app.state.responses
    response_id = f"resp_{request.path_params['key']}"
    if request.query_params.get("stream", "false") != "false":
        message = "This server does not stream a stored response again. Leave out stream."
        raise ApiError(message, param="stream", code="unsupported_parameter")
    if request.method == "DELETE":
        return await _delete(request, response_id)
    if not (stored := store.get(record_of(request).cache_scope, response_id)):
        raise _missing(response_id, status=404)
    # The store may drop it while a slow client reads it.
    await reservation_of(request).hold("reply", len(stored.response) + WRITING_BYTES)
    return bytes_response(stored.response)


async def _delete(request: Request, response_id: str) -> Response:
    """Delete a response and its own pages of KV, from which its text could be recovered."""
    store: ResponseStore = request.app.state.responses
    cache_scope = record_of(request).cache_scope
    if stored := store.get(cache_scope, response_id):
        await reservation_of(request).hold("keys", _KEY_BYTES * len(stored.cached))
    if not (deleted := store.pop(cache_scope, response_id)):
        raise _missing(response_id, status=404)
    cached, others = deleted
    keys = await run_in_thread(request, len(cached), lambda: cached.keys_after(cached.kept_for(others)))
    # A model that has left the server has no pages in memory, and any other removes them from the disk.
    registry = registry_of(request)
    if model := registry.get(cached.model) or next(iter(registry), None):
        await model.engine.forget(keys)
    return JSONResponse({"id": response_id, "object": "response.deleted", "deleted": True})


RESPONSES_API = Api(
    [
        Route("/v1/responses", create_response, methods=["POST"]),
        Route("/v1/responses/resp_{key}", stored_response, methods=["GET", "DELETE"]),
    ],
    openai_error_body,
)
