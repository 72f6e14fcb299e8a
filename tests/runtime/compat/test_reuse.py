"""Pages and snapshots that move between sequences, the pool's store and the disk."""

import contextlib
import random

import mlx.core as mx
import pytest

from mlxserve.core.request import Request, Sampling
from mlxserve.core.settings import MemorySettings, SharingSettings
from mlxserve.core.units import MIB
from mlxserve.runtime.compat.batches import Batch, padding_tokens, plan_joins
from mlxserve.runtime.compat.store import PrivateStore
from tests import tiny
from tests.runtime.compat.support import IMPLEMENTATIONS, start
from tests.runtime.support import generate, logprob_errors


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("gemma3", "bfloat16"), ("mamba", "float32")])
def test_a_new_engine_goes_on_from_a_snapshot_on_disk(compat_model, tmp_path, name, dtype):
    request = Request(
        tiny.random_tokens(0, 300 if name == "mamba" else 55), 3, Sampling(temperature=0), logprobs=1
    )

    def ask(**settings):
        sharing = SharingSettings(home=tmp_path)
        engine, info = start(
            IMPLEMENTATIONS[-1], compat_model(name), sharing=sharing, page_tokens=64, **settings
        )
        with contextlib.closing(engine):
            (outputs,) = generate(engine, [request])
        assert str(tmp_path) in info.disk_cache
        return outputs[0].cached_tokens, [(output.token, output.logprob) for output in outputs]

    cached_tokens, cold = ask(dtype=dtype)
    assert cached_tokens == 0
    assert ask(dtype=dtype) == (len(request.prompt) - 1, cold)
    assert ask(dtype="float16")[0] == 0


@pytest.mark.parametrize("name", ["gemma3", "deepseek_v3"])
def test_a_small_pool_holds_all_that_is_kept_and_spoils_no_answer(compat_model, monkeypatch, name):
    """Prompts share prefixes, so pages are copied, moved, evicted and preempted."""
    stores, make_store = [], PrivateStore.__init__
    monkeypatch.setattr(
        PrivateStore, "__init__", lambda *args: (make_store(*args), stores.append(args[0]))[0]
    )
    token_bytes = {"gemma3": 512, "deepseek_v3": 384}[name]
    memory = MemorySettings(kv_bytes=(18 if name == "gemma3" else 12) * 16 * token_bytes)
    engine, info = start("mlx", compat_model(name), memory=memory)
    assert info.kv_bytes_per_token == token_bytes
    store, rng, stem = stores[-1], random.Random(0), tiny.random_tokens(1, 50)
    asked = [
        Request(
            stem[: rng.randrange(20, 50)] + tiny.random_tokens(seed, 3), rng.randrange(20, 45), logprobs=1
        )
        for seed in range(7)
    ]
    advance = engine.advance

    def advance_within_the_pool():
        events = advance()
        stored_bytes = sum(len(part) for parts in store._stored.values() for part in parts)
        live_tokens = sum(batch.lengths[id_] for id_, batch in store.batches.items())
        assert stored_bytes + live_tokens * token_bytes <= engine.stats().kv_allocated_tokens * token_bytes
        return events

    engine.advance = advance_within_the_pool
    for each, outputs in zip(asked, generate(engine, asked), strict=True):
        assert max(logprob_errors(compat_model(name), each, outputs)) < 0.02
    assert engine.stats().preemptions_total > 0
    # A full pool has no room for snapshots, without which a window's pages are of no use.
    assert name == "gemma3" or engine.stats().cached_tokens_total > 0


def test_a_shrink_keeps_running_sequences_and_their_prefixes(compat_model):
    engine, _ = start("mlx", compat_model("deepseek_v3"))
    generate(engine, [Request(tiny.random_tokens(2, 90), 1)])
    request = Request(tiny.random_tokens(3, 40), 6, logprobs=1)
    engine.add(1, request)
    events = engine.advance() + engine.advance() + engine._engine.shrink(4)
    while engine.busy:
        events += engine.advance()
    again = generate(engine, [request])[0]
    assert again[0].cached_tokens == 32
    for outputs in ([output for _, output in events], again):
        assert max(logprob_errors(compat_model("deepseek_v3"), request, outputs)) < 0.02


def test_the_default_context_leaves_room_for_a_snapshot(compat_model):
    engine, info = start("mlx", compat_model("gemma3"), memory=MemorySettings(kv_bytes=14 * 16 * 512))
    assert info.max_model_len < info.kv_capacity_tokens
    prompt = tiny.random_tokens(4, info.max_model_len - 4)
    generate(engine, [Request(prompt, 1)])
    assert generate(engine, [Request((*prompt, 5, 6), 1)])[0][0].cached_tokens == len(prompt)


def test_padding_stays_within_its_allowance():
    rng = random.Random(0)
    for _ in range(200):
        batches = [Batch(id_, rng.randrange(1, 10 ** rng.randrange(1, 5)), []) for id_ in range(12)]
        allowed = rng.randrange(3000)
        groups = plan_joins(batches, allowed, worth_tokens=2000)
        assert sorted(id_ for group in groups for each in group for id_ in each.lengths) == list(range(12))
        assert sum(map(padding_tokens, groups)) <= allowed


def test_short_rows_batch_beside_a_long_one():
    batches = [Batch(id_, length, []) for id_, length in enumerate([30, 9000, 200, 90])]
    groups = plan_joins(batches, 9000, worth_tokens=9000)
    assert [[each.lengths for each in group] for group in groups] == [
        [{0: 30}, {3: 90}, {2: 200}],
        [{1: 9000}],
    ]


def test_freed_copies_of_batches_are_kept_only_up_to_their_share_of_the_scratch(compat_model):
    _, info = start(
        "mlx", compat_model("gemma3"), memory=MemorySettings(limit_bytes=700 * MIB), max_step_tokens=None
    )
    limit_bytes = mx.set_cache_limit(0)
    mx.set_cache_limit(limit_bytes)
    assert 0 < limit_bytes <= min(info.scratch_bytes // 2, 700 * MIB // 32)
