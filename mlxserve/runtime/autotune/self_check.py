"""Proves the Metal kernels on this machine, against NumPy, before a model relies on them."""

import json
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from mlxserve.core import child_process
from mlxserve.core.terminal import printable_line
from mlxserve.ops.metal.choice import Kernel
from mlxserve.runtime.autotune.checks import MismatchError, compare
from mlxserve.runtime.autotune.shape import KernelShape

_MAX_REASON_CHARS = 300
# Tells a finding from whatever a library prints.
_MARK = "finding: "

TIME_LIMIT_SECONDS = 60.0


def run_child(
    module: str, task: str, shape: KernelShape, kernels: Sequence[Kernel], limit_seconds: float
) -> tuple[list[Any], str | None]:
    """What `module` reported, and one line on why it stopped early, if it did."""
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


def serve_parent(work: Callable[[KernelShape, Any], Iterable[Any]]) -> None:
    """The child's side. Each finding leaves at once, so that a later crash does not lose it."""
    for finding in work(KernelShape(**json.loads(sys.argv[1])), sys.argv[2:]):
        print(_MARK + json.dumps(finding), flush=True)


def one_line(text: str) -> str:
    return printable_line(" ".join(text.split()))[:_MAX_REASON_CHARS]


def check_kernels(shape: KernelShape) -> dict[Kernel, str]:
    """For each kernel of this shape that is not proved right, one line that says why.

    A crash or a hang also fails the kernels that were still to be checked.
    """
    findings, problem = run_child(__name__, "the kernel check", shape, shape.kernels, TIME_LIMIT_SECONDS)
    verdicts = dict.fromkeys(shape.kernels, problem or "the kernel check gave no verdict") | dict(findings)
    return {kernel: reason for kernel, reason in verdicts.items() if reason}


def verdicts(shape: KernelShape, kernels: Sequence[Kernel]) -> Iterator[tuple[Kernel, str | None]]:
    for kernel in kernels:
        try:
            compare(kernel, shape)
        except MismatchError as mismatch:
            yield kernel, str(mismatch)
        except Exception as error:
            yield kernel, one_line(f"it did not run: {error}")
        else:
            yield kernel, None


if __name__ == "__main__":
    serve_parent(verdicts)
