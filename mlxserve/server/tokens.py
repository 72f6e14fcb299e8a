"""POST /tokenize and /detokenize, as in vLLM. Neither needs the engine, so neither loads it."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.server.body import Fields, parse_body
from mlxserve.server.chat import ChatOptions
from mlxserve.server.errors import ApiError
from mlxserve.server.model import received
from mlxserve.server.options import TokenIds
from mlxserve.server.prompts import all_tokens, check_token_ids
from mlxserve.server.turn import turn_tokens
from mlxserve.text.codec import TextCodec


class TokenizeFields(Fields):
    prompt: str | None = None
    messages: list[Any] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeFields(Fields):
    tokens: TokenIds


def _tokenize(body: bytes, codec: TextCodec, max_model_len: int | None) -> Response:
    fields = parse_body(body, TokenizeFields)
    if (fields.prompt is None) == (fields.messages is None):
        raise ApiError("Send either prompt or messages.", param="prompt")
    if fields.prompt is not None:
        tokens = all_tokens(codec, fields.prompt, fields.add_special_tokens is not False, "prompt")
    else:
        tokens = turn_tokens(parse_body(body, ChatOptions).turn(), codec)
    result = {"tokens": tokens, "count": len(tokens), "max_model_len": max_model_len}
    if fields.return_token_strs:
        result["token_strs"] = [codec.assets.tokenizer.id_to_token(token) for token in tokens]
    return JSONResponse(result)


def _detokenize(body: bytes, codec: TextCodec) -> Response:
    tokens = parse_body(body, DetokenizeFields).tokens
    check_token_ids(codec, tokens, "tokens")
    return JSONResponse({"prompt": codec.decode(tokens)})


async def tokenize(request: Request) -> Response:
    async with received(request) as (model, body):
        return await body.in_thread(lambda data: _tokenize(data, model.codec(), model.max_model_len))


async def detokenize(request: Request) -> Response:
    async with received(request) as (model, body):
        return await body.in_thread(lambda data: _detokenize(data, model.codec()))
