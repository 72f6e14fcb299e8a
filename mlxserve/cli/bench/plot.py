"""Draws the results as a picture, with a panel for each measure and a colour for each server."""

import importlib.util
import math
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from mlxserve.cli.bench.plan import MEASURES
from mlxserve.cli.bench.results import Json, mean_depth, measured
from mlxserve.core.errors import UserError
from mlxserve.core.terminal import printable_line

_PANEL_INCHES = (5.2, 3.6)
# Title, x axis, y axis.
_LABELS = {
    "prefill": ("Prefill", "tokens in the prompt", "tok/s"),
    "decode": ("Decode, one client", "tokens in the answer", "tok/s"),
    "depth": ("Decode at depth", "tokens in the context", "tok/s"),
    "concurrency": ("Clients at once", "clients", "tok/s in total"),
    "freeze": ("Beside a long prompt (lower is better)", "", "ms"),
    "fairness": ("First token beside a busy client (lower is better)", "", "ms"),
    "text": ("Real text", "", "tok/s"),
}
_FREEZE_BARS = {"longest pause": "longest_pause_ms", "short prompt's first token": "short_first_token_ms"}


def check_writable(path: Path, overwrite: bool = False) -> None:
    """Refuses a path for results that cannot be written or, unless `overwrite`, that holds something."""
    if (
        path.is_dir()
        or not path.parent.is_dir()
        or not os.access(path if path.exists() else path.parent, os.W_OK)
    ):
        raise UserError(f"Cannot write {path}. Name a file in a folder that exists and is yours.")
    if not overwrite and path.is_file() and path.stat().st_size:
        raise UserError(f"{path} exists, so it was left alone. Name another file, or add --overwrite.")


def check_plot(path: Path, overwrite: bool = False) -> None:
    """Raise UserError for all that can be refused before minutes of measuring."""
    if path.suffix.lower() not in (".png", ".svg"):
        raise UserError(f"--plot {path} must end in .png or .svg.")
    check_writable(path, overwrite)
    check_matplotlib()


def check_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise UserError(
            f"A plot needs matplotlib. Run: {shlex.quote(sys.executable)} -m pip install matplotlib"
        )


def save_plot(report: Json, path: Path) -> None:
    from matplotlib.figure import Figure

    servers = report["servers"]
    measures = [name for name in MEASURES if any(measured(server["results"], name) for server in servers)]
    columns = 3 if len(measures) > 4 else 2 if len(measures) > 1 else 1
    rows = math.ceil(len(measures) / columns) or 1
    figure = Figure((columns * _PANEL_INCHES[0], rows * _PANEL_INCHES[1] + 0.4), layout="constrained")
    legend: dict[str, Any] = {}
    for place, measure in enumerate(measures, 1):
        axes = figure.add_subplot(rows, columns, place)
        title, x_label, y_label = _LABELS[measure]
        axes.set(title=title, xlabel=x_label, ylabel=y_label, axisbelow=True)
        is_curve = measure == "depth" and any(server["cliff"] for server in servers)
        (_depth_curves if is_curve else _bars)(axes, servers, measure)
        axes.set_ylim(bottom=0)
        axes.grid(axis="y", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        legend |= {name: mark for mark, name in zip(*axes.get_legend_handles_labels(), strict=True)}
    # matplotlib reads text between dollar signs as a formula.
    names = [printable_line(name).replace("$", r"\$") for name in legend]
    figure.legend(list(legend.values()), names, loc="outside upper center", ncols=2 * columns, frameon=False)
    try:
        figure.savefig(path, dpi=130)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --plot.") from None


def _with_range(spreads: list[Json]) -> tuple[list[float], list[list[float]]]:
    below = [spread["median"] - spread["min"] for spread in spreads]
    above = [spread["max"] - spread["median"] for spread in spreads]
    return [spread["median"] for spread in spreads], [below, above]


def _depth_curves(axes: Any, servers: list[Json], measure: str) -> None:
    axes.set(title="Time per token (lower is better)", ylabel="ms")
    for index, server in enumerate(servers):
        if not (rows := measured(server["results"], measure)):
            continue
        depths = list(map(mean_depth, rows))
        rates = [row["tokens_per_second"] for row in rows]
        times, ranges = _with_range(
            [{"median": 1000 / r["median"], "min": 1000 / r["max"], "max": 1000 / r["min"]} for r in rates]
        )
        axes.errorbar(depths, times, ranges, fmt="o", color=f"C{index}", capsize=2, label=server["name"])
        if fit := server["cliff"]:
            line = [fit["intercept_ms"] + fit["slope_ms_per_1000_tokens"] * depth / 1000 for depth in depths]
            axes.plot(depths, line, "--", color=f"C{index}", linewidth=1)
    axes.set_xlim(left=0)
    axes.set_ylim(top=1.05 * axes.get_ylim()[1])


def _bars(axes: Any, servers: list[Json], measure: str) -> None:
    heights = [_heights(server, measure) for server in servers]
    groups = list(dict.fromkeys(group for by_group in heights for group in by_group))
    width = 0.8 / len(servers)
    for index, (server, by_group) in enumerate(zip(servers, heights, strict=True)):
        if not by_group:
            continue
        places = [groups.index(group) - 0.4 + (index + 0.5) * width for group in by_group]
        medians, ranges = _with_range(list(by_group.values()))
        bars = axes.bar(places, medians, width, yerr=ranges, color=f"C{index}", label=server["name"])
        axes.bar_label(bars, [f"{value:.{0 if value >= 20 else 1}f}" for value in medians], fontsize=8)
    axes.set_xticks(range(len(groups)), groups)
    axes.set_xlim(-0.7, len(groups) - 0.3)
    axes.margins(y=0.1)


def _heights(server: Json, measure: str) -> dict[str, Json]:
    rows = measured(server["results"], measure)
    if measure == "freeze":
        return {label: row[key] for row in rows for label, key in _FREEZE_BARS.items()}
    key = "newcomer_first_token_ms" if measure == "fairness" else "tokens_per_second"
    return {str(row["size"]): row[key] for row in rows}
