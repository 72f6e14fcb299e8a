"""Chooses among the three back ends of the ops."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace

import mlx.core as mx

from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.gguf.loaded_formats import BLOCK_TYPES
from mlxserve.core.errors import UserError
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.ops.base import Ops, as_ops
from mlxserve.ops.cpu import ops as cpu
from mlxserve.ops.metal import ops as metal
from mlxserve.ops.metal.choice import KernelChoice, Timing
from mlxserve.ops.metal.decode import unsupported_reason
from mlxserve.ops.metal.registry import ATTENTION, WIDE_ATTENTION, usable_kernels
from mlxserve.ops.metal.shape import KernelShape
from mlxserve.ops.mlx.ops import MlxOps
from mlxserve.runtime.autotune.self_check import check_kernels
from mlxserve.runtime.autotune.tuning import tuned
from mlxserve.sizing.backend_choice import BackendChoice, resolve_backend

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    """Holds the chosen ops, and the words in which start-up reports the choice."""

    ops: Ops
    note: str
    faster_repacked: frozenset[str] = frozenset()
    """MLX's own products were timed as faster than our kernel for these types of GGUF's."""


def choose_backend(
    device: DeviceInfo,
    config: ModelConfig,
    stored: mx.Dtype,
    settings: EngineSettings,
    fp4_mode: str = "",
    block_types: Collection[str] = (),
) -> Backend:
    asked = None if settings.dtype == "auto" else getattr(mx, settings.dtype)
    if device.is_gpu:
        dtype = asked or (mx.bfloat16 if stored == mx.float32 or config.overflows_float16 else stored)
        shapes = KernelShape.of(
            config, settings.page_tokens, settings.kv_cache_dtype == "int8", dtype, fp4_mode
        )
        shapes[0] = replace(shapes[0], block_types=" ".join(sorted(block_types)))
        backend = _gpu_backend(device.name, shapes, settings)
        if not all(map(metal.has_fused_delta_rule, config.recurrences)):
            logger.warning(
                "MLX has no kernel for recurrent layers of this shape, so prompts are read slowly."
            )
    else:
        backend = cpu_backend(
            resolve_backend(config, settings, device, cpu.unavailable_reason()), asked, settings
        )
    if settings.threads is not None and not isinstance(backend.ops, cpu.CpuOps):
        logger.warning(
            "--threads has no effect: it sets the threads of the CPU kernels, which are not in use."
        )
    return backend


def _gpu_backend(chip: str, shapes: list[KernelShape], settings: EngineSettings) -> Backend:
    """Return the Metal back end, with the kernels that pass their check for every shape that uses them."""
    dtype, checked = shapes[0].dtype, shapes if settings.attention == "auto" else []
    failures = {kernel: failure for shape in checked for kernel, failure in check_kernels(shape).items()}
    attentions = (ATTENTION.name, WIDE_ATTENTION.name)
    reasons = [*(unsupported_reason(each.spec) for each in shapes), *map(failures.get, attentions)]
    consequence = "Attention falls back to gathering pages, which is slower at depth"
    is_paged = _use_kernels(next(filter(None, reasons), None), settings, consequence)
    for kernel, failure in failures.items():
        if kernel not in attentions:
            logger.warning("The %s kernel gives way to plain MLX: %s.", kernel, failure.rstrip("."))
    if settings.attention == "kernel":
        return Backend(as_ops(metal.MetalOps(dtype)), "paged attention kernels, self-check skipped")
    verified = {kernel for shape in shapes for kernel in usable_kernels(shape) if kernel not in failures}
    if settings.attention == "gather" or not verified:
        return Backend(as_ops(MlxOps(dtype)), "gathered attention")

    timings: tuple[Timing, ...] = ()
    for shape in shapes:
        kernels = [kernel for kernel in usable_kernels(shape) if kernel in verified]
        timings += tuned(shape, kernels, chip, settings.sharing.name, settings.sharing.home).timings
    notes = [
        "paged attention kernels" if is_paged else "gathered attention",
        f"self-check failed for {' and '.join(failures)}" if failures else "self-check passed",
    ]
    by_size = [timing for timing in timings if timing.kernel not in BLOCK_TYPES]
    if lost := sum(timing.fallback_wins for timing in by_size):
        notes.append(f"plain MLX where it is faster ({lost} of {len(by_size)} timings)")
    choice = KernelChoice(frozenset(verified), timings)
    faster_repacked = frozenset(filter(choice.is_slower_throughout, BLOCK_TYPES))
    return Backend(as_ops(metal.MetalOps(dtype, choice)), ", ".join(notes), faster_repacked)


def cpu_backend(choice: BackendChoice, dtype: mx.Dtype | None, settings: EngineSettings) -> Backend:
    consequence = "Running on stock MLX ops, which are many times slower on a CPU"
    if _use_kernels(choice.obstacle, settings, consequence):
        return Backend(as_ops(cpu.CpuOps(dtype, settings.threads)), "vector kernels")
    return Backend(
        as_ops(MlxOps(dtype or mx.float32, choice.block_types)), "stock MLX ops, gathered attention"
    )


def _use_kernels(obstacle: str | None, settings: EngineSettings, consequence: str) -> bool:
    if settings.attention == "gather":
        return False
    if obstacle is None:
        return True
    obstacle = obstacle.rstrip(".")
    if settings.attention == "kernel":
        raise UserError(f"--attention kernel is not possible: {obstacle}. Use --attention auto.")
    logger.warning("%s: %s.", consequence, obstacle)
    return False
