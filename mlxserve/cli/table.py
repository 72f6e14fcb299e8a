"""Lays out the commands' tables as plain text, for a terminal or a pipe."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len, set_cell_size

from mlxserve.core.terminal import printable_line


def table(rows: Iterable[Sequence[str]]) -> str:
    """Align the columns. No cell is wrapped or shortened, which would spoil it for copying."""
    cells = [list(map(printable_line, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in cells)
