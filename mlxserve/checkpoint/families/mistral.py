"""Describes Mistral, Ministral 3, and the language model of Mistral 3, which is either of the two.

They are Llama's architecture without biases. Ministral 3 also scales its queries by their position. A model
with a sliding window goes to the compat runner. llama.cpp converts plain Mistral to its `llama` architecture.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mlxserve.checkpoint.config import ModelConfig, TensorRules
from mlxserve.checkpoint.families.family import Family
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.json_config import JsonConfig
from mlxserve.checkpoint.layer_spec import LayerSpec, QueryScaling, RopeConfig

if TYPE_CHECKING:
    from mlxserve.checkpoint.gguf.config import GgufConfig

_TIED = "tie_word_embeddings"
_BETA, _TRAINED_TOKENS = "llama_4_scaling_beta", "original_max_position_embeddings"
# What transformers takes for a key that is left out, where that differs from Llama. A null is not left out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    "ministral3": {
        "num_key_value_heads": 8,
        "max_position_embeddings": 262144,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
    },
}
# An activation scale is for kernels that round their inputs to FP8, which ours do not.
_UNUSED = re.compile(r"(^|\.)(vision_tower|multi_modal_projector)\.|\.activation_scale$")
_RULES = TensorRules(unused=_UNUSED, gguf_interleaves_rope=True)


def from_json(values: Mapping[str, Any], origin: str) -> ModelConfig:
    outer, text_values = Fields(values, origin), values
    if values["model_type"] == "mistral3":
        if not outer.section("text_config").values:
            raise outer.unsupported("a mistral3 model without text_config")
        text_values = {
            "model_type": "mistral",
            "vocab_size": values.get("vocab_size"),
            **values["text_config"],
        }
        # Either level may tie them, and transformers does by default. A head among the weights still counts.
        is_tied = outer.section("text_config").get(_TIED, _TIED not in values) or values.get(_TIED, False)
        values = {**values, _TIED: is_tied}
    if (decoder := str(text_values["model_type"])) not in _DEFAULTS:
        raise outer.unsupported(f"the language model {decoder!r:.100}")
    source = JsonConfig(values, origin, {**_DEFAULTS[decoder], **text_values})
    fields, attention = source.fields, source.attention()
    context_tokens = fields.count("max_position_embeddings")
    if (window := fields.get("sliding_window")) and (not isinstance(window, int) or window < context_tokens):
        raise fields.unsupported("sliding-window attention")
    if attention.qkv_bias or fields.flag("mlp_bias"):
        raise fields.unsupported("a Mistral model with biases")
    attention = replace(attention, query_scaling=_json_scaling(fields, decoder, attention.rope))
    layers = [LayerSpec(attention, source.mlp())] * source.layer_count
    return source.model(values["model_type"], layers, _RULES)


def _json_scaling(fields: Fields, decoder: str, rope: RopeConfig) -> QueryScaling | None:
    sections = {**fields.section("rope_parameters").values, **fields.section("rope_scaling").values}
    settings = Fields({**sections, **rope.parameters}, fields.origin)
    if decoder == "ministral3" and not sections:  # transformers would make up a YaRN of its own
        raise fields.unsupported("a ministral3 model without rope_parameters")
    if not settings.get(_BETA):
        return None
    if decoder != "ministral3":
        raise fields.unsupported(f"{_BETA} in a {decoder} model")
    return QueryScaling(settings.number(_BETA), settings.count(_TRAINED_TOKENS))


def from_gguf(source: "GgufConfig") -> ModelConfig:
    """Read the settings by llama.cpp's names, or else by those that Ollama's converter gave them."""
    attention = source.attention()
    if attention.rope.kind == "yarn":
        attention = replace(attention, rope=_gguf_yarn(source, attention.rope))
    if beta := source.optional_number("attention.temperature_scale", "rope.scaling_beta"):
        trained_tokens = source.count("rope.scaling.original_context_length", source.context_tokens)
        attention = replace(attention, query_scaling=QueryScaling(beta, trained_tokens))
    return source.model("mistral3", [LayerSpec(attention, source.mlp())] * source.count_layers(), _RULES)


def _gguf_yarn(source: "GgufConfig", rope: RopeConfig) -> RopeConfig:
    parameters = dict(rope.parameters)
    for name in ("beta_fast", "beta_slow"):
        if turns := source.optional_number(f"rope.scaling.yarn_{name}", f"rope.scaling.{name}"):
            parameters[name] = turns

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(parameters["factor"], 1))

    # YaRN's usual gain, gain(1), gives way to this ratio, which is 1 in the published models.
    if all_dim := source.optional_number("rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim"):
        ratio = gain(source.optional_number("rope.scaling.mscale") or 1) / gain(all_dim)
        parameters["attention_factor"] *= ratio / gain(1)
    return replace(rope, parameters=parameters)


FAMILY = Family(
    model_types=("mistral", "ministral3", "mistral3"),
    from_json=from_json,
    gguf_architectures=("mistral3",),
    from_gguf=from_gguf,
    # Ollama's converter does not name the pre-tokenizer, and all these models have the same one.
    pre_tokenizers={"default": "tekken"},
)
