"""Says how a model asks for its weights."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from mlxserve.checkpoint.layer_spec import DeltaShape
from mlxserve.ops.base import DeltaWeights, Linear, Tensor


class Parameters(Protocol):
    """Gives a model its weights by their modules' names, and checks their sizes against the files."""

    def vector(self, name: str, size: int) -> Tensor: ...

    def floats(self, name: str, size: int) -> NDArray[np.float32]:
        """Return a small tensor that is no norm, by its whole name."""

    def linear(self, inputs: int, outputs: Mapping[str, int], bias: bool = False) -> Linear:
        """Return the modules named in `outputs`, joined into one layer."""

    def router(self, name: str, inputs: int, experts: int, bias: bool = False) -> Linear:
        """Like `linear`, but never quantised while loading: a small error here picks another expert."""

    def experts(self, count: int, inputs: int, outputs: Mapping[str, int], bias: bool = False) -> Linear:
        """Like `linear`, for each of `count` experts."""


@runtime_checkable
class RecurrentParameters(Protocol):
    """Gives what a model with recurrent layers needs as well."""

    def delta(self, name: str, shape: DeltaShape, eps: float) -> DeltaWeights: ...


class PlainParameters(Protocol):
    """Gives an encoder its weights, by their modules' names in the files."""

    def linear(self, inputs: int, outputs: Mapping[str, int]) -> Linear:
        """Return the modules named in `outputs`, joined into one layer, with any biases that they have."""

    def layer_norm(self, name: str, size: int) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias."""


class TowerParameters(PlainParameters, Protocol):
    """Gives a vision tower its weights, by the names that llama.cpp has for them."""

    def vector(self, name: str, size: int) -> Tensor:
        """Return a vector by its whole name."""

    def patch_embedding(self) -> Linear:
        """Return the layer that takes a patch as rows of RGB pixels."""

    def position_table(self) -> Linear: ...

    def limits(self, module: str) -> tuple[float, ...]:
        """Return the least and the most of a module's inputs and then of its outputs, if it has limits."""
