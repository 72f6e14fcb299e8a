"""The real engine, in this process, on any of the three op implementations."""

import contextlib
import sys
from collections import defaultdict

import mlx.core as mx
import pytest

from mlxserve.core.settings import EngineSettings, MemorySettings
from mlxserve.core.spec_decode.cost_model import CostModel
from mlxserve.core.status import DeviceInfo
from mlxserve.core.units import GIB
from mlxserve.runtime.device import CpuDevice
from mlxserve.runtime.startup import start_engine
from tests import tiny
from tests.emulator import metal_available

IMPLEMENTATIONS = ["mlx", pytest.param("metal", marks=pytest.mark.metal)]
if sys.platform == "linux":
    IMPLEMENTATIONS.append("cpu")


class UnwiredGpu:
    info = DeviceInfo("test GPU", is_gpu=True, limit_bytes=8 * GIB)
    cannot_wire = "under test"


@contextlib.contextmanager
def engine_on(implementation, folder, kv_bytes=None, **settings):
    defaults = {"dtype": "float32", "page_tokens": 16, "max_step_tokens": 48, "max_num_seqs": 8}
    # Both go by the clock, so steps would differ from run to run.
    defaults |= {"step_seconds": None, "speculative": "off"}
    attention = "gather" if implementation == "mlx" else "kernel"
    settings = EngineSettings(
        folder, MemorySettings(kv_bytes=kv_bytes), attention=attention, **defaults | settings
    )
    with metal_available():
        engine, info, _ = start_engine(settings, CpuDevice() if implementation == "cpu" else UnwiredGpu())
        assert info.backend.startswith(implementation)
        yield engine
        mx.synchronize()


def draft_whatever_it_costs(monkeypatch, counts=lambda sequences: [3] * sequences):
    """Takes the clock out of speculation. `counts` gives the number of drafts for each sequence of a step."""

    def worth_verifying(self, source, chances, most):
        return [
            min(len(each), n, most // len(chances))
            for each, n in zip(chances, counts(len(chances)), strict=True)
        ]

    monkeypatch.setattr(CostModel, "plain_seconds", lambda self, batch, depth: 1e6)
    monkeypatch.setattr(CostModel, "worth_verifying", worth_verifying)
    monkeypatch.setattr(CostModel, "note", lambda self, step, seconds: (1e6, 0))


def generate(engine, requests):
    """Each request's outputs, with all of them in the engine at once."""
    outputs = defaultdict(list)
    first_id = engine.stats().steps_total * 1000
    for index, request in enumerate(requests):
        engine.add(first_id + index, request)
    while engine.busy:
        for request_id, output in engine.advance():
            outputs[request_id - first_id].append(output)
    return [outputs[index] for index in range(len(requests))]


def tokens_of(outputs):
    return [output.token for output in outputs]


def logprob_errors(folder, request, outputs):
    """How far every logprob that the engine reported is from transformers', fed the same tokens."""
    tokens = [*request.prompt, *tokens_of(outputs)]
    reference = tiny.reference_logprobs(folder, tokens[:-1])
    reported = [*outputs[0].prompt_logprobs, *(output.logprob for output in outputs)]
    errors = []
    for row, token, logprob in zip(
        reference[-len(reported) :], tokens[-len(reported) :], reported, strict=True
    ):
        errors.append(abs(logprob.value - row[token]))
        errors += [abs(value - row[other]) for other, value in logprob.top]
    return errors
