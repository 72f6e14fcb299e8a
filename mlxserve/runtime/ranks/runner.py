"""Runs steps on rank 0, and passes each of them on to the other ranks."""

from collections.abc import Mapping, Sequence

import numpy as np

from mlxserve.core.step import Step, StepResult
from mlxserve.models.sharding import JoinedLayers
from mlxserve.ops.collective import Collective
from mlxserve.runtime.paged.runner import PagedRunner
from mlxserve.runtime.ranks.messages import Done, Reserve, RunStep, Shrink, Transfer
from mlxserve.runtime.ranks.worker_group import WorkerGroup


def run_of(step: Step) -> RunStep:
    chunks = sorted(step.chunks, key=lambda chunk: chunk.count)  # as the paged runner lays them out
    return RunStep(step.ended, tuple((c.sequence_id, c.start, c.count, c.new_pages) for c in chunks))


class LeadingRunner:
    """Wraps the paged runner, so that every rank makes the same steps and resizes."""

    window_store = None

    def __init__(self, runner: PagedRunner, workers: WorkerGroup, collective: Collective) -> None:
        self._runner = runner
        self._workers = workers
        model = runner.model
        model.stack = self._layers = JoinedLayers(model.stack, collective)
        self.store = _GatheredStore(runner, workers, collective)

    @property
    def overlaps(self) -> bool:
        return self._runner.overlaps

    def launch(self, step: Step) -> None:
        self.store.reserve(step.pool_pages)
        with self._workers.waiting():
            self._workers.tell(run_of(step))
            self._runner.launch(step)
            self._layers.submit()

    def collect(self) -> StepResult:
        with self._workers.waiting():
            return self._runner.collect()

    def shrink(self, pages: int, moves: Mapping[int, int]) -> None:
        self._workers.tell(Shrink(pages, dict(moves)))
        self._runner.shrink(pages, moves)
        self._workers.answers(Done)
        self.store.pool_pages = min(self.store.pool_pages, pages)


class _GatheredStore:
    """Implements `PageStore` over all ranks. A page's contents are those of every rank in turn."""

    def __init__(self, runner: PagedRunner, workers: WorkerGroup, collective: Collective) -> None:
        self._own = runner.store
        self._workers = workers
        self._collective = collective
        self.pool_pages = 0

    def reserve(self, pages: int) -> None:
        """Grows every rank's pool, and waits for all.

        A resize can take seconds, and macOS kills the GPU work of a rank that waits that long in a sum.
        """
        if pages <= self.pool_pages:
            return
        self._workers.tell(Reserve(pages))
        with self._workers.waiting():
            self._own.reserve(pages)
        self._workers.answers(Done)
        self.pool_pages = pages

    def read(self, pages: Sequence[int]) -> list[bytes]:
        with self._workers.waiting():
            self._workers.tell(Transfer("read", tuple(pages)))
            own = np.stack([np.frombuffer(page, np.uint8) for page in self._own.read(pages)])
            return [page.tobytes() for page in self._collective.gather(own).swapaxes(0, 1)]

    def write(self, contents: Mapping[int, bytes]) -> None:
        with self._workers.waiting():
            self._workers.tell(Transfer("write", tuple(contents)))
            rows = np.stack([np.frombuffer(page, np.uint8) for page in contents.values()])
            rows = rows.reshape(len(contents), self._workers.ranks.size, -1)
            self._own.write({page: row[0].tobytes() for page, row in zip(contents, rows, strict=True)})
            self._collective.sum(rows[:, 1:].copy())

    def save(self, sequence_id: int, pages: Sequence[int]) -> None:
        raise ValueError("only a model with recurrent layers has snapshots, and it runs on one rank")

    def vacate(self, sequence_id: int) -> None:
        """Does nothing, since the sequence's pages are in the pools already."""
