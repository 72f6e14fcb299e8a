"""POST /tokenize and /detokenize, as in vLLM. Neither needs the engine, so neither loads it."""

from collections.abc import Mapping
from typing import ClassVar

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.server.body import Fields, parse_body, parse_json, read_fields
from mlxserve.server.chat import ChatOptions
from mlxserve.server.errors import ApiError
from mlxserve.server.known_fields import TOKENIZE_FIELDS, FieldTable
from mlxserve.server.model import received
from mlxserve.server.options import TokenIds
from mlxserve.server.prompts import all_tokens, check_token_ids
from mlxserve.server.turn import turn_tokens
from mlxserve.text.codec import TextCodec


class _TokenOptions(Fields):
    unimplemented: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "parse_special": (True,),
        "with_pieces": (False,),
    }

    prompt: str | None = None
    content: str | None = None
    """llama.cpp's name for the prompt. As there, it gets special tokens only on request."""
    return_token_strs: bool = False


class TokenizeText(_TokenOptions):
    known: ClassVar[FieldTable] = TOKENIZE_FIELDS

    add_special_tokens: bool | None = None


class TokenizeChat(_TokenOptions, ChatOptions):
    """A chat's whole body, since its tools, its format and its thinking all change the prompt."""


class DetokenizeFields(Fields):
    tokens: TokenIds


def _tokenize(body: bytes, codec: TextCodec, max_model_len: int | None) -> Response:
    data = parse_json(body)
    is_chat = isinstance(data, dict) and data.get("messages") is not None
    fields = read_fields(data, TokenizeChat) if is_chat else read_fields(data, TokenizeText)
    texts = {text for text in (fields.prompt, fields.content) if text is not None}
    if len(texts) + is_chat != 1:
        raise ApiError("Send one of prompt, content and messages.", param="prompt")
    if isinstance(fields, TokenizeChat):
        tokens = turn_tokens(fields.turn(), codec)
    else:
        adds = fields.prompt is not None if fields.add_special_tokens is None else fields.add_special_tokens
        tokens = all_tokens(codec, texts.pop(), adds, "prompt")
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
