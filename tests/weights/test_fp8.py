"""Block-scaled FP8 in the layout of Qwen's releases, encoded by torch."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from mlxserve.checkpoint.families import parse_config
from mlxserve.core.request import Request
from mlxserve.weights import safetensors
from tests import shrunk, tiny
from tests.runtime.support import IMPLEMENTATIONS, engine_on, generate, logprob_errors
from tests.support import third_party_data

BLOCK = 128
LARGEST_E4M3 = 448
ALL_EXPERTS = {"num_experts_per_tok": 8}


def encode(weight, generator):
    """Blocks get scales far apart, so that using a neighbour's shows."""
    codes, decoded = weight.float(), weight.float()
    scales = torch.zeros([-(-size // BLOCK) for size in weight.shape])
    for row, column in np.ndindex(*scales.shape):
        block = np.s_[row * BLOCK : (row + 1) * BLOCK, column * BLOCK : (column + 1) * BLOCK]
        scales[row, column] = codes[block].abs().max() / LARGEST_E4M3 * generator.uniform(1, 8)
        codes[block] = (codes[block] / scales[row, column]).to(torch.float8_e4m3fn).float()
        decoded[block] = codes[block] * scales[row, column]
    return codes.to(torch.float8_e4m3fn), scales, decoded


@pytest.mark.slow
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    "architecture", [{}, tiny.MOE | ALL_EXPERTS, tiny.NEXT | ALL_EXPERTS], ids=["dense", "moe", "hybrid"]
)
def test_fp8_matches_transformers_on_the_decoded_weights(implementation, architecture, tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors, "_BAND_ELEMENTS", 100 * 192)  # bands that cut through blocks
    reference = tiny.write_model(tmp_path / "decoded", hidden_size=192, **architecture)
    folder = shutil.copytree(reference, tmp_path / "fp8")
    generator = np.random.default_rng(0)
    index = {}
    for shard in sorted(reference.glob("*.safetensors")):
        stored, decoded = load_file(shard), load_file(shard)
        for name in [name for name in stored if name.endswith(("_proj.weight", "_qkvz.weight"))]:
            stored[name], stored[f"{name}_scale_inv"], decoded[name] = encode(stored[name], generator)
        save_file(stored, folder / shard.name)
        save_file(decoded, shard, {"format": "pt"})
        index |= dict.fromkeys(stored, shard.name)
    tiny.edit_json(folder / "model.safetensors.index.json", weight_map=index)
    scheme = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK] * 2,
    }
    tiny.edit_json(folder / "config.json", quantization_config=scheme)
    request = Request(tiny.random_tokens(0, 40), 1, logprobs=0, prompt_logprobs=0)
    with engine_on(implementation, folder) as engine:
        [outputs] = generate(engine, [request])
    # The bound that quantising to 8 bits keeps on these models.
    bound = 0.3 if "layer_types" in architecture else 0.12
    assert np.mean(logprob_errors(reference, request, outputs)) < bound


@pytest.mark.parametrize("name", ["Qwen3-32B-FP8", "Qwen3-30B-A3B-FP8", "Qwen3-235B-A22B-FP8"])
def test_qwens_own_configs(name):
    config = parse_config(json.loads(third_party_data(f"configs/{name}.json").read_text()), name)
    assert config.fp8_block == (BLOCK, BLOCK)
    assert {(moe.experts, moe.top_k) for moe in config.moes} == (
        set() if name == "Qwen3-32B-FP8" else {(128, 8)}
    )


def test_deepseek_as_its_maker_publishes_it(tmp_path):
    reference = shrunk.write_model(tmp_path / "decoded", "deepseek")
    folder, generator = shutil.copytree(reference, tmp_path / "fp8"), np.random.default_rng(0)
    stored, decoded = (load_file(reference / "model.safetensors") for _ in range(2))
    for name in [name for name in stored if "_proj" in name]:
        stored[name], stored[f"{name}_scale_inv"], decoded[name] = encode(stored[name], generator)
    stored["model.layers.2.eh_proj.weight"] = stored["model.norm.weight"].clone()  # of its MTP layer
    save_file(stored, folder / "model.safetensors")
    save_file(decoded, reference / "model.safetensors", {"format": "pt"})
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [BLOCK] * 2}
    tiny.edit_json(folder / "config.json", quantization_config=scheme)
    request = Request(tiny.random_tokens(0, 40), 1, logprobs=0, prompt_logprobs=0)
    errors = []
    for model, bits in ((folder, None), (reference, 8)):
        with engine_on("mlx", model, quantize_bits=bits) as engine:
            errors.append(np.median(logprob_errors(reference, request, *generate(engine, [request]))))
    assert errors[0] < 1.5 * errors[1] < 0.2
