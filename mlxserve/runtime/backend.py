"""Chooses among the three implementations of the ops."""

import logging
from dataclasses import dataclass

import mlx.core as mx

from mlxserve.checkpoint.config import ModelConfig
from mlxserve.core.errors import UserError
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.ops.base import AttentionSpec, Ops
from mlxserve.ops.cpu import ops as cpu
from mlxserve.ops.metal import ops as metal
from mlxserve.ops.metal.choice import KernelChoice
from mlxserve.ops.mlx.ops import MlxOps
from mlxserve.runtime.autotune.self_check import check_kernels
from mlxserve.runtime.autotune.shape import KernelShape
from mlxserve.runtime.autotune.tuning import tuned

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    ops: Ops
    note: str


def choose_backend(
    device: DeviceInfo, config: ModelConfig, spec: AttentionSpec, stored: mx.Dtype, settings: EngineSettings
) -> Backend:
    asked = None if settings.dtype == "auto" else getattr(mx, settings.dtype)
    if device.is_gpu:
        dtype = asked or (mx.bfloat16 if stored == mx.float32 else stored)
        backend = _gpu_backend(device.name, KernelShape.of(config, spec, dtype), settings)
        if config.hybrid and not metal.has_fused_delta_rule(config.hybrid.shape):
            logger.warning(
                "MLX has no kernel for recurrent layers of this shape, so prompts are read slowly."
            )
    else:
        backend = _cpu_backend(spec, asked, settings)
    if settings.threads is not None and not isinstance(backend.ops, cpu.CpuOps):
        logger.warning(
            "--threads has no effect: it sets the threads of the CPU kernels, which are not in use."
        )
    return backend


def _gpu_backend(chip: str, shape: KernelShape, settings: EngineSettings) -> Backend:
    failures = check_kernels(shape) if settings.attention == "auto" else {}
    reason = metal.unsupported_reason(shape.query_heads, shape.kv_heads, shape.head_size)
    consequence = "Attention falls back to gathering pages, which is slower at depth"
    is_paged = _use_kernels(reason or failures.get("attention"), settings, consequence)
    for kernel, failure in failures.items():
        if kernel != "attention":
            logger.warning("The %s kernel gives way to plain MLX: %s.", kernel, failure.rstrip("."))
    if settings.attention == "kernel":
        return Backend(metal.MetalOps(shape.dtype), "paged attention kernels, self-check skipped")
    sound = [kernel for kernel in shape.kernels if kernel not in failures]
    if settings.attention == "gather" or not sound:
        return Backend(MlxOps(shape.dtype), "gathered attention")

    timings = tuned(shape, sound, chip, settings.sharing.name, settings.sharing.home).timings
    notes = [
        "paged attention kernels" if is_paged else "gathered attention",
        f"self-check failed for {' and '.join(failures)}" if failures else "self-check passed",
    ]
    if lost := sum(timing.twin_wins for timing in timings):
        notes.append(f"plain MLX where it is faster ({lost} of {len(timings)} timings)")
    return Backend(metal.MetalOps(shape.dtype, KernelChoice(frozenset(sound), timings)), ", ".join(notes))


def _cpu_backend(spec: AttentionSpec, dtype: mx.Dtype | None, settings: EngineSettings) -> Backend:
    reason = cpu.unavailable_reason() or cpu.unsupported_reason(spec.head_size)
    if _use_kernels(reason, settings, "Running on stock MLX ops, which are many times slower on a CPU"):
        return Backend(cpu.CpuOps(dtype, settings.threads), "vector kernels")
    # Only float32 reaches BLAS in stock MLX.
    return Backend(MlxOps(dtype or mx.float32), "stock MLX ops, gathered attention")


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
