"""Serves POST /v1/embeddings."""

import base64
import time
from array import array
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field
from starlette.requests import Request
from starlette.responses import Response

from mlxserve.core.request import Origin, packed
from mlxserve.core.request import Request as EngineRequest
from mlxserve.core.status import EngineInfo
from mlxserve.server.http.body_limits import Body
from mlxserve.server.http.errors import ApiError, PromptTooLongError
from mlxserve.server.http.streaming import json_response, until_disconnect
from mlxserve.server.model import ServedModel
from mlxserve.server.monitoring.record import RequestRecord, record_of
from mlxserve.server.parsing.body import RequestFields, parse_body
from mlxserve.server.parsing.known_fields import EMBEDDING_FIELDS, FieldTable
from mlxserve.server.parsing.options import CacheSalt, Integer, Priority
from mlxserve.server.parsing.prompts import MAX_COUNTED_CHARS, check_token_ids, refuse_if_huge
from mlxserve.server.pooled import PooledBatch
from mlxserve.server.registry import addressed, present_version
from mlxserve.text.codec import TextCodec

MAX_INPUTS = 2048
# Of a text that is to be truncated, only so many characters for each token that stays are tokenised.
LONGEST_TOKEN_CHARS = 256


def as_inputs(value: Any) -> Any:
    def is_tokens(part: Any) -> bool:
        return isinstance(part, list) and all(type(token) is int for token in part)

    inputs = [value] if isinstance(value, str) or (value and is_tokens(value)) else value
    if not isinstance(inputs, list) or not all(isinstance(each, str) or is_tokens(each) for each in inputs):
        raise ValueError("Input should be a text, a list of token ids, or a list of either")
    return inputs


class EmbeddingOptions(RequestFields):
    """The fields of a request for embeddings."""

    known: ClassVar[FieldTable] = EMBEDDING_FIELDS

    input: Annotated[list[Any], Field(min_length=1, max_length=MAX_INPUTS), BeforeValidator(as_inputs)]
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


def _batch(
    options: EmbeddingOptions, codec: TextCodec, info: EngineInfo, record: RequestRecord
) -> PooledBatch:
    embedding = codec.assets.embedding
    if not info.embedding_size:
        message = "The compat runner, which serves this model, gives no embeddings. Use an embedding model."
        raise ApiError(message, param="model")
    if (options.dimensions or 0) > info.embedding_size:
        message = f"dimensions is {options.dimensions}, and this model has {info.embedding_size}. Lower it."
        raise ApiError(message, param="dimensions")
    # A pool of KV needs one more position than the input has.
    limit_tokens = min(info.max_model_len - info.keeps_kv, embedding.max_tokens or info.max_model_len)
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
    normalizes = embedding.normalizes if options.normalize is None else options.normalize
    return PooledBatch(requests, info, record, options.dimensions or info.embedding_size, normalizes)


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
        tokens = codec.encode_packed(codec.assets.embedding.prepared(given), options.add_special_tokens)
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
        read_chars = min(count * LONGEST_TOKEN_CHARS, MAX_COUNTED_CHARS)
        text = given[:read_chars] if cuts_end else given[max(len(given) - read_chars, 0) :]
        tokens = codec.encode(codec.assets.embedding.prepared(text), options.add_special_tokens)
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


class Embeddings(NamedTuple):
    """Holds the answer to a request for embeddings, in any API."""

    vectors: list["array[float]"]
    tokens: int
    options: EmbeddingOptions
    """These are without the inputs."""


async def embed(
    request: Request, served: ServedModel, body: Body, parse: Callable[[bytes], EmbeddingOptions]
) -> Embeddings:
    arrived_at, record = time.time(), record_of(request)
    if "rerank" in served.describe().capabilities:
        raise ApiError(
            f"{served.name} is a reranker, and gives no embeddings. Use /v1/rerank.", param="model"
        )
    model = await present_version(request, served)
    info = await until_disconnect(request.receive, model.engine.describe(arrived_at))

    def prepare(data: bytes) -> tuple[PooledBatch, EmbeddingOptions]:
        options = parse(data)
        return _batch(options, model.codec(), info, record), options.model_copy(update={"input": []})

    batch, options = await body.in_thread(prepare)
    await body.release()
    vectors = await until_disconnect(request.receive, batch.run(request, model, arrived_at))
    return Embeddings(vectors, batch.tokens, options)


async def embeddings(request: Request) -> Response:
    async with addressed(request, exact_name=True) as (model, body):
        vectors, tokens, options = await embed(
            request, model, body, lambda data: parse_body(data, EmbeddingOptions)
        )
    as_base64 = options.encoding_format == "base64"
    written = (base64.b64encode(each).decode() if as_base64 else each.tolist() for each in vectors)
    data = ({"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(written))
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), tokens)
    return json_response({"object": "list", "data": data, "model": model.name, "usage": usage})
