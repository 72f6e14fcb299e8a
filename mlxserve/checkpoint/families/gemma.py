"""Describes Gemma 3 and Gemma 4, most of whose layers have a sliding window and a RoPE of their own.

Both norm each block's output, and use GELU. Gemma 4's layers without a window have larger heads. Its large
models have experts beside the MLP, and its small ones share KV between layers and give each its own input.
"""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mlxserve.checkpoint.config import ModelConfig, TensorRules
from mlxserve.checkpoint.families.family import Family
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.json_config import JsonConfig
from mlxserve.checkpoint.layer_spec import GELU, AttentionConfig, LayerSpec, MlpConfig, MoeConfig, RopeConfig

if TYPE_CHECKING:
    from mlxserve.checkpoint.gguf.config import GgufConfig

_TIED, _FULL, _SLIDING = "tie_word_embeddings", "full_attention", "sliding_attention"
_FULL_THETA, _SLIDING_THETA, _PERIOD = 1e6, 1e4, 6
# What transformers takes for a key that is left out. Google's configs leave out many.
_SHARED_DEFAULTS: dict[str, Any] = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
}
_GEMMA_4_DEFAULTS = _SHARED_DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "global_head_dim": 512,
    "rope_parameters": {
        _SLIDING: {"rope_theta": _SLIDING_THETA},
        _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": _FULL_THETA},
    },
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma3": _SHARED_DEFAULTS
    | {"vocab_size": 262208, "num_hidden_layers": 26, "query_pre_attn_scalar": 256, "sliding_window": 4096},
    "gemma4": _GEMMA_4_DEFAULTS | {"sliding_window": 512, "hidden_size_per_layer_input": 256},
    "gemma4_unified": _GEMMA_4_DEFAULTS | {"sliding_window": 1024, "max_position_embeddings": 262144},
}
# GGUF does not name the scale of the scores. Only the 27B, which has this many layers, has an unusual one.
_LAYERS_OF_27B = 62
_LAYERS_OF_1B = 26
# The 4B and larger have this context, through a linear scaling that some of Ollama's files leave out.
_SCALED_CONTEXT_TOKENS, _SCALING_FACTOR = 131072, 8.0


def _safetensors_name(name: str, stored: Container[str]) -> str:
    """The router and the experts stand beside the MLP, and mlx-lm has a name of its own for the experts."""
    layer, found, part = name.partition(".mlp.switch_mlp.")
    if found:
        converted = f"{layer}.experts.switch_glu.{part}"
        return converted if f"{converted}.weight" in stored else f"{layer}.switch_mlp.{part}"
    return re.sub(r"\.mlp\.gate$", ".router.proj", name).replace(".mlp.gate.", ".router.")


_RULES = TensorRules(
    unused=re.compile(
        r"(^|\.)(vision_tower|multi_modal_projector|audio_tower|embed_audio|embed_vision|vision_embedder)\."
    ),
    safetensors_name=_safetensors_name,
    gguf_names={
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "mlp.gate.scale": "ffn_gate_inp.scale",
        "mlp.gate.per_expert_scale": "ffn_down_exps.scale",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale.weight",
    },
)
# Unlike Qwen's, these norms stay centred in mlx-lm's conversions.
_GEMMA_3_RULES = replace(_RULES, centred_norms=re.compile(r"norm\.weight$"), is_known_original=True)


def from_json(values: Mapping[str, Any], origin: str) -> ModelConfig:
    model_type, inner = (
        values["model_type"].removesuffix("_text"),
        Fields(values, origin).section("text_config").values,
    )
    given = dict(inner or values)
    if "vocab_size" in values:  # some conversions have only this one
        given.setdefault("vocab_size", values["vocab_size"])
    is_tied = given.get(_TIED, _TIED not in values) or values.get(_TIED, False)
    obeys = ("layer_types",) if model_type == "gemma3" else ("layer_types", "per_layer_config")
    source = JsonConfig({**values, _TIED: is_tied}, origin, _DEFAULTS[model_type] | given, obeys)
    fields = source.fields
    if (activation := fields.get("hidden_activation", "gelu_pytorch_tanh")) != "gelu_pytorch_tanh":
        raise fields.unsupported(f"the activation {activation!r:.40}")
    if fields.get("attn_logit_softcapping"):
        raise fields.unsupported("attn_logit_softcapping")
    if model_type == "gemma3":
        config = source.model(model_type, _gemma_3_layers(source), _GEMMA_3_RULES)
    else:
        config = source.model(model_type, _gemma_4_layers(source), _RULES)
    return _finished(
        config, fields.number("final_logit_softcapping") if fields.get("final_logit_softcapping") else None
    )


def _finished(config: ModelConfig, logit_cap: float | None) -> ModelConfig:
    return replace(
        config, embedding_multiplier=config.hidden_size**0.5, logit_cap=logit_cap, overflows_float16=True
    )


def _rope_of(fields: Fields, window: int) -> dict[str, Any]:
    """Return the settings of one kind of layer, in the place where other models have their only ones."""
    by_kind = fields.section("rope_parameters")
    if others := by_kind.values.keys() - {_FULL, _SLIDING}:
        raise fields.unsupported(f"{min(others):.40} for all layers, in rope_parameters")
    if window:
        older = {"rope_theta": fields.get("rope_local_base_freq", _SLIDING_THETA)}
        return {"rope_scaling": None, "rope_parameters": older | dict(by_kind.section(_SLIDING).values)}
    own = {"rope_theta": fields.get("rope_theta", _FULL_THETA), **by_kind.section(_FULL).values}
    if scaling := fields.section("rope_scaling").values:
        own |= {"rope_type": scaling.get("type", own.get("rope_type")), **scaling}
    return {"rope_scaling": None, "rope_parameters": own}


def _gemma_3_layers(source: JsonConfig) -> list[LayerSpec]:
    fields = source.fields
    scale, mlp = fields.number("query_pre_attn_scalar") ** -0.5, replace(source.mlp(), activation=GELU)
    return [
        LayerSpec(
            replace(
                source.attention(changes=_rope_of(fields, window)),
                scale=scale,
                qk_norm=True,
                window_tokens=window,
            ),
            mlp,
            output_norms=True,
        )
        for window in source.windows(fields.count("sliding_window_pattern", _PERIOD))
    ]


def _gemma_4_layers(source: JsonConfig) -> list[LayerSpec]:
    fields = source.fields
    if fields.get("rope_scaling"):
        raise fields.unsupported("rope_scaling in a Gemma 4 model")
    # transformers takes the window from the last layer, whatever the config says.
    windows, value_is_key = [*source.windows(_PERIOD)[:-1], 0], fields.flag("attention_k_eq_v")
    attentions = [
        replace(
            source.attention(changes=_rope_of(fields, window) | _head_sizes(fields, index, window)),
            window_tokens=window,
            value_is_key=value_is_key and not window,
        )
        for index, window in enumerate(windows)
    ]
    shared = fields.count("num_kv_shared_layers") if fields.get("num_kv_shared_layers") else 0
    width, is_doubled = source.mlp().width, fields.flag("use_double_wide_mlp")
    widths = [
        width * (2 if is_doubled and index >= len(windows) - shared else 1) for index in range(len(windows))
    ]
    moe = (
        source.moe("moe_intermediate_size", True, "top_k_experts")
        if fields.flag("enable_moe_block")
        else None
    )
    input_size = (
        fields.count("hidden_size_per_layer_input") if fields.get("hidden_size_per_layer_input") else 0
    )
    if input_size and fields.count("vocab_size_per_layer_input", 262144) != fields.count("vocab_size"):
        raise fields.unsupported("a vocab_size_per_layer_input other than vocab_size")
    return _gemma_4(fields, attentions, shared, widths, moe, input_size)


def _head_sizes(fields: Fields, index: int, window: int) -> dict[str, Any]:
    """Return how a layer's heads differ, which a config says either by layer or by kind of layer."""
    if fields.get("per_layer_config") is None:
        kv_heads = fields.get("num_global_key_value_heads") if fields.flag("attention_k_eq_v") else None
        changes = {"head_dim": fields.get("global_head_dim"), "num_key_value_heads": kv_heads}
        return {} if window else {key: value for key, value in changes.items() if value is not None}
    listed = fields.section("per_layer_config")
    key = next((key for key in listed.values if str(key).isdigit() and int(key) == index), None)
    changes = dict(listed.section(key).values) if key is not None else {}
    if others := changes.keys() - {"head_dim", "num_key_value_heads"}:
        raise fields.unsupported(f"{min(others):.40} in per_layer_config")
    return changes


def _gemma_4(
    fields: Fields,
    attentions: Sequence[AttentionConfig],
    shared_layers: int,
    widths: Sequence[int],
    moe: MoeConfig | None,
    input_size: int,
) -> list[LayerSpec]:
    """Return the layers. The last few read the KV of the last one before them that has the same attention."""
    owners = {
        attention: index
        for index, attention in enumerate(attentions[: max(len(attentions) - shared_layers, 0)])
    }
    layers = []
    for index, (attention, width) in enumerate(zip(attentions, widths, strict=True)):
        kv_layer = None
        if index >= len(attentions) - shared_layers:
            if attention not in owners:
                raise fields.unsupported("a layer that shares KV with no layer like it")
            kv_layer = owners[attention]
        mixer = replace(attention, scale=1.0, qk_norm=True, value_norm=True, kv_layer=kv_layer)
        mlp = (
            replace(moe, shared_width=width, shared="apart", activation=GELU)
            if moe
            else MlpConfig(width, activation=GELU)
        )
        layers.append(LayerSpec(mixer, mlp, output_norms=True, input_size=input_size, output_scalar=True))
    return layers


def from_gguf(source: "GgufConfig") -> ModelConfig:
    """Read the settings by llama.cpp's names, or else by those that Ollama's converter gave them."""
    windows = source.windows(count := source.count_layers(), _PERIOD)
    full = source.rope(source.optional_number("rope.global.freq_base") or _FULL_THETA)
    sliding = RopeConfig(
        source.optional_number("rope.freq_base_swa", "rope.local.freq_base") or _SLIDING_THETA
    )
    logit_cap = source.optional_number("final_logit_softcapping")
    if source.architecture == "gemma4":
        layers = _gguf_gemma_4(source, windows, full, sliding)
        return _finished(source.model("gemma4", layers, _RULES), logit_cap)
    if (
        source.context_tokens >= _SCALED_CONTEXT_TOKENS
        and source.get("rope.scaling.factor") is None
        and _is_ollamas(source)
    ):
        full = RopeConfig(full.theta, "linear", {"factor": _SCALING_FACTOR})
    if count == _LAYERS_OF_1B and _is_ollamas(source):  # its converter made up a cap that the model lacks
        logit_cap = None
    attention = replace(source.attention(has_windows=True), qk_norm=True)
    if count == _LAYERS_OF_27B:
        attention = replace(
            attention, scale=(source.count("embedding_length") / attention.query_heads) ** -0.5
        )
    mlp = replace(source.mlp(), activation=GELU)
    layers = [
        LayerSpec(
            replace(attention, rope=sliding if window else full, window_tokens=window), mlp, output_norms=True
        )
        for window in windows
    ]
    return _finished(source.model("gemma3", layers, _RULES, usual_eps=1e-6), logit_cap)


def _is_ollamas(source: "GgufConfig") -> bool:
    """Tell whether a Gemma 3 file has keys that only Ollama's converter writes, or lacks one it omits."""
    own = (
        source.key("mm.tokens_per_image"),
        source.key("rope.global.freq_base"),
        "tokenizer.ggml.add_padding_token",
    )
    return any(source.fields.get(key) is not None for key in own) or not source.get(
        "attention.layer_norm_rms_epsilon"
    )


def _gguf_gemma_4(
    source: "GgufConfig", windows: Sequence[int], full: RopeConfig, sliding: RopeConfig
) -> list[LayerSpec]:
    """The file's RoPE divisors stop the pairs that do not turn."""
    fields, count, heads = source.fields, len(windows), source.count("attention.head_count")
    source.tensor("rope_freqs.weight")
    attentions = []
    for window, kv_heads in zip(windows, source.by_layer("attention.head_count_kv", count), strict=True):
        kind = "_swa" if window else ""
        size = source.count(f"attention.key_length{kind}")
        if heads % kv_heads or size % 2:
            raise fields.invalid(
                source.key("attention.head_count_kv"), f"a divisor of the {heads} heads, of an even size"
            )
        if any(
            source.get(f"{name}{kind}", size) != size
            for name in ("attention.value_length", "rope.dimension_count")
        ):
            raise fields.unsupported("a value size or a rotated size other than the key size")
        # The first layer of each kind always has keys of its own.
        value_is_key = f"blk.{windows.index(window)}.attn_v.weight" not in source.tensors
        attentions.append(
            AttentionConfig(
                heads,
                kv_heads,
                size,
                sliding if window else full,
                window_tokens=window,
                value_is_key=value_is_key,
            )
        )
    layers = _gemma_4(
        fields,
        attentions,
        int(source.optional_number("attention.shared_kv_layers") or 0),
        source.by_layer("feed_forward_length", count),
        source.moe() if source.get("expert_count") else None,
        int(source.optional_number("embedding_length_per_layer_input") or 0),
    )
    return [
        replace(layer, output_scalar=f"blk.{index}.layer_output_scale.weight" in source.tensors)
        for index, layer in enumerate(layers)
    ]


FAMILY = Family(
    model_types=tuple(f"{name}{part}" for name in _DEFAULTS for part in ("", "_text")),
    from_json=from_json,
    gguf_architectures=("gemma3", "gemma4"),
    from_gguf=from_gguf,
)
