"""Divides growing text into lines that are final, and a tail that later text may still change."""

import itertools

from rich.console import Console

from mlxserve.cli.chat.markdown import PARSER, Line, draw_markdown, draw_markdown_end, draw_plain

_LISTS = ("bullet_list_open", "ordered_list_open")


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
    """The first line of each outermost block or list item, and whether it is an item."""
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
