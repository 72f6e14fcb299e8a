"""The same weights give the same model, whichever converter wrote them and with whichever options."""

import gguf
import numpy as np
import pytest
import torch

from mlxserve.catalog.examine import examine
from mlxserve.catalog.local import LocalModel
from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.errors import UserError
from mlxserve.core.request import Request
from mlxserve.text.codec import TextCodec
from tests import llama_cpp, tiny, to_gguf
from tests.runtime.support import engine_on, generate
from tests.weights.gguf.support import MOE, rewrite
from tests.weights.test_layout import MODELS as HYBRIDS
from tests.weights.test_layout import errors

NVFP4 = gguf.GGMLQuantizationType.NVFP4
MODELS = HYBRIDS | {
    "llama": {"model_type": "llama", "attention_bias": True},
    "qwen3moe": MOE | {"moe_intermediate_size": 64},
}
TEXT = "The state remembers this sentence."


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Each model as llama.cpp's converter writes it by default."""
    paths = {}
    for name, options in MODELS.items():
        folder = tiny.write_model(tmp_path_factory.mktemp(name), **options | {"dtype": torch.float32})
        paths[name] = to_gguf.convert(folder, folder / "plain.gguf", "F32")
    return paths


def logprobs(path):
    with engine_on("mlx", path) as engine:
        [[output]] = generate(engine, [Request(tiny.random_tokens(0, 12), 1, prompt_logprobs=0)])
    return [logprob.value for logprob in output.prompt_logprobs]


def as_ollama_publishes(source, out, arch, **settings):
    """Follows ollama/convert/convert_qwen3next.go as it was when Ollama's library got these models."""

    def change(tensors):
        tensors = {name.replace("ssm_dt.bias", "ssm_dt"): values for name, values in tensors.items()}
        others = ("v.blk.0.attn_q.weight", "v.merger.linear_fc1.weight", "mm.0.weight", "mtp.fc.weight")
        return tensors | dict.fromkeys(others if arch != "qwen3next" else (), np.ones((8, 32), np.float16))

    keys = {"attention.head_count_kv": [0, 2, 0]}
    if arch != "qwen3next":
        keys |= {
            "rope.dimension_sections": [4, 2, 2],
            "rope.mrope_interleaved": True,
            "vision.block_count": 1,
        }
        keys |= {"ssm.v_head_reordered": True}
    if arch == "qwen35moe":
        keys["feed_forward_length"] = 0
    return rewrite(source, out, change, {f"{arch}.{key}": value for key, value in keys.items()} | settings)


@pytest.mark.parametrize(("name", "arch"), [("dense", "qwen35"), ("moe", "qwen35moe"), ("next", "qwen3next")])
def test_ollamas_published_hybrids(plain, name, arch, tmp_path):
    blob = as_ollama_publishes(plain[name], tmp_path / "sha256-0a1b", arch)
    assert examine(LocalModel(name, "ollama", "gguf", blob, 1)).problem is None
    assert logprobs(blob) == logprobs(plain[name])


def test_a_qwen3_next_that_ollama_imported_as_qwen3_5_keeps_its_order_of_heads(plain, tmp_path):
    blob = rewrite(plain["next"], tmp_path / "blob", dict, architecture="qwen35moe")
    assert logprobs(blob) == logprobs(plain["next"])


@pytest.mark.parametrize("block_count", [3, 4])
def test_a_predicting_layer_that_is_counted_but_absent(plain, block_count, tmp_path):
    settings = {"qwen35.block_count": block_count, "qwen35.nextn_predict_layers": 1}
    blob = rewrite(plain["dense"], tmp_path / "blob", dict, settings)
    assert open_checkpoint(blob).config == open_checkpoint(plain["dense"]).config


def test_a_blob_without_a_chat_template_names_the_remedy(plain, tmp_path):
    blob = as_ollama_publishes(
        plain["dense"], tmp_path / "blob", "qwen35", **{"tokenizer.chat_template": None}
    )
    with pytest.raises(UserError, match="--chat-template"):
        TextCodec(open_checkpoint(blob).text).prompt(None)


def fuse_qkv(tensors):
    for query in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(query.replace("attn_q", f"attn_{letter}")) for letter in "qkv"]
        tensors[query.replace("attn_q", "attn_qkv")] = np.concatenate(parts)
    return tensors


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen3moe", "dense"])
def test_queries_keys_and_values_in_one_tensor(plain, name, tmp_path):
    path = rewrite(plain[name], tmp_path / "fused.gguf", fuse_qkv)
    assert logprobs(path) == logprobs(plain[name])
    # Only recent versions of llama.cpp read a hybrid model so.
    prompt, expected = llama_cpp.next_logprobs(plain[name] if name in HYBRIDS else path, TEXT, tmp_path)
    assert np.median(errors(path, [expected], prompt)) < 0.02


def nvfp4_with_scales(tensors, apart):
    """Random NVFP4 matrices in the MLPs, with scales as NVIDIA's have, or the floats that those stand for."""
    rng = np.random.default_rng(0)
    for name in [name for name in tensors if ".ffn_" in name and "norm" not in name and "inp" not in name]:
        *experts, outputs, inputs = tensors[name].shape
        blocks = rng.integers(0, 256, (*experts, outputs, inputs // 64, 36), np.uint8)
        blocks[..., :4] = rng.integers(0x60, 0x68, blocks[..., :4].shape)  # each block's own scales
        blocks = blocks.reshape(*experts, outputs, -1)
        values = gguf.quants.dequantize(blocks, NVFP4)
        scales = (rng.uniform(0.3, 1.5, experts or 1) * inputs**-0.5 / values.std()).astype(np.float32)
        tensors[name] = (values * scales[:, None, None]).reshape(values.shape)
        if apart:
            tensors[name] = blocks, NVFP4
            tensors[name.replace("weight", "scale")] = scales
            tensors[name.replace("weight", "input_scale")] = np.full_like(scales, 7)
    return tensors


@pytest.mark.parametrize("name", ["llama", "qwen3moe"])
def test_nvfp4_with_a_scale_for_each_matrix(plain, name, tmp_path):
    path = rewrite(plain[name], tmp_path / "nvfp4.gguf", lambda tensors: nvfp4_with_scales(tensors, True))
    floats = rewrite(plain[name], tmp_path / "floats.gguf", lambda tensors: nvfp4_with_scales(tensors, False))
    # NVFP4 is held in 6 bits, and llama.cpp rounds its activations.
    assert np.median(abs(np.subtract(logprobs(path), logprobs(floats)))) < 0.1
    prompt, expected = llama_cpp.next_logprobs(path, TEXT, tmp_path)
    assert np.median(errors(path, [expected], prompt)) < 0.15
