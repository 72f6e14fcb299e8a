"""Holds one layer's KV in MLX, and works out which of its slots a step writes and gathers."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.core.errors import UserError
from mlxserve.ops.base import AttentionSpec, Span, rope_rotations
from mlxserve.ops.mlx import delta, int8
from mlxserve.sizing.scratch_sizes import LEAST_CHUNK_PAIRS, window_block_tokens

# Stands for a pair that does not turn, whose period would be infinite.
_SLOWEST_FREQUENCY = 1e-30


@dataclass(frozen=True)
class Gather:
    """Says how some rows of one span attend, by the slots of their stored context."""

    rows: slice
    slots: mx.array | None
    """None for a first chunk, whose context is its own rows."""
    mask: mx.array | str | None = "causal"
    block_rows: int = 0
    """If not 0, only so many rows may hold their scores at once."""


@dataclass(frozen=True)
class StepLayout:
    """Says where each row of a step belongs. Both back ends on MLX extend it into their plan."""

    spec: AttentionSpec
    positions: NDArray[np.int32]
    offsets: mx.array
    """The positions again, on the device."""
    write_slots: mx.array
    periods: mx.array
    gathers: tuple[Gather, ...]
    runs: tuple[delta.Run, ...]
    unstored: int
    moved_rotations: mx.array | None
    """The `rope_rotations`, if RoPE takes other positions than these for some rows."""


def lay_out(spec: AttentionSpec, spans: Sequence[Span], first_gathered: int) -> StepLayout:
    page_tokens = spec.page_tokens
    positions: list[int] = []
    write_slots: list[int] = []
    gathers: list[Gather] = []
    for index, span in enumerate(spans):
        if index >= first_gathered:
            gathers += _gathers(spec, span, len(positions))
        # In plain Python, which for the usual span of one token is several times quicker than NumPy.
        positions += (covered := range(span.start, span.start + span.count))
        write_slots += [span.pages.item(p // page_tokens) * page_tokens + p % page_tokens for p in covered]
    on_host = np.array(positions, np.int32)
    is_moved = any(span.rope_positions is not None for span in spans)
    return StepLayout(
        spec=spec,
        positions=on_host,
        offsets=mx.array(positions, mx.int32),
        write_slots=mx.array(write_slots, mx.int32),
        periods=_periods(spec),
        gathers=tuple(gathers),
        runs=delta.plan_runs(spans),
        unstored=spans[0].unstored,
        moved_rotations=mx.array(rope_rotations(spec, on_host, spans)) if is_moved else None,
    )


def _gathers(spec: AttentionSpec, span: Span, first_row: int) -> Iterator[Gather]:
    """With a window a long span goes in blocks, since most of its scores would otherwise be masked."""
    sees_ahead = spec.sees_ahead(span)
    block = window_block_tokens(spec.window_tokens) if spec.window_tokens and not sees_ahead else span.count
    for done in range(0, span.count, block):
        start, count = span.start + done, min(block, span.count - done)
        context = range(spec.first_visible(start), start + count - span.unstored)
        slots = None
        if start or span.unstored or not spec.has_own_kv:
            first_page, skipped = divmod(context.start, spec.page_tokens)
            pages = span.pages[first_page : -(-context.stop // spec.page_tokens)]
            slots = mx.array(_slots_of(pages, spec.page_tokens)[skipped : skipped + len(context)])
        rows = slice(first_row + done, first_row + done + count)
        if 0 < spec.window_tokens < len(context):
            yield Gather(rows, slots, _window_mask(count, len(context), spec.window_tokens, sees_ahead))
        else:
            # The scheduler shortens any other chunk that is so deep, but an image's must stay whole.
            is_deep = span.sees_ahead != "never" and count * len(context) > LEAST_CHUNK_PAIRS
            block_rows = max(LEAST_CHUNK_PAIRS // len(context), 1) if is_deep else 0
            yield Gather(rows, slots, None if sees_ahead else "causal", block_rows)


def _window_mask(rows: int, context_tokens: int, window_tokens: int, sees_ahead: bool) -> mx.array:
    queries, keys = mx.arange(context_tokens - rows, context_tokens)[:, None], mx.arange(context_tokens)
    within = keys > queries - window_tokens
    return within if sees_ahead else (keys <= queries) & within


def _slots_of(pages: Sequence[int] | NDArray[np.int32], page_tokens: int) -> NDArray[np.int32]:
    first_slots = np.asarray(pages, np.int32)[:, None] * page_tokens
    slots: NDArray[np.int32] = np.add(first_slots, np.arange(page_tokens), dtype=np.int32).ravel()
    return slots


@functools.lru_cache(maxsize=16)
def _periods(spec: AttentionSpec) -> mx.array:
    return mx.array(1 / np.maximum(spec.inverse_frequencies, np.float32(_SLOWEST_FREQUENCY)))


def slot_shape(spec: AttentionSpec) -> tuple[int, int]:
    """Return a slot's heads, which are K heads and then V heads or else one latent, and their width."""
    sizes = (spec.latent_size, spec.rotary_size) if spec.latent_size else (spec.head_size,)
    if spec.int8_kv and any(size % int8.CODES_PER_WORD for size in sizes):
        raise UserError(
            f"--kv-cache-dtype int8 needs a head size that is a multiple of 4, not {spec.head_size}. "
            "Leave the flag out."
        )
    return 1 if spec.latent_size else 2 * spec.kv_heads, sum(
        map(int8.head_words, sizes) if spec.int8_kv else sizes
    )


class MlxCache:
    """Holds one layer's KV as pages * page_tokens slots. With int8 KV, a head is the words of int8.py.

    MLX scatters in place only while nothing else holds the array, so never keep a view of `slots`.
    """

    def __init__(self, spec: AttentionSpec, pages: int, dtype: mx.Dtype) -> None:
        self._page_tokens = spec.page_tokens
        self.slots = mx.zeros(
            (pages * spec.page_tokens, *slot_shape(spec)), mx.uint32 if spec.int8_kv else dtype
        )
        mx.eval(self.slots)
        self.unstored: mx.array | None = None
        """The KV of a round of drafts, as [sequences, passes] slots."""

    @property
    def nbytes(self) -> int:
        return self.slots.nbytes

    def store(self, kv: mx.array, plan: StepLayout) -> None:
        if not plan.unstored:
            self.slots[plan.write_slots] = kv
        elif plan.unstored == 1 or self.unstored is None:
            self.unstored = mx.expand_dims(kv, 1)
        else:
            self.unstored = mx.concatenate([self.unstored[: len(kv)], mx.expand_dims(kv, 1)], axis=1)

    def gather(self, slots: mx.array, row: int, plan: StepLayout) -> mx.array:
        """Return these slots, and after them the drafts of the sequence at this row."""
        context: mx.array = self.slots[slots]
        if plan.unstored and self.unstored is not None:
            return mx.concatenate([context, self.unstored[row]])
        return context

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
        return mx.array(_slots_of(pages, self._page_tokens))

    def _replace(self, slots: mx.array) -> None:
        self.slots = slots
        mx.eval(self.slots)
        # The old array is of no use to any later request for memory, so hand it back now.
        mx.synchronize()
        mx.clear_cache()
