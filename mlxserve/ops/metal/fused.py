"""Launches the kernels that each stand for several of MLX's ops. The .metal files draw their buffers."""

from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.ops.base import AttentionSpec, HeadNorms
from mlxserve.ops.metal.source import load_kernel, replayed
from mlxserve.ops.mlx import int8
from mlxserve.ops.mlx.experts import MlxRouting, pair_tokens

LANES = 32
_SIMDGROUP = (LANES, 1, 1)
_THREADGROUP = (256, 1, 1)
_ROTATED_PER_LANE = 8
# About the square root of a large vocabulary times the count, so that both dispatches do as much.
_CHUNK_SCORES = 4096


def rotation_table(spec: AttentionSpec, positions: NDArray[np.int32]) -> mx.array:
    """Worked out once a step, rather than for each head of each layer."""
    angles = np.multiply(positions[:, None], spec.inverse_frequencies, dtype=np.float32)
    return mx.array(np.concatenate([np.cos(angles), np.sin(angles)], axis=1))


class FusedKernels:
    """MLX compiles each at its first use."""

    def __init__(self) -> None:
        self._rotate = load_kernel(
            "rotate_heads",
            inputs=["qkv", "rotations", "query_norm", "key_norm", "eps", "query_heads"],
            outputs=["queries", "entries"],
        )
        self._swiglu = load_kernel("swiglu", inputs=["gate_up", "width"], outputs=["activated"])
        self._route = load_kernel("route_experts", inputs=["logits", "top_k"], outputs=["experts", "weights"])
        self._sort = load_kernel(
            "sort_pairs", inputs=["chosen", "top_k"], outputs=["experts", "tokens", "places"]
        )
        self._combine = load_kernel(
            "combine_experts", inputs=["products", "weights", "places", "residual"], outputs=["combined"]
        )
        self._top = load_kernel(
            "top_scores", inputs=["scores", "labels", "count"], outputs=["best", "tokens"]
        )

    def rotate(
        self, qkv: mx.array, norms: HeadNorms | None, spec: AttentionSpec, rotations: mx.array
    ) -> tuple[mx.array, mx.array]:
        eps, weights = (norms.eps, (norms.query, norms.key)) if norms else (0, ())
        queries, entries = _rotate(self._rotate, qkv.shape[0], spec, eps)(qkv, rotations, *weights)
        return queries, entries

    def swiglu(self, gate_up: mx.array) -> mx.array:
        activated: mx.array = _swiglu(self._swiglu, gate_up.shape)(gate_up)
        return activated

    def route(self, logits: mx.array, top_k: int, normalize: bool) -> MlxRouting:
        """The pairs stay in the order of their tokens. `top_k` is at most LANES."""
        tokens = logits.shape[0]
        experts, weights = _route(self._route, tokens, top_k, normalize)(logits)
        return MlxRouting(weights, experts, pair_tokens(tokens, top_k))

    def sort(self, routing: MlxRouting) -> MlxRouting:
        return MlxRouting(routing.weights, *_sort(self._sort, *routing.weights.shape)(routing.experts))

    def combine(self, products: mx.array, routing: MlxRouting, residual: mx.array | None) -> mx.array:
        pairs = products.shape[0]
        places = pair_tokens(pairs, 1) if routing.places is None else routing.places
        combined: mx.array = _combine(self._combine, pairs)(products, routing.weights, places, residual)
        return combined

    def top_scores(self, scores: mx.array, count: int) -> tuple[mx.array, mx.array]:
        chunks = -(-scores.shape[1] // _CHUNK_SCORES)
        best, tokens = _top(self._top, scores.shape, chunks, count)(scores, None)
        if chunks > 1:
            best, tokens = _top(self._top, best.shape, 1, count)(best, tokens)
        return best, tokens


# A kernel must be given every input. Where it does not read one, another stands in.


@replayed
def _rotate(
    kernel: Any, rows: int, spec: AttentionSpec, eps: float, qkv: mx.array, table: mx.array, *norms: mx.array
) -> Any:
    entry_size = int8.head_words(spec.head_size) if spec.int8_kv else spec.head_size
    return kernel(
        inputs=[qkv, table, *(norms or (qkv, qkv)), mx.array(eps, mx.float32), mx.array(spec.query_heads)],
        template=[("HEAD_SIZE", spec.head_size), ("NORMED", bool(norms)), ("IS_INT8", spec.int8_kv)],
        grid=(-(-qkv.shape[1] // (_ROTATED_PER_LANE * LANES)) * LANES, rows, 1),
        threadgroup=_SIMDGROUP,
        output_shapes=[(rows, spec.query_heads, spec.head_size), (rows, 2 * spec.kv_heads, entry_size)],
        output_dtypes=[qkv.dtype, mx.uint32 if spec.int8_kv else qkv.dtype],
    )


@replayed
def _swiglu(kernel: Any, shape: tuple[int, ...], gate_up: mx.array) -> Any:
    width = shape[-1] // 2
    return kernel(
        inputs=[gate_up, mx.array(width)],
        template=[("T", gate_up.dtype)],
        grid=(width, shape[0], 1),
        threadgroup=_THREADGROUP,
        output_shapes=[(*shape[:-1], width)],
        output_dtypes=[gate_up.dtype],
    )[0]


@replayed
def _route(kernel: Any, tokens: int, top_k: int, normalize: bool, logits: mx.array) -> Any:
    return kernel(
        inputs=[logits, mx.array(top_k)],
        template=[("T", logits.dtype), ("AMONG_CHOSEN", normalize)],
        grid=(LANES, tokens, 1),
        threadgroup=_SIMDGROUP,
        output_shapes=[(tokens * top_k,), (tokens, top_k)],
        output_dtypes=[mx.uint32, logits.dtype],
    )


@replayed
def _sort(kernel: Any, tokens: int, top_k: int, experts: mx.array) -> Any:
    return kernel(
        inputs=[experts, mx.array(top_k)],
        grid=(tokens * top_k, 1, 1),
        threadgroup=_THREADGROUP,
        output_shapes=[(tokens * top_k,)] * 3,
        output_dtypes=[mx.uint32] * 3,
    )


@replayed
def _combine(
    kernel: Any,
    pairs: int,
    products: mx.array,
    weights: mx.array,
    places: mx.array,
    residual: mx.array | None,
) -> Any:
    tokens, hidden = pairs // weights.shape[1], products.shape[2]
    return kernel(
        inputs=[products, weights, places, products if residual is None else residual],
        template=[("T", products.dtype), ("ADDS_RESIDUAL", residual is not None)],
        grid=(hidden, tokens, 1),
        threadgroup=_THREADGROUP,
        output_shapes=[(tokens, hidden)],
        output_dtypes=[products.dtype],
    )[0]


@replayed
def _top(
    kernel: Any, shape: tuple[int, int], chunks: int, count: int, scores: mx.array, labels: mx.array | None
) -> Any:
    return kernel(
        inputs=[scores, scores if labels is None else labels, mx.array(count)],
        template=[("LABELLED", labels is not None)],
        grid=(chunks * LANES, shape[0], 1),
        threadgroup=_SIMDGROUP,
        output_shapes=[(shape[0], chunks * count)] * 2,
        output_dtypes=[mx.float32, mx.int32],
    )
