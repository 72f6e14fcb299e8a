"""Runs BERT and its kin on a flat [tokens, hidden] batch, in which no text is padded."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from mlxserve.checkpoint.encoder import EncoderConfig, EncoderNames
from mlxserve.checkpoint.layer_spec import RopeConfig
from mlxserve.models import rope
from mlxserve.models.parameters import PlainParameters
from mlxserve.ops.base import FullAttention, Ops, Tensor


class EncoderLayer:
    """Holds attention and an MLP, each of which is added to its input and then normed."""

    def __init__(
        self, config: EncoderConfig, names: EncoderNames, parameters: PlainParameters, index: int
    ) -> None:
        layer, hidden = f"{names.layers}.{index}", config.hidden_size
        self.config = config
        self.qkv = parameters.linear(
            hidden, {f"{layer}.{n}": 3 * hidden // len(names.qkv) for n in names.qkv}
        )
        self.out = parameters.linear(hidden, {f"{layer}.{names.out}": hidden})
        self.attention_norm = parameters.layer_norm(f"{layer}.{names.attention_norm}", hidden)
        self.up = parameters.linear(hidden, {f"{layer}.{name}": config.width for name in names.up})
        self.down = parameters.linear(config.width, {f"{layer}.{names.down}": hidden})
        self.output_norm = parameters.layer_norm(f"{layer}.{names.output_norm}", hidden)

    def __call__(self, ops: Ops, x: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        eps, activation = self.config.eps, self.config.activation
        x = ops.layer_norm(
            ops.linear(attend(ops.linear(x, self.qkv)), self.out, x), *self.attention_norm, eps
        )
        inner = ops.linear(x, self.up)
        inner = ops.swiglu(inner) if activation == "swiglu" else ops.gelu(inner, activation == "gelu")
        return ops.layer_norm(ops.linear(inner, self.down, x), *self.output_norm, eps)


class Encoder:
    """Holds a whole encoder: its tables, its layers and, in a cross-encoder, the head that scores."""

    def __init__(
        self, config: EncoderConfig, names: EncoderNames, parameters: PlainParameters, ops: Ops
    ) -> None:
        hidden, head_size = config.hidden_size, config.hidden_size // config.heads
        self.config, self.ops = config, ops
        self.attention = FullAttention(config.heads, head_size, head_size**-0.5)
        self.tokens = parameters.linear(hidden, {names.tokens: config.vocab_size})
        self.types = parameters.linear(hidden, {names.types: config.type_count})
        self.positions = self.frequencies = self.head = None
        if config.rope_theta:
            self.frequencies = rope.inverse_frequencies(RopeConfig(config.rope_theta), head_size)
        else:
            rows = config.first_position + config.positions
            self.positions = parameters.linear(hidden, {names.positions: rows})
        self.embedding_norm = parameters.layer_norm(names.embedding_norm, hidden)
        self.layers = [EncoderLayer(config, names, parameters, index) for index in range(config.layers)]
        if config.is_cross_encoder:
            pooler = parameters.linear(hidden, {names.pooler: hidden})
            self.head = pooler, parameters.linear(hidden, {names.classifier: 1})

    def hidden_states(
        self, tokens: NDArray[np.int32], types: NDArray[np.int32], lengths: Sequence[int]
    ) -> Tensor:
        """Return a row for each token of texts of these lengths, which follow each other."""
        ops, config, array = self.ops, self.config, self.ops.xp.array
        positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
        x = ops.embed(array(tokens), self.tokens)
        x = x + ops.embed(array(np.minimum(types, config.type_count - 1)), self.types)
        if self.positions:
            x = x + ops.embed(array(positions + config.first_position), self.positions)
        angles = None
        if self.frequencies is not None:
            angles = np.multiply(positions[:, None], self.frequencies, dtype=np.float32)
        attend = ops.full_attention(self.attention, lengths, angles)
        x = ops.layer_norm(x, *self.embedding_norm, config.eps)
        for layer in self.layers:
            x = layer(ops, x, attend)
        return x

    def outputs(self, pooled: Tensor) -> Tensor:
        """Return each text's vector as it is, or a cross-encoder's logit."""
        if self.head is None:
            return pooled
        pooler, classifier = self.head
        return self.ops.linear(self.ops.xp.tanh(self.ops.linear(pooled, pooler)), classifier)
