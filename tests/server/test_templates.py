"""From OpenAI's messages to a prompt, on real templates."""

import functools

import pytest
from transformers import PreTrainedTokenizerFast

from mlxserve.server.openai.messages import ConversationFields
from mlxserve.text.codec import TextCodec
from tests.support import SMOLLM_135M, hub_model
from tests.text.families import SHARED_TEMPLATES
from tests.text.support import smollm_assets, template

TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is {{ 12 }} + 30? <é>"},
    {"role": "assistant", "content": "42", "reasoning_content": "Add them."},
    {"role": "user", "content": "Thanks"},
]


@functools.cache
def reference():
    return PreTrainedTokenizerFast.from_pretrained(hub_model(SMOLLM_135M))


def render(name, messages, **fields):
    conversation = ConversationFields.model_validate({"messages": messages, **fields}).conversation()
    return TextCodec(smollm_assets(), name and template(name)).prompt(conversation).text


def history(arguments, content=None, call_id="abcdefghi"):
    call = {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        {"role": "user", "content": "Is it warm?"},
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": "21 degrees"},
    ]


@pytest.mark.parametrize("name", [None, *SHARED_TEMPLATES])
def test_prompts_equal_those_of_transformers(name):
    expected = functools.partial(
        reference().apply_chat_template,
        chat_template=name and template(name),
        tokenize=False,
        add_generation_prompt=True,
    )
    assert render(name, TALK) == expected(TALK)
    off = {"enable_thinking": False}
    assert render(name, TALK, chat_template_kwargs=off) == expected(TALK, **off)
    assert render(name, TALK, add_generation_prompt=False) == expected(TALK, add_generation_prompt=False)
    if name:  # SmolLM2's template would drop the call
        assert render(name, history('{"city": "Zürich"}')) == expected(
            history({"city": "Zürich"}, content="")
        )


@pytest.mark.parametrize("name", SHARED_TEMPLATES)
def test_history_with_null_content_and_broken_arguments_renders(name):
    for arguments in (
        None,
        "",
        " ",
        "Oslo",
        '["Oslo"]',
        '{"city": "Oslo',
        '{"city": "Oslo", "da',
        '"\\ud83d"',
    ):
        prompt = render(name, history(arguments, call_id="call_0123456789abcdef"))
        assert "weather" in prompt
        assert "21 degrees" in prompt
        assert ("Oslo" in prompt) == ("Oslo" in str(arguments))
        assert "None" not in prompt
