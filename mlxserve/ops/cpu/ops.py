"""The ops on the vector kernels of cpu_kernels/. They run at once, on float32 NumPy arrays."""

import functools
import itertools
import operator
import os
import tracemalloc
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from types import ModuleType
from typing import Any, NamedTuple, cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.checkpoint.layer_spec import DeltaShape
from mlxserve.core.errors import UserError
from mlxserve.ops.base import AttentionSpec, DeltaWeights, HeadNorms, Matrix, Span
from mlxserve.ops.cpu.memory import CpuCache, CpuStates
from mlxserve.ops.cpu.replay import Replay, Slot, Tape
from mlxserve.ops.cpu.threads import usable_threads
from mlxserve.ops.cpu.weights import CpuLinear, Floats, Packer, as_floats, float_type

try:
    import mlxserve.ops._cpu as _cpu
except ImportError as error:
    _import_error: ImportError | None = error
else:
    _import_error = None

ISA_VARIABLE = "MLXSERVE_CPU_ISA"
_HEAD_SIZE_UNIT = 16
_SCALE_BYTES = 4
# kElsewhere in cpu_kernels/kernels.h.
_ELSEWHERE = -1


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


def unsupported_reason(head_size: int) -> str | None:
    """Why `CpuOps` cannot run a model, if it cannot."""
    if head_size % _HEAD_SIZE_UNIT:
        return f"the CPU kernels need a head size that is a multiple of {_HEAD_SIZE_UNIT}, not {head_size}"
    return None


@dataclass(frozen=True, slots=True)
class CpuPlan:
    arguments: tuple[Any, ...]
    """The context, the attention shape, the scale, the spans, their page tables, and the rotations: for
    each row, the cosines of its RoPE angles and then their sines."""
    out_shape: tuple[int, int]
    state_arguments: tuple[Any, ...]
    """The context, and the spans with their slots. Empty for a model without recurrent layers."""


class CpuRouting(NamedTuple):
    """Both are [tokens, top_k]. Rows of experts' outputs follow the same order."""

    experts: NDArray[np.int32]
    weights: Floats


class CpuOps:
    xp: ModuleType = np
    lazy = False
    # What a recording replaces.
    _run: Callable[..., Any] = operator.call
    _empty: Callable[..., NDArray[Any]] = staticmethod(np.empty)
    _dense: Callable[..., Any] = staticmethod(np.ascontiguousarray)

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

    def quantize(self, matrix: Matrix, bits: int, group_size: int) -> Matrix:
        return self._packer.quantize(matrix, bits, group_size)

    def load_linear(self, parts: Sequence[Matrix]) -> CpuLinear:
        return self._packer.pack(parts)

    def load_experts(self, parts: Sequence[Matrix]) -> CpuLinear:
        return self.load_linear(parts)

    def load_vector(self, vector: mx.array) -> Floats:
        return as_floats(vector)

    def new_cache(self, spec: AttentionSpec, pages: int) -> CpuCache:
        vector_bytes = spec.head_size + _SCALE_BYTES if spec.int8_kv else spec.head_size * self.kv_dtype.size
        return CpuCache(pages, 2 * spec.kv_heads * spec.page_tokens * vector_bytes)

    def new_states(self, shape: DeltaShape) -> CpuStates:
        return CpuStates(shape.state_bytes)

    def plan(self, spec: AttentionSpec, spans: Sequence[Span]) -> CpuPlan:
        first_pages = itertools.accumulate((len(span.pages) for span in spans), initial=0)
        table = [(span.start, span.count, first) for span, first in zip(spans, first_pages, strict=False)]
        pages = np.concatenate([span.pages for span in spans], dtype=np.int32)
        positions = np.concatenate([np.arange(span.start, span.start + span.count) for span in spans])
        angles = np.multiply(positions[:, None], spec.inverse_frequencies, dtype=np.float32)
        rotations = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
        arrays = (np.array(table, np.int32).data, pages.data, rotations.data)
        slots = [(span.start, span.count, span.slot) for span in spans if span.slot is not None]
        return CpuPlan(
            arguments=(self._context, *self._shape(spec), float(spec.scale), *arrays),
            out_shape=(len(positions), spec.query_heads * spec.head_size),
            state_arguments=(self._context, np.array(slots, np.int32).data) if slots else (),
        )

    def _shape(self, spec: AttentionSpec) -> tuple[int, ...]:
        return spec.query_heads, spec.kv_heads, spec.head_size, spec.page_tokens, self._kv_type, spec.int8_kv

    def embed(self, tokens: NDArray[np.int32], table: Any) -> Floats:
        (part,) = table.parts
        out = np.empty((len(tokens), part.format.inputs), np.float32)
        _cpu.embed(self._context, *part.format, part.packed, np.ascontiguousarray(tokens), out)
        return out

    def rms_norm(self, x: Floats, weight: Floats, eps: float) -> Floats:
        out = self._empty(x.shape, np.float32)
        self._run(_cpu.rms_norm, self._context, self._dense(x), weight, eps, out)
        return out

    def linear(self, x: Floats, layer: Any, residual: Floats | None = None) -> Floats:
        x = self._dense(x)
        if residual is not None:
            residual = self._dense(residual)
        out = self._empty((len(x), layer.outputs), np.float32)
        for form, packed, bias, first_output in layer.parts:
            self._run(_cpu.linear, self._context, *form, packed, bias, first_output, x, out, residual)
        return out

    def attention(self, qkv: Floats, norms: HeadNorms | None, cache: Any, plan: Any) -> Floats:
        norm_arguments = (None, None, 0.0) if norms is None else (norms.query, norms.key, norms.eps)
        qkv = self._dense(qkv)
        out = self._empty(plan.out_shape, np.float32)
        self._attend(plan, cache, *norm_arguments, qkv, out)
        return out

    def _attend(self, plan: Any, cache: Any, *arguments: Any) -> None:
        _cpu.attention(*plan.arguments, cache.pages, *arguments)

    def gated_delta(self, mixed: Floats, weights: DeltaWeights, states: Any, plan: Any) -> Floats:
        out = self._empty((len(mixed), weights.shape.values), np.float32)
        vectors = (weights.convolution, weights.log_decay, weights.step_bias, weights.norm)
        self._recur(plan, states, *astuple(weights.shape), *vectors, weights.eps, self._dense(mixed), out)
        return out

    def _recur(self, plan: Any, states: Any, *arguments: Any) -> None:
        _cpu.gated_delta(*plan.state_arguments, states.pages, *arguments)

    def sigmoid_gate(self, x: Floats, gates: Floats, residual: Floats | None = None) -> Floats:
        if residual is not None:
            residual = self._dense(residual)
        out = self._empty(x.shape, np.float32)
        self._run(_cpu.sigmoid_gate, self._context, self._dense(x), self._dense(gates), out, residual)
        return out

    def swiglu(self, gate_up: Floats) -> Floats:
        out = self._empty((len(gate_up), gate_up.shape[1] // 2), np.float32)
        self._run(_cpu.swiglu, self._context, self._dense(gate_up), out)
        return out

    def route(self, logits: Floats, top_k: int, normalize: bool) -> CpuRouting:
        shape = (len(logits), top_k)
        routing = CpuRouting(self._empty(shape, np.int32), self._empty(shape, np.float32))
        self._run(_cpu.route, self._context, self._dense(logits), top_k, normalize, *routing)
        return routing

    def keep_experts(self, routing: Any, held: range) -> CpuRouting:
        experts = self._empty(routing.experts.shape, np.int32)
        self._run(_renumber, _held_numbers(held), routing.experts, experts)
        return CpuRouting(experts, routing.weights)

    def expert_linear(self, x: Floats, layer: Any, routing: Any, per_token: bool) -> Floats:
        x = self._dense(x)
        out = self._empty((routing.experts.size, layer.outputs), np.float32)
        for form, packed, _, first_output in layer.parts:
            self._run(
                _cpu.expert_linear,
                self._context,
                *form,
                packed,
                first_output,
                routing.experts,
                per_token,
                x,
                out,
            )
        return out

    def combine(self, outputs: Floats, routing: Any, residual: Floats | None = None) -> Floats:
        if residual is not None:
            residual = self._dense(residual)
        out = self._empty((len(routing.weights), outputs.shape[1]), np.float32)
        self._run(_cpu.combine, self._context, routing.weights, self._dense(outputs), out, residual)
        return out

    def chain(self, layers: Sequence[Callable[..., Any]]) -> Replay:
        """A function of (x, caches, plan) that takes x through each `layer(ops, x, cache, plan)` in turn."""

        def record(tape: Tape, x: Slot, plan: CpuPlan) -> Slot:
            recorder = _Recorder(self._context, tape)
            for index, layer in enumerate(layers):
                x = layer(recorder, x, index, plan)
            return x

        return Replay(record, functools.partial(_cpu.combine, self._context))

    def submit(self, outputs: Sequence[Floats], caches: Sequence[Any]) -> None:
        """Every op has already run."""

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


class _Recorder(CpuOps):
    """The ops of a layer, on slots. A cache is the number of its layer."""

    def __init__(self, context: Any, tape: Tape) -> None:
        self._context, self._tape = context, tape
        self._run, self._empty, self._dense = tape.record, cast(Any, tape.empty), lambda slot: slot

    def _attend(self, plan: Any, cache: Any, *arguments: Any) -> None:
        self._tape.record(_cpu.attention, *arguments, layer=cache)

    def _recur(self, plan: Any, states: Any, *arguments: Any) -> None:
        self._tape.record(_cpu.gated_delta, *arguments, layer=states, is_recurrent=True)


@functools.cache
def _held_numbers(held: range) -> NDArray[np.int32]:
    """Each expert's place in the stack. The last entry stands for all later ones."""
    numbers = np.full(held.stop + 1, _ELSEWHERE, np.int32)
    numbers[held.start : held.stop] = range(len(held))
    return numbers


def _renumber(numbers: Any, experts: Any, out: Any) -> int:
    np.asarray(numbers).take(experts, out=np.asarray(out), mode="clip")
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
