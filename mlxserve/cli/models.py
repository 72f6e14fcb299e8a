"""`pull` and `list`."""

import dataclasses
import json
import shlex

from rich.cells import cell_len

from mlxserve.catalog.listing import ListedModel, list_models
from mlxserve.catalog.locate import locate
from mlxserve.checkpoint.formats import open_checkpoint
from mlxserve.cli import logs
from mlxserve.cli.progress import ProgressDisplay
from mlxserve.core.units import format_size

_HEADINGS = ("NAME", "SOURCE", "FORMAT", "SIZE", "RUNS")


def pull_model(model: str) -> None:
    logs.log_to_terminal()
    with ProgressDisplay() as progress:
        checkpoint = open_checkpoint(locate(model, progress, refresh=True))
    print(_one_line(f"{model} is ready, in {checkpoint.path}"))
    print(_one_line(f"Start it with: mlxserve run {shlex.quote(model)}"))


def print_models(as_json: bool) -> None:
    models = list_models()
    if as_json:
        print(json.dumps({"models": [dataclasses.asdict(model) for model in models]}, indent=2))
    elif models:
        _print_table(models)
    else:
        print("There are no models on this disk yet. Fetch one, as in `mlxserve pull qwen3:4b`.")


def _print_table(models: list[ListedModel]) -> None:
    # Padded by hand: a table that wraps or shortens a name would spoil it for copying.
    rows = [_HEADINGS, *(tuple(map(_one_line, _row(model))) for model in models)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        print("  ".join(cells).rstrip())
    if problems := [f"{model.name}: {model.problem}" for model in models if model.problem]:
        print("", *map(_one_line, problems), sep="\n")


def _row(model: ListedModel) -> tuple[str, ...]:
    also = f", also as {', '.join(model.aliases)}" if model.aliases else ""
    return (
        shlex.quote(model.name),
        model.source,
        f"{model.format} {model.quantization or ''}",
        format_size(model.size_bytes),
        f"yes{also}" if model.runnable else "no, see below",
    )


def _one_line(text: str) -> str:
    """File names may hold newlines, direction marks and bytes that are not UTF-8."""
    return "".join(symbol if symbol.isprintable() else ascii(symbol)[1:-1] for symbol in text)
