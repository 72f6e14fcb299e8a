"""Checks the kernels of an MLP, of a mixture of experts and its routers, and the norm of a block's output."""

from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.checkpoint.layer_spec import GELU, SILU, Activation
from mlxserve.checkpoint.quantization import FP4_FORMATS, MlxFormat
from mlxserve.ops.base import (
    ExpertWeights,
    Matrix,
    SharedExpert,
)
from mlxserve.ops.metal import experts as expert_kernels
from mlxserve.ops.metal import fused
from mlxserve.ops.metal.checks.case import (
    NORM_EPS,
    SCORE_DEVIATION,
    Case,
    as_floats,
    best_columns,
    in_batches,
    normed,
    sigmoid,
    softmax,
)
from mlxserve.ops.metal.source import Programs
from mlxserve.ops.mlx.experts import MlxRouting
from mlxserve.ops.mlx.ops import MlxLinear

# An activation is only data to the kernels, so one that uses all its numbers stands for the rest.
_ACTIVATION = Activation(GELU.slope, GELU.cubic, limit=2.5, up_offset=1)
_FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _activated(gate_up: NDArray[Any], rule: Activation) -> NDArray[Any]:
    gate, up = np.split(gate_up.astype(np.float64), 2, axis=-1)
    gate, up = gate.clip(None, rule.limit), up.clip(-rule.limit, rule.limit)
    activated: NDArray[Any] = gate * sigmoid(rule.slope * gate + rule.cubic * gate**3) * (up + rule.up_offset)
    return activated


@in_batches
def add_norm(programs: Programs, case: Case) -> None:
    (x, residual), weight = (
        case.random(2, case.rows, case.shape.hidden_size),
        case.random(case.shape.hidden_size),
    )
    got = fused.add_norm(programs, case.held(x / 8), case.held(weight), NORM_EPS, case.held(residual), 0.7)
    case.expect("its sums", got, (residual + normed(x / 8) * weight) * 0.7)


@in_batches
def swiglu(programs: Programs, case: Case) -> None:
    gate_up = case.random(case.rows, 2 * case.shape.mlp_width, deviation=SCORE_DEVIATION)
    gate_up[0, :2] = -200, 200  # beyond the range of exp
    for rule in (SILU, _ACTIVATION):
        case.expect(
            "its outputs", fused.swiglu(programs, case.held(gate_up), rule), _activated(gate_up, rule)
        )
    if case.shape.norms_outputs:  # only such layers have an input of their own
        gates, ups = map(case.held, np.split(gate_up, 2, axis=-1))
        case.expect("its outputs", fused.swiglu(programs, gates, GELU, ups), _activated(gate_up, GELU))


def _expect_routing(
    programs: Programs, case: Case, routing: MlxRouting, experts: NDArray[Any], weights: NDArray[Any]
) -> None:
    case.expect("its experts", routing.experts, experts)
    case.expect("its weights", routing.weights, weights)
    order, routing = np.argsort(experts.ravel(), kind="stable"), fused.sort(programs, routing)
    assert routing.places is not None
    case.expect("its sorted experts", routing.experts, experts.ravel()[order])
    case.expect("its sorted tokens", routing.tokens, order // case.shape.top_k)
    case.expect("its places", routing.places, np.argsort(order))


@in_batches
def route(programs: Programs, case: Case) -> None:
    shape = case.shape
    logits = case.random(case.rows, shape.experts)
    # Ties, negative values alone, and values beyond the range of exp.
    logits[1:2], logits[2:3], logits[3:4] = np.round(logits[1:2]), -np.abs(logits[2:3]), logits[3:4] * 128
    experts = best_columns(logits, shape.top_k)
    if shape.normalize:
        weights = softmax(np.take_along_axis(logits, experts, axis=-1))
    else:
        weights = np.take_along_axis(softmax(logits), experts, axis=-1)
    scales = None
    if shape.scales_experts:
        scales = mx.array(factors := case.random(shape.experts))
        weights = weights * factors[experts]
    routing = fused.route(programs, case.held(logits), shape.top_k, shape.normalize, scales)
    _expect_routing(programs, case, routing, experts, weights)


@in_batches
def route_sigmoid(programs: Programs, case: Case) -> None:
    shape, router = case.shape, case.shape.router
    logits, bias = case.random(case.rows, shape.experts), case.random(shape.experts, deviation=0.25)
    logits[0, :2] = -200, 200  # beyond the range of exp
    scores = (sigmoid(logits) + bias).reshape(case.rows, router.groups, -1)
    ranked = best_columns(np.sort(scores)[..., -2:].sum(axis=-1), router.groups)
    np.put_along_axis(scores, ranked[:, router.top_groups :, None], -np.inf, axis=1)
    experts = best_columns(scores.reshape(logits.shape), shape.top_k)
    weights = np.take_along_axis(sigmoid(logits), experts, axis=-1)
    weights *= router.scale / (weights.sum(axis=-1, keepdims=True) if shape.normalize else 1)
    routing = fused.route_sigmoid(
        programs, case.held(logits), shape.top_k, shape.normalize, router, mx.array(bias)
    )
    _expect_routing(programs, case, routing, experts, weights)


@in_batches
def combine(programs: Programs, case: Case) -> None:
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


class _Linear:
    """Makes a random quantised layer, and the weights and the bias that it stands for."""

    def __init__(self, case: Case, form: MlxFormat, *sizes: int) -> None:
        bits, group_size = form.bits, form.group_size
        codes = case.rng.integers(0, 2**bits, sizes, np.uint8)
        groups = (*sizes[:-1], sizes[-1] // group_size)
        words = mx.array((codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4).view(np.uint32))
        if form.mode == "affine":
            scales = case.random(*groups, deviation=4 * sizes[-1] ** -0.5 / 2**bits)
            biases = as_floats(case.held(-scales * 2 ** (bits - 1)))
            matrix = Matrix(words, case.held(scales), case.held(biases), bits, group_size)
            self.weights = codes * scales.repeat(group_size, -1) + biases.repeat(group_size, -1)
        else:
            stored, scales = _fp4_scales(case, form.mode, groups)
            matrix = Matrix(words, mx.array(stored), None, bits, group_size, mode=form.mode)
            self.weights = _FP4_VALUES[codes] * scales.repeat(group_size, -1)
        self.bias = case.random(*sizes[:-1]) * case.shape.has_expert_bias
        self.layer = MlxLinear(
            (replace(matrix, bias=case.held(self.bias)) if case.shape.has_expert_bias else matrix,)
        )


def _fp4_scales(case: Case, mode: str, groups: tuple[int, ...]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return small scales as bytes and as numbers. NVFP4's include those below its lowest exponent."""
    if mode == "mxfp4":
        stored = case.rng.integers(120, 124, groups, np.uint8)
        return stored, np.exp2(stored - 127.0)
    stored = case.rng.integers(0, 24, groups, np.uint8)
    exponents, fractions = np.divmod(stored.astype(np.float64), 8)
    return stored, np.where(exponents > 0, (8 + fractions) * np.exp2(exponents - 10), fractions / 512)


@in_batches
def experts(programs: Programs, case: Case) -> None:
    narrow, wide = (MlxFormat(bits, 256 // bits) for bits in expert_kernels.BITS)
    fp4 = FP4_FORMATS.get(case.shape.fp4_mode)
    for up_format, down_format in ((narrow, wide), (wide, narrow), *([(fp4, fp4)] if fp4 else [])):
        _experts(programs, case, up_format, down_format)


def _experts(programs: Programs, case: Case, up_format: MlxFormat, down_format: MlxFormat) -> None:
    """Sizes are only data to these kernels, so small ones that take each loop round twice will do."""
    shape, hidden, width = case.shape, 576, 64
    count = shape.top_k + 1
    gate_up, down = (
        _Linear(case, up_format, count, 2 * width, hidden),
        _Linear(case, down_format, count, hidden, width),
    )
    shared_up, shared_down = (
        _Linear(case, up_format, 2 * width, hidden),
        _Linear(case, down_format, hidden, width),
    )
    x, residual = case.random(2, case.rows, hidden)
    weights, gates = case.random(case.rows, shape.top_k), case.random(case.rows, 1)
    chosen = case.rng.integers(0, count, weights.size, np.uint32)
    places = case.rng.permutation(weights.size).astype(np.uint32)
    terms, wanted = (
        np.zeros((case.rows, shape.top_k + 1, hidden, width)),
        residual * float(shape.adds_residual),
    )
    for (token, slot), expert in zip(np.ndindex(weights.shape), chosen[places], strict=True):
        activated = _activated(
            gate_up.weights[expert] @ x[token].astype(np.float64) + gate_up.bias[expert], _ACTIVATION
        )
        terms[token, slot] = weights[token, slot] * down.weights[expert] * activated
        wanted[token] += weights[token, slot] * down.bias[expert]
    shared, is_gated = None, shape.has_shared_expert and shape.gates_shared_expert
    if shape.has_shared_expert:
        shared = SharedExpert(shared_up.layer, shared_down.layer, None)
        activated = _activated(x.astype(np.float64) @ shared_up.weights.T, _ACTIVATION)
        terms[:, -1] = shared_down.weights * (activated * (sigmoid(gates) if is_gated else 1))[:, None]
    got = expert_kernels.run(
        programs,
        case.held(x),
        ExpertWeights(gate_up.layer, down.layer, shared, _ACTIVATION),
        MlxRouting(case.held(weights), mx.array(chosen), mx.array(chosen), mx.array(places)),
        case.held(gates) if is_gated else None,
        case.held(residual) if shape.adds_residual else None,
    )
    # The first kernel rounds each of the second's terms.
    slack = mx.finfo(shape.dtype).eps / 2 * np.abs(terms).sum(axis=(1, 3))
    case.expect("its sums", got, wanted + terms.sum(axis=(1, 3)), slack)
