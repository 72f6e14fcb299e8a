"""Opens a model that is in one GGUF file, or split over several."""

from dataclasses import replace
from pathlib import Path

from mlxserve.checkpoint.checkpoint import Checkpoint, TensorEntry
from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.families import BY_GGUF_ARCHITECTURE
from mlxserve.checkpoint.gguf.byte_level import read_pre_tokenizer
from mlxserve.checkpoint.gguf.config import (
    ROPE_DIVISORS,
    GgufConfig,
    read_architecture,
    read_divisors,
    read_heads,
)
from mlxserve.checkpoint.gguf.header import Header
from mlxserve.checkpoint.gguf.parts import read_parts
from mlxserve.checkpoint.gguf.tensors import standard_layout, tensor_table
from mlxserve.checkpoint.gguf.text_assets import read_text_assets, refuse_other_samplers
from mlxserve.checkpoint.overrides import override_gguf
from mlxserve.checkpoint.text.embedding import read_gguf_embedding


def describe_gguf(headers: list[Header]) -> tuple[ModelConfig, dict[str, TensorEntry]]:
    """Returns the config and the tensors, or refuses the model, without reading past the headers.

    The weights need not have been downloaded, so the config lacks the RoPE divisors, which are a tensor.
    """
    fields = headers[0].fields
    # First, because another quantisation is no remedy for an architecture that we lack.
    architecture = read_architecture(fields, BY_GGUF_ARCHITECTURE)
    stored = tensor_table(headers)
    heads = read_heads(fields, architecture)
    tensors = standard_layout(stored, heads.kv * heads.size)
    config = BY_GGUF_ARCHITECTURE[architecture].from_gguf(GgufConfig(fields, architecture, tensors))
    read_gguf_embedding(fields, architecture)
    refuse_other_samplers(fields)
    if (tokenizer := fields.text("tokenizer.ggml.model")) == "gpt2":
        read_pre_tokenizer(fields)
    elif tokenizer != "llama":
        raise fields.unsupported(f"the tokenizer {tokenizer!r:.100}", "Use the model's safetensors.")
    return config, tensors


def open_gguf(path: Path, overrides: str | None = None) -> Checkpoint:
    """`path` may be any part. The checkpoint's own path is the first."""
    headers = read_parts(path)
    config, tensors = describe_gguf(headers)
    if entry := tensors.pop(ROPE_DIVISORS, None):
        config = config.with_rope(
            lambda each: replace(each.rope, divisors=read_divisors(entry, each.head_size))
        )
    config = override_gguf(config, overrides)
    return Checkpoint(headers[0].path, "gguf", config, tensors, read_text_assets(headers[0]))
