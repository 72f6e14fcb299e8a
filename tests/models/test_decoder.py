"""A model whose layers differ in heads, head size, RoPE and width, which a family of the test's describes."""

import copy
import functools
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers

from mlxserve.checkpoint import families
from mlxserve.checkpoint.layer_spec import DeltaShape, RopeConfig
from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.request import Request, Sampling
from mlxserve.core.settings import EngineSettings
from mlxserve.models.decoder import Decoder
from mlxserve.ops.base import Span
from mlxserve.ops.mlx.ops import MlxOps
from mlxserve.runtime.paged.pools import KvPool, StatePool
from mlxserve.runtime.paged.store import PagedStore
from mlxserve.sizing.footprint import estimate_footprint
from mlxserve.sizing.rank_budget import rank_footprint
from mlxserve.sizing.splitting import rank_config
from mlxserve.weights.loader import Loader
from tests import tiny
from tests.runtime.ranks.support import local, settings_for
from tests.runtime.support import IMPLEMENTATIONS, UnwiredGpu, engine_on, generate, logprob_errors

# The middle layer's. The others have 4 heads on 2 of 64, a theta of 10,000 and a width of 192.
HEADS, KV_HEADS, HEAD_SIZE, THETA, WIDTH = 2, 1, 256, 50.0, 64
QWEN = families.BY_MODEL_TYPE["qwen3"]


def uneven_from_json(values, origin):
    config = QWEN.from_json(values, origin)
    first, middle, last = config.layers
    mixer = replace(
        middle.mixer, query_heads=HEADS, kv_heads=KV_HEADS, head_size=HEAD_SIZE, rope=RopeConfig(THETA)
    )
    middle = replace(middle, mixer=mixer, mlp=replace(middle.mlp, width=WIDTH))
    return replace(config, layers=(first, middle, last))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The folder and transformers' model, whose middle layer is taken from a model of the other shape."""
    folder, other = (tmp_path_factory.mktemp(name) for name in ("uneven", "other"))
    tiny.write_model(folder, num_hidden_layers=3)
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_SIZE}
    tiny.write_model(other, rope={"rope_theta": THETA}, intermediate_size=WIDTH, **heads)
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    model, donor = load(folder).eval(), load(other).eval().model
    model.model.layers[1] = copy.deepcopy(donor.layers[1])

    def with_own_rope(layer, arguments, keywords):
        rotations = donor.rotary_emb(arguments[0], keywords["position_ids"])
        return arguments, keywords | {"position_embeddings": rotations}

    model.model.layers[1].register_forward_pre_hook(with_own_rope, with_kwargs=True)
    weights = model.state_dict()
    tiny.edit_weights(folder, lambda name, old: weights[name].clone())
    return folder, model


@pytest.fixture
def folder(written, monkeypatch):
    monkeypatch.setitem(families.BY_MODEL_TYPE, "qwen3", replace(QWEN, from_json=uneven_from_json))
    monkeypatch.setattr(tiny, "_reference_model", lambda folder: written[1])
    return written[0]


def load(checkpoint, int8_kv=False):
    ops = MlxOps(mx.float32)
    loader = Loader(checkpoint, ops, None, lambda progress: None)
    return Decoder(checkpoint.config, loader, ops, 16, int8_kv), loader.loaded_bytes


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_it_equals_transformers(folder, implementation):
    requests = [Request(tiny.random_tokens(n, n), 3, Sampling(seed=n), logprobs=5) for n in (5, 40)]
    with engine_on(implementation, folder, max_step_tokens=24) as engine:
        results = generate(engine, requests)
    for request, outputs in zip(requests, results, strict=True):
        assert max(logprob_errors(folder, request, outputs)) < 0.01


def test_a_step_is_planned_once_for_each_distinct_layer(folder, monkeypatch):
    model, _ = load(open_checkpoint(folder))
    planned, plan = [], model.ops.plan
    monkeypatch.setattr(model.ops, "plan", lambda spec, spans: planned.append(spec) or plan(spec, spans))
    caches = KvPool(model.ops, model.stack.specs, 1).caches
    model.hidden_states(mx.array([1]), caches, [Span(0, 1, np.zeros(1, np.int32))])
    assert [spec.head_size for spec in planned] == [64, HEAD_SIZE]


@pytest.mark.parametrize(
    ("kv_type", "token_bytes"), [("auto", [1024, 2048, 1024]), ("int8", [272, 520, 272])]
)
def test_the_plan_and_the_pool_go_by_each_layers_own_bytes(folder, kv_type, token_bytes):
    checkpoint = open_checkpoint(folder)
    model, loaded_bytes = load(checkpoint, kv_type == "int8")
    pool = KvPool(model.ops, model.stack.specs, 3)
    settings = EngineSettings(folder, dtype="float32", page_tokens=16, kv_cache_dtype=kv_type)
    planned = estimate_footprint(checkpoint.config, None, settings, UnwiredGpu.info)
    assert pool.shares_bytes == [16 * each for each in token_bytes]
    assert (planned.shape.page_bytes, planned.weights_bytes) == (pool.page_bytes, loaded_bytes)
    assert planned.shape.charged_page_bytes >= pool.page_bytes + max(pool.shares_bytes)

    contents = {page: np.random.default_rng(page).bytes(pool.page_bytes) for page in (2, 0)}
    pool.write(contents)
    assert pool.read(list(contents)) == list(contents.values())


def test_a_snapshot_fills_pages_that_are_cut_unevenly(folder):
    model, _ = load(open_checkpoint(folder))
    shape = DeltaShape(2, 4, 64, 64, 4)
    pool, states = KvPool(model.ops, model.stack.specs, 3), StatePool(model.ops, [shape])
    assert pool.page_bytes < shape.state_bytes < 2 * pool.page_bytes
    state = mx.random.normal((shape.state_bytes // 4,), key=mx.random.key(0)).view(mx.uint8)
    states.update([], [0, 1])
    states.write(0, [state])
    store = PagedStore([pool], states, lambda sequence_id: None)
    store.save(0, [0, 1, 2])
    store.restore(1, [0, 1, 2])
    assert mx.array_equal(states.read(1)[0], state)


def test_ranks_split_each_layer_by_its_own_heads(folder):
    whole, settings = open_checkpoint(folder), settings_for(folder, local(2))
    share = replace(whole, config=rank_config(whole.config, whole.tensors, settings, 0))
    heads = [(each.query_heads, each.kv_heads, each.kv_parts) for each in share.config.attentions]
    assert heads == [(2, 1, 2), (1, 1, 1), (2, 1, 2)]
    planned = rank_footprint((whole.config, whole.tensors), settings, UnwiredGpu.info, 0)
    assert planned.weights_bytes == load(share)[1]
