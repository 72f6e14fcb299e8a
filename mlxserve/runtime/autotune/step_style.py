"""Chooses how decode steps are built and submitted, by timing each way on the loaded model."""

import gc
import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mlxserve.checkpoint.text.assets import TextAssets
from mlxserve.core.engine import Engine
from mlxserve.core.request import Output, Request, Sampling
from mlxserve.core.units import MIB
from mlxserve.models.decoder import Decoder
from mlxserve.ops.metal.ops import MOST_TRACED_ROWS
from mlxserve.ops.metal.submission import STAGES, StepStyle, Submitter
from mlxserve.runtime.autotune.self_check import one_line
from mlxserve.runtime.paged.scratch import probe_engine

logger = logging.getLogger(__name__)

_WARM_STEPS, _TIMED_STEPS, _ROUNDS = 2, 4, 3
_MOST_SECONDS = 1.5
# The styles save a millisecond or two, which a step that takes this long would not show.
_SLOW_STEP_SECONDS = 0.06
# The fallback stays unless another style wins by more than this.
_MARGIN = 0.99
# A trace may join small ops, and so round less often.
_TRACED_TOLERANCE = 0.1
_MOST_PROBE_LAYER_BYTES = 64 * MIB
_REQUEST = Request((0,), 5 * _ROUNDS * (_WARM_STEPS + _TIMED_STEPS) + 2, Sampling(temperature=0))


def choose_step_style(
    model: Decoder,
    text: TextAssets,
    submitter: Submitter,
    best: StepStyle,
    spare_bytes: int,
    clock: Callable[[], float] = time.perf_counter,
) -> None:
    """Give `submitter` the quickest of the fallback, what is safe of `best`, and that without each part."""
    if best.is_traced and (problem := _tracing_problem(model, text, submitter)):
        logger.warning("Decode steps are not traced, because %s.", problem)
        best = replace(best, is_traced=False)
    if len(model.stack.layers) < STAGES:
        best = replace(best, is_staggered=False)
    if best.is_staggered and _staggering_copies_the_pool(model, text, submitter, spare_bytes):
        logger.info("Decode steps are not staggered, because this GPU would then copy the KV pool.")
        best = replace(best, is_staggered=False)
    lesser = (
        replace(best, large_buffer_sequences=0),
        replace(best, is_staggered=False),
        replace(best, is_traced=False),
    )
    styles = list(dict.fromkeys([StepStyle(), best, *lesser]))
    seconds = _step_seconds(probe_engine(model, text, [_REQUEST]), submitter, styles, clock)
    submitter.wait()
    gc.collect()  # a runner's parts refer to each other, and hold the probes' pools
    submitter.style = min(seconds, key=lambda style: seconds[style] * (_MARGIN if style == styles[0] else 1))
    timings = "; ".join(f"{1000 * each:.2f} ms {_describe(style)}" for style, each in seconds.items())
    logger.info("Decode steps run %s. They take %s.", _describe(submitter.style), timings)


def trace_small_steps(model: Decoder, text: TextAssets) -> None:
    """Run a step of every size that is traced, or speculation would take the first for the cost of drafts."""
    for rows in range(2, MOST_TRACED_ROWS + 1):
        probe_engine(model, text, [Request((0,) * rows, 1)]).advance()
    model.ops.wait()
    gc.collect()


def _tracing_problem(model: Decoder, text: TextAssets, submitter: Submitter) -> str | None:
    """Score one short prompt with traces and without."""
    request = Request(tuple(range(8)), 1, Sampling(temperature=0), prompt_logprobs=0)
    scores = []
    for submitter.style in (StepStyle(), StepStyle(is_traced=True)):
        engine = probe_engine(model, text, [request])
        try:
            [(_, output)] = engine.advance() + engine.advance()
        except (RuntimeError, ValueError) as error:
            return f"MLX refuses: {one_line(str(error))}".rstrip(".")
        if not isinstance(output, Output):
            return "the model's output is then not a number"
        scores.append([logprob.value for logprob in output.prompt_logprobs])
    difference = np.abs(np.diff(scores, axis=0)).mean()
    return None if difference <= _TRACED_TOLERANCE else f"that changes logprobs by {difference:.2g}"


def _step_seconds(
    engine: Engine, submitter: Submitter, styles: list[StepStyle], clock: Callable[[], float]
) -> dict[StepStyle, float]:
    """Time the styles in turns and keep the best of each, so that a busy GPU slows all alike."""
    seconds: dict[StepStyle, float] = {}
    deadline = clock() + _MOST_SECONDS
    for _ in range(_ROUNDS):
        for submitter.style in styles:
            _advance(engine, _WARM_STEPS)
            started_at = clock()
            _advance(engine, _TIMED_STEPS)
            step_seconds = (clock() - started_at) / _TIMED_STEPS
            seconds[submitter.style] = min(seconds.get(submitter.style, math.inf), step_seconds)
            if seconds[styles[0]] > _SLOW_STEP_SECONDS:
                return seconds
        if clock() > deadline:
            break
    return seconds


def _staggering_copies_the_pool(
    model: Decoder, text: TextAssets, submitter: Submitter, spare_bytes: int
) -> bool:
    """Compare the peak memory of both styles. Stages of one layer are the worst case, as they end soonest."""
    model = model.last_layers(STAGES)
    page_bytes = model.ops.new_cache(model.stack.specs[0], 1).nbytes
    pages = max(min(_MOST_PROBE_LAYER_BYTES, spare_bytes // (2 * STAGES)) // page_bytes, 1)
    engine, peaks = probe_engine(model, text, [_REQUEST], pages), []
    for submitter.style in (StepStyle(), StepStyle(1, is_staggered=True)):
        _advance(engine, _WARM_STEPS)
        peaks.append(model.ops.peak_bytes(lambda: _advance(engine, 4 * _TIMED_STEPS)))
    return peaks[1] - peaks[0] > pages * page_bytes / 2


def _advance(engine: Engine, steps: int) -> None:
    for _ in range(steps):
        engine.advance()


def _describe(style: StepStyle) -> str:
    parts = {
        "traced": style.is_traced,
        "staggered": style.is_staggered,
        "in large command buffers": style.large_buffer_sequences,
    }
    return " and ".join(words for words, is_on in parts.items() if is_on) or "plainly"
