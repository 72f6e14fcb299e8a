"""Proves the Metal kernels on this machine, against NumPy, before a model relies on them."""

import contextlib
import json
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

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
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", module, json.dumps(asdict(shape)), *kernels],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=limit_seconds,
        )
    except subprocess.TimeoutExpired as expired:
        return _findings(expired.stdout or b""), f"{task} did not finish in {limit_seconds:g} s"
    except OSError as error:
        return [], f"{task} could not start: {error}"
    last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    problem = None
    if child.returncode < 0:
        problem = one_line(f"{task} crashed ({signal.strsignal(-child.returncode)}) {last_words}")
    elif child.returncode:
        problem = one_line(last_words or f"{task} exited with status {child.returncode}")
    return _findings(child.stdout), problem


def serve_parent(work: Callable[[KernelShape, Any], Iterable[Any]]) -> None:
    """The child's side. Each finding leaves at once, so that a later crash does not lose it."""
    for finding in work(KernelShape(**json.loads(sys.argv[1])), sys.argv[2:]):
        print(_MARK + json.dumps(finding), flush=True)


def one_line(text: str) -> str:
    printable = "".join(char if char.isprintable() else " " for char in text)
    return " ".join(printable.split())[:_MAX_REASON_CHARS]


def _findings(output: bytes) -> list[Any]:
    findings = []
    for line in output.decode(errors="replace").splitlines():
        with contextlib.suppress(ValueError):  # no finding, or one that was cut off
            findings.append(json.loads(line.partition(_MARK)[2]))
    return findings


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
