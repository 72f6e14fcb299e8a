"""Tools and their history in the prompt."""

import json

import pytest

from mlxserve.core.errors import UserError
from mlxserve.text.calls.json_calls import Hermes
from mlxserve.text.codec import TextCodec
from mlxserve.text.prompt.call_text_cache import CallTextCache
from mlxserve.text.prompt.pieces import ByteCache
from mlxserve.text.prompt.template import Conversation
from mlxserve.text.tools import Tool
from tests.text.families import FAMILIES, ONE_CALL_A_REPLY, QUESTION, TOOLS, Exchange, codec_of, written
from tests.text.support import sentencepiece_assets, template

OSLO, ROME = ("weather", {"city": "Oslo", "days": 2}), ("weather", {"city": "Rome"})
SYSTEM = {"role": "system", "content": "Be brief."}


def say(role, content):
    return {"role": role, "content": content}


def calls_and_results(*calls):
    entries = [
        {"id": f"call_{i}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for i, (name, arguments) in enumerate(calls)
    ]
    results = [say("tool", f"Result {i}") | {"tool_call_id": f"call_{i}"} for i in range(len(calls))]
    return [say("assistant", None) | {"tool_calls": entries}, *results]


def assert_in_order(prompt, *texts):
    assert [prompt.count(text) for text in texts] == [1] * len(texts), prompt
    assert sorted(texts, key=prompt.index) == list(texts), prompt


def thought(exchange):
    return "Hm.\n</think>\n\n" if exchange.prompt.endswith("<think>\n") else ""


@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_tool_conversation_keeps_everything_in_its_place(family):
    messages = [
        *(SYSTEM, QUESTION, say("system", "Note A")),
        *(*calls_and_results(OSLO, ROME), say("developer", "Note B"), say("user", "Hurry")),
        *(
            say("assistant", "It is."),
            say("system", "Note C"),
            say("user", "Thanks"),
            say("system", "Note D"),
        ),
    ]
    prompt = Exchange(family, messages).prompt
    assert_in_order(
        prompt, "Is it warm?", "Note A", "Oslo", "Result 0", "Result 1", "Note B", "Hurry", "It is."
    )
    assert_in_order(prompt, "Oslo", "Rome", "Result 1", "It is.", "Note C", "Thanks", "Note D")
    assert [prompt.count(text) for text in ("Be brief.", "About weather.", "About write.")] == [1, 1, 1]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_call_that_a_template_shows_reads_back(family):
    exchange = Exchange(family, [QUESTION, *calls_and_results(OSLO)])
    shown = exchange.prompt[exchange.prompt.index("Is it warm?") : exchange.prompt.index("Result 0")]
    if family == "llama":
        shown = shown[shown.index("{") :]
    assert exchange.read(thought(exchange) + shown).calls == [OSLO]


# Mistral Nemo writes its id after a call has had to get ours, and mlx-lm's parsers give only values.
# Unless it thinks, Gemma's prompt ends in an empty block that its template later leaves out.
@pytest.mark.parametrize("family", [f for f in FAMILIES if f not in ("mistral-nemo", "kimi", "gemma4")])
def test_a_call_that_is_sent_back_continues_the_cached_text(family):
    messages = [SYSTEM, QUESTION]
    for turn in range(2):
        exchange = Exchange(family, messages)
        calls = [("write", {"text": f"é {turn}", "modes": [1, 2], "force": True}), OSLO]
        text = written(family, *calls[: 1 if family in {*ONE_CALL_A_REPLY, "llama"} else 2]).replace(
            "1, 2", "1,2"
        )
        if family == "gpt-oss":
            call = " to=functions.write<|channel|>commentary json" + text[text.index("<|message|>") :]
            text = f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{call}"
        elif family == "granite":
            text = text.replace("<|tool_call|>", "<tool_call> ")
        elif family == "qwen3":
            text = f"<think>\nHm.\n</think>\n\nLet me see.\n\n{text}"
        text = thought(exchange) + text
        messages += [*exchange.read(text).sent_back(), say("system", f"Note {turn}")]
        assert Exchange(family, messages).prompt.startswith(exchange.prompt + text)


@pytest.mark.parametrize("family", ["gpt-oss", "mistral-nemo", "mistral-small-3.2", "qwen3.6"])
@pytest.mark.parametrize(
    ("messages", "texts"),
    [
        ([SYSTEM], ["Be brief."]),
        ([SYSTEM, say("assistant", "Welcome."), QUESTION], ["Welcome.", "Is it warm?"]),
        ([QUESTION, calls_and_results(OSLO)[0], say("user", "Stop.")], ["Is it warm?", "Oslo", "Stop."]),
        ([SYSTEM, calls_and_results(OSLO)[1], QUESTION], ["Result 0", "Is it warm?"]),
        ([SYSTEM, *calls_and_results(OSLO)], ["Oslo", "Result 0"]),
    ],
    ids=["no user", "greeting", "interrupted call", "trimmed call", "trimmed question"],
)
def test_an_untidy_history_renders(family, messages, texts):
    prompt = Exchange(family, messages).prompt
    assert_in_order(prompt, *texts)
    assert "About weather." in prompt


def test_mistral_nemo_keeps_its_system_prompt_in_a_tool_loop():
    first = Exchange("mistral-nemo", [SYSTEM, QUESTION]).prompt
    assert Exchange("mistral-nemo", [SYSTEM, QUESTION, *calls_and_results(OSLO)]).prompt.startswith(first)


@pytest.mark.parametrize("family", ["qwen3", "granite"])
def test_what_the_client_changed_is_shown_as_it_sent_it(family):
    history = Exchange(family).read(written(family, ("write", {"force": True}))).sent_back()
    assert "Added" in Exchange(family, [QUESTION, history[0] | {"content": "Added"}, history[1]]).prompt
    history[0]["tool_calls"][0]["function"]["arguments"] = '{"force":1}'
    assert '{"force": 1}' in Exchange(family, [QUESTION, *history]).prompt


def test_the_least_recently_used_spelling_is_forgotten_first():
    calls = CallTextCache(ByteCache(25_000))
    value = {"text": "x" * 10_000}
    for call_id in "abc":
        calls.remember(call_id, json.dumps(value))
        assert calls.recall("a", value)
    assert [bool(calls.recall(call_id, value)) for call_id in "abc"] == [True, False, True]


@pytest.mark.parametrize(
    "systems",
    [
        "",
        "{{ messages[0].content if messages[0].role == 'system' }}",
        "{{ messages | selectattr('role', 'eq', 'system') | join(' ', 'content') }}",
        "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list | last }}",
        "{{ raise_exception('No system') if messages[0].role == 'system' }}",
    ],
    ids=["drops all", "drops late ones", "hoists", "keeps the last", "refuses"],
)
def test_system_messages_survive_any_template(systems):
    source = systems + "{% for m in messages if m.role != 'system' %}[{{ m.content }}]{% endfor %}"
    messages = [SYSTEM, QUESTION, say("assistant", "It is."), say("system", "Note"), say("user", "Thanks")]
    prompt = TextCodec(sentencepiece_assets(), source).prompt(Conversation(messages)).text
    assert_in_order(prompt, "Be brief.", "Is it warm?", "It is.", "Note", "Thanks")


def test_a_model_that_knows_no_tools_is_told_in_its_system_prompt():
    system, *rest = Exchange("smollm", [SYSTEM, QUESTION, *calls_and_results(OSLO)]).prompt.split(
        "<|im_end|>"
    )
    assert_in_order(system, "Be brief.", json.dumps(TOOLS[0]["function"]["parameters"]), "<tool_call>")
    assert rest[1:3] == [
        f"\n<|im_start|>assistant\n{written('smollm', OSLO)}",
        "\n<|im_start|>user\n<tool_response>\nResult 0\n</tool_response>",
    ]


def test_the_parser_flag_overrides_the_template_and_the_model_is_told():
    codec = TextCodec(codec_of("qwen3").assets, template("qwen3-coder"), tool_call_parser="hermes")
    prompt = codec.prompt(Conversation([QUESTION], tools=[Tool("weather")])).text
    assert isinstance(codec.call_format, Hermes)
    assert ('<tool_call>\n{"name"' in prompt, "<function=" in prompt) == (True, False)
    with pytest.raises(UserError, match=r"hermes.*--tool-call-parser"):
        TextCodec(sentencepiece_assets(), tool_call_parser="hermit")
