"""Runs what MLX's custom-kernel API describes, from the source that MLX itself generates."""

import math
import re

import mlx.core as mx
import numpy as np

from tests.emulator import tracing
from tests.emulator.dispatch import Kernel
from tests.emulator.errors import KernelError

# A GPU's limit depends on the registers that a kernel needs, and larger groups have been refused.
MAX_THREADGROUP_THREADS = 256
# MLX passes an input with fewer elements in the constant address space.
_DEVICE_ELEMENTS = 8


class CustomKernel:
    """Unlike MLX's own, a call evaluates its inputs and runs at once, or after the trace that it is in."""

    def __init__(self, mlx_kernel, input_names, output_names, reads):
        self._reads = reads
        self._mlx_kernel = mlx_kernel
        self._input_names = input_names
        self._output_names = output_names
        self._variants = {}

    def __call__(self, *, inputs, output_shapes, output_dtypes, grid, threadgroup, template=None):
        if math.prod(threadgroup) > MAX_THREADGROUP_THREADS:
            raise KernelError(
                f"a GPU may refuse more than {MAX_THREADGROUP_THREADS} threads in a threadgroup"
            )
        options = {
            "output_shapes": output_shapes,
            "output_dtypes": output_dtypes,
            "grid": grid,
            "threadgroup": threadgroup,
            "template": template,
        }
        if tracing.is_tracing():
            return tracing.defer(self, inputs, **options)
        passing = [(array.dtype, array.ndim == 0, array.size < _DEVICE_ELEMENTS) for array in inputs]
        variant = repr((template, passing, output_dtypes))
        if variant not in self._variants:
            self._variants[variant] = self._compile(inputs, **options)

        # Work in flight may hold the pool, and evaluating a write to it now would then copy it.
        mx.synchronize()
        buffers = {}
        # NumPy has no bfloat16. One eval for all, since each is a round trip to MLX's thread.
        mx.eval(readable := [a.view(mx.uint16) if a.dtype == mx.bfloat16 else a for a in inputs])
        for name, array in zip(self._input_names, readable, strict=True):
            buffers[name] = np.ascontiguousarray(array)
            buffers[f"{name}_shape"] = np.array(array.shape, np.int32)
        outputs = list(zip(self._output_names, output_shapes, output_dtypes, strict=True))
        output_bytes = {name: math.prod(shape) * dtype.size for name, shape, dtype in outputs}
        results = self._variants[variant].run(buffers, output_bytes, grid, threadgroup)
        return [_typed(results[name], shape, dtype) for name, shape, dtype in outputs]

    def _compile(self, inputs, **call):
        # Without Metal, MLX generates a kernel's source only while it exports a graph. The stand-ins for
        # the inputs are never evaluated, and keep the trace from holding the real ones.
        records = []
        stand_ins = [mx.zeros(array.shape, array.dtype) for array in inputs]
        mx.export_function(
            records.append, lambda *arrays: self._mlx_kernel(inputs=arrays, **call), *stand_ins
        )
        name, source = next(r["arguments"] for r in records if r.get("name") == "CustomKernel")[:2]
        instantiation = re.search(rf"decltype\(({name}<.*?>)\)", source)
        return Kernel(source, instantiation[1] if instantiation else name, self._reads)


def _typed(data, shape, dtype):
    if dtype == mx.bfloat16:
        return mx.array(data.view(np.uint16).reshape(shape)).view(dtype)
    return mx.array(data.view(str(dtype).rpartition(".")[2]).reshape(shape))
