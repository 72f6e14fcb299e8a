"""Real models' configs at sizes that no test machine has, in simulation, sized by the server's arithmetic."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest

from mlxserve.checkpoint.families import parse_config
from mlxserve.core.request import Request
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.core.units import GIB
from mlxserve.sizing.footprint import estimate_footprint
from tests.core.simulation import Model, simulated_machine
from tests.support import third_party_data

# The simulated runner checks every page for every token, so its pages are large.
PAGE_TOKENS = 2048


def sized(name, bits, limit_bytes):
    config = parse_config(json.loads(third_party_data(f"configs/{name}.json").read_text()), name)
    settings = EngineSettings(Path(name), quantize_bits=bits, page_tokens=PAGE_TOKENS, speculative="off")
    footprint = estimate_footprint(config, None, settings, DeviceInfo("simulated", True, limit_bytes))
    budget, shape = footprint.budget(limit_bytes), footprint.shape
    pages = budget.capacity_pages(shape)
    limits = replace(footprint.limits, max_model_len=min(config.max_position_embeddings, pages * PAGE_TOKENS))
    return Model(budget.fixed_bytes, shape.charged_page_bytes, pages, limits, step_seconds=0.02)


def clients(instance, count, prompt_tokens, max_tokens):
    prompts = (random.Random(f"{instance.name} {n}").randbytes(prompt_tokens) for n in range(count))
    return [instance.send(Request(tuple(prompt), max_tokens)) for prompt in prompts]


@pytest.mark.parametrize(
    ("name", "bits", "all_fit"), [("Qwen3-30B-A3B", 8, True), ("Qwen3-235B-A22B", 4, False)]
)
@pytest.mark.slow
def test_64_clients_at_32k_on_512_gb(name, bits, all_fit):
    limit_bytes = 464 * GIB
    with simulated_machine(limit_bytes) as machine:
        model = sized(name, bits, limit_bytes)
        instance, most_running = machine.add(name, model), 0
        # Answers are long enough that the first client is still there when the last has been read.
        calls = clients(instance, 64, 31_400, 1368)
        while instance.open_calls:
            machine.run(1)
            most_running = max(most_running, instance.engine.stats().running)
        assert [len(call.tokens) for call in calls] == [1368] * 64
        assert (most_running == 64) == all_fit
        assert 200 * GIB < machine.peak_bytes <= limit_bytes
        machine.run(310)
        assert instance.real_bytes < model.fixed_bytes + GIB


def test_two_32b_models_at_8_bits_in_96_gb():
    limit_bytes = 96 * GIB
    with simulated_machine(limit_bytes) as machine:
        model = sized("Qwen3-32B", 8, limit_bytes)
        first = machine.add("first", model)
        calls = clients(first, 16, 24_000, 300)
        machine.run(60, until=lambda: first.engine and first.engine.stats().steps_total > 80)
        assert first.runner.pool_pages == model.capacity_pages
        calls += (later := clients(machine.add("second", model), 8, 24_000, 300))
        machine.finish()
        assert all(len(call.tokens) == 300 for call in calls)
        assert later[0].first_token_at < calls[15].first_token_at
        assert machine.peak_bytes <= limit_bytes
