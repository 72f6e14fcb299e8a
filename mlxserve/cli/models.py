"""The `pull` and `list` commands download a model, and show those on this disk."""

import dataclasses
import json
import shlex

from mlxserve.catalog.listing import ListedModel, list_models
from mlxserve.catalog.locate import locate_with_head
from mlxserve.checkpoint.mtp import is_sidecar
from mlxserve.checkpoint.opening import open_model
from mlxserve.cli.table import table
from mlxserve.core.terminal import printable_line
from mlxserve.core.units import format_size
from mlxserve.launcher import logs
from mlxserve.launcher.progress import ProgressDisplay

_HEADINGS = ("NAME", "SOURCE", "FORMAT", "SIZE", "RUNS")


def pull_model(model: str) -> None:
    logs.log_to_terminal()
    with ProgressDisplay() as progress:
        path, _ = locate_with_head(model, progress, refresh=True)
        is_head = is_sidecar(path)
        path = path if is_head else open_model(path).path
    print(printable_line(f"{model} is ready, in {path}"))
    words = f"MODEL --draft-model {shlex.quote(model)}" if is_head else shlex.quote(model)
    print(printable_line(f"Start it with: mlxserve run {words}"))


def print_models(as_json: bool) -> None:
    models = list_models()
    if as_json:
        print(json.dumps({"models": [dataclasses.asdict(model) for model in models]}, indent=2))
    elif models:
        _print_table(models)
    else:
        print("There are no models on this disk yet. Fetch one, as in `mlxserve pull qwen3:4b`.")


def _print_table(models: list[ListedModel]) -> None:
    print(table([_HEADINGS, *map(_row, models)]))
    if problems := [f"{model.name}: {model.problem}" for model in models if model.problem]:
        print("", *map(printable_line, problems), sep="\n")


def _row(model: ListedModel) -> tuple[str, ...]:
    also = f", also as {', '.join(model.aliases)}" if model.aliases else ""
    return (
        shlex.quote(model.name),
        model.source,
        f"{model.format} {model.quantization or ''}",
        format_size(model.size_bytes),
        f"yes{also}" if model.runnable else "no, see below",
    )
