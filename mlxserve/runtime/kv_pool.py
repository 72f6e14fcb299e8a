"""The memory behind the scheduler's page numbers."""

from collections.abc import Callable

from mlxserve.ops.base import AttentionSpec, Ops


class KvPool:
    def __init__(
        self, ops: Ops, spec: AttentionSpec, layers: int, pages: int, wire: Callable[[], None] | None = None
    ) -> None:
        self.spec = spec
        self.caches = [ops.new_cache(spec, pages) for _ in range(layers)]
        self._ops = ops
        self._pages = pages
        self._wire = wire
        if wire:
            wire()

    def reserve(self, pages: int) -> None:
        if pages <= self._pages:
            return
        self._ops.wait()
        # One layer at a time, so that the peak is the new pool and one old layer.
        for cache in self.caches:
            cache.grow(pages)
        self._pages = pages
        if self._wire:
            self._wire()
