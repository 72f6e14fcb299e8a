"""Holds the memory behind the scheduler's page numbers, and the states of recurrent layers."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from mlxserve.checkpoint.layer_spec import DeltaShape
from mlxserve.models.decoder import LayerStack
from mlxserve.ops.base import AttentionSpec, Cache, LayerCache, Ops, Tensor


class StatePool:
    """Holds the recurrent layers' states. It takes memory as sequences join, and frees it as they leave."""

    def __init__(self, ops: Ops, shapes: Sequence[DeltaShape]) -> None:
        self.layers = [ops.new_states(shape) for shape in shapes]
        self.slots: dict[int, int] = {}
        """This gives each sequence's slot, and is empty for a model without such layers."""
        self.sizes_bytes = [shape.state_bytes for shape in shapes]

    def update(self, ended: Sequence[int], started: Sequence[int]) -> None:
        if not self.layers:
            return
        if ended:
            for sequence_id in ended:
                del self.slots[sequence_id]
            self._keep()
        if started:
            taken = set(self.slots.values())
            free = (slot for slot in itertools.count() if slot not in taken)
            self.slots.update(zip(started, free, strict=False))
            self._keep()

    def read(self, sequence_id: int) -> list[Tensor]:
        """Return the bytes of each layer, which the caller must not keep."""
        return [layer.read(self.slots[sequence_id]) for layer in self.layers]

    def write(self, sequence_id: int, contents: Iterable[Tensor]) -> None:
        """Set the state of a sequence that has just started."""
        for layer, part in zip(self.layers, contents, strict=True):
            layer.write(self.slots[sequence_id], part)

    def accept(self, counts: Mapping[int, int]) -> None:
        """Advance each sequence that had drafts in the last step by this many of them."""
        for layer in self.layers:
            layer.accept({self.slots[sequence_id]: count for sequence_id, count in counts.items()})

    @contextlib.contextmanager
    def rewinding(self, sequence_ids: Sequence[int]) -> Iterator[None]:
        """Undo, at the end of the block, the steps that these sequences take in it."""
        with contextlib.ExitStack() as stack:
            for layer in self.layers if sequence_ids else ():
                stack.enter_context(layer.rewinding([self.slots[each] for each in sequence_ids]))
            yield

    def _keep(self) -> None:
        slots = set(self.slots.values())
        for layer in self.layers:
            layer.keep(slots)


def layer_caches(
    stack: LayerStack, pages: Sequence[LayerCache], states: StatePool, window_pages: Sequence[LayerCache] = ()
) -> list[Cache]:
    """Return each layer's cache: the next of its kind, or that of the layer whose KV it reads."""
    paged, recurrent = iter(pages), iter(states.layers)
    windowed = iter(window_pages) if window_pages else paged
    caches: list[Cache] = []
    for layer in stack.layers:
        if layer.kv_layer is not None:
            caches.append(caches[layer.kv_layer])
        elif layer.spec is None:
            caches.append(next(recurrent))
        else:
            caches.append(next(windowed if layer.spec.window_tokens else paged))
    return caches


class KvPool:
    """Holds the keys and values of a group of layers. A page is cut among the layers by their own sizes.

    Resizes go one layer at a time, so that their peak is the larger pool and one layer more.
    """

    def __init__(
        self,
        ops: Ops,
        specs: Sequence[AttentionSpec],
        pages: int,
        after_resize: Callable[[], None] = lambda: None,
    ) -> None:
        self.page_tokens, self.xp = specs[0].page_tokens, ops.xp
        self.caches = [ops.new_cache(spec, pages) for spec in specs]
        self.shares_bytes = [cache.nbytes // pages for cache in self.caches]
        """Each layer has this much of a page."""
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
        return [row.tobytes() for row in self.read_rows(pages)]

    def write(self, contents: Mapping[int, bytes]) -> None:
        self.write_rows(
            list(contents), np.stack([np.frombuffer(each, np.uint8) for each in contents.values()])
        )

    def read_rows(self, pages: Sequence[int]) -> NDArray[np.uint8]:
        """Return a row for each page, which is its share of every layer in turn."""
        return np.concatenate([np.asarray(layer) for layer in self.read_layers(pages)], axis=1)

    def write_rows(self, pages: Sequence[int], rows: NDArray[np.uint8]) -> None:
        layers = np.split(rows, np.cumsum(self.shares_bytes[:-1], dtype=np.intp), axis=1)
        self.write_layers(pages, map(self.xp.array, layers))

    def read_layers(self, pages: Sequence[int]) -> list[Tensor]:
        """Return a copy, on the device, of each layer's share of these pages, as a row of bytes a page."""
        layers = [cache.read(pages) for cache in self.caches]
        # Until they are computed they hold the pool, which the next write would then copy.
        self._ops.submit(layers, ())
        self._ops.wait()
        return layers

    def write_layers(self, pages: Sequence[int], layers: Iterable[Tensor]) -> None:
        self._ops.wait()
        for cache, contents in zip(self.caches, layers, strict=True):
            cache.write(pages, contents.reshape(len(pages), -1))
        self._ops.submit((), self.caches)

    @property
    def page_bytes(self) -> int:
        return sum(self.shares_bytes)

    def shrink(self, pages: int, moves: Mapping[int, int]) -> None:
        pages = max(pages, 1)  # not every array may be empty
        if pages >= self._pages:
            return
        self._ops.wait()
        for cache in self.caches:
            cache.shrink(pages, moves)
        self._pages = pages
        self._after_resize()
