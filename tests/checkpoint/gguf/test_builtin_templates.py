"""The chat templates for GGUF files that have none, against those of the models' makers."""

import itertools

import pytest

from mlxserve.checkpoint.gguf import read_header
from mlxserve.checkpoint.gguf.text_assets import read_text_assets
from mlxserve.checkpoint.text.chat_formats import CHAT_FORMATS
from mlxserve.text.codec import TextCodec
from mlxserve.text.prompt.template import Conversation
from mlxserve.text.tools import Tool
from tests.checkpoint.gguf.support import TOKENS, write
from tests.support import third_party_data

STRING = {"type": "string"}
PLACE = {"type": "object", "properties": {"lat": {"type": "number"}, "Name": STRING}, "required": ["lat"]}
TOOLS = [
    Tool("now", "", {"type": "object", "properties": {}}),
    Tool("bare", "Takes nothing.", {}),
    Tool(
        "weather",
        'Gets the "weather".\nIt is rarely wrong, même à Zürich.',
        {
            "type": "object",
            "required": ["city", "days"],
            "additionalProperties": False,
            "properties": {
                "city": STRING | {"description": "A city.", "default": "Oslo"},
                "unit": STRING | {"enum": ["C", "F"], "default": "C"},
                "days": {"type": "integer", "minimum": 1, "default": 3},
                "exact": {"type": "boolean", "default": False},
                "note": STRING | {"nullable": True},
                "tags": {"type": "array", "items": STRING | {"enum": ["a", "b"]}, "nullable": True},
                "grid": {"type": "array", "items": {"type": "array", "items": {"type": "integer"}}},
                "stops": {"type": "array", "description": "Places.", "items": PLACE},
                "rows": {"type": "array", "items": {"type": "object", "properties": {"a": STRING}}},
                "anything": {"type": "array"},
                "home": PLACE | {"description": "Where from."},
                "extra": {"type": "object", "additionalProperties": STRING},
            },
        },
    ),
]
UNIONS = Tool(
    "search",
    "Searches.",
    {
        "type": "object",
        "properties": {
            "limit": {"type": ["integer", "null"]},
            "after": {"anyOf": [STRING, {"type": "null"}], "default": None},
            "key": {"oneOf": [STRING | {"description": "A name.", "default": "a"}, PLACE], "default": "b"},
            "ids": {"type": "array", "items": {"type": ["string", "integer"]}},
        },
    },
)
ARGUMENTS = {
    "city": 'Zürich "Nord"',
    "days": 2,
    "exact": True,
    "Home": {"lat": 1.5, "b": None},
    "tags": ["a"],
}


def said(role, content, **others):
    return {"role": role, "content": content, **others}


def calls(*names, content="", **others):
    made = [
        {
            "id": name,
            "type": "function",
            "function": {"name": name, "arguments": {} if name == "now" else ARGUMENTS},
        }
        for name in names
    ]
    results = [said("tool", f'{{"{name}": "grå"}}\n', tool_call_id=name) for name in names]
    return [said("assistant", content, tool_calls=made, **others), *results]


SYSTEM, ASK, AGAIN = said("system", " Be brief.\n"), said("user", " Hello\n"), said("user", "And now?")
ANSWER = said("assistant", "\nIt rains. ", reasoning_content="\nLook outside.\n")
CHATS = [
    [ASK],
    [SYSTEM, ASK],
    [SYSTEM],
    [said("developer", "Be kind."), ASK, ANSWER, AGAIN],
    [ASK, AGAIN, ANSWER, ANSWER, SYSTEM, AGAIN],
    [ASK, said("assistant", "<think>\nHm.\n</think>\nYes."), AGAIN],
    [ASK, said("assistant", "<|channel>thought\nHm.<channel|>Yes.")],
    [ASK, ANSWER],
    [ASK, calls("weather")[0]],
    [ASK, ANSWER, calls("now")[1]],
    [SYSTEM, ASK, *calls("weather", reasoning_content="I need data.")],
    [ASK, *calls("now", "weather", content="One moment.", reasoning_content="Both.")],
    [ASK, *calls("now", content="First this."), *calls("weather", reasoning_content="Then that.")],
    [ASK, *calls("now", reasoning_content="The time."), ANSWER, AGAIN, *calls("weather"), AGAIN],
]
VARIABLES = [
    {},
    {"enable_thinking": False},
    {"enable_thinking": True, "reasoning_effort": "high"},
    {"reasoning_effort": "low", "clear_thinking": False, "preserve_thinking": True, "model_identity": "Hal."},
]
EDGE = {"gemma4.embedding_length_per_layer_input": 256}


def assets_of(tmp_path, arch, others=None, markers_of=None):
    (known,) = (each for each in CHAT_FORMATS if (markers_of or arch) in each.architectures)
    tokens = list(dict.fromkeys([*TOKENS, *known.special_tokens]))
    bos = tokens.index("<bos>") if "<bos>" in tokens else None
    settings = {"tokens": tokens, "token_type": None, "bos_token_id": bos}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()} | (others or {})
    return read_text_assets(read_header(write(tmp_path / "model.gguf", metadata, arch=arch)))


@pytest.mark.parametrize(
    ("arch", "metadata", "makers"),
    [
        ("gemma3", {}, "gemma3"),
        ("gemma4", {}, "gemma4"),
        ("gemma4", EDGE, "gemma4-e2b"),
        ("gptoss", {}, "gpt-oss"),
        ("glm4moelite", {}, "glm-4.7-flash"),
    ],
)
def test_prompts_equal_the_makers(tmp_path, arch, metadata, makers):
    assets = assets_of(tmp_path, arch, metadata)
    ours = TextCodec(assets)
    theirs = TextCodec(assets, third_party_data(f"templates/{makers}.jinja").read_text("utf-8"))
    assert (ours.end_tokens, ours.knows_effort) == (theirs.end_tokens, theirs.knows_effort)
    # That copy of E2B's template is older, and writes a list of types as Python prints it.
    conversations = [Conversation([ASK], tools=TOOLS if metadata else [*TOOLS, UNIONS])]
    conversations += [
        Conversation(messages, variables, tools=tools)
        for messages, variables, tools in itertools.product(CHATS, VARIABLES, [(), TOOLS[:1]])
    ]
    conversations += [Conversation(messages, add_generation_prompt=False) for messages in CHATS]
    conversations.append(Conversation([ASK, said("assistant", "It is")], {}, False, True))
    for conversation in conversations:
        assert ours.prompt(conversation).text == theirs.prompt(conversation).text, conversation


@pytest.mark.parametrize(
    ("arch", "call_format", "opener", "thinking", "prompt_end"),
    [
        ("gemma3", "hermes", "<tool_call>", None, "Hi<end_of_turn>\n<start_of_turn>model\n"),
        (
            "gemma4",
            "gemma4",
            "<|tool_call>",
            "<|channel>",
            "Hi<turn|>\n<|turn>model\n<|channel>thought\n<channel|>",
        ),
        ("gpt-oss", "openai", "<|channel|>", None, "Hi<|end|><|start|>assistant"),
        ("deepseek2", "glm47", "<arg_key>", "<think>", "<|user|>Hi<|assistant|><think>"),
    ],
)
def test_calls_and_thinking_are_recognised(tmp_path, arch, call_format, opener, thinking, prompt_end):
    codec = TextCodec(assets_of(tmp_path, arch))
    assert codec.assets.builtin_template
    assert (codec.thinking_tags and codec.thinking_tags.open) == thinking
    assert codec.prompt(Conversation([said("user", "Hi")])).text.endswith(prompt_end)
    assert opener in codec.prompt(Conversation([ASK, *calls("weather")], tools=TOOLS)).text
    assert type(codec.call_format) is type(TextCodec(codec.assets, tool_call_parser=call_format).call_format)


def test_only_a_file_of_the_family_without_a_template_gets_one(tmp_path):
    own = assets_of(tmp_path, "gemma4", {"tokenizer.chat_template": "its own"})
    assert (own.chat_template, own.builtin_template) == ("its own", "")
    assert assets_of(tmp_path, "llama", markers_of="gemma4").chat_template is None
    assert assets_of(tmp_path, "deepseek2", markers_of="gemma3").chat_template is None
    assert read_text_assets(read_header(write(tmp_path / "plain.gguf", arch="gemma4"))).chat_template is None
