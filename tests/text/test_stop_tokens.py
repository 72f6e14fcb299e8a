"""A reply ends with its turn, even where a conversion has lost the list of stop tokens."""

import json

import pytest

from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.checkpoint.text.assets import read_text_assets
from tests.checkpoint.gguf.support import IDS, write
from tests.text.families import codec_of


@pytest.mark.parametrize(
    ("family", "ends"),
    [
        ("gemma4", {"<turn|>", "<|tool_response>"}),
        ("glm-4.7-flash", {"<|user|>", "<|observation|>"}),
        ("gpt-oss", {"<|return|>", "<|call|>"}),
        ("llama", {"<|eot_id|>"}),
        ("qwen3", {"<|im_end|>"}),
        ("mistral-nemo", set()),
    ],
)
def test_the_tokens_that_end_the_templates_turn_stop_a_reply(tmp_path, family, ends):
    assets = codec_of(family).assets
    assets.tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text(assets.chat_template, encoding="utf-8")
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": 1}))
    assert read_text_assets(tmp_path).stop_token_ids == {1, *map(assets.tokenizer.token_to_id, ends)}


def test_ollamas_list_of_stop_tokens(tmp_path):
    plain = open_checkpoint(write(tmp_path / "plain.gguf", {})).text.stop_token_ids
    listed = write(tmp_path / "listed.gguf", {"tokenizer.ggml.eos_token_ids": [IDS["ab"], -1, 10**6]})
    assert open_checkpoint(listed).text.stop_token_ids - plain == {IDS["ab"]}
