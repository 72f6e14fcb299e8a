"""Joins the ranks' smaller models into the whole one, in one pass over their finished layers."""

from collections.abc import Sequence
from typing import Any

from mlxserve.checkpoint.config import ModelConfig
from mlxserve.models.decoder import Attention, Layer, balanced
from mlxserve.models.parameters import Parameters
from mlxserve.ops.base import Cache, Ops, Tensor
from mlxserve.ops.collective import Collective


def load_layers(config: ModelConfig, parameters: Parameters, ops: Ops, int8_kv: bool) -> list[Layer]:
    """All that a rank other than the first holds."""
    layers = [Layer(config, parameters, index) for index in range(config.layers)]
    for layer in layers:
        if int8_kv and isinstance(block := layer.self_attn, Attention) and block.norms:
            block.norms = balanced(ops, block.norms)
    return layers


class _SummedLayer:
    """Each of its two blocks gives a part of its output."""

    def __init__(self, layer: Layer, collective: Collective) -> None:
        self._layer = layer
        self._collective = collective

    def __call__(self, ops: Ops, x: Tensor, cache: Cache, plan: Any) -> Tensor:
        layer, add_sum = self._layer, self._collective.add_sum
        block: Any = layer.self_attn
        attended = block(ops, ops.rms_norm(x, layer.input_layernorm, layer.eps), None, cache, plan)
        x = add_sum(x, attended, layer.residual_multiplier)
        mixed = layer.mlp(ops, ops.rms_norm(x, layer.post_attention_layernorm, layer.eps), None)
        return add_sum(x, mixed, layer.residual_multiplier)


class JoinedLayers:
    """Takes the place of `ops.chain(layers)`. Rank 0 gives it the embeddings, and the others give zeros."""

    def __init__(self, ops: Ops, layers: Sequence[Layer], collective: Collective) -> None:
        self._ops = ops
        self._collective = collective
        self._through_layers = ops.chain([_SummedLayer(layer, collective) for layer in layers])
        self._unsubmitted: list[Tensor] = []

    def __call__(self, x: Tensor, caches: Sequence[Cache], plan: Any) -> Tensor:
        hidden = self._through_layers(self._collective.sum(x), caches, plan)
        self._unsubmitted.append(hidden)
        return hidden

    def submit(self, caches: Sequence[Cache] = ()) -> None:
        """MLX would skip the last sums of a step that samples nothing, and the others would wait for them."""
        self._ops.submit(self._unsubmitted, caches)
        self._unsubmitted = []
