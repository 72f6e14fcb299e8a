"""The real engine and scheduler over a runner without tensors."""

import itertools
import random
from collections import defaultdict

import pytest

from mlxserve.core.engine import Engine
from mlxserve.core.kv_cache.page_pool import PagePool
from mlxserve.core.memory.elastic import ElasticEngine, EngineDeps
from mlxserve.core.memory.ledger import Entry, Ledger
from mlxserve.core.memory.tenant import Tenant
from mlxserve.core.request import Origin, Request
from mlxserve.core.scheduler import request_queue
from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.scheduler.scheduler import Scheduler
from tests.core.simulated_runner import SimulatedRunner, expected_tokens

PAGE = 4
both_modes = pytest.mark.parametrize("overlaps", [False, True], ids=["eager", "overlapped"])


def make(overlaps=False, pages=64, **limits):
    defaults = {"max_model_len": pages * PAGE, "max_num_seqs": 8, "max_step_tokens": 16}
    runner = SimulatedRunner(PAGE, overlaps)
    return Engine(
        Scheduler(SchedulerConfig(PAGE, **defaults | limits), PagePool(pages, 2), runner), runner
    ), runner


def drain(engine):
    outputs = defaultdict(list)
    for _ in range(10_000):
        if not engine.busy:
            return outputs
        for request_id, output in engine.advance():
            outputs[request_id].append(output)
    pytest.fail("the engine never became idle")


def prompt(length, salt=0):
    return tuple(random.Random(salt).choices(range(200), k=length))


def mostly_periodic(digest, length):
    return 1 + length % 3 if digest % 11 else digest % 7


@both_modes
@pytest.mark.parametrize("seed", range(150))
def test_random_traffic_ends_with_the_right_tokens_and_no_page_held(overlaps, seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(request_queue, "GRACE_STEPS", rng.choice([1, 4, 64]))
    pages = rng.randint(3, 24)
    limits = {
        "max_num_seqs": rng.randint(1, 6),
        "max_step_tokens": rng.randint(1, 20),
        "max_step_scored": rng.randint(1, 6),
        "max_chunk_pairs": rng.choice([60, 2**25]),
        "prefix_caching": rng.random() < 0.8,
        "step_seconds": rng.choice([None, 0.005]),
        "ngram_drafts": rng.random() < 0.5,
        "draft_model": rng.random() < 0.5,
    }
    limits["mtp"] = not limits["draft_model"] and seed % 2 == 0
    engine, runner = make(overlaps, pages, **limits)
    if limits["ngram_drafts"]:
        runner.predict = mostly_periodic
    runner.predict_draft = lambda digest, length: runner.predict(digest, length) if digest % 5 else 1
    requests, cancelled, outputs = [], set(), defaultdict(list)
    for _ in range(120):
        if rng.random() < 0.2:
            tokens = prompt(rng.randint(1, pages * PAGE - 1), salt=rng.randrange(3))
            if requests and rng.random() < 0.3:  # the next turn of an earlier conversation
                earlier = rng.choice(requests)
                tokens = (*earlier.prompt, *expected_tokens(earlier, pages * PAGE, runner.predict), 9)
                tokens = tokens[: pages * PAGE - 1]
            stops = frozenset({0} if rng.random() < 0.4 else ())
            scoring = 0 if rng.random() < 0.2 else None
            origin = (
                Origin(rng.choice("abc"), rng.randrange(4), rng.choice([0, 0, 1])) if seed % 3 else Origin()
            )
            fields = {"stop_token_ids": stops, "prompt_logprobs": scoring, "origin": origin}
            requests.append(Request(tokens, rng.randint(1, 30), **fields))
            engine.add(len(requests) - 1, requests[-1])
        if requests and rng.random() < 0.05:
            cancelled.add(victim := rng.randrange(len(requests)))
            engine.cancel(victim)
        events = (
            engine.shrink(rng.randint(1, runner.pool_pages)) if runner.steps and rng.random() < 0.02 else []
        )
        for request_id, output in events + engine.advance():
            assert request_id not in cancelled
            outputs[request_id].append(output)
    for request_id, rest in drain(engine).items():
        outputs[request_id] += rest

    for request_id, request in enumerate(requests):
        got, expected = outputs[request_id], expected_tokens(request, pages * PAGE, runner.predict)
        assert [output.token for output in got] == (
            expected[: len(got)] if request_id in cancelled else expected
        )
        if request_id not in cancelled:
            reason = "stop" if expected[-1] in request.stop_token_ids else "length"
            assert [output.finish_reason for output in got] == [None] * (len(got) - 1) + [reason]
        if got and request.prompt_logprobs is not None:
            assert [logprob.value for logprob in got[0].prompt_logprobs] == list(
                range(len(request.prompt) - 1)
            )
    for step in runner.steps:
        assert step.pool_pages <= pages
        assert len(step.chunks) <= limits["max_num_seqs"]
        assert sum(chunk.count for chunk in step.chunks) <= limits["max_step_tokens"]
        assert sum(len(chunk.scored) for chunk in step.chunks) <= limits["max_step_scored"]
        for chunk in step.chunks:
            pairs = chunk.count * (chunk.start + chunk.count)
            assert chunk.count == 1 + chunk.draft_count or pairs <= limits["max_chunk_pairs"]
    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.kv_used_tokens) == (0, 0, 0)


@both_modes
def test_a_decode_rides_in_every_step_of_a_long_prefill(overlaps):
    engine, runner = make(overlaps)
    engine.add(0, Request(prompt(2), 50))
    engine.advance()
    engine.add(1, Request(prompt(45, salt=1), 1))
    drain(engine)
    assert [[chunk.count for chunk in step.chunks] for step in runner.steps[1:5]] == [[1, 15]] * 3 + [[1]]


def test_the_next_step_is_launched_before_the_last_is_collected():
    engine, runner = make(overlaps=True)
    engine.add(0, Request(prompt(2), 3))
    drain(engine)
    assert runner.calls == ["launch", "launch", "collect", "launch", "collect", "collect"]
    assert [step.chunks[0].tokens for step in runner.steps] == [prompt(2), None, None]


@both_modes
@pytest.mark.parametrize("steps_before", [0, 1, 5], ids=["queued", "in prefill", "in decode"])
def test_no_step_is_launched_for_a_cancelled_request(overlaps, steps_before):
    engine, runner = make(overlaps)
    engine.add(0, Request(prompt(40), 100))
    for _ in range(steps_before):
        engine.advance()
    engine.cancel(0)
    assert engine.stats().kv_used_tokens == 0
    assert drain(engine) == {}
    assert len(runner.steps) == steps_before


def test_a_cancelled_prefill_is_resumed_by_the_retry():
    engine, _ = make()
    engine.add(0, Request(prompt(60), 1))
    engine.advance()
    engine.advance()
    engine.cancel(0)
    engine.add(1, Request(prompt(60), 1))
    assert drain(engine)[1][0].cached_tokens == 32


def test_copies_of_a_prompt_share_its_pages_from_the_first_step():
    engine, _ = make(max_step_tokens=64)
    for request_id in range(4):
        engine.add(request_id, Request(prompt(41), 2))
    engine.advance()
    assert engine.stats().kv_used_tokens == 40 + 4 * PAGE


@pytest.mark.parametrize(("prefix_caching", "cached"), [(True, PAGE), (False, 0)])
def test_the_last_token_of_a_cached_prompt_is_computed_again(prefix_caching, cached):
    engine, _ = make(prefix_caching=prefix_caching)
    for request_id in range(2):
        engine.add(request_id, Request(prompt(2 * PAGE), 1))
        outputs = drain(engine)
    assert outputs[1][0].cached_tokens == cached


def test_a_step_does_not_grow_with_depth():
    engine, runner = make(pages=128)
    engine.add(0, Request(prompt(3), 300))
    drain(engine)
    assert all(not step.started and len(step.chunks[0].new_pages) <= 1 for step in runner.steps[1:])


@pytest.mark.parametrize("length", [0, 64 * PAGE])
def test_a_prompt_that_could_never_run_is_refused(length):
    engine, _ = make()
    with pytest.raises(ValueError, match="cannot run"):
        engine.add(0, Request(prompt(length), 1))
    assert not engine.busy


@pytest.mark.parametrize("turns", [1, 3])
def test_side_requests_do_not_evict_the_conversation(turns):
    """They share its system prompt, and together are several times the size of the pool."""
    engine, _ = make(pages=64)
    ids = itertools.count()

    def cached_tokens(tokens):
        engine.add(request_id := next(ids), Request(tokens, 1))
        return drain(engine)[request_id][0].cached_tokens

    for turn in range(turns):
        cached_tokens(conversation := prompt(161 + 8 * turn))
    for salt in range(1, 30):
        cached_tokens((*prompt(8), *prompt(25, salt)))
    assert cached_tokens(conversation) == len(conversation) - 1
    # One that is left for good does go in the end.
    for salt in range(30, 230):
        cached_tokens(prompt(33, salt))
    assert cached_tokens(conversation) == 0


@pytest.mark.parametrize("rival", ["side requests", "another conversation"])
def test_abandoned_conversations_do_not_outlast_a_live_one(rival):
    engine, _ = make(pages=400, max_step_tokens=256)
    ids = itertools.count()

    def cached_tokens(tokens):
        engine.add(request_id := next(ids), Request(tokens, 1))
        return drain(engine)[request_id][0].cached_tokens

    for salt in (1, 1, 2, 2, 3, 3):
        cached_tokens(prompt(600, salt))
    misses = 0
    for turn in range(12):
        length = 81 + 8 * turn
        misses += cached_tokens(prompt(length, salt=4)) < length - 9 and turn > 0
        cached_tokens(prompt(33, 10 + turn) if rival == "side requests" else prompt(length, salt=5))
    # Its first turn cannot be told from a side request.
    assert misses <= 1


def test_an_engine_keeps_its_device_warm_for_two_minutes_after_its_work(tmp_path):
    now, ticks = [0.0], []
    tenant = Tenant(Ledger(tmp_path), Entry(limit_bytes=2**30))
    deps = EngineDeps(tenant, clock=lambda: now[0], keep_warm=lambda: ticks.append(now[0]))
    engine = ElasticEngine(SimulatedRunner(PAGE, False), SchedulerConfig(PAGE, 64, 1, 16), 16, 1024, deps)
    now[0] = 1000
    engine.add(0, Request(prompt(5), 3))
    assert (len(drain(engine)[0]), ticks) == (3, [])
    while now[0] < 1300:
        now[0] += engine.pause_seconds
        engine.advance()
    assert ticks == [1000 + half / 2 for half in range(1, 240)]


def test_a_batch_of_prompts_does_not_hold_up_a_newcomers_first_token():
    engine, runner = make(max_step_tokens=64, pages=200)
    for request_id in range(24):
        engine.add(request_id, Request(prompt(6, request_id), 3, origin=Origin("a", 0)))
    engine.advance()
    engine.add(99, Request(prompt(6, 99), 3, origin=Origin("a", 1)))
    drain(engine)
    started = [[start.sequence_id for start in step.started] for step in runner.steps if step.started]
    assert [len(each) for each in started[:3]] == [8, 1, 7]
    assert started[1] == [99]
