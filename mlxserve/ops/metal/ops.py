"""The MLX ops, with our Metal kernels in place of some. Each kernel's twin is the op that it overrides."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import mlx.core as mx

from mlxserve.checkpoint.layer_spec import DeltaShape
from mlxserve.ops.base import AttentionSpec, DeltaWeights, HeadNorms, Span
from mlxserve.ops.metal.choice import KernelChoice
from mlxserve.ops.metal.decode import DecodePlan, PagedDecode, plan_decode
from mlxserve.ops.metal.delta import DeltaKernels
from mlxserve.ops.metal.fused import LANES, FusedKernels, rotation_table
from mlxserve.ops.mlx import delta
from mlxserve.ops.mlx import experts as mlx_experts
from mlxserve.ops.mlx.ops import MlxBase, MlxCache, OpsOnMlx, StepLayout

HEAD_SIZES = (64, 128, 256)
MAX_GROUP_HEADS = 16
# Each row reads its context anew, so a longer span is better off gathering it once.
MAX_DECODED_SPAN_TOKENS = 16
MAX_ROUTED_EXPERTS = LANES
# From this many pairs for each expert, MLX has a faster product for pairs that it knows to be sorted.
_GROUPED_PAIRS_PER_EXPERT = 4
_MAX_KERNEL_SORTED_PAIRS = 1024
# MLX 0.32 compiles its delta rule for these key and value heads, of 128 elements: all that Qwen has released.
_FUSED_DELTA_HEADS = ((16, 16), (16, 32), (16, 48), (16, 64), (24, 24), (32, 32))
_FUSED_DELTA_SIZE = 128
# MLX closes a command buffer once its arrays hold this many Mi elements. It remembers the first default that
# it was asked with, which on a Mac is its own for the chip.
_BUFFER_LIMIT_NAME, _DEFAULT_BUFFER_LIMIT = "MLX_MAX_MB_PER_BUFFER", 50


def has_fused_delta_rule(shape: DeltaShape) -> bool:
    """For any other shape MLX builds a graph of plain ops, token by token."""
    is_sized = shape.key_size == shape.value_size == _FUSED_DELTA_SIZE
    return is_sized and (shape.key_heads, shape.value_heads) in _FUSED_DELTA_HEADS


def unsupported_reason(query_heads: int, kv_heads: int, head_size: int) -> str | None:
    """Why the attention kernels cannot serve a model of this shape, or None if they can."""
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
class MetalPlan(StepLayout):
    """Plans a step, with the inputs of those kernels that were chosen for it."""

    decode: DecodePlan | None
    """None when every span is gathered."""
    rotations: mx.array | None
    """None when the twin rotates."""


class MetalOps(MlxBase[MetalPlan]):
    """Runs each op on our kernel where `choice` says so, and otherwise on the op that it overrides."""

    backend = "metal"

    def __init__(self, dtype: mx.Dtype, choice: KernelChoice | None = None) -> None:
        super().__init__(dtype)
        self.choice = choice or KernelChoice()
        self._uses = functools.lru_cache(maxsize=64)(self.choice.uses)
        self._paged_decode = PagedDecode()
        self._fused = FusedKernels()
        self._delta = DeltaKernels()
        self._sigmoid_gate = mx.compile(delta.sigmoid_gate, shapeless=True)

    def plan(self, spec: AttentionSpec, spans: Sequence[Span]) -> MetalPlan:
        decoded = self._decoded_spans(spec, spans)
        plain = self._lay_out(spec, spans, first_gathered=len(decoded))
        rotations = None
        if spec.head_size in HEAD_SIZES and self._uses("rotate", plain.positions.size):
            rotations = rotation_table(spec, plain.positions)
        decode = plan_decode(spec, decoded) if decoded else None
        return MetalPlan(**vars(plain), decode=decode, rotations=rotations)

    def submit(self, outputs: Sequence[mx.array], caches: Sequence[MlxCache | delta.MlxStates]) -> None:
        """Submits a step of decodes with a limit on command buffers that leaves the pool out.

        MLX counts a layer's whole pool towards that limit, so a large pool would triple a step's command
        buffers. Other steps keep the limit, since it bounds how much of their scratch is alive at once.
        """
        pools = [
            cache.slots.size for cache in caches if isinstance(cache, MlxCache) and not cache.was_gathered
        ]
        pool_elements = max(pools, default=0) if len(pools) == len(caches) else 0
        if not (added := pool_elements >> 20):
            return super().submit(outputs, caches)
        limit = mx.config.get(_BUFFER_LIMIT_NAME, _DEFAULT_BUFFER_LIMIT) + added
        with mx.config.scoped_update(**{_BUFFER_LIMIT_NAME: limit}):
            super().submit(outputs, caches)

    def _decoded_spans(self, spec: AttentionSpec, spans: Sequence[Span]) -> Sequence[Span]:
        count = next((i for i, span in enumerate(spans) if span.count > MAX_DECODED_SPAN_TOKENS), len(spans))
        if not count or unsupported_reason(spec.query_heads, spec.kv_heads, spec.head_size):
            return ()
        short = spans[:count]
        rows = sum(span.count for span in short)
        mean_depth = sum(span.count * (span.start + span.count) for span in short) // rows
        return short if self.choice.uses("attention", rows, mean_depth) else ()

    def rotate(self, qkv: mx.array, norms: HeadNorms | None, plan: MetalPlan) -> tuple[mx.array, mx.array]:
        if plan.rotations is None:
            return super().rotate(qkv, norms, plan)
        return self._fused.rotate(qkv, norms, plan.spec, plan.rotations)

    def attend(self, q: mx.array, kv: mx.array, cache: MlxCache, plan: MetalPlan) -> mx.array:
        cache.was_gathered = bool(plan.gathers)
        if plan.decode is None:
            return super().attend(q, kv, cache, plan)
        decoded = self._paged_decode(q, cache.slots, plan.decode)
        return mx.concatenate([decoded, super().attend(q, kv, cache, plan)]) if plan.gathers else decoded

    def convolve(self, mixed: mx.array, history: mx.array, weights: DeltaWeights) -> list[mx.array]:
        if self._uses("delta", mixed.shape[0] * mixed.shape[1]):
            return self._delta.convolve(mixed, history, weights)
        return super().convolve(mixed, history, weights)

    def gated_norm(self, answers: mx.array, mixed: mx.array, weights: DeltaWeights) -> mx.array:
        if self._uses("delta", mixed.shape[0]):
            return self._delta.gated_norm(answers, mixed, weights)
        return super().gated_norm(answers, mixed, weights)

    def sigmoid_gate(self, x: mx.array, gates: mx.array, residual: mx.array | None = None) -> mx.array:
        gated: mx.array = self._sigmoid_gate(x, gates, residual)
        return gated

    def swiglu(self, gate_up: mx.array) -> mx.array:
        if self._uses("swiglu", gate_up.shape[0]):
            return self._fused.swiglu(gate_up)
        return super().swiglu(gate_up)

    def route(self, logits: mx.array, top_k: int, normalize: bool) -> mlx_experts.MlxRouting:
        tokens, experts = logits.shape
        if top_k > MAX_ROUTED_EXPERTS or not self._uses("route", tokens):
            return super().route(logits, top_k, normalize)
        routing, pairs = self._fused.route(logits, top_k, normalize), tokens * top_k
        if pairs < mlx_experts.SORT_FROM_PAIRS:
            return routing
        if pairs < min(_GROUPED_PAIRS_PER_EXPERT * experts, _MAX_KERNEL_SORTED_PAIRS):
            return self._fused.sort(routing)
        return mlx_experts.grouped(routing)

    def combine(
        self, outputs: mx.array, routing: mlx_experts.MlxRouting, residual: mx.array | None = None
    ) -> mx.array:
        if self._uses("combine", routing.weights.shape[0]):
            return self._fused.combine(outputs, routing, residual)
        return super().combine(outputs, routing, residual)

    def top_scores(self, scores: mx.array, count: int) -> tuple[mx.array, mx.array]:
        if self._uses("top_k", scores.shape[0]):
            return self._fused.top_scores(scores, count)
        return super().top_scores(scores, count)


if TYPE_CHECKING:  # mypy fails here when the class departs from the contract
    _conforms: OpsOnMlx[MetalPlan] = MetalOps(mx.float32)
