"""Builds the recurrent block of a layer from its shape."""

from typing import cast

from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.layer_spec import DeltaShape
from mlxserve.models.parameters import Parameters, RecurrentParameters
from mlxserve.ops.base import Cache, LayerStates, Ops, Plan, Tensor


class DeltaNet:
    """Mixes tokens by the gated delta rule, through a state of fixed size for each sequence."""

    def __init__(self, config: ModelConfig, shape: DeltaShape, parameters: Parameters, name: str) -> None:
        assert isinstance(parameters, RecurrentParameters)
        outputs = {"qkv": shape.channels, "z": shape.values, "b": shape.value_heads, "a": shape.value_heads}
        self.in_proj = parameters.linear(
            config.hidden_size, {f"{name}.in_proj_{part}": size for part, size in outputs.items()}
        )
        self.weights = parameters.delta(name, shape, config.rms_norm_eps)
        self.out_proj = parameters.linear(shape.values, {f"{name}.out_proj": config.hidden_size})

    def __call__(self, ops: Ops, x: Tensor, cache: Cache, plan: Plan) -> Tensor:
        """Return what goes into `out_proj`."""
        return ops.gated_delta(ops.linear(x, self.in_proj), self.weights, cast("LayerStates", cache), plan)
