"""Proves the Metal kernels on this machine, against NumPy, before a model relies on them."""

from collections.abc import Iterator, Sequence

from mlxserve.ops.metal_choice import Kernel
from mlxserve.runtime.kernel_checks import MismatchError, compare
from mlxserve.runtime.kernel_child import one_line, run_child, serve_parent
from mlxserve.runtime.kernel_shape import KernelShape

TIME_LIMIT_SECONDS = 60.0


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
