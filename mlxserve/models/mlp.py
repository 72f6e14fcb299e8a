"""Builds the second block of a layer, which is a dense MLP or a mixture of experts."""

import mlx.core as mx

from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.layer_spec import MlpConfig, MoeConfig
from mlxserve.models.parameters import Parameters
from mlxserve.ops.base import ExpertWeights, Linear, Ops, SharedExpert, Tensor


class Mlp:
    """Takes every token through one SwiGLU."""

    def __init__(self, config: ModelConfig, mlp: MlpConfig, parameters: Parameters, name: str) -> None:
        hidden, width = config.hidden_size, mlp.width
        self.activation = mlp.activation
        self.gate_up_proj = parameters.linear(
            hidden, {f"{name}.gate_proj": width, f"{name}.up_proj": width}, mlp.bias
        )
        self.down_proj = parameters.linear(width, {f"{name}.down_proj": hidden}, mlp.bias)

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None) -> Tensor:
        activated = ops.swiglu(ops.linear(x, self.gate_up_proj), self.activation)
        return ops.linear(activated, self.down_proj, residual)


def _load_experts(hidden: int, moe: MoeConfig, parameters: Parameters, name: str) -> tuple[Linear, Linear]:
    gate_up = {f"{name}.switch_mlp.{part}_proj": moe.width for part in ("gate", "up")}
    return (
        parameters.experts(moe.experts, hidden, gate_up, moe.bias),
        parameters.experts(moe.experts, moe.width, {f"{name}.switch_mlp.down_proj": hidden}, moe.bias),
    )


class Moe:
    """Takes each token through the few experts that a router chooses for it, and any shared one."""

    def __init__(
        self, config: ModelConfig, moe: MoeConfig, parameters: Parameters, ops: Ops, name: str
    ) -> None:
        hidden = config.hidden_size
        self.moe = moe
        self.held = config.shard.held_experts(moe.experts) if config.shard else None
        self.gate = parameters.router(f"{name}.gate", hidden, moe.experts, moe.bias)
        if moe.sigmoid:
            self.choice_bias = ops.xp.array(
                parameters.floats(f"{name}.gate.e_score_correction_bias", moe.experts)
            )
        gate_up, down = _load_experts(hidden, moe, parameters, name)
        shared = None
        if moe.shared_width:
            mlp = Mlp(config, MlpConfig(moe.shared_width), parameters, f"{name}.shared_expert")
            gate = (
                parameters.router(f"{name}.shared_expert_gate", hidden, 1) if moe.shared == "gated" else None
            )
            shared = SharedExpert(mlp.gate_up_proj, mlp.down_proj, gate)
        self.weights = ExpertWeights(gate_up, down, shared, moe.activation)

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None) -> Tensor:
        moe, logits = self.moe, ops.linear(x, self.gate)
        if moe.sigmoid:
            routing = ops.route_sigmoid(logits, moe.top_k, moe.normalize, moe.sigmoid, self.choice_bias)
        else:
            routing = ops.route(logits, moe.top_k, moe.normalize)
        if self.held:
            routing = ops.keep_experts(routing, self.held)
        return ops.experts(x, self.weights, routing, residual)


class MoeBesideMlp:
    """Adds up a dense MLP and a mixture of experts, each between norms of its own."""

    def __init__(
        self, config: ModelConfig, moe: MoeConfig, parameters: Parameters, ops: Ops, layer: str
    ) -> None:
        hidden, name = config.hidden_size, f"{layer}.mlp"
        self.moe, self.eps = moe, config.rms_norm_eps
        self.mlp = Mlp(config, MlpConfig(moe.shared_width, activation=moe.activation), parameters, name)
        self.gate = parameters.router(f"{name}.gate", hidden, moe.experts)
        self.gate_norm = ops.load_vector(
            mx.array(parameters.floats(f"{name}.gate.scale", hidden) * hidden**-0.5)
        )
        self.scales = ops.xp.array(parameters.floats(f"{name}.gate.per_expert_scale", moe.experts))
        self.weights = ExpertWeights(*_load_experts(hidden, moe, parameters, name), activation=moe.activation)
        self.experts_norm = parameters.vector(f"{layer}.pre_feedforward_layernorm_2", hidden)
        self.mlp_output_norm = parameters.vector(f"{layer}.post_feedforward_layernorm_1", hidden)
        self.experts_output_norm = parameters.vector(f"{layer}.post_feedforward_layernorm_2", hidden)

    def __call__(self, ops: Ops, x: Tensor, normed: Tensor) -> Tensor:
        """The MLP reads `normed`, and the router and the experts their own norms of x."""
        dense = ops.rms_norm(self.mlp(ops, normed, None), self.mlp_output_norm, self.eps)
        logits = ops.linear(ops.rms_norm(x, self.gate_norm, self.eps), self.gate)
        routing = ops.route(logits, self.moe.top_k, self.moe.normalize, self.scales)
        sparse = ops.experts(ops.rms_norm(x, self.experts_norm, self.eps), self.weights, routing)
        return ops.add_norm(sparse, self.experts_output_norm, self.eps, dense)
