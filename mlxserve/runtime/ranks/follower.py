"""Runs a worker's share of the layers and of the KV pool, in step with rank 0."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from mlxserve import system
from mlxserve.checkpoint.checkpoint import Checkpoint
from mlxserve.core.errors import UserError
from mlxserve.core.settings import EngineSettings
from mlxserve.core.wire import Progress
from mlxserve.models.decoder import LayerStack
from mlxserve.models.sharding import JoinedLayers
from mlxserve.ops.base import Ops, Span, Tensor
from mlxserve.ops.collective import Collective
from mlxserve.runtime.paged.pools import KvPool
from mlxserve.runtime.ranks.messages import RunStep, Shrink, Transfer
from mlxserve.runtime.runner_factory import Report
from mlxserve.weights.loader import Loader

_NO_PAGES = np.empty(0, np.int32)


class Layers:
    """Loads a worker's share of the layers, and warms them up."""

    def __init__(self, share: Checkpoint, settings: EngineSettings, ops: Ops, report: Report) -> None:
        self.ops = ops
        self.process_bytes = system.resident_bytes()
        loader = Loader(share, self.ops, settings.quantize_bits, report)
        int8_kv = settings.kv_cache_dtype == "int8"
        self.stack = LayerStack.load(share.config, loader, self.ops, settings.page_tokens, int8_kv)
        loader.finish()
        self.weights_bytes = loader.loaded_bytes
        self._width = share.config.hidden_size
        report(Progress("Warming up"))
        self._warm_up()

    def zeros(self, rows: int) -> Tensor:
        return self.ops.xp.zeros((rows, self._width), self.ops.kv_dtype if self.ops.lazy else np.float32)

    def _warm_up(self) -> None:
        ops = self.ops
        caches = KvPool(ops, self.stack.specs, 1).caches
        hidden = self.stack(self.zeros(1) + 1, caches, [Span(0, 1, np.zeros(1, np.int32))])
        if not ops.xp.isfinite(hidden).all().item():
            raise UserError("Its layers' output is infinite or not a number. Copy the model to it again.")


class Follower:
    """Repeats on a worker each step, resize and page transfer that rank 0 makes."""

    def __init__(
        self, held: Layers, collective: Collective, ranks: int, rank: int, after_resize: Callable[[], None]
    ) -> None:
        self._held = held
        self._ops = held.ops
        self._collective = collective
        self._ranks, self._rank = ranks, rank
        self._layers = JoinedLayers(held.stack, collective)
        self._pool = KvPool(held.ops, held.stack.specs, 1, after_resize)
        self._pages: dict[int, NDArray[np.int32]] = {}

    def reserve(self, pages: int) -> None:
        self._pool.reserve(pages)

    def run(self, step: RunStep) -> None:
        for sequence_id in step.ended:
            self._pages.pop(sequence_id, None)
        spans = []
        for sequence_id, start, count, new_pages in step.spans:
            if new_pages:
                earlier = self._pages.get(sequence_id, _NO_PAGES)
                self._pages[sequence_id] = np.concatenate([earlier, np.array(new_pages, np.int32)])
            spans.append(Span(start, count, self._pages[sequence_id]))
        self._layers(self._held.zeros(sum(span.count for span in spans)), self._pool.caches, spans)
        # The step before must let go of the pool first, or this one's writes would copy it.
        self._ops.wait()
        self._layers.submit(self._pool.caches)

    def shrink(self, order: Shrink) -> None:
        self._pool.shrink(order.pages, order.moves)
        for sequence_id, pages in self._pages.items():
            self._pages[sequence_id] = np.array([order.moves.get(p, p) for p in pages.tolist()], np.int32)

    def transfer(self, order: Transfer) -> None:
        pool = self._pool
        if order.direction == "read":
            self._collective.gather(pool.read_rows(order.pages))
        else:
            self._ops.wait()
            rows = self._collective.sum(
                np.zeros((len(order.pages), self._ranks - 1, pool.page_bytes), np.uint8)
            )
            pool.write_rows(order.pages, rows[:, self._rank - 1])
