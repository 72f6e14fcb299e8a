"""Decides which kind of back end runs a model, without MLX, so that `plan` and the engine cannot disagree."""

from dataclasses import dataclass
from typing import Literal

from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.gguf.loaded_formats import BLOCK_TYPES, REPACKABLE_TYPES
from mlxserve.checkpoint.layer_spec import FLOAT32_BYTES
from mlxserve.core.errors import UserError
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo

_CPU_HEAD_SIZE_UNIT = 16
_HALF_BYTES = 2


@dataclass(frozen=True)
class BackendChoice:
    """Says as much about a back end as memory depends on."""

    kind: Literal["gpu", "cpu_kernels", "stock_cpu"]
    is_float32: bool
    """Whether the KV cache is float32, and on MLX the activations too. Otherwise they have 16 bits."""
    obstacle: str | None = None
    """This says why the CPU kernels cannot run, on a CPU where they cannot."""
    block_types: frozenset[str] = frozenset(BLOCK_TYPES)
    """These types of GGUF's stay as they are in the file, unless a self-check or a timing says no."""

    @property
    def element_bytes(self) -> int:
        return FLOAT32_BYTES if self.is_float32 else _HALF_BYTES


def resolve_backend(
    config: ModelConfig, settings: EngineSettings, device: DeviceInfo, cpu_problem: str | None = None
) -> BackendChoice:
    """Choose the back end. `cpu_problem` says why the CPU kernels do not load, if that is known."""
    if device.is_gpu:
        block_types = frozenset(() if settings.attention == "gather" else BLOCK_TYPES)
        choice = BackendChoice("gpu", settings.dtype == "float32", block_types=block_types)
    else:
        choice = _on_cpu(config, settings, cpu_problem)
    # The CPU kernels compute in float32, whatever the cache's type.
    if config.overflows_float16 and settings.dtype == "float16" and choice.kind != "cpu_kernels":
        raise UserError(
            f"--dtype float16 is not possible: a {config.model_type} model's activations overflow it. "
            "Use bfloat16, or leave the flag out."
        )
    return choice


def _on_cpu(config: ModelConfig, settings: EngineSettings, cpu_problem: str | None) -> BackendChoice:
    sizes = (size for each in config.attentions for size in (each.head_size, each.latent_size))
    obstacle = next(filter(None, (cpu_problem, *map(cpu_kernels_obstacle, sizes))), None)
    if obstacle or settings.attention == "gather":
        # Only float32 reaches BLAS in stock MLX.
        is_float32 = settings.dtype in ("float32", "auto")
        return BackendChoice("stock_cpu", is_float32, obstacle, frozenset(BLOCK_TYPES) - REPACKABLE_TYPES)
    return BackendChoice("cpu_kernels", settings.dtype == "float32")


def cpu_kernels_obstacle(head_size: int) -> str | None:
    """Return why the CPU kernels cannot run heads of this size, if they cannot."""
    if head_size % _CPU_HEAD_SIZE_UNIT:
        return (
            f"the CPU kernels need a head size that is a multiple of {_CPU_HEAD_SIZE_UNIT}, not {head_size}"
        )
    return None
