"""Implements the ops on MLX, with the kernels of registry.py in place of those that they beat."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import mlx.core as mx

from mlxserve.checkpoint.gguf.loaded_formats import BLOCK_TYPES
from mlxserve.checkpoint.layer_spec import SILU, Activation, DeltaShape, SigmoidRouter
from mlxserve.ops.base import (
    AttentionSpec,
    ChainFunction,
    DeltaWeights,
    ExpertWeights,
    HeadNorms,
    LayerFunction,
    Matrix,
    Span,
    run_layers,
)
from mlxserve.ops.metal import blocks, fused, registry
from mlxserve.ops.metal import experts as expert_kernels
from mlxserve.ops.metal.choice import KernelChoice
from mlxserve.ops.metal.decode import DecodePlan, is_wide, paged_decode, plan_decode, unsupported_reason
from mlxserve.ops.metal.submission import STAGES, DecodeStep, Submitter
from mlxserve.ops.mlx import delta
from mlxserve.ops.mlx import experts as mlx_experts
from mlxserve.ops.mlx.cache import MlxCache, StepLayout, lay_out
from mlxserve.ops.mlx.ops import MlxBase, MlxLinear, OpsOnMlx, approximate_gelu, exact_gelu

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
        self.choice = choice or KernelChoice()
        super().__init__(dtype, self.choice.verified.intersection(BLOCK_TYPES))
        self.submitter = Submitter()
        self._traces: dict[object, Callable[..., mx.array]] = {}
        self._uses = functools.lru_cache(maxsize=64)(self.choice.uses)
        self._programs = registry.load_programs(registry.KERNELS.values())
        self._sigmoid_gate = mx.compile(delta.sigmoid_gate, shapeless=True)
        self._gelus = [mx.compile(each, shapeless=True) for each in (approximate_gelu, exact_gelu)]

    def plan(self, spec: AttentionSpec, spans: Sequence[Span]) -> MetalPlan:
        decoded = self._decoded_spans(spec, spans)
        plain = lay_out(spec, spans, first_gathered=len(decoded))
        rotations = None
        kernel = registry.ROTATE_LATENTS if spec.latent_size else registry.ROTATE
        if registry.can_rotate(spec) and self._uses(kernel, plain.positions.size):
            moved = plain.moved_rotations
            rotations = fused.rotation_table(spec, plain.positions) if moved is None else moved
        decode = plan_decode(spec, decoded) if decoded else None
        return MetalPlan(**vars(plain), sequences=len(spans), decode=decode, rotations=rotations)

    def chain(
        self, layers: Sequence["_Layer"]
    ) -> ChainFunction[mx.array, MlxCache, delta.MlxStates, MetalPlan]:
        bounds = [len(layers) * stage // STAGES for stage in range(STAGES + 1)]

        def run(
            x: mx.array,
            caches: Sequence[MlxCache | delta.MlxStates],
            plans: Sequence[MetalPlan],
            inputs: Sequence[mx.array | None],
        ) -> mx.array:
            ends = []
            for part in itertools.starmap(slice, itertools.pairwise(bounds)):
                ends.append(x := run_layers(self, layers[part], x, caches[part], plans[part], inputs[part]))
            # A layer that reads another's pool would hold it until the next step had written to it.
            has_stages = len(layers) >= STAGES and plans[-1].spec.has_own_kv
            step = DecodeStep(len(x), plans[0].sequences, ends if has_stages else (), bounds[-2])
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
        gathered = (i for i, s in enumerate(spans) if s.count > MAX_DECODED_SPAN_TOKENS or spec.sees_ahead(s))
        count = next(gathered, len(spans))
        if not count or unsupported_reason(spec):
            return ()
        short = spans[:count]
        rows = sum(span.count for span in short)
        mean_depth = sum(span.count * (span.start + span.count) for span in short) // rows
        kernel = registry.WIDE_ATTENTION if is_wide(spec) else registry.ATTENTION
        return (
            short if self.choice.uses(kernel, rows, min(mean_depth, spec.window_tokens or mean_depth)) else ()
        )

    def add_norm(
        self, x: mx.array, weight: mx.array, eps: float, residual: mx.array, factor: float = 1
    ) -> mx.array:
        if self._uses(registry.ADD_NORM, len(x)):
            return fused.add_norm(self._programs, x, weight, eps, residual, factor)
        return super().add_norm(x, weight, eps, residual, factor)

    def rotate(self, qkv: mx.array, norms: HeadNorms | None, plan: MetalPlan) -> tuple[mx.array, mx.array]:
        if plan.rotations is None:
            return super().rotate(qkv, norms, plan)
        return fused.rotate(self._programs, qkv, norms, plan.spec, plan.rotations)

    def rotate_latents(
        self, plain: mx.array, rotary: mx.array, kv: mx.array, norm: mx.array, eps: float, plan: MetalPlan
    ) -> tuple[mx.array, mx.array]:
        if plan.rotations is None:
            return super().rotate_latents(plain, rotary, kv, norm, eps, plan)
        return fused.rotate_latents(self._programs, (plain, rotary, kv, norm), eps, plan.spec, plan.rotations)

    def attend(
        self, q: mx.array, kv: mx.array, cache: MlxCache, plan: MetalPlan, sinks: mx.array | None = None
    ) -> mx.array:
        if plan.decode is None:
            return super().attend(q, kv, cache, plan, sinks)
        unstored = cache.unstored if plan.unstored else None
        decoded = paged_decode(self._programs, q, cache.slots, plan.decode, unstored, sinks)
        return (
            mx.concatenate([decoded, super().attend(q, kv, cache, plan, sinks)]) if plan.gathers else decoded
        )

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

    def gelu(self, x: mx.array, is_exact: bool) -> mx.array:
        return self._gelus[is_exact](x)

    def swiglu(
        self, gate_up: mx.array, activation: Activation = SILU, ups: mx.array | None = None
    ) -> mx.array:
        if self._uses(registry.SWIGLU, gate_up.shape[0]):
            return fused.swiglu(self._programs, gate_up, activation, ups)
        return super().swiglu(gate_up, activation, ups)

    def route(
        self, logits: mx.array, top_k: int, normalize: bool, scales: mx.array | None = None
    ) -> mlx_experts.MlxRouting:
        if top_k > fused.MAX_ROUTED_EXPERTS or not self._uses(registry.ROUTE, len(logits)):
            return super().route(logits, top_k, normalize, scales)
        return self._sorted(fused.route(self._programs, logits, top_k, normalize, scales), logits.shape[1])

    def route_sigmoid(
        self, logits: mx.array, top_k: int, normalize: bool, router: SigmoidRouter, bias: mx.array
    ) -> mlx_experts.MlxRouting:
        if not (
            fused.takes_sigmoid(len(bias), top_k, router.groups)
            and self._uses(registry.ROUTE_SIGMOID, len(logits))
        ):
            return super().route_sigmoid(logits, top_k, normalize, router, bias)
        return self._sorted(
            fused.route_sigmoid(self._programs, logits, top_k, normalize, router, bias), len(bias)
        )

    def _sorted(self, routing: mlx_experts.MlxRouting, experts: int) -> mlx_experts.MlxRouting:
        """Sort the pairs by expert, where there are enough for that to pay."""
        pairs = routing.weights.size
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
        gates = self.linear(x, weights.shared.gate) if weights.shared and weights.shared.gate else None
        return expert_kernels.run(self._programs, x, weights, routing, gates, residual)

    def block_rows(self, matrix: Matrix, tokens: mx.array) -> mx.array:
        return blocks.rows(self._programs, matrix, tokens, self.kv_dtype)

    def multiply_blocks(self, x: mx.array, matrix: Matrix) -> mx.array:
        return blocks.multiply(self._programs, x, matrix)

    def gather_blocks(
        self, x: mx.array, matrix: Matrix, sources: mx.array, experts: mx.array, is_grouped: bool
    ) -> mx.array:
        return blocks.multiply_gathered(self._programs, x, matrix, sources, experts, is_grouped)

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
