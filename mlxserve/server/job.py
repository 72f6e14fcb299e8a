"""Turns a client's options into checked requests for the engine."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mlxserve.checkpoint.text.sampling import SAMPLING_RANGES
from mlxserve.core.request import Origin, Sampling, Tile, packed
from mlxserve.core.request import Request as EngineRequest
from mlxserve.server.http.errors import ApiError, PromptTooLongError
from mlxserve.server.monitoring.cache_misses import MessageMark, mark_of
from mlxserve.server.monitoring.record import RequestRecord
from mlxserve.server.parsing.options import RANDOM_SEED, UNLIMITED_TOKENS, SamplingOptions
from mlxserve.server.parsing.prompts import check_token_ids
from mlxserve.text.codec import TextCodec
from mlxserve.text.grammar.reply_grammar import ReplyShape, reply_grammar
from mlxserve.text.prompt.template import Message
from mlxserve.text.reply import ReplyFormat

MAX_JOB_TOKENS = 1 << 22
# Logits divided by less could overflow, and the choice is greedy by then anyway.
_LOWEST_TEMPERATURE = 1e-5
# No request can hold half of a surrogate pair, so no salt can pass for that of another key, even on a server
# without keys that shares the disk cache.
_SCOPE_END = "\ud800"


@dataclass(frozen=True)
class Job:
    """All that one HTTP request generates: an engine request for each choice, and how to read the replies."""

    requests: tuple[EngineRequest, ...]
    """One per choice, in the order of their indexes: each prompt's choices are adjacent."""
    choices_per_prompt: int
    reply_format: ReplyFormat
    has_limit: bool = False
    """The client set `max_tokens`, so the replies may well get that long."""
    marks: Sequence[MessageMark] = ()
    """One for each message that the prompt was rendered from."""

    def with_messages(self, messages: Sequence[Message]) -> "Job":
        return replace(self, marks=tuple(map(mark_of, messages)))

    def within(self, max_model_len: int) -> "Job":
        """Return the job cut to fit a context that was unknown, or larger, when the job was built."""
        requests = []
        for request in self.requests:
            if (room_tokens := max_model_len - len(request.prompt)) < 1:
                param = "messages" if self.marks else "prompt"
                image_tokens = sum(tile.tokens for tile in request.tiles)
                raise PromptTooLongError(str(len(request.prompt)), max_model_len, param, image_tokens)
            most_tokens = min(request.max_tokens, room_tokens)
            requests.append(
                replace(request, max_tokens=most_tokens, min_tokens=min(request.min_tokens, most_tokens))
            )
        return replace(self, requests=tuple(requests))


def stamped(requests: Sequence[EngineRequest], record: RequestRecord) -> tuple[EngineRequest, ...]:
    """Return one HTTP request's sequences with their sender, and with a salt that is the sender's own."""
    salt, scope = requests[0].cache_salt, record.cache_scope
    salt = f"{scope}{_SCOPE_END}{salt}" if scope else salt
    origin = Origin(record.client, record.number, requests[0].origin.priority)
    return tuple(replace(request, cache_salt=salt, origin=origin) for request in requests)


def require_generating(codec: TextCodec) -> None:
    if not codec.assets.generates:
        message = "This model has no output head, so it cannot generate. Use /v1/embeddings or /v1/rerank."
        raise ApiError(message, param="model")


def build_job(
    codec: TextCodec,
    options: SamplingOptions,
    prompts: Sequence[Sequence[int]],
    *,
    max_model_len: int,
    max_tokens: int | None,
    logprobs: int | None,
    prompt_logprobs: int | None = None,
    shape: ReplyShape,
    message_ends: tuple[int, ...] = (),
    tiles: tuple[Tile, ...] = (),
) -> Job:
    if max_tokens is not None and options.min_tokens > max_tokens:
        message = f"min_tokens is {options.min_tokens}, above max_tokens of {max_tokens}. Lower it."
        raise ApiError(message, param="min_tokens")
    if (total_tokens := sum(map(len, prompts)) * options.n) > MAX_JOB_TOKENS:
        message = (
            f"The prompts times n make {total_tokens:,} tokens. Ask for at most {MAX_JOB_TOKENS:,} at once."
        )
        raise ApiError(message, param="n")
    has_limit = max_tokens not in (None, UNLIMITED_TOKENS)
    max_tokens = reply_limit_tokens(codec, max_tokens, options.min_tokens)
    options = _with_defaults(codec, options, shape)
    sampling = _sampling(codec, options)
    stop_token_ids = _stop_token_ids(codec, options)
    grammar = _grammar(codec, options, shape)
    requests = []
    for prompt in map(packed, prompts):
        allowed_tokens = min(max_tokens or max_model_len, max_model_len - len(prompt))
        requests += [
            EngineRequest(
                prompt=prompt,
                max_tokens=allowed_tokens,
                sampling=replace(sampling, seed=_choice_seed(options.seed, choice)),
                stop_token_ids=stop_token_ids,
                min_tokens=min(options.min_tokens, allowed_tokens),
                logprobs=logprobs,
                prompt_logprobs=prompt_logprobs,
                grammar=grammar,
                cache_salt=options.cache_salt,
                message_ends=message_ends,
                origin=Origin(priority=options.priority),
                tiles=tiles,
            )
            for choice in range(options.n)
        ]
    reply_format = ReplyFormat(
        shape,
        tuple(options.stop),
        options.include_stop_str_in_output,
        options.skip_special_tokens,
        options.stream,
    )
    return Job(tuple(requests), options.n, reply_format, has_limit)


def reply_limit_tokens(codec: TextCodec, max_tokens: int | None, min_tokens: int) -> int | None:
    """Return a request's `max_tokens` after the model's default and limit. None leaves it to the context."""
    defaults = codec.defaults
    if max_tokens is None and defaults.max_tokens:
        max_tokens = max(defaults.max_tokens, min_tokens)
    return min(filter(None, (max_tokens, defaults.max_new_tokens)), default=None)


def _with_defaults(codec: TextCodec, options: SamplingOptions, shape: ReplyShape) -> SamplingOptions:
    defaults = codec.defaults
    # Ollama's stop strings are mostly the model's end tokens, which ignore_eos asks to go past. In a format,
    # one that the client never named would cut the answer short and still pass for its end.
    stop = options.stop or ([] if options.ignore_eos or shape.output else list(defaults.stop))
    seed = defaults.next_seed() if options.seed is None else options.seed
    return options.model_copy(update={"stop": stop, "seed": seed})


def _sampling(codec: TextCodec, options: SamplingOptions) -> Sampling:
    names = (*SAMPLING_RANGES, "typical_p")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    if options.repeat_last_n == 0:
        given["repetition_penalty"] = 1.0
    elif options.repeat_last_n is not None:
        given["repetition_window"] = max(options.repeat_last_n, 0)
    sampling = replace(codec.defaults.sampling, logit_bias=_logit_bias(codec, options), **given)
    if not 0 <= sampling.top_k < codec.vocab_size:
        sampling = replace(sampling, top_k=0)
    if sampling.temperature < _LOWEST_TEMPERATURE or sampling.top_p == 0:
        sampling = replace(sampling, temperature=0.0, top_p=1.0)
    return sampling


def _logit_bias(codec: TextCodec, options: SamplingOptions) -> tuple[tuple[int, float], ...]:
    try:
        biases = {int(token): bias for token, bias in options.logit_bias.items()}
    except ValueError:
        message = "The keys of logit_bias must be token ids. /tokenize gives the ids of a text."
        raise ApiError(message, param="logit_bias") from None
    check_token_ids(codec, biases, "logit_bias")
    return tuple(biases.items())


def _choice_seed(seed: int | None, choice: int) -> int | None:
    """Return a 63-bit seed for one choice. With seed + choice, neighbouring seeds would share choices."""
    if seed is None or seed == RANDOM_SEED:
        return None
    return int.from_bytes(hashlib.blake2b(f"{seed:x}/{choice}".encode(), digest_size=8).digest()) >> 1


def _stop_token_ids(codec: TextCodec, options: SamplingOptions) -> frozenset[int]:
    check_token_ids(codec, options.stop_token_ids, "stop_token_ids")
    # A control token is left out of the text, so a stop string that names one has to match by id.
    named = codec.control_tokens.intersection(codec.vocabulary.added.get(stop) for stop in options.stop)
    return named.union(options.stop_token_ids, () if options.ignore_eos else codec.end_tokens)


def _grammar(codec: TextCodec, options: SamplingOptions, shape: ReplyShape) -> str | None:
    if (grammar := reply_grammar(shape, codec.vocabulary)) is None:
        return None
    subject = "A reply with an output format, enforced tool calls or a limit on thinking"
    if options.ignore_eos or options.min_tokens:
        param = "ignore_eos" if options.ignore_eos else "min_tokens"
        raise ApiError(f"{subject} ends where its grammar does, so it cannot obey {param}.", param=param)
    if not codec.assets.stop_token_ids:
        message = f"{subject} needs an end token. Set eos_token_id in the model's generation_config.json."
        raise ApiError(message, param="response_format")
    return grammar
