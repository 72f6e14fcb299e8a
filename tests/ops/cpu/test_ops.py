"""The CPU kernels of every instruction set, against float64 NumPy and MLX's quantiser."""

from dataclasses import replace
from itertools import pairwise

import mlx.core as mx
import numpy as np
import pytest

from mlxserve.checkpoint.layer_spec import DeltaShape
from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.models.decoder import Decoder
from mlxserve.ops.base import AttentionSpec, DeltaWeights, HeadNorms, Matrix, Span
from mlxserve.ops.cpu.ops import CpuOps
from mlxserve.runtime.paged.pools import KvPool, StatePool, layer_caches
from mlxserve.weights.loader import Loader
from mlxserve.weights.matrices import concatenate, rearranged
from tests import tiny
from tests.cpu_kernels.emulation import INSTRUCTION_SETS, select
from tests.ops.delta import plain_delta, sigmoid

BITS = (2, 3, 4, 5, 6, 8)
FLOAT_TYPES = (mx.float32, mx.float16, mx.bfloat16)


@pytest.fixture(params=INSTRUCTION_SETS, autouse=True)
def instruction_set(request, monkeypatch, tmp_path_factory):
    with select(request.param, monkeypatch, tmp_path_factory.getbasetemp()):
        yield request.param


@pytest.fixture
def ops(instruction_set):
    ops = CpuOps(mx.float32, threads=3)
    assert ops.backend == f"cpu-{instruction_set.partition('-')[0]}"
    return ops


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def wide(array):
    return np.array(array.astype(mx.float32), np.float64)


def random_matrix(rng, outputs, inputs, dtype, bits=0, group_size=0, bias=False, size=1.0):
    """The matrix, and the weights that it stands for."""
    weight = mx.array(normal(rng, outputs, inputs)).astype(dtype)
    added = mx.array(normal(rng, outputs)).astype(dtype) if bias else None
    if not bits:
        return Matrix(weight, bias=added), wide(weight)
    codes, scales, biases = mx.quantize(weight, group_size, bits)
    scales, biases = scales * size, biases * size
    dense = mx.dequantize(codes, scales.astype(mx.float32), biases.astype(mx.float32), group_size, bits)
    return Matrix(codes, scales, biases, bits, group_size, added), wide(dense)


def unrounded_rows(rng, rows, inputs):
    """Activations that survive rounding to bytes, so that a quantised product must be all but exact."""
    codes = rng.integers(-63, 64, (rows, inputs // 32, 32))
    codes[:, :, 5], codes[:, :, 13] = 127, 0
    return (
        (codes * 2.0 ** rng.integers(-2, 3, (rows, inputs // 32, 1))).reshape(rows, inputs).astype(np.float32)
    )


def assert_close(actual, expected, tolerance):
    assert actual.dtype == np.float32
    assert actual.flags.c_contiguous
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (67, 37), (128, 200)])
def test_unquantised_weights_give_float32_results(ops, rng, dtype, outputs, inputs):
    matrix, dense = random_matrix(rng, outputs, inputs, dtype, bias=True)
    layer = ops.load_linear([matrix])
    x, residual = normal(rng, 21, inputs), normal(rng, 21, outputs)
    together = ops.linear(x, layer, residual)
    assert_close(together, x @ dense.T + wide(matrix.bias) + residual, 1e-6)
    for rows in range(7):
        np.testing.assert_array_equal(ops.linear(x[:rows], layer, residual[:rows]), together[:rows])
    tokens = rng.permutation(outputs).astype(np.int32)
    np.testing.assert_array_equal(ops.embed(tokens, layer), dense[tokens])


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize(("group_size", "dtype"), list(zip((128, 32, 64), FLOAT_TYPES, strict=True)), ids=str)
def test_quantised_weights(ops, rng, bits, group_size, dtype):
    matrix, dense = random_matrix(rng, 83, 384, dtype, bits, group_size)
    layer = ops.load_linear([matrix])
    exact = unrounded_rows(rng, 7, 384)
    assert_close(ops.linear(exact, layer), exact @ dense.T, 3e-6)

    x = normal(rng, 50, 384)
    together = ops.linear(x, layer)
    assert_close(together, x @ dense.T, 0.01)
    for rows in range(1, 7):
        np.testing.assert_array_equal(ops.linear(x[-rows:], layer), together[-rows:])
    tokens = rng.permutation(83).astype(np.int32)
    assert_close(ops.embed(tokens, layer), dense[tokens], 1e-6)


@pytest.mark.parametrize(("bits", "group_size"), [(4, 32), (5, 32), (8, 32), (8, 64)])
def test_weights_centred_on_their_middle_code_are_held_without_biases(ops, rng, bits, group_size):
    affine, _ = random_matrix(rng, 128, 128, mx.float32, bits, group_size)
    centred = replace(affine, biases=affine.scales * -(2 ** (bits - 1)))
    nearly = replace(centred, biases=centred.biases.at[-1, -1].add(0.25))
    x, tokens = unrounded_rows(rng, 5, 128), np.int32([0, 77, 127])
    for matrix, saved_bytes in [(centred, centred.biases.nbytes), (nearly, 0)]:
        layer = ops.load_linear([matrix])
        dense = wide(mx.dequantize(matrix.weight, matrix.scales, matrix.biases, group_size, bits))
        assert layer.nbytes == matrix.nbytes - saved_bytes
        assert_close(ops.linear(x, layer), x @ dense.T, 3e-6)
        assert_close(ops.embed(tokens, layer), dense[tokens], 1e-6)


@pytest.mark.parametrize("bits", BITS)
def test_the_largest_codes_and_activations_do_not_saturate(ops, bits):
    codes = mx.full((16, 128 * bits // 32), 0xFFFFFFFF, mx.uint32)
    layer = ops.load_linear([Matrix(codes, mx.ones((16, 1)), mx.zeros((16, 1)), bits, 128)])
    x = np.repeat(np.float32([[1], [-1], [0]]), 128, axis=1)
    # Where pairs of activations are bounded, each is 63.5 and is rounded.
    assert_close(ops.linear(x, layer), x @ np.full((128, 16), 2.0**bits - 1), 1e-6 if bits < 8 else 0.008)


@pytest.mark.parametrize("bits", [4, 8])
def test_scales_too_small_for_float16_are_kept(ops, rng, bits):
    matrix, dense = random_matrix(rng, 16, 64, mx.bfloat16, bits, 64, size=1e-12)
    x = normal(rng, 2, 64)
    assert_close(ops.linear(x, ops.load_linear([matrix])), x @ dense.T, 0.02)


@pytest.mark.parametrize("bits", [0, 4, 8])
def test_a_nan_stays_in_its_row(ops, rng, bits):
    matrix, _ = random_matrix(rng, 16, 64, mx.float16, bits, 32)
    x = normal(rng, 3, 64)
    x[1, 40] = np.nan
    assert np.isnan(ops.linear(x, ops.load_linear([matrix]))).sum(axis=1).tolist() == [0, 16, 0]


def test_parts_of_different_formats_lie_side_by_side(ops, rng):
    formats = [
        (21, mx.float16, 4, 64, True),
        (10, mx.float16, 4, 64, True),
        (33, mx.float16, 4, 64, False),
        (7, mx.bfloat16, 8, 32, True),
        (70, mx.bfloat16, 0, 0, False),
    ]
    parts = [random_matrix(rng, outputs, 128, *rest) for outputs, *rest in formats]
    x, residual = normal(rng, 9, 128), normal(rng, 9, 141)
    expected = np.hstack([x @ dense.T + (0 if m.bias is None else wide(m.bias)) for m, dense in parts])
    assert_close(ops.linear(x, ops.load_linear([m for m, _ in parts]), residual), expected + residual, 0.01)


@pytest.mark.parametrize("bits", [0, 4, 8])
def test_more_rows_than_one_task_takes(ops, rng, bits):
    matrix, dense = random_matrix(rng, 20, 2176, mx.bfloat16, bits, 64)
    x = unrounded_rows(rng, 131, 2176)
    assert_close(ops.linear(x, ops.load_linear([matrix])), x @ dense.T, 1e-5)


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize(("group_size", "dtype"), list(zip((32, 128, 64), FLOAT_TYPES, strict=True)), ids=str)
def test_quantize_equals_mlx(ops, rng, bits, group_size, dtype):
    weight = normal(rng, 2, 20, 256)
    weight[0, 0], weight[0, 1], weight[0, 2] = 0, 3, np.abs(weight[0, 2])
    weight = mx.array(weight).astype(dtype)
    ours = ops.quantize(Matrix(weight), bits, group_size)
    for actual, expected in zip(
        (ours.weight, ours.scales, ours.biases), mx.quantize(weight, group_size, bits), strict=True
    ):
        assert actual.dtype == expected.dtype
        assert mx.array_equal(actual, expected)


def rms_normed(x, weight, eps):
    return x / np.sqrt(np.mean(np.square(x, dtype=np.float64), axis=-1, keepdims=True) + eps) * weight


@pytest.mark.parametrize("width", [1, 37, 960])
def test_rms_norm(ops, rng, width):
    x, weight = normal(rng, 30, width), normal(rng, width)
    assert_close(ops.rms_norm(x, ops.load_vector(mx.array(weight)), 0.1), rms_normed(x, weight, 0.1), 1e-6)


def test_swiglu_is_accurate_over_the_whole_range(ops, rng):
    gate = np.concatenate([np.linspace(-80, 80, 3 * 4001 - 4), [-1e30, -200, 200, 1e30]]).reshape(3, -1)
    gate, up = gate.astype(np.float32), normal(rng, *gate.shape)
    expected = gate * np.exp(-np.logaddexp(0, -gate.astype(np.float64))) * up
    np.testing.assert_allclose(ops.swiglu(np.hstack([gate, up])), expected, rtol=5e-7, atol=1e-37)


def make_spec(query_heads, kv_heads, head_size, page_tokens, int8_kv=False):
    frequencies = (1e4 ** -np.linspace(0, 1, head_size // 2, endpoint=False)).astype(np.float32)
    return AttentionSpec(query_heads, kv_heads, head_size, page_tokens, head_size**-0.5, frequencies, int8_kv)


def random_qkv(rng, spec, tokens):
    return normal(rng, tokens, (spec.query_heads + 2 * spec.kv_heads) * spec.head_size)


def through_int8(vectors):
    scales = np.abs(vectors).max(axis=-1, keepdims=True) / 127
    return np.rint(vectors / np.where(scales, scales, 1)) * scales


def attended(spec, qkv, norms):
    """A whole sequence at once, with no pages."""
    heads = qkv.astype(np.float64).reshape(len(qkv), -1, spec.head_size).swapaxes(0, 1)
    q, k, v = np.split(heads, [spec.query_heads, spec.query_heads + spec.kv_heads])
    if norms:
        q, k = rms_normed(q, norms.query, norms.eps), rms_normed(k, norms.key, norms.eps)
    angles = np.arange(len(qkv), dtype=np.float32)[:, None] * spec.inverse_frequencies
    half, group = spec.head_size // 2, spec.query_heads // spec.kv_heads
    q, k = ((h[..., :half] + 1j * h[..., half:]) * np.exp(1j * angles.astype(np.float64)) for h in (q, k))
    if spec.int8_kv:
        k, v = through_int8(k.view(np.float64)).view(np.complex128), through_int8(v)
    scores = (q @ k.repeat(group, axis=0).conj().swapaxes(1, 2)).real * spec.scale
    weights = np.tril(np.exp(scores))
    out = weights / weights.sum(axis=-1, keepdims=True) @ v.repeat(group, axis=0)
    return out.swapaxes(0, 1).reshape(len(qkv), -1)


def run_steps(ops, spec, sequences, steps, norms=None):
    """Each step gives a count of tokens for every sequence. Pages are shuffled, and start full of NaN."""
    needed = [-(-len(qkv) // spec.page_tokens) for qkv in sequences]
    tables = np.split(np.random.default_rng(1).permutation(sum(needed)).astype(np.int32), np.cumsum(needed))
    cache = ops.new_cache(spec, sum(needed))
    cache.pages[:] = 0xFF
    done, outputs = [0] * len(sequences), [[] for _ in sequences]
    for number, counts in enumerate(steps, start=1):
        spans = {i: Span(done[i], count, tables[i]) for i, count in enumerate(counts) if count}
        qkv = np.vstack([sequences[i][span.start : span.start + span.count] for i, span in spans.items()])
        out = ops.attention(qkv, norms, cache, ops.plan(spec, list(spans.values())))
        for i, rows in enumerate(np.split(out, np.cumsum(counts)[:-1])):
            outputs[i].append(rows)
            done[i] += len(rows)
        cache.grow(sum(needed) + 100 * number)
    return [np.vstack(rows) for rows in outputs]


@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [
        ((3, 1, 64, 32), mx.float32, 3e-6),
        ((2, 2, 16, 16), mx.float32, 3e-6),
        ((4, 2, 80, 256), mx.float16, 2e-3),
        ((7, 1, 48, 64), mx.bfloat16, 2e-2),
        ((1, 1, 256, 128), mx.float32, 3e-6),
    ],
    ids=str,
)
def test_attention_over_a_ragged_batch(rng, shape, dtype, tolerance):
    spec = make_spec(*shape)
    sequences = [random_qkv(rng, spec, tokens) for tokens in (4, 41, 275)]
    norms = HeadNorms(*(1 + normal(rng, 2, spec.head_size) / 4), 1e-3) if spec.kv_heads == 2 else None
    steps = [(1, 0, 130), (1, 35, 139), (1, 1, 1), (0, 0, 1), (1, 5, 4)]
    outputs = run_steps(CpuOps(dtype, threads=3), spec, sequences, steps, norms)
    for qkv, out in zip(sequences, outputs, strict=True):
        assert_close(out, attended(spec, qkv, norms), tolerance)


@pytest.mark.parametrize("shape", [(3, 1, 64, 32), (8, 2, 16, 16), (2, 2, 80, 256)], ids=str)
def test_an_int8_cache_holds_exactly_the_rounded_vectors(ops, rng, shape):
    # Unrotated whole numbers times a scale, a little off, so that float32 and float64 round them alike.
    spec = make_spec(*shape, int8_kv=True)
    spec = replace(spec, inverse_frequencies=0 * spec.inverse_frequencies)
    sequences = []
    for tokens in (4, 275):
        size = (tokens, spec.query_heads + 2 * spec.kv_heads, spec.head_size)
        codes = rng.integers(-126, 127, size) + rng.uniform(-0.4, 0.4, size)
        codes[..., 3] = -127
        # A tenth of the vectors are all zeros.
        scales = rng.uniform(0.001, 0.02, (*size[:2], 1)) * (rng.random((*size[:2], 1)) > 0.1)
        sequences.append((codes * scales).reshape(tokens, -1).astype(np.float32))
    outputs = run_steps(ops, spec, sequences, [(1, 130), (1, 139), (1, 1), (1, 5)])
    for qkv, out in zip(sequences, outputs, strict=True):
        assert_close(out, attended(spec, qkv, None), 3e-6)


def test_an_int8_cache_rounds_keys_after_the_norm_and_rope(ops, rng):
    spec = make_spec(4, 2, 32, 16, int8_kv=True)
    qkv, norms = random_qkv(rng, spec, 20), HeadNorms(*(1 + normal(rng, 2, 32) / 4), 1e-3)
    assert_close(run_steps(ops, spec, [qkv], [(19,), (1,)], norms)[0], attended(spec, qkv, norms), 3e-4)


@pytest.mark.parametrize("int8_kv", [False, True])
def test_pages_that_a_shrink_moves_keep_their_tokens(ops, rng, int8_kv):
    spec = make_spec(2, 2, 16, 16, int8_kv)
    qkv, cache = random_qkv(rng, spec, 30), ops.new_cache(spec, 9)
    ops.attention(qkv[:29].copy(), None, cache, ops.plan(spec, [Span(0, 29, np.int32([8, 5]))]))
    cache.shrink(2, {8: 1, 5: 0})
    assert cache.nbytes == 2 * 16 * 2 * 2 * (16 + 4 if int8_kv else 16 * 4)
    out = ops.attention(qkv[29:].copy(), None, cache, ops.plan(spec, [Span(29, 1, np.int32([1, 0]))]))
    assert_close(out, attended(spec, qkv, None)[29:], 3e-4)


def test_attention_with_more_heads_in_a_group_than_one_task_takes(ops, rng):
    spec = make_spec(71, 1, 16, 16)
    qkv = random_qkv(rng, spec, 20)
    assert_close(run_steps(ops, spec, [qkv], [(19,), (1,)])[0], attended(spec, qkv, None), 3e-6)


@pytest.mark.parametrize("int8_kv", [False, True])
def test_attention_does_not_depend_on_chunks_neighbours_or_threads(rng, int8_kv):
    spec = make_spec(3, 1, 16, 32, int8_kv)
    qkv, neighbour = random_qkv(rng, spec, 530), random_qkv(rng, spec, 40)
    (whole,) = run_steps(CpuOps(None, threads=1), spec, [qkv], [(530,)])
    steps = [(1, 251), (0, 4), (0, 1), (9, 1), (30, 250), (0, 22), (0, 1)]
    _, chunked = run_steps(CpuOps(None, threads=4), spec, [neighbour, qkv], steps)
    assert_close(whole, attended(spec, qkv, None), 2e-3)
    np.testing.assert_array_equal(chunked, whole)


def test_a_span_reads_pages_that_a_later_span_fills(ops, rng):
    spec = make_spec(2, 1, 32, 16)
    qkv = random_qkv(rng, spec, 33)
    spans = [Span(32, 1, np.int32([2, 0, 1])), Span(0, 32, np.int32([2, 0]))]
    out = ops.attention(np.roll(qkv, 1, axis=0), None, ops.new_cache(spec, 3), ops.plan(spec, spans))
    assert_close(out, np.roll(attended(spec, qkv, None), 1, axis=0), 3e-6)


def test_values_too_large_for_a_float16_cache_saturate():
    qkv = np.full((2, 48), 1e6, np.float32)
    (out,) = run_steps(CpuOps(None, threads=1), make_spec(1, 1, 16, 16), [qkv], [(2,)])
    np.testing.assert_array_equal(out, np.full((2, 16), 65504))


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (7, 7), (128, 8)])
def test_route(ops, rng, experts, top_k, normalize):
    logits = 3 * normal(rng, 40, experts) + 200
    chosen, weights = ops.route(logits, top_k, normalize)
    np.testing.assert_array_equal(chosen, np.argsort(-logits)[:, :top_k])
    shares = np.exp(logits.astype(np.float64))
    picked = np.take_along_axis(shares, chosen, 1)
    assert_close(weights, picked / (picked if normalize else shares).sum(1, keepdims=True), 1e-6)


def test_nan_logits_still_name_different_experts(ops):
    chosen, _ = ops.route(np.full((1, 6), np.nan, np.float32), 3, True)
    assert len(set(chosen[0]) & set(range(6))) == 3


@pytest.mark.parametrize("formats", [[(0, 0)], [(4, 32), (4, 32)], [(8, 64), (5, 32)]], ids=str)
def test_experts_equal_a_plain_layer_for_each(ops, rng, formats):
    stacks = [[random_matrix(rng, 21, 128, mx.float16, *form)[0] for _ in range(5)] for form in formats]
    layer = ops.load_experts(
        [concatenate([rearranged(m, lambda a: a[None]) for m in stack]) for stack in stacks]
    )
    plain = [ops.load_linear(parts) for parts in zip(*stacks, strict=True)]
    # One expert takes every token, one takes few and one takes none.
    routing = ops.route(normal(rng, 40, 5) + np.float32([9, 0, 0, -1, -9]), 2, True)
    pairs = routing.experts.ravel()
    for per_token in (True, False):
        x = normal(rng, 40 if per_token else 80, 128)
        inputs = x.repeat(2, 0) if per_token else x
        expected = np.concatenate(
            [ops.linear(row[None], plain[e]) for row, e in zip(inputs, pairs, strict=True)]
        )
        np.testing.assert_array_equal(ops.expert_linear(x, layer, routing, per_token), expected)

    residual = normal(rng, 40, layer.outputs)
    weighted = (expected.reshape(40, 2, -1) * routing.weights[..., None].astype(np.float64)).sum(1)
    assert_close(ops.combine(expected, routing), weighted, 1e-6)
    assert_close(ops.combine(expected, routing, residual), weighted + residual, 1e-6)


DELTA_SHAPES = [DeltaShape(1, 2, 128, 128, 4), DeltaShape(2, 6, 20, 40, 4), DeltaShape(1, 1, 3, 5, 2)]


def delta_weights(rng, shape):
    log_decay = -np.exp(rng.uniform(-5, 2, shape.value_heads)).astype(np.float32)
    taps, bias = normal(rng, shape.taps, shape.channels), normal(rng, shape.value_heads)
    return DeltaWeights(shape, taps, log_decay, bias, normal(rng, shape.value_size), 1e-3)


def run_delta(ops, weights, inputs, cuts):
    """Sequences of one length side by side, in slots that hold rubbish and are not in their order."""
    states, slots = ops.new_states(weights.shape), range(len(inputs), 0, -1)
    states.keep(slots)
    states.pages[:] = 0xFF
    parts, spec = [], AttentionSpec(1, 1, 16, 16, 1.0, np.ones(8, np.float32))
    for start, end in pairwise(cuts):
        plan = ops.plan(spec, [Span(start, end - start, np.int32([0]), slot) for slot in slots])
        out = ops.gated_delta(np.concatenate(inputs[:, start:end]), weights, states, plan)
        parts.append(out.reshape(len(inputs), end - start, -1))
    return np.concatenate(parts, axis=1)


@pytest.mark.parametrize("shape", DELTA_SHAPES, ids=lambda shape: str(shape.key_size))
def test_gated_delta_whatever_the_chunks_neighbours_and_threads(ops, rng, shape):
    weights, inputs = delta_weights(rng, shape), normal(rng, 2, 13, shape.mixed_width)
    inputs[0, 4, -1], inputs[0, 7, -1], inputs[1, 5, -2 * shape.value_heads] = 200, -200, -200
    chunked = run_delta(ops, weights, inputs, [0, 1, 3, 4, 12, 13])
    for mixed, got in zip(inputs, chunked, strict=True):
        np.testing.assert_allclose(got, plain_delta(mixed, weights), rtol=1e-4, atol=1e-4)
    np.testing.assert_array_equal(
        run_delta(CpuOps(None, threads=1), weights, inputs[:1], [0, 13]), chunked[:1]
    )


@pytest.mark.parametrize("gate_columns", [1, 37])
def test_sigmoid_gate(ops, rng, gate_columns):
    x, residual, gates = normal(rng, 5, 37), normal(rng, 5, 37), 4 * normal(rng, 5, gate_columns)
    gates[:2, 0] = -200, 200
    expected = x * sigmoid(gates.astype(np.float64))
    np.testing.assert_allclose(ops.sigmoid_gate(x, gates), expected, atol=2e-6)
    np.testing.assert_allclose(ops.sigmoid_gate(x, gates, residual), expected + residual, atol=2e-6)


@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("rows", [1, 3, 40])
def test_four_bit_floats(ops, rng, mode, rows):
    words, scales = mx.quantize(mx.array(normal(rng, 70, 192)), mode=mode)
    weights = wide(mx.dequantize(words, scales, mode=mode, dtype=mx.float32))
    layer = ops.load_linear([Matrix(words, scales, None, 4, 192 // scales.shape[1], mode=mode)])
    x = unrounded_rows(rng, rows, 192)
    assert_close(ops.linear(x, layer), x @ weights.T, 1e-5)


@pytest.mark.parametrize("name", ["gemma4-small", "gpt-oss", "deepseek"])
@pytest.mark.parametrize(("int8_kv", "tolerance"), [(False, 1e-3), (True, 0.1)])
def test_windows_sinks_and_latents_equal_transformers(ops, shrunk_models, name, int8_kv, tolerance):
    checkpoint, tokens = open_checkpoint(shrunk_models(name)), tiny.random_tokens(0, 39)
    model = Decoder(checkpoint.config, Loader(checkpoint, ops, None, lambda progress: None), ops, 16, int8_kv)
    caches = layer_caches(model.stack, KvPool(ops, model.stack.specs, 3).caches, StatePool(ops, ()))
    states = [
        model.hidden_states(
            np.int32(tokens[start:end]), caches, [Span(start, end - start, np.int32([2, 0, 1]))]
        )
        for start, end in pairwise((0, 35, 38, 39))
    ]
    logits = model.logits(np.concatenate(states))
    errors = np.abs(
        logits - np.logaddexp.reduce(logits, -1)[:, None] - tiny.reference_logprobs(checkpoint.path, tokens)
    )
    assert (np.median if int8_kv else np.max)(errors) < tolerance
