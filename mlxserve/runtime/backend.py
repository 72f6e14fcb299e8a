"""Chooses among the three implementations of the ops."""

import logging
from dataclasses import dataclass

import mlx.core as mx

from mlxserve.core.errors import UserError
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.ops import cpu, metal
from mlxserve.ops.base import AttentionSpec, Ops
from mlxserve.ops.mlx import MlxOps
from mlxserve.runtime.self_check import check_kernels

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    ops: Ops
    note: str


def choose_backend(
    device: DeviceInfo, spec: AttentionSpec, stored: mx.Dtype, settings: EngineSettings
) -> Backend:
    asked = None if settings.dtype == "auto" else getattr(mx, settings.dtype)
    if device.is_gpu:
        backend = _gpu_backend(spec, asked or (mx.bfloat16 if stored == mx.float32 else stored), settings)
    else:
        backend = _cpu_backend(spec, asked, settings)
    if settings.threads is not None and not isinstance(backend.ops, cpu.CpuOps):
        logger.warning(
            "--threads has no effect: it sets the threads of the CPU kernels, which are not in use."
        )
    return backend


def _gpu_backend(spec: AttentionSpec, dtype: mx.Dtype, settings: EngineSettings) -> Backend:
    reason = metal.unsupported_reason(spec.query_heads, spec.kv_heads, spec.head_size)
    if settings.attention == "auto":
        reason = reason or check_kernels(spec, dtype)
    if _use_kernels(reason, settings, "Attention falls back to gathering pages, which is slower at depth"):
        checked = "self-check passed" if settings.attention == "auto" else "self-check skipped"
        return Backend(metal.MetalOps(dtype), f"paged attention kernels, {checked}")
    return Backend(MlxOps(dtype), "gathered attention")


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
