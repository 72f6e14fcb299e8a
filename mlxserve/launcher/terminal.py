"""Plain text for a terminal or a pipe. Names in it come from files and other processes."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len, set_cell_size


def inert(text: str) -> str:
    """On one line, without escape sequences, direction marks or bytes that are not UTF-8."""
    return "".join(symbol if symbol.isprintable() else ascii(symbol)[1:-1] for symbol in text)


def table(rows: Iterable[Sequence[str]]) -> str:
    """Never wraps or shortens a cell, which would spoil it for copying."""
    cells = [list(map(inert, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in cells)
