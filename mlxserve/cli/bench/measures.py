"""Measures one round of one case. Every count of tokens is the server's own, from usage."""

import contextlib
import itertools
import json
import re
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from mlxserve.cli.bench import prompts
from mlxserve.cli.bench.client import RefusedError, Stream
from mlxserve.cli.bench.plan import BenchPlan, Case
from mlxserve.cli.bench.reply import Reply
from mlxserve.cli.bench.target import BenchTarget

SHORT_PROMPT_TOKENS = 16
FREEZE_STREAM_TOKENS = 4096
# Long enough for the server to have tokenised the long prompt and begun it.
_SHORT_PROMPT_DELAY_SECONDS = 0.2
FAIR_FACTOR = 3
"""A newcomer is to wait no longer than this many times its wait alone, plus the time of one reply."""
_POLL_SECONDS = 0.01
_STATUS_SECONDS = 0.05
_ATTEMPTS = 3
_FEWEST_TEXT_TOKENS = 8
# A BOS or a first word may match an earlier prompt by chance.
_CHANCE_HIT_TOKENS = 4
# No model is this fast: such tokens were held back and sent together.
_BUFFERED_TOKEN_SECONDS = 50e-6
_OVERFLOW = re.compile(r"context|too long|too large|max_model_len", re.IGNORECASE)


class SkippedError(Exception):
    """This case cannot be measured honestly on this server."""


class _SpoiledError(SkippedError):
    """Another prompt may do."""


@dataclass(frozen=True)
class Fairness:
    """A newcomer's wait for its first token beside a busy client, and what that is compared with."""

    beside_seconds: float
    alone_seconds: float
    reply_seconds: float
    """The time of one whole reply in the busy server, which is how long a place in its batch is taken."""

    @property
    def limit_seconds(self) -> float:
        return FAIR_FACTOR * self.alone_seconds + self.reply_seconds


@dataclass(frozen=True)
class Sample:
    tokens_per_second: float
    replies: tuple[Reply, ...]
    repeated_share: float | None = None
    longest_pause_seconds: float | None = None
    short_first_token_seconds: float | None = None
    fairness: Fairness | None = None


@dataclass(frozen=True)
class Trial:
    target: BenchTarget
    plan: BenchPlan
    run_id: str
    """New for each run, so that no earlier one has left these prompts in a cache."""
    turn: int
    attempt: int = 0

    def measure(self, case: Case) -> Sample:
        reason = ""
        for attempt in range(_ATTEMPTS):
            try:
                return replace(self, attempt=attempt)._measure(case)
            except _SpoiledError as error:
                reason = str(error)
            except RefusedError as error:
                if _OVERFLOW.search(str(error)):
                    raise SkippedError(f"it is beyond the context: {error}") from None
                raise
        raise SkippedError(f"{reason}, with each of {_ATTEMPTS} prompts")

    def _measure(self, case: Case) -> Sample:
        if isinstance(case.size, str):
            return self._fairness(case.size) if case.measure == "fairness" else self._text(case.size)
        measures: dict[str, Callable[[int], Sample]] = {
            "prefill": self._prefill,
            "decode": self._decode,
            "depth": self._depth,
            "concurrency": self._concurrency,
            "freeze": self._freeze,
        }
        return measures[case.measure](case.size)

    def _prefill(self, tokens: int) -> Sample:
        self._check_room(tokens + 1)
        [reply] = _together([self.target.complete(self._new_prompt("prefill", tokens), 1)])
        return Sample(self._prefill_rate(reply, tokens), (reply,))

    def _decode(self, tokens: int) -> Sample:
        self._check_room(SHORT_PROMPT_TOKENS + tokens)
        return self._generate([self._new_prompt("decode", SHORT_PROMPT_TOKENS)], _decode_rate)

    def _depth(self, tokens: int) -> Sample:
        self._check_room(tokens + self.plan.decode_tokens)
        # Every depth and round starts with the same words, which a prefix cache reads once. Only the last
        # few differ, so that another attempt gets another answer.
        words = self.target.words(f"{self.run_id} depth", tokens).split()
        ending = self._new_prompt(f"depth {tokens}", SHORT_PROMPT_TOKENS).split()[: len(words)]
        prompt = "".join(f" {word}" for word in words[: -len(ending)] + ending)
        sample = self._generate([prompt], _decode_rate)
        _check_whole(sample.replies[0], tokens)
        return sample

    def _concurrency(self, clients: int) -> Sample:
        self._check_room(SHORT_PROMPT_TOKENS + self.plan.decode_tokens)
        names = (f"client {client} of {clients}" for client in range(clients))
        return self._generate([self._new_prompt(name, SHORT_PROMPT_TOKENS) for name in names], _total_rate)

    def _freeze(self, tokens: int) -> Sample:
        self._check_room(tokens + 1)
        target = self.target
        bystander, short = (self._new_prompt(name, SHORT_PROMPT_TOKENS) for name in ("bystander", "short"))
        long = self._new_prompt("long", tokens)
        stream_tokens = min(FREEZE_STREAM_TOKENS, (target.context_tokens or 2 * FREEZE_STREAM_TOKENS) // 2)
        with target.complete(bystander, stream_tokens, self.plan.temperature) as running:
            running.arrivals_until(lambda arrivals: len(arrivals) >= 2)
            with target.complete(long, 1) as long_request:
                time.sleep(_SHORT_PROMPT_DELAY_SECONDS)
                [short_reply] = _together([target.complete(short, 1)])
                long_reply = long_request.reply()
            prefilled_at = long_reply.arrivals[0]
            arrivals = running.arrivals_until(lambda arrivals: arrivals[-1] >= prefilled_at)
        pause_seconds = longest_pause(arrivals, long_reply.sent_at, prefilled_at)
        rate = self._prefill_rate(long_reply, tokens)
        return Sample(rate, (long_reply,), None, pause_seconds, short_reply.first_token_seconds)

    def _fairness(self, crowd: str) -> Sample:
        target, tokens = self.target, self.plan.decode_tokens
        self._check_room(SHORT_PROMPT_TOKENS + tokens)
        waking_prompt, alone_prompt, late_prompt, *texts = (
            self._new_prompt(f"{crowd} {number}", SHORT_PROMPT_TOKENS)
            for number in range(3 + self.plan.fairness_prompts)
        )
        busy, requests = self._crowd(crowd, texts)
        # The server may still be dropping the last round's prompts, which would raise the limit.
        _together([target.complete(waking_prompt, 1)])
        [alone] = _together([target.complete(alone_prompt, 1)])
        with contextlib.ExitStack() as stack:
            streams = [
                stack.enter_context(busy.complete(each, tokens, self.plan.temperature)) for each in requests
            ]
            while not any(stream.has_begun() for stream in streams):
                time.sleep(_POLL_SECONDS)
            if crowd == "keys":
                _wait_until_queued(busy, streams)
            [late] = _together([target.complete(late_prompt, tokens, self.plan.temperature)])
            arrivals = [at for stream in streams for at in stream.arrivals_so_far()]
        if max(arrivals, default=0) < late.sent_at:
            raise _SpoiledError("the busy client's prompts were all answered before the newcomer came")
        sample = _sample([late_prompt], (late,), max(2, tokens // 2), _decode_rate)
        fairness = Fairness(late.first_token_seconds, alone.first_token_seconds, late.decode_seconds)
        return replace(sample, fairness=fairness)

    def _crowd(self, crowd: str, texts: list[str]) -> tuple[BenchTarget, Sequence[str | list[str]]]:
        """Return the busy client, and the prompts of each of its requests."""
        if crowd == "keys":
            if (endpoint := self.target.second_endpoint) is None:
                raise SkippedError("it needs two keys, which only the server of `bench MODEL` is given")
            return replace(self.target, endpoint=endpoint), texts
        if self.target.chat_only:
            raise SkippedError("it needs /v1/completions, to send many prompts in one request")
        return self.target, [texts]

    def _text(self, workload: str) -> Sample:
        turn = self.turn + self.attempt
        tasks = prompts.tasks(workload, turn)
        temperature = prompts.SAMPLED_TEMPERATURE if workload == "sampled" else 0
        tokens = self.plan.decode_tokens
        replies = _together(self.target.chat(task, tokens, temperature, turn) for task in tasks)
        rate = _total_rate if len(tasks) > 1 else _decode_rate
        return _sample(tasks, replies, min(_FEWEST_TEXT_TOKENS, tokens), rate)

    def _generate(self, texts: list[str], rate: Callable[[Sequence[Reply]], float]) -> Sample:
        tokens = self.plan.decode_tokens
        replies = _together(self.target.complete(text, tokens, self.plan.temperature) for text in texts)
        return _sample(texts, replies, max(2, tokens // 2), rate)

    def _new_prompt(self, name: str, tokens: int) -> str:
        return self.target.words(f"{self.run_id} {name} {tokens} {self.turn} {self.attempt}", tokens)

    def _check_room(self, tokens: int) -> None:
        if (context := self.target.context_tokens) and tokens > context:
            raise SkippedError(f"it needs {tokens:,} tokens, and the context holds {context:,}")

    def _prefill_rate(self, reply: Reply, asked_tokens: int) -> float:
        _check_whole(reply, asked_tokens)
        cached = reply.cached_tokens or 0
        by_chance = self.target.overhead_tokens + _CHANCE_HIT_TOKENS * self.target.tokens_per_word
        if cached > by_chance or cached >= reply.prompt_tokens:
            raise _SpoiledError(f"{cached:,} tokens of a new prompt came from a cache")
        return (reply.prompt_tokens - cached) / reply.first_token_seconds


def longest_pause(arrivals: Sequence[float], start: float, end: float) -> float:
    """Return the longest of the pauses that reach into the time from `start` to `end`."""
    if len(arrivals) < 2 or arrivals[-1] < end:
        raise _SpoiledError("the running stream ended before the long prompt was read")
    pairs = itertools.pairwise(arrivals)
    return max((later - earlier for earlier, later in pairs if later > start and earlier < end), default=0)


def _wait_until_queued(target: BenchTarget, streams: Sequence[Stream]) -> None:
    """Wait until an mlxserve has taken in all these requests.

    Before it knows their keys, it reads requests in the order of arrival. A newcomer within the burst would
    measure that, and not whether the queue is fair.
    """
    while (unfinished := sum(not stream.has_ended() for stream in streams)) > 0:
        if json.loads(target.endpoint.get("../status"))["requests"]["open"] >= unfinished:
            return
        time.sleep(_STATUS_SECONDS)


def _together(streams: Iterable[Stream]) -> tuple[Reply, ...]:
    with contextlib.ExitStack() as stack:
        running = [stack.enter_context(stream) for stream in streams]
        # Parsing one reply would delay the threads that still time the others.
        for stream in running:
            stream.wait()
        return tuple(stream.reply() for stream in running)


def _sample(
    texts: list[str], replies: tuple[Reply, ...], fewest_tokens: int, rate: Callable[[Sequence[Reply]], float]
) -> Sample:
    if (shortest := min(reply.completion_tokens for reply in replies)) < fewest_tokens:
        raise _SpoiledError(f"an answer stopped after {shortest} token(s)")
    shares = (prompts.repeated_share(text, reply.text) for text, reply in zip(texts, replies, strict=True))
    return Sample(rate(replies), replies, statistics.fmean(shares))


def _decode_rate(replies: Sequence[Reply]) -> float:
    [reply] = replies
    if len(reply.arrivals) < 2 or reply.decode_seconds < reply.decoded_tokens * _BUFFERED_TOKEN_SECONDS:
        raise _SpoiledError("the whole answer came at once, as it does behind a proxy that buffers")
    return reply.decoded_tokens / reply.decode_seconds


def _total_rate(replies: Sequence[Reply]) -> float:
    seconds = max(reply.ended_at for reply in replies) - min(reply.sent_at for reply in replies)
    return sum(reply.completion_tokens for reply in replies) / seconds


def _check_whole(reply: Reply, asked_tokens: int) -> None:
    if reply.prompt_tokens < 0.9 * asked_tokens - SHORT_PROMPT_TOKENS:
        raise SkippedError(f"the server cut the prompt of {asked_tokens:,} tokens to {reply.prompt_tokens:,}")
