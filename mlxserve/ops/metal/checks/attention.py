"""Checks the kernels that prepare a token's heads, and those that attend."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxserve.ops.base import (
    AttentionSpec,
    HeadNorms,
    Span,
)
from mlxserve.ops.metal import fused
from mlxserve.ops.metal.checks.case import (
    NORM_EPS,
    SCORE_DEVIATION,
    Case,
    in_batches,
    normed,
    softmax,
)
from mlxserve.ops.metal.decode import paged_decode, plan_decode
from mlxserve.ops.metal.shape import KernelShape
from mlxserve.ops.metal.source import Programs
from mlxserve.ops.mlx import int8
from mlxserve.ops.mlx.cache import slot_shape

# More than 32 partitions, where each loop of the merge goes round again.
_DEEP_TOKENS = 4200
_WINDOW_TOKENS, _UNSTORED = 300, 3


def attention(programs: Programs, shape: KernelShape) -> None:
    """Context lengths lie at the edges of tiles, pages and partitions, with and without the merge."""
    spec, page = shape.spec, shape.page_tokens
    windowed = replace(spec, window_tokens=_WINDOW_TOKENS)
    for each, lengths, unstored in (
        (spec, [1], 0),
        (spec, [2, 15, 16, 17, 64, 65, page, 255, 256], 0),
        (spec, [1, page - 1, page + 1, 127, 128, 129, 257, 384, 385], 0),
        (spec, [_DEEP_TOKENS], 0),
        (windowed, [_WINDOW_TOKENS + 1, _WINDOW_TOKENS + 2 * page + 14], 0),
        (spec, [_UNSTORED, 20], _UNSTORED),
    ):
        _attention(programs, Case(shape, len(lengths)), each, lengths, unstored)


def _attention(
    programs: Programs, case: Case, spec: AttentionSpec, lengths: Sequence[int], unstored: int
) -> None:
    page_tokens = spec.page_tokens
    page_counts = [-(-length // page_tokens) for length in lengths]
    pages = case.rng.permutation(sum(page_counts) + 1).astype(np.int32)
    tables = np.split(pages, np.cumsum(page_counts))[:-1]
    pool = np.full((len(pages) * page_tokens, *slot_shape(spec)), np.nan, np.float32)
    queries = case.random(len(lengths), spec.query_heads, spec.head_size, deviation=SCORE_DEVIATION)
    sinks = case.random(spec.query_heads, deviation=SCORE_DEVIATION) if case.shape.has_sinks else None
    expected, drafts = [], []
    for query, length, table in zip(queries, lengths, tables, strict=True):
        stored, context = _stored(spec, case.random(length, pool.shape[1], spec.head_size))
        slots = (table[:, None] * page_tokens + np.arange(page_tokens)).ravel()
        first = spec.first_visible(length - 1)
        held = slice(first - first % page_tokens, length - unstored)
        pool.view(np.uint32)[slots[held]] = stored.view(np.uint32)[held]
        drafts.append(stored[held.stop :])
        expected.append(_attended(spec, query, context[first:], sinks))

    def on_device(slots: NDArray[Any]) -> mx.array:
        return mx.array(slots.view(np.uint32)) if spec.int8_kv else case.held(slots)

    spans = [Span(n - 1, 1, table, unstored=unstored) for n, table in zip(lengths, tables, strict=True)]
    beside = on_device(np.stack(drafts)) if unstored else None
    attended = paged_decode(
        programs,
        case.held(queries),
        on_device(pool),
        plan_decode(spec, spans),
        beside,
        None if sinks is None else mx.array(sinks),
    )
    for row, length in enumerate(lengths):
        case.expect(f"its outputs at depth {length}", attended[row], expected[row])


def _parts(spec: AttentionSpec, heads: NDArray[Any]) -> list[NDArray[Any]]:
    """Return the parts of the heads that have a scale each in int8."""
    return np.split(heads, [spec.latent_size], axis=-1) if spec.latent_size else [heads]


def _stored(spec: AttentionSpec, heads: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the heads as the pool has them, and the values that this stands for."""
    if not spec.int8_kv:
        return heads, heads
    words, values = [], []
    for part in _parts(spec, heads):
        codes = np.rint(part / (scales := _int8_scales(part))).astype(np.int8)
        words += [codes.view(np.float32), scales]
        values.append(codes * scales)
    return np.concatenate(words, axis=-1), np.concatenate(values, axis=-1)


def _attended(
    spec: AttentionSpec, query: NDArray[Any], context: NDArray[Any], sinks: NDArray[Any] | None
) -> NDArray[Any]:
    context = context.astype(np.float64).swapaxes(0, 1)
    keys, values = (context, context[..., : spec.latent_size]) if spec.latent_size else np.split(context, 2)
    scores = query.reshape(spec.kv_heads, -1, spec.head_size) @ keys.swapaxes(1, 2) * spec.scale
    if sinks is not None:
        scores = np.concatenate([scores, sinks.reshape(spec.kv_heads, -1, 1)], axis=-1)
    attended: NDArray[Any] = softmax(scores)[..., : keys.shape[1]] @ values
    return attended


def _int8_scales(heads: NDArray[Any]) -> NDArray[Any]:
    scales: NDArray[Any] = np.abs(heads).max(axis=-1, keepdims=True) / np.float32(127)
    return scales


def _turned(spec: AttentionSpec, positions: NDArray[Any], heads: NDArray[Any]) -> NDArray[Any]:
    angles = positions[:, None, None].astype(np.float32) * spec.inverse_frequencies
    low, high = np.split(heads, 2, axis=-1)
    pairs = (low + 1j * high) * np.exp(1j * angles.astype(float))
    return np.concatenate([pairs.real, pairs.imag], axis=-1)


def _expect_entries(case: Case, entries: mx.array, wanted: NDArray[Any]) -> None:
    spec = case.shape.spec
    if not spec.int8_kv:
        return case.expect("its keys and values", entries, wanted)
    parts = _parts(spec, wanted)
    for part, end in zip(
        parts, itertools.accumulate(int8.head_words(each.shape[-1]) for each in parts), strict=True
    ):
        case.expect("its scales", entries[..., end - 1 : end].view(mx.float32), _int8_scales(part))
    slack = np.concatenate([np.broadcast_to(_int8_scales(part) / 2, part.shape) for part in parts], axis=-1)
    case.expect("its keys and values", int8.unpack(entries, mx.float32, spec.latent_size), wanted, slack)


@in_batches
def rotate(programs: Programs, case: Case) -> None:
    shape, spec = case.shape, case.shape.spec
    heads = case.random(case.rows, shape.qkv_width // spec.head_size, spec.head_size)
    heads[1:2, -1] = 0  # a head without a scale
    qkv = case.held(heads.reshape(case.rows, -1))
    q, k, v = np.split(heads, [spec.query_heads, spec.query_heads + spec.kv_heads], axis=1)
    norms = None
    if shape.qk_norm:
        weights = case.random(2, spec.head_size)
        norms = HeadNorms(case.held(weights[0]), case.held(weights[1]), NORM_EPS, shape.norms_values)
        q, k, v = normed(q) * weights[0], normed(k) * weights[1], normed(v) if shape.norms_values else v
    positions = case.rng.integers(0, 100_000, case.rows, np.int32)
    queries, entries = fused.rotate(programs, qkv, norms, spec, fused.rotation_table(spec, positions))
    case.expect("its queries", queries, _turned(spec, positions, q))
    if spec.has_own_kv:
        _expect_entries(case, entries, np.concatenate([_turned(spec, positions, k), v], axis=1))


@in_batches
def rotate_latents(programs: Programs, case: Case) -> None:
    spec, rows = case.shape.spec, case.rows
    plain, rotary = _parts(spec, case.random(rows, spec.query_heads, spec.head_size))
    kv, norm = case.random(rows, 1, spec.head_size), case.random(spec.latent_size)
    positions = case.rng.integers(0, 100_000, rows, np.int32)
    inputs = [*(case.held(each.reshape(rows, -1)) for each in (plain, rotary, kv)), case.held(norm)]
    queries, entries = fused.rotate_latents(
        programs, inputs, NORM_EPS, spec, fused.rotation_table(spec, positions)
    )
    case.expect("its queries", queries, np.concatenate([plain, _turned(spec, positions, rotary)], axis=-1))
    latent, key = _parts(spec, kv)
    _expect_entries(
        case, entries, np.concatenate([normed(latent) * norm, _turned(spec, positions, key)], axis=-1)
    )
