"""Serves POST /v1/completions."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import Annotated, Any, NamedTuple

from pydantic import Field, PlainValidator
from starlette.requests import Request
from starlette.responses import Response

from mlxserve.core.request import Logprob
from mlxserve.server.events import TokenEvent, Usage
from mlxserve.server.http.errors import ApiError
from mlxserve.server.http.streaming import Json, LazyArray
from mlxserve.server.job import build_job
from mlxserve.server.openai.writer import ChoicesWriter, WholeChoice, finite, usage_json
from mlxserve.server.parsing.body import parse_body
from mlxserve.server.parsing.options import MAX_SEQUENCES, GenerationOptions, TokenLimit, TopLogprobs
from mlxserve.server.parsing.prompts import fill_prompt, prompt_tokens
from mlxserve.server.pipeline import respond
from mlxserve.text.codec import TextCodec
from mlxserve.text.grammar.reply_grammar import ReplyShape
from mlxserve.text.vocabulary import Detokenizer

_DEFAULT_MAX_TOKENS = 16


def _prompt_batch(value: Any) -> Any:
    def is_prompt(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and all(type(t) is int for t in item))

    if is_prompt(value):
        return [value]
    if isinstance(value, list) and all(is_prompt(item) for item in value):
        return value
    raise ValueError("Input should be a string, a list of token ids, or a list of either")


class CompletionOptions(GenerationOptions):
    """The fields of a request for a text completion."""

    prompt: Annotated[list[str | list[int]], PlainValidator(_prompt_batch)]
    max_tokens: TokenLimit | None = Field(None, ge=0)
    logprobs: TopLogprobs | None = None
    echo: bool = False
    suffix: str | None = None
    add_special_tokens: bool = True


def _can_fill(options: CompletionOptions) -> bool:
    return not options.echo and all(isinstance(prompt, str) for prompt in options.prompt)


class _ScoredText(NamedTuple):
    """An echoed prompt or a part of a reply, with where each of its tokens begins."""

    text: str = ""
    tokens: Sequence[int] = ()
    offsets_chars: Sequence[int] = ()
    logprobs: Sequence[Logprob | None] = ()


_NO_TEXT = _ScoredText()


def _echo(codec: TextCodec, prompt: str | list[int], tokens: Sequence[int]) -> _ScoredText:
    detokenizer, data, lengths = Detokenizer(codec.vocabulary), bytearray(), array("I")
    for token in tokens:
        piece = detokenizer.push(token)
        data += piece.encode()
        lengths.append(len(piece))
    text = prompt if isinstance(prompt, str) else data.decode()
    # Tokenising may have put a BOS or a space before the client's text.
    added_chars = max(0, sum(lengths) - len(text))
    starts = accumulate(lengths[:-1], initial=-added_chars)
    return _ScoredText(text, tokens, array("I", (max(0, start) for start in starts)))


def _choice_json(index: int, text: str, logprobs: Json | None, finish_reason: str | None) -> Json:
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}


class ParsedCompletion:
    """A checked request for a text completion. It is a `ChoicesRequest`."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: bytes, codec: TextCodec, max_model_len: int) -> None:
        options = parse_body(body, CompletionOptions)
        self.stream, self.stream_options = options.stream, options.stream_options
        self._has_logprobs, self._is_prompt_only = options.logprobs is not None, options.max_tokens == 0
        self._vocabulary = codec.vocabulary
        if (choices := len(options.prompt) * options.n) > MAX_SEQUENCES:
            message = f"The prompts times n make {choices} choices. Ask for at most {MAX_SEQUENCES} at once."
            raise ApiError(message, param="prompt")
        # At a file's end the suffix is empty. A model without the marks then simply continues the prompt.
        if options.suffix or (options.suffix is not None and codec.infill and _can_fill(options)):
            if not _can_fill(options):
                raise ApiError("A suffix needs a prompt of text, and no echo.", param="suffix")
            fills = [
                fill_prompt(codec, options, str(each), options.suffix, max_model_len)
                for each in options.prompt
            ]
            prompts, options = [tokens for tokens, _ in fills], fills[0][1]
        else:
            prompts = [
                prompt_tokens(
                    codec,
                    prompt,
                    add_special_tokens=options.add_special_tokens,
                    max_model_len=max_model_len,
                    param="prompt",
                    cache_salt=options.cache_salt,
                )
                for prompt in options.prompt
            ]
        self._echoes = [
            _echo(codec, prompt, tokens) if options.echo else _NO_TEXT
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

    def whole_choice(self, choice: WholeChoice) -> Json:
        made = _ScoredText(choice.content.decode(), choice.tokens, choice.offsets_chars, choice.logprobs)
        return self._choice(choice.index, choice.prompt_logprobs, made, choice.finish_reason, LazyArray)

    def chunk_choice(self, event: TokenEvent) -> Json | None:
        # A chunk has the shape of a whole choice. Load tools count chunks, so every token gets one.
        output, piece = event.output, event.piece
        if not (event.first or self._has_logprobs):
            return _choice_json(event.choice, piece.content, None, piece.finish_reason)
        made = _ScoredText(piece.content, [output.token], [piece.offset_chars], [output.logprob])
        scores = output.prompt_logprobs if event.first else None
        return self._choice(event.choice, scores, made, piece.finish_reason, LazyArray if scores else list)

    def usage(self, usage: Usage) -> Json:
        return usage_json(replace(usage, completion_tokens=0) if self._is_prompt_only else usage)

    def _choice(
        self,
        index: int,
        prompt_logprobs: Sequence[Logprob] | None,
        made: _ScoredText,
        finish_reason: str | None,
        as_array: Callable[[Iterable[Any]], Any],
    ) -> Json:
        """`prompt_logprobs` is None for a chunk after the first, which does not echo the prompt again."""
        whole_echo = self._echoes[index // self.job.choices_per_prompt]
        echo = _NO_TEXT if prompt_logprobs is None else whole_echo
        if self._is_prompt_only:
            made, finish_reason = _NO_TEXT, "length"
        if not self._has_logprobs:
            return _choice_json(index, echo.text + made.text, None, finish_reason)

        def logprobs() -> Iterator[Logprob | None]:
            return chain([None], prompt_logprobs or (), made.logprobs) if echo.tokens else iter(made.logprobs)

        scores = {
            "tokens": as_array(map(self._vocabulary.label, chain(echo.tokens, made.tokens))),
            "token_logprobs": as_array(each and finite(each.value) for each in logprobs()),
            "top_logprobs": as_array(map(self._top, chain(echo.tokens, made.tokens), logprobs())),
            "text_offset": as_array(
                chain(echo.offsets_chars, map(len(whole_echo.text).__add__, made.offsets_chars))
            ),
        }
        return _choice_json(index, echo.text + made.text, scores, finish_reason)

    def _top(self, chosen: int, logprob: Logprob | None) -> dict[str, float] | None:
        """Return the likeliest tokens and the chosen one. Of two that read alike, the likelier is kept."""
        if logprob is None:
            return None
        top: dict[str, float] = {}
        for token, value in (*logprob.top, (chosen, logprob.value)):
            top.setdefault(self._vocabulary.label(token), finite(value))
        return top


async def completions(request: Request) -> Response:
    return await respond(request, ParsedCompletion, ChoicesWriter)
