"""Reads the settings in config.json that families have in common.

An option that the decoder lacks is refused, never ignored. The model then goes to the compat runner.
"""

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from typing import Any

from mlxserve.checkpoint.config import ModelConfig, TensorRules, require_full_attention
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.layer_spec import AttentionConfig, LayerSpec, MlpConfig, MoeConfig, RopeConfig
from mlxserve.checkpoint.quantization import (
    AFFINE_BITS,
    AFFINE_GROUP_SIZES,
    FP4_FORMATS,
    REMEDY,
    MlxScheme,
    read_method,
    read_mlx_scheme,
)

# A spec is made for each layer, so a damaged count must not ask for billions.
_MOST_LAYERS = 10_000
_ROPE_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "proportional": ("factor", "partial_rotary_factor"),
    "yarn": ("factor", "original_max_position_embeddings"),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
}
_PROPORTIONAL = {"factor": 1, "partial_rotary_factor": 1}
_WINDOW_TYPES = ("full_attention", "sliding_attention")
# transformers has written all these names.
_EXPERT_COUNTS = ("num_experts", "n_routed_experts", "num_local_experts")
_OPTIONAL_YARN_FIELDS = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")


class JsonConfig:
    """Gives a family the usual parts of a layer, which it then changes with `dataclasses.replace`."""

    def __init__(
        self,
        values: Mapping[str, Any],
        origin: str,
        text_values: Mapping[str, Any] | None = None,
        obeys: Container[str] = (),
    ) -> None:
        """`text_values` are the language model's settings, where they are not simply `values`.

        `obeys` names what the family reads itself, of "layer_types", "per_layer_config" and "mxfp4".
        """
        self._obeys = obeys
        self._outer = Fields(values, origin)
        if text_values is not None and self._outer.get("text_config"):
            origin = f"{origin}, in text_config"
        self.fields = Fields(values if text_values is None else text_values, origin)
        _refuse_missing_features(self.fields, obeys)

    @property
    def layer_count(self) -> int:
        if (count := self.fields.count("num_hidden_layers")) > _MOST_LAYERS:
            raise self.fields.invalid("num_hidden_layers", f"at most {_MOST_LAYERS:,}")
        return count

    def attention(
        self,
        usual_head_size: int | None = None,
        usual_rotary_share: float | None = None,
        changes: Mapping[str, Any] | None = None,
    ) -> AttentionConfig:
        """Return plain attention. Partial RoPE is refused unless the family gives its usual share.

        `changes` are the settings in which one kind of layer differs.
        """
        fields = Fields({**self.fields.values, **(changes or {})}, self.fields.origin)
        query_heads = fields.count("num_attention_heads")
        kv_heads = fields.count("num_key_value_heads", query_heads)
        if query_heads % kv_heads:
            raise fields.invalid("num_key_value_heads", f"a divisor of the {query_heads} attention heads")
        head_size = fields.count("head_dim", usual_head_size or fields.count("hidden_size") // query_heads)
        if head_size % 2:
            raise fields.invalid("head_dim", "even")
        rope = parse_rope(fields, fields.count("max_position_embeddings"))
        rotary_share = 1 if rope.kind == "proportional" else _rotary_share(fields, usual_rotary_share or 1)
        if rotary_share != 1 and usual_rotary_share is None:
            raise fields.unsupported("partial_rotary_factor")
        has_bias = fields.flag("attention_bias")
        return AttentionConfig(
            query_heads,
            kv_heads,
            head_size,
            rope,
            unrotated_size=head_size - int(head_size * rotary_share),
            qkv_bias=has_bias,
            output_bias=has_bias,
        )

    def windows(self, usual_period: int) -> list[int]:
        """Return each layer's sliding window, or 0. Without `layer_types`, one layer in a period has none."""
        fields, count = self.fields, self.layer_count
        usual = [_WINDOW_TYPES[(index + 1) % usual_period > 0] for index in range(count)]
        kinds = fields.get("layer_types", usual)
        if not isinstance(kinds, list) or len(kinds) != count:
            raise fields.invalid("layer_types", f"a list with one for each of the {count} layers")
        if other := [kind for kind in kinds if kind not in _WINDOW_TYPES]:
            raise fields.unsupported(f"a layer of type {other[0]!r:.40}")
        return [fields.count("sliding_window") if kind == "sliding_attention" else 0 for kind in kinds]

    def mlp(self) -> MlpConfig:
        return MlpConfig(self.fields.count("intermediate_size"))

    def moe(self, width_key: str, normalize: bool, top_k_key: str = "num_experts_per_tok") -> MoeConfig:
        fields = self.fields
        experts = fields.count(next((key for key in _EXPERT_COUNTS if fields.get(key)), _EXPERT_COUNTS[-1]))
        if (top_k := fields.count(top_k_key)) > experts:
            raise fields.invalid(top_k_key, f"at most the {experts} experts")
        return MoeConfig(experts, top_k, fields.count(width_key), normalize)

    def model(self, model_type: str, layers: Iterable[LayerSpec], rules: TensorRules) -> ModelConfig:
        """Return the model that has these layers."""
        outer, fields = self._outer, self.fields
        has_mxfp4_experts = "mxfp4" in self._obeys and read_method(outer)[0] == "mxfp4"
        config = ModelConfig(
            model_type=model_type,
            vocab_size=fields.count("vocab_size"),
            hidden_size=fields.count("hidden_size"),
            layers=tuple(layers),
            max_position_embeddings=fields.count("max_position_embeddings"),
            rms_norm_eps=fields.number("rms_norm_eps", 1e-6),
            tie_word_embeddings=outer.flag("tie_word_embeddings", fields.flag("tie_word_embeddings")),
            tensor_rules=rules,
            fp8_block=None if has_mxfp4_experts else _parse_fp8_block(outer),
            scheme=_parse_scheme(outer),
            stores_float32=fields.get("dtype", fields.get("torch_dtype")) == "float32",
        )
        require_full_attention(config, fields)
        if has_mxfp4_experts and config.scheme is None:
            stacks = (
                f"{i}.mlp.switch_mlp.{part}_proj"
                for i in range(len(config.layers))
                for part in ("gate", "up", "down")
            )
            return replace(config, scheme=MlxScheme(None, dict.fromkeys(stacks, FP4_FORMATS["mxfp4"])))
        return config


def refuse_on_any_runner(config: Fields) -> None:
    """Refuses the options that transformers obeys for every architecture, and neither runner does."""
    for fields in (config, config.section("text_config")):
        # Gemma 4's value "vision" concerns only images.
        for key, values in (("is_causal", (False,)), ("use_bidirectional_attention", (True, "all"))):
            if fields.get(key) in values:
                raise fields.unsupported(f"attention that is not causal ({key} = {fields.get(key)!r})")
    if config.get("transformers_weights") not in (None, "model.safetensors", "model.safetensors.index.json"):
        raise config.unsupported("naming another file of weights (transformers_weights)")


def _refuse_missing_features(fields: Fields, obeys: Container[str]) -> None:
    if fields.get("per_layer_config") and "per_layer_config" not in obeys:
        raise fields.unsupported("per_layer_config")
    if (activation := fields.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise fields.unsupported(f"the activation {activation!r}")
    has_windows = fields.get("use_sliding_window") or "sliding_attention" in str(fields.get("layer_types"))
    if has_windows and "layer_types" not in obeys:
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


def _parse_scheme(fields: Fields) -> MlxScheme | None:
    """Refuses MLX's other formats, even on a single module."""
    scheme = read_mlx_scheme(fields)
    for each in scheme.formats if scheme else ():
        if each in FP4_FORMATS.values():
            continue
        if each.mode != "affine":
            raise fields.unsupported(f"{each.mode:.40} quantisation", REMEDY)
        if each.bits not in AFFINE_BITS or each.group_size not in AFFINE_GROUP_SIZES:
            raise fields.unsupported(f"{each.bits}-bit quantisation in groups of {each.group_size}", REMEDY)
    return scheme


def _rotary_share(fields: Fields, default: float) -> float:
    """Return the share of each head that RoPE turns. transformers has written it in three places."""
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
    defaults = {"original_max_position_embeddings": max_positions} | (
        _PROPORTIONAL if kind == "proportional" else {}
    )
    parameters = {key: rope.number(key, defaults.get(key)) for key in _ROPE_FIELDS[kind]}
    if (key := "original_max_position_embeddings") in parameters:  # transformers prefers the outer one
        parameters[key] = fields.number(key, parameters[key])
    if kind == "yarn":
        parameters |= {key: rope.number(key) for key in _OPTIONAL_YARN_FIELDS if rope.get(key)}
        parameters["truncate"] = rope.flag("truncate", True)
    theta = rope.number("rope_theta", modern.number("rope_theta", fields.number("rope_theta", 10000.0)))
    return RopeConfig(theta, kind, parameters)
