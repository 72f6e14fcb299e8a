"""Runs experts in plain MLX. One gathered product serves them all, and nothing waits for the device."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxserve.checkpoint.layer_spec import SigmoidRouter
from mlxserve.core.errors import UserError
from mlxserve.ops.base import Matrix

# Below this many pairs of token and expert, few share an expert and sorting costs more than it saves.
SORT_FROM_PAIRS = 64
_LEAST_TOTAL = 1e-20


class MlxRouting(NamedTuple):
    """Lists the pairs of token and expert, in the order of the rows that `multiply` gives."""

    weights: mx.array
    """[tokens, top_k]"""
    experts: mx.array
    tokens: mx.array
    places: mx.array | None = None
    """The row of each of the [tokens, top_k] pairs. None when they are still in that order."""
    is_grouped: bool = False
    """Whether MLX is told that they are sorted, so that it may run an expert's pairs as one product."""


@functools.lru_cache(maxsize=256)
def pair_tokens(tokens: int, top_k: int) -> mx.array:
    """0 to tokens - 1, each top_k times. Without them MLX would count these out anew in every product."""
    return mx.array(np.repeat(np.arange(tokens, dtype=np.uint32), top_k))


def check_supported(parts: Sequence[Matrix], dtype: mx.Dtype) -> None:
    if mx.default_device() == mx.Device(mx.cpu) and dtype != mx.float32 and not all(p.bits for p in parts):
        raise UserError(
            "On a CPU, MLX runs unquantised experts only in float32. Add --quantize 8 or --dtype float32."
        )


def route(logits: mx.array, top_k: int, normalize: bool, scales: mx.array | None = None) -> MlxRouting:
    experts = mx.argpartition(logits, -top_k, axis=-1)[:, -top_k:]
    if normalize:
        weights = mx.softmax(mx.take_along_axis(logits, experts, axis=-1), axis=-1, precise=True)
    else:
        weights = mx.take_along_axis(mx.softmax(logits, axis=-1, precise=True), experts, axis=-1)
    return _routing(weights if scales is None else (weights * scales[experts]).astype(logits.dtype), experts)


def route_sigmoid(
    logits: mx.array, top_k: int, normalize: bool, router: SigmoidRouter, bias: mx.array
) -> MlxRouting:
    shares = mx.sigmoid(logits.astype(mx.float32))
    scores = shares + bias
    if dropped := router.groups - router.top_groups:
        by_group = scores.reshape(len(scores), router.groups, -1)
        sums = mx.topk(by_group, 2, axis=-1).sum(axis=-1, keepdims=True)
        worst = mx.argpartition(sums, dropped - 1, axis=1)[:, :dropped]
        scores = mx.put_along_axis(by_group, worst, mx.array(-mx.inf), axis=1).flatten(1)
    experts = mx.argpartition(scores, -top_k, axis=-1)[:, -top_k:]
    weights = mx.take_along_axis(shares, experts, axis=-1)
    if normalize:
        weights = weights / (weights.sum(axis=-1, keepdims=True) + _LEAST_TOTAL)
    return _routing((weights * router.scale).astype(logits.dtype), experts)


def _routing(weights: mx.array, experts: mx.array) -> MlxRouting:
    routing = MlxRouting(weights, experts.flatten(), pair_tokens(*experts.shape))
    return routing if experts.size < SORT_FROM_PAIRS else grouped(routing)


def grouped(routing: MlxRouting) -> MlxRouting:
    order = mx.argsort(routing.experts)
    return MlxRouting(routing.weights, routing.experts[order], routing.tokens[order], mx.argsort(order), True)


def keep(routing: MlxRouting, held: range) -> MlxRouting:
    """Dropping pairs would mean waiting for their number. They go to the nearest expert, with no weight."""
    nearest = mx.clip(routing.experts, held[0], held[-1])
    is_held = nearest == routing.experts
    if routing.places is not None:
        is_held = is_held[routing.places]
    weights = routing.weights * is_held.reshape(routing.weights.shape)
    return routing._replace(weights=weights, experts=nearest - held[0])


def multiply(x: mx.array, matrix: Matrix, routing: MlxRouting, per_token: bool) -> mx.array:
    """[pairs, 1, outputs], from [tokens, inputs] or [pairs, 1, inputs]. The bias is left out."""
    rows = None
    if routing.is_grouped:  # MLX then wants a row of its own for each pair
        x = x[routing.tokens] if per_token else x
    else:
        rows = routing.tokens if per_token else pair_tokens(x.shape[0], 1)
    x = mx.expand_dims(x, 1) if per_token else x
    if matrix.scales is None:
        weight = matrix.weight.swapaxes(1, 2)
        return mx.gather_mm(x, weight, rows, routing.experts, sorted_indices=routing.is_grouped)
    return mx.gather_qmm(
        x,
        matrix.weight,
        matrix.scales,
        matrix.biases,
        rows,
        routing.experts,
        group_size=matrix.group_size,
        bits=matrix.bits,
        mode=matrix.mode,
        sorted_indices=routing.is_grouped,
    )


def combine(outputs: mx.array, routing: MlxRouting) -> mx.array:
    if routing.places is not None:
        outputs = outputs[routing.places]
    by_token = outputs.reshape(*routing.weights.shape, -1)
    return (by_token * mx.expand_dims(routing.weights, -1)).sum(axis=1)
