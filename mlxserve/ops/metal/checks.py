"""Compares each Metal kernel with NumPy, since MLX's own float32 products are less exact on some chips."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.ops.base import (
    DELTA_LENGTH_EPS,
    MAX_TOP_SCORES,
    AttentionSpec,
    DeltaWeights,
    ExpertWeights,
    HeadNorms,
    Matrix,
    SharedExpert,
    Span,
)
from mlxserve.ops.metal import experts as expert_kernels
from mlxserve.ops.metal import fused
from mlxserve.ops.metal.decode import paged_decode, plan_decode
from mlxserve.ops.metal.shape import KernelShape
from mlxserve.ops.metal.source import Programs
from mlxserve.ops.mlx import int8
from mlxserve.ops.mlx.delta import State
from mlxserve.ops.mlx.experts import MlxRouting
from mlxserve.ops.mlx.ops import MlxLinear

# Beyond the rounding of the output, which the check allows for by type.
_ARITHMETIC_TOLERANCE = 2e-4
# Wide enough that a few terms dominate each softmax, so that a wrong weight shows.
_SCORE_DEVIATION = 3.0
# More than 32 partitions, where each loop of the merge goes round again.
_DEEP_TOKENS = 4200
# MLX compiles a kernel anew when an input has fewer than 8 elements.
_BATCHES = (1, 9)
_NORM_EPS = 0.01


KernelCheck: TypeAlias = Callable[[Programs, KernelShape], None]
"""Raises MismatchError, or whatever compiling and running the kernel raises."""


class MismatchError(Exception):
    """Says that a kernel ran, and gave a wrong result."""


class _Case:
    """Makes the seeded inputs of one batch, and compares its outputs."""

    def __init__(self, shape: KernelShape, rows: int) -> None:
        self.shape = shape
        self.rows = rows
        self.rng = np.random.default_rng(rows)

    def random(self, *sizes: int, deviation: float = 1.0) -> NDArray[np.float32]:
        """Values that the model's type holds exactly."""
        return _floats(self.held(self.rng.standard_normal(sizes, np.float32) * np.float32(deviation)))

    def held(self, values: NDArray[Any]) -> mx.array:
        return mx.array(values).astype(self.shape.dtype)

    def expect(
        self, what: str, got: mx.array, wanted: NDArray[Any], slack: NDArray[Any] | float = 0.0
    ) -> None:
        errors = np.abs(_floats(got).reshape(wanted.shape) - wanted)
        rounding = mx.finfo(got.dtype).eps if mx.issubdtype(got.dtype, mx.floating) else 0
        if not (errors <= rounding * np.abs(wanted) + _ARITHMETIC_TOLERANCE + slack).all():
            raise MismatchError(
                f"{what} differ from the reference by {errors.max():.2g} in a batch of {self.rows}"
            )


def _in_batches(compare: Callable[[Programs, _Case], None]) -> KernelCheck:
    """Make a check that runs `compare` on a batch of each size."""

    def check(programs: Programs, shape: KernelShape) -> None:
        for rows in _BATCHES:
            compare(programs, _Case(shape, rows))

    return check


def _floats(array: mx.array) -> NDArray[np.float32]:
    # Kernels compile at eval. An error raised while NumPy reads a lazy array would abort the process.
    mx.eval(floats := array.astype(mx.float32))
    return np.array(floats)


def _softmax(scores: NDArray[Any]) -> NDArray[Any]:
    weights: NDArray[Any] = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def _depths(page_tokens: int) -> list[list[int]]:
    """Context lengths at the edges of tiles, pages and partitions, with and without the merge."""
    return [
        [1],
        [2, 15, 16, 17, 64, 65, page_tokens, 255, 256],
        [1, page_tokens - 1, page_tokens + 1, 127, 128, 129, 257, 384, 385],
        [_DEEP_TOKENS],
    ]


def attention(programs: Programs, shape: KernelShape) -> None:
    for lengths in _depths(shape.page_tokens):
        _attention(programs, _Case(shape, len(lengths)), lengths)


def _attention(programs: Programs, case: _Case, lengths: Sequence[int]) -> None:
    spec = case.shape.spec
    page_counts = [-(-length // spec.page_tokens) for length in lengths]
    pages = case.rng.permutation(sum(page_counts) + 1).astype(np.int32)
    tables = np.split(pages, np.cumsum(page_counts))[:-1]
    width = int8.head_words(spec.head_size) if spec.int8_kv else spec.head_size
    pool = np.full((len(pages) * spec.page_tokens, 2 * spec.kv_heads, width), np.nan, np.float32)
    queries = case.random(len(lengths), spec.query_heads, spec.head_size, deviation=_SCORE_DEVIATION)
    expected = []
    for query, length, table in zip(queries, lengths, tables, strict=True):
        stored = context = case.random(length, 2 * spec.kv_heads, spec.head_size)
        if spec.int8_kv:
            scales = _int8_scales(context)
            codes = np.rint(context / scales).astype(np.int8)
            stored, context = np.concatenate([codes.view(np.float32), scales], axis=-1), codes * scales
        slots = table[:, None] * spec.page_tokens + np.arange(spec.page_tokens)
        pool.view(np.uint32)[slots.ravel()[:length]] = stored.view(np.uint32)
        expected.append(_attended(spec, query, context))

    plan = plan_decode(spec, [Span(n - 1, 1, table) for n, table in zip(lengths, tables, strict=True)])
    held = mx.array(pool.view(np.uint32)) if spec.int8_kv else case.held(pool)
    attended = paged_decode(programs, case.held(queries), held, plan)
    for row, length in enumerate(lengths):
        case.expect(f"its outputs at depth {length}", attended[row], expected[row])


def _attended(spec: AttentionSpec, query: NDArray[Any], context: NDArray[Any]) -> NDArray[Any]:
    keys, values = np.split(context.astype(np.float64), 2, axis=1)
    scores = np.einsum("hgd,thd->hgt", query.reshape(spec.kv_heads, -1, spec.head_size), keys) * spec.scale
    attended: NDArray[Any] = np.einsum("hgt,thd->hgd", _softmax(scores), values)
    return attended


def _int8_scales(heads: NDArray[Any]) -> NDArray[Any]:
    scales: NDArray[Any] = np.abs(heads).max(axis=-1, keepdims=True) / np.float32(127)
    return scales


@_in_batches
def rotate(programs: Programs, case: _Case) -> None:
    spec = case.shape.spec
    heads = case.random(case.rows, spec.query_heads + 2 * spec.kv_heads, spec.head_size)
    heads[1:2, -1] = 0  # a head without a scale
    qkv = case.held(heads.reshape(case.rows, -1))
    q, k, v = np.split(heads, [spec.query_heads, spec.query_heads + spec.kv_heads], axis=1)
    norms = None
    if case.shape.qk_norm:
        weights = case.random(2, spec.head_size)
        norms = HeadNorms(case.held(weights[0]), case.held(weights[1]), _NORM_EPS)
        q, k = (
            x * weight / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + _NORM_EPS)
            for x, weight in zip((q, k), weights, strict=True)
        )
    positions = case.rng.integers(0, 100_000, case.rows, np.int32)
    turns = np.exp(
        1j * (positions[:, None, None].astype(np.float32) * spec.inverse_frequencies).astype(float)
    )

    def turned(x: NDArray[Any]) -> NDArray[Any]:
        low, high = np.split(x, 2, axis=-1)
        pairs = (low + 1j * high) * turns
        return np.concatenate([pairs.real, pairs.imag], axis=-1)

    queries, entries = fused.rotate(programs, qkv, norms, spec, fused.rotation_table(spec, positions))
    case.expect("its queries", queries, turned(q))
    wanted = np.concatenate([turned(k), v], axis=1)
    slack: NDArray[Any] | float = 0.0
    if spec.int8_kv:
        case.expect("its scales", entries[..., -1:].view(mx.float32), _int8_scales(wanted))
        entries, slack = int8.unpack(entries, mx.float32), _int8_scales(wanted) / 2
    case.expect("its keys and values", entries, wanted, slack)


@_in_batches
def swiglu(programs: Programs, case: _Case) -> None:
    gate_up = case.random(case.rows, 2 * case.shape.mlp_width, deviation=_SCORE_DEVIATION)
    gate_up[0, :2] = -200, 200  # beyond the range of exp
    gate, up = np.split(gate_up.astype(np.float64), 2, axis=-1)
    case.expect("its outputs", fused.swiglu(programs, case.held(gate_up)), _silu(gate) * up)


def _best_columns(scores: NDArray[Any], count: int) -> NDArray[Any]:
    return np.argsort(-scores, axis=-1, kind="stable")[:, :count]


@_in_batches
def route(programs: Programs, case: _Case) -> None:
    shape = case.shape
    logits = case.random(case.rows, shape.experts)
    # Ties, negative values alone, and values beyond the range of exp.
    logits[1:2], logits[2:3], logits[3:4] = np.round(logits[1:2]), -np.abs(logits[2:3]), logits[3:4] * 128
    experts = _best_columns(logits, shape.top_k)
    if shape.normalize:
        weights = _softmax(np.take_along_axis(logits, experts, axis=-1))
    else:
        weights = np.take_along_axis(_softmax(logits), experts, axis=-1)
    routing = fused.route(programs, case.held(logits), shape.top_k, shape.normalize)
    case.expect("its experts", routing.experts, experts)
    case.expect("its weights", routing.weights, weights)

    order, routing = np.argsort(experts.ravel(), kind="stable"), fused.sort(programs, routing)
    assert routing.places is not None
    case.expect("its sorted experts", routing.experts, experts.ravel()[order])
    case.expect("its sorted tokens", routing.tokens, order // shape.top_k)
    case.expect("its places", routing.places, np.argsort(order))


@_in_batches
def combine(programs: Programs, case: _Case) -> None:
    shape = case.shape
    places = case.rng.permutation(case.rows * shape.top_k).astype(np.uint32)
    products = case.random(len(places), 1, shape.hidden_size)
    weights, residual = case.random(case.rows, shape.top_k), case.random(case.rows, shape.hidden_size)
    wanted = np.einsum("tk,tkh->th", weights, products[places].reshape(*weights.shape, -1))
    unread = mx.array(places)
    routing = MlxRouting(case.held(weights), unread, unread, mx.array(places))
    got = fused.combine(
        programs, case.held(products), routing, case.held(residual) if shape.adds_residual else None
    )
    case.expect("its sums", got, wanted + residual * shape.adds_residual)


@_in_batches
def top_k(programs: Programs, case: _Case) -> None:
    count = min(MAX_TOP_SCORES, case.shape.vocab_size)
    scores = case.random(case.rows, case.shape.vocab_size)
    # Ties, negative values alone, a mask that leaves too few, and the best all at one end.
    scores[1:2], scores[2:3] = np.round(scores[1:2]), -np.abs(scores[2:3])
    scores[3:4, 3:-3], scores[4:5] = -np.inf, np.sort(scores[4:5])
    wanted = _best_columns(scores, count)
    # Penalties and masks turn the scores into float32, which is another variant of the kernel.
    for held in (case.held(scores), mx.array(scores)):
        best, tokens = fused.top_scores(programs, held, count)
        case.expect("its tokens", tokens, wanted)
        case.expect("its scores", mx.maximum(best, -99), np.take_along_axis(scores, wanted, -1).clip(-99))


def _silu(x: NDArray[Any]) -> NDArray[Any]:
    activated: NDArray[Any] = x / (1 + np.exp(-x.astype(np.float64)))
    return activated


def delta(programs: Programs, shape: KernelShape) -> None:
    # A span shorter than the convolution keeps part of its history.
    for sequences, tokens in ((1, 1), (3, 2), (2, shape.delta.taps + 1)):
        _delta(programs, _Case(shape, sequences * tokens), sequences, tokens)


class _DeltaCase:
    """Makes the inputs of a recurrent layer, and works out all that comes before its rule."""

    def __init__(self, case: _Case, sequences: int, tokens: int) -> None:
        shape = case.shape.delta
        taps, self._norm = case.random(shape.taps, shape.channels), case.random(shape.value_size)
        log_decay, step_bias = -np.abs(case.random(shape.value_heads)), case.random(shape.value_heads)
        self.weights = DeltaWeights(
            shape, mx.array(taps), mx.array(log_decay), mx.array(step_bias), mx.array(self._norm), _NORM_EPS
        )
        mixed = case.random(sequences, tokens, shape.mixed_width)
        history = case.random(sequences, shape.taps - 1, shape.channels)
        mixed[0, 0, -2:] = -200, 200  # beyond the range of exp
        self.mixed, self.history = case.held(mixed), case.held(history)
        channels, self._gates, betas, alphas = np.split(
            mixed, np.cumsum([shape.channels, shape.values, shape.value_heads]), axis=-1
        )
        inputs = np.concatenate([history, channels], axis=1)
        convolved = _silu(
            np.sum([inputs[:, tap : tap + tokens] * taps[tap] for tap in range(shape.taps)], axis=0)
        )
        heads = convolved[..., : 2 * shape.keys].reshape(case.rows, 2, -1, shape.key_size)
        heads = heads / np.sqrt(np.square(heads).sum(axis=-1, keepdims=True) + DELTA_LENGTH_EPS)
        self.wanted = {
            "queries": heads[:, 0] * shape.key_size**-0.5,
            "keys": heads[:, 1],
            "values": convolved[..., 2 * shape.keys :],
            "decays": np.exp(log_decay * np.logaddexp(alphas + step_bias, 0)),
            "rates": np.exp(-np.logaddexp(-betas, 0)),
            "histories": inputs[:, tokens:],
        }

    def gains(self, answers: NDArray[Any]) -> NDArray[Any]:
        """Return what the gated norm multiplies each answer by."""
        lengths = np.sqrt(np.square(answers).mean(axis=-1, keepdims=True) + _NORM_EPS)
        gains: NDArray[Any] = self._norm / lengths * _silu(self._gates).reshape(answers.shape)
        return gains


def _delta(programs: Programs, case: _Case, sequences: int, tokens: int) -> None:
    shape, layer = case.shape.delta, _DeltaCase(case, sequences, tokens)
    outputs = fused.convolve(programs, layer.mixed, layer.history, layer.weights)
    for (what, expected), got in zip(layer.wanted.items(), outputs, strict=True):
        case.expect(f"its {what}", got, expected)

    answers = case.random(case.rows, shape.value_heads, shape.value_size, deviation=0.1)
    got = fused.gated_norm(programs, case.held(answers), layer.mixed.flatten(0, 1), layer.weights)
    case.expect("its gated norms", got, answers * layer.gains(answers))


def delta_step(programs: Programs, shape: KernelShape) -> None:
    for sequences in (1, 3):
        _delta_step(programs, _Case(shape, sequences))


def _delta_step(programs: Programs, case: _Case) -> None:
    shape, layer = case.shape.delta, _DeltaCase(case, case.rows, 1)
    before = case.random(case.rows, shape.value_heads, shape.value_size, shape.key_size)
    gated, state = fused.delta_step(
        programs, layer.mixed, State(mx.array(before), layer.history), layer.weights
    )
    *heads, values, decays, rates, histories = layer.wanted.values()
    case.expect("its histories", state.history, histories)

    # The kernel rounds queries, keys, values and answers. The slack is what that can add up to.
    rounding = mx.finfo(case.shape.dtype).eps
    queries, keys = (each.repeat(shape.value_heads // shape.key_heads, axis=1)[:, :, None] for each in heads)
    decayed, rates = before * decays.reshape(case.rows, -1, 1, 1), rates.reshape(case.rows, -1, 1)
    values = values.reshape(before.shape[:3])
    memory = decayed + (rates * (values - (decayed * keys).sum(axis=-1)))[..., None] * keys
    sizes = np.abs(values) + np.abs(decayed * keys).sum(axis=-1)
    case.expect("its memories", state.memory, memory, rounding * (rates * sizes)[..., None] * np.abs(keys))

    terms = _floats(state.memory) * queries
    gains = layer.gains(terms.sum(axis=-1))
    slack = 2 * rounding * np.abs(gains) * np.abs(terms).sum(axis=-1)
    case.expect("its outputs", gated, terms.sum(axis=-1) * gains, slack)


@_in_batches
def experts(programs: Programs, case: _Case) -> None:
    """Sizes are only data to these kernels, so small ones that take each loop round twice will do."""
    shape, hidden, width = case.shape, 576, 64
    count = shape.top_k + 1

    def linear(bits: int, *sizes: int) -> tuple[MlxLinear, NDArray[Any]]:
        group_size = 256 // bits
        codes = case.rng.integers(0, 2**bits, sizes, np.uint8)
        groups = (*sizes[:-1], sizes[-1] // group_size)
        scales = case.random(*groups, deviation=4 * sizes[-1] ** -0.5 / 2**bits)
        biases = _floats(case.held(-scales * 2 ** (bits - 1)))
        words = (codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4).view(np.uint32)
        matrix = Matrix(mx.array(words), case.held(scales), case.held(biases), bits, group_size)
        return MlxLinear((matrix,)), codes * scales.repeat(group_size, -1) + biases.repeat(group_size, -1)

    def swiglu_terms(x: NDArray[Any], gate_up: NDArray[Any], down: NDArray[Any]) -> NDArray[Any]:
        gate, up = np.split(gate_up.astype(np.float64) @ x, 2)
        terms: NDArray[Any] = down * (_silu(gate) * up)
        return terms

    for up_bits, down_bits in (expert_kernels.BITS, expert_kernels.BITS[::-1]):
        (gate_up, gate_ups), (down, downs) = (
            linear(up_bits, count, 2 * width, hidden),
            linear(down_bits, count, hidden, width),
        )
        (shared_up, shared_ups), (shared_down, shared_downs) = (
            linear(up_bits, 2 * width, hidden),
            linear(down_bits, hidden, width),
        )
        x, residual = case.random(2, case.rows, hidden)
        weights, gates = case.random(case.rows, shape.top_k), case.random(case.rows, 1)
        chosen = case.rng.integers(0, count, weights.size, np.uint32)
        places = case.rng.permutation(weights.size).astype(np.uint32)
        terms = np.zeros((case.rows, shape.top_k + 1, hidden, width))
        for (token, slot), expert in zip(np.ndindex(weights.shape), chosen[places], strict=True):
            terms[token, slot] = weights[token, slot] * swiglu_terms(
                x[token], gate_ups[expert], downs[expert]
            )
        for token in range(case.rows * shape.has_shared_expert):
            terms[token, -1] = swiglu_terms(x[token], shared_ups, shared_downs) / (1 + np.exp(-gates[token]))
        shared = SharedExpert(shared_up, shared_down, shared_up) if shape.has_shared_expert else None
        got = expert_kernels.run(
            programs,
            case.held(x),
            ExpertWeights(gate_up, down, shared),
            MlxRouting(case.held(weights), mx.array(chosen), mx.array(chosen), mx.array(places)),
            case.held(gates) if shared else None,
            case.held(residual) if shape.adds_residual else None,
        )
        # The first kernel rounds each of the second's terms.
        slack = mx.finfo(shape.dtype).eps / 2 * np.abs(terms).sum(axis=(1, 3))
        case.expect("its sums", got, terms.sum(axis=(1, 3)) + residual * shape.adds_residual, slack)


@_in_batches
def top_p(programs: Programs, case: _Case) -> None:
    scores = case.random(case.rows, case.shape.vocab_size, deviation=_SCORE_DEVIATION)
    # Ties, and a mask that leaves few.
    scores[1:2], scores[2:3, 3:-3] = np.round(scores[1:2]), -np.inf
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    shares = np.array([0.9, 0.7, 0.8, 0, 2, 0.3, 0.5, 0.95, 0.99], np.float32)[: case.rows, None]
    floors = _floats(fused.top_p_floor(programs, mx.array(weights), mx.array(shares)))
    # A float32 sum may put the boundary a token away, so it is the shares that are compared.
    sums = [
        np.where(kept, weights, 0).sum(-1, np.float64, keepdims=True)
        for kept in (weights > floors, weights >= floors)
    ]
    without, with_floor = np.array(sums) / weights.sum(-1, np.float64, keepdims=True)
    case.expect("its shares", mx.array(shares.clip(without, with_floor)), shares.clip(0, 1))
    case.expect(
        "its counts of kept tokens", mx.array((weights >= floors).sum(-1).clip(0, 1)), np.ones(case.rows)
    )
