"""A model's architecture, from config.json. An option that the decoder lacks is refused, never ignored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.hybrid import HYBRID_TYPES, HybridConfig, parse_hybrid
from mlxserve.checkpoint.quantization import (
    AFFINE_BITS,
    AFFINE_GROUP_SIZES,
    REMEDY,
    MlxScheme,
    read_method,
    read_mlx_scheme,
)
from mlxserve.checkpoint.shard import Shard

MODEL_TYPES = ("llama", "qwen2", "qwen3", "qwen3_moe", "granitemoe", *HYBRID_TYPES)
CacheKind = Literal["pages", "state"]
"""What a layer keeps of a sequence: K and V for every token, or a state of fixed size."""
_ROPE_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor", "original_max_position_embeddings"),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
}
_OPTIONAL_YARN_FIELDS = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")


@dataclass(frozen=True)
class RopeConfig:
    theta: float
    kind: str = "default"
    parameters: Mapping[str, float] = field(default_factory=dict)
    """By their names in config.json."""
    divisors: tuple[float, ...] = ()
    """One for each frequency. This is how a GGUF file stores Llama 3's scaling."""


@dataclass(frozen=True)
class MoeConfig:
    experts: int
    top_k: int
    width: int
    normalize: bool
    """Whether the chosen experts' weights are scaled to sum to one."""
    dense_layers: frozenset[int] = frozenset()
    layer_step: int = 1
    shared_width: int = 0
    """Of an expert that every token goes through."""

    def is_sparse(self, layer: int) -> bool:
        return layer not in self.dense_layers and (layer + 1) % self.layer_step == 0


@dataclass(frozen=True)
class Multipliers:
    """Granite scales what the other architectures leave alone."""

    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0
    attention: float | None = None
    """In place of head_size ** -0.5."""


@dataclass(frozen=True)
class ModelConfig:
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    query_heads: int
    kv_heads: int
    head_size: int
    max_position_embeddings: int
    rms_norm_eps: float
    rope: RopeConfig
    tie_word_embeddings: bool
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    moe: MoeConfig | None = None
    multipliers: Multipliers = Multipliers()
    fp8_block: tuple[int, int] | None = None
    """The outputs and inputs that share one scale, in a block-scaled FP8 checkpoint."""
    hybrid: HybridConfig | None = None
    shard: Shard | None = None
    """With several ranks. The heads and widths above are then those of this one."""
    # These two only size a model whose tensors are not at hand. Loading goes by the tensors.
    affine: MlxScheme | None = field(default=None, compare=False)
    stores_float32: bool = field(default=False, compare=False)

    def cache_kind(self, layer: int) -> CacheKind:
        return "state" if self.hybrid and layer in self.hybrid.recurrent_layers else "pages"

    @property
    def state_layers(self) -> int:
        return len(self.hybrid.recurrent_layers) if self.hybrid else 0

    @property
    def paged_layers(self) -> int:
        return self.layers - self.state_layers

    @property
    def state_bytes(self) -> int:
        """For one sequence."""
        return self.state_layers * self.hybrid.shape.state_bytes if self.hybrid else 0

    def kv_bytes_per_token(self, element_bytes: int) -> int:
        return self.paged_layers * 2 * self.kv_heads * self.head_size * element_bytes


def parse_config(values: Mapping[str, Any], origin: str) -> ModelConfig:
    outer = fields = Fields(values, origin)
    model_type = fields.get("model_type")
    if model_type in ("qwen3_5_text", "qwen3_5_moe_text"):
        model_type = model_type.removesuffix("_text")
    if model_type not in MODEL_TYPES:
        raise fields.unsupported(
            f"the architecture {model_type!r}", f"Choose a model of one of these: {', '.join(MODEL_TYPES)}."
        )
    if (is_hybrid := model_type in HYBRID_TYPES) and fields.get("text_config"):
        fields = outer.section("text_config")
    refuse_on_any_runner(outer)
    _refuse_missing_features(fields)
    hidden_size, query_heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    kv_heads = fields.count("num_key_value_heads", query_heads)
    if query_heads % kv_heads:
        raise fields.invalid("num_key_value_heads", f"a divisor of the {query_heads} attention heads")
    usual_head_size = 256 if is_hybrid else 128 if model_type == "qwen3" else hidden_size // query_heads
    head_size = fields.count("head_dim", usual_head_size)
    if head_size % 2:
        raise fields.invalid("head_dim", "even")
    attention_bias = fields.flag("attention_bias") and model_type != "qwen2"
    max_positions = fields.count("max_position_embeddings")
    layers, moe = fields.count("num_hidden_layers"), _parse_moe(fields, model_type)
    rotary_share = _rotary_share(fields, 0.25 if is_hybrid else 1)
    if rotary_share != 1 and not is_hybrid:
        raise fields.unsupported("partial_rotary_factor")
    return ModelConfig(
        model_type=model_type,
        vocab_size=fields.count("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=fields.count("intermediate_size", moe.width if moe and is_hybrid else None),
        layers=layers,
        query_heads=query_heads,
        kv_heads=kv_heads,
        head_size=head_size,
        max_position_embeddings=max_positions,
        rms_norm_eps=fields.number("rms_norm_eps", 1e-6),
        rope=parse_rope(fields, max_positions),
        tie_word_embeddings=outer.flag("tie_word_embeddings", fields.flag("tie_word_embeddings")),
        qk_norm=is_hybrid or model_type in ("qwen3", "qwen3_moe"),
        qkv_bias=attention_bias or model_type == "qwen2",
        output_bias=attention_bias,
        mlp_bias=fields.flag("mlp_bias") and model_type == "llama",
        moe=moe,
        multipliers=_parse_multipliers(fields) if model_type == "granitemoe" else Multipliers(),
        fp8_block=_parse_fp8_block(outer),
        hybrid=parse_hybrid(fields, layers, head_size, rotary_share) if is_hybrid else None,
        affine=_parse_affine(outer),
        stores_float32=fields.get("dtype", fields.get("torch_dtype")) == "float32",
    )


def refuse_on_any_runner(config: Fields) -> None:
    """Refuses the options that transformers obeys for every architecture, and neither runner does."""
    for fields in (config, config.section("text_config")):
        # Gemma 4's value "vision" concerns only images.
        for key, values in (("is_causal", (False,)), ("use_bidirectional_attention", (True, "all"))):
            if fields.get(key) in values:
                raise fields.unsupported(f"attention that is not causal ({key} = {fields.get(key)!r})")
    if config.get("transformers_weights") not in (None, "model.safetensors", "model.safetensors.index.json"):
        raise config.unsupported("naming another file of weights (transformers_weights)")


def _refuse_missing_features(fields: Fields) -> None:
    if fields.get("per_layer_config"):
        raise fields.unsupported("per_layer_config")
    if (activation := fields.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise fields.unsupported(f"the activation {activation!r}")
    if fields.get("use_sliding_window") or "sliding_attention" in str(fields.get("layer_types")):
        raise fields.unsupported("sliding-window attention")
    if fields.get("rope_interleaved") or fields.get("rope_traditional"):
        raise fields.unsupported("interleaved RoPE")


def _parse_fp8_block(fields: Fields) -> tuple[int, int] | None:
    """Refuses the other methods, which we do not read."""
    method, scheme = read_method(fields)
    if method is None:
        return None
    if method != "fp8":
        raise fields.unsupported(f"{method} quantisation", REMEDY)
    if scheme.get("fmt", "e4m3") != "e4m3" or not scheme.get("weight_block_size"):
        raise fields.unsupported("fp8 quantisation other than block-scaled e4m3", REMEDY)
    block = scheme.whole_numbers("weight_block_size")
    if len(block) != 2 or min(block) < 1:
        raise scheme.invalid("weight_block_size", "two positive numbers")
    return block[0], block[1]


def _parse_affine(fields: Fields) -> MlxScheme | None:
    """Refuses MLX's other formats, even on a single module."""
    scheme = read_mlx_scheme(fields)
    for each in scheme.formats if scheme else ():
        if each.mode != "affine":
            raise fields.unsupported(f"{each.mode:.40} quantisation", REMEDY)
        if each.bits not in AFFINE_BITS or each.group_size not in AFFINE_GROUP_SIZES:
            raise fields.unsupported(f"{each.bits}-bit quantisation in groups of {each.group_size}", REMEDY)
    return scheme


def _parse_moe(fields: Fields, model_type: str) -> MoeConfig | None:
    if model_type not in ("qwen3_moe", "granitemoe", "qwen3_next", "qwen3_5_moe"):
        return None
    # transformers has written both names.
    experts = fields.count("num_experts" if fields.get("num_experts") else "num_local_experts")
    if (top_k := fields.count("num_experts_per_tok")) > experts:
        raise fields.invalid("num_experts_per_tok", f"at most the {experts} experts")
    if model_type == "granitemoe":
        return MoeConfig(experts, top_k, fields.count("intermediate_size"), normalize=True)
    is_hybrid = model_type in HYBRID_TYPES
    return MoeConfig(
        experts,
        top_k,
        width=fields.count("moe_intermediate_size"),
        normalize=fields.flag("norm_topk_prob", is_hybrid) or model_type == "qwen3_5_moe",
        dense_layers=frozenset(fields.whole_numbers("mlp_only_layers")),
        layer_step=fields.count("decoder_sparse_step", 1),
        shared_width=fields.count("shared_expert_intermediate_size") if is_hybrid else 0,
    )


def _parse_multipliers(fields: Fields) -> Multipliers:
    return Multipliers(
        embedding=fields.number("embedding_multiplier", 1.0),
        residual=fields.number("residual_multiplier", 1.0),
        logits=1 / fields.number("logits_scaling", 1.0),
        attention=fields.number("attention_multiplier", 1.0),
    )


def _rotary_share(fields: Fields, default: float) -> float:
    """Of each head. transformers has written it in three places."""
    sections = (fields.section("rope_scaling"), fields.section("rope_parameters"), fields)
    shares = (
        section.number("partial_rotary_factor")
        for section in sections
        if section.get("partial_rotary_factor") is not None
    )
    return next(shares, default)


def parse_rope(fields: Fields, max_positions: int) -> RopeConfig:
    # transformers 5 writes rope_parameters, but model cards still tell people to add rope_scaling.
    modern = fields.section("rope_parameters")
    rope = fields.section("rope_scaling") if fields.get("rope_scaling") else modern
    kind = rope.get("rope_type", rope.get("type", "default"))
    if not isinstance(kind, str) or kind not in _ROPE_FIELDS:
        raise fields.unsupported(f"RoPE scaling of type {kind!r}")
    defaults = {"original_max_position_embeddings": max_positions}
    parameters = {key: rope.number(key, defaults.get(key)) for key in _ROPE_FIELDS[kind]}
    if (key := "original_max_position_embeddings") in parameters:  # transformers prefers the outer one
        parameters[key] = fields.number(key, parameters[key])
    if kind == "yarn":
        parameters |= {key: rope.number(key) for key in _OPTIONAL_YARN_FIELDS if rope.get(key)}
        parameters["truncate"] = rope.flag("truncate", True)
    theta = rope.number("rope_theta", modern.number("rope_theta", fields.number("rope_theta", 10000.0)))
    return RopeConfig(theta, kind, parameters)
