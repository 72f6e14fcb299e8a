"""Proves the Metal kernels on this machine, against NumPy, before a model relies on them."""

import json
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from mlxserve.core import child_process
from mlxserve.core.terminal import printable_line
from mlxserve.ops.metal.checks.case import MismatchError
from mlxserve.ops.metal.registry import kernel_named, load_programs, usable_kernels
from mlxserve.ops.metal.shape import KernelShape

_MAX_REASON_CHARS = 300
# Tells a finding from whatever a library prints.
_MARK = "finding: "

TIME_LIMIT_SECONDS = 60.0
# Each of GGUF's types compiles kernels of its own, so this many of them get that time once more.
_BLOCK_TYPES_PER_LIMIT = 6


def run_child(
    module: str, task: str, shape: KernelShape, kernels: Sequence[str], limit_seconds: float
) -> tuple[list[Any], str | None]:
    """Return what `module` reported, and one line on why it stopped early, if it did."""
    command = [*child_process.module_command(module), json.dumps(asdict(shape)), *kernels]
    try:
        child = child_process.run_child(command, limit_seconds)
    except OSError as error:
        return [], f"{task} could not start: {error}"
    problem = None
    if child.status is None:
        problem = f"{task} did not finish in {limit_seconds:g} s"
    elif child.status < 0:
        problem = one_line(f"{task} crashed ({signal.strsignal(-child.status)}) {child.last_error}")
    elif child.status:
        problem = one_line(child.last_error or f"{task} exited with status {child.status}")
    return child.json_lines(_MARK), problem


def serve_parent(work: Callable[[KernelShape, Sequence[str]], Iterable[object]]) -> None:
    """Run `work` in the child. Each finding leaves at once, so that a later crash does not lose it."""
    for finding in work(KernelShape(**json.loads(sys.argv[1])), sys.argv[2:]):
        print(_MARK + json.dumps(finding), flush=True)


def one_line(text: str) -> str:
    return printable_line(" ".join(text.split()))[:_MAX_REASON_CHARS]


def check_kernels(shape: KernelShape, kernels: Sequence[str] = ()) -> dict[str, str]:
    """Return one line of reason for each of these kernels, or of all that fit, that is not verified.

    A crash or a hang also fails the kernels that were still to be checked.
    """
    kernels = kernels or usable_kernels(shape)
    limit_seconds = TIME_LIMIT_SECONDS * (1 + len(shape.block_types.split()) / _BLOCK_TYPES_PER_LIMIT)
    findings, problem = run_child(__name__, "the kernel check", shape, kernels, limit_seconds)
    verdicts = dict.fromkeys(kernels, problem or "the kernel check gave no verdict") | dict(findings)
    return {kernel: reason for kernel, reason in verdicts.items() if reason}


def verdicts(shape: KernelShape, kernels: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    for kernel in map(kernel_named, kernels):
        try:
            kernel.check(load_programs([kernel]), shape)
        except MismatchError as mismatch:
            yield kernel.name, str(mismatch)
        except Exception as error:
            yield kernel.name, one_line(f"it did not run: {error}")
        else:
            yield kernel.name, None


if __name__ == "__main__":
    serve_parent(verdicts)
