"""A field that would change the reply is obeyed or refused on every route, in any server's spelling."""

import importlib
import json
import logging
from dataclasses import replace

import pytest

from mlxserve.core.request import Sampling
from mlxserve.server.anthropic.request import CountRequest, MessageRequest
from mlxserve.server.http.errors import ApiError
from mlxserve.server.openai.chat import ChatOptions
from mlxserve.server.openai.completions import CompletionOptions
from mlxserve.server.openai.embeddings import EmbeddingOptions
from mlxserve.server.parsing import respelling
from mlxserve.server.parsing.body import read_fields
from mlxserve.server.parsing.known_fields import GENERATION_FIELDS, Hint, Refused, Synonym
from mlxserve.server.responses.request import ResponseRequest
from mlxserve.text.codec import TextCodec
from mlxserve.text.defaults import RequestDefaults
from mlxserve.text.grammar.reply_grammar import GrammarOutput, JsonOutput
from tests.server import agents
from tests.server.agents import CITY
from tests.server.support import CONTEXT_TOKENS, HELLO, serve
from tests.text.support import qwen_assets, sentencepiece_assets

CHAT, COMPLETIONS, RESPONSES, MESSAGES = ROUTES = ("chat/completions", "completions", "responses", "messages")
CONVERSATIONS = (CHAT, RESPONSES, MESSAGES)
BODIES = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "Hello"},
    RESPONSES: {"input": "Hello"},
    MESSAGES: {"messages": HELLO, "max_tokens": 200},
}
CLASSES = {
    CHAT: ChatOptions,
    COMPLETIONS: CompletionOptions,
    RESPONSES: ResponseRequest,
    MESSAGES: MessageRequest,
}
NO_THINKING = "<think>\n\n</think>\n\n"


def post(endpoint, route, fields):
    return endpoint.http.post(f"/v1/{route}", json=BODIES[route] | fields)


def sent(endpoint, route, fields):
    """Return the request that the engine got."""
    response = post(endpoint, route, fields)
    assert response.status_code == 200, (fields, response.text)
    return endpoint.engine.requests[-1]


def refusal(endpoint, route, fields):
    response = post(endpoint, route, fields)
    assert response.status_code == 400, (fields, response.text)
    return response.json()["error"]["message"]


def read(route, fields):
    return read_fields(BODIES[route] | fields, CLASSES[route])


def nested(name, value):
    outer, _, inner = name.partition(".")
    return {outer: {inner: value} if inner else value}


@pytest.fixture(scope="module")
def with_defaults():
    defaults = RequestDefaults(Sampling(seed=4), max_tokens=20)
    with serve(TextCodec(qwen_assets(), defaults=defaults)) as endpoint:
        yield endpoint


@pytest.mark.parametrize("route", ROUTES)
def test_minus_one_is_a_random_seed_and_no_limit_whatever_the_servers_defaults(with_defaults, route):
    assert sent(with_defaults, route, {}).sampling.seed is not None
    for fields in ({"seed": -1}, {"options": {"seed": -1}}):
        assert sent(with_defaults, route, fields).sampling.seed is None
    for fields in ({"max_tokens": -1}, {"n_predict": -1}, {"options": {"num_predict": -2}}):
        request = sent(with_defaults, route, {"max_tokens": None} | fields)
        assert len(request.prompt) + request.max_tokens == CONTEXT_TOKENS


@pytest.mark.parametrize("route", ROUTES)
def test_every_name_for_the_limit(qwen, route):
    names = "max_tokens max_completion_tokens max_output_tokens max_new_tokens n_predict options.num_predict"
    for name in names.split():
        assert sent(qwen, route, {"max_tokens": None} | nested(name, 7)).max_tokens == 7
        assert f"Invalid {name}:" in refusal(qwen, route, {"max_tokens": None} | nested(name, -7))


@pytest.mark.parametrize("route", ROUTES)
def test_other_names_for_sampling(qwen, route):
    plain = sent(qwen, route, {}).sampling
    ollama = {"temperature": 0.1, "top_k": 3, "top_p": 0.4, "min_p": 0.2, "presence_penalty": 1}
    for fields, changes in [
        ({"repeat_penalty": 1.3}, {"repetition_penalty": 1.3}),
        ({"options": {"repeat_penalty": 1.3, "num_ctx": 2048}}, {"repetition_penalty": 1.3}),
        ({"options": ollama}, ollama),
        ({"repeat_last_n": 64}, {"repetition_window": 64}),
        ({"repetition_context_size": 20}, {"repetition_window": 20}),
        ({"repeat_penalty": 1.3, "repeat_last_n": -1}, {"repetition_penalty": 1.3}),
        ({"repeat_penalty": 1.3, "repeat_last_n": 0}, {}),
        ({"typical_p": 0.9}, {"typical_p": 0.9}),
        ({"logit_bias": [[5, 1.5], [6, False]]}, {"logit_bias": ((5, 1.5), (6, -100))}),
    ]:
        assert sent(qwen, route, fields).sampling == replace(plain, **changes)


@pytest.mark.parametrize("route", ROUTES)
def test_every_name_for_stop_strings(qwen, route):
    qwen.engine.say("Ahoy STOP and more")
    for name in ("stop", "stop_sequences", "options.stop"):
        text = post(qwen, route, nested(name, [" STOP"])).text
        assert ('"Ahoy"' in text, "and more" in text) == (True, False)


@pytest.mark.parametrize("route", CONVERSATIONS)
def test_every_switch_for_thinking(qwen, route):
    for name, on, off in [
        ("enable_thinking", True, False),
        ("think", True, False),
        ("think", "high", "none"),
        ("thinking.type", "enabled", "disabled"),
        ("reasoning", "on", "off"),
        ("reasoning.enabled", True, False),
        ("reasoning.effort", "high", "none"),
        ("reasoning_effort", "high", "none"),
        ("chat_template_kwargs.enable_thinking", True, False),
    ]:
        for value in (on, off):
            sent(qwen, route, nested(name, value))
            assert agents.prompt(qwen).endswith(NO_THINKING) == (value == off), (name, value)


@pytest.mark.parametrize("route", CONVERSATIONS)
def test_every_name_for_a_thinking_budget(qwen, route):
    expected = sent(qwen, CHAT, {"thinking_token_budget": 9}).grammar
    assert "max_tokens=9" in expected
    for name in (
        "thinking_budget",
        "thinking_budget_tokens",
        "reasoning_budget_tokens",
        "reasoning.max_tokens",
    ):
        assert sent(qwen, route, nested(name, 9)).grammar == expected
        assert sent(qwen, route, nested(name, -1)).grammar is None
    assert sent(qwen, route, {"thinking": {"type": "enabled", "budget_tokens": 9}}).grammar == expected


@pytest.mark.parametrize("route", CONVERSATIONS)
def test_parallel_calls_can_be_turned_off_in_every_api(qwen, route):
    tool = {
        CHAT: {"function": agents.OPENAI_TOOL},
        RESPONSES: agents.OPENAI_TOOL,
        MESSAGES: agents.ANTHROPIC_TOOL,
    }
    fields = {"parallel_tool_calls": False, "think": False}
    expected = sent(agents.with_room(qwen), CHAT, fields | {"tools": [tool[CHAT]]}).grammar
    assert expected is not None
    assert sent(qwen, route, fields | {"tools": [tool[route]]}).grammar == expected


@pytest.mark.parametrize("fields", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}])
def test_a_chat_can_leave_its_thinking_out_of_the_reply(qwen, fields):
    qwen.engine.say(agents.thought("Secret") + "Answer")
    assert "Secret" in post(qwen, CHAT, {}).text
    for stream in (False, True):
        text = post(qwen, CHAT, fields | {"stream": stream}).text
        assert ("Secret" in text, "Answer" in text) == (False, True)
    assert "Leave it out" in refusal(qwen, RESPONSES, fields)


FLAT = {"type": "json_schema", "schema": CITY}
GBNF = 'root ::= "yes" | "no"'
FORMATS = [
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}, JsonOutput(CITY)),
    ({"response_format": {"type": "json_object", "schema": CITY}}, JsonOutput(CITY)),
    ({"response_format": {"type": "json_object"}, "json_schema": CITY}, JsonOutput(CITY)),
    ({"response_format": FLAT, "guided_json": json.dumps(CITY)}, JsonOutput(CITY)),
    ({"json_schema": CITY, "grammar": ""}, JsonOutput(CITY)),
    ({"structured_outputs": {"json": CITY}}, JsonOutput(CITY)),
    ({"format": CITY}, JsonOutput(CITY)),
    ({"format": "json"}, JsonOutput({"type": "object"})),
    ({"format": ""}, None),
    ({"text": {"format": FLAT}}, JsonOutput(CITY)),
    ({"text": {"format": FLAT | {"strict": True}}}, JsonOutput(CITY, strict=True)),
    ({"text": {"format": FLAT | {"description": "A town."}}}, JsonOutput(CITY | {"description": "A town."})),
    (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY, "strict": True}}},
        JsonOutput(CITY, strict=True),
    ),
    ({"output_config": {"format": FLAT}}, JsonOutput(CITY, strict=True)),
    ({"output_format": FLAT}, JsonOutput(CITY, strict=True)),
    ({"grammar": GBNF}, GrammarOutput(GBNF)),
    ({"guided_grammar": GBNF}, GrammarOutput(GBNF)),
    ({"structured_outputs": {"grammar": GBNF}}, GrammarOutput(GBNF)),
]


@pytest.mark.parametrize("route", ROUTES)
def test_every_spelling_of_a_format(qwen, route):
    for fields, expected in FORMATS:
        assert read(route, fields).output() == expected, fields
    assert '"city"' in sent(qwen, route, {"response_format": {"type": "json_object", "schema": CITY}}).grammar
    assert '"yes"' in sent(qwen, route, {"grammar": GBNF}).grammar


def test_a_response_repeats_its_settings_under_its_own_names(qwen):
    chat_format = {"type": "json_schema", "json_schema": {"name": "town", "schema": CITY, "strict": True}}
    fields = {"max_tokens": 9, "response_format": chat_format, "reasoning_effort": "low"}
    response = qwen.sdk.responses.create(model="any", input="Hello", extra_body=fields)
    assert (response.max_output_tokens, response.reasoning.effort) == (9, "low")
    assert response.text.format.to_dict(exclude_none=True) == FLAT | {"name": "town", "strict": True}
    assert post(qwen, RESPONSES, {"max_output_tokens": -1}).json()["max_output_tokens"] is None


@pytest.mark.parametrize("route", CONVERSATIONS)
def test_two_spellings_must_agree(qwen, route):
    assert sent(qwen, route, {"max_tokens": 5, "n_predict": 5.0}).max_tokens == 5
    assert sent(qwen, route, {"max_tokens": 5, "max_completion_tokens": 6}).max_tokens == 6
    for fields, words in [
        ({"max_tokens": 5, "n_predict": -1}, "max_tokens and n_predict"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repeat_penalty and repetition_penalty"),
        ({"temperature": 0, "options": {"temperature": 1}}, "temperature and options.temperature"),
        ({"think": True, "thinking": {"type": "disabled"}}, "think and thinking.type"),
        (
            {"reasoning_effort": "low", "reasoning": {"effort": "high"}},
            "reasoning_effort and reasoning.effort",
        ),
        ({"think": False, "chat_template_kwargs": {"enable_thinking": True}}, "disagrees"),
        ({"enable_thinking": True, "reasoning_effort": "none"}, "disagrees"),
        ({"enable_thinking": False, "reasoning_effort": "high"}, "disagrees"),
        ({"format": "json", "response_format": FLAT}, "format and response_format"),
        ({"json_schema": {"type": "array"}, "response_format": FLAT}, "only one format"),
        ({"json_schema": CITY, "grammar": GBNF}, "only one format"),
    ]:
        assert words in refusal(qwen, route, fields)


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        (CHAT, {"mirostat": 2}, "mirostat here. Leave it out, or set it to 0. Sampling is set by"),
        (CHAT, {"options": {"mirostat": 2}}, "options.mirostat"),
        (CHAT, {"system": "Be brief."}, "the role system"),
        (CHAT, {"format": "yaml"}, '"json" or a JSON schema'),
        (CHAT, {"thinking": {"type": "deep"}}, "thinking.type"),
        (CHAT, {"response_format": {"schema": CITY}}, "json_schema"),
        (COMPLETIONS, {"think": False}, "think here. Leave it out. It works in /v1/chat/completions."),
        (COMPLETIONS, {"tools": [{"type": "function"}]}, "/v1/chat/completions"),
        (RESPONSES, {"logprobs": True}, "/v1/chat/completions"),
        (RESPONSES, {"messages": HELLO, "input": None}, "Rename messages"),
        (MESSAGES, {"n_cmpl": 2}, "set it to 1"),
        (MESSAGES, {"continue_final_message": True}, "/v1/chat/completions"),
    ],
)
def test_what_a_route_cannot_obey_is_refused_with_a_remedy(qwen, route, fields, words):
    assert words in refusal(qwen, route, fields)
    assert qwen.engine.requests == []


@pytest.mark.parametrize("route", ROUTES)
def test_every_field_that_a_route_lacks_is_refused_unless_neutral_or_a_hint(route):
    plain, declared = read(route, {}), CLASSES[route].model_fields
    for name, entry in GENERATION_FIELDS.items():
        if name.partition(".")[0] in declared or isinstance(entry, Synonym):
            continue
        for value in ["something"] if isinstance(entry, Hint) else entry.neutral:
            assert read(route, nested(name, value)) == plain, name
        if isinstance(entry, Refused):
            with pytest.raises(ApiError, match="Leave it out") as caught:
                read(route, nested(name, "something"))
            assert (caught.value.param, caught.value.code) == (name, "unsupported_parameter")


@pytest.mark.parametrize("route", ROUTES)
def test_every_synonym_leads_to_a_field_or_to_a_refusal(route):
    for entry in GENERATION_FIELDS.values():
        for name in filter(None, (entry.name, entry.name_for_level)) if isinstance(entry, Synonym) else ():
            assert name in CLASSES[route].model_fields or isinstance(GENERATION_FIELDS[name], Refused)


@pytest.mark.parametrize(
    ("fields", "sdk_type"),
    [
        (ChatOptions, "openai.types.chat.completion_create_params:CompletionCreateParamsStreaming"),
        (CompletionOptions, "openai.types.completion_create_params:CompletionCreateParamsStreaming"),
        (ResponseRequest, "openai.types.responses.response_create_params:ResponseCreateParamsStreaming"),
        (EmbeddingOptions, "openai.types.embedding_create_params:EmbeddingCreateParams"),
        (MessageRequest, "anthropic.types.message_create_params:MessageCreateParamsStreaming"),
        (MessageRequest, "anthropic.types.beta.message_create_params:MessageCreateParamsStreaming"),
        (CountRequest, "anthropic.types.beta.message_count_tokens_params:MessageCountTokensParams"),
    ],
)
def test_every_field_of_the_official_sdks_has_a_place(fields, sdk_type):
    module, name = sdk_type.split(":")
    names = set(getattr(importlib.import_module(module), name).__annotations__) - {"betas"}  # a header
    placed = {*fields.model_fields, *fields.unimplemented, *(name.partition(".")[0] for name in fields.known)}
    assert names - placed == set()


def test_a_client_that_sends_all_of_llama_cpps_defaults_is_served_without_a_warning(qwen, caplog):
    respelling._log_once.cache_clear()
    defaults = {
        **{"n_predict": -1, "seed": -1, "n_keep": 0, "n_probs": 0, "min_keep": 0, "grammar": "", "lora": []},
        **{"dynatemp_range": 0.0, "dynatemp_exponent": 1.0, "xtc_probability": 0.0, "xtc_threshold": 0.1},
        **{"typ_p": 1.0, "top_n_sigma": -1.0, "repeat_penalty": 1.0, "mirostat": 0, "mirostat_tau": 5.0},
        **{"dry_multiplier": 0.0, "dry_base": 1.75, "dry_allowed_length": 2, "dry_penalty_last_n": -1},
        **{"cache_prompt": True, "timings_per_token": True, "reasoning_format": "auto", "logit_bias": []},
    }
    assert sent(qwen, CHAT, defaults) == sent(qwen, CHAT, {})
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_an_unknown_field_is_named_in_the_log_once_and_without_its_value(qwen, caplog):
    respelling._log_once.cache_clear()
    for _ in range(2):
        sent(qwen, CHAT, {"temprature": "private", "options": {"new\nline": 1}})
    assert caplog.text.count(r"['temprature', 'options.new\nline']") == 1
    assert "private" not in caplog.text


@pytest.mark.parametrize(
    "fields",
    [
        {"think": False},
        {"format": CITY},
        {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "none"},
    ],
)
def test_tokenize_gives_the_prompt_of_the_same_chat(qwen, fields):
    tokens = qwen.http.post("/tokenize", json=BODIES[CHAT] | fields).json()["tokens"]
    assert tokens == list(sent(qwen, CHAT, fields).prompt)


def test_tokenize_takes_llama_cpps_fields():
    with serve(TextCodec(sentencepiece_assets())) as endpoint:

        def tokenize(**fields):
            return endpoint.http.post("/tokenize", json=fields).json()

        bos, *bare = tokenize(prompt="hello")["tokens"]
        assert tokenize(content="hello")["tokens"] == bare
        assert tokenize(content="hello", add_special=True)["tokens"] == [bos, *bare]
        assert tokenize(content="hello", with_pieces=True)["error"]["param"] == "with_pieces"
        assert tokenize(content="hello", parse_special=False)["error"]["param"] == "parse_special"
        assert "one of" in tokenize(content="hello", prompt="world")["error"]["message"]
