"""Reads how a config.json says that its weights are quantised."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mlxserve.checkpoint.fields import Fields

AFFINE_BITS = (2, 3, 4, 5, 6, 8)
AFFINE_GROUP_SIZES = (32, 64, 128)
REMEDY = "Use a GGUF file, an mlx-community conversion, or the unquantised model with --quantize."
_DECODER_PREFIX = re.compile(r"^((model|language_model)\.)*(layers\.)?")


@dataclass(frozen=True)
class Affine:
    """Gives the bits of a code, and how many codes share a scale and a bias."""

    bits: int
    group_size: int


@dataclass(frozen=True)
class MlxFormat:
    """Names one of MLX's quantised formats."""

    bits: int
    group_size: int
    mode: str = "affine"


FLOAT_FORMATS = {
    "mxfp4": MlxFormat(4, 32, "mxfp4"),
    "mxfp8": MlxFormat(8, 32, "mxfp8"),
    "nvfp4": MlxFormat(4, 16, "nvfp4"),
}


@dataclass(frozen=True)
class MlxScheme:
    """Gives the formats of a model that mlx-lm or mlx-vlm converted. Mixed recipes name single modules."""

    usual: MlxFormat
    by_module: Mapping[str, MlxFormat | None]
    """None stands for a module that is left unquantised."""

    def format_of(self, module: str) -> MlxFormat | None:
        return self.by_module.get(_within_decoder(module), self.usual)

    @property
    def formats(self) -> list[MlxFormat]:
        return [self.usual, *filter(None, self.by_module.values())]


def read_mlx_scheme(config: Fields) -> MlxScheme | None:
    """Returns None for a model that was not converted to MLX's formats."""
    scheme = config.section("quantization")
    if not scheme.get("bits") and not scheme.get("mode"):
        return None
    usual = _read_format(scheme)
    by_module: dict[str, MlxFormat | None] = {}
    for module, entry in config.get("quantization").items():
        if entry is False:
            by_module[_within_decoder(module)] = None
        elif isinstance(entry, dict) and (entry.get("bits") or entry.get("mode")):
            by_module[_within_decoder(module)] = _read_format(scheme.section(module))
    return MlxScheme(usual, by_module)


def _read_format(entry: Fields) -> MlxFormat:
    """A module's entry inherits nothing from the model's: what it leaves out has MLX's default."""
    mode = entry.text("mode", "affine")
    usual = FLOAT_FORMATS.get(mode, MlxFormat(4, 64))
    return MlxFormat(entry.count("bits", usual.bits), entry.count("group_size", usual.group_size), mode)


def _within_decoder(module: str) -> str:
    """Converters nest the decoder in different ways, and Granite has its own names for its experts' block."""
    module = _DECODER_PREFIX.sub("", module).replace(".block_sparse_moe.", ".mlp.")
    return module.replace(".mlp.router.layer", ".mlp.gate")


def read_method(config: Fields) -> tuple[str | None, Fields]:
    """Returns the name and the settings of a quantisation that a tool other than MLX has made, if any."""
    inner = config.section("text_config")
    settings = (config if config.get("quantization_config") else inner).section("quantization_config")
    # ModelOpt's exports do not always give their method's name.
    method: Any = settings.get("quant_method", "modelopt" if settings.get("quant_algo") else None)
    return (None if method is None else f"{method!s:.40}"), settings
