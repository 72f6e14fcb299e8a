"""Calculates the rotation speeds for each kind of RoPE scaling."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from mlxserve.checkpoint.layer_spec import RopeConfig


def inverse_frequencies(rope: RopeConfig, head_size: int) -> NDArray[np.float32]:
    """Return the radians per position for each pair of a head's elements.

    Every scaling slows some pairs by `factor`. They differ in which pairs, and how they blend between.
    """
    speeds = rope.theta ** -(np.arange(0, head_size, 2) / head_size)
    if rope.divisors:
        speeds /= rope.divisors
    if rope.kind == "proportional":  # the slowest pairs do not turn at all
        speeds[int(rope.parameters["partial_rotary_factor"] * head_size // 2) :] = 0
    if rope.kind == "default":
        return speeds.astype(np.float32)
    slowed = np.ones_like(speeds)
    if rope.kind == "yarn":
        slowed = _yarn_blend(rope, head_size)
    elif rope.kind == "llama3":
        slowed = _llama3_blend(rope.parameters, speeds)
    return (speeds * (1 - slowed + slowed / rope.parameters["factor"])).astype(np.float32)


def score_gain(rope: RopeConfig) -> float:
    """YaRN lengthens queries and keys alike, which is the same as scaling the scores by the square."""
    if rope.kind != "yarn":
        return 1.0
    parameters = rope.parameters

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(parameters["factor"], 1))

    if "attention_factor" in parameters:
        return parameters["attention_factor"] ** 2
    if "mscale" in parameters and "mscale_all_dim" in parameters:
        return (gain(parameters["mscale"]) / gain(parameters["mscale_all_dim"])) ** 2
    return gain(1) ** 2


def _yarn_blend(rope: RopeConfig, head_size: int) -> NDArray[np.float64]:
    def pair_that_turns(times: float) -> float:
        """Return the pair that turns so many times over the context that the model was trained on."""
        trained_tokens = rope.parameters["original_max_position_embeddings"]
        return head_size / 2 * math.log(trained_tokens / (2 * math.pi * times), rope.theta)

    first = pair_that_turns(rope.parameters.get("beta_fast", 32))
    last = pair_that_turns(rope.parameters.get("beta_slow", 1))
    if rope.parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return np.clip((np.arange(head_size // 2) - first) / max(last - first, 1e-3), 0, 1)


def _llama3_blend(parameters: Mapping[str, float], speeds: NDArray[np.float64]) -> NDArray[np.float64]:
    turns = parameters["original_max_position_embeddings"] * speeds / (2 * math.pi)
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    return np.clip((high - turns) / max(high - low, 1e-3), 0, 1)
