"""Finds a multi-token prediction (MTP) head, among a model's tensors or in a sidecar that is published apart.

It goes by the tensors alone, since conversions that drop the head keep the config that advertises it. A head
is described as a model of one layer, so that it is sized and read like any other.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from mlxserve.checkpoint.checkpoint import TensorEntry, is_original_layout
from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.families import is_sidecar_config
from mlxserve.checkpoint.files import read_json
from mlxserve.checkpoint.safetensors import read_tensor_table, shard_names
from mlxserve.core.errors import UserError

Tensors: TypeAlias = Mapping[str, TensorEntry]
Headers: TypeAlias = tuple[ModelConfig, Tensors | None]
"""A config, and the tensors if they are on this disk."""

_SAFETENSORS_MARK = "pre_fc_norm_hidden.weight"
_SAFETENSORS_PARTS = ("fc.", "pre_fc_norm_", "norm.", "layers.0.")
_GGUF_MARK = re.compile(r"(blk\.\d+\.)nextn\.hnorm\.weight")
# Some GGUF files repeat the model's embedding and output head for it.
_GGUF_COPIES = ("nextn.embed_tokens.", "nextn.shared_head_head.")


def find_head(config: ModelConfig, tensors: Tensors) -> Headers | None:
    """Return the head that these tensors hold for the model, if they hold one. Of several, the first."""
    if config.mtp_layer is None:
        return None
    head = described_head(config)
    if blocks := sorted(match[1] for match in map(_GGUF_MARK.fullmatch, tensors) if match):
        inner = {
            name.removeprefix(blocks[0]): each for name, each in tensors.items() if name.startswith(blocks[0])
        }
        return head, {
            _gguf_name(name): each for name, each in inner.items() if not name.startswith(_GGUF_COPIES)
        }
    if (mark := next((name for name in tensors if name.endswith(_SAFETENSORS_MARK)), None)) is None:
        return None
    prefix = mark.removesuffix(_SAFETENSORS_MARK)
    rules = replace(
        head.tensor_rules,
        safetensors_name=lambda module, stored: prefix + module.removeprefix("model."),
        is_known_original=is_original_layout(tensors),
    )
    starts = tuple(prefix + part for part in _SAFETENSORS_PARTS)
    own = {name: entry for name, entry in tensors.items() if name.startswith(starts)}
    return replace(head, tensor_rules=rules), own


def is_sidecar(path: Path) -> bool:
    """Tell whether a folder or a GGUF file holds an MTP head and no model."""
    if path.is_dir():
        return is_sidecar_config(read_json(path / "config.json"))
    tensors = _gguf_tensors(path)
    return "blk.0.attn_norm.weight" not in tensors and any(map(_GGUF_MARK.fullmatch, tensors))


def read_sidecar(path: Path, config: ModelConfig) -> Headers:
    """Return the head at `path`, or refuse one that was not made for the model that `config` describes."""
    if config.mtp_layer is None:
        raise _foreign(path, f"a {config.model_type} model has none")
    if path.is_dir() and not all((path / name).exists() for name in shard_names(path)):
        return described_head(config), None
    head = find_head(config, read_tensor_table(path) if path.is_dir() else _gguf_tensors(path))
    if head is None or head[1] is None:
        raise UserError(f"{path} lacks the tensors of an MTP head. Download it again.")
    norm = next(
        entry for name, entry in head[1].items() if name.endswith((_SAFETENSORS_MARK, "hnorm.weight"))
    )
    if norm.shape != (config.hidden_size,):
        raise _foreign(path, f"its hidden size is {norm.shape[-1]:,}, and the model's {config.hidden_size:,}")
    return head


def described_head(config: ModelConfig) -> ModelConfig:
    """Return the config of the head that a model would have."""
    assert config.mtp_layer is not None
    rules = replace(config.tensor_rules, unused=None)
    return replace(config, layers=(config.mtp_layer,), tensor_rules=rules, mtp_layer=None, is_mtp_head=True)


def _gguf_name(name: str) -> str:
    """Return what a model of one layer would call a tensor of the head's block."""
    if name.startswith("nextn."):
        return name.replace("nextn.shared_head_norm.", "output_norm.")
    return f"blk.0.{name}"


def _gguf_tensors(path: Path) -> Tensors:
    # The gguf package brings NumPy, YAML and more, which a safetensors model need not wait for.
    from mlxserve.checkpoint.gguf.parts import read_parts
    from mlxserve.checkpoint.gguf.tensors import tensor_table

    return tensor_table(read_parts(path))


def _foreign(path: Path, cause: str) -> UserError:
    return UserError(
        f"{path} is an MTP head for another model: {cause}. Choose the head that was made for this model, "
        "or leave out --draft-model."
    )
