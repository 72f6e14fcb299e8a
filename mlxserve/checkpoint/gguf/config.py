"""A model's architecture, from GGUF metadata and from which tensors there are, as llama.cpp reads them."""

import math
from collections.abc import Mapping

import numpy as np

from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.config import ModelConfig, MoeConfig, Multipliers, RopeConfig
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.gguf.header import damaged
from mlxserve.checkpoint.gguf.hybrid import read_hybrid
from mlxserve.checkpoint.hybrid import HYBRID_TYPES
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
_OTHER_POOLING = (1, 2, 4)  # mean, first token, rank. 3 is the last token, as in /v1/embeddings.
# Part of a tensor's name: what a model that has it needs.
_HYBRID_TENSORS = {"_shexp.": "a shared expert", "attn_qkv.": "a fused query, key and value tensor"}
_UNSUPPORTED_TENSORS = {
    "rope_factors_": "RoPE scaling of type 'longrope'",
    "cls.output.": "a reranking or classifying head",
}

Tensors = Mapping[str, TensorEntry]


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


def read_config(fields: Fields, arch: str, tensors: Tensors) -> ModelConfig:
    hidden_size = fields.count(f"{arch}.embedding_length")
    query_heads = fields.count(f"{arch}.attention.head_count")
    kv_heads = fields.count(f"{arch}.attention.head_count_kv", query_heads)
    if query_heads % kv_heads:
        raise fields.invalid(
            f"{arch}.attention.head_count_kv", f"a divisor of the {query_heads} attention heads"
        )
    head_size = fields.count(f"{arch}.attention.key_length", hidden_size // query_heads)
    if head_size % 2:
        raise fields.invalid(f"{arch}.attention.key_length", "even")
    context_tokens = fields.count(f"{arch}.context_length")
    _refuse_missing_features(fields, arch, tensors, head_size, context_tokens)
    moe, layers = _read_moe(fields, arch, tensors), _count_layers(fields, arch, tensors)
    config = ModelConfig(
        model_type=_MODEL_TYPES[arch],
        vocab_size=_tensor(fields, tensors, _EMBEDDING).shape[0],
        hidden_size=hidden_size,
        intermediate_size=fields.count(f"{arch}.feed_forward_length", moe.width if moe else None),
        layers=layers,
        query_heads=query_heads,
        kv_heads=kv_heads,
        head_size=head_size,
        max_position_embeddings=context_tokens,
        rms_norm_eps=fields.number(f"{arch}.attention.layer_norm_rms_epsilon"),
        rope=_read_rope(fields, arch, context_tokens, _read_divisors(tensors, head_size)),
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
        "a value size other than the key size": setting("attention.value_length", head_size) != head_size,
        "an embedding model that is not a causal one with last-token pooling": setting("pooling_type")
        in _OTHER_POOLING
        or setting("attention.causal") is False,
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
    present = len({name.split(".")[1] for name in tensors if name.startswith("blk.")})
    if (layers := fields.count(f"{arch}.block_count")) != present:
        raise fields.invalid(f"{arch}.block_count", f"the {present} layers that have tensors")
    # The layers that predict further tokens come last.
    predictors = f"{arch}.nextn_predict_layers"
    return layers - fields.count(predictors) if _is_hybrid(arch) and fields.get(predictors) else layers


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
        width = fields.count(f"{arch}.feed_forward_length") // top_k
    shared_width = _tensor(fields, tensors, "blk.0.ffn_up_shexp.weight").shape[0] if _is_hybrid(arch) else 0
    # The file does not say whether to normalise: llama.cpp always does, for these architectures.
    return MoeConfig(experts, top_k, width, normalize=True, shared_width=shared_width)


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


def _read_rope(fields: Fields, arch: str, context_tokens: int, divisors: tuple[float, ...]) -> RopeConfig:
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
        return RopeConfig(theta, kind, parameters, divisors)
    if gain != 1:
        raise fields.unsupported(f"{scaling}.attn_factor without YaRN")
    if kind == "none" or factor == 1:
        return RopeConfig(theta, divisors=divisors)
    return RopeConfig(theta, kind, {"factor": factor}, divisors)


def _read_divisors(tensors: Tensors, head_size: int) -> tuple[float, ...]:
    if (entry := tensors.get(ROPE_DIVISORS)) is None:
        return ()
    pairs = head_size // 2
    if (entry.dtype, entry.shape) == ("F32", (pairs,)):
        divisors = np.fromfile(entry.path, "<f4", pairs, offset=entry.offset_bytes).tolist()
        if all(0 < divisor < math.inf for divisor in divisors):
            return tuple(divisors)
    raise damaged(entry.path, f"tensor {ROPE_DIVISORS} should be {pairs} positive F32 numbers")
