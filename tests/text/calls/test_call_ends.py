"""Where a call begins and ends, when drafts, examples, prose and files use its tags too."""

import json

import pytest

from mlxserve.text.calls.json_text import invalid_ending
from mlxserve.text.parts import AnswerText
from tests.text.calls.test_calls import is_json
from tests.text.families import Exchange, written, xml

OSLO = ("weather", {"city": "Oslo"})
XML = xml("weather", city="Oslo")
GLM = "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>"
GEMMA = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'
XML_DRAFT = "Draft:\n<tool_call>\n<function=write>\n<parameter=text>\nhello... wait, the weather first."
HALF = "<function>\n<parameter>a</parameter>\n</function>\n"


def read(family, text, cut_off=False):
    """Return the whole reply, having checked that a stream gives the same calls to run."""
    whole, streamed = (
        Exchange(family, stream=stream, reasoning_effort="none").read(text, cut_off)
        for stream in (False, True)
    )
    assert list(filter(is_json, streamed.arguments)) == whole.arguments
    return whole


@pytest.mark.parametrize(
    ("family", "thought", "call"),
    [
        ("qwen3.5-think", XML_DRAFT, XML),
        ("qwen3.5-think", "I could do <function=write><parameter=text> but no.", XML),
        ("qwen3.5-think", f"Maybe\n{XML}", XML),
        ("qwen3", '<tool_call>{"name": "write", "arguments": {"text": "no.', written("qwen3", OSLO)),
        ("glm-4.7-flash", "I need no <tool_call> here.", GLM),
        ("glm-4.7-flash", "Draft <tool_call>write<arg_key>text</arg_key><arg_value>no.", GLM),
        ("gemma4", "I need no <|tool_call> here.", GEMMA),
    ],
)
def test_closing_the_thinking_ends_a_draft_at_once(family, thought, call):
    opening = {"gemma4": "<|channel>thought\n", "qwen3": "<think>\n"}.get(family, "")
    thinking = opening + thought + ("<channel|>" if family == "gemma4" else "\n</think>\n\n")
    for stream in (False, True):
        reply = Exchange(family, stream=stream).read(thinking + call)
        assert (reply.reasoning, reply.content, reply.calls) == (thought, "", [OSLO])
    pieces = Exchange(family, stream=True).read(thinking + "Some words. " * 20).pieces
    assert "".join(piece.content for piece in pieces[:-10]).startswith("Some words. " * 10)


def test_a_draft_does_not_swallow_a_call_if_the_thinking_is_never_closed():
    reply = Exchange("qwen3.5-think").read(f"{XML_DRAFT}\n{XML}")
    assert (reply.reasoning, reply.starts) == (f"{XML_DRAFT}\n{XML}", [])


def test_a_closed_thinking_leaves_its_tag_to_an_argument():
    reply = Exchange("qwen3.5-think").read("So.\n</think>\n\n" + xml("write", text="a\n</think>\n\nb"))
    assert reply.calls == [("write", {"text": "a\n</think>\n\nb"})]


def test_cut_arguments_end_beyond_repair_whatever_their_strings_hold():
    start = json.dumps({"a": '"[', "text": '  "key": ["value",\n' * 50_000})
    assert [invalid_ending(start[:-cut]) for cut in (1, 2)] == [",]", '",]']


@pytest.mark.parametrize("rest", ["", "more lines\n", "see <tool_call> and </tool_call>\n", "<tool_call>\n"])
@pytest.mark.parametrize("opener", ["<tool_call>\n", ""])
def test_a_file_that_seems_to_end_its_function_is_whole_or_no_call(opener, rest):
    text = opener + xml("write", text=f"{'word ' * 20}{HALF}{rest}END").removeprefix("<tool_call>\n")
    assert read("qwen3-coder", text).calls == [("write", {"text": f"{'word ' * 20}{HALF}{rest}END"})]
    cut = text.partition("END")[0]
    assert read("qwen3-coder", cut, cut_off=True).parts == [AnswerText(cut)]
    streamed = Exchange("qwen3-coder", stream=True).read(cut, cut_off=True)
    assert (streamed.finish_reason, streamed.broken_call) == ("length", None)


def test_a_call_may_follow_one_whose_outer_tag_was_not_closed():
    assert read("qwen3-coder", XML.removesuffix("</tool_call>") + XML).calls == [OSLO, OSLO]


@pytest.mark.parametrize("family", ["qwen3", "qwen3-coder", "glm-4.7-flash"])
@pytest.mark.parametrize(
    "rest", ["\nprint(end)", ";\nprint(end)", ", more", "] + x", "{x}", " see <tool_call>"]
)
def test_text_before_the_closing_tag_shows_that_a_string_ended_early(family, rest):
    text = '<tool_call>{"name": "write", "arguments": {"text": "end = "}}' + rest + "\n</tool_call>"
    assert read(family, text).parts == [AnswerText(text)]


def test_a_stray_bracket_before_the_closing_tag_does_no_harm():
    assert read("qwen3", written("qwen3", OSLO).replace("}}", "}}}")).calls == [OSLO]


@pytest.mark.parametrize(
    "family", ["qwen3", "granite", "llama", "mistral-nemo", "mistral-small-3.2", "gpt-oss"]
)
@pytest.mark.parametrize("padding", ["", "word " * 20])
def test_an_example_within_a_malformed_call_is_text(family, padding):
    example = "<|python_tag|>" * (family == "llama") + written(family, OSLO)
    text = written(family, ("write", {"text": "X"})).replace(
        '"X"', f'"{padding}Say "hi". So:\n{example}\nor\n{example}\nend"'
    )
    assert read(family, text).parts == [AnswerText(text)]
    if family == "qwen3":
        assert Exchange(family).read(f"{text}\n{example}").calls == [OSLO]


@pytest.mark.parametrize(
    ("family", "text", "call"),
    [
        ("qwen3", "<tool_call>{'name': 'write', 'text': 'CALL'}</tool_call>", written("qwen3", OSLO)),
        ("qwen3-coder", xml("what?!", text="CALL"), XML),
        ("glm-4.7-flash", "<tool_call>write<arg_key>text<arg_value><b>CALL</arg_value></tool_call>", GLM),
    ],
)
def test_a_malformed_call_ends_at_its_own_closing_tag(family, text, call):
    text = text.replace("CALL", f"\n{call}\n")
    reply = read(family, text + call)
    assert (reply.content, reply.calls) == (text, [OSLO])


def test_a_call_may_follow_a_mention_of_its_opener():
    reply = read("qwen3", "I use <tool_call> for it.\n" + written("qwen3", OSLO))
    assert (reply.content, reply.calls) == ("I use <tool_call> for it.", [OSLO])


@pytest.mark.parametrize(
    ("family", "call", "tag"), [("qwen3-coder", XML, "</parameter>"), ("glm-4.7-flash", GLM, "</arg_value>")]
)
def test_prose_that_ends_in_a_closing_tag_does_not_reopen_a_call(family, call, tag):
    reply = read(family, f"{call}\nThat ends in {tag}")
    assert (reply.calls, reply.content) == ([OSLO], f"That ends in {tag}")


def test_some_closing_tags_after_a_whole_call_could_be_prose_or_its_value():
    text = f"{XML}\nThat ends in </parameter></function>"
    assert read("qwen3-coder", text).parts == [AnswerText(text)]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("llama", '{"name": "Bob", "parameters": {"age": 3}}'),
        ("qwen3-coder", "The tag <function=foo></function> is the syntax."),
        ("qwen3-coder", "Like this:\n<function=foo></function>"),
        ("qwen3", 'Write <tool_call>{"name": "foo", "arguments": {}}</tool_call> for it.'),
        ("glm-4.7-flash", "The <tool_call>foo</tool_call> tag wraps calls."),
    ],
)
def test_prose_calls_no_tool_that_was_not_offered(family, text):
    assert read(family, text).parts == [AnswerText(text)]
