"""Runs a multi-token prediction (MTP) head: one more layer, which was trained to predict a token further."""

from collections.abc import Sequence
from typing import cast

from mlxserve.checkpoint.config import ModelConfig
from mlxserve.models.attention import Attention
from mlxserve.models.decoder import Decoder, LayerStack
from mlxserve.models.parameters import Parameters
from mlxserve.ops.base import LayerCache, Span, Tensor


class MtpHead:
    """Predicts token t + 2 from the model's final state at position t and from token t + 1.

    It has its own KV, and borrows the model's embedding and output head.
    """

    def __init__(self, config: ModelConfig, parameters: Parameters, model: Decoder) -> None:
        hidden, like = config.hidden_size, model.stack.specs[-1]
        self.model, self._ops, self._eps = model, model.ops, config.rms_norm_eps
        self.pre_fc_norm_embedding = parameters.vector("model.pre_fc_norm_embedding", hidden)
        self.pre_fc_norm_hidden = parameters.vector("model.pre_fc_norm_hidden", hidden)
        self.fc = parameters.linear(2 * hidden, {"model.fc": hidden})
        self.stack = LayerStack.load(config, parameters, model.ops, like.page_tokens, like.int8_kv)
        self.norm = parameters.vector("model.norm", hidden)

    def inputs(self, states: Tensor, next_tokens: Tensor) -> Tensor:
        """Join final states, the model's or the head's own, with the tokens that follow them."""
        ops = self._ops
        embedded = ops.embed(next_tokens, self.model.embed_tokens)
        halves = [
            ops.rms_norm(embedded, self.pre_fc_norm_embedding, self._eps),
            ops.rms_norm(states, self.pre_fc_norm_hidden, self._eps),
        ]
        return ops.linear(ops.xp.concatenate(halves, axis=1), self.fc)

    def store_kv(self, inputs: Tensor, cache: LayerCache, spans: Sequence[Span]) -> None:
        """Keep these positions for later drafts to attend to. That takes only a small part of the layer."""
        ops, (layer,) = self._ops, self.stack.layers
        attention = cast(Attention, layer.mixer)
        qkv = ops.linear(ops.rms_norm(inputs, layer.input_layernorm, self._eps), attention.qkv_proj)
        ops.store_kv(qkv, attention.norms, cache, ops.plan(attention.spec, spans))

    def final_states(self, inputs: Tensor, cache: LayerCache, spans: Sequence[Span]) -> Tensor:
        return self._ops.rms_norm(self.stack(inputs, [cache], spans), self.norm, self._eps)
