"""The model that a bare `mlxserve run` takes."""

import json
import tomllib
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from mlxserve.catalog.aliases import default_model
from mlxserve.checkpoint.families import parse_config
from mlxserve.core.errors import UserError
from mlxserve.core.settings import EngineSettings
from mlxserve.core.status import DeviceInfo
from mlxserve.core.units import GIB, parse_size
from mlxserve.sizing.footprint import estimate_footprint
from tests.support import ROOT, third_party_data

DEFAULTS = tomllib.loads((ROOT / "configs" / "defaults.toml").read_text())
MACHINES = tomllib.loads((ROOT / "configs" / "machines.toml").read_text())
# Qwen3-4B is Qwen3-8B with these changes.
QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True}


@pytest.mark.parametrize("ram_gb", [8, 16, 18, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512])
def test_the_choice_on_each_mac(ram_gb):
    working_set_bytes = int(MACHINES["working_set"]["gib"][str(ram_gb)] * GIB)
    size = "4B" if ram_gb == 8 else "8B" if ram_gb < 32 else "30B-A3B"
    assert default_model(True, working_set_bytes) == f"mlx-community/Qwen3-{size}-4bit"


@pytest.mark.parametrize(("limit_gib", "size"), [(7, "1.7B"), (3, "360M")])
def test_the_choice_without_a_gpu(limit_gib, size):
    assert default_model(False, limit_gib * GIB) == f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def test_too_little_memory_for_any_default():
    with pytest.raises(UserError, match="Name a smaller one"):
        default_model(True, 4 * GIB)


def real_config(model):
    if not model.startswith("mlx-community/"):
        return json.loads(Path(hf_hub_download(model, "config.json")).read_text())
    name = model.removeprefix("mlx-community/").removesuffix("-4bit")
    values = json.loads(third_party_data(f"configs/{name.replace('-4B', '-8B')}.json").read_text())
    values["quantization"] = {"bits": 4, "group_size": 64}
    return values | QWEN3_4B if name == "Qwen3-4B" else values


@pytest.mark.parametrize(("kind", "entry"), [(kind, entry) for kind in DEFAULTS for entry in DEFAULTS[kind]])
def test_needs_holds_8192_tokens_and_is_not_padded(kind, entry):
    config = parse_config(real_config(entry["model"]), entry["model"])
    device = DeviceInfo("test", kind == "gpu", parse_size(entry["needs"]))
    footprint = estimate_footprint(config, None, EngineSettings(ROOT), device)
    pages = footprint.budget(device.limit_bytes).capacity_pages(footprint.shape)
    assert 8192 <= pages * footprint.shape.page_tokens < 1.5 * 8192
