"""The operations that one of mlx-lm's classes would run for a config, recorded with no weight in memory."""

import contextlib
import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlxserve.checkpoint.foreign.config import ForeignConfig
from mlxserve.compat import library
from mlxserve.compat.mending import mend_model

_GELU_CUBIC_COEFFICIENT = 0.044715


@dataclass(frozen=True)
class Graph:
    """Two configs give equal graphs only if the class computes the same for both."""

    steps: tuple[str, ...]
    operations: frozenset[str]
    """MLX's names for its primitives, such as Sigmoid."""
    numbers: frozenset[float]
    """Its scalar constants."""

    rotated_sizes: frozenset[int]
    """How many elements of a head each of its RoPEs turns."""
    has_relu: bool

    @property
    def activations(self) -> set[str]:
        """The families of activation whose arithmetic it has."""
        signs = {
            "silu": "Sigmoid" in self.operations,
            "gelu": "Erf" in self.operations or self.holds(_GELU_CUBIC_COEFFICIENT),
            "relu": self.has_relu,
        }
        return {name for name, is_present in signs.items() if is_present}

    def holds(self, number: float) -> bool:
        return any(math.isclose(number, each, rel_tol=1e-6) for each in self.numbers)


def trace(config: ForeignConfig, device: mx.DeviceType = mx.cpu) -> Graph:
    """On the CPU no class uses a kernel of its own, so the graph is the same on every machine."""
    events: list[dict[str, Any]] = []
    with mx.stream(device), _uncompiled():
        architecture = library.module(f"models.{config.module}")
        mx.random.seed(0)
        model = architecture.Model(architecture.ModelArgs.from_dict(copy.deepcopy(dict(config.values))))
        mend_model(model, config)
        # A few classes evaluate as they go, and must not bring the weights into memory.
        model.apply(lambda array: mx.broadcast_to(mx.ones((), array.dtype), array.shape))
        model.eval()
        logits = model(mx.array([[1, 2]]), cache=library.module("models.cache").make_prompt_cache(model))
        mx.export_function(events.append, lambda _: logits, mx.zeros(1))
    constants = {name: array.tolist() for event in events for name, array in event.get("constants", ())}
    primitives = [event for event in events if event["type"] == "primitive"]
    return Graph(
        steps=(repr(constants), *map(repr, primitives)),
        operations=frozenset(event["name"] for event in primitives),
        numbers=frozenset(value for value in constants.values() if isinstance(value, int | float)),
        rotated_sizes=frozenset(2 * _shape(each)[-1] for each in primitives if each["name"] == "Cos"),
        has_relu=_has_relu(constants, primitives),
    )


def _shape(primitive: dict[str, Any]) -> tuple[int, ...]:
    """Returns the shape of its output, with at least one axis."""
    return tuple(primitive["outputs"][0][1]) or (1,)


def _has_relu(constants: dict[str, Any], primitives: list[dict[str, Any]]) -> bool:
    """Tells whether activations have a maximum taken with zero. Clipping does so with other numbers."""
    zeros = {name for name, value in constants.items() if value == 0}
    for primitive in primitives:
        if any(name in zeros for name, *_ in primitive["inputs"]):
            if primitive["name"] == "Maximum" and len(_shape(primitive)) > 1:
                return True
            if primitive["name"] in ("Broadcast", "AsType"):
                zeros.add(primitive["outputs"][0][0])
    return False


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """A compiled function would be one opaque step of the graph. Without Metal, compiling stays off."""
    mx.disable_compile()
    try:
        yield
    finally:
        if mx.metal.is_available():
            mx.enable_compile()
