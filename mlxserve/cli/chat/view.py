"""Shows an answer while it streams. Final lines are printed once; only the tail is drawn again."""

import asyncio
import itertools
import time
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.segment import SegmentLines
from rich.spinner import Spinner
from rich.text import Text

from mlxserve.cli.chat.markdown import PARSER, Line, draw_markdown, draw_markdown_end, draw_plain
from mlxserve.core.terminal import printable_prose

_LISTS = ("bullet_list_open", "ordered_list_open")

_FRAME_SECONDS = 0.08
# Drawing competes with the model for the CPU, so a costly frame buys a longer pause.
_PAUSE_PER_CPU_SECOND = 20
# A tail that scrolled off the top could not be erased.
_SPARE_ROWS = 2


class MarkdownFlow:
    """A block, or an item of a list, is final once a whole line of the next one has come."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self.pending = ""

    def take_final(self) -> list[Line]:
        lines = self.pending.split("\n")
        drawn: list[Line] = []
        taken = 0
        for (start, is_item), (end, next_is_item) in itertools.pairwise(_block_starts(lines[:-1])):
            drawn += draw_markdown(self._console, "\n".join(lines[start:end]))
            is_tight_list = is_item and next_is_item and lines[end - 1].strip()
            if not is_tight_list:
                drawn.append([])
            taken = end
        self.pending = "\n".join(lines[taken:])
        return drawn

    def tail(self, height: int) -> list[Line]:
        return draw_markdown_end(self._console, self.pending, height)

    def take_all(self) -> list[Line]:
        self.pending += "\n"
        drawn = self.take_final() + draw_markdown(self._console, self.pending)
        self.pending = ""
        return drawn


def _block_starts(lines: list[str]) -> list[tuple[int, bool]]:
    """Find the first line of each outermost block or list item, and whether it is an item."""
    starts = []
    for token in PARSER.parse("\n".join(lines)):
        is_item = token.type == "list_item_open" and token.level == 1
        if token.map and (is_item or (token.level == 0 and token.type not in _LISTS)):
            starts.append((token.map[0], is_item))
    return starts


class ThinkingFlow:
    """Dim plain text. A line is final once text follows it."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self.pending = ""

    def take_final(self) -> list[Line]:
        final = self.pending.rstrip().rpartition("\n")[0]
        self.pending = self.pending[len(final) :].removeprefix("\n")
        drawn = draw_plain(self._console, final, "dim")
        return [*drawn, []] if drawn and final.endswith("\n") else drawn

    def tail(self, height: int) -> list[Line]:
        return draw_plain(self._console, self.pending, "dim")[-height:]

    def take_all(self) -> list[Line]:
        drawn = draw_plain(self._console, self.pending, "dim")
        self.pending = ""
        return drawn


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
                self._flow.pending += printable_prose(text)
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
