"""response_format, checked the way the engine applies it: a mask before every token."""

import functools
import json
import random

import openai
import pytest
from llguidance import LLMatcher, LLTokenizer

from mlxserve.text.grammar.reply_grammar import JsonOutput, ReplyShape, reply_grammar
from mlxserve.text.reasoning import Thinking
from mlxserve.text.vocabulary import Vocabulary
from tests.text.support import ids, qwen_assets, smollm_assets

SCHEMA = {
    "type": "object",
    "properties": {"size": {"$ref": "#/$defs/size"}, "ripe": {"type": "boolean"}},
    "required": ["size", "ripe"],
    "additionalProperties": False,
    "$defs": {"size": {"enum": ["small", "large"]}},
}
ANSWER = '{\n  "size": "small",\n  "ripe": true\n}'
THOUGHT = "\nIs {this} <b>JSON</b>? No 🦩\n</think>\n\n"


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "fruit", "strict": True, "schema": schema}}


@functools.cache
def engine_tokenizer(load):
    assets = load()
    return LLTokenizer(
        assets.tokenizer.to_str(), n_vocab=assets.vocab_size, eos_token=[*assets.stop_token_ids]
    )


def allows(grammar, *texts, load=qwen_assets):
    matcher = LLMatcher(engine_tokenizer(load), grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    tokens = [token for text in texts for token in ids(load(), text)] + [max(load().stop_token_ids)]
    return all(matcher.compute_logit_bias()[token] and matcher.consume_token(token) for token in tokens)


def grammar_for(endpoint, response_format, **fields):
    endpoint.chat(response_format=response_format, **fields)
    return endpoint.engine.requests[-1].grammar


def test_a_model_that_may_think_is_held_to_the_schema_only_afterwards(qwen):
    grammar = grammar_for(qwen, schema_format(SCHEMA))
    assert allows(grammar, f"<think>{THOUGHT}{ANSWER}")
    assert allows(grammar, f"<think></think>{ANSWER}")
    assert allows(grammar, ANSWER)
    assert not allows(grammar, f"<think>{THOUGHT}Sure! {ANSWER}")
    assert not allows(grammar, f"<think>{THOUGHT}{ANSWER.replace('small', 'tiny')}")
    assert not allows(grammar, f"<think>{ANSWER}")
    assert not allows(grammar, "<think>a</", f"think>b</think>{ANSWER}")


def test_with_thinking_off_the_json_starts_at_once(qwen):
    grammar = grammar_for(qwen, schema_format(SCHEMA), chat_template_kwargs={"enable_thinking": False})
    assert allows(grammar, ANSWER)
    assert not allows(grammar, f"<think>{THOUGHT}{ANSWER}")


@pytest.mark.parametrize("load", [qwen_assets, smollm_assets], ids=["tags are tokens", "tags are text"])
def test_a_block_that_is_open_must_be_closed_first(load):
    vocabulary = Vocabulary(load().tokenizer)
    opened, optional = (
        reply_grammar(ReplyShape(mode, output=JsonOutput(SCHEMA)), vocabulary)
        for mode in (Thinking.OPEN, Thinking.OPTIONAL)
    )
    assert allows(opened, THOUGHT + ANSWER, load=load)
    assert not allows(opened, ANSWER, load=load)
    assert not allows(opened, THOUGHT + "more" + THOUGHT + ANSWER, load=load)
    for grammar in (opened, optional):
        assert allows(grammar, f"<think>{THOUGHT}{ANSWER}", load=load)


def test_json_object_takes_any_object_with_bounded_whitespace(api):
    check = functools.partial(allows, grammar_for(api, {"type": "json_object"}), load=smollm_assets)
    assert check('{"a": [1, {"b": null}]}')
    assert not check("[1]")
    assert not check("{" + "\n" * 21 + "}")
    assert not check("{}\n")
    assert grammar_for(api, {"type": "text"}) is None


def test_even_a_random_model_ends_with_valid_json(api):
    grammar, tokenizer = grammar_for(api, schema_format(SCHEMA)), engine_tokenizer(smollm_assets)
    rng = random.Random(0)
    for _ in range(5):
        matcher, tokens = LLMatcher(tokenizer, grammar), []
        while not matcher.is_stopped():
            tokens.append(
                rng.choice([t for t, allowed in enumerate(matcher.compute_logit_bias()) if allowed])
            )
            assert matcher.consume_token(tokens[-1])
            assert len(tokens) < 250
        value = json.loads(smollm_assets().tokenizer.decode(tokens))
        assert (value.pop("size") in ("small", "large"), type(value.pop("ripe")), value) == (True, bool, {})


@pytest.mark.parametrize(
    ("schema", "part"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "format": "postcode"}, "postcode"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"$ref": "#"}, "leads only to itself"),
        ({"anyOf": [{"$ref": "#"}]}, "leads only to itself"),
        ({"properties": {"a": {"$ref": "#/$defs/b"}}, "$defs": {"b": {"$ref": "#/$defs/b"}}}, "defs/b"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "never end"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "minimum"),
    ],
)
def test_an_unsupported_schema_is_refused_by_its_part(api, schema, part):
    with pytest.raises(openai.BadRequestError, match=part) as raised:
        api.chat(response_format=schema_format(schema))
    assert "%json" not in str(raised.value)


@pytest.mark.parametrize(("field", "value"), [("ignore_eos", True), ("min_tokens", 5)])
def test_json_cannot_be_kept_from_ending(api, field, value):
    with pytest.raises(openai.BadRequestError, match=field):
        api.complete(response_format={"type": "json_object"}, **{field: value})


def test_a_chain_of_references_cannot_overflow_the_stack(api):
    def chain(links):
        link = {str(i): {"type": "array", "items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(links)}
        return schema_format({"$ref": "#/$defs/0", "$defs": link | {str(links): {"$ref": "#"}}})

    api.complete(response_format=chain(300))
    assert allows(api.engine.requests[-1].grammar, "[[[]]]", load=smollm_assets)
    for strict in (True, False):
        too_long = chain(2100)
        too_long["json_schema"]["strict"] = strict
        with pytest.raises(openai.BadRequestError, match="too many definitions"):
            api.complete(response_format=too_long)


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"guided_regex": r"\d{2}/[a-c]+"}, "12/abc", "12/abd"),
        ({"structured_outputs": {"regex": '^"a\\/b"\n?$'}}, '"a/b"', "a/b"),
        ({"guided_choice": ["yes", 'no "way" 🦩']}, 'no "way" 🦩', "no"),
        ({"structured_outputs": {"choice": ["a.", "a.b"]}}, "a.b", "ab"),
        ({"guided_json": json.dumps(SCHEMA)}, ANSWER, "{}"),
        ({"structured_outputs": {"json": SCHEMA}}, ANSWER, "{}"),
        ({"structured_outputs": {"json_object": True}}, "{}", "[]"),
    ],
)
def test_vllms_fields_hold_completions_and_chats(qwen, fields, good, bad):
    qwen.complete(**fields)
    qwen.chat(**fields)
    completion, chat = (request.grammar for request in qwen.engine.requests)
    assert [allows(completion, text) for text in (good, bad)] == [True, False]
    assert [allows(chat, f"<think>{THOUGHT}", text) for text in (good, bad)] == [True, False]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"guided_regex": "(?=a)b"}, "look-around"),
        ({"guided_regex": "(a"}, "unclosed"),
        ({"guided_regex": r"[^\s\S]"}, "no text matches"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "only one format"),
    ],
)
def test_a_format_that_cannot_be_enforced_is_refused(api, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        api.complete(**fields)


def test_a_budget_is_counted_in_letters_where_the_tags_are_no_tokens():
    shape = ReplyShape(Thinking.OPTIONAL, budget_tokens=3)
    grammar = reply_grammar(shape, Vocabulary(smollm_assets().tokenizer))
    replies = ("Yes", f"<think>{'a' * 12}</think>\n\nYes", f"<think>{'a' * 13}</think>\n\nYes")
    assert [allows(grammar, text, load=smollm_assets) for text in replies] == [True, True, False]
