"""Experts in plain MLX. One gathered product serves them all, and nothing waits for the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlxserve.core.errors import UserError
from mlxserve.ops.base import Matrix

# Below this many pairs of token and expert, few share an expert and sorting costs more than it saves.
_SORT_FROM_PAIRS = 64


@dataclass(frozen=True)
class Routing:
    weights: mx.array
    """[tokens, top_k]"""
    experts: mx.array
    """[tokens, top_k], or flat and ascending when there is an `order`."""
    order: mx.array | None
    """For each sorted pair, its index among the [tokens, top_k] pairs."""


def check_supported(parts: Sequence[Matrix], dtype: mx.Dtype) -> None:
    if mx.default_device() == mx.Device(mx.cpu) and dtype != mx.float32 and not all(p.bits for p in parts):
        raise UserError(
            "On a CPU, MLX runs unquantised experts only in float32. Add --quantize 8 or --dtype float32."
        )


def route(logits: mx.array, top_k: int, normalize: bool) -> Routing:
    experts = mx.argpartition(logits, -top_k, axis=-1)[:, -top_k:]
    if normalize:
        weights = mx.softmax(mx.take_along_axis(logits, experts, axis=-1), axis=-1, precise=True)
    else:
        weights = mx.take_along_axis(mx.softmax(logits, axis=-1, precise=True), experts, axis=-1)
    if experts.size < _SORT_FROM_PAIRS:
        return Routing(weights, experts, None)
    experts = experts.flatten()
    order = mx.argsort(experts)
    return Routing(weights, experts[order], order)


def spread(x: mx.array, routing: Routing) -> mx.array:
    """Token rows as a batch of [1, inputs] matrices that lines up with `routing.experts`."""
    if routing.order is None:
        return mx.expand_dims(x, (1, 2))
    return mx.expand_dims(x[routing.order // routing.weights.shape[1]], 1)


def multiply(x: mx.array, matrix: Matrix, routing: Routing) -> mx.array:
    is_sorted = routing.order is not None
    if matrix.scales is None:
        return mx.gather_mm(
            x, matrix.weight.swapaxes(1, 2), rhs_indices=routing.experts, sorted_indices=is_sorted
        )
    return mx.gather_qmm(
        x,
        matrix.weight,
        matrix.scales,
        matrix.biases,
        rhs_indices=routing.experts,
        group_size=matrix.group_size,
        bits=matrix.bits,
        sorted_indices=is_sorted,
    )


def combine(outputs: mx.array, routing: Routing) -> mx.array:
    if routing.order is not None:
        outputs = outputs[mx.argsort(routing.order)]
    by_token = outputs.reshape(*routing.weights.shape, -1)
    return (by_token * mx.expand_dims(routing.weights, -1)).sum(axis=1)
