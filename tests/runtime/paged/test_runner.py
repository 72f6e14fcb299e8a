"""Memory and masks in the paged runner."""

import json
import shutil
from collections import defaultdict

import mlx.core as mx
import pytest
from llguidance import LLMatcher

from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.memory.ledger import Entry, Ledger
from mlxserve.core.memory.shares import spendable_bytes
from mlxserve.core.memory.tenant import Tenant
from mlxserve.core.request import Failure, Request, Sampling
from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.settings import SharingSettings
from mlxserve.models.attention import attention_specs
from mlxserve.models.decoder import Decoder
from mlxserve.ops.mlx.ops import MlxOps
from mlxserve.runtime.paged.pools import KvPool
from mlxserve.runtime.paged.scratch import measure_scratch_bytes
from mlxserve.weights.loader import Loader
from tests import tiny
from tests.runtime.support import IMPLEMENTATIONS, engine_on, generate, logprob_errors, tokens_of

PEAK = MlxOps(mx.float32).peak_bytes


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS[:2])
def test_no_step_copies_the_pool(implementation, tmp_path):
    folder = tiny.write_model(tmp_path, num_attention_heads=8, num_key_value_heads=8, head_dim=128)
    requests = [Request(tiny.random_tokens(n, 9 * n + 1), 12) for n in range(3)]
    with engine_on(implementation, folder, max_step_tokens=8) as engine:
        generate(engine, [Request((0,), 1)])  # the pool takes its resting size
        layer_bytes = engine.stats().kv_allocated_tokens * 2 * 8 * 128 * 4
        assert 0 < PEAK(lambda: generate(engine, requests)) < layer_bytes / 4


def test_a_resize_holds_one_layer_twice(tiny_qwen3):
    (spec,) = attention_specs(open_checkpoint(tiny_qwen3).config, 16).values()
    pool = KvPool(MlxOps(mx.float16), [spec] * 8, pages=100)
    layer_bytes = pool.caches[0].nbytes
    assert PEAK(lambda: pool.reserve(200)) <= 9.01 * layer_bytes
    assert [cache.nbytes for cache in pool.caches] == [2 * layer_bytes] * 8


@pytest.mark.parametrize("on_gpu", [False, True])
def test_measured_scratch_covers_the_largest_step(tiny_qwen3, on_gpu):
    checkpoint, ops = open_checkpoint(tiny_qwen3), MlxOps(mx.float32)
    model = Decoder(checkpoint.config, Loader(checkpoint, ops, None, lambda progress: None), ops, 16)
    limits = SchedulerConfig(page_tokens=16, max_model_len=1024, max_num_seqs=8, max_step_tokens=256)
    promised = measure_scratch_bytes(model, checkpoint.text, limits, on_gpu)
    requests = [
        Request(tiny.random_tokens(n, 1000 if n == 7 else 3), 8, Sampling(top_p=0.9)) for n in range(8)
    ]
    with engine_on("mlx", tiny_qwen3, max_step_tokens=256) as engine:
        generate(engine, [Request((0,), 1)])  # the pool takes its resting size, which is not scratch
        assert promised / 10 < PEAK(lambda: generate(engine, requests)) <= promised


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_padding_rows_are_never_sampled(implementation, tiny_qwen3):
    with engine_on(implementation, tiny_qwen3) as engine:
        [outputs] = generate(engine, [Request((1,), 60, Sampling(temperature=50, seed=0), logprobs=20)])
    assert max(tokens_of(outputs)) < tiny.TOKENS
    assert max(token for output in outputs for token, _ in output.logprob.top) < tiny.TOKENS


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_grammars_hold_inside_a_batch_and_through_preemption(implementation, tiny_qwen3):
    schema = {"type": "array", "items": {"enum": ["left", "right"]}, "minItems": 5, "maxItems": 5}
    grammar = LLMatcher.grammar_from_json_schema(schema, {"whitespace_flexible": False})
    stop = frozenset({tiny.IM_END})
    bound = [
        Request(tiny.random_tokens(n, 15), 60, Sampling(seed=n), stop, grammar=grammar) for n in range(2)
    ]
    checkpoint = open_checkpoint(tiny_qwen3)
    with engine_on(implementation, tiny_qwen3, 96 * checkpoint.config.kv_bytes_per_token(4)) as engine:
        broken = Request((1,), 5, grammar="not a grammar")
        free, *results, failed = generate(engine, [Request((1, 2), 40), *bound, broken])
        assert engine.stats().preemptions_total > 0
    assert len(free) == 40
    assert [type(event) for event in failed] == [Failure]
    for outputs in results:
        assert outputs[-1].finish_reason == "stop"
        words = json.loads(checkpoint.text.tokenizer.decode(tokens_of(outputs)))
        assert len(words) == 5
        assert set(words) <= {"left", "right"}


def test_a_shrink_frees_the_memory_and_holds_one_small_layer_more(tiny_qwen3):
    (spec,) = attention_specs(open_checkpoint(tiny_qwen3).config, 16).values()
    pool = KvPool(MlxOps(mx.float16), [spec] * 8, pages=200)
    layer_bytes, before = pool.caches[0].nbytes, mx.get_active_memory()
    assert PEAK(lambda: pool.shrink(50, {199: 3})) <= 0.26 * layer_bytes
    assert before - mx.get_active_memory() >= 8 * 0.74 * layer_bytes


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_answers_survive_a_neighbour_that_takes_the_pool_away(implementation, tiny_qwen3, tmp_path):
    requests = [Request(tiny.random_tokens(n, 100), 30, Sampling(seed=n), logprobs=1) for n in range(4)]
    outputs = defaultdict(list)
    with engine_on(implementation, tiny_qwen3, sharing=SharingSettings(home=tmp_path)) as engine:
        generate(engine, [Request(tiny.random_tokens(9, 300), 1)])  # so that later pages must move
        for index, request in enumerate(requests[:3]):
            engine.add(index, request)
        while len(outputs[2]) < 3:
            for index, output in engine.advance():
                outputs[index].append(output)
        [ours] = Ledger(tmp_path).read().entries
        page_bytes = ours.pool_bytes // (engine.stats().kv_allocated_tokens // 16)
        neighbour = Tenant(Ledger(tmp_path), Entry())
        wanted_bytes = spendable_bytes(neighbour.snapshot) - ours.fixed_bytes - 17 * page_bytes
        assert not neighbour.hold_fixed(wanted_bytes)
        engine.add(3, requests[3])
        while engine.busy:
            for index, output in engine.advance():
                outputs[index].append(output)
        assert neighbour.hold_fixed(wanted_bytes)
        assert engine.stats().preemptions_total > 0
    for index, request in enumerate(requests):
        assert len(outputs[index]) == 30
        assert max(logprob_errors(tiny_qwen3, request, outputs[index])) < 0.01


JSON_BOOLEAN = Request(
    (1,), 30, Sampling(seed=0), frozenset({tiny.IM_END}), grammar='start: %json {"type": "boolean"}'
)


def test_a_stop_id_beyond_the_vocabulary_leaves_grammars_working(tmp_path, tiny_qwen3):
    folder = shutil.copytree(tiny_qwen3, tmp_path / "model")
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[tiny.IM_END, 999_999])
    with engine_on("mlx", folder) as engine:
        [outputs] = generate(engine, [JSON_BOOLEAN])
    assert outputs[-1].finish_reason == "stop"


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_a_matcher_that_cannot_be_built_fails_only_its_request(implementation, tmp_path, tiny_qwen3):
    folder = shutil.copytree(tiny_qwen3, tmp_path / "model")
    # Without a decoder, llguidance cannot tell which bytes a token stands for.
    tiny.edit_json(folder / "tokenizer.json", decoder=None)
    with engine_on(implementation, folder) as engine:
        free, [failure] = generate(engine, [Request((1, 2), 5), JSON_BOOLEAN])
    assert len(free) == 5
    assert "Leave out response_format" in failure.message
