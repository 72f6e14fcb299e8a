"""Runs a job on the engine, as the one stream of events that every API translates."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from mlxserve.core.errors import RequestFailedError
from mlxserve.core.request import Output
from mlxserve.server.cache_misses import LONG_TOKENS
from mlxserve.server.job import Job
from mlxserve.server.metrics import Metrics
from mlxserve.server.model import ServedModel
from mlxserve.text.reply import Piece, ReplyReader


@dataclass(frozen=True, slots=True)
class Event:
    """One token of one choice. The choice ends with the event whose piece has a finish reason."""

    choice: int
    first: bool
    output: Output
    piece: Piece


@dataclass(slots=True)
class Usage:
    """A prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0


class Generation:
    def __init__(self, model: ServedModel, job: Job, metrics: Metrics, arrived_at: float) -> None:
        self._model = model
        self._job = job
        self._activity = metrics.activity
        self._arrived_at = arrived_at
        self.usage = Usage(sum(len(request.prompt) for request in job.requests[:: job.choices_per_prompt]))
        """Counts the events that have been yielded so far."""

    async def events(self) -> AsyncGenerator[Event, None]:
        """Closing this, or the failure of one choice, cancels every choice that is still running."""
        info = await self._model.engine.describe(self._arrived_at)
        self._job = self._job.within(info.max_model_len)
        choices = [self._choice_events(choice) for choice in range(len(self._job.requests))]
        lengths = [0] * len(choices)
        async with aclosing(choices[0] if len(choices) == 1 else _interleave(choices)) as events:
            async for event in events:
                self.usage.completion_tokens += 1
                lengths[event.choice] += 1
                if event.first and event.choice % self._job.choices_per_prompt == 0:
                    self.usage.cached_tokens += event.output.cached_tokens
                yield event
        self._activity.note_choices(self._model.name, lengths, self._job.choices_per_prompt)

    async def _choice_events(self, choice: int) -> AsyncGenerator[Event, None]:
        request = self._job.requests[choice]
        reader = ReplyReader(self._model.codec(), request, self._job.reply_format)
        with self._activity.follow(self._model.name, request, self._arrived_at) as trace:
            async with aclosing(self._model.engine.generate(request, self._arrived_at)) as outputs:
                async for output in outputs:
                    self._activity.note_token(trace, output)
                    if first := trace.generated_tokens == 1:
                        self._note_prompt(choice, output.cached_tokens)
                    event = Event(choice, first, output, reader.read(output))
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
        model, request, info = self._model, self._job.requests[choice], self._model.engine.info
        is_cacheable = info and info.prefix_caching and request.prompt_logprobs is None
        if choice == 0 and is_cacheable and len(request.prompt) >= LONG_TOKENS:
            arguments = (model.codec(), request.prompt, self._job.messages, cached_tokens, request.cache_salt)
            asyncio.get_running_loop().run_in_executor(None, model.cache_misses.note, *arguments)


async def _interleave(choices: Sequence[AsyncGenerator[Event, None]]) -> AsyncGenerator[Event, None]:
    # Bounded, so that the supervisor sees when a client stops reading.
    arrivals: asyncio.Queue[Event | Exception] = asyncio.Queue(len(choices))

    async def forward(events: AsyncGenerator[Event, None]) -> None:
        try:
            async for event in events:
                await arrivals.put(event)
        except Exception as error:
            await arrivals.put(error)

    tasks = [asyncio.create_task(forward(events)) for events in choices]
    try:
        unfinished = len(tasks)
        while unfinished:
            arrival = await arrivals.get()
            if isinstance(arrival, Exception):
                raise arrival
            unfinished -= arrival.piece.finish_reason is not None
            yield arrival
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
