"""Shows an answer while it streams. Final lines are printed once; only the tail is drawn again."""

import asyncio
import time
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.segment import SegmentLines
from rich.spinner import Spinner
from rich.text import Text

from mlxserve.cli.chat.flow import MarkdownFlow, ThinkingFlow
from mlxserve.cli.chat.markdown import Line
from mlxserve.cli.chat.safe_text import inert

_FRAME_SECONDS = 0.08
# Drawing competes with the model for the CPU, so a costly frame buys a longer pause.
_PAUSE_PER_CPU_SECOND = 20
# A tail that scrolled off the top could not be erased.
_SPARE_ROWS = 2


class AnswerView:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(
            Spinner("dots", Text("Ctrl-C stops", style="dim"), style="dim"),
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._flow: MarkdownFlow | ThinkingFlow | None = None
        self._final: list[Line] = []
        self._changed = False

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.update("")
        self._live.stop()
        if self._flow:
            self._final += self._flow.take_all()
        self._print_final()

    def add(self, reasoning: str, content: str) -> None:
        for kind, text in ((ThinkingFlow, reasoning), (MarkdownFlow, content)):
            if text.strip() and not isinstance(self._flow, kind):
                if self._flow:
                    self._final += [*self._flow.take_all(), []]
                self._flow = kind(self._console)
            if text and isinstance(self._flow, kind):
                self._flow.pending += inert(text)
                self._changed = True

    async def animate(self) -> None:
        """Draws frames until it is cancelled."""
        while True:
            before = time.thread_time()
            self._draw()
            await asyncio.sleep(max(_FRAME_SECONDS, (time.thread_time() - before) * _PAUSE_PER_CPU_SECOND))

    def _draw(self) -> None:
        if self._flow is None:
            self._live.refresh()
        elif self._changed:
            self._changed = False
            self._final += self._flow.take_final()
            tail = self._flow.tail(max(1, self._console.height - _SPARE_ROWS))
            # One write for the whole frame, so that it does not flicker.
            with self._console:
                if self._final:
                    self._live.update("", refresh=True)
                    self._print_final()
                self._live.update(SegmentLines(tail, new_lines=True), refresh=True)

    def _print_final(self) -> None:
        if self._final:
            self._console.print(SegmentLines(self._final, new_lines=True), end="")
            self._final = []
