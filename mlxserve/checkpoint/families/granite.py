"""Describes GraniteMoE, which scales its embeddings, scores, residuals and logits by constants."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mlxserve.checkpoint.config import ModelConfig, TensorRules
from mlxserve.checkpoint.families.family import ROPE_OPTIONS, Family
from mlxserve.checkpoint.json_config import JsonConfig
from mlxserve.checkpoint.layer_spec import LayerSpec

if TYPE_CHECKING:
    from mlxserve.checkpoint.gguf.config import GgufConfig


def _safetensors_name(module: str, stored: Container[str]) -> str:
    module = module.replace(".mlp.", ".block_sparse_moe.")
    if not module.endswith(".gate"):
        return module
    router = module.removesuffix("gate") + "router"
    return router if f"{router}.weight" in stored else f"{router}.layer"


_RULES = TensorRules(safetensors_name=_safetensors_name, gguf_interleaves_rope=True)


def from_json(values: Mapping[str, Any], origin: str) -> ModelConfig:
    source = JsonConfig(values, origin)
    fields = source.fields
    layer = LayerSpec(
        replace(source.attention(), scale=fields.number("attention_multiplier", 1.0)),
        source.moe("intermediate_size", normalize=True),
        residual_multiplier=fields.number("residual_multiplier", 1.0),
    )
    return replace(
        source.model("granitemoe", [layer] * source.layer_count, _RULES),
        embedding_multiplier=fields.number("embedding_multiplier", 1.0),
        logits_multiplier=1 / fields.number("logits_scaling", 1.0),
    )


def from_gguf(source: "GgufConfig") -> ModelConfig:
    # llama.cpp reads this key as Granite's switch for RoPE.
    if source.get("rope.scaling.finetuned") is False:
        raise source.fields.unsupported("a Granite model without RoPE")
    layer = LayerSpec(
        replace(source.attention(), scale=source.optional_number("attention.scale")),
        source.moe("feed_forward_length"),
        residual_multiplier=source.optional_number("residual_scale") or 1.0,
    )
    return replace(
        source.model("granitemoe", [layer] * source.count_layers(), _RULES),
        embedding_multiplier=source.optional_number("embedding_scale") or 1.0,
        logits_multiplier=1 / (source.optional_number("logit_scale") or 1.0),
    )


FAMILY = Family(
    model_types=("granitemoe",),
    from_json=from_json,
    gguf_architectures=("granitemoe",),
    from_gguf=from_gguf,
    compat_options={"granitemoe": ROPE_OPTIONS},
    # The converter cannot tell Granite 3.1's tokenizer from Refact's, but it does not split digits first.
    pre_tokenizers={"refact": "gpt-2"},
)
