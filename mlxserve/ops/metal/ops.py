"""Implements the ops on MLX, with the kernels of registry.py in place of those that they beat."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import mlx.core as mx

from mlxserve.checkpoint.layer_spec import DeltaShape
from mlxserve.ops.base import AttentionSpec, DeltaWeights, HeadNorms, Span
from mlxserve.ops.metal import fused, registry
from mlxserve.ops.metal.choice import KernelChoice
from mlxserve.ops.metal.decode import HEAD_SIZES, DecodePlan, paged_decode, plan_decode, unsupported_reason
from mlxserve.ops.mlx import delta
from mlxserve.ops.mlx import experts as mlx_experts
from mlxserve.ops.mlx.ops import MlxBase, MlxCache, OpsOnMlx, StepLayout

# Each row reads its context anew, so a longer span is better off gathering it once.
MAX_DECODED_SPAN_TOKENS = 16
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


@dataclass(frozen=True)
class MetalPlan(StepLayout):
    """Plans a step, with the inputs of those kernels that were chosen for it."""

    decode: DecodePlan | None
    """None when every span is gathered."""
    rotations: mx.array | None
    """None when the fallback rotates."""


class MetalOps(MlxBase[MetalPlan]):
    """Runs each op on our kernel where `choice` says so, and otherwise on the op that it overrides."""

    backend = "metal"

    def __init__(self, dtype: mx.Dtype, choice: KernelChoice | None = None) -> None:
        super().__init__(dtype)
        self.choice = choice or KernelChoice()
        self._uses = functools.lru_cache(maxsize=64)(self.choice.uses)
        self._programs = registry.load_programs(registry.KERNELS.values())
        self._sigmoid_gate = mx.compile(delta.sigmoid_gate, shapeless=True)

    def plan(self, spec: AttentionSpec, spans: Sequence[Span]) -> MetalPlan:
        decoded = self._decoded_spans(spec, spans)
        plain = self._lay_out(spec, spans, first_gathered=len(decoded))
        rotations = None
        if spec.head_size in HEAD_SIZES and self._uses(registry.ROTATE, plain.positions.size):
            rotations = fused.rotation_table(spec, plain.positions)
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
        return short if self.choice.uses(registry.ATTENTION, rows, mean_depth) else ()

    def rotate(self, qkv: mx.array, norms: HeadNorms | None, plan: MetalPlan) -> tuple[mx.array, mx.array]:
        if plan.rotations is None:
            return super().rotate(qkv, norms, plan)
        return fused.rotate(self._programs, qkv, norms, plan.spec, plan.rotations)

    def attend(self, q: mx.array, kv: mx.array, cache: MlxCache, plan: MetalPlan) -> mx.array:
        cache.was_gathered = bool(plan.gathers)
        if plan.decode is None:
            return super().attend(q, kv, cache, plan)
        decoded = paged_decode(self._programs, q, cache.slots, plan.decode)
        return mx.concatenate([decoded, super().attend(q, kv, cache, plan)]) if plan.gathers else decoded

    def convolve(self, mixed: mx.array, history: mx.array, weights: DeltaWeights) -> list[mx.array]:
        if self._uses(registry.DELTA, mixed.shape[0] * mixed.shape[1]):
            return fused.convolve(self._programs, mixed, history, weights)
        return super().convolve(mixed, history, weights)

    def gated_norm(self, answers: mx.array, mixed: mx.array, weights: DeltaWeights) -> mx.array:
        if self._uses(registry.DELTA, mixed.shape[0]):
            return fused.gated_norm(self._programs, answers, mixed, weights)
        return super().gated_norm(answers, mixed, weights)

    def sigmoid_gate(self, x: mx.array, gates: mx.array, residual: mx.array | None = None) -> mx.array:
        gated: mx.array = self._sigmoid_gate(x, gates, residual)
        return gated

    def swiglu(self, gate_up: mx.array) -> mx.array:
        if self._uses(registry.SWIGLU, gate_up.shape[0]):
            return fused.swiglu(self._programs, gate_up)
        return super().swiglu(gate_up)

    def route(self, logits: mx.array, top_k: int, normalize: bool) -> mlx_experts.MlxRouting:
        tokens, experts = logits.shape
        if top_k > fused.MAX_ROUTED_EXPERTS or not self._uses(registry.ROUTE, tokens):
            return super().route(logits, top_k, normalize)
        routing, pairs = fused.route(self._programs, logits, top_k, normalize), tokens * top_k
        if pairs < mlx_experts.SORT_FROM_PAIRS:
            return routing
        if pairs < min(_GROUPED_PAIRS_PER_EXPERT * experts, _MAX_KERNEL_SORTED_PAIRS):
            return fused.sort(self._programs, routing)
        return mlx_experts.grouped(routing)

    def combine(
        self, outputs: mx.array, routing: mlx_experts.MlxRouting, residual: mx.array | None = None
    ) -> mx.array:
        if self._uses(registry.COMBINE, routing.weights.shape[0]):
            return fused.combine(self._programs, outputs, routing, residual)
        return super().combine(outputs, routing, residual)

    def top_scores(self, scores: mx.array, count: int) -> tuple[mx.array, mx.array]:
        if self._uses(registry.TOP_K, scores.shape[0]):
            return fused.top_scores(self._programs, scores, count)
        return super().top_scores(scores, count)


if TYPE_CHECKING:  # mypy fails here when the class departs from the contract
    _conforms: OpsOnMlx[MetalPlan] = MetalOps(mx.float32)
