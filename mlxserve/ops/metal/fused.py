"""Launches the kernels that each replace several of MLX's ops. The .metal files document their buffers."""

import functools
from collections.abc import Sequence
from dataclasses import astuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.checkpoint.layer_spec import SILU, Activation, DeltaShape, SigmoidRouter
from mlxserve.ops.base import AttentionSpec, DeltaWeights, HeadNorms, rope_rotations
from mlxserve.ops.metal.source import Program, Programs, replayed
from mlxserve.ops.mlx.cache import slot_shape
from mlxserve.ops.mlx.delta import State
from mlxserve.ops.mlx.experts import MlxRouting, pair_tokens

LANES = 32
MAX_ROUTED_EXPERTS = LANES
_SIMDGROUP = (LANES, 1, 1)
_THREADGROUP = (256, 1, 1)
_ROTATED_PER_LANE = 8
_MOST_SIGMOID_EXPERTS = 4096
# About the square root of a large vocabulary times the count, so that both dispatches do as much.
_CHUNK_SCORES = 4096


def rotation_table(spec: AttentionSpec, positions: NDArray[np.int32]) -> mx.array:
    """Return the cosines and sines of RoPE, once a step rather than for each head of each layer."""
    return mx.array(rope_rotations(spec, positions))


def rotate(
    programs: Programs, qkv: mx.array, norms: HeadNorms | None, spec: AttentionSpec, rotations: mx.array
) -> tuple[mx.array, mx.array]:
    rule, weights = ((norms.eps, norms.norms_values), (norms.query, norms.key)) if norms else ((0, False), ())
    queries, entries = _rotate(programs["rotate_heads"], len(qkv), spec, *rule)(qkv, rotations, *weights)
    return queries, entries


def rotate_latents(
    programs: Programs, inputs: Sequence[mx.array], eps: float, spec: AttentionSpec, rotations: mx.array
) -> tuple[mx.array, mx.array]:
    """`inputs` are the plain and the rotary queries, the latents with their keys, and the latents' norm."""
    queries, entries = _rotate_latents(programs["rotate_latents"], len(rotations), spec, eps)(
        *inputs, rotations
    )
    return queries, entries


def add_norm(
    programs: Programs, x: mx.array, weight: mx.array, eps: float, residual: mx.array, factor: float
) -> mx.array:
    return _add_norm(programs["add_norm"], x.shape, eps)(x, weight, residual, _scalar(factor))


@functools.cache
def _scalar(number: float) -> mx.array:
    return mx.array(number, mx.float32)


def swiglu(
    programs: Programs, gate_up: mx.array, activation: Activation = SILU, ups: mx.array | None = None
) -> mx.array:
    return _swiglu(programs["swiglu"], gate_up.shape, activation)(gate_up, ups)


def activation_rule(activation: Activation) -> mx.array:
    """Return an activation as activation.h reads it."""
    return mx.array(list(astuple(activation)), mx.float32)


def route(
    programs: Programs, logits: mx.array, top_k: int, normalize: bool, scales: mx.array | None = None
) -> MlxRouting:
    """Leave the pairs in the order of their tokens. `top_k` is at most MAX_ROUTED_EXPERTS."""
    tokens = logits.shape[0]
    experts, weights = _route(programs["route_experts"], tokens, top_k, normalize)(logits, scales)
    return MlxRouting(weights, experts, pair_tokens(tokens, top_k))


def takes_sigmoid(experts: int, top_k: int, groups: int) -> bool:
    return max(top_k, groups) <= LANES and experts <= _MOST_SIGMOID_EXPERTS


def route_sigmoid(
    programs: Programs, logits: mx.array, top_k: int, normalize: bool, router: SigmoidRouter, bias: mx.array
) -> MlxRouting:
    launch = _route_sigmoid(programs["route_sigmoid"], len(logits), top_k, normalize, router)
    experts, weights = launch(logits, bias)
    return MlxRouting(weights, experts, pair_tokens(len(logits), top_k))


def sort(programs: Programs, routing: MlxRouting) -> MlxRouting:
    experts, tokens, places = _sort(programs["sort_pairs"], *routing.weights.shape)(routing.experts)
    return MlxRouting(routing.weights, experts, tokens, places)


def combine(
    programs: Programs, products: mx.array, routing: MlxRouting, residual: mx.array | None
) -> mx.array:
    pairs = products.shape[0]
    places = pair_tokens(pairs, 1) if routing.places is None else routing.places
    return _combine(programs["combine_experts"], pairs)(products, routing.weights, places, residual)


def top_scores(programs: Programs, scores: mx.array, count: int) -> tuple[mx.array, mx.array]:
    program, chunks = programs["top_scores"], -(-scores.shape[1] // _CHUNK_SCORES)
    best, tokens = _top(program, scores.shape, chunks, count)(scores, None)
    if chunks > 1:
        best, tokens = _top(program, best.shape, 1, count)(best, tokens)
    return best, tokens


def top_p_floor(programs: Programs, weights: mx.array, shares: mx.array) -> mx.array:
    return _top_p_floor(programs["top_p_floor"], weights.shape)(weights, shares)


def delta_step(
    programs: Programs, mixed: mx.array, state: State, weights: DeltaWeights
) -> tuple[mx.array, State]:
    """`mixed` is [sequences, 1, mixed_width]."""
    launch = _delta_step(programs["delta_step"], weights.shape, len(mixed), weights.eps)
    vectors = (weights.convolution, weights.log_decay, weights.step_bias, weights.norm)
    gated, memory, history = launch(mixed, state.memory, state.history, *vectors)
    return gated, State(memory, history)


def convolve(programs: Programs, mixed: mx.array, history: mx.array, weights: DeltaWeights) -> list[mx.array]:
    launch = _delta_inputs(programs["delta_inputs"], weights.shape, *mixed.shape[:2])
    return list(launch(mixed, history, weights.convolution, weights.log_decay, weights.step_bias))


def gated_norm(programs: Programs, answers: mx.array, mixed: mx.array, weights: DeltaWeights) -> mx.array:
    launch = _gated_norm(programs["gated_norm"], weights.shape, len(mixed), weights.eps)
    return launch(answers, mixed, weights.norm)


# A kernel must be given every input. Where it does not read one, another stands in.


@replayed
def _rotate(
    program: Program,
    rows: int,
    spec: AttentionSpec,
    eps: float,
    norms_values: bool,
    qkv: mx.array,
    table: mx.array,
    *norms: mx.array,
) -> list[mx.array]:
    lanes = qkv.shape[1] // spec.head_size * min(spec.head_size // _ROTATED_PER_LANE, LANES)
    options = {"NORMED": bool(norms), "NORMS_VALUES": norms_values, "IS_INT8": spec.int8_kv}
    return program(
        inputs=[qkv, table, *(norms or (qkv, qkv)), mx.array(eps, mx.float32), mx.array(spec.query_heads)],
        template=[("HEAD_SIZE", spec.head_size), *options.items()],
        grid=(lanes + -lanes % LANES, rows, 1),
        threadgroup=_SIMDGROUP,
        output_shapes=[(rows, spec.query_heads, spec.head_size), (rows, *slot_shape(spec))],
        output_dtypes=[qkv.dtype, mx.uint32 if spec.int8_kv else qkv.dtype],
    )


@replayed
def _rotate_latents(
    program: Program, rows: int, spec: AttentionSpec, eps: float, *arrays: mx.array
) -> list[mx.array]:
    dtype = arrays[0].dtype
    return program(
        inputs=[*arrays, mx.array(eps, mx.float32)],
        template=[
            ("LATENT_SIZE", spec.latent_size),
            ("ROTARY_SIZE", spec.rotary_size),
            ("IS_INT8", spec.int8_kv),
        ],
        grid=(LANES, spec.query_heads + 1, rows),
        threadgroup=_SIMDGROUP,
        output_shapes=[(rows, spec.query_heads, spec.head_size), (rows, *slot_shape(spec))],
        output_dtypes=[dtype, mx.uint32 if spec.int8_kv else dtype],
    )


@replayed
def _add_norm(program: Program, shape: tuple[int, int], eps: float, *arrays: mx.array) -> mx.array:
    return program(
        inputs=[*arrays, mx.array(eps, mx.float32)],
        template=[("T", arrays[0].dtype)],
        grid=(_THREADGROUP[0], shape[0], 1),
        threadgroup=_THREADGROUP,
        output_shapes=[shape],
        output_dtypes=[arrays[0].dtype],
    )[0]


@replayed
def _swiglu(
    program: Program, shape: tuple[int, ...], activation: Activation, gate_up: mx.array, ups: mx.array | None
) -> mx.array:
    width = shape[-1] // 2 if ups is None else shape[-1]
    return program(
        inputs=[gate_up, gate_up if ups is None else ups, activation_rule(activation), mx.array(width)],
        template=[("T", gate_up.dtype), ("IS_JOINED", ups is None)],
        grid=(width, shape[0], 1),
        threadgroup=_THREADGROUP,
        output_shapes=[(*shape[:-1], width)],
        output_dtypes=[gate_up.dtype],
    )[0]


@replayed
def _route(
    program: Program, tokens: int, top_k: int, normalize: bool, logits: mx.array, scales: mx.array | None
) -> list[mx.array]:
    return program(
        inputs=[logits, logits if scales is None else scales, mx.array(top_k)],
        template=[("T", logits.dtype), ("AMONG_CHOSEN", normalize), ("SCALED", scales is not None)],
        grid=(LANES, tokens, 1),
        threadgroup=_SIMDGROUP,
        output_shapes=[(tokens * top_k,), (tokens, top_k)],
        output_dtypes=[mx.uint32, logits.dtype],
    )


@replayed
def _route_sigmoid(
    program: Program,
    tokens: int,
    top_k: int,
    normalize: bool,
    router: SigmoidRouter,
    logits: mx.array,
    bias: mx.array,
) -> list[mx.array]:
    sizes = {"EXPERTS": len(bias), "GROUPS": router.groups, "TOP_GROUPS": router.top_groups}
    return program(
        inputs=[logits, bias, mx.array(top_k), mx.array(router.scale, mx.float32)],
        template=[("T", logits.dtype), ("NORMALIZE", normalize), *sizes.items()],
        grid=(LANES, tokens, 1),
        threadgroup=_SIMDGROUP,
        output_shapes=[(tokens * top_k,), (tokens, top_k)],
        output_dtypes=[mx.uint32, logits.dtype],
    )


@replayed
def _sort(program: Program, tokens: int, top_k: int, experts: mx.array) -> list[mx.array]:
    return program(
        inputs=[experts, mx.array(top_k)],
        grid=(tokens * top_k, 1, 1),
        threadgroup=_THREADGROUP,
        output_shapes=[(tokens * top_k,)] * 3,
        output_dtypes=[mx.uint32] * 3,
    )


@replayed
def _combine(
    program: Program,
    pairs: int,
    products: mx.array,
    weights: mx.array,
    places: mx.array,
    residual: mx.array | None,
) -> mx.array:
    tokens, hidden = pairs // weights.shape[1], products.shape[2]
    return program(
        inputs=[products, weights, places, products if residual is None else residual],
        template=[("T", products.dtype), ("ADDS_RESIDUAL", residual is not None)],
        grid=(hidden, tokens, 1),
        threadgroup=_THREADGROUP,
        output_shapes=[(tokens, hidden)],
        output_dtypes=[products.dtype],
    )[0]


@replayed
def _top(
    program: Program,
    shape: tuple[int, int],
    chunks: int,
    count: int,
    scores: mx.array,
    labels: mx.array | None,
) -> list[mx.array]:
    return program(
        inputs=[scores, scores if labels is None else labels, mx.array(count)],
        template=[("LABELLED", labels is not None)],
        grid=(chunks * LANES, shape[0], 1),
        threadgroup=_SIMDGROUP,
        output_shapes=[(shape[0], chunks * count)] * 2,
        output_dtypes=[mx.float32, mx.int32],
    )


@replayed
def _delta_inputs(
    program: Program, shape: DeltaShape, sequences: int, tokens: int, *arrays: mx.array
) -> list[mx.array]:
    mixed, history = arrays[:2]
    keys, heads = (sequences, tokens, shape.key_heads, shape.key_size), (sequences, tokens, shape.value_heads)
    return program(
        inputs=list(arrays),
        template=[("T", mixed.dtype), *((name.upper(), size) for name, size in vars(shape).items())],
        grid=(LANES, 2 * shape.key_heads + shape.value_heads, sequences * tokens),
        threadgroup=_SIMDGROUP,
        output_shapes=[keys, keys, (*heads, shape.value_size), heads, heads, history.shape],
        output_dtypes=[*[mixed.dtype] * 3, mx.float32, mx.float32, mixed.dtype],
    )


@replayed
def _gated_norm(program: Program, shape: DeltaShape, rows: int, eps: float, *arrays: mx.array) -> mx.array:
    return program(
        inputs=[*arrays, mx.array(shape.channels), mx.array(eps, mx.float32)],
        template=[("T", arrays[0].dtype)],
        grid=(LANES, shape.value_heads, rows),
        threadgroup=_SIMDGROUP,
        output_shapes=[(rows, shape.values)],
        output_dtypes=[arrays[0].dtype],
    )[0]


@replayed
def _delta_step(
    program: Program, shape: DeltaShape, sequences: int, eps: float, *arrays: mx.array
) -> list[mx.array]:
    mixed, memory, history = arrays[:3]
    return program(
        inputs=[*arrays, mx.array(eps, mx.float32)],
        template=[("T", mixed.dtype), *((name.upper(), size) for name, size in vars(shape).items())],
        grid=(_THREADGROUP[0], shape.value_heads, sequences),
        threadgroup=_THREADGROUP,
        output_shapes=[(sequences, shape.values), memory.shape, history.shape],
        output_dtypes=[mixed.dtype, mx.float32, mixed.dtype],
    )


@replayed
def _top_p_floor(program: Program, shape: tuple[int, int], weights: mx.array, shares: mx.array) -> mx.array:
    return program(
        inputs=[weights, shares],
        grid=(_THREADGROUP[0], shape[0], 1),
        threadgroup=_THREADGROUP,
        output_shapes=[(shape[0], 1)],
        output_dtypes=[mx.float32],
    )[0]
