"""Qwen's hybrid models in the real engine, against transformers."""

import contextlib
import random
from collections import defaultdict

import mlx.core as mx
import numpy as np
import pytest
import torch

from mlxserve.core.memory import elastic
from mlxserve.core.memory.ledger import Entry, Ledger
from mlxserve.core.memory.shares import spendable_bytes
from mlxserve.core.memory.tenant import Tenant
from mlxserve.core.request import Request, Sampling
from mlxserve.core.settings import SharingSettings
from mlxserve.ops.mlx.ops import MlxOps
from tests import tiny
from tests.runtime.support import IMPLEMENTATIONS, engine_on, generate, logprob_errors, tokens_of

GREEDY = Sampling(temperature=0)
TOLERANCE = 2e-3
MODELS = {
    "qwen3_5": tiny.HYBRID | {"head_dim": 256, "num_attention_heads": 2, "num_key_value_heads": 1},
    "qwen3_5_moe": tiny.HYBRID_MOE | {"rope": tiny.YARN},
    # Sizes that fill no vector.
    "qwen3_next": tiny.NEXT | {"linear_key_head_dim": 20, "linear_value_head_dim": 40},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: tiny.write_model(tmp_path_factory.mktemp(name), dtype=torch.float32, **settings)
        for name, settings in MODELS.items()
    }


def request_for(prompt, max_tokens=4, **more):
    return Request(tuple(prompt), max_tokens, GREEDY, logprobs=3, **more)


def assert_exact(folder, requests, outputs):
    for request, each in zip(requests, outputs, strict=True):
        assert len(each) == request.max_tokens
        assert max(logprob_errors(folder, request, each)) < TOLERANCE


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("name", MODELS)
def test_equals_transformers_alone_batched_and_chunked(folders, name, implementation):
    with engine_on(implementation, folders[name], max_num_seqs=4) as engine:
        alone = [request_for(tiny.random_tokens(0, 70), prompt_logprobs=1)]
        assert_exact(folders[name], alone, generate(engine, alone))
        # Shorter than the convolution, of equal length, and leaving at different times for others to join.
        sizes = [(1, 6), (2, 2), (9, 5), (9, 3), (53, 4), (1, 2)]
        batch = [
            request_for(tiny.random_tokens(seed, size), count) for seed, (size, count) in enumerate(sizes, 1)
        ]
        assert_exact(folders[name], batch, generate(engine, batch))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_snapshots_carry_a_state_to_later_requests_and_to_a_new_engine(folders, implementation, tmp_path):
    folder, sharing = folders["qwen3_next"], SharingSettings(home=tmp_path)
    prompt = tiny.random_tokens(0, 53)
    # One inside a page, and one at a page's end.
    first = request_for(prompt, message_ends=(21, 48))
    with engine_on(implementation, folder, sharing=sharing) as engine, contextlib.closing(engine):
        [reply] = generate(engine, [first])
        cached_tokens = {
            (*prompt[:21], 7, 7): 21,
            (*prompt[:48], 7): 48,
            (*prompt, 7, 7): 53,
            (*prompt, *tokens_of(reply), 7): 56,
            # Its first page is cached, which is of no use without a state.
            (*prompt[:20], 7, 7): 0,
        }
        later = list(map(request_for, cached_tokens))
        outputs = generate(engine, later)
    assert_exact(folder, [first, *later], [reply, *outputs])
    assert [each[0].cached_tokens for each in outputs] == list(cached_tokens.values())

    with engine_on(implementation, folder, sharing=sharing) as engine, contextlib.closing(engine):
        [again] = generate(engine, [first])
    assert again[0].cached_tokens == 48
    assert_exact(folder, [first], [again])


@pytest.mark.parametrize("implementation", ["mlx", *IMPLEMENTATIONS[2:]])
def test_states_survive_preemption_cancellation_and_a_shrinking_pool(folders, implementation, tmp_path):
    folder, rng = folders["qwen3_next"], random.Random(0)
    prompts = [tiny.random_tokens(seed % 2, 40) + tiny.random_tokens(seed + 2, seed * 5) for seed in range(7)]
    requests = [request_for(prompt, rng.randint(15, 30), message_ends=(39,)) for prompt in prompts]
    outputs = defaultdict(list)
    with engine_on(implementation, folder, max_num_seqs=4, sharing=SharingSettings(home=tmp_path)) as engine:

        def advance_until(condition):
            while engine.busy and not condition():
                for index, output in engine.advance():
                    outputs[index].append(output)

        generate(engine, [request_for(tiny.random_tokens(9, 100), 1)])  # so that later pages must move
        for index, request in enumerate(requests):
            engine.add(index, request)
        advance_until(lambda: len(outputs[3]) > 2)
        engine.cancel(1)
        advance_until(lambda: len(outputs[3]) > 5)
        [ours] = Ledger(tmp_path).read().entries
        page_bytes = ours.pool_bytes // (engine.stats().kv_allocated_tokens // 16)
        neighbour = Tenant(Ledger(tmp_path), Entry())
        wanted_bytes = spendable_bytes(neighbour.snapshot) - ours.fixed_bytes - 13 * page_bytes
        assert not neighbour.hold_fixed(wanted_bytes)
        engine.add(len(requests), requests[0])
        advance_until(lambda: False)
        assert neighbour.hold_fixed(wanted_bytes)
        assert engine.stats().preemptions_total > 0
        engine.close()
    kept = [index for index in range(len(requests)) if index != 1]
    assert any(outputs[index][0].cached_tokens >= 39 for index in kept)
    assert_exact(folder, [requests[index] for index in kept], [outputs[index] for index in kept])


@pytest.mark.parametrize("max_tokens", [3, 10**6])
def test_a_reply_advances_when_other_programs_leave_no_memory(folders, monkeypatch, max_tokens):
    """Its snapshot takes more pages than all the tokens of a short one."""
    monkeypatch.setattr(elastic, "spare_bytes", lambda system_stats: 0)
    with engine_on(IMPLEMENTATIONS[-1], folders["qwen3_next"]) as engine:
        engine.add(0, request_for(tiny.random_tokens(0, 20), max_tokens))
        assert len([event for _ in range(20) for event in engine.advance()]) >= min(max_tokens, 10)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_a_snapshot_loses_nothing_in_16_bits_with_int8_kv(folders, implementation):
    request = request_for(tiny.random_tokens(0, 23))
    with engine_on(implementation, folders["qwen3_5"], dtype="bfloat16", kv_cache_dtype="int8") as engine:
        [cold], [warm] = generate(engine, [request]), generate(engine, [request])
    assert (cold[0].cached_tokens, warm[0].cached_tokens) == (0, 22)
    assert [output.logprob for output in warm] == [output.logprob for output in cold]
    assert np.mean(logprob_errors(folders["qwen3_5"], request, cold)) < 0.2


def test_snapshots_do_not_copy_the_pool(tmp_path):
    wide = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 256}
    request = Request(tiny.random_tokens(0, 9), 2)
    with engine_on("mlx", tiny.write_model(tmp_path, **tiny.HYBRID | wide), max_step_tokens=8) as engine:
        generate(engine, [Request((0,), 1)])  # the pool takes its resting size
        pool_bytes, outputs = engine.stats().kv_allocated_tokens * 2 * 8 * 256 * 4, []
        peak_bytes = MlxOps(mx.float32).peak_bytes(
            lambda: outputs.extend(generate(engine, [request])[0] for _ in range(2))
        )
    assert outputs[1][0].cached_tokens == 8
    assert 0 < peak_bytes < pool_bytes / 4
