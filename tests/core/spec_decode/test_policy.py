"""Tests when speculation pays and when it stops, on a simulated clock."""

import random
import tracemalloc

import pytest

from mlxserve.core.request import Request, packed
from mlxserve.core.spec_decode.ngram import NgramIndex
from tests.core.simulated_runner import expected_tokens
from tests.core.test_engine import both_modes, drain, make, prompt

TEXT = prompt(300)


def edits(digest, length):
    return TEXT[length % len(TEXT)] if digest % 40 else 201


def prose(digest, length):
    """Few words, so that short phrases recur and then go on differently."""
    return digest % 4


def speedup(
    overlaps, predict, clients=1, row_cost=0.1, draft_cost=0.05, draft_errs_in=10, rounds=None, **limits
):
    """`rounds` holds batches of requests, each of which is sent once the one before has ended."""
    rounds = rounds or [[Request((*TEXT[:-1], 210 + client), 250) for client in range(clients)]]
    seconds = []
    for chosen in ({}, limits):
        engine, runner = make(overlaps, pages=2000, max_step_tokens=256, **chosen)
        runner.predict = predict
        runner.predict_draft = lambda digest, length: (
            predict(digest, length) + (digest // 64 % draft_errs_in == 0)
        )
        noise = random.Random(0)

        def step_seconds(step, noise=noise):
            rows = sum(chunk.count for chunk in step.chunks)
            passes = max(max(chunk.draft_count for chunk in step.chunks), 1) if step.runs_drafter else 0
            draft = draft_cost * (passes + row_cost * sum(chunk.count for chunk in step.draft_chunks))
            return 0.01 * (1 + row_cost * (rows - 1) + draft) * noise.uniform(0.9, 1.1)

        runner.step_seconds = step_seconds
        for number, requests in enumerate(rounds):
            for request_id, request in enumerate(requests, 100 * number):
                engine.add(request_id, request)
            outputs = drain(engine)
            for request_id, request in enumerate(requests, 100 * number):
                assert [each.token for each in outputs[request_id]] == expected_tokens(request, 8000, predict)
        seconds.append(runner.seconds)
    return seconds[0] / seconds[1]


@both_modes
@pytest.mark.parametrize(("clients", "least"), [(1, 2), (4, 1.3)])
def test_ngrams_speed_up_an_edit(overlaps, clients, least):
    assert speedup(overlaps, edits, clients, ngram_drafts=True) > least


@both_modes
@pytest.mark.parametrize(("clients", "least"), [(1, 1.5), (8, 1.1)])
def test_a_good_draft_model_speeds_up_prose(overlaps, clients, least):
    assert speedup(overlaps, prose, clients, draft_model=True) > least


@both_modes
@pytest.mark.parametrize(("clients", "least"), [(1, 1.5), (8, 1.1)])
def test_an_mtp_head_speeds_up_prose_beside_misleading_ngrams(overlaps, clients, least):
    assert speedup(overlaps, prose, clients, draft_errs_in=5, mtp=True, ngram_drafts=True) > least


def test_the_first_long_prompt_earns_the_prefill_of_a_much_smaller_draft_model():
    rounds = [[Request(prompt(4000), 250)]]
    assert speedup(True, prose, draft_cost=0.03, rounds=rounds, draft_model=True) > 1.15


def test_short_replies_do_not_each_lose_the_draft_models_prefill():
    rounds = [[Request(prompt(300, salt), 8)] for salt in range(20)]
    assert speedup(True, prose, draft_cost=0.2, rounds=rounds, draft_model=True) > 0.95


@both_modes
@pytest.mark.parametrize("clients", [1, 8])
@pytest.mark.parametrize(
    ("predict", "case"),
    [
        (prose, {"ngram_drafts": True}),
        (edits, {"ngram_drafts": True, "row_cost": 1.0}),
        (prose, {"draft_model": True, "draft_errs_in": 1}),
        (prose, {"draft_model": True, "draft_cost": 1.0}),
        (prose, {"mtp": True, "draft_errs_in": 1}),
    ],
    ids=[
        "misleading text",
        "no spare arithmetic",
        "a wrong draft model",
        "a slow draft model",
        "a wrong head",
    ],
)
def test_it_backs_off(overlaps, clients, predict, case):
    assert speedup(overlaps, predict, clients, **case) > 0.95


@both_modes
def test_a_neighbour_that_copies_does_not_slow_down_prose(overlaps):
    def finished_at(ngram_drafts):
        engine, runner = make(overlaps, pages=2000, max_step_tokens=256, ngram_drafts=ngram_drafts)
        runner.predict = lambda digest, length: digest % 200 if length < len(TEXT) else edits(digest, length)
        runner.step_seconds = lambda step: 0.01 + 0.001 * sum(chunk.count for chunk in step.chunks)
        engine.add(0, Request(TEXT, 5000))
        engine.add(1, Request((210,), 250))
        while not any(id_ == 1 and output.finish_reason for id_, output in engine.advance()):
            pass
        assert (engine.stats().accepted_tokens_total > 0) == ngram_drafts
        return runner.seconds

    assert finished_at(False) / finished_at(True) > 0.95


def test_the_draft_model_does_not_prefill_a_cached_prefix_again():
    engine, runner = make(pages=2000, max_step_tokens=256, draft_model=True)
    runner.step_seconds = lambda step: 0.01 + 0.0001 * len(step.draft_chunks)
    for request_id in range(2):
        first_step = len(runner.steps)
        engine.add(request_id, Request(TEXT, 100))
        drain(engine)
    starts = [chunk.start for step in runner.steps[first_step:] for chunk in step.draft_chunks]
    assert min(starts) == len(TEXT) - 4


def looked_up(tokens, count):
    lookup = NgramIndex(tokens)
    lookup.index_back(len(tokens))
    return lookup.propose(count, 0)[0]


def test_lookup_prefers_the_longer_match_to_the_later():
    tokens = [*range(1, 20), 50, 51, 8, 9, 10, 60, 61, *range(3, 11)]
    assert looked_up(tokens, 3) == [11, 12, 13]


def test_lookup_continues_a_loop_beyond_its_end():
    assert looked_up([9] * 6 + [1, 2] * 4, 5) == [1, 2, 1, 2, 1]


def test_a_full_batch_of_long_prompts_keeps_small_tables_that_still_draft():
    tokens = packed(range(113_000))
    tracemalloc.start()
    lookups = [NgramIndex(tokens, batch=64) for _ in range(64)]
    size_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size_bytes < 17 * 2**20
    lookups[0].index_back(256)
    for token in range(112_900, 112_910):
        tokens.append(token)
        drafts, _ = lookups[0].propose(2, 0)
    assert drafts == [112_910, 112_911]
