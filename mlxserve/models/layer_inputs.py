"""Gives each token an input of its own in every layer, as Gemma's small models do."""

from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.layer_spec import LayerSpec
from mlxserve.models.parameters import Parameters
from mlxserve.ops.base import Ops, Tensor


class LayerInputs:
    """Makes all the layers' inputs at once, from a second embedding and a projection of the first."""

    def __init__(self, config: ModelConfig, parameters: Parameters) -> None:
        hidden, self.size, self.eps = config.hidden_size, config.layers[0].input_size, config.rms_norm_eps
        width = len(config.layers) * self.size
        self.embed_tokens = parameters.linear(width, {"model.embed_tokens_per_layer": config.vocab_size})
        self.projection = parameters.linear(hidden, {"model.per_layer_model_projection": width})
        self.norm = parameters.vector("model.per_layer_projection_norm", self.size)

    def __call__(self, ops: Ops, tokens: Tensor, embedded: Tensor) -> list[Tensor]:
        # Dividing the projection by the root of the hidden size would change only what eps means to its norm.
        projected, eps = ops.linear(embedded, self.projection), self.eps * embedded.shape[1]
        looked_up = ops.embed(tokens, self.embed_tokens) * self.size**0.5
        inputs = ops.add_norm(
            projected.reshape(-1, self.size), self.norm, eps, looked_up.reshape(-1, self.size), 0.5**0.5
        )
        inputs = inputs.reshape(len(tokens), -1)
        return list(ops.xp.split(inputs, inputs.shape[1] // self.size, axis=1))


class InputGate:
    """Gates a layer's own input by the hidden state, as the layer's third block."""

    def __init__(self, config: ModelConfig, layer: LayerSpec, parameters: Parameters, name: str) -> None:
        hidden, self.activation = config.hidden_size, layer.mlp.activation
        self.gate = parameters.linear(hidden, {f"{name}.per_layer_input_gate": layer.input_size})
        self.projection = parameters.linear(layer.input_size, {f"{name}.per_layer_projection": hidden})
        self.output_norm = parameters.vector(f"{name}.post_per_layer_input_norm", hidden)

    def __call__(self, ops: Ops, x: Tensor, own_input: Tensor) -> Tensor:
        return ops.linear(ops.swiglu(ops.linear(x, self.gate), self.activation, own_input), self.projection)
