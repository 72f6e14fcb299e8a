"""Launches the two kernels that run a mixture of experts from its routing to its sum."""

import mlx.core as mx

from mlxserve.ops.base import ExpertWeights, Matrix
from mlxserve.ops.metal.fused import LANES
from mlxserve.ops.metal.source import Program, Programs, replayed
from mlxserve.ops.mlx.experts import MlxRouting, pair_tokens
from mlxserve.ops.mlx.ops import MlxLinear

BITS = (4, 8)

# These restate constants of the kernels.
_GATE_UP_COLUMNS, _DOWN_COLUMNS = 4, 2
_THREADGROUP = (2 * LANES, 1, 1)


def takes(weights: ExpertWeights[MlxLinear]) -> bool:
    """Tell whether the kernels read these weights. A shared expert must be just like the others."""
    layers = (weights.gate_up, weights.down)
    if not all(len(each.parts) == 1 and each.parts[0].bits in BITS for each in layers):
        return False
    shared = weights.shared
    return shared is None or _formats(shared.gate_up, shared.down) == _formats(*layers)


def _formats(*layers: MlxLinear) -> list[tuple[object, ...]]:
    parts = (part for layer in layers for part in layer.parts)
    return [(each.weight.shape[-2:], each.bits, each.group_size, each.bias is None) for each in parts]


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
    formats = ((gate_up.bits, gate_up.group_size), (down.bits, down.group_size))
    launch = _experts(programs["expert_gate_up"], programs["expert_down"], len(x), formats)
    first, second = _arrays(gate_up, shared.gate_up.parts[0]), _arrays(down, shared.down.parts[0])
    return launch(x, routing.experts, places, routing.weights, shared_gates, residual, *first, *second)


def _arrays(*matrices: Matrix) -> list[mx.array | None]:
    return [array for each in matrices for array in (each.weight, each.scales, each.biases)]


@replayed
def _experts(
    gate_up: Program,
    down: Program,
    tokens: int,
    formats: tuple[tuple[int, int], tuple[int, int]],
    x: mx.array,
    experts: mx.array,
    places: mx.array,
    weights: mx.array,
    shared_gates: mx.array | None,
    residual: mx.array | None,
    *matrices: mx.array,
) -> mx.array:
    (up_bits, up_group), (down_bits, down_group) = formats
    first, second = matrices[: len(matrices) // 2], matrices[len(matrices) // 2 :]
    top_k, width, hidden = weights.shape[1], first[0].shape[1] // 2, x.shape[1]
    has_shared = shared_gates is not None
    (activated,) = gate_up(
        inputs=[x, experts, places, *first, mx.array(top_k), mx.array(up_group.bit_length() - 1)],
        template=[("T", x.dtype), ("BITS", up_bits), ("HAS_SHARED", has_shared)],
        grid=(width // _GATE_UP_COLUMNS * LANES, top_k + has_shared, tokens),
        threadgroup=_THREADGROUP,
        output_shapes=[(tokens, top_k + has_shared, width)],
        output_dtypes=[x.dtype],
    )
    optional = [x if each is None else each for each in (shared_gates, residual)]
    return down(
        inputs=[
            activated,
            experts,
            places,
            weights,
            *second,
            *optional,
            mx.array(down_group.bit_length() - 1),
        ],
        template=[
            ("T", x.dtype),
            ("BITS", down_bits),
            ("HAS_SHARED", has_shared),
            ("ADDS_RESIDUAL", residual is not None),
        ],
        grid=(hidden // _DOWN_COLUMNS * LANES, tokens, 1),
        threadgroup=_THREADGROUP,
        output_shapes=[(tokens, hidden)],
        output_dtypes=[x.dtype],
    )[0]
