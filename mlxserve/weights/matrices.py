"""Reshapes and joins matrices, quantised or not."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.ops.base import Matrix

_ARRAYS = ("weight", "scales", "biases")


def rearranged(matrix: Matrix, change: Callable[[mx.array], mx.array]) -> Matrix:
    """`change` may move whole rows or experts, since the three arrays agree on every axis but the last."""
    arrays: dict[str, Any] = {name: change(a) for name in _ARRAYS if (a := getattr(matrix, name)) is not None}
    return replace(
        matrix, adapter=matrix.adapter and (matrix.adapter[0], change(matrix.adapter[1])), **arrays
    )


def with_rows(matrix: Matrix, order: NDArray[np.intp]) -> Matrix:
    return rearranged(matrix, functools.partial(mx.take, indices=mx.array(order.ravel()), axis=0))


def concatenate(pieces: Sequence[Matrix]) -> Matrix:
    """Pieces of one format, along their first axis."""
    arrays: dict[str, Any] = {
        name: mx.concatenate([getattr(piece, name) for piece in pieces])
        for name in _ARRAYS
        if getattr(pieces[0], name) is not None
    }
    if adapters := [piece.adapter for piece in pieces if piece.adapter]:
        arrays["adapter"] = tuple(mx.concatenate(list(half)) for half in zip(*adapters, strict=True))
    mx.eval(arrays)
    return replace(pieces[0], **arrays)
