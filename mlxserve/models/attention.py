"""Builds the attention block of a layer from its config."""

from dataclasses import replace
from typing import cast

import mlx.core as mx
import numpy as np

from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.layer_spec import AttentionConfig, QueryScaling
from mlxserve.models import rope
from mlxserve.models.parameters import Parameters
from mlxserve.ops.base import AttentionSpec, Cache, HeadNorms, LayerCache, Ops, Plan, Tensor
from mlxserve.sizing.scratch_sizes import gathers_in_flight

# Further than this, float16 queries could leave their range.
_MAX_EXPONENT = 10


def attention_specs(
    config: ModelConfig, page_tokens: int, int8_kv: bool = False
) -> dict[AttentionConfig, AttentionSpec]:
    """Return what the ops need to know of each distinct attention. Layers that are alike share a spec."""

    def spec(attention: AttentionConfig) -> AttentionSpec:
        frequencies = rope.inverse_frequencies(attention.rope, attention.rotary_size)
        # With only some pairs turning, the gain goes to the queries of those pairs.
        gain = 1 if attention.unrotated_size else rope.score_gain(attention.rope)
        return AttentionSpec(
            query_heads=attention.query_heads,
            kv_heads=attention.kv_heads,
            head_size=attention.head_size,
            page_tokens=page_tokens,
            scale=(attention.scale or attention.head_size**-0.5) * gain,
            inverse_frequencies=frequencies
            if attention.latent
            else np.pad(frequencies, (0, attention.unrotated_size // 2)),
            int8_kv=int8_kv,
            gathers_in_flight=gathers_in_flight(config),
            window_tokens=attention.window_tokens,
            latent_size=attention.latent_size,
            has_own_kv=attention.kv_layer is None,
        )

    return {attention: spec(attention) for attention in dict.fromkeys(config.attentions)}


class Attention:
    """Projects to queries, keys and values, and attends over the pages. The layer applies `out_proj`."""

    def __init__(
        self,
        config: ModelConfig,
        attention: AttentionConfig,
        spec: AttentionSpec,
        parameters: Parameters,
        ops: Ops,
        name: str,
    ) -> None:
        hidden, query_size, kv_size = config.hidden_size, attention.query_size, attention.kv_size
        self.spec = spec
        self.query_scaling = attention.query_scaling
        outputs = {f"{name}.q_proj": query_size}
        if spec.has_own_kv:
            outputs |= {f"{name}.k_proj": kv_size, f"{name}.v_proj": kv_size}
        self.qkv_proj = parameters.linear(hidden, outputs, attention.qkv_bias)
        self.sinks = None
        if attention.sinks:
            self.sinks = ops.xp.array(parameters.floats(f"{name}.sinks", attention.query_heads))
        self.gate_proj = None
        if attention.output_gate:
            self.gate_proj = parameters.linear(hidden, {f"{name}.gate_proj": query_size})
        self.out_proj = parameters.linear(query_size, {f"{name}.o_proj": hidden}, attention.output_bias)
        self.norms = None
        assert attention.qk_norm or not attention.unrotated_size
        assert not (attention.qk_norm and attention.query_scaling)
        if attention.qk_norm:
            query = parameters.vector(f"{name}.q_norm", attention.head_size)
            key = parameters.vector(f"{name}.k_norm", attention.head_size) if spec.has_own_kv else query
            self.norms = HeadNorms(query, key, config.rms_norm_eps, attention.value_norm)
            if attention.unrotated_size and (gain := rope.score_gain(attention.rope)) != 1:
                self.norms = _with_rotated_gain(ops, self.norms, attention.rotary_size, gain)
            # Other layers' queries would not be balanced against these keys.
            if spec.int8_kv and all(each.kv_layer is None for each in config.attentions):
                self.norms = balanced(ops, self.norms)

    def __call__(self, ops: Ops, x: Tensor, cache: Cache, plan: Plan) -> Tensor:
        qkv = ops.linear(x, self.qkv_proj)
        if self.query_scaling:
            qkv = self._with_scaled_queries(ops, qkv, self.query_scaling, plan)
        attended = ops.attention(qkv, self.norms, cast("LayerCache", cache), plan, self.sinks)
        return (
            attended if self.gate_proj is None else ops.sigmoid_gate(attended, ops.linear(x, self.gate_proj))
        )

    def _with_scaled_queries(self, ops: Ops, qkv: Tensor, scaling: QueryScaling, plan: Plan) -> Tensor:
        periods = plan.positions // scaling.period_tokens
        if not periods.any():  # every factor is 1, as in most steps
            return qkv
        factors = (1 + scaling.beta * np.log1p(periods[:, None])).astype(np.float32)
        query_size = self.spec.query_heads * self.spec.head_size
        queries = qkv[:, :query_size] * ops.xp.array(factors).astype(qkv.dtype)
        return ops.xp.concatenate([queries, qkv[:, query_size:]], axis=1)


class LatentAttention:
    """Attends over one latent a token, which all heads share. The layer applies `out_proj`."""

    def __init__(
        self,
        config: ModelConfig,
        attention: AttentionConfig,
        spec: AttentionSpec,
        parameters: Parameters,
        name: str,
    ) -> None:
        hidden, heads, latent = config.hidden_size, attention.query_heads, attention.latent
        assert latent is not None
        self.spec, self.eps = spec, latent.eps
        self.rotary_gain = rope.score_gain(attention.rope)
        self.q_a_proj = None
        if latent.query_rank:
            self.q_a_proj = parameters.linear(hidden, {f"{name}.q_a_proj": latent.query_rank})
            self.q_a_layernorm = parameters.vector(f"{name}.q_a_layernorm", latent.query_rank)
        self.q_plain_proj, self.q_rotary_proj = (
            parameters.linear(latent.query_rank or hidden, {f"{name}.q_{part}_proj": heads * size})
            for part, size in (("plain", latent.plain_size), ("rotary", spec.rotary_size))
        )
        self.kv_a_proj = parameters.linear(hidden, {f"{name}.kv_a_proj_with_mqa": spec.head_size})
        self.kv_a_layernorm = parameters.vector(f"{name}.kv_a_layernorm", spec.latent_size)
        self.embed_q = parameters.experts(heads, latent.plain_size, {f"{name}.embed_q": spec.latent_size})
        self.unembed_out = parameters.experts(
            heads, spec.latent_size, {f"{name}.unembed_out": latent.value_size}
        )
        self.out_proj = parameters.linear(heads * latent.value_size, {f"{name}.o_proj": hidden})

    def __call__(self, ops: Ops, x: Tensor, cache: Cache, plan: Plan) -> Tensor:
        heads, source = self.spec.query_heads, x
        if self.q_a_proj is not None:
            source = ops.rms_norm(ops.linear(x, self.q_a_proj), self.q_a_layernorm, self.eps)
        plain = ops.head_linear(ops.linear(source, self.q_plain_proj), self.embed_q, heads)
        rotary = ops.linear(source, self.q_rotary_proj)
        if self.rotary_gain != 1:
            rotary = rotary * self.rotary_gain
        kv, pages = ops.linear(x, self.kv_a_proj), cast("LayerCache", cache)
        attended = ops.latent_attention(plain, rotary, kv, self.kv_a_layernorm, self.eps, pages, plan)
        return ops.head_linear(attended, self.unembed_out, heads)


def balanced(ops: Ops, norms: HeadNorms) -> HeadNorms:
    """Return norms that give the same scores, with each channel's size moved from keys to queries.

    Qwen3's key norms have a few weights far above the rest, which would leave the other channels almost no
    int8 codes. RoPE mixes the channels of a pair, so they share a factor. It is a power of two, and so exact.
    """
    query, key = (np.array(weight.astype(ops.xp.float32)) for weight in (norms.query, norms.key))
    sizes = np.abs(key).reshape(2, -1).max(axis=0)
    exponents = np.round(np.log2(np.where(sizes > 0, sizes, 1))).clip(-_MAX_EXPONENT, _MAX_EXPONENT)
    factors = np.tile(np.exp2(exponents), 2)
    return replace(
        norms, query=ops.load_vector(mx.array(query * factors)), key=ops.load_vector(mx.array(key / factors))
    )


def _with_rotated_gain(ops: Ops, norms: HeadNorms, rotary_size: int, gain: float) -> HeadNorms:
    """YaRN lengthens only the pairs that turn, which begin each half of a head."""
    halves = np.array(norms.query.astype(ops.xp.float32)).reshape(2, -1)
    halves[:, : rotary_size // 2] *= gain
    return replace(norms, query=ops.load_vector(mx.array(halves.ravel())))
