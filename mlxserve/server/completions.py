"""POST /v1/completions"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Annotated, Any

from pydantic import Field, PlainValidator
from starlette.requests import Request
from starlette.responses import Response

from mlxserve.core.request import Logprob
from mlxserve.server.body import parse_body
from mlxserve.server.errors import ApiError
from mlxserve.server.events import Event, Usage
from mlxserve.server.job import build_job
from mlxserve.server.openai_api import answer, finite, usage_json
from mlxserve.server.options import MAX_SEQUENCES, GenerationOptions, TokenLimit, TopLogprobs
from mlxserve.server.prompts import prompt_tokens
from mlxserve.server.transport import Json
from mlxserve.text.codec import TextCodec
from mlxserve.text.detokenizer import Detokenizer
from mlxserve.text.grammar import ReplyShape

_DEFAULT_MAX_TOKENS = 16
# (token, its logprob, where it begins in the choice's text)
_Scored = tuple[int, Logprob | None, int]


def _prompt_batch(value: Any) -> Any:
    def is_prompt(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and all(type(t) is int for t in item))

    if is_prompt(value):
        return [value]
    if isinstance(value, list) and all(is_prompt(item) for item in value):
        return value
    raise ValueError("Input should be a string, a list of token ids, or a list of either")


class CompletionOptions(GenerationOptions):
    prompt: Annotated[list[str | list[int]], PlainValidator(_prompt_batch)]
    max_tokens: TokenLimit | None = Field(None, ge=0)
    logprobs: TopLogprobs | None = None
    echo: bool = False
    add_special_tokens: bool = True


@dataclass(frozen=True)
class _Echo:
    text: str = ""
    tokens: Sequence[int] = ()
    offsets_chars: Sequence[int] = ()


def _echo(codec: TextCodec, prompt: str | list[int], tokens: Sequence[int]) -> _Echo:
    detokenizer = Detokenizer(codec.vocabulary)
    pieces = [detokenizer.push(token) for token in tokens]
    text = prompt if isinstance(prompt, str) else "".join(pieces)
    *starts, total_chars = accumulate(map(len, pieces), initial=0)
    # Tokenising may have put a BOS or a space before the client's text.
    added_chars = max(0, total_chars - len(text))
    return _Echo(text, tokens, [max(0, start - added_chars) for start in starts])


class CompletionCall:
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: bytes, codec: TextCodec, max_model_len: int) -> None:
        self.options = options = parse_body(body, CompletionOptions)
        self._vocabulary = codec.vocabulary
        if (choices := len(options.prompt) * options.n) > MAX_SEQUENCES:
            message = f"The prompts times n make {choices} choices. Ask for at most {MAX_SEQUENCES} at once."
            raise ApiError(message, param="prompt")
        prompts = [
            prompt_tokens(
                codec,
                prompt,
                add_special_tokens=options.add_special_tokens,
                max_model_len=max_model_len,
                param="prompt",
            )
            for prompt in options.prompt
        ]
        self._echoes = [
            _echo(codec, prompt, tokens) if options.echo else _Echo()
            for prompt, tokens in zip(options.prompt, prompts, strict=True)
        ]
        max_tokens = options.max_tokens
        if max_tokens is None:
            max_tokens = codec.defaults.max_tokens or _DEFAULT_MAX_TOKENS
        self.job = build_job(
            codec,
            options,
            prompts,
            max_model_len=max_model_len,
            # The engine scores a prompt on its way to a first token, which is dropped if none was wanted.
            max_tokens=max(max_tokens, 1),
            logprobs=options.logprobs,
            prompt_logprobs=options.logprobs if options.echo else None,
            shape=ReplyShape(output=options.output()),
        )

    def whole_choice(self, events: Sequence[Event]) -> Json:
        head = events[0]
        echo = self._echoes[head.choice // self.options.n]
        text, finish_reason = "", events[-1].piece.finish_reason
        scored: list[_Scored] = []
        if head.first:
            text = echo.text
            if self.options.echo and self.options.logprobs is not None:
                logprobs = (None, *head.output.prompt_logprobs)
                scored += zip(echo.tokens, logprobs, echo.offsets_chars, strict=True)
        if self.options.max_tokens == 0:
            finish_reason = "length"
        else:
            text += "".join(event.piece.content for event in events)
            scored += [
                (e.output.token, e.output.logprob, len(echo.text) + e.piece.offset_chars) for e in events
            ]
        return {
            "index": head.choice,
            "text": text,
            "logprobs": None if self.options.logprobs is None else self._logprobs(scored),
            "finish_reason": finish_reason,
        }

    def chunk_choice(self, event: Event) -> Json | None:
        # A chunk has the shape of a whole choice. Load tools count chunks, so every token gets one.
        return self.whole_choice([event])

    def usage(self, usage: Usage) -> Json:
        return usage_json(replace(usage, completion_tokens=0) if self.options.max_tokens == 0 else usage)

    def _logprobs(self, scored: Sequence[_Scored]) -> Json:
        return {
            "tokens": [self._vocabulary.label(token) for token, _, _ in scored],
            "token_logprobs": [finite(logprob.value) if logprob else None for _, logprob, _ in scored],
            "top_logprobs": [self._top(token, logprob) if logprob else None for token, logprob, _ in scored],
            "text_offset": [offset_chars for _, _, offset_chars in scored],
        }

    def _top(self, chosen: int, logprob: Logprob) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two that read alike, the likelier is kept."""
        top: dict[str, float] = {}
        for token, value in (*logprob.top, (chosen, logprob.value)):
            top.setdefault(self._vocabulary.label(token), finite(value))
        return top


async def completions(request: Request) -> Response:
    return await answer(request, CompletionCall)
