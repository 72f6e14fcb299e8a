"""Implements the ops on MLX, with the kernels of registry.py in place of those that they beat."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import mlx.core as mx

from mlxserve.checkpoint.layer_spec import DeltaShape
from mlxserve.ops.base import (
    AttentionSpec,
    DeltaWeights,
    ExpertWeights,
    HeadNorms,
    LayerFunction,
    Span,
    run_layers,
)
from mlxserve.ops.metal import experts as expert_kernels
from mlxserve.ops.metal import fused, registry
from mlxserve.ops.metal.choice import KernelChoice
from mlxserve.ops.metal.decode import HEAD_SIZES, DecodePlan, paged_decode, plan_decode, unsupported_reason
from mlxserve.ops.metal.submission import STAGES, DecodeStep, Submitter
from mlxserve.ops.mlx import delta
from mlxserve.ops.mlx import experts as mlx_experts
from mlxserve.ops.mlx.ops import MlxBase, MlxCache, MlxLinear, OpsOnMlx, StepLayout

# Each row reads its context anew, so a longer span is better off gathering it once.
MAX_DECODED_SPAN_TOKENS = 16
# From this many pairs for each expert, MLX has a faster product for pairs that it knows to be sorted.
_GROUPED_PAIRS_PER_EXPERT = 4
_MAX_KERNEL_SORTED_PAIRS = 1024
# MLX keeps a trace for every number of rows that a block has seen.
MOST_TRACED_ROWS = 16
# MLX 0.32 compiles its delta rule for these key and value heads, of 128 elements: all that Qwen has released.
_FUSED_DELTA_HEADS = ((16, 16), (16, 32), (16, 48), (16, 64), (24, 24), (32, 32))
_FUSED_DELTA_SIZE = 128


def has_fused_delta_rule(shape: DeltaShape) -> bool:
    """For any other shape MLX builds a graph of plain ops, token by token."""
    is_sized = shape.key_size == shape.value_size == _FUSED_DELTA_SIZE
    return is_sized and (shape.key_heads, shape.value_heads) in _FUSED_DELTA_HEADS


@dataclass(frozen=True)
class MetalPlan(StepLayout):
    """Plans a step, with the inputs of those kernels that were chosen for it."""

    sequences: int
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
        self.submitter = Submitter()
        self._traces: dict[object, Callable[..., mx.array]] = {}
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
        return MetalPlan(**vars(plain), sequences=len(spans), decode=decode, rotations=rotations)

    def chain(
        self, layers: Sequence["_Layer"]
    ) -> Callable[[mx.array, Sequence[MlxCache | delta.MlxStates], Sequence[MetalPlan]], mx.array]:
        bounds = [len(layers) * stage // STAGES for stage in range(STAGES + 1)]

        def run(
            x: mx.array, caches: Sequence[MlxCache | delta.MlxStates], plans: Sequence[MetalPlan]
        ) -> mx.array:
            ends = []
            for part in itertools.starmap(slice, itertools.pairwise(bounds)):
                ends.append(x := run_layers(self, layers[part], x, caches[part], plans[part]))
            step = DecodeStep(len(x), plans[0].sequences, ends if len(layers) >= STAGES else (), bounds[-2])
            self.submitter.built = None if any(plan.gathers for plan in plans) else step
            return x

        return run

    def stateless(self, block: Callable[..., mx.array], *inputs: mx.array) -> mx.array:
        """Replays a trace in a small step, where building the graph takes about as long as running it."""
        if len(inputs[0]) > MOST_TRACED_ROWS or not self.submitter.style.is_traced:
            return block(self, *inputs)
        if (traced := self._traces.get(block)) is None:
            traced = self._traces[block] = mx.compile(functools.partial(block, self))
        return traced(*inputs)

    def submit(self, outputs: Sequence[mx.array], caches: Sequence[MlxCache | delta.MlxStates]) -> None:
        self.submitter.submit(outputs, caches)

    def submit_step(
        self,
        outputs: Sequence[mx.array],
        caches: Sequence[MlxCache | delta.MlxStates],
        on_idle: Callable[[], object],
    ) -> None:
        self.submitter.submit_step(outputs, caches, on_idle)

    def wait(self) -> None:
        self.submitter.wait()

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
        if plan.decode is None:
            return super().attend(q, kv, cache, plan)
        unstored = cache.unstored if plan.unstored else None
        decoded = paged_decode(self._programs, q, cache.slots, plan.decode, unstored)
        return mx.concatenate([decoded, super().attend(q, kv, cache, plan)]) if plan.gathers else decoded

    def recur(
        self, mixed: mx.array, state: delta.State, weights: DeltaWeights
    ) -> tuple[mx.array, delta.State]:
        if mixed.shape[1] == 1 and self._uses(registry.DELTA_STEP, len(mixed)):
            return fused.delta_step(self._programs, mixed, state, weights)
        return super().recur(mixed, state, weights)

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

    def experts(
        self,
        x: mx.array,
        weights: ExpertWeights[MlxLinear],
        routing: mlx_experts.MlxRouting,
        residual: mx.array | None = None,
    ) -> mx.array:
        if not (self._uses(registry.EXPERTS, len(x)) and expert_kernels.takes(weights)):
            return super().experts(x, weights, routing, residual)
        gates = self.linear(x, weights.shared.gate) if weights.shared else None
        return expert_kernels.run(self._programs, x, weights, routing, gates, residual)

    def top_p_floor(self, weights: mx.array, shares: mx.array) -> mx.array:
        if self._uses(registry.TOP_P, len(weights)):
            return fused.top_p_floor(self._programs, weights, shares)
        return super().top_p_floor(weights, shares)

    def top_scores(self, scores: mx.array, count: int) -> tuple[mx.array, mx.array]:
        if self._uses(registry.TOP_K, scores.shape[0]):
            return fused.top_scores(self._programs, scores, count)
        return super().top_scores(scores, count)


_Layer: TypeAlias = LayerFunction[
    mx.array, MlxLinear, MlxCache, delta.MlxStates, MetalPlan, mlx_experts.MlxRouting
]

if TYPE_CHECKING:  # mypy fails here when the class departs from the contract
    _conforms: OpsOnMlx[MetalPlan] = MetalOps(mx.float32)
