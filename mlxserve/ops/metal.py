"""The MLX ops, with decode attention reading the pool in place through our Metal kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlxserve.ops.base import AttentionSpec, Span
from mlxserve.ops.metal_decode import DecodePlan, PagedDecode, plan_decode
from mlxserve.ops.mlx import MlxCache, MlxOps, MlxPlan

HEAD_SIZES = (64, 128, 256)
MAX_GROUP_HEADS = 16
# Each row reads its context anew, so a longer span is better off gathering it once.
MAX_DECODED_SPAN_TOKENS = 16


def unsupported_reason(query_heads: int, kv_heads: int, head_size: int) -> str | None:
    """Why the kernels cannot serve a model of this shape, or None if they can."""
    if head_size not in HEAD_SIZES:
        sizes = ", ".join(map(str, HEAD_SIZES))
        return f"the Metal kernels take head sizes {sizes}, and this model's is {head_size}"
    if query_heads % kv_heads or query_heads > MAX_GROUP_HEADS * kv_heads:
        return (
            f"the Metal kernels take 1 to {MAX_GROUP_HEADS} query heads for each KV head, "
            f"and this model has {query_heads} for {kv_heads}"
        )
    return None


@dataclass(frozen=True)
class MetalPlan(MlxPlan):
    decode: DecodePlan | None
    """None when the step has no short span."""


class MetalOps(MlxOps):
    backend = "metal"

    def __init__(self, dtype: mx.Dtype) -> None:
        super().__init__(dtype)
        self._paged_decode = PagedDecode()

    def plan(self, spec: AttentionSpec, spans: Sequence[Span]) -> MetalPlan:
        if reason := unsupported_reason(spec.query_heads, spec.kv_heads, spec.head_size):
            raise ValueError(reason)
        decodes = next(
            (i for i, span in enumerate(spans) if span.count > MAX_DECODED_SPAN_TOKENS), len(spans)
        )
        gathered = self._plan(spec, spans, first_gathered=decodes)
        return MetalPlan(**vars(gathered), decode=plan_decode(spec, spans[:decodes]) if decodes else None)

    def _attend(self, q: mx.array, kv: mx.array, cache: MlxCache, plan: Any) -> list[mx.array]:
        decoded = [] if plan.decode is None else [self._paged_decode(q, cache.slots, plan.decode)]
        return decoded + super()._attend(q, kv, cache, plan)
