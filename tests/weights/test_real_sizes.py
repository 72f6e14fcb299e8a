"""Mixtures of experts at their real sizes: a trained one, and Qwen3-30B-A3B's widths."""

import json
import math
import shutil
import sys

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from mlxserve.core.request import Request
from mlxserve.ops.cpu.ops import unavailable_reason
from tests import tiny, to_gguf
from tests.product.support import running
from tests.runtime.support import engine_on, generate
from tests.support import hub_model, third_party_data

ON_MAC = sys.platform == "darwin"
pytestmark = pytest.mark.skipif(
    not ON_MAC and unavailable_reason() is not None, reason="too slow without a GPU or the CPU kernels"
)

LAYERS = 2
VOCABULARY_COPIES = 128
GROUP_SIZE = 32
STEP = np.float16(2**-7)
ZERO_CODE = 8


@pytest.mark.slow
def test_granite_answers_at_8_bits(tmp_path):
    folder = hub_model("ibm-granite/granite-3.1-1b-a400m-instruct")
    with running(tmp_path, "serve", folder, "--quantize", 8) as server:
        [choice] = server.chat("What is the capital of France?", temperature=0, max_tokens=100).choices
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"


@pytest.fixture(scope="module")
def dense_twin(tmp_path_factory):
    """The real config, a dense model with one expert's width and a slice of the vocabulary, and its tensors.

    Copies of one expert, under any routing, equal that expert. So transformers need only run the twin.
    Its matrices lie on a 4-bit grid, and are returned as codes.
    """
    config = json.loads(third_party_data("configs/Qwen3-30B-A3B.json").read_text())
    config |= {"num_hidden_layers": LAYERS, "bos_token_id": None, "eos_token_id": tiny.IM_END}
    widths = ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    folder = tiny.write_model(
        tmp_path_factory.mktemp("twin"),
        rope={"rope_theta": config["rope_theta"]},
        vocab_size=config["vocab_size"] // VOCABULARY_COPIES,
        intermediate_size=config["moe_intermediate_size"],
        **{name: config[name] for name in widths},
    )
    tensors = {}

    def snap(name, old):
        if old.ndim == 1:
            tensors[name] = old.float().numpy()
            return old
        steps = (old / float(STEP)).round().clamp(-ZERO_CODE, ZERO_CODE - 1)
        tensors[name] = (steps + ZERO_CODE).to(torch.uint8).numpy()
        return steps * float(STEP)

    tiny.edit_weights(folder, snap)
    routers = np.random.default_rng(0).normal(0, 0.05, (LAYERS, config["num_experts"], config["hidden_size"]))
    for layer, router in enumerate(routers.astype(np.float32)):
        tensors[f"model.layers.{layer}.mlp.gate.weight"] = router
    return config, folder, tensors


def at_full_size(name, rows, config):
    if ".mlp." in name:
        return np.tile(rows, (config["num_experts"], 1, 1))
    return rows if ".layers." in name else np.tile(rows, (VOCABULARY_COPIES, 1))


def write_safetensors(folder, config, tensors):
    """As mlx-lm lays out 4 bits."""
    stored = {}
    for name, values in tensors.items():
        if values.dtype != np.uint8:
            stored[name] = values
            continue
        scales = np.full((len(values), values.shape[1] // GROUP_SIZE), STEP)
        packed = (values[:, ::2] | values[:, 1::2] << 4).view(np.uint32)
        module = name.removesuffix(".weight").replace(".mlp.", ".mlp.switch_mlp.")
        for part, rows in {"weight": packed, "scales": scales, "biases": -ZERO_CODE * scales}.items():
            stored[f"{module}.{part}"] = at_full_size(name, rows, config)
    save_file(stored, folder / "model.safetensors")
    return folder


def write_gguf(folder, config, tensors):
    """As Q4_0."""
    config = to_gguf.read_config(folder)
    writer = gguf.GGUFWriter(folder / "model.gguf", config["architecture"])
    to_gguf.write_config(writer, config)
    to_gguf.write_tokenizer(writer, folder, config, None)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE, LAYERS)
    for name, values in tensors.items():
        if values.dtype != np.uint8:
            writer.add_tensor(names.get_name(name, [".weight"]), values)
            continue
        low, high = np.hsplit(values.reshape(-1, GROUP_SIZE), 2)
        blocks = np.hstack([np.full((len(low), 1), STEP).view(np.uint8), low | high << 4])
        writer.add_tensor(
            names.get_name(name.replace(".mlp.", ".mlp.experts."), [".weight"]),
            at_full_size(name, blocks.reshape(len(values), -1), config),
            raw_dtype=gguf.GGMLQuantizationType.Q4_0,
        )
    to_gguf.save(writer)
    return folder / "model.gguf"


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    # pytest would keep these gigabytes for several runs.
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("write", [write_safetensors, write_gguf])
@pytest.mark.slow
def test_qwen3_30b_cut_to_two_layers_matches_transformers(write, dense_twin, folder):
    config, twin, tensors = dense_twin
    (folder / "config.json").write_text(json.dumps(config))
    tiny.write_tokenizer(folder)
    prompt = tiny.random_tokens(0, 24)
    with engine_on("metal" if ON_MAC else "cpu", write(folder, config, tensors)) as engine:
        [outputs] = generate(engine, [Request(prompt, 3, logprobs=0, prompt_logprobs=0)])
    tokens = [*prompt, *(output.token for output in outputs)]
    expected = tiny.reference_logprobs(twin, tokens[:-1])[range(len(tokens) - 1), tokens[1:]]
    reported = [logprob.value for logprob in (*outputs[0].prompt_logprobs, *(o.logprob for o in outputs))]
    # The CPU kernels round the activations of quantised layers.
    assert abs(expected - math.log(VOCABULARY_COPIES) - reported).mean() < 0.1
