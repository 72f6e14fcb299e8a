"""Describes the encoders that embed and rerank texts: BERT, RoBERTa, XLM-RoBERTa and nomic-bert."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.overrides import read_model_config
from mlxserve.checkpoint.quantization import REMEDY, read_method
from mlxserve.checkpoint.text.assets import TextAssets
from mlxserve.checkpoint.text.embedding import Embedding, read_embedding
from mlxserve.core.errors import UserError

EncoderActivation = Literal["gelu", "approximate_gelu", "swiglu"]

_ROBERTAS = ("roberta", "xlm-roberta", "camembert")
_NOMIC = "nomic_bert"
_ACTIVATIONS: dict[str, EncoderActivation] = {
    "gelu": "gelu",
    "gelu_new": "approximate_gelu",
    "gelu_pytorch_tanh": "approximate_gelu",
}
# Nomic's own configs have GPT-2's names, and transformers' class has BERT's.
_NOMIC_KEYS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_inner": "intermediate_size",
    "layer_norm_epsilon": "layer_norm_eps",
    "activation_function": "hidden_act",
}
# What else Nomic's class can be, each with the value of the models that we run.
_NOMIC_USUAL = {
    "causal": False,
    "prenorm": False,
    "use_rms_norm": False,
    "parallel_block": False,
    "moe_every_n_layers": 0,
    "rotary_emb_fraction": 1,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
}
_NOMIC_TRAINED_TOKENS = 2048
_OTHER_TASKS = re.compile(r"For(TokenClassification|QuestionAnswering|MultipleChoice|CausalLM)$")
_UNUSED = re.compile(r"(^|\.)(pooler|cls\.(predictions|seq_relationship)|lm_head)\.|_ids$|inv_freq$")


@dataclass(frozen=True)
class EncoderConfig:
    """Describes a stack of layers that norm after each block, and in which every token sees every other."""

    model_type: str
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    width: int
    positions: int
    """How many tokens the weights can take."""
    type_count: int
    eps: float
    activation: EncoderActivation
    embedding: Embedding
    rope_theta: float | None = None
    """Without this, a table has a row for each position."""
    first_position: int = 0
    """RoBERTa's table begins with rows that no text uses."""
    is_cross_encoder: bool = False
    """Whether a head turns the first token's state into a score."""

    @property
    def max_position_embeddings(self) -> int:
        """The longest input, which sentence-transformers' files may put below what the weights can take."""
        return min(self.positions, self.embedding.max_tokens or self.positions)

    @property
    def output_size(self) -> int:
        return 1 if self.is_cross_encoder else self.hidden_size


@dataclass(frozen=True)
class EncoderNames:
    """Says what a file calls the modules of an encoder. Those of a layer follow `layers` and its number."""

    tokens: str
    types: str
    positions: str
    embedding_norm: str
    layers: str
    qkv: tuple[str, ...]
    """One module for each of the three, or one for all."""
    out: str
    attention_norm: str
    up: tuple[str, ...]
    """With SwiGLU, the gate comes first."""
    down: str
    output_norm: str
    pooler: str
    classifier: str


@dataclass(frozen=True)
class EncoderCheckpoint:
    """Holds all that is known of an encoder before any weight is read."""

    path: Path
    config: EncoderConfig
    tensors: Mapping[str, TensorEntry]
    names: EncoderNames
    read_text: Callable[[], TextAssets]

    @functools.cached_property
    def text(self) -> TextAssets:
        """The engine never asks for this, since a multilingual tokenizer outweighs a small encoder."""
        text = replace(self.read_text(), generates=False, embedding=self.config.embedding)
        if text.vocab_size > self.config.vocab_size:
            raise UserError(
                f"{self.path}: the tokenizer has {text.vocab_size:,} tokens and the model only "
                f"{self.config.vocab_size:,}. Use the tokenizer that came with these weights."
            )
        return text


def is_unused(tensor: str) -> bool:
    """Tell whether a file may hold this tensor although the encoder does not ask for it."""
    return _UNUSED.search(tensor) is not None


def read_encoder_config(folder: Path, overrides: str | None = None) -> EncoderConfig | None:
    """Return the config of a folder, or None if it holds no encoder."""
    values, origin = read_model_config(folder, overrides)
    if (model_type := values.get("model_type")) not in ("bert", *_ROBERTAS, _NOMIC):
        return None
    if model_type == _NOMIC:
        values |= {ours: values[theirs] for theirs, ours in _NOMIC_KEYS.items() if values.get(theirs)}
    fields = Fields(values, origin)
    if method := read_method(fields)[0]:
        raise fields.unsupported(f"{method} quantisation", REMEDY)
    if fields.get("is_decoder"):
        raise fields.unsupported("an encoder that is used as a decoder (is_decoder)")
    is_cross_encoder = _is_cross_encoder(fields)
    hidden_size, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    if hidden_size % (2 * heads):
        raise fields.invalid("num_attention_heads", f"a divisor of half of the hidden size, {hidden_size}")
    config = EncoderConfig(
        model_type,
        fields.count("vocab_size"),
        hidden_size,
        fields.count("num_hidden_layers"),
        heads,
        fields.count("intermediate_size"),
        positions=fields.count(
            "max_position_embeddings", _NOMIC_TRAINED_TOKENS if model_type == _NOMIC else 512
        ),
        type_count=fields.count("type_vocab_size", 2),
        eps=fields.number("layer_norm_eps", 1e-12),
        activation="gelu",
        embedding=Embedding("cls", normalizes=False)
        if is_cross_encoder
        else read_embedding(folder, Embedding("mean"), knows_its_code=model_type == _NOMIC),
        is_cross_encoder=is_cross_encoder,
    )
    return _as_nomic(config, fields) if model_type == _NOMIC else _as_bert(config, fields)


def _is_cross_encoder(fields: Fields) -> bool:
    names = fields.get("architectures")
    class_name = str(names[0]) if isinstance(names, list) and names else ""
    if _OTHER_TASKS.search(class_name):
        raise fields.unsupported(f"the task of {class_name:.60}", "Choose an embedding model or a reranker.")
    if not class_name.endswith("ForSequenceClassification"):
        return False
    if (labels := len(fields.section("id2label").values) or fields.count("num_labels", 2)) != 1:
        raise fields.unsupported(f"a classifier with {labels} labels", "A reranker has one.")
    if fields.get("model_type") == _NOMIC:
        raise fields.unsupported("a nomic-bert reranker")
    return True


def _as_bert(config: EncoderConfig, fields: Fields) -> EncoderConfig:
    if (kind := fields.get("position_embedding_type", "absolute")) != "absolute":
        raise fields.unsupported(f"position_embedding_type = {kind!r:.40}")
    if (name := fields.text("hidden_act", "gelu")) not in _ACTIVATIONS:
        raise fields.unsupported(f"the activation {name!r:.40}")
    first = 0
    if config.model_type in _ROBERTAS:
        padding = fields.get("pad_token_id", 1)
        if type(padding) is not int or not 0 <= padding < config.positions - 1:
            raise fields.invalid("pad_token_id", "a small whole number")
        first = padding + 1
    return replace(
        config, activation=_ACTIVATIONS[name], first_position=first, positions=config.positions - first
    )


def _as_nomic(config: EncoderConfig, fields: Fields) -> EncoderConfig:
    """Past its trained length, Nomic's code stretches RoPE for each input, so the context ends there."""
    for key, usual in _NOMIC_USUAL.items():
        if fields.get(key, usual) != usual:
            raise fields.unsupported(f"{key} = {fields.get(key)!r:.40}")
    if (name := fields.text("hidden_act", "silu")) not in ("silu", "swiglu"):
        raise fields.unsupported(f"the activation {name!r:.40}")
    rope = fields.section("rope_parameters")
    if (kind := rope.get("rope_type", "default")) not in ("default", "dynamic"):
        raise fields.unsupported(f"RoPE scaling of type {kind!r:.40}")
    return replace(
        config,
        activation="swiglu",
        positions=min(config.positions, fields.count("max_trained_positions", config.positions)),
        rope_theta=rope.number("rope_theta", fields.number("rotary_emb_base", 1000.0)),
    )


def safetensors_names(config: EncoderConfig, tensors: Mapping[str, TensorEntry]) -> EncoderNames:
    """A model with a head has the encoder a level down, under the name of its architecture."""
    table = "embeddings.word_embeddings.weight"
    prefix = next((name.removesuffix(table) for name in tensors if name.endswith(table)), "")
    is_roberta = config.model_type in _ROBERTAS
    names = EncoderNames(
        tokens=f"{prefix}embeddings.word_embeddings",
        types=f"{prefix}embeddings.token_type_embeddings",
        positions=f"{prefix}embeddings.position_embeddings",
        embedding_norm=f"{prefix}embeddings.LayerNorm",
        layers=f"{prefix}encoder.layer",
        qkv=tuple(f"attention.self.{part}" for part in ("query", "key", "value")),
        out="attention.output.dense",
        attention_norm="attention.output.LayerNorm",
        up=("intermediate.dense",),
        down="output.dense",
        output_norm="output.LayerNorm",
        pooler="classifier.dense" if is_roberta else f"{prefix}pooler.dense",
        classifier="classifier.out_proj" if is_roberta else "classifier",
    )
    if config.model_type != _NOMIC:
        return names
    return replace(
        names,
        embedding_norm=f"{prefix}emb_ln",
        layers=f"{prefix}encoder.layers",
        qkv=("attn.Wqkv",),
        out="attn.out_proj",
        attention_norm="norm1",
        up=("mlp.fc12", "mlp.fc11"),
        down="mlp.fc2",
        output_norm="norm2",
    )
