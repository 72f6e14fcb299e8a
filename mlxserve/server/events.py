"""Runs a job on the engine, as the one stream of events that every API translates."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import TypeVar

from starlette.requests import Request

from mlxserve.core.errors import EngineUnavailableError, RequestFailedError
from mlxserve.core.request import Output
from mlxserve.server.job import Job, stamped
from mlxserve.server.job_memory import JobMemory
from mlxserve.server.memory import RequestMemory, reservation_of
from mlxserve.server.model import ModelVersion
from mlxserve.server.monitoring.activity import ActivityTracker
from mlxserve.server.monitoring.cache_misses import LONG_TOKENS
from mlxserve.server.monitoring.record import record_of
from mlxserve.text.reply import ReplyPiece, ReplyReader

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class TokenEvent:
    """One token of one choice. The choice ends with the event whose piece has a finish reason."""

    choice: int
    first: bool
    output: Output
    piece: ReplyPiece


@dataclass(slots=True)
class Usage:
    """A request's counts of tokens. A prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0


class Generation:
    """Runs the choices of one HTTP request, in its client's name and within its reservation."""

    def __init__(
        self, request: Request, model: ModelVersion, job: Job, arrived_at: float, parsed_bytes: int
    ) -> None:
        """`parsed_bytes` is what the front keeps of the request, with the job."""
        self.model = model
        self.job = replace(job, requests=stamped(job.requests, record_of(request)))
        self.record = record_of(request)
        self._arrived_at = arrived_at
        self._parsed_bytes = parsed_bytes
        self._activity: ActivityTracker = request.app.state.metrics.activity
        self._request_memory: RequestMemory = request.app.state.request_memory
        self._reservation = reservation_of(request)
        self.usage = Usage(sum(len(each.prompt) for each in job.requests[:: job.choices_per_prompt]))
        """Counts the events that have been yielded so far."""

    async def events(self) -> AsyncGenerator[TokenEvent, None]:
        """Yield an event for each token.

        Closing this, or the failure of one choice, cancels all the others.
        """
        if self.model.max_model_len is None:
            # What the replies may take is known only once the model has loaded.
            await JobMemory(self._reservation, self.job, self._parsed_bytes).reserve_queue()
        info = await self.model.engine.describe(self._arrived_at)
        if self.job.requests[0].tiles and not info.images:
            # Now that this is known, a repeat is treated as any text model treats images.
            raise EngineUnavailableError("The model has loaded without its vision tower. Send this again.")
        job = self.job = self.job.within(info.max_model_len)
        memory = JobMemory(self._reservation, job, self._parsed_bytes)
        await memory.reserve()
        choices = [self._choice_events(choice) for choice in range(len(job.requests))]
        lengths, covered = [0] * len(choices), [0] * len(choices)
        async with aclosing(choices[0] if len(choices) == 1 else interleave(choices, len(choices))) as events:
            async for event in events:
                choice = event.choice
                self.usage.completion_tokens += 1
                lengths[choice] += 1
                if event.first and choice % job.choices_per_prompt == 0:
                    self.usage.cached_tokens += event.output.cached_tokens
                if lengths[choice] > covered[choice]:
                    covered[choice] = await memory.grow(choice, lengths[choice], event.piece.offset_chars)
                yield event
                if event.piece.finish_reason:
                    memory.finish(choice, lengths[choice], event.piece.offset_chars)
        self._activity.note_choices(self.model.name, lengths, job.choices_per_prompt)

    async def _choice_events(self, choice: int) -> AsyncGenerator[TokenEvent, None]:
        request, is_copy = self.job.requests[choice], choice % self.job.choices_per_prompt != 0
        reader = ReplyReader(self.model.codec(), request, self.job.reply_format, self.record.cache_scope)
        with self._activity.follow(self.model, request, is_copy=is_copy) as trace:
            async with aclosing(
                self.model.engine.generate(request, self._arrived_at, trace.note_prefill)
            ) as outputs:
                async for output in outputs:
                    self._activity.note_token(trace, output)
                    if first := trace.generated_tokens == 1:
                        self._note_prompt(choice, output.cached_tokens)
                    event = TokenEvent(choice, first, output, reader.read(output))
                    if name := event.piece.broken_call:
                        # Nothing but an error keeps every client from running the part that it has.
                        raise RequestFailedError(
                            f"The model's call of {name!r} broke off or is malformed, so it must not be run. "
                            "Send the request again, or set strict on the tool to keep its calls valid."
                        )
                    if event.piece.finish_reason:
                        trace.outcome = event.piece.finish_reason
                        break
                    yield event
                else:
                    raise RequestFailedError("The engine ended the reply early. Send the request again.")
        # The engine's generator is closed by now, so a stop string frees it without waiting for the client.
        yield event

    def _note_prompt(self, choice: int, cached_tokens: int) -> None:
        model, request, info = self.model, self.job.requests[choice], self.model.engine.info
        is_cacheable = info and info.prefix_caching and request.prompt_logprobs is None
        if choice == 0 and is_cacheable and len(request.prompt) >= LONG_TOKENS:
            vocabulary = model.codec().vocabulary
            model.cache_misses.note(self._request_memory, vocabulary, request, self.job.marks, cached_tokens)


async def interleave(sources: Iterable[AsyncGenerator[_T, None]], at_once: int) -> AsyncGenerator[_T, None]:
    """Yield what the sources yield, as it comes, with so many of them open at a time.

    Closing this, or an error in one of them, closes them all.
    """
    # Bounded, so that the supervisor sees when a client stops reading. None says that a task has ended.
    arrivals: asyncio.Queue[_T | Exception | None] = asyncio.Queue(at_once)
    unopened = iter(sources)

    async def forward() -> None:
        try:
            for source in unopened:
                async with aclosing(source):
                    async for value in source:
                        await arrivals.put(value)
        except Exception as error:
            await arrivals.put(error)
        else:
            await arrivals.put(None)

    tasks = [asyncio.create_task(forward()) for _ in range(at_once)]
    try:
        for _ in tasks:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
