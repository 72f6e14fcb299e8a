"""Launches the kernels that each stand for several of MLX's ops. The .metal files draw their buffers."""

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.ops import mlx_int8
from mlxserve.ops.base import AttentionSpec, HeadNorms
from mlxserve.ops.metal_source import load_kernel, scalar
from mlxserve.ops.mlx_experts import Routing, pair_tokens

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
        (rows, width), dtype, head_size = qkv.shape, qkv.dtype, spec.head_size
        # A kernel takes all its inputs even when it does not read them.
        norm_inputs = (norms.query, norms.key, scalar(float(norms.eps))) if norms else (qkv, qkv, scalar(0.0))
        entry_size = mlx_int8.head_words(head_size) if spec.int8_kv else head_size
        queries, entries = self._rotate(
            inputs=[qkv, rotations, *norm_inputs, scalar(spec.query_heads)],
            template=[("HEAD_SIZE", head_size), ("NORMED", norms is not None), ("IS_INT8", spec.int8_kv)],
            grid=(-(-width // (_ROTATED_PER_LANE * LANES)) * LANES, rows, 1),
            threadgroup=_SIMDGROUP,
            output_shapes=[(rows, spec.query_heads, head_size), (rows, 2 * spec.kv_heads, entry_size)],
            output_dtypes=[dtype, mx.uint32 if spec.int8_kv else dtype],
        )
        return queries, entries

    def swiglu(self, gate_up: mx.array) -> mx.array:
        shape, dtype = gate_up.shape, gate_up.dtype
        width = shape[-1] // 2
        activated: mx.array = self._swiglu(
            inputs=[gate_up, scalar(width)],
            template=[("T", dtype)],
            grid=(width, shape[0], 1),
            threadgroup=_THREADGROUP,
            output_shapes=[(*shape[:-1], width)],
            output_dtypes=[dtype],
        )[0]
        return activated

    def route(self, logits: mx.array, top_k: int, normalize: bool) -> Routing:
        """The pairs stay in the order of their tokens. `top_k` is at most LANES."""
        tokens, dtype = logits.shape[0], logits.dtype
        experts, weights = self._route(
            inputs=[logits, scalar(top_k)],
            template=[("T", dtype), ("AMONG_CHOSEN", normalize)],
            grid=(LANES, tokens, 1),
            threadgroup=_SIMDGROUP,
            output_shapes=[(tokens * top_k,), (tokens, top_k)],
            output_dtypes=[mx.uint32, dtype],
        )
        return Routing(weights, experts, pair_tokens(tokens, top_k))

    def sort(self, routing: Routing) -> Routing:
        tokens, top_k = routing.weights.shape
        experts, sorted_tokens, places = self._sort(
            inputs=[routing.experts, scalar(top_k)],
            grid=(tokens * top_k, 1, 1),
            threadgroup=_THREADGROUP,
            output_shapes=[(tokens * top_k,)] * 3,
            output_dtypes=[mx.uint32] * 3,
        )
        return Routing(routing.weights, experts, sorted_tokens, places)

    def combine(self, products: mx.array, routing: Routing, residual: mx.array | None) -> mx.array:
        (pairs, _, hidden), dtype, tokens = products.shape, products.dtype, routing.weights.shape[0]
        places = pair_tokens(pairs, 1) if routing.places is None else routing.places
        combined: mx.array = self._combine(
            inputs=[products, routing.weights, places, products if residual is None else residual],
            template=[("T", dtype), ("ADDS_RESIDUAL", residual is not None)],
            grid=(hidden, tokens, 1),
            threadgroup=_THREADGROUP,
            output_shapes=[(tokens, hidden)],
            output_dtypes=[dtype],
        )[0]
        return combined

    def top_scores(self, scores: mx.array, count: int) -> tuple[mx.array, mx.array]:
        chunks = -(-scores.shape[1] // _CHUNK_SCORES)
        best, tokens = self._rank_chunks(scores, None, chunks, count)
        return (best, tokens) if chunks == 1 else self._rank_chunks(best, tokens, 1, count)

    def _rank_chunks(
        self, scores: mx.array, labels: mx.array | None, chunks: int, count: int
    ) -> tuple[mx.array, mx.array]:
        rows = scores.shape[0]
        best, tokens = self._top(
            inputs=[scores, pair_tokens(1, 1) if labels is None else labels, scalar(count)],
            template=[("LABELLED", labels is not None)],
            grid=(chunks * LANES, rows, 1),
            threadgroup=_SIMDGROUP,
            output_shapes=[(rows, chunks * count)] * 2,
            output_dtypes=[mx.float32, mx.int32],
        )
        return best, tokens
