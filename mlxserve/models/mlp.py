"""Builds the second block of a layer, which is a dense MLP or a mixture of experts."""

from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.layer_spec import MlpConfig, MoeConfig
from mlxserve.models.parameters import Parameters
from mlxserve.ops.base import ExpertWeights, Ops, SharedExpert, Tensor


class Mlp:
    """Takes every token through one SwiGLU."""

    def __init__(self, config: ModelConfig, mlp: MlpConfig, parameters: Parameters, name: str) -> None:
        hidden, width = config.hidden_size, mlp.width
        self.gate_up_proj = parameters.linear(
            hidden, {f"{name}.gate_proj": width, f"{name}.up_proj": width}, mlp.bias
        )
        self.down_proj = parameters.linear(width, {f"{name}.down_proj": hidden}, mlp.bias)

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None) -> Tensor:
        return ops.linear(ops.swiglu(ops.linear(x, self.gate_up_proj)), self.down_proj, residual)


class Moe:
    """Takes each token through the few experts that a router chooses for it, and any shared one."""

    def __init__(self, config: ModelConfig, moe: MoeConfig, parameters: Parameters, name: str) -> None:
        hidden, experts = config.hidden_size, f"{name}.switch_mlp"
        self.moe = moe
        self.held = config.shard.held_experts(moe.experts) if config.shard else None
        self.gate = parameters.router(f"{name}.gate", hidden, moe.experts)
        gate_up = parameters.experts(
            moe.experts, hidden, {f"{experts}.gate_proj": moe.width, f"{experts}.up_proj": moe.width}
        )
        down = parameters.experts(moe.experts, moe.width, {f"{experts}.down_proj": hidden})
        shared = None
        if moe.shared_width:
            mlp = Mlp(config, MlpConfig(moe.shared_width), parameters, f"{name}.shared_expert")
            gate = parameters.router(f"{name}.shared_expert_gate", hidden, 1)
            shared = SharedExpert(mlp.gate_up_proj, mlp.down_proj, gate)
        self.weights = ExpertWeights(gate_up, down, shared)

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None) -> Tensor:
        routing = ops.route(ops.linear(x, self.gate), self.moe.top_k, self.moe.normalize)
        if self.held:
            routing = ops.keep_experts(routing, self.held)
        return ops.experts(x, self.weights, routing, residual)
