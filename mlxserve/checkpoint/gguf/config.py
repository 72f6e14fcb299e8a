"""A model's architecture, from GGUF metadata and from which tensors there are, as llama.cpp reads them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.config import ModelConfig, MoeConfig, Multipliers, RopeConfig
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.gguf.header import Array, damaged
from mlxserve.checkpoint.gguf.hybrid import read_hybrid
from mlxserve.checkpoint.gguf.names import is_known_tensor
from mlxserve.checkpoint.gguf.vocabulary import read_list
from mlxserve.checkpoint.hybrid import HYBRID_TYPES, is_skipped
from mlxserve.core.errors import UserError

_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "granitemoe": "granitemoe",
    "qwen3next": "qwen3_next",
    "qwen35": "qwen3_5",
    "qwen35moe": "qwen3_5_moe",
}
_WITH_EXPERTS = ("qwen3moe", "granitemoe", "qwen3next", "qwen35moe")
ROPE_DIVISORS = "rope_freqs.weight"
_EMBEDDING = "token_embd.weight"
_NOT_MODELS = {
    "mmproj": "a vision or audio projector (mmproj)",
    "projector": "a vision or audio projector (mmproj)",
    "clip": "a vision or audio projector (mmproj)",
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix",
    "controlvector": "a control vector",
}
# Part of a tensor's name: what a model that has it needs.
_HYBRID_TENSORS = {"_shexp.": "a shared expert"}
_UNSUPPORTED_TENSORS = {
    "rope_factors_": "RoPE scaling of type 'longrope'",
    "cls.output.": "a reranking or classifying head",
}

Tensors = Mapping[str, TensorEntry]


class Heads(NamedTuple):
    query: int
    kv: int
    size: int


def read_architecture(fields: Fields) -> str:
    """GGUF's name for the architecture, which begins the keys of its settings."""
    for key in ("general.type", "general.architecture"):
        if what := _NOT_MODELS.get(fields.text(key, "")):
            raise UserError(
                f"{fields.origin} is {what}, not a language model. Give the model's own GGUF file."
            )
    if (architecture := fields.text("general.architecture")) not in _MODEL_TYPES:
        raise fields.unsupported(
            f"the architecture {architecture!r:.100}",
            f"Choose a model of one of these: {', '.join(_MODEL_TYPES)}.",
        )
    return architecture


def read_heads(fields: Fields, arch: str) -> Heads:
    query_heads = fields.count(f"{arch}.attention.head_count")
    kv_heads = _read_kv_heads(fields, key := f"{arch}.attention.head_count_kv", query_heads)
    if query_heads % kv_heads:
        raise fields.invalid(key, f"a divisor of the {query_heads} attention heads")
    usual_size = fields.count(f"{arch}.embedding_length") // query_heads
    head_size = _size(fields, key := f"{arch}.attention.key_length", usual_size)
    if head_size % 2:
        raise fields.invalid(key, "even")
    return Heads(query_heads, kv_heads, head_size)


def _read_kv_heads(fields: Fields, key: str, query_heads: int) -> int:
    """Ollama gives a count for each layer, which is zero where the layer is recurrent."""
    if not isinstance(fields.get(key), Array):
        return _size(fields, key, query_heads)
    counts = set(read_list(fields, key, int)) - {0}
    if len(counts) > 1:
        raise fields.unsupported("a model whose layers have different numbers of KV heads")
    if min(counts, default=0) < 1:
        raise fields.invalid(key, "positive for the layers that attend")
    return int(counts.pop())


def _size(fields: Fields, key: str, default: int | None) -> int:
    """Ollama's converter writes zero for a size that the model's config leaves out."""
    return default if default and fields.get(key) == 0 else fields.count(key, default)


def read_config(fields: Fields, arch: str, tensors: Tensors) -> ModelConfig:
    """`tensors` are in the standard layout."""
    hidden_size = fields.count(f"{arch}.embedding_length")
    query_heads, kv_heads, head_size = read_heads(fields, arch)
    context_tokens = fields.count(f"{arch}.context_length")
    _refuse_missing_features(fields, arch, tensors, head_size, context_tokens)
    moe, layers = _read_moe(fields, arch, tensors), _count_layers(fields, arch, tensors)
    config = ModelConfig(
        model_type=_MODEL_TYPES[arch],
        vocab_size=_tensor(fields, tensors, _EMBEDDING).shape[0],
        hidden_size=hidden_size,
        intermediate_size=_size(fields, f"{arch}.feed_forward_length", moe.width if moe else None),
        layers=layers,
        query_heads=query_heads,
        kv_heads=kv_heads,
        head_size=head_size,
        max_position_embeddings=context_tokens,
        rms_norm_eps=fields.number(f"{arch}.attention.layer_norm_rms_epsilon"),
        rope=_read_rope(fields, arch, context_tokens),
        tie_word_embeddings="output.weight" not in tensors,
        qk_norm=arch.startswith("qwen3"),
        qkv_bias="blk.0.attn_q.bias" in tensors,
        output_bias="blk.0.attn_output.bias" in tensors,
        mlp_bias="blk.0.ffn_up.bias" in tensors,
        moe=moe,
        multipliers=_read_multipliers(fields) if arch == "granitemoe" else Multipliers(),
        hybrid=read_hybrid(fields, arch, tensors, layers, head_size) if _is_hybrid(arch) else None,
    )
    _check_sizes(fields, config, tensors)
    _refuse_unknown_tensors(fields, config, tensors)
    return config


def _is_hybrid(arch: str) -> bool:
    return _MODEL_TYPES[arch] in HYBRID_TYPES


def _refuse_missing_features(
    fields: Fields, arch: str, tensors: Tensors, head_size: int, context_tokens: int
) -> None:
    def setting(key: str, default: object = None) -> object:
        return fields.get(f"{arch}.{key}", default)

    window = f"{arch}.attention.sliding_window"
    needs = {
        f"a {arch} model with experts": arch not in _WITH_EXPERTS and setting("expert_count"),
        "sliding-window attention": fields.get(window) and fields.count(window) < context_tokens,
        "partial rotary embedding": not _is_hybrid(arch)
        and setting("rope.dimension_count", head_size) != head_size,
        "a value size other than the key size": setting("attention.value_length", 0) not in (0, head_size),
        "an embedding model whose attention is not causal": setting("attention.causal") is False,
        # llama.cpp reads this key as Granite's switch for RoPE.
        "a Granite model without RoPE": arch == "granitemoe" and setting("rope.scaling.finetuned") is False,
        "scaling the experts' weights": setting("expert_weights_scale", 0) not in (0, 1),
    }
    unsupported = _UNSUPPORTED_TENSORS if _is_hybrid(arch) else _HYBRID_TENSORS | _UNSUPPORTED_TENSORS
    needs |= {what: any(part in name for name in tensors) for part, what in unsupported.items()}
    for what, needed in needs.items():
        if needed:
            raise fields.unsupported(what)


def _tensor(fields: Fields, tensors: Tensors, name: str) -> TensorEntry:
    if name not in tensors:
        raise UserError(f"{fields.origin} has no tensor {name}. Download a complete model.")
    return tensors[name]


def _count_layers(fields: Fields, arch: str, tensors: Tensors) -> int:
    """Counts the decoder's layers, without those that predict further tokens.

    Converters disagree on whether `block_count` includes the latter, and may count them but leave them out.
    """
    present = {name.split(".")[1] for name in tensors if name.startswith("blk.")}
    predictors, key = 0, f"{arch}.nextn_predict_layers"
    if _is_hybrid(arch) and fields.get(key):
        predictors = fields.count(key)
        present -= {name.split(".")[1] for name in tensors if ".nextn." in name}
    if fields.count(f"{arch}.block_count") not in (len(present), len(present) + predictors) or not present:
        raise fields.invalid(f"{arch}.block_count", f"the {len(present)} layers that have tensors")
    return len(present)


def _refuse_unknown_tensors(fields: Fields, config: ModelConfig, tensors: Tensors) -> None:
    """The loader would refuse them too, but only after a download."""
    is_hybrid = config.hybrid is not None
    for name in tensors:
        module, _, part = name.rpartition(".")
        if name == ROPE_DIVISORS or (is_hybrid and is_skipped(name, config.layers)):
            continue
        if part == "scale" and (weight := tensors.get(f"{module}.weight")) and weight.dtype == "NVFP4":
            continue
        if not is_known_tensor(name, is_hybrid):
            raise fields.unsupported(f"a {config.model_type} model with the tensor {name:.100}")


def _check_sizes(fields: Fields, config: ModelConfig, tensors: Tensors) -> None:
    """Ties every size in the config to a tensor in the file, so that none can ask for absurd memory."""
    hidden, moe, hybrid = config.hidden_size, config.moe, config.hybrid
    attending = next(layer for layer in range(config.layers) if config.cache_kind(layer) == "pages")
    query_size = config.query_heads * config.head_size
    shapes: dict[str, tuple[int, ...]] = {
        _EMBEDDING: (config.vocab_size, hidden),
        f"blk.{attending}.attn_q.weight": (2 * query_size if hybrid else query_size, hidden),
        f"blk.{attending}.attn_k.weight": (config.kv_heads * config.head_size, hidden),
    }
    if hybrid:
        recurrent = f"blk.{min(hybrid.recurrent_layers)}"
        shapes[f"{recurrent}.ssm_conv1d.weight"] = (hybrid.shape.channels, hybrid.shape.taps)
        shapes[f"{recurrent}.ssm_out.weight"] = (hidden, hybrid.shape.values)
    if moe:
        shapes["blk.0.ffn_down_exps.weight"] = (moe.experts, hidden, moe.width)
    else:
        shapes["blk.0.ffn_down.weight"] = (hidden, config.intermediate_size)
    for name, shape in shapes.items():
        if (entry := _tensor(fields, tensors, name)).shape != shape:
            raise damaged(entry.path, f"tensor {name} has the shape {entry.shape}, and should have {shape}")


def _read_moe(fields: Fields, arch: str, tensors: Tensors) -> MoeConfig | None:
    if arch not in _WITH_EXPERTS:
        return None
    experts = fields.count(f"{arch}.expert_count")
    if (top_k := fields.count(f"{arch}.expert_used_count")) > experts:
        raise fields.invalid(f"{arch}.expert_used_count", f"at most the {experts} experts")
    if arch == "granitemoe":
        width = fields.count(f"{arch}.feed_forward_length")
    elif fields.get(f"{arch}.expert_feed_forward_length"):
        width = fields.count(f"{arch}.expert_feed_forward_length")
    else:
        width = _tensor(fields, tensors, "blk.0.ffn_down_exps.weight").shape[-1]
    shared_width = _tensor(fields, tensors, "blk.0.ffn_up_shexp.weight").shape[0] if _is_hybrid(arch) else 0
    # Only Ollama's converter records this choice of Qwen3's. llama.cpp always normalises.
    normalize = fields.flag("qwen3moe.norm_top_k_prob", True)
    return MoeConfig(experts, top_k, width, normalize, shared_width=shared_width)


def _read_multipliers(fields: Fields) -> Multipliers:
    def scale(key: str) -> float | None:
        """Zero stands for no scaling."""
        return fields.number(f"granitemoe.{key}") if fields.get(f"granitemoe.{key}") else None

    return Multipliers(
        embedding=scale("embedding_scale") or 1.0,
        residual=scale("residual_scale") or 1.0,
        logits=1 / (scale("logit_scale") or 1.0),
        attention=scale("attention.scale"),
    )


def _read_rope(fields: Fields, arch: str, context_tokens: int) -> RopeConfig:
    theta = fields.number(f"{arch}.rope.freq_base", 10000.0)
    if theta <= 1:
        raise fields.invalid(f"{arch}.rope.freq_base", "more than 1")
    scaling = f"{arch}.rope.scaling"
    # A factor without a type is linear, and early files keep it under another key.
    kind = fields.text(f"{scaling}.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise fields.unsupported(f"RoPE scaling of type {kind!r:.100}")
    factor_keys = (f"{scaling}.factor", f"{arch}.rope.scale_linear")
    factor = next((fields.number(key) for key in factor_keys if fields.get(key)), 1.0)
    gain = fields.number(f"{scaling}.attn_factor", 1.0)
    if kind == "yarn":
        # The yarn_* keys are left alone, as llama.cpp leaves them for these architectures.
        parameters = {
            "factor": factor,
            "original_max_position_embeddings": fields.count(
                f"{scaling}.original_context_length", context_tokens
            ),
            "attention_factor": gain * (1 + 0.1 * math.log(max(factor, 1))),
        }
        return RopeConfig(theta, kind, parameters)
    if gain != 1:
        raise fields.unsupported(f"{scaling}.attn_factor without YaRN")
    if kind == "none" or factor == 1:
        return RopeConfig(theta)
    return RopeConfig(theta, kind, {"factor": factor})


def read_divisors(entry: TensorEntry, head_size: int) -> tuple[float, ...]:
    pairs = head_size // 2
    if (entry.dtype, entry.shape) == ("F32", (pairs,)):
        divisors = np.fromfile(entry.path, "<f4", pairs, offset=entry.offset_bytes).tolist()
        if all(0 < divisor < math.inf for divisor in divisors):
            return tuple(divisors)
    raise damaged(entry.path, f"tensor {ROPE_DIVISORS} should be {pairs} positive F32 numbers")
