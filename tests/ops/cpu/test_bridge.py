"""What surrounds the CPU kernels: refusals, memory, threads and the choice of instruction set."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlxserve.checkpoint.layer_spec import DeltaShape
from mlxserve.core.errors import UserError
from mlxserve.ops.base import AttentionSpec, DeltaWeights, HeadNorms, Matrix, Span
from mlxserve.ops.cpu import ops as cpu
from mlxserve.ops.cpu.ops import CpuOps
from mlxserve.ops.cpu.threads import usable_threads
from mlxserve.sizing.backend_choice import cpu_kernels_obstacle

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the CPU kernels are for Linux")

SPEC = AttentionSpec(2, 1, 16, 16, 0.25, np.ones(8, np.float32))


def ones(*shape):
    return np.ones(shape, np.float32)


def small_layer(ops):
    return ops.load_linear([Matrix(mx.ones((5, 32)))])


def attend(ops, span, spec=SPEC, qkv=None, norms=None):
    plan = ops.plan(spec, [span, Span(0, 1, np.int32([1]))])
    qkv = ones(span.count + 1, 64) if qkv is None else qkv
    return ops.attention(qkv, norms, ops.new_cache(SPEC, 2), plan)


def recur(ops, slot=0, rows=1):
    shape = DeltaShape(1, 1, 2, 2, 2)
    weights = DeltaWeights(shape, ones(2, shape.channels), -ones(1), ones(1), ones(2), 1e-6)
    plan = ops.plan(SPEC, [replace(FIRST, slot=slot)])
    return ops.gated_delta(ones(rows, shape.mixed_width), weights, ops.new_states(shape), plan)


def quantised(**changes):
    return replace(Matrix(*mx.quantize(mx.ones((4, 64)), 64, 4), 4, 64), **changes)


FIRST = Span(0, 1, np.int32([0]))
REFUSALS = {
    "top_k is out of range": lambda ops: ops.route(ones(1, 4), 5, True),
    "an expert is outside the stack": lambda ops: ops.expert_linear(
        ones(1, 32), ops.load_experts([Matrix(mx.ones((2, 5, 32)))]), ops.route(ones(1, 3), 3, True), True
    ),
    "x has shape": lambda ops: ops.linear(ones(1, 31), small_layer(ops)),
    "x must be a C-contiguous float32": lambda ops: ops.linear(np.ones((1, 32)), small_layer(ops)),
    "x must be aligned": lambda ops: ops.linear(
        np.zeros(129, np.uint8)[1:].view(np.float32)[None], small_layer(ops)
    ),
    "residual has shape": lambda ops: ops.linear(ones(2, 32), small_layer(ops), ones(1, 5)),
    "token is outside": lambda ops: ops.embed(np.int32([5]), small_layer(ops)),
    "a token is outside": lambda ops: ops.embed(np.int32([-1]), small_layer(ops)),
    "tokens must be a C-contiguous int32": lambda ops: ops.embed(np.int64([0]), small_layer(ops)),
    "weight has shape": lambda ops: ops.rms_norm(ones(1, 8), ones(7), 1e-5),
    "weight must be a C-contiguous": lambda ops: ops.rms_norm(ones(1, 8), ones(16)[::2], 1e-5),
    "even width": lambda ops: ops.swiglu(ones(1, 7)),
    "scales has shape": lambda ops: ops.load_linear([quantised(group_size=32)]),
    "group_size must be": lambda ops: ops.load_linear([quantised(group_size=16)]),
    "bias has shape": lambda ops: ops.linear(ones(1, 64), ops.load_linear([quantised(bias=mx.ones(3))])),
    "bits must be": lambda ops: ops.quantize(Matrix(mx.ones((4, 64))), 7, 64),
    "multiple of group_size": lambda ops: ops.quantize(Matrix(mx.ones((4, 96))), 4, 64),
    "page is outside": lambda ops: attend(ops, Span(0, 1, np.int32([2]))),
    "a page is outside": lambda ops: attend(ops, Span(16, 1, np.int32([-1, 0]))),
    "too few pages": lambda ops: attend(ops, Span(16, 1, np.int32([0]))),
    "from 0 up": lambda ops: attend(ops, Span(-1, 1, np.int32([0]))),
    "cache has shape": lambda ops: attend(ops, FIRST, replace(SPEC, page_tokens=32)),
    "power of two": lambda ops: attend(ops, FIRST, replace(SPEC, page_tokens=48)),
    "qkv has shape": lambda ops: attend(ops, FIRST, qkv=ones(3, 64)),
    "qkv must be writable": lambda ops: attend(ops, FIRST, qkv=np.broadcast_to(ones(2, 64), (2, 64))),
    "a slot is outside the states": lambda ops: recur(ops, slot=1),
    "mixed has shape": lambda ops: recur(ops, rows=2),
    "gates must have one column": lambda ops: ops.sigmoid_gate(ones(1, 4), ones(1, 2)),
    "key_norm has shape": lambda ops: attend(ops, FIRST, norms=HeadNorms(ones(16), ones(8), 1e-5)),
}


@pytest.fixture
def ops():
    return CpuOps(None, threads=2)


@pytest.mark.parametrize("complaint", REFUSALS)
def test_bad_arguments_are_refused_by_name(ops, complaint):
    with pytest.raises(ValueError, match=complaint):
        REFUSALS[complaint](ops)
    np.testing.assert_array_equal(attend(ops, FIRST), ones(2, 32))


def test_strided_weights_and_activations_are_read_as_they_appear(ops):
    rng = np.random.default_rng(0)
    weight, x = rng.standard_normal((2, 24, 24), np.float32)
    layer = ops.load_linear([Matrix(mx.array(weight).T)])
    np.testing.assert_allclose(ops.linear(x.T, layer, x[::-1]), x.T @ weight + x[::-1], atol=1e-5)


def test_the_choice_follows_the_flags_that_linux_reports(monkeypatch):
    monkeypatch.delenv(cpu.ISA_VARIABLE, raising=False)
    flags = set(Path("/proc/cpuinfo").read_text().split())
    best = "neon" if "asimddp" in flags else "avx512" if "avx512bw" in flags else "avx2"
    assert CpuOps(None).backend == f"cpu-{best}"


@pytest.mark.parametrize(
    ("usable", "wanted", "chosen"),
    [
        (["avx512-vnni", "avx512-bw", "avx2"], "avx512", "avx512-vnni"),
        (["avx512-vnni", "avx512-bw", "avx2"], "avx512-bw", "avx512-bw"),
        (["avx512-bw", "avx2"], "avx512", "avx512-bw"),
    ],
)
def test_avx512_means_the_best_of_its_builds(monkeypatch, usable, wanted, chosen):
    monkeypatch.setattr(cpu._cpu, "instruction_sets", lambda: usable)
    monkeypatch.setattr(cpu._cpu, "new_context", lambda name, threads: name)
    monkeypatch.setenv(cpu.ISA_VARIABLE, wanted)
    ops = CpuOps(None)
    assert (ops._context, ops.backend) == (chosen, "cpu-avx512")


def test_an_instruction_set_that_the_processor_lacks_is_refused(monkeypatch):
    lacking = "avx2" if "neon" in cpu._cpu.instruction_sets() else "neon"
    monkeypatch.setenv(cpu.ISA_VARIABLE, lacking)
    with pytest.raises(UserError, match=f"MLXSERVE_CPU_ISA is '{lacking}'.*unset it"):
        CpuOps(None)


def test_an_old_processor_is_named_as_the_reason(monkeypatch):
    monkeypatch.setattr(cpu._cpu, "instruction_sets", list)
    with pytest.raises(UserError, match="too old"):
        CpuOps(None)


def test_without_the_extension_the_module_imports_and_gives_the_remedy():
    code = (
        "import sys; sys.modules['mlxserve.ops._cpu'] = None\n"
        "from mlxserve.ops.cpu import ops as cpu; print(cpu.unavailable_reason())"
    )
    reason = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60)
    assert "not built; install a C++ compiler" in reason


def test_head_sizes():
    assert cpu_kernels_obstacle(80) is None
    assert "multiple of 16, not 72" in cpu_kernels_obstacle(72)


@pytest.mark.parametrize("bits", [0, 2, 3, 4, 5, 6, 8])
def test_weights_take_no_more_memory_than_in_mlx(ops, bits):
    matrix = Matrix(mx.ones((128, 256), mx.bfloat16))
    matrix = ops.quantize(matrix, bits, 64) if bits else matrix
    assert ops.load_linear([matrix]).nbytes == matrix.nbytes


def test_peak_bytes_counts_arrays_and_the_kernels_own_scratch(ops):
    layer = ops.load_linear([ops.quantize(Matrix(mx.ones((256, 1024))), 4, 64)])
    x = ones(1000, 1024)
    ops.linear(np.vstack([x] * 4), layer)
    out_bytes, rounded_bytes = 1000 * 256 * 4, x.size
    assert out_bytes + rounded_bytes < ops.peak_bytes(lambda: ops.linear(x, layer)) < 2.5 * out_bytes


def test_depth_scratch_covers_what_attention_takes(ops):
    cache = ops.new_cache(SPEC, 2048)

    def peak_at(start):
        plan = ops.plan(SPEC, [Span(start, 150, np.arange(2048, dtype=np.int32))])
        return ops.peak_bytes(lambda: ops.attention(ones(150, 64), None, cache, plan))

    added_bytes = peak_at(32000) - peak_at(0)
    assert added_bytes <= ops.depth_scratch_bytes(SPEC, 32150, 150 * 32150) < 2 * added_bytes


def test_a_cache_that_cannot_grow_keeps_its_contents(ops):
    cache = ops.new_cache(SPEC, 2)
    cache.pages[:] = 7
    with pytest.raises(MemoryError, match="cannot grow"):
        cache.grow(1 << 50)
    cache.grow(3)
    assert cache.nbytes == 3 * 2 * 16 * 16 * 2
    assert (cache.pages[:2] == 7).all()


def test_python_runs_while_a_kernel_does(ops):
    layer, x = ops.load_linear([Matrix(mx.ones((1024, 1024)))]), ones(1024, 1024)
    (part,) = layer.parts
    out = np.zeros_like(x)
    arguments = (ops._context, *part.format, part.packed, None, 0, x, out, None)
    for _ in range(50):
        out[:] = 0
        worker = threading.Thread(target=cpu._cpu.linear, args=arguments)
        worker.start()
        while worker.is_alive():
            if out[0, 0] > 0 and out[-1, -1] == 0:
                return worker.join()
    pytest.fail("the output was never seen half written, so the kernel holds the GIL")


def test_many_short_ops_from_several_callers_on_more_threads_than_cores():
    ops = CpuOps(None, threads=7)
    layer = ops.load_linear([Matrix(mx.arange(700.0)[:, None])])

    def correct(factor):
        return (ops.linear(ones(1, 1) * factor, layer) == factor * np.arange(700)).all()

    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(correct, range(3000)))


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        ({f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4}" for n in range(8)}, 4),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000\n"}, 8),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "50000 100000\n"}, 1),
        ({"proc/self/cgroup": "0::/pod/box\n", "sys/fs/cgroup/pod/cpu.max": "350000 100000\n"}, 3),
        (
            {
                "proc/self/cgroup": "5:memory:/box\n4:cpu,cpuacct:/box\n",
                "sys/fs/cgroup/cpu/box/cpu.cfs_quota_us": "-1\n",
                "sys/fs/cgroup/cpu/box/cpu.cfs_period_us": "100000\n",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            },
            2,
        ),
    ],
)
def test_threads_follow_cores_and_quotas(tmp_path, monkeypatch, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_threads(tmp_path) == threads
