"""What a process that uses MLX sees of the fake Mac. Only MLX's Mac-only behaviour is replaced."""

import os
import sys
import time

import mlx.core as mx

from mlxserve.ops.mlx import experts
from mlxserve.ops.mlx.ops import MlxOps
from tests.emulator import metal_kernel
from tests.product.fake_mac.machine import real_monotonic

_UNWIRED_AFTER_SECONDS = 1
_IDLE_SLEEP_SECONDS = 3600
_ASSERTION_DELAY_SECONDS = 2
_HELD_UP_DISPLAY = (
    "[METAL] Command buffer execution failed: Impacting Interactivity "
    "(0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity)."
)


class Gpu:
    """Takes time by the token and by the wired byte, during which the process rests."""

    def __init__(self, machine):
        self._machine, self._model = machine, machine.model
        self._limit_bytes = self._wired_bytes = 0
        self._spans = []
        """Those of the step that is being built."""
        self._used_at = time.monotonic()
        self._is_refreshed = int(os.environ.get("MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS", 0)) in range(
            1, 1000
        )

    def set_wired_limit(self, limit_bytes):
        if limit_bytes > self._model.working_set_bytes:
            raise ValueError("a wired limit above the working set is not allowed")
        active_bytes, before_bytes = mx.get_active_memory(), self._wired_bytes
        if limit_bytes != self._limit_bytes:
            self._limit_bytes, self._wired_bytes = limit_bytes, min(active_bytes, limit_bytes)
        self._wire(abs(self._wired_bytes - before_bytes))
        self._machine.record(
            "wire",
            limit=limit_bytes,
            wired=self._wired_bytes,
            active=active_bytes,
            cached=mx.get_cache_memory(),
        )

    def note_step(self, spans):
        self._spans = spans

    def run_step(self):
        """Blocks as `async_eval` does for a model with many command buffers."""
        machine, state = self._machine, self._machine.state
        spans, self._spans = self._spans, []
        if not spans:
            return
        self._sleep_unless_kept_awake()
        is_lapsed = time.monotonic() - self._used_at > _UNWIRED_AFTER_SECONDS and not self._is_refreshed
        if is_lapsed and self._model.major_version >= 26 and self._wired_bytes:
            machine.record("rewire")
            self._wire(self._wired_bytes)
        while state.is_gpu_hung:
            time.sleep(0.01)
        if state.steps_to_kill and any(span.start and span.count > 1 for span in spans):
            state.steps_to_kill -= 1
            raise RuntimeError(_HELD_UP_DISPLAY)
        tokens = sum(span.count for span in spans)
        machine.record("step", tokens=tokens, start=spans[-1].start)
        machine.pass_time(tokens / self._model.prefill_tokens_per_second)
        self._used_at = time.monotonic()

    def _wire(self, size_bytes):
        self._machine.pass_time(size_bytes / self._model.wired_bytes_per_second)
        self._used_at = time.monotonic()

    def _sleep_unless_kept_awake(self):
        deadline = real_monotonic() + _ASSERTION_DELAY_SECONDS
        while not self._machine.is_kept_awake:
            if real_monotonic() > deadline:
                self._machine.record("idle sleep")
                self._machine.sleep(_IDLE_SLEEP_SECONDS)
                return
            time.sleep(0.005)


def install(machine):
    model, gpu = machine.model, Gpu(machine)
    details = {
        "device_name": "Apple M0 (fake)",
        "architecture": "applegpu_g0",
        "max_buffer_length": model.ram_gb * 2**29,
        "max_recommended_working_set_size": model.working_set_bytes,
        "memory_size": model.ram_gb * 2**30,
        "resource_limit": 499_000,
    }

    def make_kernel(*, name, source, **options):
        machine.record("kernel", name=name)
        kernel = metal_kernel(name=name, source=model.kernel_prefix + source, **options)
        return lambda **call: machine.record("launch", name=name) or kernel(**call)

    # Metal has this product for every type, and MLX's CPU back end only for float32.
    gather_mm, experts.check_supported = mx.gather_mm, lambda parts, dtype: None
    mx.gather_mm = lambda x, weight, *indices, **options: gather_mm(
        x.astype(mx.float32), weight.astype(mx.float32), *indices, **options
    ).astype(x.dtype)
    mx.metal.is_available = lambda: True
    mx.device_info = lambda: details
    mx.set_wired_limit = gpu.set_wired_limit
    mx.fast.metal_kernel = make_kernel
    if {"mlxserve.runtime.process", "mlxserve.runtime.ranks.worker"} & set(sys.orig_argv):
        from mlxserve.ops.metal.ops import MetalOps

        for kind in (MlxOps, MetalOps):
            kind.plan = lambda ops, spec, spans, plan=kind.plan: (
                gpu.note_step(spans) or plan(ops, spec, spans)
            )
        async_eval = mx.async_eval
        mx.async_eval = lambda *arrays: gpu.run_step() or async_eval(*arrays)
    if "mlxserve.runtime.autotune.tuning" in sys.orig_argv:
        from mlxserve.runtime.autotune import timing

        def best_seconds(kernel, shape, bucket, clock, verified):
            machine.record("time", kernel=kernel.name, rows=bucket.rows, depth_tokens=bucket.depth_tokens)
            return [3e-5 if kernel.name in model.slow_kernels else 1e-5, 2e-5]

        timing.best_seconds = best_seconds
