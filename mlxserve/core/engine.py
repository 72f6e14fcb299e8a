"""Drives a scheduler and a runner: schedule, launch, collect, update."""

from collections.abc import Callable

from mlxserve.core.request import Request
from mlxserve.core.scheduler.scheduler import EngineEvent, Scheduler
from mlxserve.core.status import EngineStats
from mlxserve.core.step import Runner, Step


class Engine:
    """Runs the step loop of one model. It is a plain object, so tests run it in their own process."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        on_done: Callable[[Step, Step], None] = lambda done, launched: None,
    ) -> None:
        """`on_done` is told which step was collected, and which was launched just before that."""
        self._scheduler = scheduler
        self._runner = runner
        self._on_done = on_done
        self.made_progress = False
        """Whether the last `advance` found anything to do."""
        self.before_launch: Callable[[list[Step]], None] = lambda steps: None
        """This is called with the steps in flight, the last of which is about to be launched."""

    @property
    def busy(self) -> bool:
        return self._scheduler.busy or bool(self._scheduler.in_flight)

    def add(self, request_id: int, request: Request, arrived_at: float = 0, queued_at: float = 0) -> None:
        self._scheduler.add(request_id, request, arrived_at, queued_at)

    def cancel(self, request_id: int) -> None:
        self._scheduler.remove(request_id)

    def stats(self) -> EngineStats:
        return self._scheduler.stats()

    def advance(self) -> list[EngineEvent]:
        """Launches one step and collects one. On a device that overlaps, it collects the one before."""
        if self._scheduler.groups.rebalanced:
            self.made_progress = True
            return self.shrink(None)
        step = self._scheduler.schedule()
        in_flight = self._scheduler.in_flight
        if step is not None:
            self.before_launch(list(in_flight))
            self._runner.launch(step)
        self.made_progress = bool(in_flight or self._scheduler.groups.rebalanced)
        if len(in_flight) <= (1 if step is not None and self._runner.overlaps else 0):
            return []
        done = in_flight[0]
        events = self._collect()
        if step is not None:
            self._on_done(done, step)
        return events

    def shrink(self, pages: int | None) -> list[EngineEvent]:
        """Shrinks the pools to this size, first by evicting and then by preempting. None rebalances them."""
        # A sequence must not be preempted and admitted again with a token still in flight.
        events = self._collect() if self._scheduler.in_flight else []
        full, *windowed = self._scheduler.shrink(pages)
        self._runner.shrink(*full)
        if windowed and self._runner.window_store:
            self._runner.window_store.shrink(*windowed[0])
        return events

    def _collect(self) -> list[EngineEvent]:
        return self._scheduler.update(self._runner.collect())
