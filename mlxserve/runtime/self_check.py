"""Proves the Metal kernels on this machine, against NumPy, before a model relies on them.

The comparison runs in a child process, so that a GPU fault or a hang cannot take the engine with it.
The reference is NumPy because MLX's own float32 products are less exact on some chips.
"""

import json
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.ops import mlx_int8
from mlxserve.ops.base import AttentionSpec, Span
from mlxserve.ops.metal import unsupported_reason
from mlxserve.ops.metal_decode import PagedDecode, plan_decode

TIME_LIMIT_SECONDS = 60.0

_MAX_REASON_CHARS = 300
# Beyond the rounding of the output, which the check allows for by type.
_ARITHMETIC_TOLERANCE = 2e-4
# Wide enough that a few tokens dominate each softmax, so that a wrong weight shows.
_SCORE_DEVIATION = 3.0
# More than 32 partitions, where each loop of the merge goes round again.
_DEEP_TOKENS = 4200


def check_kernels(spec: AttentionSpec, dtype: mx.Dtype) -> str | None:
    """None if the kernels are right for this shape and type, or else one line that says what went wrong."""
    if reason := unsupported_reason(spec.query_heads, spec.kv_heads, spec.head_size):
        return reason
    shape = [
        spec.query_heads,
        spec.kv_heads,
        spec.head_size,
        spec.page_tokens,
        float(spec.scale),
        spec.int8_kv,
    ]
    dtype_name = str(dtype).rpartition(".")[2]
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__, dtype_name, json.dumps(shape)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=TIME_LIMIT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"the kernel check did not finish in {TIME_LIMIT_SECONDS:g} s"
    except OSError as error:
        return f"the kernel check could not start: {error}"
    if child.returncode == 0:
        return None
    last_words = child.stderr.strip().rpartition("\n")[2]
    if child.returncode < 0:
        return _one_line(f"the kernel check crashed ({signal.strsignal(-child.returncode)}) {last_words}")
    return _one_line(last_words or f"the kernel check exited with status {child.returncode}")


def _one_line(text: str) -> str:
    printable = "".join(char if char.isprintable() else " " for char in text)
    return " ".join(printable.split())[:_MAX_REASON_CHARS]


def _batches(page_tokens: int) -> list[list[int]]:
    """Context lengths at the edges of tiles, pages and partitions, with and without the merge."""
    return [
        [1],
        [2, 15, 16, 17, 64, 65, page_tokens, 255, 256],
        [_DEEP_TOKENS],
        [1, page_tokens - 1, page_tokens + 1, 127, 128, 129, 257, 384, 385],
    ]


def _mismatch(spec: AttentionSpec, dtype: mx.Dtype, lengths: Sequence[int]) -> str | None:
    rng = np.random.default_rng(lengths)

    def random(deviation: float, *shape: int) -> NDArray[np.float32]:
        values = rng.standard_normal((*shape, spec.head_size), np.float32) * np.float32(deviation)
        return np.array(mx.array(values).astype(dtype).astype(mx.float32))

    page_counts = [-(-length // spec.page_tokens) for length in lengths]
    pages = rng.permutation(sum(page_counts) + 1).astype(np.int32)
    tables = np.split(pages, np.cumsum(page_counts))[:-1]
    width = mlx_int8.head_words(spec.head_size) if spec.int8_kv else spec.head_size
    pool = np.full((len(pages) * spec.page_tokens, 2 * spec.kv_heads, width), np.nan, np.float32)
    queries = random(_SCORE_DEVIATION / (spec.scale * spec.head_size**0.5), len(lengths), spec.query_heads)
    expected = []
    for query, length, table in zip(queries, lengths, tables, strict=True):
        context = random(1.0, length, 2 * spec.kv_heads)
        slots = table[:, None] * spec.page_tokens + np.arange(spec.page_tokens)
        stored = context
        if spec.int8_kv:
            scales = np.abs(context).max(axis=-1, keepdims=True) / np.float32(127)
            codes = np.rint(context / scales).astype(np.int8)
            stored, context = np.concatenate([codes.view(np.float32), scales], axis=-1), codes * scales
        pool.view(np.uint32)[slots.ravel()[:length]] = stored.view(np.uint32)
        expected.append(_reference(spec, query, context))

    plan = plan_decode(spec, [Span(n - 1, 1, table) for n, table in zip(lengths, tables, strict=True)])
    held = mx.array(pool.view(np.uint32)) if spec.int8_kv else mx.array(pool).astype(dtype)
    attended = PagedDecode()(mx.array(queries).astype(dtype), held, plan)
    for got, wanted, length in zip(np.array(attended.astype(mx.float32)), expected, lengths, strict=True):
        if not np.allclose(got, wanted, rtol=mx.finfo(dtype).eps, atol=_ARITHMETIC_TOLERANCE):
            return (
                f"the kernels differ from the reference by {np.abs(got - wanted).max():.2g} "
                f"at depth {length} in a batch of {len(lengths)}"
            )
    return None


def _reference(spec: AttentionSpec, query: NDArray[Any], context: NDArray[Any]) -> NDArray[Any]:
    keys, values = np.split(context.astype(np.float64), 2, axis=1)
    scores = np.einsum("hgd,thd->hgt", query.reshape(spec.kv_heads, -1, spec.head_size), keys) * spec.scale
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    attended: NDArray[Any] = np.einsum("hgt,thd->hgd", weights, values)
    return attended.reshape(query.shape)


def _compare(dtype_name: str, shape_json: str) -> str | None:
    query_heads, kv_heads, head_size, page_tokens, scale, int8_kv = json.loads(shape_json)
    # The kernels come after RoPE, so its frequencies play no part.
    spec = AttentionSpec(
        query_heads, kv_heads, head_size, page_tokens, scale, np.empty(0, np.float32), int8_kv
    )
    try:
        for lengths in _batches(page_tokens):
            if reason := _mismatch(spec, getattr(mx, dtype_name), lengths):
                return reason
    except Exception as error:
        # A compiler's report has many lines, and the parent reads the last.
        return _one_line(f"the kernels did not run: {error}")
    return None


if __name__ == "__main__":
    sys.exit(_compare(*sys.argv[1:]))
