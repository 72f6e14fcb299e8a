"""Reading calls out of a reply."""

import json
import math
import random
from dataclasses import replace
from itertools import pairwise

import pytest

from mlxserve.text.calls.formats import call_format
from mlxserve.text.calls.names import PARSER_NAMES
from mlxserve.text.calls.reader import CallReader
from mlxserve.text.calls.transcript import Ending
from mlxserve.text.parts import AnswerText, CallArguments, CallStart, merged
from mlxserve.text.tools import Tool
from mlxserve.text.written import WrittenCalls
from tests.text.families import (
    ONE_CALL_A_REPLY,
    ONE_OF_EACH,
    Exchange,
    Reply,
    codec_of,
    said,
    tool,
    written,
    xml,
)
from tests.text.support import ids, random_split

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
def test_a_call_that_is_cut_off_anywhere_ends_with_length_and_loses_nothing(family):
    exchange, text = Exchange(family), written(family, ("weather", {"city": "Xanadu", "days": 789}))
    whole = exchange.read(text).arguments[0]
    for chars in range(text.index("weather"), len(text)):
        reply = exchange.read(text[:chars], cut_off=True)
        assert reply.finish_reason == "length"
        if not reply.starts:
            assert text[:chars].startswith(reply.content)
            assert reply.content == text[:chars] or family == "gpt-oss"
        else:
            assert reply.starts[0].name == "weather"
            for value in ("Xanadu", "789"):
                assert value[: max(chars - text.index(value), 0)] in reply.arguments[0]
            assert whole.startswith(reply.arguments[0]) or family == "qwen3-coder"


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3", "Use <tool_call> to call a tool."),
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
        *((family, written(family, ("unknown", {"city": "Oslo"}))) for family in ONE_OF_EACH),
        ("qwen3-coder", "<tool_call>\n<function=weather>\n<parameter=city>\nOs"),
        ("qwen3-coder", "Write <function=weather>"),
        ("qwen3-coder", "Write <function=main> like this."),
        ("granite", "<|tool_call|>[weather]"),
        ("mistral-small-3.2", "[TOOL_CALLS]weather[ARGS]Oslo"),
        ("llama", '{"name": "Ada", "parameters": {"a": 1}}'),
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


def test_a_long_call_that_breaks_is_text_and_only_a_stream_keeps_its_start():
    start = f'{{"text": "{"word " * 20}"'
    text = f'So.\n<tool_call>\n{{"name": "write", "arguments": {start}quoted"}}}}\n</tool_call>'
    assert Exchange("qwen3").read(text).parts == [AnswerText(text)]
    reply = Exchange("qwen3", stream=True).read(text)
    assert (reply.content, reply.arguments, reply.finish_reason) == (text, [start], "stop")
    mixed = Exchange("qwen3").read(text + written("qwen3", OSLO))
    assert (mixed.content, mixed.calls, mixed.finish_reason) == (text, [OSLO], "tool_calls")


@pytest.mark.parametrize("junk", ["}", ', "days": 2}', " Done."])
def test_junk_after_a_whole_call_is_text(junk):
    call = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}' + "}" * ("days" not in junk)
    reply = Exchange("qwen3", stream=True).read(call + junk)
    assert (reply.calls, reply.content) == ([("weather", {"city": "Oslo"})], junk.strip())


def test_a_stop_string_does_not_pass_for_the_end_of_a_call():
    exchange = Exchange("qwen3-coder", stop="<parameter=days")
    tokens = ids(exchange.codec.assets, xml("weather", city="Oslo", days=2))
    pieces = exchange.pieces(tokens)
    reply = Reply(pieces[: 1 + [piece.finish_reason for piece in pieces].index("stop")])
    assert (reply.calls, "Oslo" in reply.content) == ([], True)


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
def test_habits_of_real_models_are_understood(family, text):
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
        reader = CallReader(codec.call_format, tools, WrittenCalls(), held_chars)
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
        assert runnable(parts) == runnable(read([text], way[0], math.inf)[0]), text
        assert sum(is_json(part.text) for part in parts if isinstance(part, CallArguments)) == whole_calls, (
            text
        )
        seen_calls += whole_calls
    assert seen_calls > 20


def runnable(parts):
    """The text, and the calls that are whole."""
    calls = [(a.name, b.text) for a, b in pairwise(parts) if isinstance(a, CallStart) and is_json(b.text)]
    return "".join(part.text for part in parts if isinstance(part, AnswerText)), calls


def is_json(text):
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


@pytest.mark.parametrize("name", PARSER_NAMES)
def test_every_format_reads_what_it_tells_a_model_to_write(name):
    chosen = call_format(name, "")
    reader = CallReader(chosen, [Tool("weather")], WrittenCalls(), 0)
    start, arguments = merged(reader.push(chosen.write([("weather", '{"city": "Oslo"}')]), Ending.TURN))
    assert (start.name, json.loads(arguments.text)) == ("weather", {"city": "Oslo"})
