"""Implements the ops in plain MLX, as the reference for the other two back ends and the base of Metal's."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import TYPE_CHECKING, Generic, TypeAlias, TypeVar

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.checkpoint.layer_spec import GELU, SILU, Activation, DeltaShape, SigmoidRouter
from mlxserve.ops.base import (
    AttentionSpec,
    ChainFunction,
    DeltaWeights,
    ExpertWeights,
    FullAttention,
    HeadNorms,
    LayerFunction,
    Matrix,
    Span,
    TypedOps,
    joined_adapter,
    run_experts,
    run_layers,
)
from mlxserve.ops.mlx import blocks, delta, int8
from mlxserve.ops.mlx import experts as mlx_experts
from mlxserve.ops.mlx.cache import Gather, MlxCache, StepLayout, lay_out
from mlxserve.ops.mlx.delta import MlxStates
from mlxserve.ops.mlx.experts import MlxRouting
from mlxserve.ops.mlx.full_attention import MlxFullAttention
from mlxserve.sizing.scratch_sizes import gather_scratch

# More rows than this are worth multiplying by each head's blocks together.
_FEW_ROWS = 4
# On Metal, MLX joins arrays with 32-bit indices if each is below this, although their sum is not.
_MOST_JOINED_ELEMENTS = 2**31


@dataclass(frozen=True)
class MlxLinear:
    """Holds a linear layer as one matrix for each run of outputs that share a format."""

    parts: tuple[Matrix, ...]
    adapter: "tuple[MlxLinear, MlxLinear] | None" = None

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (*self.parts, *(self.adapter or ())))


@dataclass(frozen=True)
class MlxPlan(StepLayout):
    """Plans a step in which every span is gathered."""


LayoutT = TypeVar("LayoutT", bound=StepLayout)
OpsOnMlx: TypeAlias = TypedOps[mx.array, MlxLinear, MlxCache, MlxStates, LayoutT, MlxRouting]


class MlxBase(ABC, Generic[LayoutT]):
    """Implements every op but `plan`. It is generic so that neither subclass takes the other's plan."""

    backend: str
    xp: ModuleType = mx
    lazy = True

    def __init__(self, dtype: mx.Dtype, block_types: frozenset[str] = frozenset()) -> None:
        self.kv_dtype, self.block_types = dtype, block_types

    def quantize(self, matrix: Matrix, bits: int, group_size: int) -> Matrix:
        weight, scales, biases = mx.quantize(matrix.weight, group_size, bits)
        mx.eval(weight, scales, biases)
        return Matrix(weight, scales, biases, bits, group_size, matrix.bias)

    def load_linear(self, parts: Sequence[Matrix]) -> MlxLinear:
        runs = itertools.groupby(
            parts, key=lambda part: (part.bits, part.group_size, part.mode, part.bias is None)
        )
        joined: list[Matrix] = []
        for run in (list(run) for _, run in runs):
            fits = sum(part.weight.size for part in run) < _MOST_JOINED_ELEMENTS
            joined += [self._join(run)] if fits else [self._join([part]) for part in run]
        adapter = joined_adapter(parts)
        return MlxLinear(
            tuple(joined), adapter and (self.load_linear(adapter[:1]), self.load_linear(adapter[1:]))
        )

    def load_experts(self, parts: Sequence[Matrix]) -> MlxLinear:
        mlx_experts.check_supported(parts, self.kv_dtype)
        return self.load_linear(parts)

    def _join(self, parts: list[Matrix]) -> Matrix:
        def joined(arrays: list[mx.array | None], axis: int) -> mx.array | None:
            present = [array for array in arrays if array is not None]
            return self._concatenate(present, axis) if present else None

        matrix = replace(
            parts[0],
            weight=self._concatenate([part.weight for part in parts], -2),
            scales=joined([part.scales for part in parts], -2),
            biases=joined([part.biases for part in parts], -2),
            bias=joined([part.bias for part in parts], -1),
            adapter=None,
        )
        mx.eval(vars(matrix))
        return matrix

    def _concatenate(self, arrays: list[mx.array], axis: int) -> mx.array:
        if mx.issubdtype(arrays[0].dtype, mx.floating):
            # Scales of another type would silently widen every activation after them.
            arrays = [array.astype(self.kv_dtype) for array in arrays]
        return mx.concatenate(arrays, axis)

    def first_outputs(self, layer: MlxLinear, count: int) -> MlxLinear:
        (whole,) = layer.parts
        scales, biases = (None if each is None else each[:count] for each in (whole.scales, whole.biases))
        matrix = replace(whole, weight=whole.weight[:count], scales=scales, biases=biases)
        mx.eval(vars(matrix))
        return MlxLinear((matrix,))

    def load_vector(self, vector: mx.array) -> mx.array:
        vector = vector.astype(self.kv_dtype)
        mx.eval(vector)
        return vector

    def new_cache(self, spec: AttentionSpec, pages: int) -> MlxCache:
        return MlxCache(spec, pages, self.kv_dtype)

    def new_states(self, shape: DeltaShape) -> MlxStates:
        return MlxStates(shape, self.kv_dtype)

    @abstractmethod
    def plan(self, spec: AttentionSpec, spans: Sequence[Span]) -> LayoutT: ...

    def embed(self, tokens: mx.array, table: MlxLinear) -> mx.array:
        (matrix,) = table.parts
        if matrix.is_blocks:
            return self.block_rows(matrix, tokens)
        if matrix.scales is None:
            rows: mx.array = matrix.weight[tokens]
            return rows
        biases = None if matrix.biases is None else matrix.biases[tokens]
        form = (matrix.group_size, matrix.bits, matrix.mode)
        return mx.dequantize(matrix.weight[tokens], matrix.scales[tokens], biases, *form, dtype=self.kv_dtype)

    def rms_norm(self, x: mx.array, weight: mx.array, eps: float) -> mx.array:
        return mx.fast.rms_norm(x, weight, eps)

    def add_norm(
        self, x: mx.array, weight: mx.array, eps: float, residual: mx.array, factor: float = 1
    ) -> mx.array:
        total = residual + mx.fast.rms_norm(x, weight, eps)
        return total if factor == 1 else total * factor

    def layer_norm(self, x: mx.array, weight: mx.array, bias: mx.array, eps: float) -> mx.array:
        return mx.fast.layer_norm(x, weight, bias, eps)

    def gelu(self, x: mx.array, is_exact: bool) -> mx.array:
        return exact_gelu(x) if is_exact else approximate_gelu(x)

    def full_attention(
        self, spec: FullAttention, lengths: Sequence[int], angles: NDArray[np.float32] | None = None
    ) -> MlxFullAttention:
        return MlxFullAttention(spec, lengths, angles)

    def linear(self, x: mx.array, layer: MlxLinear, residual: mx.array | None = None) -> mx.array:
        products = [self._multiply(x, part) for part in layer.parts]
        y = products[0] if len(products) == 1 else mx.concatenate(products, -1)
        if layer.adapter:
            y = self.linear(self.linear(x, layer.adapter[0]), layer.adapter[1], y)
        return y if residual is None else residual + y

    def head_linear(self, x: mx.array, layer: MlxLinear, heads: int) -> mx.array:
        (matrix,), rows = layer.parts, len(x)
        if matrix.is_blocks:
            y = self.gather_blocks(
                x.reshape(rows * heads, -1), matrix, *_head_pairs(rows, heads), rows > _FEW_ROWS
            )
        else:
            y = self._multiply(x.reshape(rows, heads, -1).swapaxes(0, 1), matrix)
        return y.reshape(heads, rows, -1).swapaxes(0, 1).flatten(1)

    def _multiply(self, x: mx.array, matrix: Matrix) -> mx.array:
        if matrix.is_blocks:
            y = self.multiply_blocks(x if matrix.input_order is None else x[:, matrix.input_order], matrix)
        elif matrix.scales is None:
            y = x @ matrix.weight.swapaxes(-1, -2)
        else:
            form = (matrix.group_size, matrix.bits, matrix.mode)
            y = mx.quantized_matmul(x, matrix.weight, matrix.scales, matrix.biases, True, *form)
        return y if matrix.bias is None else y + matrix.bias

    def attention(
        self,
        qkv: mx.array,
        norms: HeadNorms | None,
        cache: MlxCache,
        plan: LayoutT,
        sinks: mx.array | None = None,
    ) -> mx.array:
        q, kv = self.rotate(qkv, norms, plan)
        if plan.spec.has_own_kv:
            cache.store(kv, plan)
        return self.attend(q, kv, cache, plan, sinks)

    def latent_attention(
        self,
        plain: mx.array,
        rotary: mx.array,
        kv: mx.array,
        norm: mx.array,
        eps: float,
        cache: MlxCache,
        plan: LayoutT,
    ) -> mx.array:
        q, kv = self.rotate_latents(plain, rotary, kv, norm, eps, plan)
        cache.store(kv, plan)
        return self.attend(q, kv, cache, plan)

    def store_kv(self, qkv: mx.array, norms: HeadNorms | None, cache: MlxCache, plan: LayoutT) -> None:
        cache.store(self.rotate(qkv, norms, plan)[1], plan)

    def rotate(self, qkv: mx.array, norms: HeadNorms | None, plan: LayoutT) -> tuple[mx.array, mx.array]:
        """[rows, query_heads, head_size], and each row's slot of the pool if it has keys."""
        spec = plan.spec
        heads = qkv.reshape(qkv.shape[0], -1, spec.head_size)
        q, k, v = mx.split(
            heads, [spec.query_heads, spec.query_heads + spec.kv_heads * spec.has_own_kv], axis=1
        )
        q = _rotate(q if norms is None else mx.fast.rms_norm(q, norms.query, norms.eps), plan)
        if not spec.has_own_kv:
            return q, k
        if norms is not None:
            k = mx.fast.rms_norm(k, norms.key, norms.eps)
            v = mx.fast.rms_norm(v, None, norms.eps) if norms.norms_values else v
        kv = mx.concatenate([_rotate(k, plan), v], axis=1)
        return q, int8.pack(kv) if spec.int8_kv else kv

    def rotate_latents(
        self, plain: mx.array, rotary: mx.array, kv: mx.array, norm: mx.array, eps: float, plan: LayoutT
    ) -> tuple[mx.array, mx.array]:
        """The same from the inputs of `latent_attention`."""
        spec, by_head = plan.spec, (len(kv), plan.spec.query_heads, -1)
        q = mx.concatenate([plain.reshape(by_head), _rotate(rotary.reshape(by_head), plan)], axis=-1)
        latent, key = mx.split(mx.expand_dims(kv, 1), [spec.latent_size], axis=-1)
        parts = [mx.fast.rms_norm(latent, norm, eps), _rotate(key, plan)]
        return q, mx.concatenate(list(map(int8.pack, parts)) if spec.int8_kv else parts, axis=-1)

    def attend(
        self, q: mx.array, kv: mx.array, cache: MlxCache, plan: LayoutT, sinks: mx.array | None = None
    ) -> mx.array:
        """[rows, query_heads * value_size] for the gathered spans."""
        spec, attended = plan.spec, []
        sinks = None if sinks is None else sinks.astype(q.dtype)
        for gather in plan.gathers:
            context = (
                kv[gather.rows]
                if gather.slots is None
                else cache.gather(gather.slots, gather.rows.start, plan)
            )
            if spec.int8_kv:
                context = int8.unpack(context, q.dtype, spec.latent_size)
            context = context.swapaxes(0, 1)[None]
            keys, values = (
                (context, context[..., : spec.latent_size])
                if spec.latent_size
                else mx.split(context, 2, axis=1)
            )
            queries = q[gather.rows].swapaxes(0, 1)[None]
            attention = functools.partial(
                mx.fast.scaled_dot_product_attention, scale=spec.scale, mask=gather.mask, sinks=sinks
            )
            if gather.block_rows:
                out = self._attend_in_blocks(attention, queries, keys, values, gather)
            else:
                out = attention(queries, keys, values)
            attended.append(out.squeeze(0).swapaxes(0, 1))
        return mx.concatenate(attended).flatten(1)

    def _attend_in_blocks(
        self, attention: Callable[..., mx.array], q: mx.array, k: mx.array, v: mx.array, gather: Gather
    ) -> mx.array:
        """Runs each block at once, so that its scores are freed before the next one's are made."""
        blocks, rows = [], q.shape[2]
        for start in range(0, rows, gather.block_rows):
            end = min(start + gather.block_rows, rows)
            seen = slice(k.shape[2] - (0 if gather.mask is None else rows - end))
            self.wait()  # the first block also writes to the pools, which the last step must have let go
            blocks.append(attention(q[:, :, start:end], k[:, :, seen], v[:, :, seen]))
            mx.eval(blocks[-1])
        return mx.concatenate(blocks, axis=2)

    def gated_delta(
        self, mixed: mx.array, weights: DeltaWeights, states: MlxStates, plan: LayoutT
    ) -> mx.array:
        outputs = []
        for run, state in zip(plan.runs, states.take(plan.runs), strict=True):
            batch = mixed[run.rows].reshape(len(run.slots), -1, mixed.shape[1])
            if run.draft_count:
                gated, _, inputs = self._recur(batch, state, weights)
                states.slots[run.slots] = state
                states.unsettled[run.slots] = delta.Unsettled(run.draft_count, batch, inputs)
            else:
                gated, states.slots[run.slots] = self.recur(batch, state, weights)
            outputs.append(gated)
        return mx.concatenate(outputs)

    def recur(
        self, mixed: mx.array, state: delta.State, weights: DeltaWeights
    ) -> tuple[mx.array, delta.State]:
        """The layer's [rows, values] and the next state, for [sequences, tokens, mixed_width]."""
        return self._recur(mixed, state, weights)[:2]

    def _recur(
        self, mixed: mx.array, state: delta.State, weights: DeltaWeights
    ) -> tuple[mx.array, delta.State, list[mx.array]]:
        *inputs, history = self.convolve(mixed, state.history, weights)
        queries, keys, values, decays, rates = inputs
        answers, memory = mx.fast.gated_delta_update(queries, keys, values, decays, rates, state.memory)
        gated = self.gated_norm(answers.flatten(0, 1), mixed.flatten(0, 1), weights)
        return gated, delta.State(memory, history), inputs

    def convolve(self, mixed: mx.array, history: mx.array, weights: DeltaWeights) -> list[mx.array]:
        return delta.convolve(mixed, history, weights)

    def gated_norm(self, answers: mx.array, mixed: mx.array, weights: DeltaWeights) -> mx.array:
        return delta.gated_norm(answers, mixed, weights)

    def sigmoid_gate(self, x: mx.array, gates: mx.array, residual: mx.array | None = None) -> mx.array:
        return delta.sigmoid_gate(x, gates, residual)

    def swiglu(
        self, gate_up: mx.array, activation: Activation = SILU, ups: mx.array | None = None
    ) -> mx.array:
        gate, up = mx.split(gate_up, 2, axis=-1) if ups is None else (gate_up, ups)
        if activation == SILU:
            return gate * mx.sigmoid(gate) * up
        if (limit := activation.limit) < SILU.limit:
            gate, up = mx.minimum(gate, limit), mx.clip(up, -limit, limit)
        slope = (
            activation.slope + activation.cubic * mx.square(gate) if activation.cubic else activation.slope
        )
        return gate * mx.sigmoid(slope * gate) * (up + activation.up_offset if activation.up_offset else up)

    def route(
        self, logits: mx.array, top_k: int, normalize: bool, scales: mx.array | None = None
    ) -> MlxRouting:
        return mlx_experts.route(logits, top_k, normalize, scales)

    def route_sigmoid(
        self, logits: mx.array, top_k: int, normalize: bool, router: SigmoidRouter, bias: mx.array
    ) -> MlxRouting:
        return mlx_experts.route_sigmoid(logits, top_k, normalize, router, bias)

    def keep_experts(self, routing: MlxRouting, held: range) -> MlxRouting:
        return mlx_experts.keep(routing, held)

    def expert_linear(self, x: mx.array, layer: MlxLinear, routing: MlxRouting, per_token: bool) -> mx.array:
        products = []
        for part in layer.parts:
            if part.is_blocks:
                sources = routing.tokens if per_token else mlx_experts.pair_tokens(len(x), 1)
                y = self.gather_blocks(x.flatten(1), part, sources, routing.experts, routing.is_grouped)[
                    :, None
                ]
            else:
                y = mlx_experts.multiply(x, part, routing, per_token)
            products.append(y if part.bias is None else y + mx.expand_dims(part.bias[routing.experts], 1))
        y = products[0] if len(products) == 1 else mx.concatenate(products, axis=-1)
        if layer.adapter:
            low = self.expert_linear(x, layer.adapter[0], routing, per_token)
            return y + self.expert_linear(low, layer.adapter[1], routing, per_token=False)
        return y

    def block_rows(self, matrix: Matrix, tokens: mx.array) -> mx.array:
        return blocks.rows(matrix, tokens, self.kv_dtype)

    def multiply_blocks(self, x: mx.array, matrix: Matrix) -> mx.array:
        return blocks.multiply(x, matrix)

    def gather_blocks(
        self, x: mx.array, matrix: Matrix, sources: mx.array, experts: mx.array, is_grouped: bool
    ) -> mx.array:
        return blocks.multiply_gathered(x, matrix, sources, experts)

    def combine(self, outputs: mx.array, routing: MlxRouting, residual: mx.array | None = None) -> mx.array:
        y = mlx_experts.combine(outputs, routing)
        return y if residual is None else residual + y

    def experts(
        self,
        x: mx.array,
        weights: ExpertWeights[MlxLinear],
        routing: MlxRouting,
        residual: mx.array | None = None,
    ) -> mx.array:
        return run_experts(self, x, weights, routing, residual)

    def top_p_floor(self, weights: mx.array, shares: mx.array) -> mx.array:
        best = mx.sort(weights, axis=-1)[:, ::-1]
        running = mx.cumsum(best, axis=-1)
        return mx.where(running - best < shares * running[:, -1:], best, 1).min(axis=-1, keepdims=True)

    def top_scores(self, scores: mx.array, count: int) -> tuple[mx.array, mx.array]:
        columns = mx.argsort(-scores, axis=-1)[:, :count]
        return mx.take_along_axis(scores, columns, axis=-1).astype(mx.float32), columns.astype(mx.int32)

    def chain(
        self, layers: Sequence[LayerFunction[mx.array, MlxLinear, MlxCache, MlxStates, LayoutT, MlxRouting]]
    ) -> ChainFunction[mx.array, MlxCache, MlxStates, LayoutT]:
        return functools.partial(run_layers, self, layers)

    def stateless(self, block: Callable[..., mx.array], *inputs: mx.array) -> mx.array:
        return block(self, *inputs)

    def submit(self, outputs: Sequence[mx.array], caches: Sequence[MlxCache | MlxStates]) -> None:
        mx.async_eval(*outputs, *(cache.slots for cache in caches))

    def submit_step(
        self,
        outputs: Sequence[mx.array],
        caches: Sequence[MlxCache | MlxStates],
        on_idle: Callable[[], object],
    ) -> None:
        self.wait()
        on_idle()
        self.submit(outputs, caches)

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
        if spec.window_tokens:  # its scratch stops growing within one chunk
            return 0
        is_gpu = mx.default_device() == mx.Device(mx.gpu)
        scratch = gather_scratch(
            spec, self.kv_dtype.size, is_gpu, spec.int8_kv, spec.gathers_in_flight, pairs
        )
        return scratch.at_depth(context_tokens)


class MlxOps(MlxBase[MlxPlan]):
    """Runs a model on MLX's own ops alone."""

    backend = "mlx"

    def plan(self, spec: AttentionSpec, spans: Sequence[Span]) -> MlxPlan:
        return MlxPlan(**vars(lay_out(spec, spans, first_gathered=0)))


if TYPE_CHECKING:  # mypy fails here when the class departs from the contract
    _conforms: OpsOnMlx[MlxPlan] = MlxOps(mx.float32)


def exact_gelu(x: mx.array) -> mx.array:
    return x * (0.5 + 0.5 * mx.erf(x * 0.5**0.5))


def approximate_gelu(x: mx.array) -> mx.array:
    return x * mx.sigmoid(x * (GELU.slope + GELU.cubic * mx.square(x)))


@functools.lru_cache(maxsize=32)
def _head_pairs(rows: int, heads: int) -> tuple[mx.array, mx.array]:
    """Return the sources and the experts that take each head as an expert, sorted by it."""
    sources = np.arange(rows * heads, dtype=np.uint32).reshape(rows, heads).T.ravel()
    return mx.array(sources), mx.array(sources % heads)


def _rotate(heads: mx.array, plan: StepLayout) -> mx.array:
    if plan.moved_rotations is not None:
        cosines, sines = mx.split(mx.expand_dims(plan.moved_rotations, 1), 2, axis=-1)
        first, second = mx.split(heads, 2, axis=-1)
        turned = [first * cosines - second * sines, second * cosines + first * sines]
        return mx.concatenate(turned, axis=-1).astype(heads.dtype)
    # Each row is a sequence of length one with its own offset, so a ragged batch takes one call.
    return mx.fast.rope(
        mx.expand_dims(heads, 2),
        plan.spec.rotary_size,
        traditional=False,
        base=None,
        scale=1.0,
        offset=plan.offsets,
        freqs=plan.periods,
    ).squeeze(2)
