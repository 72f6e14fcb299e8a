"""The emulator runs MLX's own kernels, which are known to work on real GPUs, and catches what they avoid."""

import re

import mlx.core as mx
import numpy as np
import pytest

from tests.emulator import KernelError, dispatch, metal_kernel
from tests.emulator.dispatch import Kernel
from tests.emulator.mlx_headers import KERNELS
from tests.metal.cases import ROUNDING, to_numpy

pytestmark = pytest.mark.metal


def run(body, header="", threads=64, reads=None):
    """A kernel with 64 floats in `x` and in `y`, and its thread's index in `i`."""
    source = f"const int i = int(thread_position_in_grid.x);\n{body}"
    (y,) = metal_kernel("probe", ["x"], ["y"], source, header, reads)(
        inputs=[mx.arange(64.0)],
        output_shapes=[(64,)],
        output_dtypes=[mx.float32],
        grid=(threads, 1, 1),
        threadgroup=(threads, 1, 1),
    )
    return np.array(y)


@pytest.mark.parametrize(
    ("dtype", "name"), [(mx.float32, "float"), (mx.float16, "half"), (mx.bfloat16, "bfloat16_t")], ids=str
)
def test_mlx_sdpa_vector_equals_mlx_on_the_cpu(dtype, name):
    heads, kv_heads, tokens, size = 4, 2, 75, 64
    shapes = [(1, heads, 1, size), (1, kv_heads, tokens, size), (1, kv_heads, tokens, size)]
    q, k, v = (mx.random.normal(s, key=mx.random.key(seed)).astype(dtype) for seed, s in enumerate(shapes))
    # With every function constant zero there is no mask, window or sink. The lint would refuse the © sign.
    source = (KERNELS / "sdpa_vector.h").read_text(encoding="ascii", errors="ignore")
    source = re.sub(r" \[\[function_constant\(\d+\)\]\];", " = 0;", source)
    inputs = {key: np.array(a.view(mx.uint8)) for key, a in {"queries": q, "keys": k, "values": v}.items()}
    inputs |= {"gqa_factor": np.int32(heads // kv_heads), "N": np.int32(tokens), "scale": np.float32(0.125)}
    for letter in "kv":
        inputs |= {f"{letter}_head_stride": np.uint64(tokens * size), f"{letter}_seq_stride": np.uint64(size)}

    kernel = Kernel(source, f"sdpa_vector<{name}, {size}>")
    out = kernel.run(inputs, {"out": q.nbytes}, grid=(1024 * heads, 1, 1), threadgroup=(1024, 1, 1))["out"]

    expected = mx.fast.scaled_dot_product_attention(*(a.astype(mx.float32) for a in (q, k, v)), scale=0.125)
    got = to_numpy(mx.array(out).view(dtype))
    np.testing.assert_allclose(got, to_numpy(expected).ravel(), rtol=ROUNDING[dtype], atol=1e-6)


def test_matrix_cells_lie_where_mlx_expects_them():
    mma = (KERNELS / "steel" / "attn" / "mma.h").read_text()
    get_coord = re.search(r"short2 get_coord\(.*?\n  \}", mma, re.S)[0]
    body = """
        const short2 at = get_coord(ushort(i));
        const int cell = at.y * 8 + at.x;
        simdgroup_matrix<float, 8, 8> a, b, c;
        a.thread_elements() = float2(x[cell], x[cell + 1]);
        b.thread_elements() = float2(x[63 - cell], x[62 - cell]);
        simdgroup_multiply_accumulate(c, a, b, a);
        y[cell] = c.thread_elements().x;
        y[cell + 1] = c.thread_elements().y;
    """
    a = np.arange(64.0).reshape(8, 8)
    np.testing.assert_array_equal(run(body, get_coord, threads=32).reshape(8, 8), a @ (63 - a) + a)


@pytest.mark.parametrize(
    "body",
    ["", "threadgroup float shared[64]; y[i] = shared[i];", "float local[2]; y[i] = local[i % 2];"],
    ids=["output", "threadgroup", "local"],
)
def test_unwritten_memory_is_nan(body):
    assert np.isnan(run(body)).all()


SWAP = "threadgroup float shared[64]; shared[i] = x[i]; {} y[i] = shared[63 - i];"
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"


@pytest.mark.parametrize(
    ("body", "symptom"),
    [
        (SWAP.format(""), "order of threads"),
        (SWAP.format("threadgroup_barrier(mem_flags::mem_none);"), "order of threads"),
        (SWAP.format(f"if (i < 32) {BARRIER}"), "barrier at line .* not reached by all"),
        ("if (i != 5) y[i] = simd_sum(x[i]);", "SIMD operation at line .* not reached by all"),
        ("y[i] = x[i + 1];", "outside a buffer"),
        ("y[i + 1] = x[i];", "outside a buffer"),
        ("y[i] = x[i - 100000];", "outside a buffer"),
        ("threadgroup float shared[63]; shared[i] = x[i];", "out of bounds"),
        ("float local[4] = {0}; y[i] = local[i];", "out of bounds"),
        ("y[i] = float4(*reinterpret_cast<const device float4*>(x + i % 2)).x;", "misaligned"),
        ("y[i] = float(i * 100000000);", "integer overflow"),
        ("threadgroup float shared[8193]; y[i] = shared[i];", "32 KiB"),
    ],
)
def test_a_fault_is_an_error_and_the_next_kernel_runs(body, symptom):
    with pytest.raises(KernelError, match=symptom):
        run(body)
    np.testing.assert_array_equal(run(SWAP.format(BARRIER)), np.arange(64)[::-1])


def test_an_endless_kernel_is_stopped(monkeypatch):
    monkeypatch.setattr(dispatch, "TIME_LIMIT_SECONDS", 1)
    with pytest.raises(KernelError, match="time limit"):
        run(f"while (x[0] == 0) {BARRIER}")


def test_a_large_threadgroup_is_refused():
    with pytest.raises(KernelError, match="more than 256 threads"):
        run("", threads=512)
