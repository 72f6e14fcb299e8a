"""A recurrent state keeps exactly the accepted drafts, whoever made them."""

import contextlib
import random
from collections import defaultdict

import pytest
import torch

from mlxserve.core.settings import SharingSettings
from tests import mtp, tiny
from tests.runtime.paged.test_hybrid import assert_exact, request_for
from tests.runtime.paged.test_speculation import REQUESTS
from tests.runtime.support import IMPLEMENTATIONS, draft_whatever_it_costs, engine_on, generate, tokens_of


@pytest.fixture(autouse=True)
def ragged_drafts(monkeypatch):
    rng = random.Random(0)
    draft_whatever_it_costs(monkeypatch, lambda sequences: rng.choices([0, 1, 3, 3, 3, 5], k=sequences))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return mtp.write_model(tmp_path_factory.mktemp("trained"), is_trained=True, **tiny.HYBRID)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("hybrid"), dtype=torch.float32, **tiny.NEXT)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("clients", [1, 4])
def test_a_head_that_is_right_three_times_in_four_changes_no_logprob(trained, implementation, clients):
    requests = [request_for(tiny.random_tokens(seed, 9 + 23 * seed), 24) for seed in range(clients)]
    with engine_on(implementation, trained, speculative="mtp") as engine:
        assert_exact(trained, requests, generate(engine, requests))
        stats = engine.stats()
    assert stats.generated_tokens_total / 4 < stats.accepted_tokens_total < stats.guessed_tokens_total


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    "source", [*(pytest.param(each, marks=pytest.mark.slow) for each in ("ngram", "draft model")), "mtp"]
)
def test_greedy_and_seeded_output_is_unchanged(hybrid, trained, implementation, source):
    folder = trained if source == "mtp" else hybrid
    settings = {"draft_model_path": hybrid} if source == "draft model" else {"speculative": source}
    with engine_on("mlx", folder) as engine:
        plain = generate(engine, REQUESTS)
    with engine_on(implementation, folder, **settings) as engine:
        drafted = generate(engine, REQUESTS)
        assert 0 < engine.stats().accepted_tokens_total < engine.stats().guessed_tokens_total
    assert list(map(tokens_of, drafted)) == list(map(tokens_of, plain))
    assert_exact(folder, REQUESTS[:2], drafted[:2])


@pytest.mark.parametrize("implementation", ["mlx", *IMPLEMENTATIONS[2:]])
def test_a_recurrent_draft_model_that_is_the_served_one_is_always_right(hybrid, implementation):
    requests = [request_for(tiny.random_tokens(0, 40), 24), request_for((1, 2, 3), 17)]
    with engine_on(implementation, hybrid, draft_model_path=hybrid) as engine:
        for _ in range(2):  # the second time from a snapshot, which does not hold the draft model's state
            generate(engine, requests)
        assert engine.stats().accepted_tokens_total == engine.stats().guessed_tokens_total > 40


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["mlx", *IMPLEMENTATIONS[2:]])
@pytest.mark.parametrize("ending", ["length", "stop", "cancel", "cut"])
def test_a_reply_that_ends_among_drafts_leaves_a_right_snapshot(trained, implementation, ending, monkeypatch):
    draft_whatever_it_costs(monkeypatch)
    prompt = (*tiny.random_tokens(0, 20), 39)  # it goes on with 40, and the head is right about 41 to 43
    stops = frozenset({46} if ending == "stop" else ())
    with engine_on(implementation, trained, speculative="mtp") as engine:
        engine.add(0, request_for(prompt, 7 if ending == "length" else 99, stop_token_ids=stops))
        outputs = defaultdict(list)
        while engine.busy:
            for request_id, output in engine.advance():
                outputs[request_id].append(output)
            if ending == "cancel" and len(outputs[0]) >= 4:
                engine.advance()  # on MLX, this leaves a step in flight
                engine.cancel(0)
            elif ending == "cut" and len(outputs[0]) >= 4:
                engine._engine.advance()
                for sequence in engine._scheduler.begun:
                    sequence.final_length = len(sequence.tokens) + 1
                while engine.busy:
                    engine._engine.advance()
        assert engine.stats().accepted_tokens_total > 0
        later = [request_for((*prompt, *range(40, 60), 7))]
        [reply] = generate(engine, later)
    assert_exact(trained, later, [reply])
    assert reply[0].cached_tokens >= len(prompt) + (0 if ending == "cut" else 4)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_the_head_drafts_as_well_after_a_prefix_hit_and_from_the_disk(
    trained, implementation, tmp_path, monkeypatch
):
    draft_whatever_it_costs(monkeypatch)
    request, seen = request_for(tiny.random_tokens(0, 53), 12), []
    for speculative, rounds in (("mtp", 2), ("off", 1), ("mtp", 1)):
        settings = {"speculative": speculative, "sharing": SharingSettings(home=tmp_path)}
        with engine_on(implementation, trained, **settings) as engine, contextlib.closing(engine):
            for _ in range(rounds):
                before = engine.stats().accepted_tokens_total
                [reply] = generate(engine, [request])
                assert_exact(trained, [request], [reply])
                seen.append((reply[0].cached_tokens, engine.stats().accepted_tokens_total - before))
    accepted = seen[0][1]
    # Pages with the head's KV and pages without are never taken for each other.
    assert seen == [(0, accepted), (52, accepted), (0, 0), (52, accepted)]
    assert accepted > 5
