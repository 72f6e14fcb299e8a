"""Opens a model that is in one GGUF file, or split over several."""

import functools
from dataclasses import replace
from pathlib import Path

from mlxserve.checkpoint.checkpoint import Checkpoint, TensorEntry
from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.families import BY_GGUF_ARCHITECTURE
from mlxserve.checkpoint.fields import Fields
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
from mlxserve.checkpoint.gguf.text_assets import (
    read_text_assets,
    refuse_other_samplers,
    require_known_tokenizer,
)
from mlxserve.checkpoint.overrides import override_gguf
from mlxserve.checkpoint.text.embedding import read_gguf_embedding


def describe_gguf(headers: list[Header]) -> tuple[ModelConfig, dict[str, TensorEntry]]:
    """Returns the config and the tensors, or refuses the model, without reading past the headers.

    The weights need not have been downloaded, so the config lacks the RoPE divisors, which are a tensor.
    """
    fields = headers[0].fields
    # First, because another quantisation is no remedy for an architecture that we lack.
    architecture = read_architecture(fields, BY_GGUF_ARCHITECTURE)
    tensors = standard_layout(tensor_table(headers), functools.partial(_kv_rows, fields, architecture))
    config = BY_GGUF_ARCHITECTURE[architecture].from_gguf(GgufConfig(fields, architecture, tensors))
    read_gguf_embedding(fields, architecture)
    refuse_other_samplers(fields)
    require_known_tokenizer(fields)
    return config, tensors


def _kv_rows(fields: Fields, architecture: str) -> int:
    if fields.get(f"{architecture}.attention.key_length_swa"):
        raise fields.unsupported("joining the queries, keys and values of heads of two sizes (attn_qkv)")
    heads = read_heads(fields, architecture)
    return heads.kv * heads.size


def open_gguf(path: Path, overrides: str | None = None) -> Checkpoint:
    """`path` may be any part. The checkpoint's own path is the first."""
    return gguf_checkpoint(read_parts(path), overrides)


def gguf_checkpoint(headers: list[Header], overrides: str | None) -> Checkpoint:
    config, tensors = describe_gguf(headers)
    if entry := tensors.pop(ROPE_DIVISORS, None):
        config = config.with_rope(
            lambda each: replace(each.rope, divisors=read_divisors(entry, each.head_size - each.latent_size))
        )
    config = override_gguf(config, overrides)
    return Checkpoint(
        headers[0].path, "gguf", config, tensors, read_text_assets(headers[0], config.vocab_size)
    )
