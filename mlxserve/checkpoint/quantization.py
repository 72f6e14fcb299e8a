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
class MlxFormat:
    """Names one of MLX's quantised formats."""

    bits: int
    group_size: int
    mode: str = "affine"

    def bytes_per_weight(self, float_bytes: int) -> float:
        """An affine group has two floats of this size, and any other one byte of scale."""
        return self.bits / 8 + (2 * float_bytes if self.mode == "affine" else 1) / self.group_size


FP4_FORMATS = {"mxfp4": MlxFormat(4, 32, "mxfp4"), "nvfp4": MlxFormat(4, 16, "nvfp4")}
FLOAT_FORMATS = {**FP4_FORMATS, "mxfp8": MlxFormat(8, 32, "mxfp8")}


@dataclass(frozen=True)
class MlxScheme:
    """Gives the formats of a model that mlx-lm or mlx-vlm converted. Mixed recipes name single modules."""

    usual: MlxFormat | None
    by_module: Mapping[str, MlxFormat | None]
    """None stands for a module that is left unquantised."""

    def format_of(self, module: str) -> MlxFormat | None:
        return self.by_module.get(within_decoder(module), self.usual)

    @property
    def formats(self) -> list[MlxFormat]:
        return list(filter(None, (self.usual, *self.by_module.values())))


def read_mlx_scheme(config: Fields) -> MlxScheme | None:
    """Returns None for a model that was not converted to MLX's formats."""
    scheme = config.section("quantization")
    if not scheme.get("bits") and not scheme.get("mode"):
        return None
    usual = _read_format(scheme)
    by_module: dict[str, MlxFormat | None] = {}
    for module, entry in config.get("quantization").items():
        if entry is False:
            by_module[within_decoder(module)] = None
        elif isinstance(entry, dict) and (entry.get("bits") or entry.get("mode")):
            by_module[within_decoder(module)] = _read_format(scheme.section(module))
    return MlxScheme(usual, by_module)


def _read_format(entry: Fields) -> MlxFormat:
    """A module's entry inherits nothing from the model's: what it leaves out has MLX's default."""
    mode = entry.text("mode", "affine")
    if entry.get("global_scale"):
        raise entry.unsupported("NVFP4 with a scale for each expert (global_scale)", REMEDY)
    usual = FLOAT_FORMATS.get(mode, MlxFormat(4, 64))
    return MlxFormat(entry.count("bits", usual.bits), entry.count("group_size", usual.group_size), mode)


def within_decoder(module: str) -> str:
    """Converters nest the decoder in different ways, and makers name the experts' block differently."""
    module = _DECODER_PREFIX.sub("", module).replace(".block_sparse_moe.", ".mlp.")
    module = re.sub(r"(\.mlp)?\.router(\.layer|\.proj)?$", ".mlp.gate", module)
    module = re.sub(r"\.(mlp\.experts|experts\.switch_glu)\.", ".mlp.switch_mlp.", module)
    return module.replace(".shared_experts.", ".shared_expert.")


def read_method(config: Fields) -> tuple[str | None, Fields]:
    """Returns the name and the settings of a quantisation that a tool other than MLX has made, if any."""
    inner = config.section("text_config")
    settings = (config if config.get("quantization_config") else inner).section("quantization_config")
    # ModelOpt's exports do not always give their method's name.
    method: Any = settings.get("quant_method", "modelopt" if settings.get("quant_algo") else None)
    return (None if method is None else f"{method!s:.40}"), settings
