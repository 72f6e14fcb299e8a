"""How a model asks for its weights."""

from collections.abc import Mapping
from typing import Protocol

from mlxserve.ops.base import Linear, Tensor


class Parameters(Protocol):
    """Names are those of the checkpoint's modules. Sizes are checked against what it holds."""

    def vector(self, name: str, size: int) -> Tensor: ...

    def linear(self, inputs: int, outputs: Mapping[str, int], bias: bool = False) -> Linear:
        """The modules named in `outputs`, joined into one layer."""
