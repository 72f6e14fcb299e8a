"""Turns the files of metal_kernels/ into programs that MLX can launch."""

import functools
import hashlib
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Protocol, TypeAlias, TypeVar, cast

import mlx.core as mx

_BODY_MARKER = "// ---- kernel body ----\n"
_OWN_INCLUDE = re.compile(r'^#include "(.+)"$', re.M)
_KEPT_TRACES = 32

OutputT = TypeVar("OutputT")


class Program(Protocol):
    """Launches one .metal file. MLX compiles it at its first use."""

    def __call__(
        self,
        *,
        inputs: Sequence[mx.array],
        grid: tuple[int, int, int],
        threadgroup: tuple[int, int, int],
        output_shapes: Sequence[Sequence[int]],
        output_dtypes: Sequence[mx.Dtype],
        template: Sequence[tuple[str, int | mx.Dtype]] = (),
    ) -> list[mx.array]: ...


Programs: TypeAlias = Mapping[str, Program]
"""By the name of the file, without .metal."""


@dataclass(frozen=True)
class KernelSource:
    """Names a .metal file and its buffers, in the order in which they are passed."""

    file: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def load(self) -> Program:
        header, body = kernel_sources()[self.file].split(_BODY_MARKER)
        program = mx.fast.metal_kernel(
            name=self.file,
            input_names=list(self.inputs),
            output_names=list(self.outputs),
            header=header,
            source=body,
        )
        return cast(Program, program)


@functools.cache
def kernel_sources() -> dict[str, str]:
    """The text of each kernel, with our own headers in place: MLX compiles strings, not files."""
    folder = resources.files("mlxserve.metal_kernels")

    def read(name: str) -> str:
        return _OWN_INCLUDE.sub(lambda include: read(include[1]), (folder / name).read_text(encoding="utf-8"))

    names = sorted(file.name for file in folder.iterdir() if file.name.endswith(".metal"))
    return {name.removesuffix(".metal"): read(name) for name in names}


def sources_digest() -> str:
    return hashlib.sha256(repr(kernel_sources()).encode()).hexdigest()[:16]


def replayed(launch: Callable[..., OutputT]) -> Callable[..., Callable[..., OutputT]]:
    """`replayed(launch)(*settings)(*arrays)` is `launch(*settings, *arrays)`, traced once for all layers.

    MLX writes out a kernel's source at every call, which takes several times as long as replaying a trace.
    It keeps a trace for every shape that it has seen, so the settings must tell the arrays' sizes apart: old
    traces then go with their settings.
    """

    @functools.lru_cache(maxsize=_KEPT_TRACES)
    def traced(*settings: Hashable) -> Callable[..., OutputT]:
        return mx.compile(lambda *arrays: launch(*settings, *arrays))

    return traced
