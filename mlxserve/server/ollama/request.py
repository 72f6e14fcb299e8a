"""Parses Ollama's requests to chat and to generate."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, model_validator

from mlxserve.checkpoint.text.sampling import LLAMA_CPP_PENALTY_WINDOW
from mlxserve.core.errors import UserError
from mlxserve.core.request import packed
from mlxserve.core.units import parse_duration
from mlxserve.server.http.errors import ApiError
from mlxserve.server.job import Job, build_job
from mlxserve.server.openai.messages import ConversationFields
from mlxserve.server.parsing.body import RequestFields, parse_body
from mlxserve.server.parsing.known_fields import OLLAMA_FIELDS, FieldTable
from mlxserve.server.parsing.options import SingleReplyOptions, TokenIds, TokenLimit, TopLogprobs
from mlxserve.server.parsing.prompts import check_token_ids, fill_prompt, prompt_tokens
from mlxserve.server.turn import Turn, turn_job
from mlxserve.text.codec import TextCodec
from mlxserve.text.grammar.reply_grammar import ReplyShape
from mlxserve.text.prompt.template import Conversation


def _kept_seconds(value: Any) -> float:
    """Read seconds, or a duration such as "1h30m". Any negative one means for ever."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError('Input should be a number of seconds, or a duration such as "10m"')
    try:
        seconds = parse_duration(value) if isinstance(value, str) else float(value)
    except (UserError, OverflowError) as error:
        raise ValueError(str(error).rstrip(".")) from None
    return math.inf if seconds < 0 else seconds


KeepAlive = Annotated[float, Field(allow_inf_nan=True), BeforeValidator(_kept_seconds)]


class Errand(RequestFields):
    """Holds as much of any request as tells whether it only loads or unloads its model."""

    keep_alive: KeepAlive | None = None
    messages: Any = None
    prompt: Any = None
    suffix: Any = None
    images: Any = None
    input: Any = None

    @property
    def is_empty(self) -> bool:
        return not (self.messages or self.prompt or self.suffix or self.images or self.input)


class _OllamaOptions(SingleReplyOptions):
    known: ClassVar[FieldTable] = OLLAMA_FIELDS

    stream: bool = True
    keep_alive: KeepAlive | None = None
    max_tokens: TokenLimit | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    @model_validator(mode="before")
    @classmethod
    def _with_penalty_window(cls, data: Any) -> Any:
        """Ollama's penalty counts only the latest tokens. Over a whole chat it would be far stronger."""
        if isinstance(data, dict) and data.get("repetition_penalty") is not None:
            return {"repeat_last_n": LLAMA_CPP_PENALTY_WINDOW} | data
        return data

    def turn(self, conversation: Conversation) -> Turn:
        return Turn(
            conversation,
            reasoning=self.requested_reasoning(),
            output=self.output(),
            sampling=self.whole_calls(),
            max_tokens=self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )

    def whole_calls(self) -> "_OllamaOptions":
        """Return the options for the job, which is not to stream, so that it gives each call only whole."""
        return self.model_copy(update={"stream": False})


class OllamaChat(_OllamaOptions, ConversationFields):
    """The fields of a request to /api/chat."""


class OllamaGenerate(_OllamaOptions):
    """The fields of a request to /api/generate."""

    unimplemented: ClassVar[dict[str, tuple[object, ...]]] = {"n": (1,), "template": ("",)}

    prompt: str = ""
    suffix: str | None = None
    system: str = ""
    template: str | None = None
    raw: bool = False
    context: TokenIds = Field([])
    images: list[Any] = Field([])

    def fills(self, codec: TextCodec) -> bool:
        """At a file's end the suffix is empty. But Go's client sends an empty one, and template, always."""
        is_meant = self.suffix is not None and self.template is None and not (self.system or self.raw)
        return bool(self.suffix or (is_meant and codec.infill))


@dataclass(frozen=True)
class ParsedOllama:
    """A checked request to chat or to generate."""

    job: Job
    stream: bool
    keep_alive: float | None
    is_chat: bool
    returns_context: bool = False


def parse_chat(body: bytes, codec: TextCodec, max_model_len: int) -> ParsedOllama:
    options = parse_body(body, OllamaChat)
    job = turn_job(options.turn(options.conversation()), codec, max_model_len)
    return ParsedOllama(job, options.stream, options.keep_alive, is_chat=True)


def parse_generate(body: bytes, codec: TextCodec, max_model_len: int) -> ParsedOllama:
    options = parse_body(body, OllamaGenerate)
    # A base model has no template, and Ollama then gives it the prompt as it is.
    is_plain = options.raw or not (codec.has_template or options.system)
    if options.fills(codec) or is_plain:
        job = _plain_job(options, codec, max_model_len)
    else:
        messages: list[dict[str, Any]] = [{"role": "system", "content": options.system}] * bool(
            options.system
        )
        messages.append({"role": "user", "content": options.prompt, "images": options.images})
        fields = ConversationFields.model_validate(
            {"messages": messages, "chat_template_kwargs": options.chat_template_kwargs}
        )
        job = turn_job(options.turn(fields.conversation()), codec, max_model_len)
    if options.context:
        job = _after_context(job, options.context, codec).within(max_model_len)
    return ParsedOllama(
        job, options.stream, options.keep_alive, is_chat=False, returns_context=not options.raw
    )


def _plain_job(options: OllamaGenerate, codec: TextCodec, max_model_len: int) -> Job:
    given = {"system": options.system, "images": options.images, "think": options.enable_thinking}
    if unused := next(filter(given.get, given), None):
        raise ApiError(
            f"{unused} needs the chat template. Leave it out, or else raw and suffix.", param=unused
        )
    if options.fills(codec):
        prompt, options = fill_prompt(codec, options, options.prompt, options.suffix or "", max_model_len)
    else:
        prompt = prompt_tokens(
            codec,
            options.prompt,
            add_special_tokens=True,
            max_model_len=max_model_len,
            param="prompt",
            cache_salt=options.cache_salt,
        )
    return build_job(
        codec,
        options,
        [prompt],
        max_model_len=max_model_len,
        max_tokens=options.max_tokens,
        logprobs=options.top_logprobs if options.logprobs else None,
        shape=ReplyShape(output=options.output()),
    )


def _after_context(job: Job, context: list[int], codec: TextCodec) -> Job:
    """Return the job with the tokens of the earlier exchanges before its prompt, which then needs no BOS."""
    check_token_ids(codec, context, "context")
    (request,), bos = (
        job.requests,
        codec.vocabulary.added.get(codec.assets.special_tokens.get("bos_token", "")),
    )
    has_second_bos = request.prompt[0] == bos and bos not in request.prompt[1:]
    prompt = packed([*context, *request.prompt[has_second_bos:]])
    tiles = tuple(
        replace(each, start=each.start + len(prompt) - len(request.prompt)) for each in request.tiles
    )
    return replace(job, requests=(replace(request, prompt=prompt, message_ends=(), tiles=tiles),), marks=())
