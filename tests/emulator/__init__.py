"""Runs Metal kernels on the CPU of a Linux machine. docs/kernels.md says what that proves.

These mistakes raise CompileError: mixed address spaces, a write to an input, implicit narrowing, a clash with
MLX's names, and the C++ that lint.py lists because Metal may refuse it.

These raise KernelError: a missing barrier (each dispatch runs in both thread orders), a barrier or SIMD
operation that some threads miss, an access outside a buffer, a misaligned load, signed overflow, an endless
loop, and more than 256 threads or 32 KiB in a threadgroup. Memory that was never written reads as NaN.
"""

import contextlib

import mlx.core as mx

from tests.emulator import tracing
from tests.emulator.errors import CompileError, KernelError

__all__ = ["CompileError", "KernelError", "metal_available", "metal_kernel"]

_mlx_metal_kernel = mx.fast.metal_kernel


def metal_kernel(name, input_names, output_names, source, header="", reads=None):
    """Stands in for mx.fast.metal_kernel. An option that is not emulated is a TypeError.

    `reads` is the emulator's own: see dispatch.Reads.
    """
    # Imported here, because a child process may install this function and never call it.
    from tests.emulator.custom_kernel import CustomKernel

    mx.compile = tracing.compile_with_kernels
    mlx_kernel = _mlx_metal_kernel(name, input_names, output_names, source, header)
    return CustomKernel(mlx_kernel, input_names, output_names, reads)


@contextlib.contextmanager
def metal_available():
    """Make mx.fast.metal_kernel work: on the GPU where there is one, and in the emulator elsewhere."""
    previous = mx.fast.metal_kernel
    if not mx.metal.is_available():
        mx.fast.metal_kernel = metal_kernel
    try:
        yield
    finally:
        mx.fast.metal_kernel = previous
        if previous is _mlx_metal_kernel:
            mx.compile = tracing.mlx_compile
