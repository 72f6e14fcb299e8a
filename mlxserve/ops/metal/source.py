"""From the files of metal_kernels/ to kernels that MLX can run."""

import functools
import hashlib
import re
from collections.abc import Callable, Hashable
from importlib import resources
from typing import Any

import mlx.core as mx

_BODY_MARKER = "// ---- kernel body ----\n"
_OWN_INCLUDE = re.compile(r'^#include "(.+)"$', re.M)
_KEPT_TRACES = 32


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


def load_kernel(name: str, inputs: list[str], outputs: list[str]) -> Any:
    header, body = kernel_sources()[name].split(_BODY_MARKER)
    return mx.fast.metal_kernel(
        name=name, input_names=inputs, output_names=outputs, header=header, source=body
    )


def replayed(launch: Callable[..., Any]) -> Callable[..., Callable[..., Any]]:
    """`replayed(launch)(*settings)(*arrays)` is `launch(*settings, *arrays)`, traced once for all layers.

    MLX writes out a kernel's source at every call, which takes several times as long as replaying a trace.
    It keeps a trace for every shape that it has seen, so the settings must tell the arrays' sizes apart: old
    traces then go with their settings.
    """

    @functools.lru_cache(maxsize=_KEPT_TRACES)
    def traced(*settings: Hashable) -> Callable[..., Any]:
        return mx.compile(lambda *arrays: launch(*settings, *arrays))

    return traced
