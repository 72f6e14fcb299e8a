"""Warms the model up, and measures the memory that a step needs beside weights and pool.

Layers reuse each other's scratch, so probes run only a few of them. On a CPU, scratch is linear in tokens
and in rows of logits, and small probes are scaled up. On a GPU it is not: MLX keeps about ten command
buffers in flight, and the smaller the step, the more layers those cover. So there a probe is
as large as a default step.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlxserve.checkpoint.text.assets import TextAssets
from mlxserve.core.engine import Engine
from mlxserve.core.errors import UserError
from mlxserve.core.kv_cache.page_pool import PagePool
from mlxserve.core.request import Output, Request, Sampling
from mlxserve.core.scheduler.config import SchedulerConfig
from mlxserve.core.scheduler.scheduler import EngineEvent, Scheduler
from mlxserve.core.units import ceil_div
from mlxserve.models.decoder import Decoder
from mlxserve.runtime.paged.pools import KvPool
from mlxserve.runtime.paged.runner import PagedRunner


class _Probe(NamedTuple):
    """Describes the largest step that warm-up runs."""

    tokens: int
    rows: int
    token_layers: int


_CPU_PROBE = _Probe(tokens=64, rows=64, token_layers=128)
_GPU_PROBE = _Probe(tokens=4096, rows=128, token_layers=12288)


def warm_up(model: Decoder, text: TextAssets) -> None:
    """Touches the weights of every layer, compiles the kernels for their formats, and checks the result."""
    _, events = _run(model, text, [Request((0, 0), 2, logprobs=0)])
    # The engine ends a request whose logits are NaN with a failure in place of an output.
    logprobs = [event.logprob if isinstance(event, Output) else None for _, event in events]
    if not all(logprob and math.isfinite(logprob.value) for logprob in logprobs):
        raise UserError(
            "The model's output is infinite or not a number. Either its weights are damaged, so download "
            "them again, or it overflows float16, so use --dtype bfloat16."
        )


def measure_scratch_bytes(model: Decoder, text: TextAssets, limits: SchedulerConfig, on_gpu: bool) -> int:
    """Return the scratch of the largest step that `limits` allow."""
    probe = _GPU_PROBE if on_gpu else _CPU_PROBE
    specs, state_bytes = set(model.stack.specs), _state_bytes(model)
    model = model.last_layers(ceil_div(probe.token_layers, min(probe.tokens, limits.max_step_tokens)))

    def peak_bytes(work: Callable[[int], list[Request]], wanted: int, most: int) -> int:
        size = min(wanted, most)
        measured_bytes, _ = _run(model, text, work(size))
        return measured_bytes * wanted // size

    pairs = min(limits.max_chunk_pairs, limits.max_step_tokens * limits.max_model_len)
    return (
        peak_bytes(_long_prompt, limits.max_step_tokens, probe.tokens)
        + peak_bytes(_wide_batch, limits.max_num_seqs, probe.rows)
        + peak_bytes(_scored_prompt, limits.max_step_scored, probe.rows)
        + max(model.ops.depth_scratch_bytes(spec, limits.max_model_len, pairs) for spec in specs)
        # Unlike scratch, states are held by every layer at once.
        + limits.max_num_seqs * (state_bytes - _state_bytes(model))
    )


def _state_bytes(model: Decoder) -> int:
    return sum(shape.state_bytes for shape in model.stack.state_shapes)


def _long_prompt(tokens: int) -> list[Request]:
    # The decode after it is deep enough to be split, which compiles the remaining Metal kernels.
    return [Request((0,) * tokens, 2, Sampling(temperature=0))]


def _wide_batch(rows: int) -> list[Request]:
    costliest = Sampling(top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.1)
    return [Request((0,), 2, costliest, logprobs=1)] * rows


def _scored_prompt(rows: int) -> list[Request]:
    return [Request((0,) * (rows + 1), 1, Sampling(temperature=0), prompt_logprobs=1)]


def _run(model: Decoder, text: TextAssets, requests: Sequence[Request]) -> tuple[int, list[EngineEvent]]:
    """Run the requests as one batch on a pool of their own, and return the peak in bytes and the events."""
    engine = probe_engine(model, text, requests)
    events: list[EngineEvent] = []

    def run() -> None:
        while engine.busy:
            events.extend(engine.advance())

    return model.ops.peak_bytes(run), events


def probe_engine(
    model: Decoder, text: TextAssets, requests: Sequence[Request], least_pages: int = 1
) -> Engine:
    """Return an engine that has these requests, and a pool that holds them all."""
    page_tokens = model.stack.specs[0].page_tokens
    pages = max(
        sum(ceil_div(len(each.prompt) + each.max_tokens, page_tokens) for each in requests), least_pages
    )
    tokens = pages * page_tokens
    limits = SchedulerConfig(page_tokens, tokens, len(requests), tokens, max_step_scored=tokens)
    runner = PagedRunner(model, KvPool(model.ops, model.stack.specs, pages), text)
    engine = Engine(Scheduler(limits, PagePool(pages, pages), runner.store), runner)
    for request_id, request in enumerate(requests):
        engine.add(request_id, request)
    return engine
