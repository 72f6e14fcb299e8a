"""Shows downloads and loads: a bar on a terminal, occasional log lines elsewhere."""

import logging
import sys
import time
from typing import Self

import rich.progress
from rich.console import Console

from mlxserve.cli.logs import printable
from mlxserve.core.units import format_size
from mlxserve.core.wire import Progress

logger = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 5


class ProgressDisplay:
    def __init__(self) -> None:
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TextColumn("{task.fields[amount]}"),
            rich.progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("Starting", total=None, amount="")
        self._label = ""
        # By label, because models that load at the same time report in turns.
        self._next_log_at: dict[str, float] = {}

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        self._bar.disable = True

    def __call__(self, progress: Progress) -> None:
        total_bytes = progress.total_bytes or None
        amount = f"{format_size(progress.done_bytes)} of {format_size(total_bytes)}" if total_bytes else ""
        is_new, self._label = progress.label != self._label, progress.label
        if is_new:
            self._bar.remove_task(self._task)
            # Starting from what is done keeps a resumed download out of the estimate of speed.
            self._task = self._bar.add_task(
                printable(progress.label), total=total_bytes, completed=progress.done_bytes, amount=amount
            )
        self._bar.update(self._task, completed=progress.done_bytes, amount=amount)
        if self._bar.disable and time.monotonic() >= self._next_log_at.get(progress.label, 0):
            self._next_log_at[progress.label] = time.monotonic() + _LOG_EVERY_SECONDS
            logger.info("%s", f"{progress.label}: {amount}" if amount else progress.label)
