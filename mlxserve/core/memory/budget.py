"""Works out how much of a device's memory the KV pool may take, and what context that allows."""

import logging
from dataclasses import dataclass

from mlxserve.core.errors import UserError
from mlxserve.core.settings import MemorySettings
from mlxserve.core.status import DeviceInfo
from mlxserve.core.units import GIB, MIB, ceil_div, format_size

logger = logging.getLogger(__name__)

# Headroom covers what measurements miss, and processes that have started but have no share yet. It has
# no upper bound because, past 95% of the GPU's working set, MLX frees its cached buffers whenever it
# allocates, and every step would then ask Metal for new ones.
_HEADROOM_SHARE = 0.05
_MIN_HEADROOM_BYTES = 64 * MIB
# What a raised GPU limit must leave to macOS and other programs.
_SYSTEM_SHARE = 0.125
_MIN_SYSTEM_BYTES = 2 * GIB
_MAX_SYSTEM_BYTES = 16 * GIB
# A remedy that made room for one page would be of no use.
_USEFUL_KV_BYTES = 512 * MIB
ALLOWANCE_BYTES = 16 * MIB
"""What a front process always holds for requests, so that ordinary ones need not ask the ledger."""


def headroom_bytes(limit_bytes: int) -> int:
    return max(int(limit_bytes * _HEADROOM_SHARE), _MIN_HEADROOM_BYTES)


def allowed_bytes(device_bytes: int, settings: MemorySettings) -> int:
    """Return the most that one server may take. The flags can lower the device's limit, never raise it."""
    return min(int(device_bytes * (settings.utilization or 1)), settings.limit_bytes or device_bytes)


def memory_limit_bytes(device_bytes: int, settings: MemorySettings) -> int:
    """Return `allowed_bytes`, with a warning if the flags ask for more."""
    if settings.limit_bytes is not None and settings.limit_bytes > device_bytes:
        logger.warning(
            "--memory-limit %s is more than this device offers; using %s.",
            format_size(settings.limit_bytes),
            format_size(device_bytes),
        )
    return allowed_bytes(device_bytes, settings)


def present_limit_bytes(device_bytes: int, settings: MemorySettings) -> int:
    """Return `allowed_bytes`, or the lower limit that another server has set for as long as it runs."""
    return min(allowed_bytes(device_bytes, settings), settings.others_limit_bytes or device_bytes)


def own_limit_source(device_bytes: int, settings: MemorySettings, server_pid: int) -> str:
    """Name the flag that gives `allowed_bytes`, or say that it is the device's own limit."""
    if (limit_bytes := allowed_bytes(device_bytes, settings)) == device_bytes:
        return "the device's own"
    flag = "--memory-limit" if limit_bytes == settings.limit_bytes else "--gpu-memory-utilization"
    return f"set by {flag} of this server (pid {server_pid})"


def highest_gpu_limit_bytes(memory_bytes: int) -> int:
    """Return the most that we advise a Mac's owner to give to the GPU."""
    system_bytes = min(max(int(memory_bytes * _SYSTEM_SHARE), _MIN_SYSTEM_BYTES), _MAX_SYSTEM_BYTES)
    return memory_bytes - system_bytes


@dataclass(frozen=True)
class PoolShape:
    """The dimensions of a KV pool, which say what each of its pages costs."""

    layers: int
    page_tokens: int
    bytes_per_token: int
    max_layer_bytes: int | None = None
    """The largest single buffer that the device can make."""

    @property
    def page_bytes(self) -> int:
        return self.page_tokens * self.bytes_per_token

    @property
    def charged_page_bytes(self) -> int:
        """A page with its share of a resize, which holds one layer twice."""
        return self.page_bytes + self.page_bytes // self.layers


@dataclass(frozen=True)
class Budget:
    """One server's memory limit, and what its models take of it before any KV."""

    limit_bytes: int
    weights_bytes: int
    scratch_bytes: int = 0
    process_bytes: int = 0

    @property
    def headroom_bytes(self) -> int:
        return headroom_bytes(self.limit_bytes)

    @property
    def fixed_bytes(self) -> int:
        return self.weights_bytes + self.scratch_bytes + self.process_bytes

    @property
    def free_bytes(self) -> int:
        return self.limit_bytes - self.fixed_bytes - self.headroom_bytes

    def require(self, kv_bytes: int, device: DeviceInfo | None = None) -> None:
        """Raise UserError, with sizes and remedies, unless a KV cache of this size fits."""
        if self.free_bytes >= kv_bytes:
            return
        parts = {
            "weights": self.weights_bytes,
            "scratch": self.scratch_bytes,
            "processes": self.process_bytes,
        }
        sizes = ", ".join(f"{format_size(size)} of {name}" for name, size in parts.items() if size)
        cache = f"a KV cache of {format_size(kv_bytes)}" if self.free_bytes > 0 else "a KV cache"
        raise UserError(
            f"The model does not fit: {sizes} and {format_size(self.headroom_bytes)} of headroom leave no "
            f"room for {cache} in the {format_size(self.limit_bytes)} available. Use --quantize 4 or a "
            "smaller model, a shorter context (--max-model-len), or a lower --max-num-seqs or "
            f"--max-num-batched-tokens.{self._higher_limit_advice(kv_bytes, device)}"
        )

    def _higher_limit_advice(self, kv_bytes: int, device: DeviceInfo | None) -> str:
        if device is None:
            return " Or raise --memory-limit, if you set it."
        advice = ""
        needed_bytes = _limit_that_holds(self.fixed_bytes + kv_bytes)
        useful_bytes = _limit_that_holds(self.fixed_bytes + max(kv_bytes, _USEFUL_KV_BYTES))
        most_bytes = device.limit_bytes
        if needed_bytes > most_bytes and device.is_gpu and device.memory_bytes:
            most_bytes = highest_gpu_limit_bytes(device.memory_bytes)
            limit_mb = min(useful_bytes, most_bytes) // MIB
            advice = f" Or give the GPU more of the RAM: `sudo sysctl iogpu.wired_limit_mb={limit_mb}`."
        if self.limit_bytes < device.limit_bytes:
            advice += (
                f" The budget is held below the device's by --memory-limit or --gpu-memory-utilization: "
                f"raise it to {min(useful_bytes, most_bytes) // MIB}MiB."
            )
        return advice if needed_bytes <= most_bytes else ""

    def capacity_pages(
        self, shape: PoolShape, requested_bytes: int | None = None, device: DeviceInfo | None = None
    ) -> int:
        """Return the most pages that the pool may grow to."""
        self.require(shape.charged_page_bytes, device)
        pages = self.free_bytes // shape.charged_page_bytes
        if shape.max_layer_bytes is not None:
            pages = min(pages, shape.max_layer_bytes * shape.layers // shape.page_bytes)
        if requested_bytes is None:
            return pages
        if requested_bytes < shape.page_bytes:
            raise UserError(
                f"A KV cache of {format_size(requested_bytes)} cannot hold one page of "
                f"{format_size(shape.page_bytes)}. Raise --kv-cache-memory."
            )
        if requested_bytes // shape.page_bytes > pages:
            logger.warning(
                "The KV cache asked for, %s, is more than the budget holds; lowered to %s.",
                format_size(requested_bytes),
                format_size(pages * shape.page_bytes),
            )
        return min(pages, requested_bytes // shape.page_bytes)


def _limit_that_holds(size_bytes: int) -> int:
    """Return the least limit, in whole MiB, that holds this size and its own headroom."""
    limit_bytes = size_bytes + headroom_bytes(int(size_bytes / (1 - _HEADROOM_SHARE)) + MIB)
    return ceil_div(limit_bytes, MIB) * MIB


def context_limit(model_tokens: int, requested_tokens: int | None, capacity_tokens: int) -> int:
    """Return the longest sequence that is served, which must fit the pool alone."""
    if requested_tokens is None:
        if capacity_tokens < model_tokens:
            logger.warning(
                "The context is lowered from the model's %s tokens to the %s that the KV cache holds.",
                f"{model_tokens:,}",
                f"{capacity_tokens:,}",
            )
        return min(model_tokens, capacity_tokens)
    if requested_tokens > capacity_tokens:
        raise UserError(
            f"--max-model-len {requested_tokens} is more than the {capacity_tokens} tokens that the KV cache "
            "holds. Lower it, or give the cache more memory."
        )
    return requested_tokens
