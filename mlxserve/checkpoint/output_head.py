"""Tells whether a checkpoint has an output head of its own, which counts even if its config says tied."""

from collections.abc import Mapping
from dataclasses import replace

from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.config import ModelConfig
from mlxserve.core.errors import UserError
from mlxserve.core.units import MIB

_HEADS = ("lm_head", "language_model.lm_head")
_PARTS = ("weight", "scales", "biases", "bias")


def has_own_head(tensors: Mapping[str, TensorEntry]) -> bool:
    """A head that is a copy of the embedding, as Qwen3-0.6B's is, does not count: it need not be loaded."""
    head = next((name for name in _HEADS if f"{name}.weight" in tensors), None)
    if head is None:
        return False
    others = {name.removesuffix(".weight") for name in tensors if name.endswith(".weight")} - {head}
    return not any(
        all(_are_equal(tensors.get(f"{head}.{part}"), tensors.get(f"{other}.{part}")) for part in _PARTS)
        for other in others
    )


def with_own_head(config: ModelConfig, tensors: Mapping[str, TensorEntry]) -> ModelConfig:
    """Returns the config untied if the tensors are, as transformers takes it."""
    if config.tie_word_embeddings and has_own_head(tensors):
        return replace(config, tie_word_embeddings=False)
    return config


def _are_equal(first: TensorEntry | None, second: TensorEntry | None) -> bool:
    """Every byte is compared, since a fine-tune may have changed only the rows of a few tokens."""
    if first is None or second is None:
        return first is second
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    try:
        with first.path.open("rb") as one, second.path.open("rb") as other:
            one.seek(first.offset_bytes)
            other.seek(second.offset_bytes)
            sizes = (min(MIB, left) for left in range(first.size_bytes, 0, -MIB))
            return all(one.read(size) == other.read(size) for size in sizes)
    except OSError as error:
        raise UserError(f"Cannot read {first.path}: {error.strerror}. Check its permissions.") from None
