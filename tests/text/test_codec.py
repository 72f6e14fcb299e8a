from dataclasses import replace

import pytest
from tokenizers import Tokenizer

from mlxserve.core.errors import UserError
from mlxserve.text.codec import TextCodec
from mlxserve.text.prompt.template import Conversation
from mlxserve.text.reasoning import Thinking
from tests.text.support import sentencepiece_assets, smollm_assets, template

QUESTION = {"role": "user", "content": "What does this mean: <think>"}


def thinking_after(codec, conversation):
    return codec.thinking_after(conversation, codec.prompt(conversation).text)


@pytest.mark.parametrize(
    ("name", "parser", "variables", "expected"),
    [
        ("qwen3", None, {}, Thinking.OPTIONAL),
        ("qwen3", None, {"enable_thinking": False}, Thinking.OFF),
        ("qwen3-thinking-2507", None, {}, Thinking.OPEN),
        ("qwen3.5-think", "qwen3", {}, Thinking.OPEN),
        ("qwen3.5-nothink", None, {}, Thinking.OFF),
        ("qwen2.5", None, {}, Thinking.OFF),
        ("qwen2.5", "qwen3", {}, Thinking.OPTIONAL),
        ("qwen2.5", "deepseek_r1", {}, Thinking.OPEN),
        ("glm-4.7-flash", "glm45", {}, Thinking.OPEN),
        ("gpt-oss", "openai_gptoss", {}, Thinking.OFF),
        ("gemma4", None, {}, Thinking.OFF),
        ("gemma4", "gemma4", {"enable_thinking": True}, Thinking.OPTIONAL),
        ("ministral-3-reasoning", None, {}, Thinking.OPTIONAL),
        ("mistral-small-3.2", None, {}, Thinking.OFF),
        ("mistral-small-3.2", "mistral", {}, Thinking.OPTIONAL),
        ("qwen3", "deepseek_r1", {"enable_thinking": False}, Thinking.OFF),
    ],
)
def test_where_a_prompt_leaves_the_model(name, parser, variables, expected):
    codec = TextCodec(smollm_assets(), template(name), parser)
    assert thinking_after(codec, Conversation([QUESTION], variables)) is expected


@pytest.mark.parametrize(
    ("begun", "expected"),
    [("<think>Hm", Thinking.OPEN), ("<think>Hm</think>It", Thinking.OFF), ("It", Thinking.OFF)],
)
def test_a_continued_message_goes_on_where_it_was(begun, expected):
    messages = [QUESTION, {"role": "assistant", "content": begun}]
    conversation = Conversation(messages, add_generation_prompt=False, continue_final_message=True)
    assert thinking_after(TextCodec(smollm_assets(), reasoning_parser="qwen3"), conversation) is expected


def test_thinking_tags_are_not_hidden_even_when_they_are_special():
    tokenizer = Tokenizer.from_str(sentencepiece_assets().tokenizer.to_str())
    tokenizer.add_special_tokens(["<think>", "</think>"])
    assert TextCodec(replace(sentencepiece_assets(), tokenizer=tokenizer)).control_tokens == {0, 1, 2}


def test_bad_settings_name_their_remedy():
    with pytest.raises(UserError, match=r"line 2.*--chat-template"):
        TextCodec(smollm_assets(), chat_template="fine\n{% if %}")
    with pytest.raises(UserError, match=r"qwen3, deepseek_r1, .*gemma4, mistral"):
        TextCodec(smollm_assets(), reasoning_parser="granite")
    with pytest.raises(UserError, match="gpt-oss's format"):
        TextCodec(smollm_assets(), reasoning_parser="openai_gptoss")


@pytest.mark.parametrize(
    ("source", "words"),
    [("{{ raise_exception('Roles must alternate') }}", "Roles must"), ("{{ messages.pop() }}", "unsafe")],
)
def test_a_template_that_fails_gives_its_reason(source, words):
    with pytest.raises(UserError, match=words):
        TextCodec(smollm_assets(), source).prompt(Conversation([QUESTION]))


def test_a_template_given_by_flag_stops_a_reply_where_it_ends_a_turn():
    assets = smollm_assets()
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}<file_sep>{% endfor %}"
    marker = assets.tokenizer.token_to_id("<file_sep>")
    assert TextCodec(assets, source).end_tokens == TextCodec(assets).end_tokens | {marker}
    assert marker not in TextCodec(assets).end_tokens
