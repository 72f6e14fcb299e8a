"""Families that do not think in <think>, and levels of effort, on their real templates."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from mlxserve.core.errors import UserError
from tests.text.families import QUESTION, TOOLS, Exchange
from tests.text.support import template

GEMMA, MINISTRAL = "gemma4", "ministral-3-reasoning"
BLOCKS = {GEMMA: "<|channel>thought\n{}<channel|>", MINISTRAL: "[THINK]{}[/THINK]"}
CALLS = {
    GEMMA: '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>',
    MINISTRAL: '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}',
}
ON = {"reasoning_effort": "high"}
JSON = {"response_format": {"type": "json_object"}}
CALL = {"id": "abcdefghi", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
AFTER_A_RESULT = [
    QUESTION,
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcdefghi", "content": "Warm"},
]
each_family = pytest.mark.parametrize("family", BLOCKS)


def parts(reply):
    return reply.reasoning, reply.content


@pytest.mark.parametrize(
    ("fields", "ending", "text", "expected"),
    [
        (ON, "<|channel>thought\n", "Hm.\n<channel|>It is warm.", ("Hm.", "It is warm.")),
        ({}, "<tool_response|>", "<|channel>thought\n<channel|>It is warm.", ("", "It is warm.")),
        ({}, "<tool_response|>", "It is warm.", ("", "It is warm.")),
    ],
)
def test_gemma_after_a_tools_result(fields, ending, text, expected):
    exchange = Exchange(GEMMA, AFTER_A_RESULT, **fields)
    assert exchange.prompt.endswith(ending)
    assert parts(exchange.read(text)) == expected


@each_family
def test_the_special_tokens_mark_thinking_wherever_they_stand(family):
    """Gemma's template has closed an empty block here, which does not always stop the model."""
    exchange, block = Exchange(family, tools=[]), BLOCKS[family]
    assert parts(exchange.read(block.format("") + "Yes.")) == ("", "Yes.")
    assert parts(exchange.read("Well. " + block.format("Hm.") + "Yes.")) == ("Hm.", "Well. Yes.")
    close = block.partition("{}")[2]
    assert parts(exchange.read(f"{close}Yes.{close}")) == ("", "Yes.")
    assert parts(exchange.read(block.format("Hm.").removesuffix(close), cut_off=True)) == ("Hm.", "")


@each_family
def test_thinking_and_a_call_come_back_as_they_were_written(family):
    first = Exchange(family, **ON)
    written = BLOCKS[family].format("Hm.\n" if family == GEMMA else "Hm.") + CALLS[family]
    reply = first.read(written)
    assert (*parts(reply), reply.calls) == ("Hm.", "", [("weather", {"city": "Oslo"})])
    assert Exchange(family, [QUESTION, *reply.sent_back()], **ON).prompt.startswith(first.prompt + written)


@pytest.mark.parametrize(
    ("family", "turn"), [(GEMMA, "<|turn>model\nYes.<turn|>"), (MINISTRAL, "[/INST][THINK]Hm.[/THINK]Yes.")]
)
def test_the_template_decides_whether_an_earlier_turns_thinking_stays(family, turn):
    answer = {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}
    assert turn in Exchange(family, [QUESTION, answer, QUESTION], tools=[], **ON).prompt


@each_family
def test_an_output_format_leaves_room_for_thinking(family):
    exchange, block = Exchange(family, tools=[], **ON, **JSON), BLOCKS[family].format("No JSON here.")
    assert exchange.allows(block + '{"a": 1}')
    assert exchange.allows('{"a": 1}')
    assert not exchange.allows(block + "Yes.")
    assert parts(exchange.read(block + '{"a": 1}')) == ("No JSON here.", '{"a": 1}')


def test_an_output_format_after_gemma_has_opened_the_block():
    exchange = Exchange(GEMMA, AFTER_A_RESULT, TOOLS, **ON, **JSON)
    assert exchange.allows('Hm.<channel|>{"a": 1}')
    assert not exchange.allows('{"a": 1}')


@each_family
@pytest.mark.parametrize(("budget", "allowed", "too_long"), [(4, "Hm.", "a b c d e f g h"), (0, "", "Hm.")])
def test_a_budget_ends_the_thinking(family, budget, allowed, too_long):
    exchange = Exchange(family, AFTER_A_RESULT, thinking_token_budget=budget)
    block = BLOCKS[family]
    assert exchange.allows(block.format(allowed) + "Yes.")
    assert not exchange.allows(block.format(too_long) + "Yes.")
    assert not exchange.allows(block.format(allowed) + "Yes." + block.format(too_long))


@pytest.mark.parametrize(
    ("effort", "qwen", "gpt_oss"),
    [
        ("minimal", "low", "low"),
        ("low", "low", "low"),
        ("medium", "medium", "medium"),
        ("high", "xhigh", "high"),
        ("max", "xhigh", "high"),
    ],
)
def test_an_effort_that_a_model_lacks_takes_the_nearest(effort, qwen, gpt_oss):
    for family, level in (("qwen3.8", qwen), ("gpt-oss", gpt_oss)):
        (expected,), _ = render_jinja_template(
            [[QUESTION]], chat_template=template(family), add_generation_prompt=True, reasoning_effort=level
        )
        for fields in ({"reasoning_effort": effort}, {"chat_template_kwargs": {"reasoning_effort": effort}}):
            assert Exchange(family, tools=[], **fields).prompt == expected


def test_an_effort_that_is_no_level_is_refused_with_the_templates_reason():
    with pytest.raises(UserError, match="Supported types are xhigh"):
        Exchange("qwen3.8", chat_template_kwargs={"reasoning_effort": "turbo"})
