"""Serves llama.cpp's POST /infill, which its plug-ins for Vim and VS Code call."""

import math
from dataclasses import replace
from typing import ClassVar

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from mlxserve.server.events import Generation, TokenEvent
from mlxserve.server.http.errors import ApiError
from mlxserve.server.http.streaming import SSE_MEDIA_TYPE, Json, data_frame, json_response
from mlxserve.server.job import build_job
from mlxserve.server.openai.writer import KEEP_ALIVE, openai_error_body
from mlxserve.server.parsing.body import RequestFields, parse_body
from mlxserve.server.parsing.known_fields import INFILL_FIELDS, FieldTable
from mlxserve.server.parsing.options import Integer, SingleChoiceOptions, TokenLimit
from mlxserve.server.parsing.prompts import fill_prompt
from mlxserve.server.pipeline import respond
from mlxserve.text.codec import TextCodec
from mlxserve.text.grammar.reply_grammar import ReplyShape
from mlxserve.text.stops import LineLimits

_MAX_FILES = 1024
_MAX_RESPONSE_FIELDS = 64


class _OtherFile(RequestFields):
    filename: str = "other"
    text: str = ""


class InfillOptions(SingleChoiceOptions):
    """The fields of a request for a fill."""

    known: ClassVar[FieldTable] = INFILL_FIELDS

    input_prefix: str
    input_suffix: str
    input_extra: list[_OtherFile] = Field([], max_length=_MAX_FILES, fail_fast=True)
    prompt: str = ""
    """The start of the cursor's line, which follows the prefix."""
    max_tokens: TokenLimit | None = Field(None, ge=0)
    n_indent: Integer = Field(0, ge=0)
    t_max_predict_ms: float = 0
    response_fields: list[str] = Field([], max_length=_MAX_RESPONSE_FIELDS)


class ParsedInfill:
    """A checked request for a fill."""

    def __init__(self, body: bytes, codec: TextCodec, max_model_len: int) -> None:
        options = parse_body(body, InfillOptions)
        self.stream, self.response_fields = options.stream, options.response_fields
        # Editors ask for no tokens to have their files prefilled before the user types.
        self.is_prompt_only = options.max_tokens == 0
        files = [(each.filename, each.text) for each in options.input_extra]
        prefix = options.input_prefix + options.prompt
        prompt, options = fill_prompt(codec, options, prefix, options.input_suffix, max_model_len, files)
        job = build_job(
            codec,
            options,
            [prompt],
            max_model_len=max_model_len,
            max_tokens=1 if self.is_prompt_only else options.max_tokens,
            logprobs=None,
            shape=ReplyShape(output=options.output()),
        )
        seconds = options.t_max_predict_ms / 1000 if options.t_max_predict_ms > 0 else math.inf
        limits = LineLimits(options.n_indent, seconds)
        self.job = replace(job, reply_format=replace(job.reply_format, line_limits=limits))


class InfillWriter:
    """Writes a fill as llama.cpp does: its text, and with the last of that the counts and the times."""

    media_type = SSE_MEDIA_TYPE

    def __init__(self, parsed: ParsedInfill, generation: Generation) -> None:
        self._parsed, self._generation = parsed, generation
        self._content = bytearray()
        self._stop_type, self._stop_string = "limit", ""

    def frames(self, event: TokenEvent) -> str:
        text = self._read(event)
        if event.piece.finish_reason:
            return data_frame(self._last(text))
        return data_frame({"index": 0, "content": text, "stop": False}) if text else ""

    def keep_alive(self) -> str:
        return KEEP_ALIVE

    def ending(self) -> str:
        return ""

    def failure(self, error: ApiError) -> str:
        return data_frame(openai_error_body(error))

    def add(self, event: TokenEvent) -> None:
        self._content += self._read(event).encode()

    def whole(self) -> Response:
        return json_response(self._last(self._content.decode()))

    def _read(self, event: TokenEvent) -> str:
        if event.piece.finish_reason == "stop":
            self._stop_string = event.piece.stop_string or ""
            self._stop_type = "word" if self._stop_string else "eos"
        return "" if self._parsed.is_prompt_only else event.piece.content

    def _last(self, content: str) -> Json:
        usage, record = self._generation.usage, self._generation.record
        generated_tokens = 0 if self._parsed.is_prompt_only else usage.completion_tokens
        timings: Json = {"cache_n": usage.cached_tokens}
        for name, tokens, seconds in (
            ("prompt", usage.prompt_tokens - usage.cached_tokens, record.prefill_seconds),
            ("predicted", generated_tokens, record.decode_seconds),
        ):
            timings[f"{name}_n"], timings[f"{name}_ms"] = tokens, 1000 * seconds
            timings[f"{name}_per_token_ms"] = 1000 * seconds / max(tokens, 1)
            timings[f"{name}_per_second"] = tokens / seconds if seconds > 0 else 0
        reply: Json = {
            "index": 0,
            "content": content,
            "stop": True,
            "model": self._generation.model.name,
            "tokens_predicted": generated_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "truncated": False,
            "stop_type": self._stop_type,
            "stopping_word": self._stop_string,
            "timings": timings,
        }
        if not self._parsed.response_fields:
            return reply
        by_path = reply | {f"timings/{name}": value for name, value in timings.items()}
        return {path: by_path[path] for path in self._parsed.response_fields if path in by_path}


async def infill(request: Request) -> Response:
    return await respond(request, ParsedInfill, InfillWriter)
