"""The files beside tokenizer.json, against transformers, and the tokens that end a turn."""

import json

import pytest
import transformers
from tokenizers import Tokenizer

from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.checkpoint.text.assets import read_text_assets
from mlxserve.core.errors import UserError
from tests import tiny
from tests.checkpoint.gguf import support as gguf_files
from tests.support import third_party_data

TEXT = "a <|im_start|> b <think> c<tool>d <|user|> [X] <pad> <s> e</s>"
CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture
def folder(tmp_path):
    tiny.write_tokenizer(tmp_path)
    tiny.edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    (tmp_path / "config.json").write_text(json.dumps({"vocab_size": tiny.VOCAB_SIZE}))
    return tmp_path


def entry(content, special, **flags):
    return {
        "content": content,
        "special": special,
        "normalized": False,
        "lstrip": False,
        "rstrip": False,
    } | flags


def listing(*entries):
    return {"added_tokens_decoder": dict(entries)}


FILES = {
    "only in the config": {
        "tokenizer_config.json": listing(("262", entry("<|user|>", True)), ("261", entry("<tool>", False)))
    },
    "other flags in the config": {
        "tokenizer_config.json": listing(
            ("257", entry("<|im_start|>", True, rstrip=True)), ("259", entry("<think>", True, lstrip=True))
        )
    },
    "added_tokens.json": {
        "added_tokens.json": {"[X]": 262, "<tool>": 261},
        "tokenizer_config.json": {"additional_special_tokens": ["[X]"]},
    },
    "added_tokens.json beside a list": {
        "added_tokens.json": {"[X]": 261},
        "tokenizer_config.json": listing(("261", entry("<tool>", True))),
    },
    "named tokens": {
        "tokenizer_config.json": {"pad_token": "<pad>", "bos_token": "<s>", "extra_special_tokens": ["[X]"]}
    },
    "special_tokens_map.json": {"special_tokens_map.json": {"eos_token": {"content": "</s>"}}},
    "add_bos_token and add_eos_token": {
        "tokenizer_config.json": {"bos_token": "<|endoftext|>", "add_bos_token": True, "add_eos_token": True}
    },
}


@pytest.mark.parametrize("files", FILES.values(), ids=FILES)
def test_tokens_are_those_of_transformers(folder, files):
    for name, values in files.items():
        if not (folder / name).exists():
            (folder / name).write_text("{}")
        tiny.edit_json(folder / name, **values)
    text, reference = read_text_assets(folder), transformers.AutoTokenizer.from_pretrained(folder)
    tokens = text.tokenizer.encode(TEXT).ids
    assert tokens == reference.encode(TEXT)
    assert text.tokenizer.decode(tokens) == reference.decode(tokens, skip_special_tokens=True)
    assert text.special_tokens == reference.special_tokens_map
    assert not text.add_bos_token


@pytest.mark.parametrize(
    "values",
    [{"split_special_tokens": True}, {"added_tokens_decoder": []}, listing(("3", {"content": 3}))],
)
def test_what_cannot_be_read_is_refused_by_name(folder, values):
    tiny.edit_json(folder / "tokenizer_config.json", **values)
    with pytest.raises(UserError, match=next(iter(values))):
        read_text_assets(folder)


def test_an_added_token_that_the_model_has_no_row_for_is_text(folder):
    """Gemma 3 1B's tokenizer has an image token one past its embedding."""
    tiny.edit_json(folder / "config.json", vocab_size=tiny.TOKENS - 1)
    text = read_text_assets(folder)
    assert text.vocab_size == tiny.TOKENS - 1
    assert [len(text.tokenizer.encode(tag).ids) for tag in tiny.ADDED] == [1, len("</think>")]
    tiny.edit_json(folder / "config.json", vocab_size=257)  # the template's own tokens cannot be spared
    assert read_text_assets(folder).vocab_size == tiny.TOKENS


@pytest.mark.parametrize("as_files", [False, True])
@pytest.mark.parametrize("tools", [None, [{"type": "function", "function": {"name": "f"}}]])
def test_the_template_for_tools_is_chosen_as_in_transformers(folder, as_files, tools):
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    reference.chat_template = {
        "default": "\n  plain {{ messages[0].content }}\n  ",
        "tool_use": "{% macro name(tool) %}{{ tool.function.name }}{% endmacro %}\n{{ name(tools[0]) }}!\n",
    }
    reference.save_pretrained(folder, save_jinja_files=as_files)
    expected = reference.apply_chat_template(CHAT, tools, tokenize=False)
    ours = read_text_assets(folder).chat_template
    assert reference.apply_chat_template(CHAT, tools, chat_template=ours, tokenize=False) == expected


def template_ending_with(marker):
    return (
        "{% for m in messages %}{% generation %}<|user|>{{ m.content }}{% endgeneration %}\n"
        f"{marker}{{% endfor %}}<|endoftext|>"
    )


@pytest.mark.parametrize("marker", ["<|im_end|>", "<|end|>", "<|END_OF_TURN_TOKEN|>", "[|endofturn|]"])
def test_the_token_that_ends_the_templates_turn_stops_a_reply_in_either_format(folder, marker):
    template = template_ending_with(marker)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([marker, "<|user|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    tiny.edit_json(folder / "tokenizer_config.json", eos_token="<|endoftext|>", chat_template=template)
    tokens = list(dict.fromkeys([*gguf_files.TOKENS, marker, "<|user|>"]))
    types = [*map(int, gguf_files.TYPES), 3, 3][: len(tokens)]
    metadata = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.eos_token_id": tokens.index("<|endoftext|>"),
        "tokenizer.chat_template": template,
    }
    for text in (
        read_text_assets(folder),
        open_checkpoint(gguf_files.write(folder / "m.gguf", metadata)).text,
    ):
        stops = set(map(text.tokenizer.id_to_token, text.stop_token_ids))
        assert stops - {"<|im_end|>"} | {marker} == {marker, "<|user|>", "<|endoftext|>"}
        assert marker in stops


@pytest.mark.parametrize(
    ("name", "markers", "expected"),
    [
        ("gpt-oss", "<|end|> <|return|> <|call|> <|start|>", "<|return|> <|call|>"),
        ("glm-4.7-flash", "<|user|> <|observation|> <|assistant|>", "<|user|> <|observation|>"),
        ("mistral-nemo", "</s> [INST] [/INST]", "</s>"),
    ],
)
def test_a_real_template_ends_a_turn_only_where_its_maker_says(folder, name, markers, expected):
    config = {
        "chat_template": third_party_data(f"templates/{name}.jinja").read_text(),
        "extra_special_tokens": markers.split(),
        "eos_token": markers.split()[0] if name == "mistral-nemo" else None,
    }
    tiny.edit_json(folder / "tokenizer_config.json", **config)
    text = read_text_assets(folder)
    assert set(map(text.tokenizer.id_to_token, text.stop_token_ids)) == set(expected.split())
