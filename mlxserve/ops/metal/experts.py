"""Launches the two kernels that run a mixture of experts from its routing to its sum."""

from typing import NamedTuple

import mlx.core as mx

from mlxserve.checkpoint.layer_spec import Activation
from mlxserve.ops.base import ExpertWeights, Matrix
from mlxserve.ops.metal.fused import LANES, activation_rule
from mlxserve.ops.metal.source import Program, Programs, replayed
from mlxserve.ops.mlx.experts import MlxRouting, pair_tokens
from mlxserve.ops.mlx.ops import MlxLinear

BITS = (4, 8)

# These restate constants of the kernels.
_MODES = ("affine", "mxfp4", "nvfp4")
_GATE_UP_COLUMNS, _DOWN_COLUMNS = 4, 2
_THREADGROUP = (2 * LANES, 1, 1)


class _Format(NamedTuple):
    """Gives what a kernel must know of a matrix beside its arrays."""

    bits: int
    group_size: int
    mode: str
    has_bias: bool

    @staticmethod
    def of(matrix: Matrix) -> "_Format":
        return _Format(matrix.bits, matrix.group_size, matrix.mode, matrix.bias is not None)

    @property
    def template(self) -> list[tuple[str, int]]:
        return [("BITS", self.bits), ("MODE", _MODES.index(self.mode)), ("HAS_BIAS", self.has_bias)]

    @property
    def group_shift(self) -> mx.array:
        return mx.array(self.group_size.bit_length() - 1)


def takes(weights: ExpertWeights[MlxLinear]) -> bool:
    """Tell whether the kernels read these weights. A shared expert must be just like the others."""
    layers = (weights.gate_up, weights.down)
    parts = [part for each in layers for part in each.parts]
    if len(parts) > len(layers) or any(part.is_blocks or part.bits not in BITS for part in parts):
        return False
    shared = weights.shared
    if any(each.adapter for each in (*layers, *((shared.gate_up, shared.down) if shared else ()))):
        return False
    if shared is None:
        return True
    return weights.down.parts[0].bias is None and _layouts(shared.gate_up, shared.down) == _layouts(*layers)


def _layouts(*layers: MlxLinear) -> list[tuple[object, ...]]:
    return [(part.weight.shape[-2:], _Format.of(part)) for layer in layers for part in layer.parts]


def run(
    programs: Programs,
    x: mx.array,
    weights: ExpertWeights[MlxLinear],
    routing: MlxRouting,
    shared_gates: mx.array | None,
    residual: mx.array | None,
) -> mx.array:
    (gate_up,), (down,) = weights.gate_up.parts, weights.down.parts
    # A kernel must be given every input. Without a shared expert, the others stand in for it.
    shared = weights.shared or weights
    places = pair_tokens(routing.weights.size, 1) if routing.places is None else routing.places
    rule = (_Format.of(gate_up), _Format.of(down), weights.activation, weights.shared is not None)
    launch = _experts(programs["expert_gate_up"], programs["expert_down"], len(x), rule)
    first, second = _arrays(gate_up, shared.gate_up.parts[0]), _arrays(down, shared.down.parts[0])
    return launch(x, routing.experts, places, routing.weights, shared_gates, residual, *first, *second)


def _arrays(routed: Matrix, shared: Matrix) -> list[mx.array | None]:
    """Scales stand in for the biases that FP4 lacks, and for a bias that there is not."""
    arrays = [
        array
        for each in (routed, shared)
        for array in (each.weight, each.scales, each.scales if each.biases is None else each.biases)
    ]
    return [*arrays, routed.scales if routed.bias is None else routed.bias]


@replayed
def _experts(
    gate_up: Program,
    down: Program,
    tokens: int,
    rule: tuple[_Format, _Format, Activation, bool],
    x: mx.array,
    experts: mx.array,
    places: mx.array,
    weights: mx.array,
    shared_gates: mx.array | None,
    residual: mx.array | None,
    *matrices: mx.array,
) -> mx.array:
    up_format, down_format, activation, has_shared = rule
    first, second = matrices[: len(matrices) // 2], matrices[len(matrices) // 2 :]
    top_k, width, hidden = weights.shape[1], first[0].shape[1] // 2, x.shape[1]
    (activated,) = gate_up(
        inputs=[
            x,
            experts,
            places,
            *first,
            activation_rule(activation),
            mx.array(top_k),
            up_format.group_shift,
        ],
        template=[("T", x.dtype), *up_format.template, ("HAS_SHARED", has_shared)],
        grid=(width // _GATE_UP_COLUMNS * LANES, top_k + has_shared, tokens),
        threadgroup=_THREADGROUP,
        output_shapes=[(tokens, top_k + has_shared, width)],
        output_dtypes=[x.dtype],
    )
    optional = [x if each is None else each for each in (shared_gates, residual)]
    options = {
        "HAS_SHARED": has_shared,
        "IS_GATED": shared_gates is not None,
        "ADDS_RESIDUAL": residual is not None,
    }
    return down(
        inputs=[activated, experts, places, weights, *second, *optional, down_format.group_shift],
        template=[("T", x.dtype), *down_format.template, *options.items()],
        grid=(hidden // _DOWN_COLUMNS * LANES, tokens, 1),
        threadgroup=_THREADGROUP,
        output_shapes=[(tokens, hidden)],
        output_dtypes=[x.dtype],
    )[0]
