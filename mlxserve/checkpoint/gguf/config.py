"""Reads the settings in GGUF metadata that families have in common, as llama.cpp reads them.

Some are not in the metadata, and follow from which tensors there are.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.config import ModelConfig, TensorRules, only_a_head, require_full_attention
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.gguf.header import Array, damaged
from mlxserve.checkpoint.gguf.names import is_known_tensor
from mlxserve.checkpoint.gguf.vocabulary import read_list
from mlxserve.checkpoint.layer_spec import AttentionConfig, LayerSpec, MlpConfig, MoeConfig, RopeConfig
from mlxserve.core.errors import UserError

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
_UNSUPPORTED_TENSORS = {
    "rope_factors_": "RoPE scaling of type 'longrope'",
    "cls.output.": "a reranking or classifying head",
}


class Heads(NamedTuple):
    """Gives the numbers of query and KV heads, and their size."""

    query: int
    kv: int
    size: int


def read_architecture(fields: Fields, known: Collection[str]) -> str:
    """Return GGUF's name for the architecture, which begins the keys of its settings."""
    for key in ("general.type", "general.architecture"):
        if what := _NOT_MODELS.get(fields.text(key, "")):
            raise UserError(
                f"{fields.origin} is {what}, not a language model. Give the model's own GGUF file."
            )
    if (architecture := fields.text("general.architecture")) not in known:
        raise fields.unsupported(
            f"the architecture {architecture!r:.100}",
            f"Choose a model of one of these: {', '.join(known)}.",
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


class GgufConfig:
    """Gives a family the usual parts of a layer, which it then changes with `dataclasses.replace`.

    Its methods take a setting's name without the architecture that begins it.
    """

    def __init__(self, fields: Fields, architecture: str, tensors: Mapping[str, TensorEntry]) -> None:
        """`tensors` are in the standard layout."""
        self.fields, self.architecture, self.tensors = fields, architecture, tensors
        self.context_tokens = self.count("context_length")
        self._refuse_missing_features()

    def key(self, name: str) -> str:
        return f"{self.architecture}.{name}"

    def get(self, name: str, default: object = None) -> Any:
        return self.fields.get(self.key(name), default)

    def count(self, name: str, default: int | None = None) -> int:
        return self.fields.count(self.key(name), default)

    def optional_number(self, *names: str) -> float | None:
        """Return the first of these settings that is there. Converters write zero for one that is not."""
        return next((self.fields.number(self.key(name)) for name in names if self.get(name)), None)

    def tensor(self, name: str) -> TensorEntry:
        if name not in self.tensors:
            raise UserError(f"{self.fields.origin} has no tensor {name}. Download a complete model.")
        return self.tensors[name]

    def count_layers(self, may_have_predictors: bool = False) -> int:
        """Count the decoder's layers, without those that predict further tokens.

        Converters disagree on whether `block_count` includes the latter, and may count ones they left out.
        """
        present = {name.split(".")[1] for name in self.tensors if name.startswith("blk.")}
        predictors = 0
        if may_have_predictors and self.get("nextn_predict_layers"):
            predictors = self.count("nextn_predict_layers")
            present -= {name.split(".")[1] for name in self.tensors if ".nextn." in name}
            if not present:
                raise only_a_head(self.fields.origin)
        if self.count("block_count") not in (len(present), len(present) + predictors) or not present:
            raise self.fields.invalid(self.key("block_count"), f"the {len(present)} layers that have tensors")
        return len(present)

    def by_layer(self, name: str, layers: int) -> list[int]:
        """Return a size that is given once, or for each layer."""
        if not isinstance(self.get(name), Array):
            return [self.count(name)] * layers
        if min(sizes := read_list(self.fields, self.key(name), int, layers)) < 1:
            raise self.fields.invalid(self.key(name), "positive for every layer")
        return sizes

    def windows(self, layers: int, usual_period: int) -> list[int]:
        """Return each layer's sliding window, or 0. A file lists the layers with one, or their period."""
        if not self.get("attention.sliding_window"):
            return [0] * layers
        window, pattern = self.count("attention.sliding_window"), "attention.sliding_window_pattern"
        if isinstance(self.get(pattern), Array):
            return [window * has_one for has_one in read_list(self.fields, self.key(pattern), bool, layers)]
        return [window * ((index + 1) % self.count(pattern, usual_period) > 0) for index in range(layers)]

    def attention(
        self, may_rotate_part: bool = False, has_windows: bool = False, usual_scaling: str = "linear"
    ) -> AttentionConfig:
        query_heads, kv_heads, head_size = read_heads(self.fields, self.architecture)
        window = "attention.sliding_window"
        if not has_windows and self.get(window) and self.count(window) < self.context_tokens:
            raise self.fields.unsupported("sliding-window attention")
        if self.get("attention.value_length", 0) not in (0, head_size):
            raise self.fields.unsupported("a value size other than the key size")
        if not may_rotate_part and self.get("rope.dimension_count", head_size) != head_size:
            raise self.fields.unsupported("partial rotary embedding")
        return AttentionConfig(
            query_heads,
            kv_heads,
            head_size,
            self.rope(usual_scaling=usual_scaling),
            unrotated_size=head_size - self.count("rope.dimension_count", head_size),
            qkv_bias="blk.0.attn_q.bias" in self.tensors,
            output_bias="blk.0.attn_output.bias" in self.tensors,
        )

    def mlp(self) -> MlpConfig:
        if self.get("expert_count"):
            raise self.fields.unsupported(f"a {self.architecture} model with experts")
        return MlpConfig(self.count("feed_forward_length"), bias="blk.0.ffn_up.bias" in self.tensors)

    def moe(self, width_name: str = "expert_feed_forward_length", obeys_scale: bool = False) -> MoeConfig:
        if not obeys_scale and self.get("expert_weights_scale", 0) not in (0, 1):
            raise self.fields.unsupported("scaling the experts' weights")
        experts = self.count("expert_count")
        if (top_k := self.count("expert_used_count")) > experts:
            raise self.fields.invalid(self.key("expert_used_count"), f"at most the {experts} experts")
        if self.get(width_name):
            return MoeConfig(experts, top_k, self.count(width_name), normalize=True)
        return MoeConfig(experts, top_k, self.tensor("blk.0.ffn_down_exps.weight").shape[-1], normalize=True)

    def model(
        self, model_type: str, layers: Iterable[LayerSpec], rules: TensorRules, usual_eps: float | None = None
    ) -> ModelConfig:
        """Return the model that has these layers, once its tensors are seen to agree."""
        config = ModelConfig(
            model_type=model_type,
            vocab_size=self.tensor(_EMBEDDING).shape[0],
            hidden_size=self.count("embedding_length"),
            layers=tuple(layers),
            max_position_embeddings=self.context_tokens,
            rms_norm_eps=self.fields.number(self.key("attention.layer_norm_rms_epsilon"), usual_eps),
            tie_word_embeddings="output.weight" not in self.tensors,
            tensor_rules=rules,
        )
        require_full_attention(config, self.fields)
        self._check_sizes(config)
        self._refuse_unknown_tensors(config)
        return config

    def _refuse_missing_features(self) -> None:
        needs = {"an embedding model whose attention is not causal": self.get("attention.causal") is False}
        for part, what in _UNSUPPORTED_TENSORS.items():
            needs[what] = any(part in name for name in self.tensors)
        for what, needed in needs.items():
            if needed:
                raise self.fields.unsupported(what)

    def _refuse_unknown_tensors(self, config: ModelConfig) -> None:
        """Refuse now what the loader would refuse only after a download."""
        has_shared_expert = any(moe.shared_width for moe in config.moes)
        for name in self.tensors:
            module, _, part = name.rpartition(".")
            if name == ROPE_DIVISORS or config.is_unused(name):
                continue
            if "_shexp." in name and not has_shared_expert:
                raise self.fields.unsupported("a shared expert")
            if (
                part == "scale"
                and (weight := self.tensors.get(f"{module}.weight"))
                and weight.dtype == "NVFP4"
            ):
                continue
            if not is_known_tensor(name, config.tensor_rules):
                raise self.fields.unsupported(f"a {config.model_type} model with the tensor {name:.100}")

    def _check_sizes(self, config: ModelConfig) -> None:
        """Tie every size in the config to a tensor in the file, so that none can ask for absurd memory."""
        shapes: dict[str, tuple[int, ...]] = {_EMBEDDING: (config.vocab_size, config.hidden_size)}
        for layer in dict.fromkeys(config.layers):
            for module, shape in _telling_shapes(layer, config.hidden_size).items():
                shapes[f"blk.{config.layers.index(layer)}.{module}.weight"] = shape
        for name, shape in shapes.items():
            if (entry := self.tensor(name)).shape != shape:
                raise damaged(
                    entry.path, f"tensor {name} has the shape {entry.shape}, and should have {shape}"
                )

    def rope(self, usual_theta: float = 10000.0, usual_scaling: str = "linear") -> RopeConfig:
        fields, scaling = self.fields, self.key("rope.scaling")
        theta = fields.number(self.key("rope.freq_base"), usual_theta)
        if theta <= 1:
            raise fields.invalid(self.key("rope.freq_base"), "more than 1")
        # A factor without a type is linear, and early files keep it under another key. For a model without
        # scaling, Ollama's converter may write the type of its config, which is empty or "default".
        kind = fields.text(f"{scaling}.type", usual_scaling)
        if kind not in ("", "default", "none", "linear", "yarn"):
            raise fields.unsupported(f"RoPE scaling of type {kind!r:.100}")
        factor = self.optional_number("rope.scaling.factor", "rope.scale_linear") or 1.0
        if kind in ("", "default") and factor != 1:
            raise fields.unsupported(f"a RoPE scaling factor of {factor:g} with the type {kind!r}")
        gain = fields.number(f"{scaling}.attn_factor", 1.0)
        if kind == "yarn":
            # The yarn_* keys are a family's own matter, since llama.cpp reads them for only a few.
            parameters = {
                "factor": factor,
                "original_max_position_embeddings": self.count(
                    "rope.scaling.original_context_length", self.context_tokens
                ),
                "attention_factor": gain * (1 + 0.1 * math.log(max(factor, 1))),
            }
            return RopeConfig(theta, kind, parameters)
        if gain != 1:
            raise fields.unsupported(f"{scaling}.attn_factor without YaRN")
        if kind != "linear" or factor == 1:
            return RopeConfig(theta)
        return RopeConfig(theta, kind, {"factor": factor})


def _telling_shapes(layer: LayerSpec, hidden: int) -> dict[str, tuple[int, ...]]:
    """Return the shapes of a few modules that between them hold every size of a layer."""
    mixer, mlp = layer.mixer, layer.mlp
    shapes: dict[str, tuple[int, ...]]
    if isinstance(mixer, AttentionConfig) and (latent := mixer.latent):
        heads, rank = mixer.query_heads, latent.query_rank
        shapes = {
            "attn_q_b" if rank else "attn_q": (
                heads * (latent.plain_size + mixer.rotary_size),
                rank or hidden,
            ),
            "attn_kv_a_mqa": (mixer.head_size, hidden),
            "attn_output": (hidden, heads * latent.value_size),
        }
    elif isinstance(mixer, AttentionConfig):
        shapes = {"attn_q": ((1 + mixer.output_gate) * mixer.query_size, hidden)}
        if mixer.kv_layer is None:
            shapes["attn_k"] = (mixer.kv_size, hidden)
    else:
        shapes = {"ssm_conv1d": (mixer.channels, mixer.taps), "ssm_out": (hidden, mixer.values)}
    if layer.input_size:
        shapes["inp_gate"] = (layer.input_size, hidden)
    if isinstance(mlp, MoeConfig):
        return shapes | {"ffn_down_exps": (mlp.experts, hidden, mlp.width)}
    return shapes | {"ffn_down": (hidden, mlp.width)}


def read_divisors(entry: TensorEntry, head_size: int) -> tuple[float, ...]:
    pairs = head_size // 2
    if (entry.dtype, entry.shape) == ("F32", (pairs,)):
        divisors = np.fromfile(entry.path, "<f4", pairs, offset=entry.offset_bytes).tolist()
        if all(0 < divisor < math.inf for divisor in divisors):
            return tuple(divisors)
    raise damaged(entry.path, f"tensor {ROPE_DIVISORS} should be {pairs} positive F32 numbers")
