"""Builds the second block of a layer, which is a dense MLP or a mixture of experts."""

from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.layer_spec import MlpConfig, MoeConfig
from mlxserve.models.parameters import Parameters
from mlxserve.ops.base import Ops, Tensor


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
    """Takes each token through the few experts that a router chooses for it."""

    def __init__(self, config: ModelConfig, moe: MoeConfig, parameters: Parameters, name: str) -> None:
        hidden, experts = config.hidden_size, f"{name}.switch_mlp"
        self.moe = moe
        self.held = config.shard.held_experts(moe.experts) if config.shard else None
        self.gate = parameters.router(f"{name}.gate", hidden, moe.experts)
        self.gate_up_proj = parameters.experts(
            moe.experts, hidden, {f"{experts}.gate_proj": moe.width, f"{experts}.up_proj": moe.width}
        )
        self.down_proj = parameters.experts(moe.experts, moe.width, {f"{experts}.down_proj": hidden})

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None) -> Tensor:
        routing = ops.route(ops.linear(x, self.gate), self.moe.top_k, self.moe.normalize)
        if self.held:
            routing = ops.keep_experts(routing, self.held)
        gate_up = ops.expert_linear(x, self.gate_up_proj, routing, per_token=True)
        outputs = ops.expert_linear(ops.swiglu(gate_up), self.down_proj, routing, per_token=False)
        return ops.combine(outputs, routing, residual)


class MoeWithSharedExpert:
    """Adds to the routed experts a gated one that every token goes through."""

    def __init__(self, config: ModelConfig, moe: MoeConfig, parameters: Parameters, name: str) -> None:
        self.routed = Moe(config, moe, parameters, name)
        self.shared_expert = Mlp(config, MlpConfig(moe.shared_width), parameters, f"{name}.shared_expert")
        self.shared_expert_gate = parameters.router(f"{name}.shared_expert_gate", config.hidden_size, 1)

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None) -> Tensor:
        shared, gates = self.shared_expert(ops, x, None), ops.linear(x, self.shared_expert_gate)
        return self.routed(ops, x, ops.sigmoid_gate(shared, gates, residual))
