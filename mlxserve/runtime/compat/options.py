"""Finds by experiment the options of a config that mlx-lm's class for it would ignore.

An option is ignored if another value gives the very same graph. That is harmless only where the class has the
config's value built in. benchmarks/sweep_architectures.py checks the method against transformers.
"""

import contextlib
import copy
import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from mlxserve.checkpoint.compat.config import CompatConfig
from mlxserve.checkpoint.fields import UnsupportedError
from mlxserve.runtime.compat import library
from mlxserve.runtime.compat.library import brief
from mlxserve.runtime.compat.patches import patch_model

_GELU_CUBIC_COEFFICIENT = 0.044715

logger = logging.getLogger(__name__)

# Each option has the value that a class which does not read it stands for, or None if there is no such value.
Options = Mapping[str, object]
_ACTIVATION_KEYS = ("hidden_activation", "activation_function", "hidden_act")  # the first one present counts
_OPTIONS: Options = {
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "clip_qkv": 0,
    "alibi": False,
    "swiglu_limit": 0,
    "swiglu_alpha": None,
}
# The rest count only in a model that has the part which they are for: many configs carry them unused.
_EXPERT_OPTIONS: Options = {"routed_scaling_factor": 1}
_ROPE_OPTIONS: Options = {"rope_theta": 10000, "partial_rotary_factor": None}
_LATENT_ROPE_OPTIONS: Options = {"rope_theta": 10000, "rope_interleave": True}
_SCALING_OPTIONS: Options = {
    "factor": 1,
    "attention_factor": None,
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
}
# A graph does not show which way a switch is fixed, so these are from comparing with the reference.
_NEVER_NORMALIZE = ("deepseek", "deepseek_v2", "qwen2_moe")
_NEVER_SCALE_EXPERTS = ("Klear",)  # its own code ignores the option too
_ALWAYS_YARN = ("deepseek_v2",)

# Almost every graph has these among its constants.
_COMMON_NUMBERS = (0.25, 0.5, 1, 2, 3, 4, 8, 16, 32, 64, 128)
_ACTIVATIONS_BY_START = {"silu": "silu", "swis": "silu", "swig": "silu", "gelu": "gelu", "relu": "relu"}
# transformers' other activations. A name that it lacks belongs to one model's own code, and so to its class.
_RARE_ACTIVATIONS = ("hardswish", "laplace", "leaky_relu", "linear", "mish", "quick_gelu", "sigmoid", "tanh")


@dataclass(frozen=True)
class Graph:
    """Records a model's operations. Two configs give equal graphs only if the class computes the same."""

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


def trace(config: CompatConfig, device: mx.DeviceType = mx.cpu) -> Graph:
    """Records a config's graph. On the CPU no class has its own kernel, so every machine gets the same."""
    events: list[dict[str, Any]] = []
    with mx.stream(device), _uncompiled():
        architecture = library.module(f"models.{config.module}")
        mx.random.seed(0)
        model = architecture.Model(architecture.ModelArgs.from_dict(copy.deepcopy(dict(config.values))))
        patch_model(model, config)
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
    """Turns compiling off, which would hide a function's steps. Without Metal, it stays off."""
    mx.disable_compile()
    try:
        yield
    finally:
        if mx.metal.is_available():
            mx.enable_compile()


def refuse_ignored_options(config: CompatConfig) -> None:
    if option := next(ignored_options(config), None):
        remedy = f"mlx-lm's {config.module} would ignore it. Choose another model."
        raise UnsupportedError(config.origin, option, remedy)


def ignored_options(config: CompatConfig) -> Iterator[str]:
    """Yields each option that the class would ignore, with its value."""
    config, device = config.for_context(None), mx.cpu
    try:
        try:
            graph = trace(config)
        except Exception:  # a few classes run only on Metal
            graph = trace(config, device := mx.default_device().type)
    except Exception as error:
        logger.warning("The options in %s could not be tried on its class: %s.", config.origin, brief(error))
        return
    for key, value, description in _options_in_use(config, graph):
        if _is_in_graph(key, value, config.text_values, graph):
            continue
        try:
            other = trace(replace(config, values=_changed(config.values, key)), device)
        except Exception:  # the class has read the value, and objects to it
            continue
        if other == graph:
            yield description


def _options_in_use(config: CompatConfig, graph: Graph) -> Iterator[tuple[str, Any, str]]:
    """Yields the key, value and description of each option that is not at its neutral value."""
    values = config.text_values
    options = {**_OPTIONS, **dict.fromkeys([key for key in _ACTIVATION_KEYS if values.get(key)][:1])}
    if "GatherMM" in graph.operations:
        if config.decoder not in _NEVER_SCALE_EXPERTS:
            options |= _EXPERT_OPTIONS
        if config.decoder in _NEVER_NORMALIZE:
            options["norm_topk_prob"] = False
    if graph.rotated_sizes:
        options |= _LATENT_ROPE_OPTIONS if values.get("qk_rope_head_dim") else _ROPE_OPTIONS
    for key, neutral in options.items():
        if (value := values.get(key)) not in (None, neutral):
            yield key, value, f"{key} = {value!r:.40}"
    if graph.rotated_sizes and isinstance(scaling := values.get("rope_scaling"), dict):
        kind = scaling.get("rope_type", scaling.get("type"))
        if config.decoder in _ALWAYS_YARN and kind != "yarn":
            yield "type", kind, f"RoPE scaling of the type {kind!r:.40}"
        for key, neutral in _scaling_options(kind, scaling).items():
            if (value := scaling.get(key)) not in (None, neutral):
                yield key, value, f"RoPE scaling of the type {kind!r:.40} with {key} = {value!r:.40}"


def _scaling_options(kind: object, scaling: Mapping[str, Any]) -> Options:
    if "short_factor" in scaling:
        return {"short_factor": None}
    # Within the context that a model was made for, and without images, these kinds scale only by `alpha`.
    return {"alpha": 1} if kind in ("default", "dynamic", "mrope") else _SCALING_OPTIONS


def _is_in_graph(key: str, value: Any, values: Mapping[str, Any], graph: Graph) -> bool:
    """Tells whether the graph shows this very value, which the class has then read or has built in."""
    if key in _ACTIVATION_KEYS:
        if family := _ACTIVATIONS_BY_START.get(str(value)[:4]):
            return family in graph.activations
        return value not in _RARE_ACTIVATIONS
    if type(value) not in (int, float) or value <= 0:
        return False
    if key == "partial_rotary_factor":
        head_size = values.get("head_dim") or values.get("hidden_size", 0) // values.get(
            "num_attention_heads", 1
        )
        return int(value * head_size) in graph.rotated_sizes
    if key == "rope_theta" and any(graph.holds(2 * math.log(value) / size) for size in graph.rotated_sizes):
        return True  # MLX's own RoPE keeps only the step between the logarithms of its frequencies
    return value not in _COMMON_NUMBERS and graph.holds(value)


def _changed(values: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Changes the key at every depth, since a config may repeat it and a class reads only one."""
    changed = {name: _changed(each, key) if isinstance(each, dict) else each for name, each in values.items()}
    if key in changed:
        changed[key] = _another(changed[key])
    return changed


def _another(value: Any) -> Any:
    match value:
        case bool():
            return not value
        case int() | float():
            return value / 2
        case list():
            return list(map(_another, value))
        case str():
            return "gelu" if value.startswith(("silu", "swi")) else "silu"
    return value
