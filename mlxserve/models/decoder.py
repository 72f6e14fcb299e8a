"""The decoder of every architecture that we run, on a flat [tokens, hidden] batch."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlxserve.checkpoint.config import ModelConfig, MoeConfig
from mlxserve.checkpoint.layer_spec import DeltaShape
from mlxserve.models import rope
from mlxserve.models.delta_net import DeltaNet
from mlxserve.models.moe import Moe
from mlxserve.models.parameters import Parameters
from mlxserve.ops.base import AttentionSpec, Cache, HeadNorms, LayerCache, Ops, Tensor
from mlxserve.sizing.scratch_sizes import gathers_in_flight

# Further than this, float16 queries could leave their range.
_MAX_EXPONENT = 10


def balanced(ops: Ops, norms: HeadNorms) -> HeadNorms:
    """The same scores, with the size of each channel moved from the keys' norm to the queries'.

    Qwen3's key norms have a few weights far above the rest, which would leave the other channels almost no
    int8 codes. RoPE mixes the channels of a pair, so they share a factor. It is a power of two, and so exact.
    """
    query, key = (np.array(weight.astype(ops.xp.float32)) for weight in (norms.query, norms.key))
    sizes = np.abs(key).reshape(2, -1).max(axis=0)
    exponents = np.round(np.log2(np.where(sizes > 0, sizes, 1))).clip(-_MAX_EXPONENT, _MAX_EXPONENT)
    factors = np.tile(np.exp2(exponents), 2)
    return HeadNorms(
        ops.load_vector(mx.array(query * factors)), ops.load_vector(mx.array(key / factors)), norms.eps
    )


def with_rotated_gain(ops: Ops, norms: HeadNorms, rotary_size: int, gain: float) -> HeadNorms:
    """YaRN lengthens only the pairs that turn, which begin each half of a head."""
    halves = np.array(norms.query.astype(ops.xp.float32)).reshape(2, -1)
    halves[:, : rotary_size // 2] *= gain
    return HeadNorms(ops.load_vector(mx.array(halves.ravel())), norms.key, norms.eps)


def attention_spec(config: ModelConfig, page_tokens: int, int8_kv: bool = False) -> AttentionSpec:
    rotary_size = config.hybrid.rotary_size if config.hybrid else config.head_size
    frequencies = rope.inverse_frequencies(config.rope, rotary_size)
    # With only some pairs turning, the gain is in the queries' norm.
    gain = 1 if config.hybrid else rope.score_gain(config.rope)
    return AttentionSpec(
        query_heads=config.query_heads,
        kv_heads=config.kv_heads,
        head_size=config.head_size,
        page_tokens=page_tokens,
        scale=(config.multipliers.attention or config.head_size**-0.5) * gain,
        inverse_frequencies=np.pad(frequencies, (0, (config.head_size - rotary_size) // 2)),
        int8_kv=int8_kv,
        gathers_in_flight=gathers_in_flight(config),
    )


class Attention:
    def __init__(self, config: ModelConfig, parameters: Parameters, name: str) -> None:
        query_size, kv_size = config.query_heads * config.head_size, config.kv_heads * config.head_size
        self.qkv_proj = parameters.linear(
            config.hidden_size,
            {f"{name}.q_proj": query_size, f"{name}.k_proj": kv_size, f"{name}.v_proj": kv_size},
            config.qkv_bias,
        )
        self.gate_proj = None
        if config.hybrid:
            self.gate_proj = parameters.linear(config.hidden_size, {f"{name}.gate_proj": query_size})
        self.o_proj = parameters.linear(
            query_size, {f"{name}.o_proj": config.hidden_size}, config.output_bias
        )
        self.norms = None
        if config.qk_norm:
            self.norms = HeadNorms(
                parameters.vector(f"{name}.q_norm", config.head_size),
                parameters.vector(f"{name}.k_norm", config.head_size),
                config.rms_norm_eps,
            )

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None, cache: LayerCache, plan: Any) -> Tensor:
        attended = ops.attention(ops.linear(x, self.qkv_proj), self.norms, cache, plan)
        if self.gate_proj is not None:
            attended = ops.sigmoid_gate(attended, ops.linear(x, self.gate_proj))
        return ops.linear(attended, self.o_proj, residual)


class Mlp:
    def __init__(
        self, config: ModelConfig, parameters: Parameters, name: str, width: int | None = None
    ) -> None:
        hidden, width = config.hidden_size, width or config.intermediate_size
        self.gate_up_proj = parameters.linear(
            hidden, {f"{name}.gate_proj": width, f"{name}.up_proj": width}, config.mlp_bias
        )
        self.down_proj = parameters.linear(width, {f"{name}.down_proj": hidden}, config.mlp_bias)

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None) -> Tensor:
        return ops.linear(ops.swiglu(ops.linear(x, self.gate_up_proj)), self.down_proj, residual)


class MoeWithSharedExpert:
    def __init__(self, config: ModelConfig, moe: MoeConfig, parameters: Parameters, name: str) -> None:
        self.routed = Moe(config, moe, parameters, name)
        self.shared_expert = Mlp(config, parameters, f"{name}.shared_expert", moe.shared_width)
        self.shared_expert_gate = parameters.router(f"{name}.shared_expert_gate", config.hidden_size, 1)

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None) -> Tensor:
        shared, gates = self.shared_expert(ops, x, None), ops.linear(x, self.shared_expert_gate)
        return self.routed(ops, x, ops.sigmoid_gate(shared, gates, residual))


class Layer:
    def __init__(self, config: ModelConfig, parameters: Parameters, index: int) -> None:
        name = f"model.layers.{index}"
        self.eps = config.rms_norm_eps
        self.residual_multiplier = config.multipliers.residual
        self.input_layernorm = parameters.vector(f"{name}.input_layernorm", config.hidden_size)
        self.cache_kind = config.cache_kind(index)
        self.self_attn: Attention | DeltaNet
        if config.hybrid and self.cache_kind == "state":
            self.self_attn = DeltaNet(config, config.hybrid.shape, parameters, f"{name}.linear_attn")
        else:
            self.self_attn = Attention(config, parameters, f"{name}.self_attn")
        self.post_attention_layernorm = parameters.vector(
            f"{name}.post_attention_layernorm", config.hidden_size
        )
        self.mlp: Mlp | Moe | MoeWithSharedExpert
        if config.moe and config.moe.is_sparse(index):
            block = MoeWithSharedExpert if config.moe.shared_width else Moe
            self.mlp = block(config, config.moe, parameters, f"{name}.mlp")
        else:
            self.mlp = Mlp(config, parameters, f"{name}.mlp")

    def __call__(self, ops: Ops, x: Tensor, cache: Cache, plan: Any) -> Tensor:
        x = self._add(ops, x, self.input_layernorm, self.self_attn, cache, plan)
        return self._add(ops, x, self.post_attention_layernorm, self.mlp)

    def _add(self, ops: Ops, x: Tensor, norm: Tensor, block: Callable[..., Tensor], *context: Any) -> Tensor:
        normed = ops.rms_norm(x, norm, self.eps)
        if self.residual_multiplier == 1:  # the block's last op then adds the residual itself
            return block(ops, normed, x, *context)
        return x + self.residual_multiplier * block(ops, normed, None, *context)


class Decoder:
    def __init__(self, config: ModelConfig, parameters: Parameters, ops: Ops, int8_kv: bool = False) -> None:
        self.config = config
        self.ops = ops
        # The largest tensors come first, while their temporary copies add least to the peak.
        self.embed_tokens = parameters.linear(config.hidden_size, {"model.embed_tokens": config.vocab_size})
        self.lm_head = self.embed_tokens
        if not config.tie_word_embeddings:
            self.lm_head = parameters.linear(config.hidden_size, {"lm_head": config.vocab_size})
        self.layers = [Layer(config, parameters, index) for index in range(config.layers)]
        self.norm = parameters.vector("model.norm", config.hidden_size)
        for layer in self.layers:
            if isinstance(block := layer.self_attn, Attention) and block.norms:
                if config.hybrid and (gain := rope.score_gain(config.rope)) != 1:
                    block.norms = with_rotated_gain(ops, block.norms, config.hybrid.rotary_size, gain)
                if int8_kv:
                    block.norms = balanced(ops, block.norms)
        self.through_layers = ops.chain(self.layers)

    @property
    def paged_layers(self) -> int:
        return sum(layer.cache_kind == "pages" for layer in self.layers)

    @property
    def state_shapes(self) -> list[DeltaShape]:
        """Of the layers that keep a state."""
        blocks = (layer.self_attn for layer in self.layers)
        return [block.weights.shape for block in blocks if isinstance(block, DeltaNet)]

    def last_layers(self, count: int) -> "Decoder":
        """A shorter model that shares these weights."""
        shorter = copy.copy(self)
        shorter.layers = self.layers[-count:]
        shorter.through_layers = self.ops.chain(shorter.layers)
        return shorter

    def hidden_states(self, tokens: Tensor, caches: Sequence[Cache], plan: Any) -> Tensor:
        x = _scaled(self.ops.embed(tokens, self.embed_tokens), self.config.multipliers.embedding)
        return self.through_layers(x, caches, plan)

    def final_states(self, hidden: Tensor) -> Tensor:
        return self.ops.rms_norm(hidden, self.norm, self.config.rms_norm_eps)

    def logits(self, hidden: Tensor) -> Tensor:
        """Apart from `hidden_states`, so that the head runs only on the rows that are wanted."""
        return self.ops.linear(
            _scaled(self.final_states(hidden), self.config.multipliers.logits), self.lm_head
        )


def _scaled(x: Tensor, multiplier: float) -> Tensor:
    return x if multiplier == 1 else x * multiplier
