"""Warms the model up, and measures the memory that a step needs beside weights and pool."""

from mlxserve.checkpoint.text_assets import TextAssets
from mlxserve.core.engine import Engine
from mlxserve.core.pages import PagePool
from mlxserve.core.request import Request, Sampling
from mlxserve.core.scheduler import Limits, Scheduler
from mlxserve.core.units import ceil_div
from mlxserve.models.decoder import Decoder
from mlxserve.ops.base import AttentionSpec
from mlxserve.runtime.kv_pool import KvPool
from mlxserve.runtime.paged_runner import PagedRunner

# Scratch is linear in tokens and in rows of logits, so small probes are scaled up: a full-sized step
# would add seconds to every start. Fixed costs are scaled with them, which errs on the safe side.
_PROBE_SHARE_OF_STEP = 4
# Deep enough that the decode after it is split, so that every Metal kernel is compiled before a client waits.
_MAX_PROBE_TOKENS = 320
_PROBE_ROWS = 4
_COSTLIEST_SAMPLING = Sampling(top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.1, seed=0)


def measure_scratch_bytes(model: Decoder, spec: AttentionSpec, text: TextAssets, limits: Limits) -> int:
    """For the largest step that `limits` allow."""
    tokens = min(ceil_div(limits.max_step_tokens, _PROBE_SHARE_OF_STEP), _MAX_PROBE_TOKENS)
    pages = ceil_div(tokens + 2, spec.page_tokens) + _PROBE_ROWS
    probe_limits = Limits(spec.page_tokens, pages * spec.page_tokens, _PROBE_ROWS, max(tokens, _PROBE_ROWS))
    runner = PagedRunner(model, KvPool(model.ops, spec, model.config.layers, pages), text)
    engine = Engine(Scheduler(probe_limits, PagePool(pages, pages)), runner)

    def peak_bytes(requests: list[Request]) -> int:
        def run() -> None:
            while engine.busy:
                engine.advance()

        for request in requests:
            engine.add(id(request), request)
        return model.ops.peak_bytes(run)

    rows = [Request((0,), 2, _COSTLIEST_SAMPLING, logprobs=1) for _ in range(_PROBE_ROWS)]
    row_bytes = peak_bytes(rows) // _PROBE_ROWS
    token_bytes = peak_bytes([Request((0,) * tokens, 2, Sampling(temperature=0))]) // tokens
    pairs = min(limits.max_chunk_pairs, limits.max_step_tokens * limits.max_model_len)
    return (
        token_bytes * limits.max_step_tokens
        + row_bytes * (limits.max_num_seqs + limits.max_step_scored)
        + model.ops.depth_scratch_bytes(spec, limits.max_model_len, pairs)
    )
