"""Blocks of experts in place of those of mlx-lm's classes that route otherwise than transformers does."""

from typing import Any

import mlx.core as mx

_ERNIE_BIAS = ".moe_statics.e_score_correction_bias"


def mend_routing(model: Any, module: str) -> None:
    """Call this before the weights are loaded, since ERNIE's blocks get one more."""
    for block in (each for each in model.modules() if "switch_mlp" in each):
        if module == "jamba":
            block.__class__ = type("JambaExperts", (type(block),), {"__call__": _jamba_experts})
        elif module == "ernie4_5_moe":
            block.__class__ = type("ErnieExperts", (type(block),), {"__call__": _ernie_experts})
            block.choice_offsets = mx.zeros(block.gate.weight.shape[0])


def with_ernie_offsets(weights: dict[str, mx.array]) -> dict[str, mx.array]:
    """Keeps the routers' biases, which the class would drop. Conversions by mlx-lm have lost them already."""
    for block in [name.removesuffix(".gate.weight") for name in weights if name.endswith(".mlp.gate.weight")]:
        stored = weights.pop(block + _ERNIE_BIAS, mx.zeros(weights[f"{block}.gate.weight"].shape[0]))
        weights.setdefault(f"{block}.choice_offsets", stored.reshape(-1))
    return weights


def _best(scores: mx.array, count: int) -> mx.array:
    return mx.argpartition(-scores, kth=count - 1, axis=-1)[..., :count]


def _mixed(block: Any, x: mx.array, experts: mx.array, weights: mx.array) -> Any:
    outputs = block.switch_mlp(x, experts)
    return (outputs * weights[..., None]).sum(axis=-2).astype(outputs.dtype)


def _jamba_experts(block: Any, x: mx.array) -> Any:
    """Jamba does not scale the chosen experts' weights to sum to one."""
    shares = mx.softmax(block.router(x), axis=-1, precise=True)
    experts = _best(shares, block.num_experts_per_tok)
    return _mixed(block, x, experts, mx.take_along_axis(shares, experts, axis=-1))


def _ernie_experts(block: Any, x: mx.array) -> Any:
    """ERNIE's bias decides which experts are chosen, and not their weights."""
    shares = block.gate_act(block.gate(x).astype(mx.float32))
    experts = _best(shares + block.choice_offsets, block.k)
    weights = mx.take_along_axis(shares, experts, axis=-1)
    mixed = _mixed(block, x, experts, weights / mx.maximum(weights.sum(axis=-1, keepdims=True), 1e-12))
    return mixed if block.shared_experts is None else mixed + block.shared_experts(x)
