"""The mixture-of-experts block of Qwen3-MoE and GraniteMoE."""

from mlxserve.checkpoint.config import ModelConfig, MoeConfig
from mlxserve.models.parameters import Parameters
from mlxserve.ops.base import Ops, Tensor


class Moe:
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
