"""Writes a report as text, HTML or JSON, with nothing in it that says whose machine it is about."""

import copy
import html
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from mlxserve.catalog.aliases import aliases
from mlxserve.cli.bench.results import Json
from mlxserve.cli.bench.tables import as_text
from mlxserve.cli.inspection.doctor import checks_text
from mlxserve.cli.inspection.redaction import Redactor
from mlxserve.cli.terminal import inert, table
from mlxserve.core.checks import REFERENCE_SHAPE_NAME, Check
from mlxserve.core.errors import UserError
from mlxserve.core.units import format_size

RANDOM_MODEL_NAME = "random weights"
_TITLE = "mlxserve report"
_STYLE = "body{font-family:sans-serif;margin:2em}svg{max-width:100%;height:auto}"
_TIMING_HEADS = ("Kernel", "Batch", "Depth", "Kernel, µs", "Plain MLX, µs", "Choice")


def write_report(report: Json, path: Path, draw: Callable[[Json], str] | None = None) -> None:
    """Writes the format that the path's suffix names. `draw` gives a picture for HTML, as SVG."""
    report = Redactor()(_without_private_models(report))
    match path.suffix.lower():
        case ".json":
            text = json.dumps(report, indent=1)
        case ".html" | ".htm":
            text = (
                f'<!doctype html>\n<meta charset="utf-8">\n<title>{_TITLE}</title>\n<style>{_STYLE}</style>\n'
            )
            text += f"<h1>{_TITLE}</h1>\n{draw(report) if draw else ''}"
            for title, body in _sections(report):
                text += f"<h2>{html.escape(title)}</h2>\n<pre>{html.escape(body, quote=False)}</pre>\n"
        case _:
            text = "\n\n".join(
                [f"# {_TITLE}", *(f"## {title}\n\n{body}" for title, body in _sections(report))]
            )
    try:
        path.write_text(f"{text}\n", encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Name a file somewhere else.") from None


def is_public(model: str) -> bool:
    """Returns whether a report may name this model. Any other name could be a path or a private model's."""
    public = {*aliases(), *aliases().values(), RANDOM_MODEL_NAME, REFERENCE_SHAPE_NAME}
    return model.casefold() in map(str.casefold, public)


def _without_private_models(report: Json) -> Json:
    """Kernel timings are stored under the name of a model that the user ran."""
    report = copy.deepcopy(report)
    for check in report.get("doctor", {}).get("checks", ()):
        private = [timed for timed in check["measurements"] or () if not is_public(timed["model"])]
        # The longest first, since one name may end with another.
        for number, timed in enumerate(sorted(private, key=lambda each: -len(each["model"])), 1):
            label = f"(model {number})"
            check["detail"] = check["detail"].replace(f"{timed['model']}: kernels in", f"{label}: kernels in")
            timed["model"] = label
    return report


def _timed_shapes(report: Json) -> list[Json]:
    checks = report.get("doctor", {}).get("checks", ())
    return [timed for check in checks for timed in check["measurements"] or ()]


def _sections(report: Json) -> Iterator[tuple[str, str]]:
    """Yields a title and a text for each part that the report has."""
    if failures := report.get("failures"):
        yield "What failed", "\n".join(inert(f"{part}: {reason}") for part, reason in failures.items())
    for part in ("versions", "machine"):
        if facts := report.get(part):
            yield part.capitalize(), table([(name, str(value)) for name, value in facts.items()])
    if "doctor" in report:
        yield "Checks", checks_text([Check(**check) for check in report["doctor"]["checks"]])
    for timed in _timed_shapes(report):
        yield (
            inert(f"Kernel timings: {timed['model']}"),
            table([_TIMING_HEADS, *map(_timing, timed["timings"])]),
        )
    if "servers" in report:
        yield "Benchmark", "\n\n".join([as_text(report), *map(inert, report.get("notes", ()))])
    if wired := report.get("wired_bytes"):
        yield (
            "Wired memory of the whole Mac",
            table([(when, format_size(size)) for when, size in wired.items()]),
        )
    if log := report.get("server_log"):
        yield "The benchmark's server", "\n".join(map(inert, log))
    if commands := report.get("commands"):
        yield (
            "Commands",
            "\n".join(inert(f"{name}: {line}") for name, each in commands.items() for line in each),
        )
    yield "All of it as JSON", json.dumps(report, indent=1)


def _timing(timing: Json) -> tuple[str, ...]:
    depth = f"{timing['depth_tokens']:,}" if timing["kernel"] == "attention" else ""
    times = (f"{timing[side] * 1e6:.1f}" for side in ("kernel_seconds", "twin_seconds"))
    return (timing["kernel"], str(timing["rows"]), depth, *times, timing["choice"])
