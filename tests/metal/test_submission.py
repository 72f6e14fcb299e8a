"""Decode steps reach the GPU in stages and in large command buffers, where that is safe and quicker."""

import itertools
import logging
from dataclasses import astuple, replace

import mlx.core as mx
import numpy as np
import pytest
import torch

from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.request import Request, Sampling
from mlxserve.ops.metal.submission import DecodeStep, StepStyle, Submitter
from mlxserve.ops.mlx.cache import MlxCache
from mlxserve.runtime.autotune import step_style
from tests import tiny
from tests.metal.cases import SHAPE
from tests.runtime.support import engine_on, generate, logprob_errors

pytestmark = pytest.mark.metal

STAGGERED = StepStyle(1, is_staggered=True)
PAGE_BYTES = MlxCache(SHAPE.spec, 1, mx.float32).nbytes


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    layers = {"num_hidden_layers": 4, "layer_types": ["full_attention", "linear_attention"] * 2}
    return tiny.write_model(tmp_path_factory.mktemp("hybrid"), dtype=torch.float32, **tiny.HYBRID | layers)


@pytest.fixture
def calls(monkeypatch):
    """Records each wait and submission, with its arrays and the limit on a command buffer's size."""
    seen = []
    for name in ("synchronize", "eval", "async_eval"):
        original = getattr(mx, name)

        def spy(*arrays, name=name, call=original):
            seen.append((name, arrays, mx.config.get("MLX_MAX_MB_PER_BUFFER", 50)))
            return call(*arrays)

        monkeypatch.setattr(mx, name, spy)
    return seen


def run_steps(submitter, caches, steps, rows=1):
    """Each layer writes to its pool and then reads it, in MLX's own ops. The emulator's are not lazy."""
    x, weights = mx.ones((1, 4, 64)), mx.ones((1024, 1024))
    for step in range(steps):
        ends, slot = [], mx.array([step])
        for cache in caches:
            cache.slots[slot] = x
            ends.append(x := cache.slots[slot] + 0 * (weights[:1] @ weights).sum())
        submitter.built = DecodeStep(rows, rows, ends, len(caches) - 1)
        submitter.submit_step([], caches, lambda: None)


def test_in_steady_decoding_two_stages_are_always_queued(calls):
    submitter, caches = Submitter(), [MlxCache(SHAPE.spec, 1, mx.float32) for _ in range(4)]
    submitter.style = STAGGERED
    calls.clear()
    run_steps(submitter, caches, 3)
    assert [name for name, *_ in calls] == ["synchronize", *["async_eval"] * 3, *["eval", "async_eval"] * 9]
    submitted = []
    for name, arrays, _ in calls[1:]:
        if name == "eval":
            assert arrays[0] is submitted[-3]
        else:
            submitted.append(arrays[0])


def test_staggered_steps_copy_no_pool():
    pages = 16 * 2**20 // PAGE_BYTES
    submitter, caches = Submitter(), [MlxCache(SHAPE.spec, pages, mx.float32) for _ in range(4)]
    submitter.style = STAGGERED
    submitter.wait()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    run_steps(submitter, caches, 12)
    submitter.wait()
    assert mx.get_peak_memory() - before < caches[0].nbytes / 2


@pytest.mark.parametrize(
    ("style", "rows", "limit"),
    [(StepStyle(), 1, 52), (StepStyle(4), 4, 1_000_000), (StepStyle(4), 5, 52), (StepStyle(64), 17, 52)],
)
def test_only_small_steps_get_large_buffers_and_no_decode_counts_its_pool(calls, style, rows, limit):
    submitter = Submitter()
    submitter.style = style
    run_steps(submitter, [MlxCache(SHAPE.spec, 8 * 2**20 // PAGE_BYTES, mx.float32)], 1, rows)
    assert (calls[-1][2], mx.config.get("MLX_MAX_MB_PER_BUFFER", 50)) == (limit, 50)


def test_an_engine_staggers_its_decodes_and_not_its_prefills(hybrid, monkeypatch):
    requests = [
        Request(tiny.random_tokens(n, 70 - 67 * n), 5, Sampling(temperature=0), logprobs=1) for n in (0, 1)
    ]
    with engine_on("metal", hybrid, prefix_caching=False) as engine:
        steps, submit_step, async_eval = [], Submitter.submit_step, mx.async_eval
        monkeypatch.setattr(Submitter, "submit_step", lambda *each: steps.append([]) or submit_step(*each))
        limit = lambda: mx.config.get("MLX_MAX_MB_PER_BUFFER", 50)  # noqa: E731
        monkeypatch.setattr(
            mx, "async_eval", lambda *arrays: steps[-1].append(limit()) or async_eval(*arrays)
        )
        replies = generate(engine, requests)
    assert (steps[0], steps[4]) == ([50], [1_000_000] * 4)
    for request, reply in zip(requests, replies, strict=True):
        assert max(logprob_errors(hybrid, request, reply)) < 2e-3


BEST = StepStyle(1, is_staggered=True, is_traced=True)


@pytest.mark.parametrize(
    ("plain_ms", "savings_ms", "fault", "chosen"),
    [
        (6, (1, 1, 1), None, BEST),
        (6, (1, -1, 1), None, replace(BEST, is_staggered=False)),
        (6, (1, 1, 1), "copies", replace(BEST, is_staggered=False)),
        (6, (1, 1, 1), "wrong trace", STAGGERED),
        (6, (0.01, 0.01, 0.01), None, StepStyle()),
        (90, (1, 1, 1), None, StepStyle()),
    ],
)
def test_start_up_takes_the_quickest_style_that_is_safe(
    hybrid, plain_ms, savings_ms, fault, chosen, monkeypatch, caplog
):
    with engine_on("metal", hybrid) as engine, caplog.at_level(logging.INFO):
        model, now = engine._engine._runner.model, [0.0]
        ops, peaks = model.ops, itertools.count(0, 2**30 * (fault == "copies"))
        monkeypatch.setattr(ops, "peak_bytes", lambda work: next(peaks))
        if fault == "wrong trace":
            monkeypatch.setattr(
                ops, "_traces", {layer._finish: lambda x, mixed: x for layer in model.stack.layers}
            )

        def advance(engine, steps):
            now[0] += steps * (plain_ms - np.dot(savings_ms, astuple(ops.submitter.style))) / 1000

        monkeypatch.setattr(step_style, "_advance", advance)
        step_style.choose_step_style(
            model, open_checkpoint(hybrid).text, ops.submitter, BEST, 2**20, lambda: now[0]
        )
    assert ops.submitter.style == chosen
    assert f"They take {plain_ms}.00 ms plainly" in caplog.text
    assert ("would then copy" in caplog.text) == (fault == "copies")
    assert ("changes logprobs" in caplog.text) == (fault == "wrong trace")
