"""Speed of mlxserve as a ratio to llama-server's and mlx_lm.server's, over HTTP, in alternating rounds.

Flags that are not listed here go to `mlxserve serve`. docs/performance.md has the method.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn, get_args

from contenders import IK_LLAMA, LLAMA, OURS, PEERS, choose_contenders

from mlxserve.cli.bench.plan import BenchPlan
from mlxserve.cli.bench.plot import check_plot, check_writable, save_plot
from mlxserve.cli.bench.results import Json, document, has_failures, ratios
from mlxserve.cli.bench.servers import Launch, OwnServer, asks_for_speculation, exit_on_signals
from mlxserve.cli.bench.sweep import run_plan
from mlxserve.cli.bench.tables import as_text
from mlxserve.cli.inspection import doctor
from mlxserve.cli.inspection.report_file import write_report
from mlxserve.cli.inspection.report_machine import describe_machine, output_of, versions
from mlxserve.core.errors import UserError
from mlxserve.core.terminal import printable_line

HEADLINE = BenchPlan(prefill_tokens="512", depths="4096", clients="8")
Launches = Mapping[str, Callable[[str], Launch]]


def parser_for(description: str, defaults: BenchPlan) -> argparse.ArgumentParser:
    """With the flags of `mlxserve bench`."""
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    for field in dataclasses.fields(BenchPlan):
        kind, option = get_args(field.type)
        parser.add_argument(
            f"--{field.name.replace('_', '-')}",
            type=kind,
            default=getattr(defaults, field.name),
            metavar=option.metavar,
            help=f"{option.help} Default: %(default)s",
        )
    parser.add_argument("--json", type=Path, metavar="FILE", help="Also write the results as JSON.")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="Also draw a PNG or SVG.")
    parser.add_argument("--overwrite", action="store_true", help="Replace files of results that exist.")
    return parser


def checked_plan(arguments: argparse.Namespace) -> BenchPlan:
    plan = BenchPlan(
        **{field.name: getattr(arguments, field.name) for field in dataclasses.fields(BenchPlan)}
    )
    plan.cases()
    if arguments.json:
        check_writable(arguments.json, arguments.overwrite)
    if arguments.plot:
        check_plot(arguments.plot, arguments.overwrite)
    return plan


def compare(plan: BenchPlan, launches: Launches, pairs: list[tuple[str, str]]) -> Json:
    """`pairs` holds the servers whose ratios are wanted, each with its baseline."""
    exit_on_signals()
    with contextlib.ExitStack() as cleanup:
        servers = {
            name: cleanup.enter_context(OwnServer(each, plan.timeout)) for name, each in launches.items()
        }
        results = run_plan(plan, servers)
    used = {name: list(map(each, plan.cases())) for name, each in launches.items()}
    plain = [name for name, [launch, *_] in used.items() if not asks_for_speculation(launch)]
    commands = {name: list(dict.fromkeys(map(_command_line, each))) for name, each in used.items()}
    return document(plan, results, plain) | {"ratios": ratios(results, pairs), "commands": commands}


def _command_line(launch: Launch) -> str:
    return shown([*map("=".join, launch.environment.items()), *launch.command])


def shown(words: Sequence[str]) -> str:
    """A command line with each path cut to its last part. Here, unlike in prose, spaces do not end a path."""
    parts, is_secret = [], False
    for word in words:
        name, value = re.fullmatch(r"([\w:-]+=)?(.*)", word, re.DOTALL).groups("")
        # Further keys may follow the first, up to a flag or a model.
        is_secret = is_secret and (parts[-1] == "--api-key" or not re.match(r"--|[\w.-]+/[\w.-]+$", word))
        if is_secret or "api-key" in name.lower().replace("_", "-"):
            value = "HIDDEN"
        elif value.startswith(("/", "~", ".")) or ("/" in value and os.path.exists(value)):
            value = Path(value).name
        parts.append(name + value)
        is_secret = is_secret or word == "--api-key"
    return " ".join(parts)


def llama_version(launch: Launch) -> str:
    said = output_of([launch.command[0], "--version"], launch.environment, seconds=200)
    return "; ".join(re.findall(r"^(?:version:|built with) .*", said, re.MULTILINE))


def plot_as_svg(report: Json) -> str:
    """Empty without matplotlib."""
    if importlib.util.find_spec("matplotlib") is None:
        return ""
    with tempfile.TemporaryDirectory() as folder:
        save_plot(report, picture := Path(folder, "plot.svg"))
        svg = picture.read_text(encoding="utf-8")
    return svg[svg.index("<svg") :]


def publish(report: Json, arguments: argparse.Namespace) -> None:
    print(as_text(report), *map(printable_line, report.get("notes", ())), sep="\n", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    if arguments.plot:
        save_plot(report, arguments.plot)


def run(command: Callable[[], bool | None]) -> NoReturn:
    """`command` says whether anything failed."""
    try:
        sys.exit(int(bool(command())))
    except (UserError, OSError) as error:
        sys.exit(f"error: {printable_line(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)


def read_arguments(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = parser_for(__doc__, HEADLINE)
    add = parser.add_argument
    add("model", help="What mlxserve serves.")
    add("--peers", default=",".join(PEERS), metavar="A,B", help="Default: %(default)s. Or none.")
    add("--gguf", metavar="MODEL", help="What llama-server serves. Default: the same file.")
    add("--mlx-model", metavar="MODEL", help="What mlx_lm.server serves. Default: the same folder.")
    add("--llama-server", default=LLAMA, metavar="PATH", help="A build for this very processor.")
    add("--llama-flags", default="", metavar="FLAGS", help="More flags for it, as --llama-flags='-fa off'.")
    add("--ik-llama-server", metavar="PATH", help="ik_llama.cpp's llama-server, as one more peer, with -rtr.")
    add(
        "--variant",
        action="append",
        default=[],
        metavar="NAME:SETTINGS",
        help="One more mlxserve, with these variables and flags, as in 'int8:--kv-cache-dtype int8'.",
    )
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else None
    add("--threads", type=int, default=cores, help="For mlxserve and llama-server. On Linux: one a core.")
    add("--report", type=Path, metavar="FILE", help="Also write a report that can be sent to others.")
    return parser.parse_known_args(words)


def main(words: list[str]) -> bool:
    arguments, our_flags = read_arguments(words)
    plan = checked_plan(arguments)
    if arguments.report:
        check_writable(arguments.report, arguments.overwrite)
    contenders = choose_contenders(arguments, our_flags, plan)
    for note in contenders.notes:
        print(printable_line(note), file=sys.stderr)
    llamas = {name: each for name, each in contenders.launches.items() if name in (LLAMA, IK_LLAMA)}
    first_measure = next(iter(plan.cases()))
    about = {
        "notes": contenders.notes,
        "machine": describe_machine(),
        "versions": versions() | {name: llama_version(each(first_measure)) for name, each in llamas.items()},
    }
    ours = [name for name in contenders.launches if name not in (*PEERS, IK_LLAMA)]
    pairs = [(name, peer) for peer in contenders.launches if peer not in ours for name in ours]
    report = compare(plan, contenders.launches, pairs + [(name, OURS) for name in ours[1:]]) | about
    if arguments.report:  # only now has a first start timed the kernels
        report["doctor"] = doctor.checks_document(doctor.run_checks())
    publish(report, arguments)
    if arguments.report:
        write_report(report, arguments.report, draw=plot_as_svg)
        print(f"Wrote {arguments.report}. It holds no names, folders or prompts; read it before you send it.")
    return has_failures(report)


if __name__ == "__main__":
    run(lambda: main(sys.argv[1:]))
