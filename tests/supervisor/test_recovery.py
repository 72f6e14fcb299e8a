"""What becomes of requests when their engine dies, against puppets."""

import asyncio
import logging
import random
import re
from dataclasses import replace

import pytest

from mlxserve.core import wire
from mlxserve.core.errors import EngineUnavailableError, GaveUpError, RequestFailedError, UserError
from mlxserve.core.ranks import CONNECTING, Host, RankSettings
from mlxserve.core.request import Output, Request
from mlxserve.core.status import EngineStats
from mlxserve.supervisor.exit_cause import ExitCause
from mlxserve.supervisor.request_tracker import MAX_UNREAD_TOKENS
from tests.server import support
from tests.supervisor.puppets import CRASH, settle
from tests.waiting import until

INFO = replace(support.INFO, max_model_len=4096, kv_capacity_tokens=65536, max_step_tokens=2048)
KILL = ExitCause("it was killed", is_from_outside=True)


async def ask(supervisor, mark, length=1):
    async def tokens():
        request = Request((mark,) * length, 4096, prompt_logprobs=0)
        return [output.token async for output in supervisor.generate(request, mark)]

    task = asyncio.create_task(tokens())
    await settle()
    return task


def test_kills_from_outside_refuse_nobody(stage):
    async def scenario(supervisor, engines):
        await engines[0].say(INFO)
        reply = await ask(supervisor, 1)
        for token in range(6):
            await engines[-1].emit(token)
            await engines[-1].say(KILL)
            assert "it was killed" in supervisor.problem()
            await engines[-1].say(KILL, wire.Progress("for nobody"))  # and again while it loads
            await engines[-1].say(INFO)
            assert supervisor.problem() is None
            (request,) = engines[-1].requests.values()
            assert (tuple(request.generated), request.prompt_logprobs) == (tuple(range(token + 1)), None)
        await engines[-1].emit(6, "stop")
        assert (await reply, supervisor.stats.restarts_total) == (list(range(7)), 12)

    stage(scenario)


@pytest.mark.parametrize("seed", range(20))
def test_only_poisonous_requests_are_refused(stage, seed):
    """Each of them crashes the engine at a token of its own, or (at -1) as soon as it is taken in."""
    rng = random.Random(seed)
    marks = range(1, rng.randint(3, 9))
    poisons = {mark: rng.randint(-1, 8) for mark in rng.sample(marks, rng.randint(1, 2))}

    async def step(engine):
        batch = dict(list(engine.requests.items())[:4])
        if any(poisons.get(mark) == -1 for mark in engine.prompts):
            return False
        await engine.say(wire.Stepping(frozenset(batch)))
        events = []
        for request_id, request in batch.items():
            position = len(request.generated)
            if poisons.get(request.prompt[0]) == position:
                return False
            engine.requests[request_id] = replace(request, generated=(*request.generated, position))
            events.append((request_id, Output(position, "length" if position == 11 else None)))
            if position == 11:
                del engine.requests[request_id]
        await engine.say(wire.Report(events, EngineStats()))
        return True

    async def scenario(supervisor, engines):
        await engines[0].say(INFO)
        replies = {mark: await ask(supervisor, mark) for mark in marks}
        while not all(reply.done() for reply in replies.values()):
            if not await step(engines[-1]):
                await engines[-1].say(CRASH)
                await engines[-1].say(INFO)
        for mark, reply in replies.items():
            if mark in poisons:
                with pytest.raises(RequestFailedError, match=r"stopped the engine twice \(it crashed\)"):
                    await reply
                with pytest.raises(RequestFailedError, match="twice"):  # and at once when it comes again
                    (await ask(supervisor, mark)).result()
            else:
                assert await reply == list(range(12))
        assert len(engines) - 1 <= (3 if -1 in poisons.values() else 2) * len(poisons)

    stage(scenario)


def test_crashes_that_need_company_end_in_an_error_that_invites_a_retry(stage):
    async def scenario(supervisor, engines):
        await engines[0].say(INFO)
        replies = [await ask(supervisor, mark) for mark in (1, 2)]
        while not replies[0].done():
            await engines[-1].emit()
            if len(engines[-1].requests) == 2:
                await engines[-1].say(CRASH)
                await engines[-1].say(INFO)
        for reply in replies:
            with pytest.raises(EngineUnavailableError, match="stopped 4 times"):
                await reply

    stage(scenario)


def test_a_failed_restart_names_both_causes_and_is_tried_ever_less_often(stage, caplog):
    async def scenario(supervisor, engines):
        await engines[0].say(INFO)
        reply = await ask(supervisor, 1)
        await engines[0].say(ExitCause("rank 1 was lost"))
        for count in range(2, 7):
            await until(lambda count=count: len(engines) == count)
            await engines[-1].say(wire.Fatal("It cannot be reached."))
        with pytest.raises(EngineUnavailableError, match=r"rank 1 was lost.*cannot be reached"):
            await reply
        with pytest.raises(EngineUnavailableError, match="keeps trying"):
            supervisor.admit(1)
        await until(lambda: len(engines) == 7)
        await engines[-1].say(INFO)
        assert supervisor.problem() is None

    caplog.set_level(logging.INFO, "mlxserve")
    stage(scenario, {"first_delay_seconds": 0.01, "longest_delay_seconds": 0.05})
    assert re.findall(r"engine in (\S+) s", caplog.text) == ["0.01", "0.02", "0.04", "0.05", "0.05"]


def test_requests_do_not_wait_long_for_a_restart(stage):
    async def scenario(supervisor, engines):
        await engines[0].say(INFO)
        reply = await ask(supervisor, 1)
        await engines[0].say(ExitCause("rank 1 was lost"))
        with pytest.raises(EngineUnavailableError, match="rank 1 was lost"):
            await reply

    stage(scenario, {"resume_seconds": 0.02})


def test_a_stall_is_noticed_though_its_client_has_left(stage):
    async def scenario(supervisor, engines):
        await engines[0].say(INFO)
        reply = await ask(supervisor, 1)
        await until(supervisor.problem)
        reply.cancel()
        while len(engines) == 1:  # reports without steps are no progress
            await engines[0].say(wire.Report([], EngineStats(running=1)))
        assert "no progress" in supervisor.problem()
        assert not engines[0].was_closed_gently

    stage(scenario, {"unhealthy_seconds": 0.01, "frozen_seconds": 0.1})


def test_an_idle_engine_that_does_not_answer_is_replaced(stage):
    async def scenario(supervisor, engines):
        await engines[0].say(INFO)
        await until(supervisor.problem)
        await engines[0].say(wire.Report([], EngineStats()))
        assert supervisor.problem() is None
        await until(lambda: len(engines) == 2)

    stage(scenario, {"ping_seconds": 0.01, "unhealthy_seconds": 0.01, "frozen_seconds": 0.3})


def test_running_out_of_memory_lowers_the_pool_and_only_then_the_context(stage):
    async def run_out(engines, info, held_tokens):
        await engines[-1].say(info, wire.Report([], EngineStats(kv_allocated_tokens=held_tokens)))
        await engines[-1].say(ExitCause("no memory", lacked_memory=True))
        settings = engines[-1].settings
        tokens = settings.memory.kv_bytes // INFO.kv_bytes_per_token
        sizes = {"max_model_len": min(tokens, 4096), "max_step_tokens": settings.max_step_tokens}
        return replace(info, kv_capacity_tokens=tokens, **sizes)

    async def scenario(supervisor, engines):
        info, seen = INFO, []
        for held_tokens in (2048, 8192, 4096):
            info = await run_out(engines, info, held_tokens)
            seen.append((info.kv_capacity_tokens, info.max_model_len, info.max_step_tokens))
        assert seen == [(49152, 4096, 1024), (6144, 4096, 512), (4096, 4096, 256)]
        too_long = await ask(supervisor, 1, 4000)
        info = await run_out(engines, info, 4096)
        await engines[-1].say(info)
        with pytest.raises(EngineUnavailableError, match="room for 3,072 tokens"):
            await too_long

    stage(scenario)


def test_a_reply_that_is_not_read_leaves_the_engine_until_it_is(stage):
    async def scenario(supervisor, engines):
        (engine,) = engines
        await engine.say(INFO)
        outputs = supervisor.generate(Request((1,), 4000), 0)
        first = asyncio.ensure_future(anext(outputs))
        await settle()
        await engine.emit(0)
        (request_id,) = engine.requests
        await engine.say(wire.Report([(request_id, Output(n)) for n in range(1, 2000)], EngineStats()))
        assert (engine.requests, supervisor.stats.waiting) == ({}, 1)
        tokens = [(await first).token] + [(await anext(outputs)).token for _ in range(MAX_UNREAD_TOKENS)]
        assert [list(request.generated) for request in engine.requests.values()] == [tokens]
        assert tokens == list(range(MAX_UNREAD_TOKENS + 1))

        (request_id,) = engine.requests
        await engine.say(wire.Report([(request_id, Output(1))] * 2000, EngineStats()))
        await until(lambda: not supervisor.stats.waiting)
        with pytest.raises(EngineUnavailableError, match="did not read"):
            [output async for output in outputs]

    stage(scenario, {"unread_seconds": 0.5})


HELD_UP_DISPLAY = ExitCause("[METAL] Command buffer execution failed: Impacting Interactivity (0000000e)")


def test_holding_up_the_display_halves_the_step_until_it_is_the_shortest(stage):
    async def scenario(supervisor, engines):
        await engines[0].say(HELD_UP_DISPLAY)  # in the probe at its first start
        await engines[1].say(INFO)
        replies = [await ask(supervisor, mark) for mark in (1, 2)]
        for _ in range(4):
            await engines[-1].emit()
            await engines[-1].say(HELD_UP_DISPLAY)
            await engines[-1].say(INFO)
            assert engines[-1].prompts == [1, 2]  # neither runs alone, as a suspect would
        steps = [(each.settings.max_step_tokens, each.settings.step_seconds) for each in engines[1:]]
        assert steps == [(1024, 0.1), (512, 0.05), (256, 0.025), (128, 0.0125), (64, 0.00625)]
        await engines[-1].say(HELD_UP_DISPLAY)
        for reply in replies:
            with pytest.raises(EngineUnavailableError, match="Let the display sleep"):
                await reply

    stage(scenario)


@pytest.mark.parametrize(
    ("crash", "has_advice"), [(CRASH, False), (ExitCause("no memory", lacked_memory=True), True)]
)
def test_only_a_start_that_lacked_memory_gets_advice_on_memory(stage, crash, has_advice):
    async def scenario(supervisor, engines):
        await engines[0].say(crash)

    with pytest.raises(UserError, match="failed to start") as failure:
        stage(scenario)
    assert ("--quantize 4" in str(failure.value)) == has_advice


def test_only_failures_to_connect_jaccl_end_the_server(stage):
    connecting, connected = wire.Progress(CONNECTING), wire.Progress("Opening the model")
    no_link = (connecting, wire.Fatal("no link"))

    async def scenario(supervisor, engines):
        await engines[-1].say(INFO, KILL)
        host_is_down, memory_is_short = [wire.Fatal("no ssh")], (connecting, connected, wire.Fatal("no room"))
        for start in (*[host_is_down] * 4, no_link, no_link, *[memory_is_short] * 4, no_link, no_link):
            await engines[-1].say(*start)
        assert len(engines) == 14
        await engines[-1].say(*no_link)

    stage(scenario, ranks=RankSettings((Host("a"), Host("b")), backend="ring"))
    with pytest.raises(GaveUpError, match="failed to connect 3 times in a row"):
        stage(scenario, ranks=RankSettings((Host("a"), Host("b")), backend="jaccl"))
