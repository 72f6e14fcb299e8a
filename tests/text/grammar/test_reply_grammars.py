"""What the grammar of a reply allows, checked the way the engine applies it."""

import random

import pytest
from jsonschema import Draft202012Validator

from mlxserve.core.errors import UserError
from tests.text.families import (
    ONE_CALL_A_REPLY,
    ONE_OF_EACH,
    QUESTION,
    Exchange,
    Reply,
    said,
    tool,
    written,
    xml,
)

OSLO, FILE = ("weather", {"city": "Oslo", "days": 2}), ("write", {"text": "a <b>\n", "force": True})
NAMED = {"type": "function", "function": {"name": "write"}}
# Under a grammar, the formats that mlx-lm reads take JSON.
OWN_SYNTAX = [family for family in ONE_OF_EACH if family != "kimi"]
STRICT = tool(
    "book",
    strict=True,
    required=["day", "size", "seats", "note", "guest"],
    day={"type": "string", "format": "date"},
    size={"enum": ["small", "large"]},
    seats={"type": "array", "items": {"$ref": "#/$defs/seat"}, "maxItems": 2},
    note={"type": ["string", "null"], "maxLength": 3},
    guest={"$ref": "#/$defs/seat"},
    late={"type": "boolean"},
)
STRICT["function"]["parameters"] |= {
    "additionalProperties": False,
    "$defs": {"seat": {"type": "integer", "minimum": 1, "maximum": 9}},
}
# Of the kinds that coding agents send.
AWKWARD = [
    tool(
        "search",
        required=["url"],
        url={"type": "string", "format": "postcode"},
        tags={"type": "array", "uniqueItems": True},
    ),
    tool(
        "ask",
        answers={"type": "object", "propertyNames": {"type": "string"}},
        id={"type": "string", "pattern": "^(?!x)"},
    ),
    tool("loop", required=["a"], a={"$ref": "#/properties/a"}, b={"$ref": "https://example.invalid/b"}),
    tool(
        "odd",
        a=True,
        b={"type": 7, "enum": 3},
        c={"anyOf": 1},
        d={"not": {}},
        e={"enum": ["a", 1], "default": 1},
    ),
    {"type": "function", "function": {"name": "bare"}},
    {"type": "function", "function": {"name": "wrong", "parameters": {"properties": {}, "required": True}}},
]


def test_a_plain_offer_of_tools_needs_no_grammar():
    assert Exchange("qwen3", tool_choice="auto", parallel_tool_calls=True).request.grammar is None


@pytest.mark.parametrize("family", OWN_SYNTAX)
def test_tool_choice_is_enforced(family):
    text, weather, write = said(family, "It is <b>warm</b>."), written(family, OSLO), written(family, FILE)
    both = weather + weather if family in ONE_CALL_A_REPLY else written(family, OSLO, FILE)
    unknown, incomplete = written(family, ("dance", {})), written(family, ("weather", {"days": 2}))
    replies = [text, weather, write, both, unknown, incomplete]

    def allowed(**fields):
        exchange = Exchange(family, **fields)
        return [reply for reply in replies if exchange.allows(reply)]

    assert allowed(tool_choice="none") == [text]
    assert allowed(tool_choice="required") == [weather, write] + [both] * (family not in ONE_CALL_A_REPLY)
    assert allowed(tool_choice="required", parallel_tool_calls=False) == [weather, write]
    assert allowed(tool_choice=NAMED) == [write]
    assert allowed(parallel_tool_calls=False) == [text, weather, write, incomplete]
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}}
    assert allowed(tool_choice=subset) == [text, write]


@pytest.mark.parametrize("family", ["qwen3", "qwen3-coder", "smollm"])
def test_text_may_come_before_a_call_that_was_not_forced(family):
    text = "Let me <i>see</i>.\n\n" + written(family, ("weather", {"days": 2, "city": "Oslo"}))
    assert Exchange(family, parallel_tool_calls=False).allows(text)
    assert not Exchange(family, tool_choice="none").allows(text)
    assert not Exchange(family, tools=[STRICT]).allows(text)


def test_tool_choice_leaves_the_prompt_of_a_loop_alone():
    loop = [QUESTION, *Exchange("qwen3").read(written("qwen3", OSLO)).sent_back()]
    prompts = {Exchange("qwen3", loop, tool_choice=c).prompt for c in ("none", "auto", "required", NAMED)}
    assert len(prompts) == 1
    assert Exchange("qwen3", tool_choice="none").prompt == Exchange("qwen3", tools=[]).prompt


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_even_a_random_model_makes_a_valid_strict_call(family):
    exchange = Exchange(
        family, tools=[STRICT], tool_choice="required", parallel_tool_calls=False, reasoning_effort="none"
    )
    validator = Draft202012Validator(
        STRICT["function"]["parameters"], format_checker=Draft202012Validator.FORMAT_CHECKER
    )
    rng = random.Random(family)
    for _ in range(3):
        reply = Reply(exchange.pieces(exchange.sampled(rng.choice)))
        ((name, arguments),) = reply.calls
        validator.validate(arguments)
        assert (name, reply.content, reply.finish_reason) == ("book", "", "tool_calls")


def test_a_strict_xml_call_has_its_plain_strings_bare():
    strict = tool(
        "save",
        True,
        ["text"],
        text={"type": "string"},
        mode={"type": ["string", "null"], "enum": ["a", None]},
    )
    exchange = Exchange("qwen3-coder", tools=[strict])
    assert exchange.read(xml("save", text='"Hi"', mode="null")).calls == [
        ("save", {"text": '"Hi"', "mode": None})
    ]
    assert exchange.allows(xml("save", text='"Hi"\n<b>', mode="null"))
    assert not exchange.allows(xml("save", text="Hi", mode="b"))
    assert not exchange.allows(xml("save", mode="a"))


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_schemas_that_llguidance_refuses_do_not_break_other_tools(family):
    # Gemma's template itself refuses a `type` or a `required` that is not a string or a list.
    tools = [t for t in AWKWARD if family != "gemma4" or t["function"]["name"] not in ("odd", "wrong")]
    for fields in ({}, {"tool_choice": "required"}, {"parallel_tool_calls": False}):
        exchange = Exchange(family, tools=tools, **fields)
        call = ("search", {"url": "AB1", "tags": ["x"]})
        assert exchange.read(written(family, call)).calls == [call]
        assert not fields or family == "kimi" or exchange.allows(written(family, call))


@pytest.mark.parametrize(
    ("family", "parameters", "part"),
    [
        ("qwen3", {"properties": {"a": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ("qwen3", {"properties": {"a": {"$ref": "#/properties/a"}}}, "#/properties/a"),
        ("qwen3-coder", {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, "anyOf"),
    ],
)
def test_a_strict_schema_that_cannot_be_enforced_is_refused(family, parameters, part):
    with pytest.raises(UserError, match=rf"'odd'.*{part}"):
        Exchange(family, tools=[{"function": {"name": "odd", "strict": True, "parameters": parameters}}])


@pytest.mark.parametrize("family", ["gpt-oss", "llama", "qwen3", "qwen3-coder", "smollm"])
def test_with_tools_and_a_format_the_reply_is_one_or_the_other(family):
    exchange = Exchange(family, response_format={"type": "json_object"})
    assert exchange.allows(said(family, '{"name": "Ada"}'))
    assert exchange.allows("<|python_tag|>" * (family == "llama") + written(family, OSLO))
    assert not exchange.allows(said(family, "Ada"))


@pytest.mark.parametrize(
    ("family", "opening", "closing"),
    [
        ("qwen3", "<think>", "</think>\n\n"),
        ("qwen3.6", "", "</think>\n\n"),
        ("gpt-oss", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    ],
)
def test_a_budget_ends_the_thinking_and_leaves_the_rest_alone(family, opening, closing):
    for rest, fields in [
        (said(family, "Any text 🦩"), {}),
        (written(family, OSLO), {}),
        (written(family, OSLO), {"tool_choice": "required"}),
        (said(family, "yes"), {"guided_choice": ["yes", "no"]}),
    ]:
        exchange = Exchange(family, thinking_token_budget=5, **fields)
        allowed = [exchange.allows(opening + " a" * tokens + closing + rest) for tokens in (0, 5, 6)]
        assert allowed == [True, True, False]
    assert Exchange(family, thinking_token_budget=50, max_tokens=50).request.grammar is None


def test_an_effort_goes_to_the_template_or_becomes_a_budget():
    assert "Reasoning: high" in Exchange("gpt-oss", reasoning_effort="xhigh").prompt
    assert Exchange("gpt-oss", reasoning_effort="low").request.grammar is None
    assert Exchange("qwen3", reasoning_effort="none").prompt.endswith("</think>\n\n")
    assert Exchange("qwen3.5-nothink", reasoning_effort="high").prompt.endswith("<think>\n")
    minimal = Exchange("qwen3", reasoning_effort="minimal")
    assert [minimal.allows(f"<think>{' a' * tokens}</think>Yes") for tokens in (256, 257)] == [True, False]


def test_a_model_that_always_thinks_can_be_kept_from_it():
    exchange = Exchange("qwen3-thinking-2507", chat_template_kwargs={"enable_thinking": False})
    assert exchange.prompt.endswith("<think>\n\n</think>\n\n")
    assert (exchange.request.grammar, exchange.read("Yes").content) == (None, "Yes")
    exchange = Exchange("gpt-oss", reasoning_effort="none")
    assert exchange.allows(said("gpt-oss", "Yes"))
    assert not exchange.allows(
        f"<|channel|>analysis<|message|>Hm<|end|><|start|>assistant{said('gpt-oss', 'Yes')}"
    )


@pytest.mark.parametrize(
    "fields", [{"guided_choice": ["a <tool_call>"]}, {"guided_regex": r"a <\|im_end\|>"}]
)
def test_a_format_may_spell_out_one_of_the_models_tags(fields):
    exchange = Exchange("qwen2.5", tools=[], **fields)
    assert Reply(exchange.pieces(exchange.sampled(max))).content in ("a <tool_call>", "a <|im_end|>")
