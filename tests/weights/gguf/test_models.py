"""The whole engine on GGUF files, against transformers."""

import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers

from mlxserve.core.request import Request, Sampling
from tests import llama_cpp, tiny, to_gguf
from tests.product.support import running
from tests.runtime.paged.test_parity import LLAMA3_ROPE, check, request
from tests.runtime.support import IMPLEMENTATIONS, engine_on, generate
from tests.support import SMOLLM_135M, hub_model
from tests.weights.gguf.support import GRANITE, MOE, decoded_tensors, rewrite

ARCHITECTURES = {
    "llama-biases": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "llama3-rope": {"model_type": "llama", "rope": LLAMA3_ROPE},
    "qwen2": {"model_type": "qwen2"},
    "qwen3-tied": {"tie_word_embeddings": True},
    "qwen3-yarn": {"rope": tiny.YARN, "max_position_embeddings": 256},
    "qwen3moe": MOE,
    "granitemoe": GRANITE,
}
# A type that each file must hold.
QUANTISATIONS = {"Q8_0": "Q8_0", "Q4_0": "Q4_0", "Q4_K_M": "Q4_K", "Q5_K_M": "Q5_K", "Q6_K": "Q6_K"}
QUANTISATIONS |= {"Q3_K_M": "Q3_K", "IQ4_XS": "IQ4_XS"}
# Where a Mac falls back to converting them, the bound on the median error of the top logprob.
REQUANTISED = {"Q6_K": 0.15, "Q3_K_M": 0.3, "IQ4_XS": 0.3}
PROMPTS = [tiny.random_tokens(seed, 8 + seed) for seed in range(40)]


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_float32_files_equal_transformers(implementation, architecture, tmp_path):
    folder = tiny.write_model(tmp_path / "source", **ARCHITECTURES[architecture])
    with engine_on(implementation, to_gguf.convert(folder, tmp_path / "model.gguf", "F32")) as engine:
        check(engine, folder, request(tiny.random_tokens(0, 90), 4, prompt_logprobs=1))


def test_gate_and_up_experts_in_one_tensor(tmp_path):
    def join(tensors):
        for layer in range(2):
            halves = [tensors.pop(f"blk.{layer}.ffn_{half}_exps.weight") for half in ("gate", "up")]
            tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = np.concatenate(halves, axis=1)
        return tensors

    folder = tiny.write_model(tmp_path / "source", **MOE)
    path = rewrite(to_gguf.convert(folder, tmp_path / "apart.gguf", "F32"), tmp_path / "joined.gguf", join)
    with engine_on("mlx", path) as engine:
        check(engine, folder, request(tiny.random_tokens(0, 30), 4))


def test_a_file_split_by_llama_cpp(tmp_path):
    folder = tiny.write_model(tmp_path / "source", **MOE)
    parts = llama_cpp.split(to_gguf.convert(folder, tmp_path / "whole.gguf", "F32"), tmp_path / "model", 10)
    assert len(parts) == 3
    with engine_on("mlx", parts[0]) as engine:
        check(engine, folder, request(tiny.random_tokens(0, 30), 4))


@pytest.fixture(scope="module")
def wide_moe(tmp_path_factory):
    """K-quants need widths that are multiples of 256. Attention scores have a deviation of 1, router logits
    of 2, and output logits of 4."""
    widths = {"hidden_size": 256, "moe_intermediate_size": 256, "head_dim": 128}
    folder = tiny.write_model(tmp_path_factory.mktemp("wide"), dtype=torch.float32, **MOE | widths)
    gains = {"model.norm.weight": 4 / 3, "norm.weight": 1 / 1.2, "mlp.gate.weight": 2, "": 1}
    tiny.edit_weights(folder, lambda name, old: old * next(gains[end] for end in gains if name.endswith(end)))
    return folder, to_gguf.convert(folder, tmp_path_factory.mktemp("floats") / "model.gguf", "F32")


@pytest.fixture(scope="module", params=QUANTISATIONS)
def quantised(request, wide_moe, tmp_path_factory):
    """The file, transformers' logprobs after each prompt on its dequantised weights, and its type."""
    (source, floats), work = wide_moe, tmp_path_factory.mktemp(request.param)
    main_type = QUANTISATIONS[request.param]
    path = llama_cpp.quantize(floats, work / "model.gguf", request.param)
    assert main_type in {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    decoded, names = decoded_tensors(path), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE, 2)

    def dequantised(name, _):
        block, _, expert = name.partition(".experts.")
        index, _, projection = expert.partition(".")
        values = decoded[names.get_name(f"{block}.experts.{projection}" if expert else name, [".weight"])]
        return torch.tensor(values[int(index)] if expert else values)

    tiny.edit_weights(shutil.copytree(source, work / "dequantised"), dequantised)
    model = transformers.AutoModelForCausalLM.from_pretrained(work / "dequantised", dtype=torch.float32)
    longest = max(map(len, PROMPTS))
    with torch.no_grad():
        logits = model(torch.tensor([prompt + (0,) * (longest - len(prompt)) for prompt in PROMPTS])).logits
    last_rows = torch.stack([rows[len(prompt) - 1] for rows, prompt in zip(logits, PROMPTS, strict=True)])
    return path, last_rows.log_softmax(-1).numpy(), request.param


@pytest.mark.slow
@pytest.mark.parametrize(
    "implementation",
    [
        pytest.param("mlx", marks=pytest.mark.slow),
        pytest.param("metal", marks=[pytest.mark.slow, pytest.mark.metal]),
        *IMPLEMENTATIONS[2:],
    ],
)
def test_quantised_moe_matches_transformers_on_the_dequantised_weights(implementation, quantised):
    path, expected, kind = quantised
    # MLX's own quantised products are slow on a CPU, and so is the emulator.
    in_full = implementation == "cpu" or (implementation == "mlx" and kind in REQUANTISED)
    prompts, dtype = (PROMPTS, "auto") if in_full else (PROMPTS[:3], "float32")
    with engine_on(implementation, path, max_step_tokens=16, dtype=dtype) as engine:
        results = generate(
            engine, [Request(each, 1, Sampling(temperature=0), logprobs=0) for each in prompts]
        )
    errors = [abs(top.logprob.value - expected[index, top.token]) for index, [top] in enumerate(results)]
    print(f"{kind} on {implementation}: median error {np.median(errors):.3f} over {len(prompts)} prompts")
    # The CPU kernels round their inputs to 8 bits, and get llama.cpp's own error as their bound.
    bounds = {"mlx": REQUANTISED.get(kind, 0.15), "metal": 0.002, "cpu": 0.11}
    assert np.median(errors) < bounds[implementation]


@pytest.mark.slow
def test_smollm2_chats_from_q4_k_m(tmp_path):
    floats = to_gguf.convert(hub_model(SMOLLM_135M), tmp_path / "f16.gguf")
    path = llama_cpp.quantize(floats, tmp_path / "smollm2.gguf", "Q4_K_M")
    with running(tmp_path, "serve", path) as server:
        [choice] = server.chat("What is the capital of France?", temperature=0, max_tokens=100).choices
        assert "Q6_K, Q8_0 as in the file" in server.log
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"
