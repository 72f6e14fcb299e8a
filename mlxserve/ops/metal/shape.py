"""Describes as much of a model as checking and timing the Metal kernels needs."""

from dataclasses import astuple, dataclass, replace

import mlx.core as mx
import numpy as np

from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.layer_spec import AttentionConfig, DeltaShape, MoeConfig, SigmoidRouter
from mlxserve.ops.base import AttentionSpec, dtype_name

_ROPE_THETA, _ROUTER_SCALE = 1e6, 1.8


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
    latent_size: int = 0
    has_own_kv: bool = True
    has_sinks: bool = False
    norms_values: bool = False
    norms_outputs: bool = False
    sigmoid_groups: int = 0
    """This is 0 for a router that takes a softmax."""
    top_groups: int = 0
    scales_experts: bool = False
    gates_shared_expert: bool = True
    has_expert_bias: bool = False
    fp4_mode: str = ""
    """The mode of the model's FP4 weights, if it has any."""
    block_types: str = ""
    """The model's types of GGUF's blocks, with spaces between."""

    @classmethod
    def of(
        cls, config: ModelConfig, page_tokens: int, int8_kv: bool, dtype: mx.Dtype, fp4_mode: str = ""
    ) -> list["KernelShape"]:
        """Return shapes that between them have every attention, recurrence and set of experts of a model.

        Those for a further kind of attention have no MLP and no vocabulary, so that neither is checked twice.
        """

        def attending(attention: AttentionConfig) -> "KernelShape":
            return cls(
                dtype_name=dtype_name(dtype),
                query_heads=attention.query_heads,
                kv_heads=attention.kv_heads,
                head_size=attention.head_size,
                page_tokens=page_tokens,
                int8_kv=int8_kv,
                qk_norm=attention.qk_norm,
                hidden_size=config.hidden_size,
                mlp_width=0,
                vocab_size=0,
                latent_size=attention.latent_size,
                has_own_kv=attention.kv_layer is None,
                has_sinks=attention.sinks,
                norms_values=attention.value_norm,
            )

        first, *others = dict.fromkeys(map(attending, config.attentions))
        dense = replace(
            first,
            mlp_width=max(layer.mlp.width for layer in config.layers),
            vocab_size=config.vocab_size,
            adds_residual=any(
                each.residual_multiplier == 1 and not each.output_norms for each in config.layers
            ),
            norms_outputs=any(layer.output_norms for layer in config.layers),
        )
        shapes = (
            replace(shape, delta_sizes=" ".join(map(str, astuple(delta))) if delta else "")
            for shape in [dense._with_experts(moe, fp4_mode) for moe in dict.fromkeys(config.moes)] or [dense]
            for delta in dict.fromkeys(config.recurrences) or [None]
        )
        return [*dict.fromkeys(shapes), *others]

    def _with_experts(self, moe: MoeConfig, fp4_mode: str) -> "KernelShape":
        return replace(
            self,
            mlp_width=moe.width,
            experts=moe.experts,
            top_k=moe.top_k,
            normalize=moe.normalize,
            has_shared_expert=bool(moe.shared_width) and moe.shared != "apart",
            sigmoid_groups=moe.sigmoid.groups if moe.sigmoid else 0,
            top_groups=moe.sigmoid.top_groups if moe.sigmoid else 0,
            scales_experts=moe.shared == "apart",
            gates_shared_expert=moe.shared == "gated",
            has_expert_bias=moe.bias,
            fp4_mode=fp4_mode,
        )

    @property
    def dtype(self) -> mx.Dtype:
        dtype: mx.Dtype = getattr(mx, self.dtype_name)
        return dtype

    @property
    def spec(self) -> AttentionSpec:
        """The scale and the frequencies are only data to the kernels, so usual ones will do."""
        turned = self.head_size - self.latent_size
        frequencies = (_ROPE_THETA ** -(np.arange(0, turned, 2) / turned)).astype(np.float32)
        sizes = (self.query_heads, self.kv_heads, self.head_size, self.page_tokens)
        return AttentionSpec(
            *sizes,
            self.head_size**-0.5,
            frequencies,
            self.int8_kv,
            latent_size=self.latent_size,
            has_own_kv=self.has_own_kv,
        )

    @property
    def router(self) -> SigmoidRouter:
        return SigmoidRouter(_ROUTER_SCALE, self.sigmoid_groups, self.top_groups)

    @property
    def delta(self) -> DeltaShape:
        return DeltaShape(*map(int, self.delta_sizes.split()))

    @property
    def qkv_width(self) -> int:
        return (self.query_heads + 2 * self.kv_heads * self.has_own_kv) * self.head_size
