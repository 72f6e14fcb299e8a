"""Describes as much of a model as checking and timing the Metal kernels needs."""

from dataclasses import astuple, dataclass

import mlx.core as mx
import numpy as np

from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.layer_spec import DeltaShape
from mlxserve.ops.base import AttentionSpec, dtype_name

_ROPE_THETA = 1e6


@dataclass(frozen=True)
class KernelShape:
    """Holds a model's sizes as plain data, since they go to a child process and into the key of a cache."""

    dtype_name: str
    query_heads: int
    kv_heads: int
    head_size: int
    page_tokens: int
    int8_kv: bool
    qk_norm: bool
    hidden_size: int
    mlp_width: int
    vocab_size: int
    experts: int = 0
    top_k: int = 0
    normalize: bool = True
    has_shared_expert: bool = False
    adds_residual: bool = True
    delta_sizes: str = ""
    """The fields of a DeltaShape, with spaces between. JSON would not give a tuple back."""

    @classmethod
    def of(cls, config: ModelConfig, page_tokens: int, int8_kv: bool, dtype: mx.Dtype) -> list["KernelShape"]:
        """Return shapes that between them have every attention, recurrence and set of experts of a model."""
        attentions, moes = dict.fromkeys(config.attentions), dict.fromkeys(config.moes)
        deltas = dict.fromkeys(config.recurrences)
        shapes = (
            cls(
                dtype_name=dtype_name(dtype),
                query_heads=attention.query_heads,
                kv_heads=attention.kv_heads,
                head_size=attention.head_size,
                page_tokens=page_tokens,
                int8_kv=int8_kv,
                qk_norm=attention.qk_norm,
                hidden_size=config.hidden_size,
                mlp_width=moe.width if moe else max(layer.mlp.width for layer in config.layers),
                vocab_size=config.vocab_size,
                experts=moe.experts if moe else 0,
                top_k=moe.top_k if moe else 0,
                normalize=moe.normalize if moe else True,
                has_shared_expert=bool(moe and moe.shared_width),
                adds_residual=any(layer.residual_multiplier == 1 for layer in config.layers),
                delta_sizes=" ".join(map(str, astuple(delta))) if delta else "",
            )
            for attention in attentions
            for moe in moes or [None]
            for delta in deltas or [None]
        )
        return list(dict.fromkeys(shapes))

    @property
    def dtype(self) -> mx.Dtype:
        dtype: mx.Dtype = getattr(mx, self.dtype_name)
        return dtype

    @property
    def spec(self) -> AttentionSpec:
        """The scale and the frequencies are only data to the kernels, so usual ones will do."""
        frequencies = (_ROPE_THETA ** -(np.arange(0, self.head_size, 2) / self.head_size)).astype(np.float32)
        heads = (self.query_heads, self.kv_heads, self.head_size)
        return AttentionSpec(*heads, self.page_tokens, self.head_size**-0.5, frequencies, self.int8_kv)

    @property
    def delta(self) -> DeltaShape:
        return DeltaShape(*map(int, self.delta_sizes.split()))

    @property
    def qkv_width(self) -> int:
        return (self.query_heads + 2 * self.kv_heads) * self.head_size
