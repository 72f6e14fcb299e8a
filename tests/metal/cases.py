"""Random decode steps, and what NumPy makes of them."""

from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlxserve.ops.base import AttentionSpec, Span
from mlxserve.ops.metal.decode import paged_decode, plan_decode
from mlxserve.ops.metal.registry import ATTENTION, WIDE_ATTENTION, load_programs, share_out
from mlxserve.ops.metal.shape import KernelShape

# Half a unit in the last place, since the kernels compute in float32 and round once.
ROUNDING = {mx.float32: 2**-24, mx.float16: 2**-11, mx.bfloat16: 2**-8}
# Sizes that fill no threadgroup, and a vocabulary that takes both dispatches of the top-k.
SHAPE = KernelShape(
    "bfloat16",
    query_heads=6,
    kv_heads=2,
    head_size=64,
    page_tokens=32,
    int8_kv=False,
    qk_norm=True,
    hidden_size=300,
    mlp_width=300,
    vocab_size=4200,
    experts=70,
    top_k=8,
    has_shared_expert=True,
    delta_sizes="2 4 20 40 4",
)
# How gpt-oss, Gemma 4 and DeepSeek differ from it.
SINKS = {"has_sinks": True, "has_expert_bias": True, "has_shared_expert": False, "fp4_mode": "mxfp4"}
WIDE = {"head_size": 512, "norms_values": True, "norms_outputs": True, "scales_experts": True}
LATENT = {"query_heads": 10, "kv_heads": 1, "head_size": 144, "latent_size": 128}
LATENT |= {"sigmoid_groups": 7, "top_groups": 3, "gates_shared_expert": False}
# A shape for each kernel, with two of GGUF's types for all.
SHAPE_OF = {
    name: shape
    for shape, names in share_out(
        [replace(SHAPE, block_types="Q4_K Q6_K"), replace(SHAPE, **LATENT, norms_outputs=True)]
    ).items()
    for name in names
}


def make_spec(group=4, kv_heads=2, head_size=64, page_tokens=16, int8_kv=False, **more):
    turned = head_size - more.get("latent_size", 0)
    frequencies = (1e4 ** -np.linspace(0, 1, turned // 2, endpoint=False)).astype(np.float32)
    return AttentionSpec(
        group * kv_heads, kv_heads, head_size, page_tokens, head_size**-0.5, frequencies, int8_kv, **more
    )


def to_numpy(array):
    return np.array(array.astype(mx.float32))


def shuffled_tables(rng, lengths, page_tokens):
    """A table for each length, with one spare page, and the size of the pool that holds them."""
    counts = [length // page_tokens + 2 for length in lengths]
    free = list(rng.permutation(sum(counts)))
    return [np.array([free.pop() for _ in range(count)], np.int32) for count in counts], sum(counts)


def assert_decode_matches_numpy(spec, dtype, lengths, sharpness=3.0, first_page=0):
    rng = np.random.default_rng(0)
    tables, pages = shuffled_tables(rng, lengths, spec.page_tokens)
    slots = [
        [table[p // spec.page_tokens] * spec.page_tokens + p % spec.page_tokens for p in range(length)]
        for table, length in zip(tables, lengths, strict=True)
    ]
    used = np.concatenate(slots)
    pool = np.full((pages * spec.page_tokens, 2 * spec.kv_heads, spec.head_size), np.nan, np.float32)
    pool[used] = rng.normal(size=pool[used].shape)
    if spec.int8_kv:
        scales = (np.abs(pool[..., :1]) / 50).astype(np.float32)
        codes = rng.integers(-127, 128, pool.shape, np.int8)
        pool = mx.array(np.concatenate([codes.view(np.uint32), scales.view(np.uint32)], axis=-1))
        meaning = codes * scales
    else:
        pool = mx.array(pool).astype(dtype)
        meaning = to_numpy(pool)
    queries = mx.array(rng.normal(0, sharpness, (len(lengths), spec.query_heads, spec.head_size))).astype(
        dtype
    )

    plan = plan_decode(
        spec, [Span(n - 1, 1, table + first_page) for n, table in zip(lengths, tables, strict=True)]
    )
    attended = paged_decode(load_programs([ATTENTION, WIDE_ATTENTION]), queries, pool, plan)

    assert attended.dtype == dtype
    expected = _attend(spec, to_numpy(queries), meaning, slots)
    np.testing.assert_allclose(
        to_numpy(attended).reshape(expected.shape),
        expected,
        rtol=ROUNDING[dtype],
        atol=1e-5 * sharpness,
        equal_nan=False,
    )
    return plan


def _attend(spec, queries, pool, slots):
    expected = np.empty(queries.shape)
    for row, head in np.ndindex(queries.shape[:2]):
        kv_head = head * spec.kv_heads // spec.query_heads
        scores = pool[slots[row], kv_head].astype(np.float64) @ queries[row, head] * spec.scale
        probabilities = np.exp(scores - np.logaddexp.reduce(scores))
        expected[row, head] = probabilities @ pool[slots[row], spec.kv_heads + kv_head]
    return expected
