"""The metadata with which llama.cpp changes a prompt or a reply."""

import pytest

from mlxserve.checkpoint.opening import open_checkpoint
from tests.checkpoint.gguf.support import IDS, refusal, write


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({}, False),
        ({"tokenizer.ggml.add_bos_token": True}, True),
        ({"tokenizer.ggml.pre": "llama-bpe"}, True),
        ({"tokenizer.ggml.pre": "llama-bpe", "tokenizer.ggml.add_bos_token": False}, False),
    ],
)
def test_whether_a_chat_needs_a_bos(tmp_path, metadata, expected):
    metadata = metadata | {"tokenizer.ggml.bos_token_id": IDS["<|endoftext|>"]}
    assert open_checkpoint(write(tmp_path / "m.gguf", metadata)).text.add_bos_token is expected


def test_suppressed_tokens_and_a_template_for_tools(tmp_path):
    metadata = {
        "tokenizer.ggml.suppress_tokens": [7, 99_999],
        "tokenizer.chat_template": "plain",
        "tokenizer.chat_template.tool_use": "for tools",
    }
    text = open_checkpoint(write(tmp_path / "m.gguf", metadata)).text
    assert text.token_rules.banned == ((7,),)
    assert text.chat_template.startswith("{% if tools %}")


@pytest.mark.parametrize(
    ("last_n", "expected"), [(None, (1.5, 64)), (8, (1.5, 8)), (-1, (1.5, 0)), (0, (1, 0))]
)
def test_the_repetition_penalty_has_llama_cpps_window(tmp_path, last_n, expected):
    metadata = {"general.sampling.penalty_repeat": 1.5, "general.sampling.penalty_last_n": last_n}
    sampling = open_checkpoint(write(tmp_path / "m.gguf", metadata)).text.sampling
    assert (sampling.repetition_penalty, sampling.repetition_window) == expected


@pytest.mark.parametrize(
    ("name", "value"), [("mirostat", 2), ("xtc_probability", 0.5), ("sequence", "top_k")]
)
def test_a_sampler_that_we_lack_is_refused_by_name(tmp_path, name, value):
    key = f"general.sampling.{name}"
    assert f"{key} = " in refusal(write(tmp_path / "m.gguf", {key: value}))


def test_granite_without_rope_is_refused(tmp_path):
    path = write(tmp_path / "m.gguf", {"granitemoe.rope.scaling.finetuned": False}, arch="granitemoe")
    assert "without RoPE" in refusal(path)
