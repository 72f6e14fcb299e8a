"""Runs a model's layers as a recorded list of kernel calls.

Every op streams enough weights to empty the caches, so the Python between two ops runs cold and takes
several times its usual time. A recording needs almost none. It also reuses a few buffers from layer to
layer, where a long prompt would have the system zero fresh pages for every op.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Recordings of up to this many rows are kept. A larger step is long enough to be recorded afresh.
_KEPT_ROWS = 16


class Call(NamedTuple):
    kernel: Callable[..., int]
    arguments: tuple[Any, ...]
    layer: int | None
    """For an op with a cache. That and the plan change from step to step, and come first."""
    is_recurrent: bool


class Buffers:
    """Memory for tensors of up to `rows` tokens. Recordings that never run at once can share it."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.free: list[NDArray[np.uint8]] = []

    def take(self, bytes_per_token: int) -> NDArray[np.uint8]:
        size_bytes = bytes_per_token * self.rows
        for index, buffer in enumerate(self.free):
            if len(buffer) == size_bytes:
                return self.free.pop(index)
        return np.empty(size_bytes, np.uint8)


class Slot:
    """Stands for a tensor while recording. Once the model lets go of it, its buffer serves a later op."""

    def __init__(self, tape: "Tape", array: NDArray[Any]) -> None:
        self.tape, self.array = tape, array
        self.shape, self.size = array.shape, array.size

    def __len__(self) -> int:
        return len(self.array)

    def __mul__(self, factor: float) -> "_Scaled":
        return _Scaled(self, factor)

    __rmul__ = __mul__

    def __add__(self, other: "_Scaled") -> "Slot":
        """A residual plus a multiple of a block's output is the only arithmetic that a layer does itself."""
        weights = np.full((len(self), 1), other.factor, np.float32)
        out = self.tape.empty(self.shape, np.float32)
        self.tape.record(self.tape.combine, weights, other.slot, out, self)
        return out


class _Scaled(NamedTuple):
    slot: Slot
    factor: float


class Tape:
    """Takes the place of running a kernel and of allocating its output."""

    def __init__(self, rows: int, buffers: Buffers, combine: Callable[..., int]) -> None:
        self.calls: list[Call] = []
        self.combine = combine
        self._rows, self._buffers = rows, buffers

    def empty(self, shape: tuple[int, ...], dtype: type) -> Slot:
        size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        buffer = self._buffers.take(size_bytes // self._rows)
        slot = Slot(self, buffer[:size_bytes].view(dtype).reshape(shape))
        weakref.finalize(slot, self._buffers.free.append, buffer)
        return slot

    def record(
        self,
        kernel: Callable[..., int],
        *arguments: Any,
        layer: int | None = None,
        is_recurrent: bool = False,
    ) -> None:
        self.calls.append(Call(kernel, tuple(map(_plain, arguments)), layer, is_recurrent))


def _plain(argument: Any) -> Any:
    """A memoryview lends its buffer faster than NumPy does."""
    array = argument.array if isinstance(argument, Slot) else argument
    return array.data if isinstance(array, np.ndarray) else array


@dataclass(frozen=True)
class _Recording:
    first: NDArray[np.float32]
    calls: list[Call]
    last: NDArray[np.float32]


class Replay:
    """`record` runs the layers on a tape, given their input and the plan, and returns their output."""

    def __init__(self, record: Callable[[Tape, Slot, Any], Slot], combine: Callable[..., int]) -> None:
        self._record, self._combine = record, combine
        self._kept: dict[int, _Recording] = {}
        self._kept_buffers = Buffers(_KEPT_ROWS)

    def __call__(self, x: NDArray[np.float32], caches: Sequence[Any], plan: Any) -> NDArray[np.float32]:
        recording = self._kept.get(len(x)) or self._new_recording(x.shape, plan)
        recording.first[:] = x
        for kernel, arguments, layer, is_recurrent in recording.calls:
            if layer is None:
                kernel(*arguments)
            elif is_recurrent:
                kernel(*plan.state_arguments, caches[layer].pages, *arguments)
            else:
                kernel(*plan.arguments, caches[layer].pages, *arguments)
        return recording.last.copy() if len(x) <= _KEPT_ROWS else recording.last

    def _new_recording(self, shape: tuple[int, ...], plan: Any) -> _Recording:
        rows = shape[0]
        tape = Tape(rows, self._kept_buffers if rows <= _KEPT_ROWS else Buffers(rows), self._combine)
        first = tape.empty(shape, np.float32)
        recording = _Recording(first.array, tape.calls, self._record(tape, first, plan).array)
        if rows <= _KEPT_ROWS:
            self._kept[rows] = recording
        return recording
