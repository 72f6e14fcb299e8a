"""Describes one layer of a decoder, in terms that no model family owns.

A family's file makes a `LayerSpec` for each layer. The decoder, the loader, the sizes, the ranks and the
pools read only these, so layers may differ from each other in any field.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from mlxserve.core.units import ceil_div

FLOAT32_BYTES = 4
_STRIP_VALUES = 32

SeesAhead = Literal["never", "in windows", "always"]
"""Names the layers in which an image's tokens attend to each other both ways."""


def kv_vector_bytes(size: int, element_bytes: int, int8_kv: bool) -> int:
    """Return what one head's key or value takes in the pool. In int8 it is its codes and a float32 scale."""
    return size + FLOAT32_BYTES if int8_kv else size * element_bytes


def kv_head_bytes(head_size: int, latent_size: int, element_bytes: int, int8_kv: bool) -> int:
    """Return what one KV head keeps of a token: a key and a value, or a latent and a rotated key."""
    sizes = (latent_size, head_size - latent_size) if latent_size else (head_size, head_size)
    return sum(kv_vector_bytes(size, element_bytes, int8_kv) for size in sizes)


@dataclass(frozen=True)
class RopeConfig:
    """Says how fast RoPE turns each pair of a head's elements."""

    theta: float
    kind: str = "default"
    parameters: Mapping[str, float] = field(default_factory=dict, hash=False)
    """These have the names that config.json gives them."""
    divisors: tuple[float, ...] = ()
    """There is one for each frequency. This is how a GGUF file stores Llama 3's scaling."""


@dataclass(frozen=True)
class QueryScaling:
    """Multiplies a query by 1 + beta * log(1 + position // period_tokens), to keep deep attention sharp."""

    beta: float
    period_tokens: int


@dataclass(frozen=True)
class Latent:
    """Describes multi-head latent attention (MLA), in which all heads' keys and values come from one latent.

    The projection to keys is applied to the queries instead, and the one to values after the sum. What is
    left is attention with one KV head: a latent and then a rotated key, whose value is that same latent.
    """

    query_rank: int
    """Queries come from a normed projection of this size, or with 0 straight from the input."""
    plain_size: int
    """This part of a head's own query and key is not rotated."""
    value_size: int
    is_interleaved: bool
    """Whether the files' RoPE turns elements 2i and 2i + 1."""
    eps: float


@dataclass(frozen=True)
class AttentionConfig:
    """Describes causal attention, which keeps a key and a value for every token, in pages."""

    query_heads: int
    kv_heads: int
    head_size: int
    """Queries and keys have this size, and so have values that are not latents."""
    rope: RopeConfig
    unrotated_size: int = 0
    """RoPE leaves this many elements of a head alone: a latent, or else its end, which needs `qk_norm`."""
    scale: float | None = None
    """This multiplies the scores in place of head_size ** -0.5."""
    query_scaling: QueryScaling | None = None
    """This comes before RoPE, so it cannot go with `qk_norm`, which would undo it."""
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    output_gate: bool = False
    """Whether a sigmoid gates the output. In the files, each head's gates follow its queries in q_proj."""
    kv_parts: int = 1
    """The ranks cut the KV heads into this many parts. With fewer heads than ranks, neighbours share one."""
    window_tokens: int = 0
    """With a sliding window, a token sees only this many, itself included."""
    sinks: bool = False
    """Whether each head has one more score in its softmax, which has no value."""
    value_norm: bool = False
    """Whether values get an RMS norm without weights. That needs `qk_norm`."""
    value_is_key: bool = False
    """Whether values come from the keys' projection."""
    kv_layer: int | None = None
    """A layer that has only queries reads the keys and values of this earlier one."""
    latent: Latent | None = None

    @property
    def latent_size(self) -> int:
        return self.unrotated_size if self.latent else 0

    @property
    def query_size(self) -> int:
        return self.query_heads * self.head_size

    @property
    def kv_size(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def rotary_size(self) -> int:
        return self.head_size - self.unrotated_size

    @property
    def mixed_width(self) -> int:
        """A token has this many queries, keys, values and gates."""
        return (1 + (self.output_gate or bool(self.latent))) * self.query_size + 2 * self.kv_size

    def bytes_per_token(self, element_bytes: int, int8_kv: bool = False) -> int:
        if self.kv_layer is not None:
            return 0
        return self.kv_heads * kv_head_bytes(self.head_size, self.latent_size, element_bytes, int8_kv)


@dataclass(frozen=True)
class DeltaShape:
    """Describes a gated delta layer, which is recurrent: it keeps a state of fixed size for each sequence."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    """Its convolution spans this many tokens."""

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """The queries, keys and values go through the convolution, each as a channel."""
        return 2 * self.keys + self.values

    @property
    def mixed_width(self) -> int:
        """A token has its channels, a gate for each value, and a beta and an alpha for each value head."""
        return self.channels + self.values + 2 * self.value_heads

    @property
    def state_bytes(self) -> int:
        """One sequence holds this much. The CPU kernels round a head's values up to whole strips."""
        head = self.key_size * ceil_div(self.value_size, _STRIP_VALUES) * _STRIP_VALUES
        return (self.value_heads * head + (self.taps - 1) * self.channels) * FLOAT32_BYTES


@dataclass(frozen=True)
class Activation:
    """Describes SwiGLU and its kin, as gate * sigmoid(slope * gate + cubic * gate**3) * (up + offset)."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = 3e38
    """First the gate is held below this, and the up within it on both sides. No float32 is much larger."""
    up_offset: float = 0.0


SILU = Activation()
# GELU by its usual approximation, since (1 + tanh(x)) / 2 is sigmoid(2x).
GELU = Activation(slope=2 * math.sqrt(2 / math.pi), cubic=2 * math.sqrt(2 / math.pi) * 0.044715)


@dataclass(frozen=True)
class MlpConfig:
    """Describes a dense SwiGLU block."""

    width: int
    bias: bool = False
    activation: Activation = SILU


@dataclass(frozen=True)
class SigmoidRouter:
    """Describes a router that weights each expert by a sigmoid, and chooses by that plus a bias."""

    scale: float
    """This multiplies the weights."""
    groups: int = 1
    top_groups: int = 1
    """Experts are chosen from this many of the groups, which count by the sum of their best two."""


@dataclass(frozen=True)
class MoeConfig:
    """Describes a mixture of experts, each of which is a SwiGLU block of this width."""

    experts: int
    top_k: int
    width: int
    normalize: bool
    """Whether the chosen experts' weights are scaled to sum to one."""
    shared_width: int = 0
    """This is the width of an expert that every token goes through."""
    shared: Literal["gated", "plain", "apart"] = "gated"
    """That expert is weighted by a gate, or simply added, or is an MLP apart.

    Apart, the MLP, the router and the experts have norms of their own, and each expert has a scale.
    """
    bias: bool = False
    """Whether the router and the experts have biases."""
    activation: Activation = SILU
    sigmoid: SigmoidRouter | None = None
    """Without this the router takes a softmax."""


@dataclass(frozen=True)
class LayerSpec:
    """Describes a layer: two blocks, each of which reads an RMS norm of its input and is added to it."""

    mixer: AttentionConfig | DeltaShape
    """This block mixes the tokens of a sequence. Its type says which kind of cache the layer has."""
    mlp: MlpConfig | MoeConfig
    residual_multiplier: float = 1.0
    """This scales a block's output before it is added."""
    output_norms: bool = False
    """Whether a block's output is normed too, in place of being scaled."""
    input_size: int = 0
    """A third block gates each token's input of this size for this layer. It needs `output_norms`."""
    output_scalar: bool = False
    """Whether a stored number multiplies the layer's output. It needs `output_norms`."""
