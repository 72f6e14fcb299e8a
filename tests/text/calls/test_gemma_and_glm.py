"""Gemma's and GLM's calls, as their own templates write them, and DeepSeek's two syntaxes."""

import json
import random
from dataclasses import replace

import pytest
from jsonschema import Draft202012Validator

from mlxserve.text.calls.json_calls import Hermes
from mlxserve.text.codec import TextCodec
from mlxserve.text.parts import AnswerText
from mlxserve.text.prompt.template import Conversation
from tests.text.calls.test_call_ends import read
from tests.text.calls.test_call_values import INTEGER, STRING, arguments, having
from tests.text.families import (
    QUESTION,
    Exchange,
    Reply,
    codec_of,
    source_of,
    tool,
    with_deepseeks_letters,
    written,
)

QUOTE = '<|"|>'
OSLO = ("weather", {"city": "Oslo", "days": 2})
NESTED = {
    "edits": [{"old": "a,b:{c}", "new": "", "at": [1, -2.5, 1e-07]}, {}, [], None, True],
    "keys": {"two words": 1, "http://a/b": "x", "filter[name]": [], "é-1.x": {"deep": "Note:"}},
}
PLACE = {"type": "object", "properties": {"name": STRING, "Zip": INTEGER}, "required": ["name"]}


def gemma(text):
    return f"<|tool_call>call:set{text}<tool_call|>".replace("'", QUOTE)


def with_parameters(parameters, strict=True):
    return [{"type": "function", "function": {"name": "set", "strict": strict, "parameters": parameters}}]


@pytest.mark.parametrize("flipped", [False, True], ids=["tokenizer.json", "GGUF"])
@pytest.mark.parametrize("family", ["gemma4", "glm", "deepseek"])
def test_what_the_template_writes_is_allowed_and_reads_back(family, flipped):
    calls = [("write", NESTED), OSLO, ("write", {})]
    exchange = Exchange(
        family,
        flipped=flipped,
        stream=True,
        tools=[tool("write"), tool("weather", True, **having(city=STRING, days=INTEGER)["properties"])],
    )
    assert exchange.allows(written(family, *calls))
    reply = exchange.read(written(family, *calls))
    assert (reply.calls, reply.content) == (calls, "")


@pytest.mark.parametrize("family", ["gemma4", "gpt-oss"])
def test_a_gguf_files_visible_tags_are_special_all_the_same(family):
    typed = {"role": "user", "content": " or ".join(codec_of(family).call_format.special_tags)}
    thought = (
        "<|channel>thought\nHm.<channel|>"
        if family == "gemma4"
        else "<|channel|>analysis<|message|>Hm.<|end|>"
    )
    prompts = []
    for flipped in (False, True):
        exchange = Exchange(family, [typed], tools=[], flipped=flipped)
        reply = exchange.read(f"{thought}Yes.")
        assert (reply.reasoning, reply.content) == ("Hm.", "Yes.")
        prompts.append([*map(exchange.codec.vocabulary.bytes_of, exchange.request.prompt)])
    assert prompts[0] == prompts[1]


@pytest.mark.parametrize(
    "text",
    [
        f"QUOTE = '{QUOTE}'",
        f"{QUOTE}word{QUOTE} or {QUOTE}",
        f"a{QUOTE}, b{QUOTE}] c{QUOTE}}} d",
        f"[{QUOTE}a{QUOTE},{QUOTE}{QUOTE},{QUOTE}, b{QUOTE}]",
        f"End with {QUOTE}}}<tool_call|> always.",
        "Note:",
    ],
)
def test_a_string_of_gemmas_holds_its_quote(text):
    for values in ({"text": text}, {"a": text, "b": {"12:30": 1}}, {"a": [{"b": text}, text], "c": 1}):
        assert read("gemma4", written("gemma4", *[("write", values)] * 2)).calls == [("write", values)] * 2


@pytest.mark.parametrize(
    "text",
    [
        "{a:'lost its quote,b:'1'}",
        "{a:['lost its quote,'1']}",
        "{a:'half',a:'other half'}",
        "{a:'half',n:1} other half'}",
        "{a:'half',n:1}<tool_call|> other half'}",
        "{city:Oslo,days:2}",
        "{a:1,}",
        "{a:[1}",
        "(a=1)",
    ],
)
def test_a_malformed_call_of_gemmas_is_text(text):
    assert read("gemma4", gemma(text)).parts == [AnswerText(gemma(text))]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gemma4", gemma("{id:12,n:'3',on:True}")),
        ("gemma4", gemma("""{ "id": "12", 'n': 3,\n on : true }""")),
        ("gemma4", gemma("{n:3,on:true,id:'12'}").removesuffix("<tool_call|>")),
        ("function_gemma", "<start_function_call>call:set{id:12,n:3,on:true}<end_function_call>"),
        ("glm47", '<tool_call>set\n{"id": "12", "n": 3, "on": true}\n</tool_call>'),
        (
            "deepseek_v31",
            with_deepseeks_letters(
                "<|tool calls begin|><|tool call begin|>function<|tool sep|>set\n"
                '```json\n{"id": "12", "n": 3, "on": true}\n```<|tool call end|><|tool calls end|>'
            ),
        ),
    ],
)
def test_other_spellings_give_the_schemas_types(name, text):
    (found,) = arguments(name, having(id=STRING, n=INTEGER), text)
    assert json.dumps(found, sort_keys=True) == '{"id": "12", "n": 3, "on": true}'


def test_the_grammar_has_the_line_breaks_of_an_earlier_glms_template():
    source = source_of("glm").replace("</arg_key>", "</arg_key>\n")
    earlier = TextCodec(codec_of("glm").assets, source).call_format
    text = "<tool_call>set\n<arg_key>n</arg_key>\n<arg_value>3</arg_value>\n</tool_call>"
    assert earlier.write([("set", '{"n": 3}')]) == text
    assert arguments("glm47", having(n=INTEGER), text) == [{"n": 3}]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "array", "items": {"$ref": "#/$defs/place"}}, "[{name:'a',Zip:1},{name:''}]", "[{Zip:1}]"),
        ({"type": "array", "items": STRING, "minItems": 1, "maxItems": 2}, "['a','b']", "['a','b','c']"),
        ({"anyOf": [PLACE, {"type": "null"}]}, "null", "{}"),
        ({"type": ["string", "null"], "enum": ["a", "ab"]}, "'ab'", "null"),
        ({"type": "object", "additionalProperties": INTEGER}, "{two words:1,b:2}", "{a:'1'}"),
        ({}, "[1,{a:'b'},null]", "[1,]"),
        ({"type": "string", "pattern": "^a+$"}, '"aa"', "'b'"),
        ({"$ref": "#"}, '{key:{"key": {}}}', "{key:1}"),
    ],
)
def test_a_strict_call_is_in_gemmas_own_syntax_where_that_can_hold_the_schema(schema, good, bad):
    parameters = having(key=schema) | {"$defs": {"place": PLACE}}
    exchange = Exchange("gemma4", tools=with_parameters(parameters), tool_choice="required")
    assert [exchange.allows(gemma(f"{{key:{value}}}")) for value in (good, bad)] == [True, False]
    ((_, found),) = exchange.read(gemma(f"{{key:{good}}}")).calls
    Draft202012Validator(parameters).validate(found)


@pytest.mark.parametrize("family", ["gemma4", "glm"])
def test_a_model_that_writes_mostly_tags_makes_a_valid_strict_call(family):
    parameters = having(a=STRING, b={"type": "array", "items": STRING}, c=STRING) | {"required": ["a", "b"]}
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "stream": True}
    exchange, rng = Exchange(family, tools=with_parameters(parameters), **fields), random.Random(0)
    tokenizer, call_format = exchange.codec.assets.tokenizer, exchange.codec.call_format
    liked = [*map(tokenizer.token_to_id, [*call_format.tags * 3, *'a:,[]{}"', "<|im_end|>"])]
    for _ in range(10):
        tokens = exchange.sampled(lambda allowed: rng.choice([t for t in liked if t in allowed] or allowed))
        ((_, found),) = Reply(exchange.pieces(tokens)).calls
        Draft202012Validator(parameters).validate(found)


def test_gemmas_text_stays_before_its_calls_and_the_turn_stays_open():
    exchange = Exchange("gemma4", enable_thinking=True)
    text = "<|channel>thought\nHm.\n<channel|>Let me see." + written("gemma4", OSLO, OSLO)
    prompt = Exchange("gemma4", [QUESTION, *exchange.read(text).sent_back()], enable_thinking=True).prompt
    assert prompt.startswith(exchange.prompt + text + "<|tool_response>response:weather{")
    assert prompt.endswith("<tool_response|><|channel>thought\n")


def test_deepseek_is_shown_its_own_calls_and_results_though_its_template_refuses_the_calls():
    exchange, text = Exchange("deepseek"), written("deepseek", OSLO)
    prompt = Exchange("deepseek", [QUESTION, *exchange.read(text).sent_back()]).prompt
    result = with_deepseeks_letters("<|im_end|><|tool output begin|>Result 0")
    assert prompt.startswith(exchange.prompt + text + result)


def test_a_model_that_has_deepseeks_template_without_its_tokens_is_taught_hermes():
    codec = TextCodec(replace(codec_of("qwen3").assets, chat_template=source_of("deepseek")))
    assert isinstance(codec.call_format, Hermes)
    assert "Is it warm?" in codec.prompt(Conversation([QUESTION])).text
