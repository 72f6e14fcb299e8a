"""Runs `bench`, for a model or for a URL."""

import contextlib
import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlxserve.cli.bench.client import TimedClient
from mlxserve.cli.bench.plan import BenchPlan
from mlxserve.cli.bench.plot import check_plot, save_plot
from mlxserve.cli.bench.results import document, has_failures
from mlxserve.cli.bench.servers import (
    NO_SPECULATION,
    SERVE,
    Launch,
    OwnServer,
    asks_for_speculation,
    exit_on_signals,
    with_two_keys,
)
from mlxserve.cli.bench.sweep import Contender, run_plan
from mlxserve.cli.bench.tables import as_text
from mlxserve.cli.bench.target import probe
from mlxserve.core.errors import UserError
from mlxserve.core.terminal import printable_line
from mlxserve.launcher.settings.flags import as_words
from mlxserve.launcher.settings.keys import as_variables
from mlxserve.launcher.settings.server_config import read_server_config


def run_bench(
    plan: BenchPlan,
    *,
    model: str | None,
    server_flags: dict[str, Any],
    url: str | None,
    name: str | None,
    api_key: str | None,
    as_json: bool,
    plot: Path | None,
    overwrite: bool = False,
) -> int:
    """Returns the exit status. `server_flags` holds those that were typed."""
    first_measure = next(iter(plan.cases()))
    if plot:
        check_plot(plot, overwrite)
    with contextlib.ExitStack() as cleanup:
        contender: Contender
        if url is not None and model is None:
            if server_flags:
                flag = as_words(server_flags)[0].partition("=")[0]
                raise UserError(f"{flag} is for a server that bench starts. Leave it out, or give a MODEL.")
            target = probe(TimedClient(url, api_key, plan.timeout), name)
            contender, label, may_speculate = (lambda _: target), target.model, True
        elif model is not None and url is None:
            if name or api_key:
                raise UserError("--model and --api-key are for a --url. Leave them out with a MODEL.")
            settings = {key: value for key, value in server_flags.items() if key != "config"}
            # This also refuses bad flags, before any download.
            server_config = read_server_config([model], settings, server_flags.get("config"))
            flags, wanted = server_config.flags, server_config.models[0].model
            found = find_model(wanted).absolute()
            # The server gets the flags too, and a path has no revisions.
            path = wanted if flags.revision else str(found)
            key = as_variables(flags.api_key)
            launch = Launch([*SERVE, path, *as_words(server_flags)], key, model=path)
            may_speculate = asks_for_speculation(launch) or flags.draft_model is not None
            # Answers to random words loop, and speculation would draft them all.
            for_sweeps = launch if may_speculate else replace(launch, environment={**key, **NO_SPECULATION})
            exit_on_signals()
            launches = {"text": launch, "fairness": with_two_keys(for_sweeps)}
            server = OwnServer(lambda measure: launches.get(measure, for_sweeps), plan.timeout)
            contender, label = cleanup.enter_context(server), model
            print(printable_line(f"Starting a server for {model}"), file=sys.stderr)
            contender(first_measure)
        else:
            raise UserError("Give either a MODEL to start a server for, or the --url of a running one.")
        report = document(plan, run_plan(plan, {label: contender}), [] if may_speculate else [label])
    print(json.dumps(report, indent=2) if as_json else as_text(report), flush=True)
    if plot:
        check_plot(plot, overwrite)  # the name may have been taken meanwhile
        save_plot(report, plot)
    return int(has_failures(report))


def find_model(model: str) -> Path:
    """Downloads here, where the progress shows."""
    from mlxserve.catalog.locate import locate
    from mlxserve.launcher.progress import ProgressDisplay

    with ProgressDisplay() as progress:
        return locate(model, progress)
