"""Every layout in which a hybrid model is published gives the same model."""

import json
import shutil

import gguf
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mlxserve.checkpoint.families import parse_config
from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.errors import UserError
from mlxserve.core.request import Request
from tests import llama_cpp, tiny, to_gguf
from tests.runtime.support import IMPLEMENTATIONS, engine_on, generate
from tests.weights.gguf.support import rewrite

FASTEST = "cpu" if "cpu" in IMPLEMENTATIONS else "mlx"
PROMPT = tiny.random_tokens(0, 12)
# llama.cpp needs keys and values of one size, and attention at a fixed interval.
SHARED = {"linear_value_head_dim": 32, "dtype": torch.float32}
MODELS = {"dense": tiny.HYBRID | SHARED, "moe": tiny.HYBRID_MOE | SHARED, "next": tiny.NEXT | SHARED}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: tiny.write_model(tmp_path_factory.mktemp(name), **each) for name, each in MODELS.items()}


def errors(path, expected, prompt=PROMPT, implementation=FASTEST):
    """Of the likeliest tokens after each of the last positions, which `expected` has a row for."""
    with engine_on(implementation, path) as engine:
        [[output]] = generate(engine, [Request(prompt, 1, logprobs=5, prompt_logprobs=5)])
    rows = zip(expected, [*output.prompt_logprobs, output.logprob][-len(expected) :], strict=True)
    return [abs(value - row[token]) for row, logprob in rows for token, value in logprob.top]


def with_vision(source, folder):
    """As Qwen publishes Qwen3.5: the decoder beside a vision tower, and a layer that predicts further."""
    text = transformers.AutoModelForCausalLM.from_pretrained(source)
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 2}
    config = transformers.AutoConfig.for_model(
        text.config.model_type.removesuffix("_text"),
        text_config=text.config.to_dict(),
        vision_config=vision | {"out_hidden_size": 128, "num_position_embeddings": 4},
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model, model.lm_head = text.model, text.lm_head
    model.save_pretrained(folder, save_original_format=False)  # with all experts in one tensor
    tiny.write_tokenizer(folder)
    tensors = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.ones(128, 256)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert {name.split(".")[1] for name in tensors} >= {"visual", "language_model"}
    return folder


@pytest.mark.parametrize("name", ["dense", "moe"])
def test_the_text_part_of_a_model_that_also_sees(folders, name, tmp_path):
    folder = with_vision(folders[name], tmp_path)
    assert max(errors(folder, tiny.reference_logprobs(folders[name], PROMPT))) < 2e-3


@pytest.mark.parametrize("name", ["moe", "next"])
def test_what_mlx_lm_has_quantised_equals_mlx_lm(folders, name, tmp_path):
    source = with_vision(folders[name], tmp_path / "source") if name == "moe" else folders[name]
    if name == "next":  # mlx-lm reads these where Qwen's own config has them
        source = shutil.copytree(source, tmp_path / "source")
        old_style = {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "full_attention_interval": 2}
        tiny.edit_json(source / "config.json", **old_style)
    else:
        config = json.loads((source / "config.json").read_text())["text_config"]
        tiny.edit_json(source / "config.json", text_config=config | {"full_attention_interval": 2})
    mlx_lm.convert(str(source), str(tmp_path / "mlx"), quantize=True, q_bits=4, q_group_size=32)
    logits = mlx_lm.load(str(tmp_path / "mlx"))[0](mx.array([PROMPT]))[0]
    expected = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
    assert max(errors(tmp_path / "mlx", expected, implementation="mlx")) < 2e-3


@pytest.mark.parametrize("name", MODELS)
def test_gguf_equals_transformers(folders, name, tmp_path):
    path = to_gguf.convert(folders[name], tmp_path / "model.gguf", "F32")
    assert max(errors(path, tiny.reference_logprobs(folders[name], PROMPT))) < 2e-3


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("kind", "bound"), [("F32", 0.02), ("Q8_0", 0.3)])
def test_gguf_equals_llama_cpp(folders, name, kind, bound, tmp_path):
    """Both round activations for a quantised product, each in its own way."""
    path = to_gguf.convert(folders[name], tmp_path / "floats.gguf", "F32")
    if kind != "F32":
        path = llama_cpp.quantize(path, tmp_path / "model.gguf", kind)
    # Rounding may send a token to another expert, in either. A misread tensor would spoil every prompt.
    texts = ["The state remembers this sentence.", *["Hello there", "Other words"] * (kind != "F32")]
    answers = (llama_cpp.next_logprobs(path, text, tmp_path) for text in texts)
    assert any(np.median(errors(path, [logprobs], prompt)) < bound for prompt, logprobs in answers)


def test_a_gguf_layer_that_predicts_further_tokens_is_left_out(folders, tmp_path):
    def with_predictor(tensors):
        last = {name.replace("blk.1.", "blk.3."): each for name, each in tensors.items() if "blk.1." in name}
        return tensors | last | {"blk.3.nextn.eh_proj.weight": np.ones((128, 256), np.float32)}

    plain = to_gguf.convert(folders["dense"], tmp_path / "plain.gguf", "F32")
    settings = {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    path = rewrite(plain, tmp_path / "model.gguf", with_predictor, settings)
    assert gguf.GGUFReader(path).fields["qwen35.nextn_predict_layers"].contents() == 1
    assert open_checkpoint(path).config == open_checkpoint(plain).config
    assert max(errors(path, tiny.reference_logprobs(folders["dense"], PROMPT))) < 2e-3


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"layer_types": ["full_attention"] * 3}, "only one kind of layer"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "for each of the 3 layers"),
        ({"linear_num_value_heads": 5}, "sharing 2 key heads among 5"),
        ({"linear_conv_kernel_dim": 1}, "a convolution over 1"),
        ({"linear_key_head_dim": None}, "linear_key_head_dim"),
        ({"attn_output_gate": False}, "no output gate"),
        ({"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 2}}, "rotating 128 of"),
    ],
)
def test_a_config_that_the_decoder_cannot_follow_is_named(folders, change, complaint):
    values = json.loads((folders["dense"] / "config.json").read_text())
    with pytest.raises(UserError, match=complaint):
        parse_config(values | change, "config.json")
