"""What open requests cost, and who may open more."""

import asyncio
import contextlib
import random
import tracemalloc
from dataclasses import replace

import pytest

from mlxserve.core import wire
from mlxserve.core.errors import EngineUnavailableError, RequestFailedError
from mlxserve.core.kv_cache.page_pool import PagePool
from mlxserve.core.request import Logprob, Logprobs, Origin, Output, Request, Sampling, packed
from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.scheduler.scheduler import Scheduler
from mlxserve.supervisor.request_state import MAX_UNREAD_TOKENS, RequestState, queued_bytes
from mlxserve.supervisor.request_tracker import RequestTracker

LIMITS = SchedulerConfig(32, 2**17, 16, 2048)


def peak_bytes(work):
    asyncio.run(work())  # fills the interpreter's free lists
    tracemalloc.start()
    try:
        asyncio.run(work())
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def logprob(seed, top=20):
    return Logprob(-seed / 4, tuple((1000 + seed + rank, -rank / 2) for rank in range(top)))


@pytest.mark.parametrize(("prompts", "copies", "length"), [(40, 1, 20_000), (1, 128, 100_000), (200, 1, 5)])
def test_queued_requests_take_no_more_than_they_are_charged(prompts, copies, length):
    pattern = packed(range(1000, 1000 + length))

    async def queue():
        tracker, socket, decoder = RequestTracker(), bytearray(), wire.FrameReader()
        scheduler = Scheduler(LIMITS, PagePool(4096, 0), None)
        tracker.attach(lambda message: socket.extend(wire.encode(message)), LIMITS.max_model_len)
        with contextlib.ExitStack() as states:
            for number in range(prompts):
                prompt = packed([number]) + pattern[1:]
                for seed in range(copies):
                    request = Request(prompt, 1, Sampling(seed=seed), origin=Origin("a", number))
                    states.enter_context(tracker.open(request, 0))
            assert len(socket) < prompts * (4 * length + 1000 * copies)
            for start in range(0, len(socket), 65536):
                for add in decoder.feed(socket[start : start + 65536]):
                    scheduler.add(add.request_id, add.request)
            assert scheduler.stats().waiting == prompts * copies

    charged_bytes = prompts * queued_bytes(Request(pattern, 1), copies)
    assert charged_bytes / 8 < peak_bytes(queue) <= charged_bytes


def test_copies_that_arrive_apart_or_were_preempted_share_one_prompt():
    async def queue():
        scheduler = Scheduler(LIMITS, PagePool(4096, 0), None)
        for id_ in range(50):
            scheduler.add(id_, Request(pattern[:], 9, generated=packed([id_])))
        for sequence in scheduler.sequences:
            sequence.note_running()
            sequence.note_preempted()
            assert list(sequence.tokens[-2:]) == [pattern[-1], sequence.id]

    pattern = packed(range(100_000))
    assert peak_bytes(queue) < 5 * 4 * len(pattern)


def test_the_engine_gets_each_request_as_it_was_made():
    rng, decoder, previous = random.Random(0), wire.FrameReader(), None
    for id_ in range(200):
        request = Request(
            packed([rng.randrange(2)]),
            rng.randint(1, 2),
            Sampling(seed=id_, logit_bias=rng.choice([(), ((1, 2.0),)])),
            frozenset({rng.randrange(2)}),
            grammar=rng.choice([None, "a", "b"]),
            cache_salt=rng.choice(["", "s"]),
            message_ends=rng.choice([(), (1,)]),
        )
        add = wire.Add(id_, request, 0)
        assert decoder.feed(wire.encode(add.after(previous))) == [add]
        previous = request


@pytest.mark.parametrize("top", [None, 0, 3])
def test_a_request_state_gives_back_what_it_was_given_however_slowly_it_is_read(top):
    async def scenario():
        rng, state, read = random.Random(top), RequestState(Request((1,), 9), 0), []
        given = [Output(n, None, None if top is None else logprob(n, top), 7) for n in range(3000)]
        given[0] = replace(given[0], prompt_logprobs=Logprobs([logprob(1)]))
        given[-1] = replace(given[-1], finish_reason="stop")
        for index, output in enumerate(given):
            state.put(output)
            while state.unread > (0 if index % 1400 == 1399 else rng.randint(50, 400)):
                read.append(await state.next())
        state.put(RequestFailedError("late"))
        read += [await state.next() for _ in range(state.unread)]
        assert read == given
        with pytest.raises(RequestFailedError):
            await state.next()

    asyncio.run(scenario())


def test_unread_outputs_and_prompt_logprobs_take_no_more_than_they_are_charged():
    async def leave_unread():
        states = [RequestState(streamed, 0) for _ in range(4)]
        for state in states:
            for n in range(MAX_UNREAD_TOKENS):
                state.put(Output(n, logprob=logprob(n)))

    async def score():
        output = Output(1, prompt_logprobs=Logprobs(map(logprob, range(len(scored.prompt) - 1))))
        (report,) = wire.FrameReader().feed(wire.encode(wire.Report([(0, output)], None)))
        assert report.events[0][1].prompt_logprobs[-1] == logprob(len(scored.prompt) - 2)

    streamed = Request((1,), MAX_UNREAD_TOKENS, logprobs=20)
    scored = Request(packed(range(3000)), 1, prompt_logprobs=20)
    assert peak_bytes(leave_unread) <= queued_bytes(streamed, 4)
    assert peak_bytes(score) <= queued_bytes(scored)


def test_a_client_that_fills_the_queue_does_not_shut_another_out():
    async def scenario():
        tracker = RequestTracker()
        with contextlib.ExitStack() as states:

            def fill(client):
                for count in range(99):
                    try:
                        tracker.check_room(client, 1, 12)
                    except EngineUnavailableError:
                        return count
                    states.enter_context(tracker.open(Request((1,), 1, origin=Origin(client)), 0))

            assert [fill(client) for client in "abca"] == [12, 6, 4, 0]
        tracker.check_room("d", 12, 12)
        with pytest.raises(EngineUnavailableError, match="queue is full"):
            tracker.check_room("d", 13, 12)

    asyncio.run(scenario())
