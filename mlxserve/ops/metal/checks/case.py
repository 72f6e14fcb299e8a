"""Makes the inputs of a self-check, and compares a kernel's outputs with what NumPy made of them."""

from collections.abc import Callable
from typing import Any, TypeAlias

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.ops.metal.shape import KernelShape
from mlxserve.ops.metal.source import Programs

# Beyond the rounding of the output, which the check allows for by type.
_ARITHMETIC_TOLERANCE = 2e-4
# Wide enough that a few terms dominate each softmax, so that a wrong weight shows.
SCORE_DEVIATION = 3.0
# MLX compiles a kernel anew when an input has fewer than 8 elements.
_BATCHES = (1, 9)
NORM_EPS = 0.01


KernelCheck: TypeAlias = Callable[[Programs, KernelShape], None]
"""Raises MismatchError, or whatever compiling and running the kernel raises."""


class MismatchError(Exception):
    """Says that a kernel ran, and gave a wrong result."""


class Case:
    """Makes the seeded inputs of one batch, and compares its outputs."""

    def __init__(self, shape: KernelShape, rows: int) -> None:
        self.shape = shape
        self.rows = rows
        self.rng = np.random.default_rng(rows)

    def random(self, *sizes: int, deviation: float = 1.0) -> NDArray[np.float32]:
        """Values that the model's type holds exactly."""
        return as_floats(self.held(self.rng.standard_normal(sizes, np.float32) * np.float32(deviation)))

    def held(self, values: NDArray[Any]) -> mx.array:
        return mx.array(values).astype(self.shape.dtype)

    def expect(
        self, what: str, got: mx.array, wanted: NDArray[Any], slack: NDArray[Any] | float = 0.0
    ) -> None:
        errors = np.abs(as_floats(got).reshape(wanted.shape) - wanted)
        rounding = mx.finfo(got.dtype).eps if mx.issubdtype(got.dtype, mx.floating) else 0
        if not (errors <= rounding * np.abs(wanted) + _ARITHMETIC_TOLERANCE + slack).all():
            raise MismatchError(
                f"{what} differ from the reference by {errors.max():.2g} in a batch of {self.rows}"
            )


def in_batches(compare: Callable[[Programs, Case], None]) -> KernelCheck:
    """Make a check that runs `compare` on a batch of each size."""

    def check(programs: Programs, shape: KernelShape) -> None:
        for rows in _BATCHES:
            compare(programs, Case(shape, rows))

    return check


def as_floats(array: mx.array) -> NDArray[np.float32]:
    # Kernels compile at eval. An error raised while NumPy reads a lazy array would abort the process.
    mx.eval(floats := array.astype(mx.float32))
    return np.array(floats)


def softmax(scores: NDArray[Any]) -> NDArray[Any]:
    weights: NDArray[Any] = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def best_columns(scores: NDArray[Any], count: int) -> NDArray[Any]:
    return np.argsort(-scores, axis=-1, kind="stable")[:, :count]


def sigmoid(x: NDArray[Any]) -> NDArray[Any]:
    shares: NDArray[Any] = np.exp(-np.logaddexp(-x.astype(np.float64), 0))
    return shares


def silu(x: NDArray[Any]) -> NDArray[Any]:
    activated: NDArray[Any] = x * sigmoid(x)
    return activated


def normed(x: NDArray[Any]) -> NDArray[Any]:
    scaled: NDArray[Any] = x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + NORM_EPS)
    return scaled
