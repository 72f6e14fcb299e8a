"""The command line of each server that compare_servers.py measures."""

import argparse
import functools
import importlib.util
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from mlxserve.cli.bench.command import find_model
from mlxserve.cli.bench.measures import FREEZE_STREAM_TOKENS
from mlxserve.cli.bench.plan import BenchPlan
from mlxserve.cli.bench.servers import NO_SPECULATION, SERVE, Launch
from mlxserve.core.errors import UserError

OURS, LLAMA, MLX_LM = "mlxserve", "llama-server", "mlx_lm.server"
PEERS = (LLAMA, MLX_LM)
IK_LLAMA = "ik_llama.cpp"
"""A fork of llama.cpp, which is a peer only when its path is given."""
# It repacks weights at load, which is its fastest, and writes no log file into the current folder.
IK_FLAGS = ("-rtr", "--log-disable")
LLAMA_SLOTS = 8
# Room for a short prompt or a text task, and for a long prompt that came out longer than was asked.
SPARE_TOKENS = 512
# The default would drop our copy of the deep prompt while a slow peer reads its own.
KEEP_CACHE = {"MLXSERVE_KV_IDLE_TIMEOUT": "86400"}


class UnavailableError(Exception):
    """A peer is left out. The message has the remedy."""


@dataclass
class Contenders:
    launches: dict[str, Callable[[str], Launch]] = field(default_factory=dict)
    """For each server, its command for a measure."""
    notes: list[str] = field(default_factory=list)


def choose_contenders(arguments: argparse.Namespace, our_flags: list[str], plan: BenchPlan) -> Contenders:
    peers = [] if arguments.peers == "none" else arguments.peers.split(",")
    if unknown := set(peers) - set(PEERS):
        raise UserError(f"--peers has no {min(unknown)!r}. Choose from {', '.join(PEERS)}; or none.")
    variants = [(OURS, {}, []), *map(read_variant, arguments.variant)]
    if len({name for name, _, _ in variants}) < len(variants):
        raise UserError("Two variants have one name. Give each its own.")
    model = find_model(arguments.model).absolute()
    threads = ["--threads", str(arguments.threads)] if arguments.threads else []
    contenders = Contenders()
    for name, variables, flags in variants:
        command = [*SERVE, str(model), *threads, *our_flags, *flags]
        launch = Launch(command, NO_SPECULATION | KEEP_CACHE | variables, str(model))
        contenders.launches[name] = lambda _, launch=launch: launch
    for name in [*peers, *[IK_LLAMA] * bool(arguments.ik_llama_server)]:
        try:
            if name in (LLAMA, IK_LLAMA):
                program = (
                    _llama_program(arguments.llama_server)
                    if name == LLAMA
                    else _ik_program(arguments.ik_llama_server)
                )
                weights = _weights(arguments.gguf, model, Path.is_file, "a GGUF file with --gguf")
                flags = [*threads, *(split_words(arguments.llama_flags) if name == LLAMA else list(IK_FLAGS))]
                contenders.launches[name] = functools.partial(llama_launch, program, weights, flags, plan)
            else:
                if importlib.util.find_spec("mlx_lm") is None:
                    raise UnavailableError(f"Run: {shlex.quote(sys.executable)} -m pip install mlx-lm")
                weights = _weights(arguments.mlx_model, model, Path.is_dir, "an MLX model with --mlx-model")
                command = [sys.executable, "-m", "mlx_lm", "server", "--model", str(weights)]
                launch = Launch([*command, "--log-level", "WARNING"], model="default_model")
                contenders.launches[name] = lambda _, launch=launch: launch
        except UnavailableError as reason:
            contenders.notes.append(f"{name} is left out. {reason}")
            continue
        if weights != model:
            contenders.notes.append(
                f"{name} reads other files than mlxserve, which may be quantised otherwise."
            )
    return contenders


def split_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UserError(f"Cannot read {text!r}: {error}. Quote it as for a shell.") from None


def read_variant(text: str) -> tuple[str, dict[str, str], list[str]]:
    name, _, rest = text.partition(":")
    words, variables = split_words(rest), {}
    if not re.fullmatch(r"[\w.+-]+", name) or not words:
        raise UserError(f"--variant {text!r} must be NAME:SETTINGS, as in avx2:MLXSERVE_CPU_ISA=avx2.")
    while words and (match := re.fullmatch(r"(\w+)=(.*)", words[0])):
        variables[match[1]] = match[2]
        del words[0]
    return f"{OURS} {name}", variables, words


def llama_launch(program: Path, gguf: Path, flags: list[str], plan: BenchPlan, measure: str) -> Launch:
    """Each slot has KV of its own, all allocated at the start, so a deep prompt gets a server with one.

    So does any lone request: ik_llama.cpp slows down as idle slots fill with the prompts of earlier rounds.
    """
    largest = {name: max(case.size for case in row) for name, row in plan.cases().items() if name != "text"}
    slots, tokens = max(LLAMA_SLOTS, largest.get("concurrency", 0)), largest.get("prefill", 0)
    if measure in ("prefill", "decode", "depth"):
        slots, tokens = 1, largest[measure]
    elif measure == "freeze":
        slots, tokens = 3, max(largest["freeze"], FREEZE_STREAM_TOKENS)
    context = slots * (tokens + tokens // 20 + plan.decode_tokens + SPARE_TOKENS)
    # Without --cache-ram 0 it would spend part of a timed request on saving the prompt before it.
    sizes = ["--parallel", str(slots), "--ctx-size", str(context), "--cache-ram", "0"]
    return Launch([str(program), "--model", str(gguf), *sizes, *flags], _library_path(program))


def _llama_program(typed: str) -> Path:
    if found := shutil.which(typed):
        return Path(found).absolute()
    how = "Run `brew install llama.cpp`" if sys.platform == "darwin" else "Build it for this processor"
    raise UnavailableError(f"{typed} was not found. {how}, or give its path with --llama-server.")


def _ik_program(typed: str) -> Path:
    if (found := shutil.which(typed)) is None:
        raise UserError(
            f"--ik-llama-server {typed} is not a program. Give the path of the fork's llama-server."
        )
    return Path(found).absolute()


def _library_path(program: Path) -> dict[str, str]:
    """The build that pip makes does not find its own libraries."""
    folder = program.parent.parent / "lib"
    if not any(folder.glob("libllama.so*")):
        return {}
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.getenv("LD_LIBRARY_PATH")]))}


def _weights(typed: str | None, model: Path, suits: Callable[[Path], bool], wanted: str) -> Path:
    path = find_model(typed).absolute() if typed else model
    if not suits(path):
        raise UnavailableError(f"It cannot read {path.name}. Name {wanted}.")
    return path
