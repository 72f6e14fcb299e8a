"""What cannot run is refused from its config or its header, before any weight is downloaded."""

import json
import os

import numpy as np
import pytest

from mlxserve.checkpoint.compat.config import CompatConfig, parse_any_config
from mlxserve.checkpoint.gguf import read_header
from mlxserve.core.errors import UserError
from mlxserve.sizing.preflight import read_headers, refuse_unrunnable
from tests.checkpoint.gguf.support import write
from tests.support import third_party_data

PACKED = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
AFFINE = {"bits": 4, "group_size": 64}


def real(name):
    return json.loads(third_party_data(f"configs/{name}.json").read_text())


def refusal(folder, values, files=()):
    (folder / "config.json").write_text(json.dumps(values))
    with pytest.raises(UserError) as caught:
        refuse_unrunnable(folder, "some/model", files)
    assert str(caught.value).startswith("some/model/config.json")
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "scheme", "words"),
    [
        ("Qwen3.6-35B-A3B-NVFP4", None, "modelopt (MIXED_PRECISION) quantisation"),
        ("Qwen3-8B", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt (NVFP4)"),
        ("Qwen3-8B", {"quant_algo": "FP8"}, "modelopt (FP8)"),
        ("Qwen3-8B", PACKED, "compressed-tensors (pack-quantized)"),
        ("Qwen3-8B", {"quant_method": "fp8"}, "fp8 quantisation of a qwen3 model"),
        ("Qwen3-8B", {"quant_method": "gptq", "bits": 4}, "gptq quantisation"),
        ("Qwen3-8B", {"quant_method": "awq", "bits": 4, "version": "gemv"}, "other than 4-bit GEMM"),
        ("Qwen3-30B-A3B", {"quant_method": "awq", "bits": 4}, "awq quantisation of a model with experts"),
        ("Qwen3-30B-A3B", {"quant_method": "mxfp4"}, "mxfp4 quantisation"),
        ("Qwen3-VL-8B", {"quant_method": "fp8"}, "fp8 quantisation"),
        ("GLM-4.7-Flash", PACKED | {"format": "float-quantized"}, "(float-quantized)"),
    ],
)
def test_a_quantisation_that_neither_runner_reads(tmp_path, name, scheme, words):
    message = refusal(tmp_path, real(name) | ({"quantization_config": scheme} if scheme else {}))
    assert words in message
    assert "an mlx-community conversion" in message
    with pytest.raises(UserError, match="quantisation"):
        read_headers(tmp_path)


@pytest.mark.parametrize("name", ["Qwen3-8B", "gemma-3-1b"])
@pytest.mark.parametrize("scheme", [{"bits": 7}, AFFINE | {"lm_head": {"bits": 4, "group_size": 48}}])
def test_a_format_that_mlx_lacks(tmp_path, name, scheme):
    assert "quantisation in groups of" in refusal(tmp_path, real(name) | {"quantization": scheme})


def test_a_quantisation_that_only_the_language_models_config_names(tmp_path):
    values = real("Qwen3.5-27B")
    values["text_config"]["quantization_config"] = PACKED
    assert "compressed-tensors" in refusal(tmp_path, values)


def test_modelopt_that_only_a_file_of_its_own_names(tmp_path):
    assert "modelopt" in refusal(tmp_path, real("Qwen3-8B"), ["config.json", "hf_quant_config.json"])
    (tmp_path / "config.json").write_text(json.dumps(real("Qwen3-8B") | {"quantization": AFFINE}))
    refuse_unrunnable(tmp_path, "some/model", ["config.json", "hf_quant_config.json"])


def test_a_compat_model_that_cannot_be_built(tmp_path):
    values = real("Qwen3-VL-8B") | {"model_type": "qwen2_vl"}
    (tmp_path / "config.json").write_text(json.dumps(values))
    refuse_unrunnable(tmp_path, "some/model")
    del values["text_config"]["intermediate_size"]
    assert "cannot build this model" in refusal(tmp_path, values)


def test_keys_at_the_top_reach_the_language_model_but_do_not_overrule_it():
    values = real("Qwen3-VL-8B") | {"model_type": "qwen2_vl", "hidden_size": 7}
    config = parse_any_config(values, "config.json")
    assert isinstance(config, CompatConfig)
    inner = config.values["text_config"]
    assert (inner["tie_word_embeddings"], inner["hidden_size"]) == (False, 4096)


def test_weights_without_a_tokenizer_are_not_planned(tiny_qwen3, tmp_path):
    for path in tiny_qwen3.iterdir():
        if path.name != "tokenizer.json":
            (tmp_path / path.name).symlink_to(path)
    with pytest.raises(UserError, match=r"tokenizer\.json is missing"):
        read_headers(tmp_path)


def with_holes_for_weights(path):
    header = read_header(path)
    os.truncate(path, header.data_offset_bytes)
    os.truncate(path, header.file_bytes)
    return path


def test_a_gguf_header_is_enough_to_accept_a_model(tmp_path):
    path = write(tmp_path / "model.gguf", tensors={"rope_freqs.weight": np.ones(4, np.float32)})
    refuse_unrunnable(with_holes_for_weights(path), "some/model")
    assert read_headers(path)[0].model_type == "llama"


@pytest.mark.parametrize(
    ("metadata", "tensors", "words"),
    [
        ({"tokenizer.ggml.pre": "jais"}, {}, "the pre-tokenizer 'jais'"),
        ({"tokenizer.ggml.model": "bert"}, {}, "the tokenizer 'bert'"),
        ({"llama.expert_count": 8}, {}, "a llama model with experts"),
        ({}, {"blk.0.attn_sinks.weight": np.ones(4, np.float32)}, "a llama model with the tensor"),
    ],
)
def test_a_gguf_header_is_enough_to_refuse_one(tmp_path, metadata, tensors, words):
    path = with_holes_for_weights(write(tmp_path / "model.gguf", metadata, tensors))
    with pytest.raises(UserError, match=f"^some/model/model.gguf: {words}"):
        refuse_unrunnable(path, "some/model")
    with pytest.raises(UserError, match=words):
        read_headers(path)
