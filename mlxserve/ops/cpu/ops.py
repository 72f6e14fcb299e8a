"""Implements the ops on the vector kernels of cpu_kernels/. They run at once, on float32 NumPy arrays."""

import copy
import functools
import itertools
import operator
import os
import tracemalloc
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.checkpoint.gguf.loaded_formats import BLOCK_TYPES
from mlxserve.checkpoint.layer_spec import SILU, Activation, DeltaShape, SigmoidRouter, kv_head_bytes
from mlxserve.core.errors import UserError
from mlxserve.ops.base import (
    AttentionSpec,
    DeltaWeights,
    ExpertWeights,
    FullAttention,
    HeadNorms,
    LayerFunction,
    Matrix,
    Span,
    TypedOps,
    rope_rotations,
    run_experts,
    run_layers,
)
from mlxserve.ops.cpu.full_attention import CpuFullAttention
from mlxserve.ops.cpu.memory import CpuCache, CpuStates
from mlxserve.ops.cpu.replay import Placeholder, Replay, refuse
from mlxserve.ops.cpu.threads import usable_threads
from mlxserve.ops.cpu.weights import CpuLinear, Floats, Packer, Part, as_floats, float_type

try:
    import mlxserve.ops._cpu as _cpu
except ImportError as error:
    _import_error: ImportError | None = error
else:
    _import_error = None

ISA_VARIABLE = "MLXSERVE_CPU_ISA"
# kElsewhere in cpu_kernels/kernels.h.
_ELSEWHERE = -1
# So many that the best tokens seldom share a group.
_SCORE_GROUPS = 1024


def unavailable_reason() -> str | None:
    """Why `CpuOps` cannot run on this machine, if it cannot."""
    if _import_error is not None:
        missing = isinstance(_import_error, ModuleNotFoundError)
        cause = "were not built" if missing else f"do not load ({_import_error})"
        return (
            f"the CPU kernels {cause}; install a C++ compiler and Python's headers "
            "(on Debian: apt install g++ python3-dev), then reinstall mlxserve"
        )
    if not _cpu.instruction_sets():
        return "this processor is too old for the CPU kernels, which need AVX2, or NEON with dot products"
    return None


Array: TypeAlias = NDArray[Any]
"""Activations are float32, and tokens and columns int32."""
_Argument: TypeAlias = Array | memoryview | float | None


@dataclass(frozen=True, slots=True)
class CpuPlan:
    """Holds the arguments of the kernels that change from step to step."""

    row_positions: NDArray[np.int32] | None
    """None while recording, since a recording also serves steps at other positions."""
    context: "_cpu.Context"
    arguments: tuple[_Argument, ...]
    """The attention shape, the scale, the spans, their page tables, and the rotations: for
    each row, the cosines of its RoPE angles and then their sines."""
    out_shape: tuple[int, int]
    query_heads: int
    state_spans: memoryview | None
    """The spans with their slots. None for a model without recurrent layers."""
    draft_rows: dict[int, slice]
    """The rows that hold drafts, by slot."""

    @property
    def positions(self) -> NDArray[np.int32]:
        return refuse() if self.row_positions is None else self.row_positions


class CpuRouting(NamedTuple):
    """Holds the chosen experts and their weights, both [tokens, top_k]. Outputs follow the same order."""

    experts: NDArray[np.int32]
    weights: Floats


class CpuOps:
    """Runs each op as one call into the extension, on a pool of threads."""

    xp: ModuleType = np
    lazy = False
    block_types = frozenset(BLOCK_TYPES)
    # `_record` replaces these four on a copy.
    _run: Callable[..., object] = operator.call
    _run_on_cache: Callable[..., object] = operator.call
    _empty: Callable[..., Array] = staticmethod(np.empty)
    _dense: Callable[..., Array] = staticmethod(np.ascontiguousarray)

    def __init__(self, dtype: mx.Dtype | None, threads: int | None = None) -> None:
        """`dtype` is that of the KV cache, float16 by default."""
        if reason := unavailable_reason():
            raise UserError(reason)
        instruction_set = _choose_instruction_set()
        self.backend = f"cpu-{_family(instruction_set)}"
        self.kv_dtype = mx.float16 if dtype is None else dtype
        self.threads = usable_threads() if threads is None else threads
        self._kv_type = float_type(self.kv_dtype)
        self._context = _cpu.new_context(instruction_set, self.threads)
        self._packer = Packer(_cpu, self._context)

    @property
    def padding_bytes(self) -> int:
        """What the loaded layers hold beyond their `nbytes`."""
        return self._packer.padding_bytes

    def quantize(self, matrix: Matrix, bits: int, group_size: int) -> Matrix:
        return self._packer.quantize(matrix, bits, group_size)

    def load_linear(self, parts: Sequence[Matrix]) -> CpuLinear:
        return self._packer.pack(parts)

    def load_experts(self, parts: Sequence[Matrix]) -> CpuLinear:
        return self.load_linear(parts)

    def first_outputs(self, layer: CpuLinear, count: int) -> CpuLinear:
        (whole,) = layer.parts
        form = whole.format._replace(outputs=count)
        # Outputs are packed in panels, one after the other.
        packed = whole.packed[..., : _cpu.packed_bytes(self._context, *form)]
        return CpuLinear((whole._replace(format=form, packed=packed),), count, packed.nbytes)

    def load_vector(self, vector: mx.array) -> Floats:
        return as_floats(vector)

    def new_cache(self, spec: AttentionSpec, pages: int) -> CpuCache:
        head_bytes = kv_head_bytes(spec.head_size, spec.latent_size, self.kv_dtype.size, spec.int8_kv)
        return CpuCache(pages, spec.kv_heads * spec.page_tokens * head_bytes)

    def new_states(self, shape: DeltaShape) -> CpuStates:
        return CpuStates(shape.state_bytes)

    def plan(self, spec: AttentionSpec, spans: Sequence[Span]) -> CpuPlan:
        first_pages = itertools.accumulate((len(span.pages) for span in spans), initial=0)
        table = [
            (span.start, span.count, first, spec.sees_ahead(span))
            for span, first in zip(spans, first_pages, strict=False)
        ]
        pages = np.concatenate([span.pages for span in spans], dtype=np.int32)
        positions = np.concatenate(
            [np.arange(span.start, span.start + span.count, dtype=np.int32) for span in spans]
        )
        rotations = rope_rotations(spec, positions, spans)
        arrays = (np.array(table, np.int32).data, pages.data, rotations.data)
        slots = [
            (each.start, each.count, each.slot, each.draft_count) for each in spans if each.slot is not None
        ]
        ends = itertools.accumulate(span.count for span in spans)
        return CpuPlan(
            row_positions=positions,
            context=self._context,
            arguments=(*self._shape(spec), float(spec.scale), *arrays),
            out_shape=(len(positions), spec.query_heads * spec.value_size),
            query_heads=spec.query_heads,
            state_spans=np.array(slots, np.int32).data if slots else None,
            draft_rows={
                span.slot: slice(end - span.draft_count, end)
                for span, end in zip(spans, ends, strict=True)
                if span.draft_count and span.slot is not None
            },
        )

    def _shape(self, spec: AttentionSpec) -> tuple[int, ...]:
        sizes = (spec.query_heads, spec.kv_heads, spec.head_size, spec.page_tokens)
        return *sizes, self._kv_type, spec.int8_kv, spec.window_tokens, spec.latent_size, spec.has_own_kv

    def embed(self, tokens: Array, table: CpuLinear) -> Floats:
        (part,) = table.parts
        out = np.empty((len(tokens), part.format.inputs), np.float32)
        _cpu.embed(self._context, *part.format, part.packed, np.ascontiguousarray(tokens), out)
        return out

    def rms_norm(self, x: Floats, weight: Floats, eps: float) -> Floats:
        out = self._empty(x.shape, np.float32)
        self._run(_cpu.rms_norm, self._context, self._dense(x), weight, eps, out, None, 1)
        return out

    def add_norm(self, x: Floats, weight: Floats, eps: float, residual: Floats, factor: float = 1) -> Floats:
        x, residual, out = self._dense(x), self._dense(residual), self._empty(x.shape, np.float32)
        self._run(_cpu.rms_norm, self._context, x, weight, eps, out, residual, factor)
        return out

    def layer_norm(self, x: Floats, weight: Floats, bias: Floats, eps: float) -> Floats:
        out = self._empty(x.shape, np.float32)
        self._run(_cpu.layer_norm, self._context, self._dense(x), weight, bias, eps, out)
        return out

    def gelu(self, x: Floats, is_exact: bool) -> Floats:
        out = self._empty(x.shape, np.float32)
        self._run(_cpu.gelu, self._context, self._dense(x), is_exact, out)
        return out

    def full_attention(
        self, spec: FullAttention, lengths: Sequence[int], angles: Floats | None = None
    ) -> CpuFullAttention:
        return CpuFullAttention(functools.partial(_cpu.attention, self._context), spec, lengths, angles)

    def linear(self, x: Floats, layer: CpuLinear, residual: Floats | None = None) -> Floats:
        x = self._dense(x)
        if layer.adapter:
            residual = self.linear(self.linear(x, layer.adapter[0]), layer.adapter[1], residual)
        if layer.input_order is not None:
            self._run(_take_columns, x, layer.input_order, x := self._empty(x.shape, np.float32))
        if residual is not None:
            residual = self._dense(residual)
        out = self._empty((len(x), layer.outputs), np.float32)
        for form, packed, bias, first_output in layer.parts:
            self._run(_cpu.linear, self._context, *form, packed, bias, first_output, x, out, residual)
        return out

    def head_linear(self, x: Floats, layer: CpuLinear, heads: int) -> Floats:
        (part,), x, out = (
            layer.parts,
            self._dense(x),
            self._empty((len(x), heads * layer.outputs), np.float32),
        )
        experts = np.tile(np.arange(heads, dtype=np.int32), (len(x), 1))
        self._run(_multiply_heads, self._context, part, experts, x, out)
        return out

    def attention(
        self,
        qkv: Floats,
        norms: HeadNorms | None,
        cache: CpuCache,
        plan: CpuPlan,
        sinks: Floats | None = None,
    ) -> Floats:
        qkv = self._dense(qkv)
        out = self._empty(plan.out_shape, np.float32)
        self._run_on_cache(_attend, cache, plan, *_norm_arguments(norms), sinks, qkv, out)
        return out

    def latent_attention(
        self,
        plain: Floats,
        rotary: Floats,
        kv: Floats,
        norm: Floats,
        eps: float,
        cache: CpuCache,
        plan: CpuPlan,
    ) -> Floats:
        parts = [self._dense(each) for each in (plain, rotary, kv)]
        joined = self._empty((len(kv), (plan.query_heads + 1) * kv.shape[1]), np.float32)
        self._run(_join_heads, *parts, joined)
        out = self._empty(plan.out_shape, np.float32)
        self._run_on_cache(_attend, cache, plan, None, norm, False, eps, None, joined, out)
        return out

    def store_kv(self, qkv: Floats, norms: HeadNorms | None, cache: CpuCache, plan: CpuPlan) -> None:
        self._run_on_cache(_attend, cache, plan, *_norm_arguments(norms), None, self._dense(qkv), None)

    def gated_delta(self, mixed: Floats, weights: DeltaWeights, states: CpuStates, plan: CpuPlan) -> Floats:
        out = self._empty((len(mixed), weights.shape.values), np.float32)
        vectors = (weights.convolution, weights.log_decay, weights.step_bias, weights.norm)
        self._run_on_cache(
            _recur, states, plan, *astuple(weights.shape), *vectors, weights.eps, self._dense(mixed), out
        )
        return out

    def sigmoid_gate(self, x: Floats, gates: Floats, residual: Floats | None = None) -> Floats:
        if residual is not None:
            residual = self._dense(residual)
        out = self._empty(x.shape, np.float32)
        self._run(_cpu.sigmoid_gate, self._context, self._dense(x), self._dense(gates), out, residual)
        return out

    def swiglu(self, gate_up: Floats, activation: Activation = SILU, ups: Floats | None = None) -> Floats:
        if ups is not None:
            ups = self._dense(ups)
        out = self._empty((len(gate_up), gate_up.shape[1] // (2 if ups is None else 1)), np.float32)
        self._run(_cpu.swiglu, self._context, *vars(activation).values(), self._dense(gate_up), ups, out)
        return out

    def route(self, logits: Floats, top_k: int, normalize: bool, scales: Floats | None = None) -> CpuRouting:
        return self._route(_cpu.route, logits, top_k, normalize, scales)

    def route_sigmoid(
        self, logits: Floats, top_k: int, normalize: bool, router: SigmoidRouter, bias: Floats
    ) -> CpuRouting:
        rule = (bias, router.groups, router.top_groups, router.scale)
        return self._route(_cpu.route_sigmoid, logits, top_k, normalize, *rule)

    def _route(
        self, kernel: Callable[..., int], logits: Floats, top_k: int, normalize: bool, *rule: _Argument
    ) -> CpuRouting:
        shape = (len(logits), top_k)
        routing = CpuRouting(self._empty(shape, np.int32), self._empty(shape, np.float32))
        self._run(kernel, self._context, self._dense(logits), top_k, normalize, *routing, *rule)
        return routing

    def keep_experts(self, routing: CpuRouting, held: range) -> CpuRouting:
        experts = self._empty(routing.experts.shape, np.int32)
        self._run(_renumber, _held_numbers(held), routing.experts, experts)
        return CpuRouting(experts, routing.weights)

    def expert_linear(self, x: Floats, layer: CpuLinear, routing: CpuRouting, per_token: bool) -> Floats:
        x = self._dense(x)
        out = self._empty((routing.experts.size, layer.outputs), np.float32)
        for form, packed, bias, first_output in layer.parts:
            self._run(
                _cpu.expert_linear,
                self._context,
                *form,
                packed,
                bias,
                first_output,
                routing.experts,
                per_token,
                x,
                out,
            )
        if layer.adapter:
            low = self.expert_linear(x, layer.adapter[0], routing, per_token)
            # The factor makes this the one sum that a recording takes.
            return out + 1 * self.expert_linear(low, layer.adapter[1], routing, per_token=False)
        return out

    def combine(self, outputs: Floats, routing: CpuRouting, residual: Floats | None = None) -> Floats:
        if residual is not None:
            residual = self._dense(residual)
        out = self._empty((len(routing.weights), outputs.shape[1]), np.float32)
        self._run(_cpu.combine, self._context, routing.weights, self._dense(outputs), out, residual)
        return out

    def experts(
        self,
        x: Floats,
        weights: ExpertWeights[CpuLinear],
        routing: CpuRouting,
        residual: Floats | None = None,
    ) -> Floats:
        return run_experts(self, x, weights, routing, residual)

    def top_p_floor(self, weights: Floats, shares: Floats) -> Floats:
        """Sorts only the few weights that can matter."""
        floors = np.ones((len(weights), 1), np.float32)
        for floor, row, (share,) in zip(floors, weights, shares, strict=True):
            total = row.sum(dtype=np.float64)
            # All that weigh less than this have less than the rest of the share between them.
            best = np.sort(row[row >= np.float32((1 - share) * total / len(row))])[::-1]
            floor[0] = best[np.cumsum(best, dtype=np.float64) - best < share * total].min(initial=1)
        return floors

    def top_scores(self, scores: Floats, count: int) -> tuple[Floats, Array]:
        """Makes two quick passes over each row, in NumPy."""
        columns = np.empty((len(scores), count), np.int32)
        for found, row in zip(columns, scores, strict=True):
            floor = -np.inf
            if count <= _SCORE_GROUPS and (grouped := len(row) - len(row) % _SCORE_GROUPS):
                # At least `count` scores reach the lowest of the best groups' maxima, and seldom many more.
                floor = np.sort(row[:grouped].reshape(-1, _SCORE_GROUPS).max(axis=0))[-count]
            contenders = np.flatnonzero(~(row < floor))  # so written to keep enough of them even among NaN
            found[:] = contenders[np.argsort(-row[contenders], kind="stable")[:count]]
        return np.take_along_axis(scores, columns, axis=-1).astype(np.float32), columns

    def chain(self, layers: Sequence["_Layer"]) -> Replay[CpuCache | CpuStates, CpuPlan]:
        return Replay(
            functools.partial(self._record, layers),
            functools.partial(run_layers, self, layers),
            functools.partial(_cpu.combine, self._context),
        )

    def stateless(self, block: Callable[..., Floats], *inputs: Floats) -> Floats:
        return block(self, *inputs)

    def _record(
        self,
        layers: Sequence["_Layer"],
        first: Placeholder,
        caches: Sequence[CpuCache | CpuStates],
        plans: Sequence[CpuPlan],
        inputs: Sequence[Placeholder | None],
    ) -> Array:
        """Run the layers with placeholders for arrays, on a copy of the ops that only notes its calls."""
        recorder, tape, x = copy.copy(self), first.tape, cast(Array, first)
        vars(recorder).update(
            _run=tape.record, _run_on_cache=tape.record_on_cache, _empty=tape.empty, _dense=tape.dense
        )
        for layer, cache, plan, own_input in zip(layers, caches, plans, inputs, strict=True):
            tape.begin_layer(cache, blind_plan := replace(plan, row_positions=None))
            x = layer(recorder, x, cache, blind_plan, cast("Array | None", own_input))
        return x

    def submit(self, outputs: Sequence[Floats], caches: Sequence[CpuCache | CpuStates]) -> None:
        """Every op has already run."""

    def submit_step(
        self, outputs: Sequence[Floats], caches: Sequence[CpuCache | CpuStates], on_idle: Callable[[], object]
    ) -> None:
        on_idle()

    def wait(self) -> None:
        """Every op has already run."""

    def peak_bytes(self, work: Callable[[], object]) -> int:
        # NumPy reports its buffers to tracemalloc. The kernels' own scratch only ever grows.
        _cpu.release_scratch(self._context)
        was_tracing = tracemalloc.is_tracing()
        if not was_tracing:
            tracemalloc.start()
        try:
            tracemalloc.reset_peak()
            before, _ = tracemalloc.get_traced_memory()
            work()
            _, peak = tracemalloc.get_traced_memory()
        finally:
            if not was_tracing:
                tracemalloc.stop()
        return peak - before + _cpu.release_scratch(self._context)

    def depth_scratch_bytes(self, spec: AttentionSpec, context_tokens: int, pairs: int) -> int:
        # Scores are never held for more than one segment of keys, so `pairs` costs nothing.
        return _cpu.attention_depth_bytes(self._context, *self._shape(spec), context_tokens)


_Layer: TypeAlias = LayerFunction[Array, CpuLinear, CpuCache, CpuStates, CpuPlan, CpuRouting]

if TYPE_CHECKING:  # mypy fails here when the class departs from the contract
    _conforms: TypedOps[Array, CpuLinear, CpuCache, CpuStates, CpuPlan, CpuRouting] = CpuOps(None)


def _norm_arguments(norms: HeadNorms | None) -> tuple[_Argument, ...]:
    return (
        (None, None, False, 0.0) if norms is None else (norms.query, norms.key, norms.norms_values, norms.eps)
    )


def _multiply_heads(
    context: "_cpu.Context",
    part: Part,
    experts: Array | memoryview,
    x: Array | memoryview,
    out: Array | memoryview,
) -> int:
    by_head = np.asarray(x).reshape(-1, part.format.inputs), np.asarray(out).reshape(-1, part.format.outputs)
    return _cpu.expert_linear(context, *part.format, part.packed, None, 0, experts, False, *by_head)


def _take_columns(x: Array | memoryview, order: Array | memoryview, out: Array | memoryview) -> int:
    np.asarray(x).take(np.asarray(order), axis=1, out=np.asarray(out), mode="clip")
    return 0


def _join_heads(*arrays: Array | memoryview) -> int:
    """Lay out each head's two parts side by side, then the latent with its key, as `attention` wants."""
    plain, rotary, kv, joined = map(np.asarray, arrays)
    heads = joined.reshape(len(kv), -1, kv.shape[1])
    shape = (len(kv), heads.shape[1] - 1, -1)
    np.concatenate([plain.reshape(shape), rotary.reshape(shape)], axis=2, out=heads[:, :-1])
    heads[:, -1] = kv
    return 0


def _attend(cache: CpuCache, plan: CpuPlan, *arguments: _Argument) -> int:
    return _cpu.attention(plan.context, *plan.arguments, cache.pages, *arguments)


def _recur(states: CpuStates, plan: CpuPlan, *arguments: _Argument) -> int:
    if plan.draft_rows:
        *layer, mixed, out = arguments
        width = np.asarray(out).shape[1]

        def advance(spans: NDArray[np.int32], rows: NDArray[np.uint8], inputs: Floats) -> None:
            _cpu.gated_delta(
                plan.context, spans, rows, *layer, inputs, np.empty((len(inputs), width), np.float32)
            )

        states.hold_drafts(
            {slot: np.asarray(mixed)[at].copy() for slot, at in plan.draft_rows.items()}, advance
        )
    return _cpu.gated_delta(plan.context, plan.state_spans, states.pages, *arguments)


@functools.cache
def _held_numbers(held: range) -> NDArray[np.int32]:
    """Each expert's place in the stack. The last entry stands for all later ones."""
    numbers = np.full(held.stop + 1, _ELSEWHERE, np.int32)
    numbers[held.start : held.stop] = range(len(held))
    return numbers


def _renumber(numbers: Array | memoryview, experts: Array | memoryview, out: Array | memoryview) -> int:
    np.asarray(numbers).take(np.asarray(experts), out=np.asarray(out), mode="clip")
    return 0


def _choose_instruction_set() -> str:
    usable = _cpu.instruction_sets()
    wanted = os.environ.get(ISA_VARIABLE) or usable[0]
    for name in usable:
        if wanted in (name, _family(name)):
            return name
    raise UserError(
        f"{ISA_VARIABLE} is {wanted!r}, which this processor cannot run; "
        f"unset it, or set it to {' or '.join(usable)}"
    )


def _family(instruction_set: str) -> str:
    """avx512-vnni and avx512-bw are both avx512."""
    return instruction_set.partition("-")[0]
