"""How much of a device's memory the KV pool may take, and what context that allows."""

import logging
from dataclasses import dataclass

from mlxserve.core.errors import UserError
from mlxserve.core.settings import MemorySettings
from mlxserve.core.units import GIB, MIB, format_size

logger = logging.getLogger(__name__)

# Headroom covers what measurements miss, and processes that have started but have no share yet.
_HEADROOM_SHARE = 0.05
_MIN_HEADROOM_BYTES = 64 * MIB
_MAX_HEADROOM_BYTES = 4 * GIB


def headroom_bytes(limit_bytes: int) -> int:
    return min(max(int(limit_bytes * _HEADROOM_SHARE), _MIN_HEADROOM_BYTES), _MAX_HEADROOM_BYTES)


def memory_limit_bytes(device_bytes: int, settings: MemorySettings) -> int:
    """The user's flags can lower the device's limit, never raise it."""
    if settings.limit_bytes is not None and settings.limit_bytes > device_bytes:
        logger.warning(
            "--memory-limit %s is more than this device offers; using %s.",
            format_size(settings.limit_bytes),
            format_size(device_bytes),
        )
    return min(int(device_bytes * (settings.utilization or 1)), settings.limit_bytes or device_bytes)


@dataclass(frozen=True)
class PoolShape:
    layers: int
    page_tokens: int
    bytes_per_token: int
    max_layer_bytes: int | None = None
    """The largest single buffer that the device can make."""

    @property
    def page_bytes(self) -> int:
        return self.page_tokens * self.bytes_per_token


@dataclass(frozen=True)
class Budget:
    limit_bytes: int
    weights_bytes: int
    scratch_bytes: int = 0

    @property
    def headroom_bytes(self) -> int:
        return headroom_bytes(self.limit_bytes)

    @property
    def free_bytes(self) -> int:
        return self.limit_bytes - self.weights_bytes - self.scratch_bytes - self.headroom_bytes

    def require(self, kv_bytes: int) -> None:
        if self.free_bytes >= kv_bytes:
            return
        scratch = f", {format_size(self.scratch_bytes)} of scratch" if self.scratch_bytes else ""
        raise UserError(
            f"The model does not fit: {format_size(self.weights_bytes)} of weights{scratch} and "
            f"{format_size(self.headroom_bytes)} of headroom leave no room for a KV cache in the "
            f"{format_size(self.limit_bytes)} available. Use --quantize 4 or a smaller model, lower "
            "--max-num-seqs or --max-num-batched-tokens, or raise --memory-limit if you set it."
        )

    def capacity_pages(self, shape: PoolShape, requested_bytes: int | None = None) -> int:
        """The most pages the pool may grow to."""
        # A resize holds one layer twice.
        resize_page_bytes = shape.page_bytes + shape.page_bytes // shape.layers
        self.require(resize_page_bytes)
        pages = self.free_bytes // resize_page_bytes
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


def context_limit(model_tokens: int, requested_tokens: int | None, capacity_tokens: int) -> int:
    """The longest sequence served: it must fit the pool alone."""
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
