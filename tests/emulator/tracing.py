"""Lets mx.compile trace functions that launch emulated kernels.

An emulated kernel runs at once, which it cannot do on the placeholders of a trace. So the traced function
returns its launches, with their inputs, and they are run after each replay. As on a Mac, Python code in a
compiled function then runs only once for each shape. A compiled function that calls another, and so may give
a kernel's output to an op, cannot be split like that, and runs untraced.
"""

import functools
from dataclasses import dataclass

import mlx.core as mx
from mlx.utils import tree_map

mlx_compile = mx.compile
_traces = []
"""The launches of each trace in progress, the innermost last."""


@dataclass(frozen=True, eq=False)
class Output:
    """Stands for a kernel's output. It can be returned or given to another kernel, but no op takes it."""

    shape: tuple
    dtype: mx.Dtype


@dataclass(frozen=True)
class Launch:
    kernel: object
    options: dict
    outputs: list


class _NestedTraceError(Exception):
    pass


def is_tracing():
    return bool(_traces)


def defer(kernel, inputs, **options):
    """Notes a launch in the trace in progress, and returns what stands for its outputs."""
    outputs = list(map(Output, map(tuple, options["output_shapes"]), options["output_dtypes"]))
    _traces[-1].append((Launch(kernel, options, outputs), list(inputs)))
    return outputs


def compile_with_kernels(function, *options, **named_options):
    """Stands in for mx.compile."""

    def traced(*arguments, **keywords):
        _traces.append(launches := [])
        try:
            return function(*arguments, **keywords), launches
        finally:
            _traces.pop()

    # MLX keeps the values that are not arrays with the trace, and returns them again at each replay.
    compiled = mlx_compile(traced, *options, **named_options)

    is_nesting = False

    @functools.wraps(function)
    def replay(*arguments, **keywords):
        nonlocal is_nesting
        if is_tracing():
            raise _NestedTraceError
        if is_nesting:
            return function(*arguments, **keywords)
        try:
            result, launches = compiled(*arguments, **keywords)
        except _NestedTraceError:
            is_nesting = True
            return function(*arguments, **keywords)
        computed = {}

        def resolve(value):
            return computed[value] if isinstance(value, Output) else value

        for launch, inputs in launches:
            outputs = launch.kernel(inputs=list(map(resolve, inputs)), **launch.options)
            computed.update(zip(launch.outputs, outputs, strict=True))
        return tree_map(resolve, result)

    return replay
