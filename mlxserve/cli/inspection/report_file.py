"""Writes a report as text, HTML or JSON, with nothing in it that says whose machine it is about."""

import contextlib
import copy
import getpass
import html
import json
import os
import re
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mlxserve.catalog.aliases import aliases
from mlxserve.cli.bench.results import Json
from mlxserve.cli.bench.tables import as_text
from mlxserve.cli.inspection.doctor import checks_text
from mlxserve.cli.table import table
from mlxserve.core.errors import UserError
from mlxserve.core.status import REFERENCE_SHAPE_NAME, Check
from mlxserve.core.terminal import printable_line
from mlxserve.core.units import format_size
from mlxserve.launcher.home import home_folder

_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|(?<!NO)_PROXY|^HF_ENDPOINT)$", re.IGNORECASE)
_LEAST_SECRET_CHARS = 3
_ROOT = r"(?:~|\.{1,2})?/"
_REST_OF_PATH = r"""(?:[^\s"',;]*[^\s"',;.:)])?"""
_PATH = re.compile(
    rf"""(?<=")(?:{_ROOT})[^"\n]+(?=")|(?<=')(?:{_ROOT})[^'\n]+(?=')|(?<![\w:/.~]){_ROOT}(?=[\w.]){_REST_OF_PATH}"""
)
_FILE_URL = re.compile(r"\bfile://[^/\s]*", re.IGNORECASE)
_CLAUSE = re.compile(r"""[^\n"]*?(?=[,;:.)']*(?:$|[\n"])|[,;:.][)']* )""")
# The name of such a file says where a fault lies, and nothing of the user.
_PROGRAM_SUFFIXES = (".py", ".so", ".dylib", ".metal", ".h", ".cpp")

RANDOM_MODEL_NAME = "random weights"
_TITLE = "mlxserve report"
_STYLE = "body{font-family:sans-serif;margin:2em}svg{max-width:100%;height:auto}"
_TIMING_HEADS = ("Kernel", "Batch", "Depth", "Kernel, µs", "Plain MLX, µs", "Choice")


class Redactor:
    """Redacts the strings of a JSON document. `private` gives further words, each with its replacement."""

    def __init__(self, private: Mapping[str, str] | None = None) -> None:
        secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
        self._private = {secret: "HIDDEN" for secret in secrets if len(secret) >= _LEAST_SECRET_CHARS}
        self._private |= private or {}
        # These may hold punctuation beside their spaces, which would end any other path.
        folders = [Path.home(), home_folder(), sys.prefix, Path(__file__).parents[2], tempfile.gettempdir()]
        folders += [value for value in os.environ.values() if os.path.isabs(value) and " " in value]
        names = [socket.gethostname(), socket.gethostname().partition(".")[0]]
        with contextlib.suppress(OSError, KeyError):  # a deleted folder, or a user without a name
            names.append(getpass.getuser())
            folders.append(os.getcwd())
        self._folders = sorted({str(each) for each in folders if " " in str(each)}, key=len, reverse=True)
        self._names = dict.fromkeys(names, "NAME")

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self, value))
        if not isinstance(value, str):
            return value
        text = _replace_words(value, self._private)
        for folder in self._folders:
            text = text.replace(folder, "/folder")
        return _replace_words(_cut_paths(_FILE_URL.sub("", text)), self._names)


def _cut_paths(text: str) -> str:
    pieces, done = [], 0
    while path := _PATH.search(text, done):
        end = _end_of_path(text, path.start(), path.end())
        name = text[path.start() : end].rpartition("/")[2]
        is_program = name.partition(":")[0].endswith(_PROGRAM_SUFFIXES)
        pieces += [text[done : path.start()], name if is_program else "PATH"]
        done = end
    return "".join(pieces) + text[done:]


def _end_of_path(text: str, start: int, least_end: int) -> int:
    """A path may hold spaces. It runs to its clause's last word that has a slash, or with which it exists."""
    if text[start - 1 : start] == text[least_end : least_end + 1] in ("'", '"'):
        return least_end
    clause, end = _CLAUSE.match(text, least_end), least_end
    for word in re.compile(r"\S+").finditer(text, least_end, clause.end() if clause else least_end):
        if "/" in word[0] or os.path.lexists(os.path.expanduser(text[start : word.end()])):
            end = word.end()
    return end


def _replace_words(text: str, replacements: Mapping[str, str]) -> str:
    """Replaces whole words in the same case, so that a user named max leaves "M4 Max" and --max-seqs be."""
    words = sorted(filter(None, replacements), key=len, reverse=True)
    if not words:
        return text
    pattern = rf"(?<![\w.-])(?:{'|'.join(map(re.escape, words))})(?![\w-])"
    return re.sub(pattern, lambda word: replacements[word[0]], text)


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
        yield (
            "What failed",
            "\n".join(printable_line(f"{part}: {reason}") for part, reason in failures.items()),
        )
    for part in ("versions", "machine"):
        if facts := report.get(part):
            yield part.capitalize(), table([(name, str(value)) for name, value in facts.items()])
    if "doctor" in report:
        yield "Checks", checks_text([Check(**check) for check in report["doctor"]["checks"]])
    for timed in _timed_shapes(report):
        yield (
            printable_line(f"Kernel timings: {timed['model']}"),
            table([_TIMING_HEADS, *map(_timing, timed["timings"])]),
        )
    if "servers" in report:
        yield "Benchmark", "\n\n".join([as_text(report), *map(printable_line, report.get("notes", ()))])
    if wired := report.get("wired_bytes"):
        yield (
            "Wired memory of the whole Mac",
            table([(when, format_size(size)) for when, size in wired.items()]),
        )
    if log := report.get("server_log"):
        yield "The benchmark's server", "\n".join(map(printable_line, log))
    if commands := report.get("commands"):
        yield (
            "Commands",
            "\n".join(printable_line(f"{name}: {line}") for name, each in commands.items() for line in each),
        )
    yield "All of it as JSON", json.dumps(report, indent=1)


def _timing(timing: Json) -> tuple[str, ...]:
    depth = f"{timing['depth_tokens']:,}" if timing["kernel"] == "attention" else ""
    times = (f"{timing[side] * 1e6:.1f}" for side in ("kernel_seconds", "twin_seconds"))
    return (timing["kernel"], str(timing["rows"]), depth, *times, timing["choice"])
