"""Folders as people really have them, intact and damaged."""

import json
import random
import shutil

import pytest
from safetensors.torch import load_file, save_file

from mlxserve.checkpoint.families import parse_config
from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.errors import UserError
from mlxserve.core.request import Sampling
from tests import tiny
from tests.support import third_party_data

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1234\n"


@pytest.fixture
def folder(tmp_path, tiny_qwen3):
    return shutil.copytree(tiny_qwen3, tmp_path / "mon modèle")


def first_shard(folder):
    return min(folder.glob("*.safetensors"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows(folder, tiny_qwen3, encoding):
    for path in folder.glob("*.json"):
        path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    saved, clean = open_checkpoint(folder), open_checkpoint(tiny_qwen3)
    assert (saved.config, saved.tensors.keys()) == (clean.config, clean.tensors.keys())
    assert saved.text.tokenizer.to_str() == clean.text.tokenizer.to_str()
    assert saved.text.chat_template == tiny.TEMPLATE


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-10], "cut short"),
        (lambda data: data[:20], "damaged"),
        (lambda data: b"", "is empty"),
        (lambda data: LFS_POINTER, "git lfs pull"),
        (lambda data: b"<!DOCTYPE html><html>Sign in</html>", "HTML page"),
        (lambda data: b"\xff" * 8 + data[8:], "damaged"),
    ],
)
def test_a_damaged_shard(folder, damage, words):
    shard = first_shard(folder)
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(UserError, match=f"{shard.name}.*{words}"):
        open_checkpoint(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model-00002-*"])
def test_a_missing_file(folder, name):
    (path,) = folder.glob(name)
    path.unlink()
    with pytest.raises(UserError, match=f"{path.name} is missing"):
        open_checkpoint(folder)


def test_no_corrupt_header_escapes_as_a_crash(folder):
    shard, rng, refused = first_shard(folder), random.Random(0), 0
    data = shard.read_bytes()
    for _ in range(200):
        corrupt = bytearray(data)
        corrupt[rng.randrange(8 + int.from_bytes(data[:8], "little"))] = rng.choice(b'0129[]{}",:-e\xff')
        shard.write_bytes(corrupt)
        try:
            open_checkpoint(folder)
        except UserError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"use_sliding_window": True}, "sliding-window"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_scaling": {"type": "yarn"}}, "factor is missing"),
        ({"rope_scaling": "yarn"}, "should be an object"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq quantisation"),
        ({"quantization": {"mode": "mxfp8"}}, "mxfp8 quantisation"),
        ({"hidden_size": "128"}, "hidden_size is '128'"),
        ({"max_position_embeddings": None}, "max_position_embeddings is missing"),
        ({"num_key_value_heads": 3}, "a divisor"),
        ({"vocab_size": 100}, "the tokenizer has 261 tokens"),
    ],
)
def test_a_config_that_we_cannot_honour(folder, changes, words):
    tiny.edit_json(folder / "config.json", **changes)
    with pytest.raises(UserError, match=words):
        open_checkpoint(folder)


def test_defaults_and_stop_tokens_come_from_every_file(folder):
    generation = {
        "eos_token_id": [256],
        "temperature": 0.6,
        "top_k": 20,
        "top_p": 0.95,
        "repetition_penalty": 1.05,
    }
    (folder / "generation_config.json").write_text(json.dumps(generation))
    text = open_checkpoint(folder).text
    assert text.stop_token_ids == {256, tiny.IM_END}
    assert text.sampling == Sampling(temperature=0.6, top_k=20, top_p=0.95, repetition_penalty=1.05)


def test_a_real_qwen3_config():
    config = parse_config(json.loads(third_party_data("configs/Qwen3-0.6B.json").read_text()), "config")
    (attention,) = set(config.attentions)
    assert (config.hidden_size, attention.query_heads, attention.head_size) == (1024, 16, 128)
    assert (config.max_position_embeddings, config.kv_bytes_per_token(2)) == (40_960, 114_688)


def test_stop_ids_are_whole_numbers_within_the_vocabulary(folder):
    ids = [256.0, 7.5, True, -1, tiny.TOKENS, 999_999, float("inf"), float("nan"), "9"]
    tiny.edit_json(folder / "generation_config.json", eos_token_id=ids)
    stops = open_checkpoint(folder).text.stop_token_ids
    assert sorted(map(repr, stops)) == ["256", "258"]


@pytest.mark.parametrize("prefix", ["", "model."], ids=["as Qwen saves it", "as mlx-community does"])
def test_only_a_model_for_vectors_needs_no_output_head(folder, prefix):
    tensors = {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}
    del tensors["lm_head.weight"]
    save_file(
        {prefix + name.removeprefix("model."): each for name, each in tensors.items()},
        folder / "model.safetensors",
    )
    if prefix:
        assert not open_checkpoint(folder).config.tie_word_embeddings
        folder = folder.rename(folder.with_name("Qwen3-Embedding-8B-4bit"))
    checkpoint = open_checkpoint(folder)
    assert checkpoint.tensors.keys() == tensors.keys()
    assert checkpoint.config.tie_word_embeddings
    assert not checkpoint.text.generates
