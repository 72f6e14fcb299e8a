"""What a decode step of Qwen3-30B-A3B costs, by counts on the graph that a Mac would run."""

import itertools
import json

import mlx.core as mx
import pytest

from benchmarks.compare_metal_step import (
    CONFIG,
    HYBRID_CONFIG,
    SAMPLINGS,
    command_buffers,
    dispatches,
    mlx_lm,
    ours,
)
from benchmarks.paper_gpu import PaperGpu, blank
from mlxserve.ops.metal.ops import MetalOps
from mlxserve.ops.metal.submission import StepStyle
from mlxserve.ops.mlx.ops import MlxBase
from tests.emulator import _mlx_metal_kernel
from tests.support import third_party_data

LAYERS = CONFIG["num_hidden_layers"]


@pytest.fixture(autouse=True)
def _real_kernels(_metal, monkeypatch):
    monkeypatch.setattr(mx.fast, "metal_kernel", _mlx_metal_kernel)


def test_the_count_knows_views_fusion_joins_and_sorts():
    gpu = PaperGpu(counting=True)

    def work():
        x = blank((2, 5000), mx.float32)
        fused = mx.compile(lambda a: mx.exp(a) * a + a)(mx.fast.rms_norm(x, x[:1], 1e-6))
        mx.async_eval(mx.concatenate([fused, x.T.T, x]), mx.argsort(x), mx.sort(x[:, :128]))

    gpu.run(work)
    # Three blocks take two rounds of merging.
    assert gpu.dispatches == {"mx.fast": 1, "Compiled": 1, "Concatenate": 3, "ArgSort": 1, "Sort": 5 + 1}


@pytest.mark.parametrize("batch", [1, 8])
def test_at_most_60_percent_of_mlx_lms_dispatches(batch):
    # At this depth we already merge partitions, and MLX's attention still takes one pass.
    case = (batch, 300, SAMPLINGS["greedy"])
    our_count, their_count = (dispatches(side, *case).total() for side in (ours, mlx_lm))
    assert 12 * LAYERS < our_count <= 0.6 * their_count
    assert their_count < 40 * LAYERS


@pytest.mark.parametrize("name", ["gemma-3-1b", "gemma-4-26B-A4B", "gpt-oss-20b", "GLM-4.7-Flash"])
def test_other_families_too_take_at_most_60_percent(name):
    values = json.loads(third_party_data(f"configs/{name}.json").read_text())
    our_count, their_count = (
        dispatches(side, 1, 300, SAMPLINGS["greedy"], values) for side in (ours, mlx_lm)
    )
    layers = values.get("text_config", values)["num_hidden_layers"]
    assert 10 * layers < our_count.total() <= 0.6 * their_count.total() < 40 * layers


def dispatches_with(values, **changes):
    return dispatches(ours, 1, 300, SAMPLINGS["greedy"], values | changes).total()


def test_a_layer_takes_at_most_13_dispatches():
    counts = [dispatches_with(CONFIG, num_hidden_layers=layers) for layers in (1, 2)]
    assert 0 < counts[1] - counts[0] <= 13


def test_a_recurrent_layer_takes_at_most_12_dispatches():
    counts = [
        dispatches_with(HYBRID_CONFIG, num_hidden_layers=layers, full_attention_interval=layers)
        for layers in (2, 3)
    ]
    assert 0 < counts[1] - counts[0] <= 12


def test_tracing_a_layer_changes_no_dispatch(monkeypatch):
    case = (2, 10, SAMPLINGS["greedy"], HYBRID_CONFIG | {"num_hidden_layers": 4})
    traced = dispatches(ours, *case)
    monkeypatch.setattr(MetalOps, "stateless", MlxBase.stateless)
    assert traced == dispatches(ours, *case)


def test_a_step_takes_at_most_12_command_buffers_whatever_the_pool():
    small, large = (command_buffers(tokens, StepStyle(1, is_staggered=True)) for tokens in (2000, 1_000_000))
    assert 4 <= small == large <= 12
    # With the usual limits, each layer's stack of experts is nearly enough to close one.
    assert command_buffers(2000, StepStyle()) >= LAYERS


@pytest.mark.parametrize("sampling", ["top-k", "top-p"])
def test_a_usual_request_sorts_nothing(sampling):
    counts = dispatches(ours, 8, 10, SAMPLINGS[sampling])
    assert counts["CumSum"]
    assert not [name for name in counts if "Sort" in name or "Partition" in name]


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_step_is_built_while_the_last_one_runs_and_waits_once(sampling, monkeypatch):
    events, in_flight = [], []

    def spy(patch, owner, name, note):
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda *args, **options: note(*args) or original(*args, **options))

    def wait(*_):
        events.append("wait")
        in_flight.clear()

    def submit(*arrays):
        events.append("submit")
        in_flight.extend(arrays)

    def read(array):
        events.append("wait" if any(array is other for other in in_flight) else "read")

    def decode():
        # Reading any array that was not submitted would have to run a kernel, which fails without a GPU.
        advance = ours(gpu, 8, 10, SAMPLINGS[sampling])
        with monkeypatch.context() as patch:
            spy(patch, mx, "quantized_matmul", lambda *_: events.append("build"))
            spy(patch, mx, "argmax", lambda *_: events.append("sample"))
            spy(patch, mx, "synchronize", wait)
            spy(patch, mx, "eval", wait)
            spy(patch, mx, "async_eval", submit)
            spy(patch, mx.array, "tolist", read)
            spy(patch, mx.array, "item", read)
            return [len(advance()) for _ in range(6)]

    gpu = PaperGpu(counting=False)
    assert gpu.run(decode) == [8] * 6
    order = [event for event, _ in itertools.groupby(events)]
    assert order == ["build", "sample", "wait", "submit", "read"] * 6
    assert events.count("wait") == 6
