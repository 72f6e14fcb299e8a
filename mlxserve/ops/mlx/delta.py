"""Implements the gated delta layer, its states and the sigmoid gate in plain MLX."""

import contextlib
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxserve.checkpoint.layer_spec import DeltaShape
from mlxserve.ops.base import DELTA_LENGTH_EPS, DeltaWeights, Span

_GONE = -1


class Run(NamedTuple):
    """Describes neighbouring spans of one length, which go through the layer as one batch."""

    rows: slice
    slots: tuple[int, ...]
    is_new: bool
    draft_count: int


class State(NamedTuple):
    """Holds what a batch of sequences carries from one step of a layer to the next."""

    memory: mx.array
    """[sequences, value_heads, value_size, key_size], in float32."""
    history: mx.array
    """[sequences, taps - 1, channels]: the convolution's last inputs."""


class Unsettled(NamedTuple):
    """Holds the inputs of a run with drafts until it is known how many of them count.

    A state cannot be wound back, and keeping one for each row would take far more memory than these.
    """

    draft_count: int
    mixed: mx.array
    """[sequences, tokens, mixed_width]."""
    rule_inputs: Sequence[mx.array]
    """The queries, keys, values, decays and rates."""

    def advance(self, state: State, accepted: Sequence[int]) -> State:
        """Return the state after each sequence's known tokens and accepted drafts."""
        counts = np.array(accepted, np.int32)[:, None] + (self.mixed.shape[1] - self.draft_count)
        most, (_, held_rows, channels) = int(counts.max()), state.history.shape
        queries, keys, values, decays, rates = (each[:, :most] for each in self.rule_inputs)
        inputs = mx.concatenate([state.history, self.mixed[:, :most, :channels]], axis=1)
        if counts.min() == most:
            history = mx.contiguous(inputs[:, most:])
        else:
            # A decay of 1 and a rate of 0 leave the memory as it is.
            counted = mx.array((np.arange(most) < counts)[..., None].tolist())
            decays, rates = mx.where(counted, decays, 1), mx.where(counted, rates, 0)
            last_rows = counts + np.arange(held_rows, dtype=np.int32)
            history = mx.take_along_axis(inputs, mx.array(last_rows[..., None]), axis=1)
        _, memory = mx.fast.gated_delta_update(queries, keys, values, decays, rates, state.memory)
        return State(memory, history)


def plan_runs(spans: Sequence[Span]) -> tuple[Run, ...]:
    runs, first_row = [], 0
    with_state = [
        (span.count, span.start == 0, span.draft_count, span.slot) for span in spans if span.slot is not None
    ]
    for (count, is_new, drafts), members in itertools.groupby(with_state, lambda member: member[:3]):
        slots = tuple(slot for *_, slot in members)
        runs.append(Run(slice(first_row, first_row := first_row + count * len(slots)), slots, is_new, drafts))
    return tuple(runs)


class MlxStates:
    """Keeps one layer's states in the batches that last computed them, by the slots of a batch's rows.

    The same sequences usually decode together in the next step, so their states go back in as they came
    out. Gathering them from one array and scattering them back would triple the traffic.
    """

    def __init__(self, shape: DeltaShape, dtype: mx.Dtype) -> None:
        self.slots: dict[tuple[int, ...], State] = {}
        self.unsettled: dict[tuple[int, ...], Unsettled] = {}
        """A batch that is here has, in `slots`, its state from before the last step."""
        self._shape, self._dtype = shape, dtype
        self._memory_shape = (shape.value_heads, shape.value_size, shape.key_size)
        self._history_shape = (shape.taps - 1, shape.channels)

    def keep(self, slots: Collection[int]) -> None:
        batches = (
            (tuple(slot if slot in slots else _GONE for slot in held), state)
            for held, state in self.slots.items()
        )
        self.slots = {held: state for held, state in batches if max(held) != _GONE}

    def read(self, slot: int) -> mx.array:
        held, state = next((held, state) for held, state in self.slots.items() if slot in held)
        if held in self.unsettled:
            state = self.unsettled[held].advance(state, [0] * len(held))
        parts = [part[held.index(slot)].flatten().view(mx.uint8) for part in state]
        unused_bytes = self._shape.state_bytes - sum(part.size for part in parts)
        return mx.concatenate([*parts, mx.zeros(unused_bytes, mx.uint8)])

    def write(self, slot: int, contents: mx.array) -> None:
        middle = math.prod(self._memory_shape) * mx.float32.size
        end = middle + math.prod(self._history_shape) * self._dtype.size
        self.slots[(slot,)] = State(
            contents[:middle].view(mx.float32).reshape(1, *self._memory_shape),
            contents[middle:end].view(self._dtype).reshape(1, *self._history_shape),
        )

    def accept(self, counts: Mapping[int, int]) -> None:
        for held, inputs in self.unsettled.items():
            self.slots[held] = inputs.advance(self.slots[held], [counts[slot] for slot in held])
        self.unsettled = {}

    @contextlib.contextmanager
    def rewinding(self, slots: Collection[int]) -> Iterator[None]:
        before = dict(self.slots)
        yield
        self.slots = before

    def take(self, runs: Sequence[Run]) -> list[State]:
        """The state of each run, which the caller must put back."""
        whole = {run.slots for run in runs}
        stepping = {slot for run in runs for slot in run.slots}
        parts = {}
        for held in list(self.slots):
            if held in whole or (len(held) == 1 and held[0] not in stepping):
                continue
            state = self.slots.pop(held)
            for row, slot in enumerate(held):
                if slot in stepping:
                    parts[slot] = State(*(part[row : row + 1] for part in state))
                elif slot != _GONE:  # a slice would keep the whole batch alive, and a gather does not
                    self.slots[(slot,)] = State(*(part[mx.array([row])] for part in state))
        return [self._of_run(run, parts) for run in runs]

    def _of_run(self, run: Run, parts: dict[int, State]) -> State:
        if run.is_new:
            count = len(run.slots)
            return State(
                mx.zeros((count, *self._memory_shape)), mx.zeros((count, *self._history_shape), self._dtype)
            )
        if run.slots in self.slots:
            return self.slots.pop(run.slots)
        members = [parts[slot] for slot in run.slots]
        return State(*(mx.concatenate(list(part)) for part in zip(*members, strict=True)))


def convolve(mixed: mx.array, history: mx.array, weights: DeltaWeights) -> list[mx.array]:
    """Queries, keys, values, decays and rates as MLX's rule takes them, and the next history.

    `mixed` is [sequences, tokens, mixed_width].
    """
    shape, leading = weights.shape, mixed.shape[:2]
    gates_end = shape.channels + shape.values
    inputs = mx.concatenate([history, mixed[..., : shape.channels]], axis=1)
    tokens = leading[1]
    summed = functools.reduce(
        mx.add, (inputs[:, tap : tap + tokens] * weights.convolution[tap] for tap in range(shape.taps))
    )
    convolved = summed * mx.sigmoid(summed)
    heads = convolved[..., : 2 * shape.keys].reshape(*leading, -1, shape.key_size)
    # An RMS norm gives the length of the square root of the size.
    queries, keys = mx.split(mx.fast.rms_norm(heads, None, DELTA_LENGTH_EPS / shape.key_size), 2, axis=2)
    values = convolved[..., 2 * shape.keys :].reshape(*leading, -1, shape.value_size)
    betas, alphas = mx.split(mixed[..., gates_end:].astype(mx.float32), 2, axis=-1)
    return [
        (queries / shape.key_size).astype(mixed.dtype),
        (keys * shape.key_size**-0.5).astype(mixed.dtype),
        values.astype(mixed.dtype),
        mx.exp(weights.log_decay * mx.logaddexp(alphas + weights.step_bias, 0)),
        mx.sigmoid(betas),
        mx.contiguous(inputs[:, tokens:]),
    ]


def gated_norm(answers: mx.array, mixed: mx.array, weights: DeltaWeights) -> mx.array:
    """[rows, values], from [rows, value_heads, value_size] and the same rows of `mixed`."""
    shape = weights.shape
    gates = mixed[:, shape.channels : shape.channels + shape.values].astype(mx.float32)
    normed = mx.fast.rms_norm(answers, weights.norm, weights.eps).flatten(1)
    return (normed * gates * mx.sigmoid(gates)).astype(mixed.dtype)


def sigmoid_gate(x: mx.array, gates: mx.array, residual: mx.array | None) -> mx.array:
    y = x * mx.sigmoid(gates)
    return y if residual is None else residual + y
