"""Probes a compat model in a child process, for a caller that must not import MLX."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from mlxserve.checkpoint.checkpoint import TensorEntry
from mlxserve.checkpoint.compat.config import CompatConfig
from mlxserve.core.child_process import module_command, run_child
from mlxserve.core.errors import UserError
from mlxserve.core.settings import DType, EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.sizing.compat_footprint import ProbedSizes, estimate_compat, refuse_settings
from mlxserve.sizing.footprint import Footprint

_LIMIT_SECONDS = 120

Tensors = Mapping[str, TensorEntry]


@dataclass(frozen=True)
class Recipe:
    """Holds all that decides the form that a model takes in memory."""

    config: CompatConfig
    shards: tuple[str, ...]
    """The paths of its weights. With none, it is sized by its config."""
    dtype: DType
    quantize_bits: int | None
    is_gpu: bool
    on_cpu_kernels: bool

    @classmethod
    def of(
        cls, config: CompatConfig, tensors: Tensors | None, settings: EngineSettings, device: DeviceInfo
    ) -> "Recipe":
        paths = tuple(
            sorted(str(path.absolute()) for path in {entry.path for entry in (tensors or {}).values()})
        )
        on_cpu_kernels = not device.is_gpu and settings.attention != "gather"
        config = config.for_context(settings.max_model_len)
        return cls(config, paths, settings.dtype, settings.quantize_bits, device.is_gpu, on_cpu_kernels)


def ask_footprint(
    config: CompatConfig, tensors: Tensors | None, settings: EngineSettings, device: DeviceInfo
) -> tuple[int, Footprint]:
    """Return the context that the model was made for, and its footprint."""
    refuse_settings(config, settings)
    sizes = probe_in_child(Recipe.of(config, tensors, settings, device))
    return sizes.model_tokens, estimate_compat(sizes, settings, device).footprint


def probe_in_child(recipe: Recipe) -> ProbedSizes:
    """Builds the model in a child process, and raises UserError if mlx-lm cannot build or run it."""
    failure = f"{recipe.config.origin}: mlx-lm could not size this model"
    command = module_command("mlxserve.runtime.compat.probe")
    child = run_child(command, _LIMIT_SECONDS, given=json.dumps(asdict(recipe)).encode())
    if child.status is None:
        raise UserError(f"{failure} in {_LIMIT_SECONDS} s. Check its config.")
    if child.status:
        raise UserError(f"{failure} ({child.last_error or child.status}). Check its config.")
    answer = child.json_lines()[-1]
    if isinstance(answer, str):
        raise UserError(answer)
    return ProbedSizes(**answer)
