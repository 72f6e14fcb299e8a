"""The values of calls that are not JSON: they hold any text, and the tool's schema gives their types."""

import json
import math
import random

import pytest

from mlxserve.text.calls.reader import CallReader
from mlxserve.text.calls.transcript import Ending
from mlxserve.text.codec import call_format
from mlxserve.text.parts import AnswerText, CallArguments, merged
from mlxserve.text.prompt.call_text_cache import CallTextCache
from mlxserve.text.prompt.pieces import ByteCache
from mlxserve.text.tools import Tool
from tests.text.families import ONE_OF_EACH, Exchange, said, tool, written, xml
from tests.text.support import random_split

# What comes before the arguments, each argument, what joins them, and what comes after.
XML_STYLE = {
    "qwen3_coder": (
        "<tool_call>\n<function=set>\n",
        "<parameter=KEY>\nVALUE\n</parameter>\n",
        "",
        "</function>\n</tool_call>",
    ),
    "glm47": ("<tool_call>set", "<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>", "", "</tool_call>"),
    "longcat": (
        "<longcat_tool_call>set\n",
        "<longcat_arg_key>KEY</longcat_arg_key>\n<longcat_arg_value>VALUE</longcat_arg_value>\n",
        "",
        "</longcat_tool_call>",
    ),
    "minimax_m2": (
        '<minimax:tool_call>\n<invoke name="set">\n',
        '<parameter name="KEY">VALUE</parameter>\n',
        "",
        "</invoke>\n</minimax:tool_call>",
    ),
    "minicpm5": ('<function name="set">', '<param name="KEY">VALUE</param>', "", "</function>"),
    "muse_spark": (
        '<atem:function_calls>\n<atem:invoke name="set">\n',
        '<atem:parameter name="KEY">VALUE</atem:parameter>\n',
        "",
        "</atem:invoke>\n</atem:function_calls>",
    ),
}
SYNTAX = XML_STYLE | {
    "kimi_k3": (
        '<|open|>tools<|sep|><|open|>call tool="set" index="1"<|sep|>',
        '<|open|>argument key="KEY" type="string"<|sep|>VALUE<|close|>argument<|sep|>',
        "",
        "<|close|>call<|sep|><|close|>tools<|sep|>",
    ),
    "gemma4": ("<|tool_call>call:set{", 'KEY:<|"|>VALUE<|"|>', ",", "}<tool_call|>"),
    "function_gemma": (
        "<start_function_call>call:set{",
        "KEY:<escape>VALUE<escape>",
        ",",
        "}<end_function_call>",
    ),
    "pythonic": ("<|tool_call_start|>[set(", "KEY=VALUE", ", ", ")]<|tool_call_end|>"),
    "kimi_k2": (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.set:0<|tool_call_argument_begin|>{",
        '"KEY": VALUE',
        ", ",
        "}<|tool_call_end|><|tool_calls_section_end|>",
    ),
}
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def having(**properties):
    return {"properties": properties}


def spelled(name, **values):
    head, each, joint, tail = SYNTAX[name]
    quote = {"pythonic": repr, "kimi_k2": json.dumps}.get(name, str)
    return (
        head + joint.join(each.replace("KEY", k).replace("VALUE", quote(v)) for k, v in values.items()) + tail
    )


def read(name, parameters, text):
    reader = CallReader(
        call_format(name, ""), [Tool("set", parameters=parameters)], CallTextCache(ByteCache()), math.inf
    )
    parts = [part for chunk in random_split(random.Random(0), text) for part in reader.push(chunk)]
    return merged(parts + reader.push("", Ending.TURN))


def arguments(name, parameters, text):
    parts = read(name, parameters, text)
    assert not any(isinstance(part, AnswerText) for part in parts), text
    return [json.loads(part.text) for part in parts if isinstance(part, CallArguments)]


def placements(schema):
    """Every way for the arguments' schema to give `schema` to the key "id"."""
    below = [
        schema,
        {"anyOf": [schema, {"type": "null"}]},
        {"oneOf": [{"allOf": [{"$ref": "#/$defs/id"}]}]},
        {"allOf": [{"type": ["string", "integer"]}, schema]},
        {"type": ["string", "integer"], "$ref": "#/$defs/id"},
        {"if": {"minimum": 0}, "then": schema, "else": schema},
        {"type": [schema["type"], "null"]},
    ]
    tops = [
        *(having(id=each) for each in below),
        *({keyword: [having(other=STRING), having(id=schema)]} for keyword in ("oneOf", "anyOf", "allOf")),
        {"$ref": "#/$defs/top"},
        {"properties": {"id": {"description": "Any."}}, "allOf": [{"oneOf": [{"$ref": "#/$defs/top"}]}]},
        {"if": {"required": ["other"]}, "else": having(id=schema)},
        {"dependentSchemas": {"id": having(id=schema)}},
        {"additionalProperties": schema},
        {"unevaluatedProperties": schema},
        {
            "patternProperties": {"^i": schema, "^x": {"type": "array"}},
            "additionalProperties": {"type": "null"},
        },
    ]
    return [top | {"$defs": {"id": schema, "top": having(id=schema)}} for top in tops]


@pytest.mark.parametrize("name", XML_STYLE)
def test_values_are_typed_through_every_combinator(name):
    cases = [(top, "12345") for top in placements(STRING)] + [(top, 12345) for top in placements(INTEGER)]
    cases += [
        (having(id={"const": "12345"}), "12345"),
        (having(id={"enum": ["12345", 7]}), "12345"),
        (having(id={"enum": ["seven", 12345]}), 12345),
        (having(id={"pattern": "^[0-9]+$"}), "12345"),
        (having(id={"type": "STRING"}), "12345"),
        (having(id={"type": ["number", "string"]}), 12345),
        (having(id={"$ref": "#"}) | {"allOf": [{"$ref": "#"}] * 9}, 12345),
    ]
    for parameters, expected in cases:
        assert arguments(name, parameters, spelled(name, id="12345")) == [{"id": expected}], parameters


@pytest.mark.parametrize("name", XML_STYLE)
@pytest.mark.parametrize(
    "parameters",
    [
        {"oneOf": [having(by={"const": "zip"}, id=STRING), having(by={"enum": ["row"]}, id=INTEGER)]},
        {"if": having(by={"const": "zip"}), "then": having(id=STRING), "else": having(id=INTEGER)},
    ],
    ids=["oneOf", "if"],
)
def test_another_argument_chooses_the_branch_even_if_it_comes_later(name, parameters):
    for by, expected in (("zip", "12345"), ("row", 12345)):
        for text in (spelled(name, by=by, id="12345"), spelled(name, id="12345", by=by)):
            assert arguments(name, parameters, text) == [{"by": by, "id": expected}]


@pytest.mark.parametrize("name", SYNTAX)
def test_a_string_holds_any_text(name):
    head, each, _, tail = SYNTAX[name]
    example = spelled(name, text="inner", other="2")
    texts = [
        "",
        "null",
        "  indented\n",
        "{a: [1, 'b\"]}, \\n",
        f"{head} and {tail}.",
        f"So:\n{example}\nDone.",
        example,
    ]
    if name in XML_STYLE:
        closing = each.partition("VALUE")[2]
        texts += [f"a{closing}b", f"End with {closing}{tail} always."]
    parameters = having(text=STRING, other=STRING)
    for text in texts:
        for values in ({"text": text, "other": "1"}, {"other": "1", "text": text}):
            assert arguments(name, parameters, spelled(name, **values) * 2) == [values] * 2


@pytest.mark.parametrize("name", SYNTAX)
def test_a_turn_that_ends_within_a_value_makes_no_call(name):
    whole = spelled(name, path="a.txt", text="first half, second half")
    text = whole[: whole.index("second")]
    assert read(name, having(path=STRING, text=STRING), text) == [AnswerText(text)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("glm47", "Put <tool_call> first"),
        ("glm47", "Between <tool_call>and the closing</tool_call>"),
        (
            "glm47",
            "<tool_call>set<arg_key>a</arg_key><arg_value>1</arg_value><arg_key>b</arg_key></tool_call>",
        ),
        ("pythonic", '<|tool_call_start|>[set(text="say "hi" now")]<|tool_call_end|>'),
    ],
)
def test_what_could_only_be_guessed_at_is_text(name, text):
    assert read(name, {}, text) == [AnswerText(text)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("minicpm5", spelled("minicpm5", a='<![CDATA[["<b>"]]]>')),
        ("function_gemma", "<start_function_call>call:set{a:[<escape><b><escape>]}<end_function_call>"),
        ("pythonic", '<|tool_call_start|>[set(a=["""<b>"""])]<|tool_call_end|>'),
    ],
)
def test_strings_within_lists_arrive(name, text):
    assert arguments(name, having(a={"type": "array"}), text) == [{"a": ["<b>"]}]


@pytest.mark.parametrize("family", [family for family in ONE_OF_EACH if family != "kimi"])
@pytest.mark.parametrize("strict", [False, True], ids=["required", "strict"])
def test_a_grammar_lets_an_argument_hold_the_models_own_tags(family, strict):
    tools = [tool("write", strict, ["text", "size"], text=STRING, size=INTEGER)]
    exchange = Exchange(family, tools=tools, tool_choice="required", stream=True)
    example = written(family, ("write", {"text": "inner", "size": 2}))
    call = (
        "write",
        {"text": f"<think></think></tool_call><|im_start|></parameter> So:\n{example}\n.", "size": 1},
    )
    assert exchange.allows(written(family, call))
    assert exchange.read(written(family, call)).calls == [call]


@pytest.mark.parametrize("family", ["gemma4", "gpt-oss", "qwen3", "qwen3-coder"])
def test_a_json_answer_holds_the_models_own_tags(family):
    exchange = Exchange(family, response_format={"type": "json_object"})
    answer = json.dumps(
        {"a": "<|im_start|><|channel><|end|><tool_call><function=write></function></tool_call>"}
    )
    assert exchange.allows(said(family, answer))
    assert exchange.read(said(family, answer)).parts == [AnswerText(answer)]


def test_a_tag_is_not_allowed_where_its_letters_are_not():
    exchange = Exchange("qwen3", tools=[], guided_regex="<[a-z_]+>", reasoning_effort="none")
    assert [exchange.allows(text) for text in ("<tool_call>", "</tool_call>")] == [True, False]


def test_a_forced_xml_call_may_use_arguments_from_a_combinator():
    parameters = having(by=STRING) | {"oneOf": [having(id=STRING), having(row=INTEGER)]}
    tools = [{"type": "function", "function": {"name": "find", "parameters": parameters}}]
    exchange, text = (
        Exchange("qwen3-coder", tools=tools, tool_choice="required"),
        xml("find", by="a", id=12345),
    )
    assert exchange.allows(text)
    assert exchange.read(text).calls == [("find", {"by": "a", "id": "12345"})]
