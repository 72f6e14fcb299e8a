"""Reshaping matrices, quantised or not."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlxserve.ops.base import Matrix

_GROUP_SIZES = (64, 32)  # in order of preference
_ARRAYS = ("weight", "scales", "biases")


def group_size_for(inputs: int) -> int | None:
    """None for a width that cannot be quantised."""
    return next((size for size in _GROUP_SIZES if inputs % size == 0), None)


def rearranged(matrix: Matrix, change: Callable[[mx.array], mx.array]) -> Matrix:
    """`change` may move whole rows or experts, since the three arrays agree on every axis but the last."""
    arrays: dict[str, Any] = {name: change(a) for name in _ARRAYS if (a := getattr(matrix, name)) is not None}
    return replace(matrix, **arrays)


def concatenate(pieces: Sequence[Matrix]) -> Matrix:
    """Pieces of one format, along their first axis."""
    arrays: dict[str, Any] = {
        name: mx.concatenate([getattr(piece, name) for piece in pieces])
        for name in _ARRAYS
        if getattr(pieces[0], name) is not None
    }
    mx.eval(arrays)
    return replace(pieces[0], **arrays)
