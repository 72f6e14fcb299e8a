"""The memory behind the scheduler's page numbers."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

import numpy as np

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

    def read(self, pages: Sequence[int]) -> list[bytes]:
        self._ops.wait()
        layers = [cache.read(pages) for cache in self.caches]
        return [b"".join(layer[row].data for layer in layers) for row in range(len(pages))]

    def write(self, contents: Mapping[int, bytes]) -> None:
        self._ops.wait()
        rows = [np.frombuffer(content, np.uint8) for content in contents.values()]
        ends = accumulate(cache.nbytes // self._pages for cache in self.caches)
        start = 0
        for cache, end in zip(self.caches, ends, strict=True):
            cache.write(list(contents), np.stack([row[start:end] for row in rows]))
            start = end

    @property
    def page_bytes(self) -> int:
        return sum(cache.nbytes for cache in self.caches) // self._pages

    def shrink(self, pages: int, moves: Mapping[int, int]) -> None:
        pages = max(pages, 1)  # not every array may be empty
        if pages >= self._pages:
            return
        self._ops.wait()
        for cache in self.caches:
            cache.shrink(pages, moves)
        self._pages = pages
        self._after_resize()
