"""POST /v1/embeddings"""

import asyncio
import base64
import math
import time
from array import array
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.core import request as engine
from mlxserve.core.errors import RequestFailedError
from mlxserve.core.status import EngineInfo
from mlxserve.server.activity import Activity
from mlxserve.server.body import Fields, parse_body
from mlxserve.server.errors import ApiError
from mlxserve.server.model import ServedModel, received
from mlxserve.server.options import CacheSalt, Integer
from mlxserve.server.prompts import prompt_tokens
from mlxserve.server.transport import until_disconnect

MAX_INPUTS = 2048
# A large batch joins the queue a little at a time, so that it neither fills it nor times out in it.
_INPUTS_AT_ONCE = 32


def _inputs(value: Any) -> Any:
    def is_tokens(part: Any) -> bool:
        return isinstance(part, list) and all(type(token) is int for token in part)

    inputs = [value] if isinstance(value, str) or (value and is_tokens(value)) else value
    if not isinstance(inputs, list) or not all(isinstance(each, str) or is_tokens(each) for each in inputs):
        raise ValueError("Input should be a text, a list of token ids, or a list of either")
    return inputs


class EmbeddingOptions(Fields):
    unimplemented: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "messages": (),
        "normalize": (True,),
        "priority": (0,),
        "truncate_prompt_tokens": (),
    }

    input: Annotated[list[Any], Field(min_length=1, max_length=MAX_INPUTS), BeforeValidator(_inputs)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = Field(None, ge=1)
    add_special_tokens: bool = True
    cache_salt: CacheSalt = ""


def _prepare(
    body: bytes, model: ServedModel, info: EngineInfo
) -> tuple[EmbeddingOptions, list[tuple[int, ...]]]:
    options = parse_body(body, EmbeddingOptions)
    if not info.embedding_size:
        message = "The compat runner, which serves this model, gives no embeddings. Use an embedding model."
        raise ApiError(message, param="model")
    if (options.dimensions or 0) > info.embedding_size:
        message = f"dimensions is {options.dimensions}, and this model has {info.embedding_size}. Lower it."
        raise ApiError(message, param="dimensions")
    return options, [
        prompt_tokens(
            model.codec(),
            each,
            add_special_tokens=options.add_special_tokens,
            max_model_len=info.max_model_len,
            param=f"input[{index}]",
        )
        for index, each in enumerate(options.input)
    ]


async def _embed_all(
    model: ServedModel, prompts: Sequence[tuple[int, ...]], cache_salt: str, activity: Activity
) -> list[bytes]:
    states, unclaimed = [b""] * len(prompts), enumerate(prompts)

    async def work() -> None:
        for index, prompt in unclaimed:
            request = engine.Request(prompt, max_tokens=1, embeds=True, cache_salt=cache_salt)
            with activity.follow(model.name, request, time.time()) as trace:
                async with aclosing(model.engine.generate(request, trace.arrived_at)) as outputs:
                    async for output in outputs:
                        activity.note_token(trace, output)
                        states[index], trace.outcome = output.embedding, "stop"

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in prompts[:_INPUTS_AT_ONCE]:
                tasks.create_task(work())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return states


def _vector(state: bytes, options: EmbeddingOptions) -> list[float] | str:
    """Cut and then scaled to length 1, as for a model trained to be cut."""
    values = array("f", state)[: options.dimensions]
    length = math.hypot(*values)
    if not values or not math.isfinite(length):
        raise RequestFailedError("The model gave no finite embedding. Try --dtype bfloat16.")
    unit = array("f", (value / (length or 1) for value in values))
    return base64.b64encode(unit).decode() if options.encoding_format == "base64" else unit.tolist()


async def embeddings(request: Request) -> Response:
    arrived_at = time.time()
    async with received(request) as (model, body):
        info = await until_disconnect(request.receive, model.engine.describe(arrived_at))
        options, prompts = await body.in_thread(lambda data: _prepare(data, model, info))
    embedding = _embed_all(model, prompts, options.cache_salt, request.app.state.metrics.activity)
    states = await until_disconnect(request.receive, embedding)

    def write() -> Response:
        data = [
            {"object": "embedding", "index": index, "embedding": _vector(state, options)}
            for index, state in enumerate(states)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, prompts)))
        return JSONResponse({"object": "list", "data": data, "model": model.name, "usage": usage})

    return await asyncio.to_thread(write)
