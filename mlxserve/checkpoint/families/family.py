"""Says what a family's file must give the registry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mlxserve.checkpoint.config import ModelConfig

if TYPE_CHECKING:  # a safetensors model need not wait for the gguf package
    from mlxserve.checkpoint.gguf.config import GgufConfig

ROPE_OPTIONS = ("rope_scaling", "rope_parameters")
# Where mlx-lm's class has no window, the context ends at the window, within which it changes nothing.
WINDOW_OPTIONS = ("use_sliding_window", "layer_types")


@dataclass(frozen=True)
class Family:
    """Turns the configs of related architectures, in either format, into layer specs and tensor rules."""

    model_types: tuple[str, ...]
    """These are its values of `model_type` in config.json."""
    from_json: Callable[[Mapping[str, Any], str], ModelConfig]
    """This takes the values of config.json, and what errors call the file."""
    gguf_architectures: tuple[str, ...]
    """These are its values of `general.architecture`."""
    from_gguf: Callable[["GgufConfig"], ModelConfig]
    compat_options: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For a model type, these are the only options that we refuse and mlx-lm's class serves.

    Any other refusal is then final. A type that is left out takes every refusal to the compat runner.
    """
    pre_tokenizers: Mapping[str, str] = field(default_factory=dict)
    """This gives the right pre-tokenizer for each that the family's GGUF files name wrongly."""
    fixed_pre_tokenizers: Mapping[str, str] = field(default_factory=dict)
    """This gives one for each architecture that only Ollama writes, which ignores what such a file names."""
    mtp_types: tuple[str, ...] = ()
    """A folder with one of these values of `model_type` holds only the MTP head of one of its models."""
    last_token_embedders: tuple[str, ...] = ()
    """The embedding models of these types pool the last token, so their pooling config may be missing."""
