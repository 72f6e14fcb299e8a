"""Reading calls out of a reply."""

import json
import math
import random
from dataclasses import replace
from itertools import pairwise

import pytest
from pydantic_core import from_json

from mlxserve.text.calls.names import PARSER_NAMES
from mlxserve.text.calls.reader import CallReader
from mlxserve.text.calls.transcript import Ending
from mlxserve.text.codec import call_format
from mlxserve.text.parts import AnswerText, CallArguments, CallStart, merged
from mlxserve.text.prompt.call_text_cache import CallTextCache
from mlxserve.text.prompt.pieces import ByteCache
from mlxserve.text.tools import Tool
from tests.text.families import (
    ONE_CALL_A_REPLY,
    ONE_OF_EACH,
    TOOLS,
    Exchange,
    Reply,
    codec_of,
    said,
    tool,
    written,
    xml,
)
from tests.text.support import random_split

OSLO = ("weather", {"city": "Oslo 🦩", "days": 2})
FILE = (
    "write",
    {"text": 'a "b"\n</tool_call> <tool_call>[TOOL_CALLS]</parameter>\\ }]\n', "modes": [1, {"a": None}]},
)
STREAMING = [family for family in ONE_OF_EACH if family != "kimi"]


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_calls_are_whole_even_with_tags_in_their_arguments(family):
    calls = [FILE] if family in ONE_CALL_A_REPLY else [OSLO, FILE, ("write", {})]
    reply = Exchange(family).read(written(family, *calls))
    assert (reply.calls, reply.content, reply.finish_reason) == (calls, "", "tool_calls")
    assert [start.index for start in reply.starts] == list(range(len(calls)))
    assert len({start.id for start in reply.starts}) == len(calls)


@pytest.mark.parametrize("family", STREAMING)
def test_text_and_long_calls_stream_as_they_are_written(family):
    words = "one two three " * 30
    for text in (said(family, words), written(family, ("write", {"text": words}))):
        pieces = Exchange(family, stream=True).read(text).pieces
        early = "".join(getattr(part, "text", "") for piece in pieces[:-40] for part in piece.parts)
        assert "one two three " * 10 in early


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_a_call_that_is_cut_off_anywhere_is_text_or_beyond_repair(family):
    call = ("write", {"text": 'a "é"\n', "modes": [{"a": [789]}, "b"]})
    text = written(family, call)
    held, streamed = Exchange(family), Exchange(family, stream=True, tool_choice="required")
    for chars in range(text.index("write"), len(text)):
        reply = held.read(text[:chars], cut_off=True)
        assert reply.finish_reason == "length"
        if reply.starts:
            assert reply.calls == [call]
            continue
        assert reply.content == text[:chars] or family == "gpt-oss"
        reply = streamed.read(text[:chars], cut_off=True)
        assert (reply.finish_reason, reply.broken_call) == ("length", None)
        for arguments in reply.arguments:
            with pytest.raises(ValueError, match="at line 1"):
                from_json(arguments, allow_partial="trailing-strings")


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3", "Use <tool_call> to call a tool."),
        ("qwen3", '<tool_call>{"name": "write", "arguments": {"text": "\\x"}}</tool_call>'),
        ("qwen3", "<tool_call>\n{'name': 'weather', 'arguments': {}}\n</tool_call>"),
        ("qwen3", '<tool_call>\n{"name": "weather", "arguments": {"city": Oslo}}\n</tool_call>'),
        ("qwen3", '<tool_call>\n{"name": "weather", "arguments": [1]}\n</tool_call>'),
        ("qwen3", '<tool_call>\n{"arguments": {"city": "Oslo"}}\n</tool_call>'),
        ("qwen3", '<tool_call>{"arguments": {"modes": ' + "[" * 2000),
        ("qwen3-coder", "<tool_call>\n<function=weather\nOslo</tool_call>"),
        ("qwen3", '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo" "days": 2}}\n</tool_call>'),
        ("qwen3", 'So.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo",}}\n</tool_call>'),
        ("qwen3", '<tool_call>\n{"name": "weather", "arguments": {"city": "Os'),
        ("qwen3", '<tool_call>\n{"name": "weather", "city": "Oslo"}\n</tool_call>'),
        ("qwen3", '<tool_call>\n{"name": "weather", "args": {"city": "Oslo"}}\n</tool_call>'),
        *((family, written(family, ("what?!", {"city": "Oslo"}))) for family in ONE_OF_EACH),
        ("qwen3", '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}, "days": 2}'),
        ("qwen3-coder", xml("weather", city="Oslo", days=2).replace("</parameter>\n", "", 1)),
        ("qwen3-coder", xml("write", text="a\n</parameter>\n<parameter=text>\nb")),
        ("qwen3-coder", "<tool_call>\n<function=weather>\n<parameter=city>\nOs"),
        ("qwen3-coder", "Write <function=weather>"),
        ("qwen3-coder", "Write <function=main> like this."),
        ("granite", "<|tool_call|>[weather]"),
        ("mistral-small-3.2", "[TOOL_CALLS]weather[ARGS]Oslo"),
        ("llama", '{"name": "weather", "born": 1815}'),
        ("gpt-oss", "<|channel|>commentary to=functions.weather<|message|>Oslo"),
        ("kimi", "<|tool_calls_section_begin|>weather<|tool_call_end|><|tool_calls_section_end|>"),
    ],
    ids=lambda value: value[:30],
)
def test_a_malformed_call_is_text(family, text):
    for stream in (False, True):
        reply = Exchange(family, stream=stream).read(text)
        assert (reply.parts, reply.finish_reason) == ([AnswerText(text)], "stop")


@pytest.mark.parametrize("family", [f for f in ONE_OF_EACH if f not in ("gemma4", "glm", "qwen3-coder")])
@pytest.mark.parametrize("fault", ['say "hi" now', 'print("}")', 'x = "}}" + y', 'a"}\\nb'])
def test_a_long_call_that_breaks_is_text_or_fails_its_stream(family, fault):
    text = written(family, ("write", {"text": "word " * 20 + "FAULT"})).replace("FAULT", fault)
    assert Exchange(family).read(text).parts == [AnswerText(text)]
    reply = Exchange(family, stream=True).read(text)
    assert not any(map(is_json, reply.arguments))
    assert reply.broken_call == (None if family == "kimi" else "write")


def test_a_whole_call_survives_a_broken_one():
    broken = '<tool_call>\n{"name": "write", "arguments": {"text": "a "b""}}\n</tool_call>'
    mixed = Exchange("qwen3").read(broken + written("qwen3", OSLO))
    assert (mixed.content, mixed.calls, mixed.finish_reason) == (broken, [OSLO], "tool_calls")


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_a_tool_that_was_not_offered_is_still_called(family):
    call = ("dance", {"style": "tango"})
    text = "<|python_tag|>" * (family == "llama") + written(family, call)
    reply = Exchange(family).read(text)
    assert (reply.calls, reply.content, reply.finish_reason) == ([call], "", "tool_calls")
    assert Exchange(family).read(f"Let me see.\n{text}").calls == [call]


def test_half_an_emoji_in_an_argument_is_replaced():
    text = written("qwen3", ("write", {"text": "X"})).replace("X", r"\ud83d \ud83e\udda9\udda9\ud83d\u0041")
    assert Exchange("qwen3").read(text).calls == [("write", {"text": "\ufffd 🦩\ufffd\ufffdA"})]


@pytest.mark.parametrize("junk", ["}", ' I asked for "Oslo", as you wished.'])
def test_junk_after_a_whole_call_is_text(junk):
    call = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}'
    reply = Exchange("qwen3", stream=True).read(call + junk)
    assert (reply.calls, reply.content) == ([("weather", {"city": "Oslo"})], junk.strip())


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_stop_strings_leave_calls_alone(family):
    exchange = Exchange(family, stop=[",", "\n", "Oslo"])
    assert exchange.read(written(family, OSLO)).calls == [OSLO]
    reply = exchange.read(said(family, "Yes, it is."))
    assert (reply.content, reply.finish_reason) == ("Yes", "stop")


@pytest.mark.parametrize(
    ("family", "thinking"),
    [
        ("qwen3", "<think>\nWell, so.\n</think>\n\n"),
        ("qwen3.6", "Well, so.\n</think>\n\n"),
        ("gemma4", "<|channel>thought\nWell, so.<channel|>"),
        ("gpt-oss", "<|channel|>analysis<|message|>Well, so.<|end|><|start|>assistant"),
    ],
)
@pytest.mark.parametrize("tools", [[], TOOLS], ids=["no tools", "tools"])
def test_stop_strings_leave_thinking_alone(family, thinking, tools):
    reply = Exchange(family, tools=tools, stop=[",", "\n"]).read(thinking + said(family, "Yes, it is."))
    assert (reply.reasoning, reply.content, reply.finish_reason) == ("Well, so.", "Yes", "stop")


def test_a_stop_string_ends_the_reply_between_calls():
    call = written("qwen3", OSLO)
    reply = Exchange("qwen3", stop="END").read(f"So E{call}ND or END{call}")
    assert (reply.content, reply.calls, reply.finish_reason) == ("So END or ", [OSLO], "tool_calls")


def test_a_stop_token_does_not_pass_for_the_end_of_a_call():
    exchange = Exchange("qwen3-coder")
    text = xml("weather", city="Oslo").partition("</function>")[0]
    exchange.end_token = 100
    assert exchange.read(text).parts == [AnswerText(text)]


@pytest.mark.parametrize(
    ("family", "opening", "call"),
    [
        ("qwen3.5-think", "", xml("write", text="a<think>b")),
        ("qwen3", "<think>\n", written("qwen3", ("write", {"text": "a<think>b"}))),
        (
            "glm-4.7-flash",
            "",
            "<tool_call>write<arg_key>text</arg_key><arg_value>a<think>b</arg_value></tool_call>",
        ),
        ("gemma4", "<|channel>thought\n", '<|tool_call>call:write{text:<|"|>a<think>b<|"|>}<tool_call|>'),
        ("ministral-3-reasoning", "[THINK]", '[TOOL_CALLS]write[ARGS]{"text": "a<think>b"}'),
    ],
)
def test_whole_calls_end_thinking_that_was_never_closed(family, opening, call):
    exchange, thought = Exchange(family, stream=True), "I need <tool_call> for this."
    reply = exchange.read(f"{opening}{thought}\n{call}\n{call}")
    assert (reply.reasoning, reply.content, reply.finish_reason) == (thought, "", "tool_calls")
    assert reply.calls == [("write", {"text": "a<think>b"})] * 2
    call = call.replace("<think>", "")
    reply = exchange.read(f"{opening}Not {call}{call}, but\n{call}")
    assert (reply.reasoning, len(reply.calls)) == (f"Not {call}{call}, but", 1)
    for mention, cut_off in ((f"{call} would do.", False), (call[:-40], False), (call, True)):
        reply = exchange.read(f"{opening}So {mention}", cut_off)
        assert (reply.starts, reply.content, reply.reasoning[:3]) == ([], "", "So ")
        assert reply.reasoning == f"So {mention}" or family == "gemma4"


def test_an_enforced_call_streams_from_its_first_brace():
    exchange = Exchange("qwen3", stream=True, tool_choice="required")
    *early, _ = exchange.read('<tool_call>\n{"name": "weather", "arguments": {').pieces
    assert Reply(early).starts[0].name == "weather"


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3", '<tool_call>{"arguments": {"text": "a\\nb"}, "name": "write"}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "write", "arguments": {"text": "a\nb"}\n</tool_call>\n'),
        ("qwen3", '<tool_call>{"name": "write", "arguments": "{\\"text\\": \\"a\\\\nb\\"}"}'),
        ("qwen3-coder", "<function=write><parameter=text>a\nb</parameter></function>\n</tool_call>"),
        ("qwen3-coder", xml("write", text="a\nb").replace("</parameter>\n", "")),
        ("qwen3-coder", xml("write", text="a\nb").replace("</function>\n", "")),
        ("qwen3-coder", xml("write", text="a\nb").removesuffix("\n</function>\n</tool_call>")),
        ("kimi", written("kimi", ("write", {"text": "a\nb"})).removesuffix("<|tool_calls_section_end|>")),
        ("granite", '<tool_call>[{"name": "write", "arguments": {"text": "a\\nb"}}]'),
        (
            "mistral-nemo",
            '[TOOL_CALLS] [{"name": "write", "arguments": {"text": "a\\nb"}, "id": "a1B2c3D4e"}]',
        ),
        ("llama", '<|python_tag|>{"type": "function", "name": "write", "parameters": {"text": "a\\nb"}}'),
        ("gpt-oss", ' to=functions.write<|channel|>commentary json<|message|>{"text":"a\\nb"}'),
    ],
)
def test_slips_of_real_models_are_understood(family, text):
    reply = Exchange(family).read(text)
    assert (reply.calls, reply.content) == ([("write", {"text": "a\nb"})], "")


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": ["string", "null"]}, "2024-01-05", "2024-01-05"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "nul", "nul"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "007", "007"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '\n {"a": 1}\n', '\n {"a": 1}\n'),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "a</parameter>", "a</parameter>"),
        ({"type": "string"}, "a\n</function>\n</tool_call>", "a\n</function>\n</tool_call>"),
        ({"$ref": "#/properties/word"}, "12", "12"),
        ({"$ref": "#/properties/key"}, "12", 12),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": ["integer", "string"]}, "12", 12),
        ({"type": ["integer", "string"]}, "true", "true"),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "object"}, '{"a": [1.5]}', {"a": [1.5]}),
    ],
)
def test_xml_values_are_typed_by_the_schema(schema, text, expected):
    exchange = Exchange("qwen3-coder", tools=[tool("set", key=schema, word={"type": "string"})])
    assert json.dumps(exchange.read(xml("set", key=text)).calls) == json.dumps([("set", {"key": expected})])


def test_parts_keep_their_order_and_tags_in_thinking_are_text():
    call = written("qwen3", OSLO)
    reply = Exchange("qwen3").read(f"<think>\nMaybe {call}\n</think>\n\nFirst.\n{call}\n{call}\nLast.")
    assert (reply.reasoning, reply.content, reply.calls) == (f"Maybe {call}", "First.\nLast.", [OSLO, OSLO])
    assert [type(part) for part in reply.parts[1:]] == [
        AnswerText,
        *[CallStart, CallArguments] * 2,
        AnswerText,
    ]


def test_channels_carry_reasoning_with_and_without_tools():
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    reply = Exchange("gpt-oss", tools=[]).read(thought + said("gpt-oss", "Yes."))
    assert (reply.reasoning, reply.content, reply.finish_reason) == ("Hm.", "Yes.", "stop")
    preamble = "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
    exchange = Exchange("gpt-oss")
    reply = exchange.read(thought + preamble + written("gpt-oss", OSLO))
    assert (reply.reasoning, reply.content, reply.calls) == ("Hm.", "Looking.", [OSLO])
    assert exchange.codec.vocabulary.added["<|call|>"] in exchange.request.stop_token_ids


def test_without_tools_a_call_is_text():
    text = written("qwen3", OSLO)
    assert Exchange("qwen3", tools=[]).read(text).parts == [AnswerText(text)]


@pytest.mark.parametrize("family", [family for family in ONE_OF_EACH if family != "smollm"])
def test_every_split_gives_the_same_parts(family):
    rng, codec = random.Random(family), codec_of(family)
    tools = [
        Tool(**t["function"])
        for t in (tool("weather", days={"type": "integer"}), tool("write", text={"type": ["string", "null"]}))
    ]
    markup = [*codec.call_format.openers, *codec.call_format.tags]
    stock = [
        written(family, OSLO),
        written(family, FILE),
        said(family, "Hi"),
        *markup,
        " ",
        "\n",
        "<",
        "{",
        ";",
    ]

    def read(chunks, ending, held_chars):
        reader = CallReader(codec.call_format, tools, CallTextCache(ByteCache()), held_chars)
        parts = [part for chunk in chunks for part in reader.push(chunk)] + reader.push("", ending)
        assert all(getattr(part, "text", True) for part in parts)
        parts = [replace(part, id="") if isinstance(part, CallStart) else part for part in merged(parts)]
        return parts, reader.transcript.whole_calls

    seen_calls = 0
    for _ in range(100):
        text = "".join(rng.choices(stock, [6, 6, 3, *[1] * (len(stock) - 3)], k=rng.randint(1, 4)))
        for _ in range(rng.randrange(3)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + text[at + rng.choice([1, 5, 1000]) :]
        way = rng.choice(list(Ending)), rng.choice([0, 20, math.inf])
        parts, whole_calls = expected = read([text], *way)
        assert read(random_split(rng, text), *way) == read(text, *way) == expected, text
        assert whole(parts) == whole(read([text], way[0], math.inf)[0]), text
        assert sum(is_json(part.text) for part in parts if isinstance(part, CallArguments)) == whole_calls, (
            text
        )
        seen_calls += whole_calls
    assert seen_calls > 20


def whole(parts):
    return [(a.name, b.text) for a, b in pairwise(parts) if isinstance(a, CallStart) and is_json(b.text)]


def is_json(text):
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


@pytest.mark.parametrize("name", PARSER_NAMES)
def test_every_format_reads_what_it_tells_a_model_to_write(name):
    chosen = call_format(name, "")
    reader = CallReader(chosen, [Tool("weather")], CallTextCache(ByteCache()), 0)
    start, arguments = merged(reader.push(chosen.write([("weather", '{"city": "Oslo"}')]), Ending.TURN))
    assert (start.name, json.loads(arguments.text)) == ("weather", {"city": "Oslo"})
