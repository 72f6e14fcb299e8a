"""Says what the loader needs from a file format."""

from collections.abc import Iterator
from typing import Protocol

import mlx.core as mx

from mlxserve.ops.base import Matrix

FLOAT_TYPES = {"F32": mx.float32, "F16": mx.float16, "BF16": mx.bfloat16}


class Reader(Protocol):
    """Reads tensors by the names that mlx-lm gives Qwen3 and Qwen3-MoE, whatever the file calls them.

    A tensor that is missing or of another shape is a UserError. Each is asked for once.
    """

    @property
    def unread(self) -> set[str]:
        """Tensors, by their names in the files, that nothing has asked for."""

    @property
    def read_bytes(self) -> int: ...

    def has(self, name: str) -> bool: ...

    def floats(self, name: str, *shape: int) -> mx.array:
        """Return a small tensor, such as `model.norm.weight` or `model.layers.0.self_attn.q_proj.bias`."""

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix: ...

    def experts(self, module: str, count: int, outputs: int, inputs: int) -> Iterator[Matrix]:
        """Yield a module such as `...mlp.switch_mlp.up_proj`, in pieces of [some, outputs, inputs]."""

    def conversions(self) -> list[str]:
        """Return what was converted so far and the memory that it takes, for the start-up summary."""


class ForwardingReader:
    """Begins a `Reader` that changes what another one reads, and has the same tensors as that."""

    def __init__(self, inner: Reader) -> None:
        self._inner = inner

    @property
    def unread(self) -> set[str]:
        return self._inner.unread

    @property
    def read_bytes(self) -> int:
        return self._inner.read_bytes

    def has(self, name: str) -> bool:
        return self._inner.has(name)
