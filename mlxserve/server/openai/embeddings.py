"""Serves POST /v1/embeddings."""

import base64
import itertools
import math
import time
from array import array
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field
from starlette.requests import Request
from starlette.responses import Response

from mlxserve.core.errors import RequestFailedError
from mlxserve.core.request import Origin, packed
from mlxserve.core.request import Request as EngineRequest
from mlxserve.core.status import EngineInfo
from mlxserve.server.events import interleave
from mlxserve.server.http.errors import ApiError, PromptTooLongError
from mlxserve.server.http.streaming import json_response, until_disconnect
from mlxserve.server.job import stamped
from mlxserve.server.job_memory import REQUEST_BYTES, SEQUENCE_BYTES, WRITING_BYTES, hold, retained_bytes
from mlxserve.server.memory import reservation_of
from mlxserve.server.model import ModelVersion, received
from mlxserve.server.monitoring.record import RequestRecord, record_of
from mlxserve.server.parsing.body import RequestFields, parse_body
from mlxserve.server.parsing.known_fields import EMBEDDING_FIELDS, FieldTable
from mlxserve.server.parsing.options import CacheSalt, Integer, Priority
from mlxserve.server.parsing.prompts import MAX_COUNTED_CHARS, check_token_ids, refuse_if_huge
from mlxserve.supervisor.request_state import queued_bytes
from mlxserve.text.codec import TextCodec

MAX_INPUTS = 2048
# A large batch joins the queue a little at a time, so that it neither fills it nor holds much in the engine.
_INPUTS_AT_ONCE = 32
# On its way from the engine, a state is also in the buffers at both ends of the socket.
_STATE_COPIES = 5
_ARRAY_BYTES = 128
# A vector is written as a list of Python's floats and then as digits.
_WRITTEN_VALUE_BYTES = 100
_REMEDY = "To need less, send fewer or shorter inputs at once, or lower dimensions."
# Of a text that is to be truncated, only so many characters for each token that stays are tokenised.
_LONGEST_TOKEN_CHARS = 256


def _inputs(value: Any) -> Any:
    def is_tokens(part: Any) -> bool:
        return isinstance(part, list) and all(type(token) is int for token in part)

    inputs = [value] if isinstance(value, str) or (value and is_tokens(value)) else value
    if not isinstance(inputs, list) or not all(isinstance(each, str) or is_tokens(each) for each in inputs):
        raise ValueError("Input should be a text, a list of token ids, or a list of either")
    return inputs


class EmbeddingOptions(RequestFields):
    """The fields of a request for embeddings."""

    known: ClassVar[FieldTable] = EMBEDDING_FIELDS

    input: Annotated[list[Any], Field(min_length=1, max_length=MAX_INPUTS), BeforeValidator(_inputs)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = Field(None, ge=1)
    add_special_tokens: bool = True
    cache_salt: CacheSalt = ""
    priority: Priority = 0
    normalize: bool | None = None
    """None leaves it to the model's files."""
    truncate_prompt_tokens: Integer | None = Field(None, ge=-1)
    """The most tokens of an input that are kept. -1 keeps as many as the model takes."""
    truncation_side: Literal["left", "right"] = "right"
    """The end that is cut off."""


@dataclass(frozen=True)
class _ParsedEmbeddings:
    """A checked request, without its texts."""

    requests: Sequence[EngineRequest]
    dimensions: int
    normalizes: bool
    as_base64: bool
    queue_bytes: int

    @property
    def reply_bytes(self) -> int:
        vectors_bytes = len(self.requests) * (_ARRAY_BYTES + 4 * self.dimensions)
        return vectors_bytes + min(WRITING_BYTES, 16 * vectors_bytes) + self.dimensions * _WRITTEN_VALUE_BYTES


def _prepare(body: bytes, codec: TextCodec, info: EngineInfo, record: RequestRecord) -> _ParsedEmbeddings:
    options, embedding = parse_body(body, EmbeddingOptions), codec.assets.embedding
    if not info.embedding_size:
        message = "The compat runner, which serves this model, gives no embeddings. Use an embedding model."
        raise ApiError(message, param="model")
    if (options.dimensions or 0) > info.embedding_size:
        message = f"dimensions is {options.dimensions}, and this model has {info.embedding_size}. Lower it."
        raise ApiError(message, param="dimensions")
    # The engine needs one more position than the input has.
    limit_tokens = min(info.max_model_len - 1, embedding.max_tokens or info.max_model_len)
    requests = [
        EngineRequest(
            packed(_input_tokens(codec, options, index, limit_tokens)),
            max_tokens=1,
            embeds=True,
            cache_salt=options.cache_salt,
            origin=Origin(priority=options.priority),
        )
        for index in range(len(options.input))
    ]
    largest = sorted(map(queued_bytes, requests))[-_INPUTS_AT_ONCE:]
    open_bytes = sum(largest) + len(largest) * (SEQUENCE_BYTES + _STATE_COPIES * 4 * info.embedding_size)
    return _ParsedEmbeddings(
        stamped(requests, record),
        options.dimensions or info.embedding_size,
        embedding.normalizes if options.normalize is None else options.normalize,
        options.encoding_format == "base64",
        REQUEST_BYTES + retained_bytes(requests) + open_bytes,
    )


def _input_tokens(codec: TextCodec, options: EmbeddingOptions, index: int, limit: int) -> Sequence[int]:
    given, param = options.input[index], f"input[{index}]"
    tokens: Sequence[int]
    if (kept := options.truncate_prompt_tokens) is not None:
        tokens = _truncated(codec, options, given, limit if kept == -1 else min(kept, limit))
    elif isinstance(given, str):
        try:
            refuse_if_huge(codec, given, limit, param)
        except PromptTooLongError:
            raise _too_long(param, f"over {limit}", limit) from None
        tokens = codec.encode_packed(codec.assets.embedding.prompt + given, options.add_special_tokens)
    else:
        tokens = given
    if not tokens:
        raise ApiError(f"{param} is empty. Remove it, or give it some text.", param=param)
    if len(tokens) > limit:
        raise _too_long(param, str(len(tokens)), limit)
    if not isinstance(given, str):
        check_token_ids(codec, tokens, param)
    return tokens


def _too_long(param: str, size: str, limit_tokens: int) -> ApiError:
    """Return the error for an overlong input. Clients recognise it by OpenAI's first words."""
    message = (
        f"This model's maximum context length is {limit_tokens} tokens, but {param} has {size} tokens. "
        "Split it, or set truncate to true to embed only its beginning."
    )
    return ApiError(message, param=param, code="context_length_exceeded")


def _truncated(codec: TextCodec, options: EmbeddingOptions, given: str | list[int], count: int) -> list[int]:
    """Return at most `count` tokens of an input.

    What the model puts around a text stays, since its vector may be read from the closing token.
    """
    cuts_end = options.truncation_side == "right"
    if isinstance(given, str):
        read_chars = min(count * _LONGEST_TOKEN_CHARS, MAX_COUNTED_CHARS)
        text = given[:read_chars] if cuts_end else given[max(len(given) - read_chars, 0) :]
        tokens = codec.encode(codec.assets.embedding.prompt + text, options.add_special_tokens)
        head, tail = _added_counts(codec, options.add_special_tokens)
    else:
        tokens, head, tail = given, 0, 0
    if count <= head + tail:
        message = (
            f"truncate_prompt_tokens leaves no room for the input. Set it above {head + tail}, or to -1."
        )
        raise ApiError(message, param="truncate_prompt_tokens")
    excess = max(len(tokens) - count, 0)
    start = len(tokens) - tail - excess if cuts_end else head
    return tokens[:start] + tokens[start + excess :]


def _added_counts(codec: TextCodec, add_special_tokens: bool) -> tuple[int, int]:
    """Return how many tokens go before every text, with the model's default prompt, and how many after."""
    bare, wrapped = codec.encode("a", False), codec.encode("a", add_special_tokens)
    before = wrapped.index(bare[0])
    prompt_tokens = len(codec.encode(codec.assets.embedding.prompt, False))
    return before + prompt_tokens, len(wrapped) - before - len(bare)


async def _embed_all(
    request: Request, model: ModelVersion, batch: _ParsedEmbeddings, arrived_at: float
) -> list["array[float]"]:
    activity, at_once = request.app.state.metrics.activity, min(len(batch.requests), _INPUTS_AT_ONCE)
    model.engine.admit(at_once, record_of(request).client)
    await hold(reservation_of(request), "queue", batch.queue_bytes, _REMEDY)
    await hold(reservation_of(request), "reply", batch.reply_bytes, _REMEDY)

    async def embed(index: int, each: EngineRequest) -> AsyncGenerator[tuple[int, bytes], None]:
        with activity.follow(model.name, each) as trace:
            async with aclosing(model.engine.generate(each, arrived_at)) as outputs:
                async for output in outputs:
                    activity.note_token(trace, output)
                    trace.outcome = "stop"
                    yield index, output.embedding

    vectors = {}
    async with aclosing(interleave(itertools.starmap(embed, enumerate(batch.requests)), at_once)) as states:
        async for index, state in states:
            vectors[index] = _vector(state, batch)
    if len(vectors) < len(batch.requests):
        raise RequestFailedError("The engine gave no embedding for an input. Send the request again.")
    return [vectors[index] for index in range(len(vectors))]


def _vector(state: bytes, batch: _ParsedEmbeddings) -> "array[float]":
    """Return a state as the reply has it. It is cut before it is scaled, as for a model trained to be cut."""
    values = array("f", state)[: batch.dimensions]
    length = math.hypot(*values)
    if not values or not math.isfinite(length):
        raise RequestFailedError("The model gave no finite embedding. Try --dtype bfloat16.")
    return array("f", [value / length for value in values]) if batch.normalizes and length else values


async def embeddings(request: Request) -> Response:
    arrived_at, record = time.time(), record_of(request)
    async with received(request, exact_name=True) as (model, body):
        info = await until_disconnect(request.receive, model.engine.describe(arrived_at))
        batch = await body.in_thread(lambda data: _prepare(data, model.codec(), info, record))
    vectors = await until_disconnect(request.receive, _embed_all(request, model, batch, arrived_at))
    written = (base64.b64encode(each).decode() if batch.as_base64 else each.tolist() for each in vectors)
    data = ({"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(written))
    total_tokens = sum(len(each.prompt) for each in batch.requests)
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), total_tokens)
    return json_response({"object": "list", "data": data, "model": model.name, "usage": usage})
