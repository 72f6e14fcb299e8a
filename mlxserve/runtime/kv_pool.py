"""The memory behind the scheduler's page numbers."""

from collections.abc import Callable, Mapping

from mlxserve.ops.base import AttentionSpec, Ops


class KvPool:
    """Resizes go one layer at a time, so that their peak is the larger pool and one layer more."""

    def __init__(
        self,
        ops: Ops,
        spec: AttentionSpec,
        layers: int,
        pages: int,
        after_resize: Callable[[], None] = lambda: None,
    ) -> None:
        self.spec = spec
        self.caches = [ops.new_cache(spec, pages) for _ in range(layers)]
        self._ops = ops
        self._pages = pages
        self._after_resize = after_resize
        after_resize()

    def reserve(self, pages: int) -> None:
        if pages <= self._pages:
            return
        self._ops.wait()
        for cache in self.caches:
            cache.grow(pages)
        self._pages = pages
        self._after_resize()

    def shrink(self, pages: int, moves: Mapping[int, int]) -> None:
        pages = max(pages, 1)  # not every array may be empty
        if pages >= self._pages:
            return
        self._ops.wait()
        for cache in self.caches:
            cache.shrink(pages, moves)
        self._pages = pages
        self._after_resize()
