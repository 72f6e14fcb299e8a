"""The `pull`, `list` and `rm` commands download a model, show those on this disk, and delete one."""

import dataclasses
import json
import os
import shlex
import sys

import typer

from mlxserve.catalog.listing import ListedModel, answers_to, list_models, local_models
from mlxserve.catalog.locate import find_downloaded
from mlxserve.catalog.removal import delete_model, repo_of
from mlxserve.checkpoint.mtp import is_sidecar
from mlxserve.cli.cache import clear_deleted
from mlxserve.cli.servers import read_ledger
from mlxserve.cli.table import table
from mlxserve.core.errors import UserError
from mlxserve.core.terminal import printable_line
from mlxserve.core.units import format_size
from mlxserve.launcher import logs
from mlxserve.launcher.progress import ProgressDisplay
from mlxserve.launcher.pull import pull

_HEADINGS = ("NAME", "SOURCE", "FORMAT", "SIZE", "RUNS")


def pull_model(model: str) -> None:
    logs.log_to_terminal()
    with ProgressDisplay() as progress:
        path = pull(model, progress)
    print(printable_line(f"{model} is ready, in {path}"))
    words = f"MODEL --draft-model {shlex.quote(model)}" if is_sidecar(path) else shlex.quote(model)
    print(printable_line(f"Start it with: mlxserve run {words}"))


def remove_model(typed: str, is_confirmed: bool) -> None:
    model = find_downloaded(typed)
    names = {name.casefold() for name in (typed, *answers_to(model))}
    path = os.path.realpath(model.path)
    # It would go on writing its prompts to the disk. An older server gives only a name.
    users = (
        each for each in read_ledger().entries if each.model_path == path or each.name.casefold() in names
    )
    if loaded := next(users, None):
        raise UserError(f"{model.name} is loaded. Run `mlxserve stop {shlex.quote(loaded.name)}` first.")
    # Two revisions at one commit are the same files.
    listed = " and ".join(name for name, each in local_models().items() if each.path == model.path)
    if not is_confirmed:
        if not (sys.stdin and sys.stdin.isatty()):
            raise UserError(
                f"There is no terminal on which to ask before {model.name} is deleted. Add --yes."
            )
        question = f"Delete {listed} ({format_size(model.size_bytes)}) from the Hugging Face cache?"
        typer.confirm(printable_line(question), abort=True)
    delete_model(model)
    prompts_bytes = clear_deleted(names, repo_of(model).folder)
    prompts = f", and {format_size(prompts_bytes)} of its cached prompts" if prompts_bytes else ""
    print(printable_line(f"Deleted {listed} ({format_size(model.size_bytes)}){prompts}."))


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
