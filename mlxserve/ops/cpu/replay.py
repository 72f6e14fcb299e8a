"""Runs a model's layers as a recorded list of kernel calls.

Every op streams enough weights to empty the caches, so the Python between two ops runs cold and takes
several times its usual time. A recording needs almost none. It also reuses a few buffers from layer to
layer, where a long prompt would have the system zero fresh pages for every op.

While recording, a layer is given placeholders, which hold no values. They take the ops and
`x + factor * y`, and raise at anything else. The layers then run op by op, so nothing is ruled out.
"""

import logging
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from mlxserve.ops.cpu.weights import Floats

logger = logging.getLogger(__name__)

# Recordings of up to this many rows are kept. A larger step is long enough to be recorded afresh.
_KEPT_ROWS = 16

CacheT = TypeVar("CacheT")
PlanT = TypeVar("PlanT")


def refuse(*_: object, **__: object) -> NoReturn:
    raise TypeError("a layer does work of its own, beside the ops")


class KernelCall(NamedTuple):
    """Holds one recorded call."""

    kernel: Callable[..., int]
    arguments: tuple[object, ...]
    layer: int | None
    """For an op with a cache. The layer's cache and plan change from step to step, and are passed first."""


class Buffers:
    """Lends memory for tensors of up to `rows` tokens. Recordings that never run at once can share it."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.free: list[NDArray[np.uint8]] = []

    def take(self, bytes_per_token: int) -> NDArray[np.uint8]:
        size_bytes = bytes_per_token * self.rows
        for index, buffer in enumerate(self.free):
            if len(buffer) == size_bytes:
                return self.free.pop(index)
        return np.empty(size_bytes, np.uint8)


class Placeholder:
    """Stands for a tensor while recording. Once the model lets go of it, its buffer serves a later op."""

    # Python and NumPy would otherwise answer these without an error.
    __array__ = __bool__ = __eq__ = refuse

    def __init__(self, tape: "Tape", array: Floats) -> None:
        self.tape, self.array = tape, array
        self.shape, self.size = array.shape, array.size

    def __len__(self) -> int:
        return len(self.array)

    def __mul__(self, factor: object) -> "_Scaled":
        return _Scaled(self, factor) if isinstance(factor, int | float) else refuse()

    __rmul__ = __mul__

    def __add__(self, other: object) -> "Placeholder":
        if not isinstance(other, _Scaled) or other.tensor.shape != self.shape:
            refuse()
        weights = np.full((len(self), 1), other.factor, np.float32)
        out = self.tape.empty(self.shape, np.float32)
        self.tape.record(self.tape.combine, weights, other.tensor, out, self)
        return out


@dataclass(frozen=True)
class _Scaled:
    tensor: Placeholder
    factor: float

    __array__ = refuse


class Tape:
    """Takes the place of running a kernel and of allocating its output."""

    def __init__(self, rows: int, buffers: Buffers, combine: Callable[..., int]) -> None:
        self.calls: list[KernelCall] = []
        self.combine = combine
        self._rows, self._buffers = rows, buffers
        self._layer = -1
        self._cache: object = None
        self._plan: object = None

    def begin_layer(self, cache: object, plan: object) -> None:
        self._layer, self._cache, self._plan = self._layer + 1, cache, plan

    def empty(self, shape: tuple[int, ...], dtype: type) -> Placeholder:
        size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        buffer = self._buffers.take(size_bytes // self._rows)
        tensor = Placeholder(self, buffer[:size_bytes].view(dtype).reshape(shape))
        weakref.finalize(tensor, self._buffers.free.append, buffer)
        return tensor

    def dense(self, tensor: object) -> Placeholder:
        return tensor if isinstance(tensor, Placeholder) else refuse()

    def record(self, kernel: Callable[..., int], *arguments: object) -> None:
        self.calls.append(KernelCall(kernel, tuple(map(_plain, arguments)), None))

    def record_on_cache(
        self, kernel: Callable[..., int], cache: object, plan: object, *arguments: object
    ) -> None:
        if cache is not self._cache or plan is not self._plan:
            refuse()
        self.calls.append(KernelCall(kernel, tuple(map(_plain, arguments)), self._layer))


def _plain(argument: object) -> object:
    """Return an array as a memoryview, which lends its buffer faster than NumPy does."""
    array = argument.array if isinstance(argument, Placeholder) else argument
    return array.data if isinstance(array, np.ndarray) else array


@dataclass(frozen=True)
class _Recording:
    first: Floats
    inputs: list[Floats]
    """Where the layers' own inputs go, if they have any."""
    calls: list[KernelCall]
    last: Floats


class Replay(Generic[CacheT, PlanT]):
    """Takes x through the layers by a recording, or by `run` once they have proved not to be recordable.

    `record` runs the layers on a placeholder, and returns their output.
    """

    def __init__(
        self,
        record: Callable[
            [Placeholder, Sequence[CacheT], Sequence[PlanT], Sequence[Placeholder | None]], object
        ],
        run: Callable[[Floats, Sequence[CacheT], Sequence[PlanT], Sequence[Floats | None]], Floats],
        combine: Callable[..., int],
    ) -> None:
        self._record, self._run, self._combine = record, run, combine
        self._kept: dict[tuple[int, bool], _Recording] = {}
        """By the number of rows, and whether the layers have no inputs of their own."""
        self._kept_buffers = Buffers(_KEPT_ROWS)
        self.is_recordable = True

    def __call__(
        self, x: Floats, caches: Sequence[CacheT], plans: Sequence[PlanT], inputs: Sequence[Floats | None]
    ) -> Floats:
        recording = self._kept.get((len(x), inputs[0] is None)) or self._new_recording(
            x.shape, caches, plans, inputs
        )
        if recording is None:
            return self._run(x, caches, plans, inputs)
        recording.first[:] = x
        for target, given in zip(
            recording.inputs, (each for each in inputs if each is not None), strict=False
        ):
            target[:] = given
        for kernel, arguments, layer in recording.calls:
            if layer is None:
                kernel(*arguments)
            else:
                kernel(caches[layer], plans[layer], *arguments)
        return recording.last.copy() if len(x) <= _KEPT_ROWS else recording.last

    def _new_recording(
        self,
        shape: tuple[int, ...],
        caches: Sequence[CacheT],
        plans: Sequence[PlanT],
        inputs: Sequence[Floats | None],
    ) -> _Recording | None:
        if not self.is_recordable:
            return None
        rows = shape[0]
        tape = Tape(rows, self._kept_buffers if rows <= _KEPT_ROWS else Buffers(rows), self._combine)
        first = tape.empty(shape, np.float32)
        held = [None if each is None else tape.empty(each.shape, np.float32) for each in inputs]
        try:
            last = tape.dense(self._record(first, caches, plans, held))
        except (TypeError, AttributeError, ValueError) as error:
            # No kernel has run yet. If the layer is simply wrong, it raises again when it is run.
            logger.debug("The layers run op by op, since they cannot be recorded: %s.", error)
            self.is_recordable = False
            return None
        recording = _Recording(
            first.array, [each.array for each in held if each is not None], tape.calls, last.array
        )
        if rows <= _KEPT_ROWS:
            self._kept[rows, inputs[0] is None] = recording
        return recording
