"""From the files of metal_kernels/ to kernels that MLX can run."""

import functools
import hashlib
import re
from importlib import resources
from typing import Any

import mlx.core as mx

_BODY_MARKER = "// ---- kernel body ----\n"
_OWN_INCLUDE = re.compile(r'^#include "(.+)"$', re.M)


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


@functools.lru_cache(maxsize=256, typed=True)
def scalar(value: float) -> mx.array:
    """An int32 or float32 input, made once rather than in every layer of every step."""
    return mx.array(value)
