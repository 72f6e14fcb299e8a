"""Opens a model or a draft model, of either format, for whichever runner serves it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mlxserve.checkpoint.checkpoint import Checkpoint, TensorEntry
from mlxserve.checkpoint.compat.config import CompatConfig, parse_any_config
from mlxserve.checkpoint.encoder import (
    EncoderCheckpoint,
    EncoderConfig,
    read_encoder_config,
    safetensors_names,
)
from mlxserve.checkpoint.gguf.parts import read_parts
from mlxserve.checkpoint.mtp import Headers, is_sidecar, read_sidecar
from mlxserve.checkpoint.output_head import has_own_head
from mlxserve.checkpoint.overrides import read_model_config
from mlxserve.checkpoint.safetensors import open_safetensors, read_tensor_table
from mlxserve.checkpoint.text.assets import TextAssets, read_text_assets
from mlxserve.core.errors import UserError


def open_checkpoint(path: Path, overrides: str | None = None) -> Checkpoint:
    """Open a folder of safetensors files, or a GGUF file of any name: Ollama's have no extension."""
    if path.is_dir():
        return open_safetensors(path, overrides)
    # The gguf package brings NumPy, YAML and more, which a safetensors model need not wait for.
    from mlxserve.checkpoint.gguf.model import open_gguf

    return open_gguf(path, overrides)


def check_draft(served: Checkpoint, draft: Checkpoint) -> None:
    """Refuse a draft model with other words. Control tokens may differ, and only cost a draft token."""
    ours, theirs = served.text.tokenizer, draft.text.tokenizer
    added = ours.get_added_tokens_decoder().keys() | theirs.get_added_tokens_decoder().keys()
    words = (token for token in range(served.text.vocab_size) if token not in added)
    differing = next((t for t in words if ours.id_to_token(t) != theirs.id_to_token(t)), None)
    if differing is not None:
        cause = f"token {differing} is {theirs.id_to_token(differing)!r}, not {ours.id_to_token(differing)!r}"
    elif draft.config.vocab_size < served.text.vocab_size:
        cause = f"it knows {draft.config.vocab_size:,} tokens, not {served.text.vocab_size:,}"
    else:
        return
    raise UserError(
        f"--draft-model {draft.path} has another tokenizer than {served.path}: {cause}. "
        "Choose a small model of the same family."
    )


@dataclass(frozen=True)
class CompatCheckpoint:
    """Holds all that the compat runner knows of a model before it reads any weight."""

    path: Path
    config: CompatConfig
    tensors: Mapping[str, TensorEntry]
    text: TextAssets


def read_compat_config(path: Path, overrides: str | None = None) -> CompatConfig | None:
    """Return the config for the compat runner, or None if our own decoder serves the model."""
    if not path.is_dir():
        return None
    config = parse_any_config(*read_model_config(path, overrides))
    return config if isinstance(config, CompatConfig) else None


def open_model(path: Path, overrides: str | None = None) -> Checkpoint | CompatCheckpoint | EncoderCheckpoint:
    if not path.is_dir():
        from mlxserve.checkpoint.gguf.encoder import is_encoder, open_gguf_encoder
        from mlxserve.checkpoint.gguf.model import gguf_checkpoint

        headers = read_parts(path)
        return (open_gguf_encoder if is_encoder(headers[0]) else gguf_checkpoint)(headers, overrides)
    if encoder := read_encoder_config(path, overrides):
        tensors, read_text = read_tensor_table(path), functools.partial(read_text_assets, path, overrides)
        return EncoderCheckpoint(path, encoder, tensors, safetensors_names(encoder, tensors), read_text)
    if (config := read_compat_config(path, overrides)) is None:
        return open_safetensors(path, overrides)
    tensors = read_tensor_table(path)
    config = config.untied() if has_own_head(tensors) else config
    return CompatCheckpoint(path, config, tensors, read_text_assets(path, overrides))


def open_draft(path: Path, served: Checkpoint) -> Checkpoint:
    """Open a draft model, or an MTP head that is published apart."""
    if is_sidecar(path):
        return head_checkpoint(served, read_sidecar(path, served.config), path)
    if config := read_compat_config(path):
        raise needs_own_decoder("--draft-model", config)
    return open_checkpoint(path)


def head_checkpoint(served: Checkpoint, head: Headers, path: Path) -> Checkpoint:
    """Return an MTP head as the loader takes it. It shares the served model's tokenizer."""
    config, tensors = head
    if tensors is None:
        raise UserError(f"The weights are missing from {path}. Finish the download.")
    return Checkpoint(path, "safetensors" if path.is_dir() else "gguf", config, tensors, served.text)


def needs_own_decoder(
    feature: str, config: CompatConfig | EncoderConfig, remedy: str = "Leave the flag out."
) -> UserError:
    if isinstance(config, EncoderConfig):
        return UserError(f"{feature} is not possible with an encoder such as {config.model_type}. {remedy}")
    return UserError(
        f"{feature} is not possible: {config.origin} has {config.reason}, which only the compat runner "
        f"serves. {remedy}"
    )
