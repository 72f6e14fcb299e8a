"""The ops in plain MLX: the oracle for the other two implementations, and the base of the Metal one."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.checkpoint.layer_spec import DeltaShape
from mlxserve.core.errors import UserError
from mlxserve.ops.base import AttentionSpec, DeltaWeights, HeadNorms, Matrix, Span
from mlxserve.ops.mlx import delta, experts, int8
from mlxserve.sizing.scratch_sizes import FUSED_HEAD_SIZES, SHORT_SPAN_TOKENS

# Stands for a pair that does not turn, whose period would be infinite.
_SLOWEST_FREQUENCY = 1e-30


@dataclass(frozen=True)
class MlxLinear:
    parts: tuple[Matrix, ...]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


class MlxCache:
    """[pages * page_tokens, 2 * kv_heads, head_size]: a slot holds its K heads, then its V heads.

    With int8 KV, a head is the words of mlx_int8.py instead.
    MLX scatters in place only while nothing else holds the array, so never keep a view of `slots`.
    """

    def __init__(self, spec: AttentionSpec, pages: int, dtype: mx.Dtype) -> None:
        self._page_tokens = spec.page_tokens
        width = spec.head_size
        if spec.int8_kv:
            if width % int8.CODES_PER_WORD:
                raise UserError(
                    f"--kv-cache-dtype int8 needs a head size that is a multiple of 4, not {width}. "
                    "Leave the flag out."
                )
            width, dtype = int8.head_words(width), mx.uint32
        self.slots = mx.zeros((pages * spec.page_tokens, 2 * spec.kv_heads, width), dtype)
        mx.eval(self.slots)

    @property
    def nbytes(self) -> int:
        return self.slots.nbytes

    def grow(self, pages: int) -> None:
        added_slots = pages * self._page_tokens - self.slots.shape[0]
        self._replace(mx.pad(self.slots, [(0, added_slots), (0, 0), (0, 0)]))

    def shrink(self, pages: int, moves: Mapping[int, int]) -> None:
        # A slice would keep the whole buffer alive; a gather makes a new one.
        sources = np.arange(pages, dtype=np.int32)
        sources[list(moves.values())] = list(moves)
        self._replace(self.slots[self._slots_of(sources)])

    def read(self, pages: Sequence[int]) -> mx.array:
        return self.slots[self._slots_of(pages)].view(mx.uint8).reshape(len(pages), -1)

    def write(self, pages: Sequence[int], contents: mx.array) -> None:
        self.slots[self._slots_of(pages)] = contents.view(self.slots.dtype).reshape(-1, *self.slots.shape[1:])

    def _slots_of(self, pages: Sequence[int] | NDArray[np.int32]) -> mx.array:
        first_slots = np.asarray(pages, np.int32)[:, None] * self._page_tokens
        return mx.array((first_slots + np.arange(self._page_tokens, dtype=np.int32)).ravel())

    def _replace(self, slots: mx.array) -> None:
        self.slots = slots
        mx.eval(self.slots)
        # The old array is of no use to any later request for memory, so hand it back now.
        mx.synchronize()
        mx.clear_cache()


@dataclass(frozen=True)
class Gather:
    """How one span attends: its rows of the step, and the slots of its whole context."""

    rows: slice
    slots: mx.array | None
    """None for a first chunk, whose context is its own rows."""


@dataclass(frozen=True)
class MlxPlan:
    spec: AttentionSpec
    positions: mx.array
    write_slots: mx.array
    periods: mx.array
    gathers: tuple[Gather, ...]
    runs: tuple[delta.Run, ...]


class MlxOps:
    backend = "mlx"
    xp: ModuleType = mx
    lazy = True

    def __init__(self, dtype: mx.Dtype) -> None:
        self.kv_dtype = dtype

    def quantize(self, matrix: Matrix, bits: int, group_size: int) -> Matrix:
        weight, scales, biases = mx.quantize(matrix.weight, group_size, bits)
        mx.eval(weight, scales, biases)
        return Matrix(weight, scales, biases, bits, group_size, matrix.bias)

    def load_linear(self, parts: Sequence[Matrix]) -> MlxLinear:
        runs = itertools.groupby(parts, key=lambda part: (part.bits, part.group_size, part.bias is None))
        return MlxLinear(tuple(self._join(list(run)) for _, run in runs))

    def load_experts(self, parts: Sequence[Matrix]) -> MlxLinear:
        experts.check_supported(parts, self.kv_dtype)
        return self.load_linear(parts)

    def _join(self, parts: list[Matrix]) -> Matrix:
        joined: dict[str, Any] = {}
        for name, axis in (("weight", -2), ("scales", -2), ("biases", -2), ("bias", -1)):
            arrays = [getattr(part, name) for part in parts]
            if arrays[0] is None:
                continue
            if arrays[0].dtype != mx.uint32:
                # Scales of another type would silently widen every activation after them.
                arrays = [array.astype(self.kv_dtype) for array in arrays]
            joined[name] = mx.concatenate(arrays, axis)
        mx.eval(joined)
        return replace(parts[0], **joined)

    def load_vector(self, vector: mx.array) -> mx.array:
        vector = vector.astype(self.kv_dtype)
        mx.eval(vector)
        return vector

    def new_cache(self, spec: AttentionSpec, pages: int) -> MlxCache:
        return MlxCache(spec, pages, self.kv_dtype)

    def new_states(self, shape: DeltaShape) -> delta.MlxStates:
        return delta.MlxStates(shape, self.kv_dtype)

    def plan(self, spec: AttentionSpec, spans: Sequence[Span]) -> MlxPlan:
        return self._plan(spec, spans, first_gathered=0)

    def _plan(self, spec: AttentionSpec, spans: Sequence[Span], first_gathered: int) -> MlxPlan:
        page_tokens = spec.page_tokens
        positions: list[int] = []
        write_slots: list[int] = []
        gathers = []
        for index, span in enumerate(spans):
            end = span.start + span.count
            if index >= first_gathered:
                gathered = None
                if span.start:
                    pages = span.pages[: -(-end // page_tokens), None]
                    slots = pages * page_tokens + np.arange(page_tokens, dtype=np.int32)
                    gathered = mx.array(slots.ravel()[:end])
                gathers.append(Gather(slice(len(positions), len(positions) + span.count), gathered))
            # In plain Python, which for the usual span of one token is several times quicker than NumPy.
            positions += (covered := range(span.start, end))
            write_slots += [
                span.pages.item(p // page_tokens) * page_tokens + p % page_tokens for p in covered
            ]
        return MlxPlan(
            spec=spec,
            positions=mx.array(positions, mx.int32),
            write_slots=mx.array(write_slots, mx.int32),
            periods=_periods(spec),
            gathers=tuple(gathers),
            runs=delta.plan_runs(spans),
        )

    def embed(self, tokens: mx.array, table: Any) -> mx.array:
        (matrix,) = table.parts
        if not matrix.bits:
            rows: mx.array = matrix.weight[tokens]
            return rows
        return mx.dequantize(
            matrix.weight[tokens],
            matrix.scales[tokens],
            matrix.biases[tokens],
            matrix.group_size,
            matrix.bits,
        )

    def rms_norm(self, x: mx.array, weight: mx.array, eps: float) -> mx.array:
        return mx.fast.rms_norm(x, weight, eps)

    def linear(self, x: mx.array, layer: Any, residual: mx.array | None = None) -> mx.array:
        parts = layer.parts
        y = (
            _multiply(x, parts[0])
            if len(parts) == 1
            else mx.concatenate([_multiply(x, p) for p in parts], -1)
        )
        return y if residual is None else residual + y

    def attention(self, qkv: mx.array, norms: HeadNorms | None, cache: Any, plan: Any) -> mx.array:
        q, kv = self.rotate(qkv, norms, plan)
        cache.slots[plan.write_slots] = kv
        return self.attend(q, kv, cache, plan)

    def rotate(self, qkv: mx.array, norms: HeadNorms | None, plan: Any) -> tuple[mx.array, mx.array]:
        """[rows, query_heads, head_size], and each row's slot of the pool."""
        spec = plan.spec
        heads = qkv.reshape(qkv.shape[0], -1, spec.head_size)
        q, k, v = mx.split(heads, [spec.query_heads, spec.query_heads + spec.kv_heads], axis=1)
        if norms is not None:
            q = mx.fast.rms_norm(q, norms.query, norms.eps)
            k = mx.fast.rms_norm(k, norms.key, norms.eps)
        kv = mx.concatenate([_rotate(k, plan), v], axis=1)
        return _rotate(q, plan), int8.pack(kv) if spec.int8_kv else kv

    def attend(self, q: mx.array, kv: mx.array, cache: MlxCache, plan: Any) -> mx.array:
        """[rows, query_heads * head_size] for the gathered spans."""
        attended = []
        for gather in plan.gathers:
            context = kv[gather.rows] if gather.slots is None else cache.slots[gather.slots]
            if plan.spec.int8_kv:
                context = int8.unpack(context, q.dtype)
            keys, values = mx.split(context.swapaxes(0, 1)[None], 2, axis=1)
            queries = q[gather.rows].swapaxes(0, 1)[None]
            out = mx.fast.scaled_dot_product_attention(
                queries, keys, values, scale=plan.spec.scale, mask="causal"
            )
            attended.append(out.squeeze(0).swapaxes(0, 1))
        return mx.concatenate(attended).flatten(1)

    def gated_delta(self, mixed: mx.array, weights: DeltaWeights, states: Any, plan: Any) -> mx.array:
        answers = []
        for run, state in zip(plan.runs, states.take(plan.runs), strict=True):
            batch = mixed[run.rows].reshape(len(run.slots), -1, mixed.shape[1])
            queries, keys, values, decays, rates, history = self.convolve(batch, state.history, weights)
            answer, memory = mx.fast.gated_delta_update(queries, keys, values, decays, rates, state.memory)
            states.slots[run.slots] = delta.State(memory, history)
            answers.append(answer.flatten(0, 1))
        return self.gated_norm(mx.concatenate(answers), mixed, weights)

    def convolve(self, mixed: mx.array, history: mx.array, weights: DeltaWeights) -> list[mx.array]:
        return delta.convolve(mixed, history, weights)

    def gated_norm(self, answers: mx.array, mixed: mx.array, weights: DeltaWeights) -> mx.array:
        return delta.gated_norm(answers, mixed, weights)

    def sigmoid_gate(self, x: mx.array, gates: mx.array, residual: mx.array | None = None) -> mx.array:
        return delta.sigmoid_gate(x, gates, residual)

    def swiglu(self, gate_up: mx.array) -> mx.array:
        gate, up = mx.split(gate_up, 2, axis=-1)
        return gate * mx.sigmoid(gate) * up

    def route(self, logits: mx.array, top_k: int, normalize: bool) -> experts.Routing:
        return experts.route(logits, top_k, normalize)

    def keep_experts(self, routing: Any, held: range) -> experts.Routing:
        return experts.keep(routing, held)

    def expert_linear(self, x: mx.array, layer: Any, routing: Any, per_token: bool) -> mx.array:
        return experts.multiply(x, layer.parts, routing, per_token)

    def combine(self, outputs: mx.array, routing: Any, residual: mx.array | None = None) -> mx.array:
        y = experts.combine(outputs, routing)
        return y if residual is None else residual + y

    def top_scores(self, scores: mx.array, count: int) -> tuple[mx.array, mx.array]:
        """Each row's `count` highest scores as float32, and their columns. Of equal ones the first leads."""
        columns = mx.argsort(-scores, axis=-1)[:, :count]
        return mx.take_along_axis(scores, columns, axis=-1).astype(mx.float32), columns.astype(mx.int32)

    def chain(self, layers: Sequence[Callable[..., mx.array]]) -> Callable[..., mx.array]:
        def through_layers(x: mx.array, caches: Sequence[Any], plan: Any) -> mx.array:
            for layer, cache in zip(layers, caches, strict=True):
                x = layer(self, x, cache, plan)
            return x

        return through_layers

    def submit(self, outputs: Sequence[mx.array], caches: Sequence[Any]) -> None:
        mx.async_eval(*outputs, *(cache.slots for cache in caches))

    def wait(self) -> None:
        # Not mx.eval: on Metal, completion handlers hold their inputs a little past the event that it
        # waits for, and a held pool would be copied by the next scatter.
        mx.synchronize()

    def peak_bytes(self, work: Callable[[], object]) -> int:
        self.wait()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        work()
        self.wait()
        return max(0, mx.get_peak_memory() - before)

    def depth_scratch_bytes(self, spec: AttentionSpec, context_tokens: int, pairs: int) -> int:
        if mx.default_device() == mx.Device(mx.gpu) and spec.head_size in FUSED_HEAD_SIZES:
            pairs = min(pairs, SHORT_SPAN_TOKENS * context_tokens)
        gathered = context_tokens * 2 * spec.kv_heads * spec.head_size
        # With int8, the gathered codes are alive beside what they unpack to.
        codes_bytes = gathered if spec.int8_kv else 0
        return spec.gathers_in_flight * (
            (gathered + pairs * spec.query_heads) * self.kv_dtype.size + codes_bytes
        )


def _multiply(x: mx.array, matrix: Matrix) -> mx.array:
    if matrix.scales is None:
        y = x @ matrix.weight.T
    else:
        y = mx.quantized_matmul(
            x, matrix.weight, matrix.scales, matrix.biases, True, matrix.group_size, matrix.bits
        )
    return y if matrix.bias is None else y + matrix.bias


@functools.lru_cache(maxsize=4)
def _periods(spec: AttentionSpec) -> mx.array:
    return mx.array(1 / np.maximum(spec.inverse_frequencies, np.float32(_SLOWEST_FREQUENCY)))


def _rotate(heads: mx.array, plan: MlxPlan) -> mx.array:
    # Each row is a sequence of length one with its own offset, so a ragged batch takes one call.
    return mx.fast.rope(
        mx.expand_dims(heads, 2),
        plan.spec.head_size,
        traditional=False,
        base=None,
        scale=1.0,
        offset=plan.positions,
        freqs=plan.periods,
    ).squeeze(2)
