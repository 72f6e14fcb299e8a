"""Drives a scheduler and a runner: schedule, launch, collect, update."""

from mlxserve.core.request import Request
from mlxserve.core.scheduler import Event, Scheduler
from mlxserve.core.status import EngineStats
from mlxserve.core.step import Runner


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._steps_in_flight = 0

    @property
    def busy(self) -> bool:
        return self._scheduler.busy or self._steps_in_flight > 0

    def add(self, request_id: int, request: Request) -> None:
        self._scheduler.add(request_id, request)

    def cancel(self, request_id: int) -> None:
        self._scheduler.remove(request_id)

    def stats(self) -> EngineStats:
        return self._scheduler.stats()

    def advance(self) -> list[Event]:
        """Launch one step and collect one. On a device that overlaps, the one collected is the one before."""
        step = self._scheduler.schedule()
        if step is not None:
            self._runner.launch(step)
            self._steps_in_flight += 1
        keep_in_flight = 1 if step is not None and self._runner.overlaps else 0
        if self._steps_in_flight <= keep_in_flight:
            return []
        self._steps_in_flight -= 1
        return self._scheduler.update(self._runner.collect())
