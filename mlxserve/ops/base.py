"""Defines the contract between a model and the three back ends that do its arithmetic.

Activations are flat: one row per token of a step, whatever sequence it belongs to.

Each back end has its own types for tensors, weights, caches, plans and routing. `TypedOps` is generic in
them, so mypy checks every back end with its own. A model runs on any back end, so it sees `Ops`, in which
those types are opaque. `as_ops` leads from the one to the other.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Generic, Protocol, TypeAlias, TypeVar, cast, runtime_checkable

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.checkpoint.gguf.loaded_formats import block_size
from mlxserve.checkpoint.layer_spec import SILU, Activation, DeltaShape, SeesAhead, SigmoidRouter
from mlxserve.sizing.scratch_sizes import LAYERS_IN_FLIGHT

DELTA_LENGTH_EPS = 1e-6
MAX_TOP_SCORES = 64
"""The most that `top_scores` is asked for, and so the count at which its kernel is checked and timed."""

Tensor: TypeAlias = Any
"""An array of the back end's `xp` module. MLX and NumPy share no base type, so only back ends narrow it."""


@dataclass(frozen=True)
class Matrix:
    """Holds an [outputs, inputs] or [experts, outputs, inputs] weight in MLX's format, by mlx-lm's names.

    When quantised, `weight` is uint32 holding a little-endian stream of `bits`-wide codes, and each
    `group_size` inputs of a row are `scales * code + biases`. In the modes mxfp4 and nvfp4, a code is a 4-bit
    float, a scale is one byte, and there are no biases. If the mode is a type of GGUF's, `weight` is the
    bytes of its blocks, and a group is a block.
    """

    weight: mx.array
    scales: mx.array | None = None
    biases: mx.array | None = None
    bits: int = 0
    group_size: int = 0
    bias: mx.array | None = None
    """Added to the outputs. Not to be confused with the quantiser's `biases`."""
    mode: str = "affine"
    input_order: mx.array | None = None
    """The input that each column meets, where blocks keep the columns from being put in order."""
    adapter: tuple[mx.array, mx.array] | None = None
    """A LoRA's [rank, inputs] and scaled [outputs, rank] matrices, whose product is added to this one."""

    @staticmethod
    def of_blocks(blocks: mx.array, kind: str) -> "Matrix":
        inputs, size_bytes = block_size(kind)
        return Matrix(blocks, bits=8 * size_bytes // inputs, group_size=inputs, mode=kind)

    @property
    def is_blocks(self) -> bool:
        return self.bits > 0 and self.scales is None

    @property
    def outputs(self) -> int:
        return self.weight.shape[-2]

    @property
    def inputs(self) -> int:
        if self.is_blocks:
            return self.weight.shape[-1] // block_size(self.mode)[1] * self.group_size
        return self.weight.shape[-1] * 32 // self.bits if self.bits else self.weight.shape[-1]

    @property
    def nbytes(self) -> int:
        return sum(a.nbytes for a in (self.weight, self.scales, self.biases, self.bias) if a is not None)


def joined_adapter(parts: Sequence[Matrix]) -> tuple[Matrix, Matrix] | None:
    """Return the two matrices of one LoRA for these parts side by side, or None if none has an adapter."""
    adapters = [part.adapter for part in parts if part.adapter]
    if not adapters:
        return None
    down = mx.concatenate([down for down, _ in adapters], axis=-2)
    up = mx.zeros((*down.shape[:-2], sum(part.outputs for part in parts), down.shape[-2]), down.dtype)
    row = column = 0
    for part in parts:
        if part.adapter:
            up[..., row : row + part.outputs, column : (column := column + part.adapter[1].shape[-1])] = (
                part.adapter[1]
            )
        row += part.outputs
    mx.eval(down, up)
    return Matrix(down), Matrix(up)


@dataclass(frozen=True)
class FullAttention:
    """Describes attention in which every token of a sequence sees every other, and nothing is kept."""

    heads: int
    head_size: int
    scale: float


@dataclass(frozen=True, eq=False)
class AttentionSpec:
    """Describes the attention of one layer. Layers that are alike share one, and so share a plan."""

    query_heads: int
    kv_heads: int
    head_size: int
    page_tokens: int
    """A power of two from 16 to 256."""
    scale: float
    """Multiplies the scores before the softmax."""
    inverse_frequencies: NDArray[np.float32]
    """RoPE turns elements i and i + rotary_size / 2 of a head by position * inverse_frequencies[i]."""
    int8_kv: bool = False
    """Each key and each value is then stored as head_size int8 codes and one float32 scale.

    The scale is its largest magnitude over 127, and a code is an element over the scale, rounded.
    """
    gathers_in_flight: int = LAYERS_IN_FLIGHT
    """On MLX, the attention layers whose scratch may be alive at once."""
    window_tokens: int = 0
    """With a window, a token sees only this many, itself included. Earlier pages are never read."""
    latent_size: int = 0
    """If not 0, the one KV head is a latent of this size and then a rotated key, and its value is the latent.

    In int8, each of the two parts has a scale.
    """
    has_own_kv: bool = True
    """If not, the rows hold only queries, and an earlier layer of the step has filled the cache."""

    @property
    def rotary_size(self) -> int:
        return self.head_size - self.latent_size

    @property
    def value_size(self) -> int:
        return self.latent_size or self.head_size

    def first_visible(self, position: int) -> int:
        return max(position + 1 - self.window_tokens, 0) if self.window_tokens else 0

    def sees_ahead(self, span: "Span") -> bool:
        return span.sees_ahead == "always" or (span.sees_ahead == "in windows" and self.window_tokens > 0)


@dataclass(frozen=True)
class HeadNorms:
    """Holds the RMS norms over each query and key head, which apply before RoPE."""

    query: Tensor
    key: Tensor
    eps: float
    norms_values: bool = False
    """Whether values are normed too, without weights."""


@dataclass(frozen=True, eq=False)
class DeltaWeights:
    """Holds what a gated delta layer has beside its projections, all in float32."""

    shape: DeltaShape
    convolution: Tensor
    """[taps, channels]. The last tap meets the newest token."""
    log_decay: Tensor
    step_bias: Tensor
    norm: Tensor
    eps: float


@dataclass(frozen=True, slots=True)
class Span:
    """Describes the rows that one sequence has in a step: positions `start` to `start + count - 1`."""

    start: int
    count: int
    pages: NDArray[np.int32]
    """Position p lives in slot p % page_tokens of page pages[p // page_tokens]. May hold spare pages."""
    slot: int | None = None
    """Of its state, if the model has recurrent layers. At position 0 the state is zero, and is not read."""
    draft_count: int = 0
    """This many of the last rows are drafts, which enter a state only through `LayerStates.accept`."""
    unstored: int = 0
    """In a pass that drafts, this many of the last positions, its one row included, need not enter the pool.

    The passes of a round count up from 1, and each has the first few spans of the one before. MLX holds such
    KV beside the pool, since it would copy a pool that an earlier pass still reads in order to write to it.
    """
    window_pages: NDArray[np.int32] | None = None
    """The table of the layers with a window, if they have their own pool. Ops are given it as `pages`."""
    sees_ahead: SeesAhead = "never"
    """The layers in which each of its rows also attends to the later ones, as an image's may."""
    rope_positions: NDArray[np.int32] | None = None
    """[count, 1] or [count, pairs]: what RoPE takes for the rows' positions, where images have moved them."""


def rope_rotations(
    spec: AttentionSpec, positions: NDArray[np.int32], spans: Sequence[Span] = ()
) -> NDArray[np.float32]:
    """Return, for each of a step's rows, the cosines of its RoPE angles and then their sines."""
    angles = np.multiply(positions[:, None], spec.inverse_frequencies, dtype=np.float32)
    end = 0
    for span in spans:
        end += span.count
        if span.rope_positions is not None:
            angles[end - span.count : end] = span.rope_positions.astype(np.float32) * spec.inverse_frequencies
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)


class Linear(Protocol):
    """Holds weights in the layout that a back end wants."""

    @property
    def outputs(self) -> int: ...

    @property
    def nbytes(self) -> int: ...


@runtime_checkable
class LayerCache(Protocol):
    """Holds one layer's share of the KV pool. A slot that no span covers may hold anything, even NaN."""

    @property
    def nbytes(self) -> int: ...

    def grow(self, pages: int) -> None:
        """Hold this many pages, keeping the contents. Called between steps."""

    def shrink(self, pages: int, moves: Mapping[int, int]) -> None:
        """Copy each page in `moves` to its new place, then hand all but the first `pages` to the system."""

    def read(self, pages: Sequence[int]) -> Tensor:
        """A copy of these pages, one a row. Called between steps."""

    def write(self, pages: Sequence[int], contents: Tensor) -> None:
        """The inverse of `read`. Any bytes are kept as they are."""


@runtime_checkable
class LayerStates(Protocol):
    """Holds one recurrent layer's state for each sequence in the batch."""

    def keep(self, slots: Collection[int]) -> None:
        """Have room for these, and forget all others. Called between steps."""

    def read(self, slot: int) -> Tensor:
        """The shape's `state_bytes`, as they are after the steps so far. Not to be kept."""

    def write(self, slot: int, contents: Tensor) -> None:
        """The inverse of `read`, for a slot that holds nothing yet."""

    def accept(self, counts: Mapping[int, int]) -> None:
        """Advance each slot that had drafts in the last step by this many of them, and forget the rest."""

    def rewinding(self, slots: Collection[int]) -> AbstractContextManager[None]:
        """Undo, at the end of the block, the steps that these slots take in it. No others may take any."""


class Plan(Protocol):
    """Holds what a back end has worked out about a step, for the layers of one `AttentionSpec`."""

    @property
    def positions(self) -> NDArray[np.int32]:
        """Each row's position in its sequence."""


class Routing:
    """Stands for a back end's choice of experts, which a model only hands on."""


TensorT = TypeVar("TensorT")
LinearT = TypeVar("LinearT", bound=Linear)
CacheT = TypeVar("CacheT", bound=LayerCache)
StatesT = TypeVar("StatesT", bound=LayerStates)
PlanT = TypeVar("PlanT", bound=Plan)
RoutingT = TypeVar("RoutingT")


@dataclass(frozen=True)
class SharedExpert(Generic[LinearT]):
    """Holds an expert that every token goes through, weighted by the sigmoid of its gate if it has one."""

    gate_up: LinearT
    down: LinearT
    gate: LinearT | None


@dataclass(frozen=True)
class ExpertWeights(Generic[LinearT]):
    """Holds the SwiGLU blocks of a mixture of experts."""

    gate_up: LinearT
    down: LinearT
    shared: SharedExpert[LinearT] | None = None
    activation: Activation = SILU


class Attend(Protocol[TensorT]):
    """Runs attention without a causal mask, in any layer of one batch."""

    def __call__(self, qkv: TensorT) -> TensorT: ...

    def in_blocks(self, qkv: TensorT, blocks: Sequence[slice]) -> Iterator[TensorT]:
        """The same for one sequence, a block of rows at a time, so that other work can run in between."""


class TypedOps(Protocol[TensorT, LinearT, CacheT, StatesT, PlanT, RoutingT]):
    """Lists what a back end implements, in terms of its own types."""

    backend: str
    """As /status reports it: mlx, metal, cpu-avx512, cpu-avx2 or cpu-neon."""
    xp: ModuleType
    """The module of its tensors: mlx.core or numpy."""
    lazy: bool
    """Whether ops only build a graph, which `submit` then starts."""
    kv_dtype: mx.Dtype
    block_types: frozenset[str]
    """It is given matrices of these types of GGUF's as blocks, and the others converted."""

    # Loading

    def quantize(self, matrix: Matrix, bits: int, group_size: int) -> Matrix: ...

    def load_linear(self, parts: Sequence[Matrix]) -> LinearT:
        """One linear layer whose outputs are those of `parts`, side by side. Their formats may differ."""

    def load_experts(self, parts: Sequence[Matrix]) -> LinearT:
        """The same for each expert. Parts are [experts, outputs, inputs], and a bias [experts, outputs]."""

    def first_outputs(self, layer: LinearT, count: int) -> LinearT:
        """A one-part layer without a bias, cut to its first outputs. It shares the layer's memory."""

    def load_vector(self, vector: mx.array) -> TensorT: ...

    def new_cache(self, spec: AttentionSpec, pages: int) -> CacheT: ...

    def new_states(self, shape: DeltaShape) -> StatesT: ...

    # A step

    def plan(self, spec: AttentionSpec, spans: Sequence[Span]) -> PlanT:
        """Whatever `attention` needs to know about a step, worked out once for the layers of `spec`.

        Spans are in row order, the shortest first. `gated_delta` takes any plan of the step.
        """

    def embed(self, tokens: TensorT, table: LinearT) -> TensorT:
        """The rows of a one-part `table` for int32 `tokens`."""

    def rms_norm(self, x: TensorT, weight: TensorT, eps: float) -> TensorT: ...

    def add_norm(
        self, x: TensorT, weight: TensorT, eps: float, residual: TensorT, factor: float = 1
    ) -> TensorT:
        """(residual + rms_norm(x)) * factor."""

    def layer_norm(self, x: TensorT, weight: TensorT, bias: TensorT, eps: float) -> TensorT: ...

    def gelu(self, x: TensorT, is_exact: bool) -> TensorT:
        """GELU by the error function, or else by its approximation with tanh."""

    def full_attention(
        self, spec: FullAttention, lengths: Sequence[int], angles: NDArray[np.float32] | None = None
    ) -> "Attend[TensorT]":
        """A function of each layer's `qkv`, for sequences of these lengths that follow each other in it.

        RoPE turns elements i and i + head_size / 2 of a row's heads by angles[row, i]. It may overwrite qkv.
        """

    def linear(self, x: TensorT, layer: LinearT, residual: TensorT | None = None) -> TensorT: ...

    def head_linear(self, x: TensorT, layer: LinearT, heads: int) -> TensorT:
        """Each head of a row times its own matrix. The layer is loaded as that many experts."""

    def attention(
        self, qkv: TensorT, norms: HeadNorms | None, cache: CacheT, plan: PlanT, sinks: TensorT | None = None
    ) -> TensorT:
        """Norm, rotate, store K and V, then attend causally. May overwrite `qkv`.

        A row of `qkv` is all query heads, then all key heads, then all value heads. Every span's K and V
        are stored before any is read, because a span may read pages that another fills in the same step.
        `sinks` has one more score for each query head, in float32, which takes its share of the softmax.
        """

    def latent_attention(
        self,
        plain: TensorT,
        rotary: TensorT,
        kv: TensorT,
        norm: TensorT,
        eps: float,
        cache: CacheT,
        plan: PlanT,
    ) -> TensorT:
        """The same over latents, which gives a sum of latents for each head.

        `plain` and `rotary` are the two parts of the query heads. A row of `kv` is a latent, which gets the
        RMS `norm`, and then the key that is rotated.
        """

    def store_kv(self, qkv: TensorT, norms: HeadNorms | None, cache: CacheT, plan: PlanT) -> None:
        """Do what `attention` does to the cache, without attending."""

    def gated_delta(self, mixed: TensorT, weights: DeltaWeights, states: StatesT, plan: PlanT) -> TensorT:
        """A recurrent layer between its projections. A row of `mixed` is as `DeltaShape.mixed_width` says.

        Queries, keys and values go through a causal convolution and silu. A key then gets the length 1,
        and a query key_size ** -0.5. For each token, a value head's matrix S becomes

            S = exp(log_decay * softplus(alpha + step_bias)) * S
            S = S + sigmoid(beta) * outer(value - S @ key, key)

        and its output is rms_norm(S @ query) * silu(gate). Neighbouring value heads share a key head.
        """

    def sigmoid_gate(self, x: TensorT, gates: TensorT, residual: TensorT | None = None) -> TensorT:
        """x * sigmoid(gates), with a gate for each element or one for each row."""

    def swiglu(self, gate_up: TensorT, activation: Activation = SILU, ups: TensorT | None = None) -> TensorT:
        """The activation of a row's first half, the gates, and its second. With `ups`, all of it is gates."""

    def route(self, logits: TensorT, top_k: int, normalize: bool, scales: TensorT | None = None) -> RoutingT:
        """Each row's `top_k` likeliest experts, weighted by a softmax over those alone or else over all.

        `scales` has a float32 for each expert, which multiplies its weight.
        """

    def route_sigmoid(
        self, logits: TensorT, top_k: int, normalize: bool, router: SigmoidRouter, bias: TensorT
    ) -> RoutingT:
        """The same by the router's rule. `bias` has a float32 for each expert."""

    def keep_experts(self, routing: RoutingT, held: range) -> RoutingT:
        """For a layer that has only these experts. The other pairs then add nothing in `combine`."""

    def expert_linear(self, x: TensorT, layer: LinearT, routing: RoutingT, per_token: bool) -> TensorT:
        """One row for each pair of a token and a chosen expert, in an order that only `routing` knows.

        `x` has a row `per_token`, or else one for each pair, as this op gives them.
        """

    def combine(self, outputs: TensorT, routing: RoutingT, residual: TensorT | None = None) -> TensorT:
        """The weighted sum of each token's rows of `outputs`."""

    def experts(
        self, x: TensorT, weights: ExpertWeights[LinearT], routing: RoutingT, residual: TensorT | None = None
    ) -> TensorT:
        """Each token's experts and their weighted sum, as `run_experts` computes them from the ops above."""

    def top_p_floor(self, weights: TensorT, shares: TensorT) -> TensorT:
        """Each row's lowest weight whose betters together have less than its share of the row's sum.

        Weights are float32, and a row's highest is 1. `shares` and the result are [rows, 1].
        """

    def top_scores(self, scores: TensorT, count: int) -> tuple[TensorT, TensorT]:
        """Each row's `count` highest scores as float32, and their columns. Of equal ones the first leads."""

    # Running

    def chain(
        self, layers: Sequence["LayerFunction[TensorT, LinearT, CacheT, StatesT, PlanT, RoutingT]"]
    ) -> "ChainFunction[TensorT, CacheT, StatesT, PlanT]":
        """A function of (x, caches, plans, inputs) that runs each `layer(ops, x, cache, plan, input)`.

        A layer's input is a tensor with a row for each of x, or None.

        A layer may do any arithmetic with `xp`. It may be called only once for many steps, so whatever
        changes from step to step must reach it through its arguments.
        """

    def stateless(self, block: Callable[..., TensorT], *inputs: TensorT) -> TensorT:
        """`block(ops, *inputs)`, for a part of a layer that reads no cache or plan. It may be traced once."""

    def submit(self, outputs: Sequence[TensorT], caches: Sequence[CacheT | StatesT]) -> None:
        """Start computing `outputs` and the pending writes to `caches`."""

    def submit_step(
        self, outputs: Sequence[TensorT], caches: Sequence[CacheT | StatesT], on_idle: Callable[[], object]
    ) -> None:
        """Submit the step that a chain has just built, without copying a pool that earlier work still holds.

        `on_idle` is called as soon as all earlier work is known to be done.
        """

    def wait(self) -> None:
        """Return once everything submitted is done and has let go of its inputs."""

    def peak_bytes(self, work: Callable[[], object]) -> int:
        """Run `work`, and measure the most memory it held beyond what was held before."""

    def depth_scratch_bytes(self, spec: AttentionSpec, context_tokens: int, pairs: int) -> int:
        """Scratch that grows with depth, for a step of at most `pairs` (query, key) pairs."""


LayerFunction: TypeAlias = Callable[
    [
        TypedOps[TensorT, LinearT, CacheT, StatesT, PlanT, RoutingT],
        TensorT,
        CacheT | StatesT,
        PlanT,
        TensorT | None,
    ],
    TensorT,
]
ChainFunction: TypeAlias = Callable[
    [TensorT, Sequence[CacheT | StatesT], Sequence[PlanT], Sequence[TensorT | None]], TensorT
]

Cache: TypeAlias = LayerCache | LayerStates
Ops: TypeAlias = TypedOps[Tensor, Linear, LayerCache, LayerStates, Plan, Routing]
"""Any back end, as a model sees it."""


def as_ops(ops: TypedOps[TensorT, LinearT, CacheT, StatesT, PlanT, RoutingT]) -> Ops:
    """Hide a back end's own types, which Python's typing can only do by a cast.

    The result must be handed only the weights, caches, plans and routing that it made itself.
    """
    return cast(Ops, ops)


def run_layers(
    ops: TypedOps[TensorT, LinearT, CacheT, StatesT, PlanT, RoutingT],
    layers: Sequence[LayerFunction[TensorT, LinearT, CacheT, StatesT, PlanT, RoutingT]],
    x: TensorT,
    caches: Sequence[CacheT | StatesT],
    plans: Sequence[PlanT],
    inputs: Sequence[TensorT | None],
) -> TensorT:
    """Take x through the layers op by op, which is the plain way to implement `chain`."""
    for layer, cache, plan, own_input in zip(layers, caches, plans, inputs, strict=True):
        x = layer(ops, x, cache, plan, own_input)
    return x


def run_experts(
    ops: TypedOps[TensorT, LinearT, CacheT, StatesT, PlanT, RoutingT],
    x: TensorT,
    weights: ExpertWeights[LinearT],
    routing: RoutingT,
    residual: TensorT | None,
) -> TensorT:
    """Run a mixture of experts op by op, which is the plain way to implement `experts`."""
    if shared := weights.shared:
        activated = ops.swiglu(ops.linear(x, shared.gate_up), weights.activation)
        if shared.gate is None:
            residual = ops.linear(activated, shared.down, residual)
        else:
            residual = ops.sigmoid_gate(
                ops.linear(activated, shared.down), ops.linear(x, shared.gate), residual
            )
    activated = ops.swiglu(ops.expert_linear(x, weights.gate_up, routing, per_token=True), weights.activation)
    return ops.combine(
        ops.expert_linear(activated, weights.down, routing, per_token=False), routing, residual
    )


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]
