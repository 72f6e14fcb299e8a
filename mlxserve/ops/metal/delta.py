"""Launches the two kernels around MLX's gated delta rule. The .metal files draw their buffers."""

from typing import Any

import mlx.core as mx

from mlxserve.checkpoint.layer_spec import DeltaShape
from mlxserve.ops.base import DeltaWeights
from mlxserve.ops.metal.fused import LANES
from mlxserve.ops.metal.source import load_kernel, replayed

_SIMDGROUP = (LANES, 1, 1)


class DeltaKernels:
    """Their twins are in mlx_delta.py."""

    def __init__(self) -> None:
        self._inputs = load_kernel(
            "delta_inputs",
            inputs=["mixed", "history", "convolution", "log_decay", "step_bias"],
            outputs=["queries", "keys", "values", "decays", "rates", "next_history"],
        )
        self._norm = load_kernel(
            "gated_norm", inputs=["answers", "mixed", "norm", "first_gate", "eps"], outputs=["gated"]
        )

    def convolve(self, mixed: mx.array, history: mx.array, weights: DeltaWeights) -> list[mx.array]:
        launch = _inputs(self._inputs, weights.shape, *mixed.shape[:2])
        return list(launch(mixed, history, weights.convolution, weights.log_decay, weights.step_bias))

    def gated_norm(self, answers: mx.array, mixed: mx.array, weights: DeltaWeights) -> mx.array:
        gated: mx.array = _norm(self._norm, weights.shape, len(mixed), weights.eps)(
            answers, mixed, weights.norm
        )
        return gated


@replayed
def _inputs(kernel: Any, shape: DeltaShape, sequences: int, tokens: int, *arrays: mx.array) -> Any:
    mixed, history = arrays[:2]
    keys, heads = (sequences, tokens, shape.key_heads, shape.key_size), (sequences, tokens, shape.value_heads)
    return kernel(
        inputs=list(arrays),
        template=[("T", mixed.dtype), *((name.upper(), size) for name, size in vars(shape).items())],
        grid=(LANES, 2 * shape.key_heads + shape.value_heads, sequences * tokens),
        threadgroup=_SIMDGROUP,
        output_shapes=[keys, keys, (*heads, shape.value_size), heads, heads, history.shape],
        output_dtypes=[*[mixed.dtype] * 3, mx.float32, mx.float32, mixed.dtype],
    )


@replayed
def _norm(kernel: Any, shape: DeltaShape, rows: int, eps: float, *arrays: mx.array) -> Any:
    return kernel(
        inputs=[*arrays, mx.array(shape.channels), mx.array(eps, mx.float32)],
        template=[("T", arrays[0].dtype)],
        grid=(LANES, shape.value_heads, rows),
        threadgroup=_SIMDGROUP,
        output_shapes=[(rows, shape.values)],
        output_dtypes=[arrays[0].dtype],
    )[0]
