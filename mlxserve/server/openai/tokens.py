"""Serves POST /tokenize and /detokenize, as vLLM does. Neither needs the engine, so neither loads it."""

import sys
from array import array
from collections import Counter
from collections.abc import Mapping
from typing import ClassVar

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from mlxserve.server.http.errors import ApiError
from mlxserve.server.http.streaming import LazyArray, bytes_response, json_response
from mlxserve.server.job_memory import WRITING_BYTES
from mlxserve.server.memory import reservation_of
from mlxserve.server.openai.chat import ChatOptions
from mlxserve.server.parsing.body import RequestFields, parse_body, parse_json, read_fields
from mlxserve.server.parsing.known_fields import TOKENIZE_FIELDS, FieldTable
from mlxserve.server.parsing.options import TokenIds
from mlxserve.server.parsing.prompts import all_tokens, check_token_ids
from mlxserve.server.registry import received
from mlxserve.server.turn import turn_tokens
from mlxserve.server.workers import add_size
from mlxserve.text import cancellation
from mlxserve.text.codec import TextCodec

# The tokenizer makes a string of each token, and its decoders then copy the text, as Python and JSON do.
_DECODING_BYTES_PER_TOKEN = 128
_DECODING_BYTES_PER_BYTE = 16


class _TokenOptions(RequestFields):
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


class DetokenizeFields(RequestFields):
    tokens: TokenIds


def _tokenize(body: bytes, codec: TextCodec) -> tuple["array[int]", bool]:
    """Return the tokens, and whether their strings are wanted too."""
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
    return tokens, fields.return_token_strs


def _detokenize(body: bytes, codec: TextCodec) -> bytes:
    tokens = parse_body(body, DetokenizeFields).tokens
    check_token_ids(codec, tokens, "tokens")
    spell = codec.assets.tokenizer.id_to_token
    text_bytes = sum(len((spell(token) or "").encode()) * count for token, count in Counter(tokens).items())
    add_size(text_bytes)
    cancellation.reserve(_DECODING_BYTES_PER_TOKEN * len(tokens) + _DECODING_BYTES_PER_BYTE * text_bytes)
    return to_json({"prompt": codec.decode(tokens)})


async def tokenize(request: Request) -> Response:
    async with received(request) as (model, body):
        tokens, wants_strings = await body.in_thread(lambda data: _tokenize(data, model.codec()))
    await reservation_of(request).hold("reply", sys.getsizeof(tokens) + WRITING_BYTES)
    result = {"tokens": LazyArray(tokens), "count": len(tokens), "max_model_len": model.max_model_len}
    if wants_strings:
        result["token_strs"] = LazyArray(map(model.codec().assets.tokenizer.id_to_token, tokens))
    return json_response(result)


async def detokenize(request: Request) -> Response:
    async with received(request) as (model, body):
        answer = await body.in_thread(lambda data: _detokenize(data, model.codec()))
    await reservation_of(request).hold("reply", len(answer) + WRITING_BYTES)
    return bytes_response(answer)
