"""Results reach the model with their own calls, and no template drops or refuses a message's text."""

import random
import re

import pytest

from mlxserve.text.codec import TextCodec
from mlxserve.text.prompt import pairing
from tests.text.families import QUESTION, TOOLS, codec_of
from tests.text.prompts import (
    APIS,
    assert_in_order,
    body_in,
    calls,
    every_template,
    result,
    say,
    text_of,
    tokens_of,
)
from tests.text.support import sentencepiece_assets

OSLO, ROME = ("a", "weather", {"city": "Oslo"}), ("b", "forecast", {"city": "Rome"})
COLD, HOT = result("a", "Cold"), result("b", "Hot")
NO_RESULT = "The call was not carried out."


def prompt(*messages, family="qwen3", api="chat"):
    return text_of(family, body_in(api, [QUESTION, *messages]), api)


def responses(*messages):
    return re.findall(r"<tool_response>\n(.*?)\n</tool_response>", prompt(*messages), re.DOTALL)


@pytest.mark.parametrize("api", APIS)
def test_the_order_of_results_changes_no_prompt(api):
    for family in [*every_template(), "granite", "llama"]:
        in_order = prompt(calls(OSLO, ROME), COLD, HOT, family=family, api=api)
        assert_in_order(in_order, "Oslo", "Cold", "Hot")
        assert prompt(calls(OSLO, ROME), HOT, COLD, family=family, api=api) == in_order
        assert prompt(calls(OSLO), calls(ROME), HOT, COLD, family=family, api=api) == in_order


@pytest.mark.parametrize("api", APIS)
def test_a_message_between_results_follows_them(api):
    hurry = say("user", "Hurry")
    assert prompt(calls(OSLO, ROME), HOT, hurry, COLD, api=api) == prompt(
        calls(OSLO, ROME), COLD, HOT, hurry, api=api
    )


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([HOT], [NO_RESULT, "Hot"]),
        ([COLD], ["Cold"]),
        ([COLD, result("a", "Windy"), HOT], ["Cold\n\nWindy", "Hot"]),
        ([HOT, result(None, "Cold")], ["Cold", "Hot"]),
        ([result(None, "Cold"), result("", "Hot")], ["Cold", "Hot"]),
        ([say("tool", "Hot", name="forecast"), say("tool", "Cold", name="weather")], ["Cold", "Hot"]),
        ([result("forecast", "Hot"), result("weather", "Cold")], ["Cold", "Hot"]),
        ([result("x", "Cold"), result("y", "Hot")], ["Cold", "Hot"]),
        (
            [result("x", "Wet"), HOT],
            [
                NO_RESULT,
                "Hot",
                "[This is the result of a call that the conversation no longer holds.]\n\nWet",
            ],
        ),
    ],
    ids=["gap", "missing", "twice", "one id", "no ids", "names", "names as ids", "own ids", "orphan"],
)
def test_untidy_results_never_go_to_another_call(results, expected):
    assert responses(calls(OSLO, ROME), *results) == expected


@pytest.mark.parametrize("shared", ["call_0", ""])
def test_calls_that_share_an_id_take_their_results_in_turn(shared):
    history = [calls((shared, *OSLO[1:]), (shared, *ROME[1:])), result(shared, "Cold"), result(shared, "Hot")]
    assert responses(*history) == ["Cold", "Hot"]
    assert_in_order(prompt(*history, family="gemma4"), "response:weather", "Cold", "response:forecast", "Hot")
    assert_in_order(prompt(*history, family="gpt-oss"), "Oslo", "Cold", "Rome", "Hot")


def test_an_id_that_each_turn_uses_again_means_the_latest_call():
    again = [calls(("a", "weather", {"city": "Bern"}), ROME), HOT, result("a", "Mild")]
    assert responses(calls(OSLO), COLD, *again) == ["Cold", "Mild", "Hot"]


def test_a_result_that_comes_turns_later_names_its_call():
    late = '[This is the result of the earlier call weather({"city": "Oslo"}).]\n\nCold'
    waiting = [calls(OSLO), say("user", "Go on")]
    assert responses(*waiting, say("assistant", "Waiting."), COLD) == [late]
    assert responses(*waiting, calls(ROME), COLD) == [NO_RESULT, late]


def test_many_late_results_do_not_multiply_the_cost_of_a_long_call(monkeypatch):
    written, as_json = [], pairing.as_json
    monkeypatch.setattr(pairing, "as_json", lambda value: written.append(value) or as_json(value))
    name, arguments = "n" * 300, {"text": "x" * 300}
    shown = responses(calls(("a", name, arguments)), COLD, say("assistant", "Done."), *[COLD] * 3)
    assert shown == ["Cold", *["[This is the result of the earlier call …(…).]\n\nCold"] * 3]
    assert written == [arguments]


def random_history(rng):
    """Return messages in any order, and the texts of theirs that the model must see."""
    messages, texts = [], []
    for position in range(rng.randint(1, 7)):
        role = rng.choice(
            ["system", "developer", "user", "user", "assistant", "call", "call", "tool", "tool"]
        )
        text, call_ids = rng.choice([f"text-{position}."] * 4 + [""]), rng.choices("abc", k=rng.randint(1, 2))
        if role == "call":
            messages.append(
                calls(*((i, "weather", {"city": f"city-{position}."}) for i in call_ids), content=text)
            )
            texts.append(f"city-{position}.")
        else:
            messages.append(result(call_ids[0], text) if role == "tool" else say(role, text))
        texts.append(text)
    return messages, texts


def test_no_template_refuses_a_history_or_drops_its_text():
    for family in [*every_template(), "granite", "llama"]:
        rng = random.Random(family)
        for _ in range(60):
            messages, texts = random_history(rng)
            shown = text_of(family, {"messages": messages, "tools": rng.choice([TOOLS, []])})
            if family == "gpt-oss":  # to which text with a call is thinking, and is dropped after an answer
                texts = {*texts} - {
                    message["content"] for message in messages if message["role"] == "assistant"
                }
            assert [text for text in texts if text not in shown] == [], (family, messages)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("mistral-nemo", '[/INST]Let me see.[TOOL_CALLS][{"name": "weather"'),
        ("llama", "Let me see.<|eot_id|>"),
    ],
)
def test_text_that_comes_with_a_call_is_shown_before_it(family, expected):
    assert expected in prompt(calls(OSLO, content="Let me see."), COLD, family=family)


@pytest.mark.parametrize(
    "answer",
    [
        "Qwen ends with </think> and goes on.",
        "Use <think> and\n</think> as tags.",
        "<think>a</think>Qwen ends with</think>, always.",
    ],
)
def test_an_answer_that_mentions_the_end_of_thinking_is_not_cut_there(answer):
    assert answer.removeprefix("<think>a</think>") in prompt(say("assistant", answer), QUESTION)


@pytest.mark.parametrize(
    "content",
    [
        "{% for part in m.content %}{{ part.text if part.type == 'text' }}{% endfor %}",
        "{{ m.content[0].text if m.role == 'system' else m.content + '' }}",
        "{{ m.content | map(attribute='text') | join }}",
    ],
    ids=["only parts", "parts for the system", "mapped parts"],
)
def test_a_template_that_reads_only_lists_of_parts_gets_the_text(content):
    codec = TextCodec(
        sentencepiece_assets(), f"{{% for m in messages %}}{{{{ m.role }}}}:{content};{{% endfor %}}"
    )
    messages = [say("system", "Be brief."), QUESTION, say("assistant", "It is."), say("user", "Thanks")]
    shown = codec.decode(tokens_of(codec, {"messages": messages}))
    assert shown == "system:Be brief.;user:Is it warm?;assistant:It is.;user:Thanks;"


def test_a_template_that_only_mentions_developers_gets_a_system_prompt():
    source = (
        "By a developer.{% for m in messages if m.role in ('system', 'user') %}{{ m.content }}{% endfor %}"
    )
    codec = TextCodec(codec_of("qwen3").assets, source)
    tokens = tokens_of(codec, {"messages": [say("developer", "Be brief."), QUESTION]})
    assert codec.decode(tokens) == "By a developer.Be brief.Is it warm?"


def test_calls_that_a_template_refuses_are_shown_as_text():
    refusal = (
        "{{ raise_exception('Only one call') if messages | selectattr('tool_calls') | list | length > 1 }}"
    )
    codec = TextCodec(codec_of("qwen3").assets, refusal + codec_of("qwen3").assets.chat_template)
    shown = codec.decode(tokens_of(codec, {"messages": [QUESTION, calls(OSLO), COLD, calls(ROME), HOT]}))
    assert_in_order(shown, "Oslo", "Cold", "Rome", "Hot")
