"""The model that a bare `mlxserve run` takes."""

import json
import tomllib

import pytest
import torch
import transformers

from mlxserve.checkpoint.config import parse_config
from mlxserve.cli.defaults import default_model
from mlxserve.core.budget import Budget, PoolShape
from mlxserve.core.errors import UserError
from mlxserve.core.units import GIB, MIB, parse_size
from tests.support import ROOT, hub_model, third_party_data

DEFAULTS = tomllib.loads((ROOT / "configs" / "defaults.toml").read_text())
PAGE_TOKENS = 32
# Qwen3-4B is Qwen3-8B with these changes.
QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True}


@pytest.mark.parametrize("ram_gb", [8, 16, 18, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512])
def test_the_choice_on_each_mac(ram_gb):
    working_set_bytes = int(ram_gb * GIB * (2 / 3 if ram_gb <= 32 else 3 / 4))
    size = "4B" if ram_gb == 8 else "8B" if ram_gb < 32 else "30B-A3B"
    assert default_model(True, working_set_bytes) == f"mlx-community/Qwen3-{size}-4bit"


def test_too_little_memory_for_any_default():
    with pytest.raises(UserError, match="Name a smaller one"):
        default_model(True, 4 * GIB)


def real_config(model):
    if not model.startswith("mlx-community/"):
        return json.loads((hub_model(model) / "config.json").read_text())
    name = model.removeprefix("mlx-community/").removesuffix("-4bit")
    values = json.loads(third_party_data(f"configs/{name.replace('-4B', '-8B')}.json").read_text())
    return values | QWEN3_4B if name == "Qwen3-4B" else values


@pytest.mark.parametrize(
    ("entry", "bits_per_weight", "scratch_bytes"),
    [(entry, 4.5, 1280 * MIB) for entry in DEFAULTS["gpu"]]
    + [(entry, 16, 256 * MIB) for entry in DEFAULTS["cpu"]],
)
def test_needs_holds_8192_tokens_and_is_not_padded(entry, bits_per_weight, scratch_bytes):
    values = real_config(entry["model"])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**values))
    weights_bytes = int(model.num_parameters() * bits_per_weight / 8)
    config = parse_config(values, entry["model"])
    shape = PoolShape(config.layers, PAGE_TOKENS, config.kv_bytes_per_token(2))
    budget = Budget(parse_size(entry["needs"]), weights_bytes, scratch_bytes)
    assert 8192 <= budget.capacity_pages(shape) * PAGE_TOKENS < 2 * 8192
