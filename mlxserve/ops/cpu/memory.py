"""Allocates memory for weights and KV pages, on huge pages where the system offers them."""

import contextlib
import mmap
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_SLAB_BYTES = 64 << 20
_CACHE_LINE_BYTES = 64

Advance: TypeAlias = Callable[[NDArray[np.int32], NDArray[np.uint8], NDArray[np.float32]], object]
"""Takes spans, the states and the spans' rows of inputs through a recurrent layer."""


def _map(size_bytes: int) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, max(size_bytes, 1), flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot reserve {size_bytes} bytes: {error}") from error
    if sys.platform == "linux":
        # A kernel built without huge pages refuses the advice.
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class Arena:
    """Lays matrices end to end, since most are too small to fill huge pages of their own.

    A slab is freed with the last of its arrays. Its unused end is never touched, and so costs nothing.
    """

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, size_bytes: int) -> NDArray[np.uint8]:
        if size_bytes > _SLAB_BYTES // 4:
            return np.frombuffer(_map(size_bytes), np.uint8)
        if size_bytes > len(self._free):
            self._free = np.frombuffer(_map(_SLAB_BYTES), np.uint8)
        taken = self._free[:size_bytes]
        self._free = self._free[size_bytes + -size_bytes % _CACHE_LINE_BYTES :]
        return taken


class CpuCache:
    """Holds one layer's KV as [pages, page_bytes], which cpu_kernels/kv_cache.h draws. Keep no view of it."""

    def __init__(self, pages: int, page_bytes: int) -> None:
        self._memory = _map(pages * page_bytes)
        self.pages = self._view(pages, page_bytes)

    @property
    def nbytes(self) -> int:
        return self.pages.nbytes

    def grow(self, pages: int) -> None:
        self.resize(pages)

    def shrink(self, pages: int, moves: Mapping[int, int]) -> None:
        for source, target in moves.items():
            self.pages[target] = self.pages[source]
        self.resize(pages)

    def read(self, pages: Sequence[int]) -> NDArray[np.uint8]:
        return self.pages[list(pages)]

    def write(self, pages: Sequence[int], contents: NDArray[np.uint8]) -> None:
        self.pages[list(pages)] = contents

    def resize(self, pages: int) -> None:
        """Remaps the memory, so nothing is copied or held twice."""
        held, page_bytes = self.pages.shape
        del self.pages
        try:
            self._memory.resize(max(pages * page_bytes, 1))
            held = pages
        except OSError as error:
            raise MemoryError(f"cannot grow the KV cache to {pages} pages: {error}") from error
        finally:
            self.pages = self._view(held, page_bytes)

    def _view(self, pages: int, page_bytes: int) -> NDArray[np.uint8]:
        return np.frombuffer(self._memory, np.uint8, pages * page_bytes).reshape(pages, page_bytes)


class CpuStates:
    """Holds one layer's states, a row for each slot up to the highest in use. See cpu_kernels/delta.h."""

    def __init__(self, state_bytes: int) -> None:
        self._rows = CpuCache(1, state_bytes)
        self._drafts: dict[int, NDArray[np.float32]] = {}
        self._advance: Advance | None = None

    @property
    def pages(self) -> NDArray[np.uint8]:
        return self._rows.pages

    def keep(self, slots: Collection[int]) -> None:
        self._rows.resize(max(slots, default=0) + 1)

    def read(self, slot: int) -> NDArray[np.uint8]:
        row: NDArray[np.uint8] = self.pages[slot]
        return row

    def write(self, slot: int, contents: NDArray[np.uint8]) -> None:
        self.pages[slot] = contents

    def hold_drafts(self, inputs: dict[int, NDArray[np.float32]], advance: Advance) -> None:
        """Keep each slot's rows of drafts, so that the accepted ones can go through the layer again."""
        self._drafts, self._advance = inputs, advance

    def accept(self, counts: Mapping[int, int]) -> None:
        accepted = {slot: rows[: counts[slot]] for slot, rows in self._drafts.items() if counts[slot]}
        self._drafts = {}
        if accepted and self._advance:
            # Of a span's start, the kernel only asks whether it is 0.
            spans = np.array([(1, len(rows), slot, 0) for slot, rows in accepted.items()], np.int32)
            self._advance(spans, self.pages, np.concatenate(list(accepted.values())))

    @contextlib.contextmanager
    def rewinding(self, slots: Collection[int]) -> Iterator[None]:
        before = self.pages[list(slots)]
        yield
        self.pages[list(slots)] = before
