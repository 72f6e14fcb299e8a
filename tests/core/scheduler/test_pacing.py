"""Who waits for a long prompt, on a simulated clock."""

import itertools
import random

import pytest

from mlxserve.core.request import Request
from tests.core.test_engine import both_modes, drain, make, prompt


def paced(overlaps, token_seconds=0.002, fixed_seconds=0.01, true_even_depth=400, **limits):
    """The scheduler is told 800 for the even depth, so its model of the cost is wrong."""
    limits = {"max_step_tokens": 512, "step_seconds": 0.2, "even_depth_tokens": 800} | limits
    engine, runner = make(overlaps, pages=2000, **limits)
    runner.step_seconds = lambda step: (
        fixed_seconds
        + sum(token_seconds * chunk.count * (1 + chunk.start / true_even_depth) for chunk in step.chunks)
    )
    return engine, runner


def token_times(engine, runner, request_id, until_id):
    times = [runner.seconds]
    while True:
        ids = [id_ for id_, _ in engine.advance()]
        times += [runner.seconds] * (request_id in ids)
        if until_id in ids:
            return times


@both_modes
@pytest.mark.parametrize(("step_seconds", "pauses"), [(0.2, False), (None, True)])
def test_a_stream_does_not_pause_while_a_long_prompt_is_prefilled(overlaps, step_seconds, pauses):
    engine, runner = paced(overlaps, step_seconds=step_seconds)
    engine.add(0, Request(prompt(20), 5000))
    token_times(engine, runner, 0, 0)
    engine.add(1, Request(prompt(1500, salt=1), 1))
    times = token_times(engine, runner, 0, 1)
    assert (max(b - a for a, b in itertools.pairwise(times)) > 0.3) == pauses


@both_modes
def test_chunks_stay_long_where_decoding_alone_takes_the_allowance(overlaps):
    engine, runner = paced(overlaps, fixed_seconds=1, true_even_depth=10**6)
    engine.add(0, Request(prompt(20), 5000))
    for _ in range(10):
        engine.advance()
    engine.add(1, Request(prompt(3000, salt=1), 1))
    assert len(token_times(engine, runner, 0, 1)) < 25


@both_modes
def test_a_short_prompt_passes_long_ones(overlaps):
    engine, runner = paced(overlaps)
    for request_id in range(2):
        engine.add(request_id, Request(prompt(1500, salt=request_id), 1))
    engine.advance()
    engine.add(2, Request(prompt(30, salt=2), 1))
    assert list(drain(engine)) == [2, 0, 1]
    assert any(chunk.sequence_id == 2 and chunk.samples for step in runner.steps[:4] for chunk in step.chunks)


@both_modes
def test_a_flood_of_short_prompts_does_not_starve_a_long_one(overlaps):
    engine, _ = make(overlaps, pages=2000, max_step_tokens=16)
    engine.add(0, Request(prompt(200), 1))
    finished = []
    for request_id in range(1, 60):
        engine.add(request_id, Request(prompt(20, salt=request_id), 1))
        finished += [id_ for id_, _ in engine.advance()]
    assert finished.index(0) > 10


@both_modes
@pytest.mark.parametrize("seed", range(10))
def test_a_shared_prefix_is_prefilled_once_whoever_passes(overlaps, seed):
    engine, _ = make(overlaps, pages=2000, max_step_tokens=16)
    rng = random.Random(seed)
    tails = [rng.choice([2, 30, 400]) for _ in range(5)]
    for request_id, tail in enumerate(tails):
        engine.add(request_id, Request((*prompt(100), 200 + request_id, *prompt(tail - 1)), 1))
    drain(engine)
    assert engine.stats().prefill_tokens_total == 100 + sum(tails)


@both_modes
def test_a_short_prompt_passes_where_the_least_chunk_takes_the_whole_step(overlaps):
    engine, _ = paced(overlaps, token_seconds=0.05, max_step_tokens=64)
    engine.add(0, Request(prompt(1500), 1))
    for _ in range(3):
        engine.advance()
    engine.add(1, Request(prompt(30, salt=1), 1))
    assert [id_ for _ in range(5) for id_, _ in engine.advance()] == [1]


@both_modes
@pytest.mark.parametrize(
    "shorter", [prompt(3000), prompt(3000, salt=1)], ids=["shares its start", "finds no memory"]
)
def test_a_prompt_that_cannot_pass_does_not_shorten_the_chunks(overlaps, shorter):
    def steps_to_read_the_start(*others):
        engine, runner = paced(overlaps, true_even_depth=800)
        for request_id, tokens in enumerate([prompt(7900), *others]):
            engine.add(request_id, Request(tokens, 1))
        drain(engine)
        return sum(
            chunk.sequence_id == 0 and chunk.start < 2900 for step in runner.steps for chunk in step.chunks
        )

    assert steps_to_read_the_start(shorter) <= steps_to_read_the_start() + 1


@both_modes
def test_short_prompts_with_logprobs_do_not_starve_a_long_one(overlaps):
    engine, runner = make(overlaps, pages=2000, max_step_scored=4)
    engine.add(0, Request(prompt(200), 1, prompt_logprobs=0))
    for request_id in range(1, 20):
        engine.add(request_id, Request(prompt(20, salt=request_id), 1, prompt_logprobs=0))
        engine.advance()
    assert all(any(chunk.sequence_id == 0 for chunk in step.chunks) for step in runner.steps)


@both_modes
@pytest.mark.parametrize("tokens_per_second", [30, 180, 5000])
def test_the_first_steps_are_paced_too(overlaps, tokens_per_second):
    limits = {"max_step_tokens": 2048, "max_model_len": 8000, "even_depth_tokens": 10**6}
    engine, runner = paced(overlaps, token_seconds=1 / tokens_per_second, true_even_depth=10**6, **limits)
    engine.add(0, Request(prompt(7000), 1))
    drain(engine)
    assert max(map(runner.step_seconds, runner.steps)) < 2.2
    assert runner.seconds < 1.05 * 7000 / tokens_per_second
