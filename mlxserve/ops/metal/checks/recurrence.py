"""Checks the kernels of a recurrent layer."""

from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.ops.base import (
    DELTA_LENGTH_EPS,
    DeltaWeights,
)
from mlxserve.ops.metal import fused
from mlxserve.ops.metal.checks.case import NORM_EPS, Case, as_floats, silu
from mlxserve.ops.metal.shape import KernelShape
from mlxserve.ops.metal.source import Programs
from mlxserve.ops.mlx.delta import State


def delta(programs: Programs, shape: KernelShape) -> None:
    # A span shorter than the convolution keeps part of its history.
    for sequences, tokens in ((1, 1), (3, 2), (2, shape.delta.taps + 1)):
        _delta(programs, Case(shape, sequences * tokens), sequences, tokens)


class _DeltaCase:
    """Makes the inputs of a recurrent layer, and works out all that comes before its rule."""

    def __init__(self, case: Case, sequences: int, tokens: int) -> None:
        shape = case.shape.delta
        taps, self._norm = case.random(shape.taps, shape.channels), case.random(shape.value_size)
        log_decay, step_bias = -np.abs(case.random(shape.value_heads)), case.random(shape.value_heads)
        self.weights = DeltaWeights(
            shape, mx.array(taps), mx.array(log_decay), mx.array(step_bias), mx.array(self._norm), NORM_EPS
        )
        mixed = case.random(sequences, tokens, shape.mixed_width)
        history = case.random(sequences, shape.taps - 1, shape.channels)
        mixed[0, 0, -2:] = -200, 200  # beyond the range of exp
        self.mixed, self.history = case.held(mixed), case.held(history)
        channels, self._gates, betas, alphas = np.split(
            mixed, np.cumsum([shape.channels, shape.values, shape.value_heads]), axis=-1
        )
        inputs = np.concatenate([history, channels], axis=1)
        convolved = silu(
            np.sum([inputs[:, tap : tap + tokens] * taps[tap] for tap in range(shape.taps)], axis=0)
        )
        heads = convolved[..., : 2 * shape.keys].reshape(case.rows, 2, -1, shape.key_size)
        heads = heads / np.sqrt(np.square(heads).sum(axis=-1, keepdims=True) + DELTA_LENGTH_EPS)
        self.wanted = {
            "queries": heads[:, 0] * shape.key_size**-0.5,
            "keys": heads[:, 1],
            "values": convolved[..., 2 * shape.keys :],
            "decays": np.exp(log_decay * np.logaddexp(alphas + step_bias, 0)),
            "rates": np.exp(-np.logaddexp(-betas, 0)),
            "histories": inputs[:, tokens:],
        }

    def gains(self, answers: NDArray[Any]) -> NDArray[Any]:
        """Return what the gated norm multiplies each answer by."""
        lengths = np.sqrt(np.square(answers).mean(axis=-1, keepdims=True) + NORM_EPS)
        gains: NDArray[Any] = self._norm / lengths * silu(self._gates).reshape(answers.shape)
        return gains


def _delta(programs: Programs, case: Case, sequences: int, tokens: int) -> None:
    shape, layer = case.shape.delta, _DeltaCase(case, sequences, tokens)
    outputs = fused.convolve(programs, layer.mixed, layer.history, layer.weights)
    for (what, expected), got in zip(layer.wanted.items(), outputs, strict=True):
        case.expect(f"its {what}", got, expected)

    answers = case.random(case.rows, shape.value_heads, shape.value_size, deviation=0.1)
    got = fused.gated_norm(programs, case.held(answers), layer.mixed.flatten(0, 1), layer.weights)
    case.expect("its gated norms", got, answers * layer.gains(answers))


def delta_step(programs: Programs, shape: KernelShape) -> None:
    for sequences in (1, 3):
        _delta_step(programs, Case(shape, sequences))


def _delta_step(programs: Programs, case: Case) -> None:
    shape, layer = case.shape.delta, _DeltaCase(case, case.rows, 1)
    before = case.random(case.rows, shape.value_heads, shape.value_size, shape.key_size)
    gated, state = fused.delta_step(
        programs, layer.mixed, State(mx.array(before), layer.history), layer.weights
    )
    *heads, values, decays, rates, histories = layer.wanted.values()
    case.expect("its histories", state.history, histories)

    # The kernel rounds queries, keys, values and answers. The slack is what that can add up to.
    rounding = mx.finfo(case.shape.dtype).eps
    queries, keys = (each.repeat(shape.value_heads // shape.key_heads, axis=1)[:, :, None] for each in heads)
    decayed, rates = before * decays.reshape(case.rows, -1, 1, 1), rates.reshape(case.rows, -1, 1)
    values = values.reshape(before.shape[:3])
    memory = decayed + (rates * (values - (decayed * keys).sum(axis=-1)))[..., None] * keys
    sizes = np.abs(values) + np.abs(decayed * keys).sum(axis=-1)
    case.expect("its memories", state.memory, memory, rounding * (rates * sizes)[..., None] * np.abs(keys))

    terms = as_floats(state.memory) * queries
    gains = layer.gains(terms.sum(axis=-1))
    slack = 2 * rounding * np.abs(gains) * np.abs(terms).sum(axis=-1)
    case.expect("its outputs", gated, terms.sum(axis=-1) * gains, slack)
