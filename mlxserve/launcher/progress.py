"""Shows downloads and loads: a bar on a terminal, occasional log lines elsewhere."""

import logging
import sys
import time
from typing import Self

import rich.progress
from rich.console import Console, RenderableType
from rich.live import Live

from mlxserve.core.terminal import printable
from mlxserve.core.units import format_size
from mlxserve.core.wire import Progress

logger = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 5


class ProgressDisplay:
    """A report is only noted, and the bar's own thread draws it, so a paused terminal holds up no load."""

    def __init__(self) -> None:
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TextColumn("{task.fields[amount]}"),
            rich.progress.TimeRemainingColumn(),
        )
        self._latest = Progress("Starting")
        self._task, self._label = self._bar.add_task("", total=None, amount=""), ""
        self._live = Live(
            console=Console(stderr=True), transient=True, refresh_per_second=10, get_renderable=self._drawn
        )
        self._has_bar = sys.stderr.isatty()
        # By label, because models that load at the same time report in turns.
        self._next_log_at: dict[str, float] = {}

    def __enter__(self) -> Self:
        if self._has_bar:
            self._live.start(refresh=True)
        return self

    def __exit__(self, *exception: object) -> None:
        self._has_bar = False
        self._live.stop()

    def __call__(self, progress: Progress) -> None:
        self._latest = progress
        if not self._has_bar and time.monotonic() >= self._next_log_at.get(progress.label, 0):
            self._next_log_at[progress.label] = time.monotonic() + _LOG_EVERY_SECONDS
            amount = _amount(progress)
            logger.info("%s", f"{progress.label}: {amount}" if amount else progress.label)

    def _drawn(self) -> RenderableType:
        progress = self._latest
        if progress.label != self._label:
            self._bar.remove_task(self._task)
            self._label = progress.label
            # Starting from what is done keeps a resumed download out of the estimate of speed.
            self._task = self._bar.add_task(
                printable(progress.label), total=progress.total_bytes or None, completed=progress.done_bytes
            )
        self._bar.update(self._task, completed=progress.done_bytes, amount=_amount(progress))
        return self._bar.get_renderable()


def _amount(progress: Progress) -> str:
    if not progress.total_bytes:
        return ""
    return f"{format_size(progress.done_bytes)} of {format_size(progress.total_bytes)}"
