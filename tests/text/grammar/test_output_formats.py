"""The schemas that Pydantic and Zod write, and grammars of a client's own."""

import json
import pathlib
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, create_model

from mlxserve.core.errors import UserError
from mlxserve.text.grammar import enforceable
from mlxserve.text.grammar.reply_grammar import GrammarOutput, JsonOutput, ReplyShape, reply_grammar
from mlxserve.text.reasoning import Thinking
from tests.text.families import Exchange, allows, codec_of, written


class Tree(BaseModel):
    tags: set[str]
    children: list["Tree"]


def of_pydantic(kind):
    return create_model("Reply", value=(kind, ...)).model_json_schema()


def of_zod(schema):
    """Around what Zod 4's toJSONSchema() writes for a value."""
    return {
        "type": "object",
        "properties": {"value": schema},
        "required": ["value"],
        "additionalProperties": False,
    }


NUMBER = {"type": "number"}
# Each has a schema, a value that fits, a value that is still barred, and the part that is not enforced.
LOOSE = {
    "set[str]": (of_pydantic(set[str]), ["a"], [1], "uniqueItems"),
    "a recursive model": (
        of_pydantic(Tree),
        {"tags": [], "children": [{"tags": ["a"], "children": []}]},
        {"tags": [], "children": [{}]},
        "uniqueItems",
    ),
    "Path": (of_pydantic(pathlib.Path), "/a", 1, "path"),
    "dict[Literal]": (of_pydantic(dict[Literal["a", "b"], int]), {"a": 1}, {"a": "b"}, "propertyNames"),
    "Decimal, as Pydantic 2.12 writes it": (
        of_zod({"anyOf": [NUMBER, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]}),
        "1.50",
        "cheap",
        "look-around|pattern",
    ),
    "z.record": (
        of_zod({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": NUMBER}),
        {"a": 1},
        {"a": "b"},
        "propertyNames",
    ),
    "z.looseRecord": (
        of_zod(
            {"type": "object", "patternProperties": {r"^(?!_)\w+$": NUMBER}, "additionalProperties": False}
        ),
        {"a": 1},
        {"a": "b"},
        "look-around|patternProperties",
    ),
    "z.float32": (of_zod(NUMBER | {"minimum": -3.4028234663852886e38}), 1.5, "a", "float range|minimum"),
    "look-ahead": (
        of_zod({"type": "string", "pattern": r"^(?=.*(\d|[)]))(?=.*[A-Z]).{8,}$"}),
        "Abcdefg1",
        "Ab1",
        "look-around|pattern",
    ),
    "a back-reference": (
        of_zod({"type": "string", "pattern": r"^(a|b)\1$"}),
        "aa",
        1,
        "backreferences|pattern",
    ),
    "z.xor": (of_zod({"oneOf": [NUMBER | {"minimum": 2}, NUMBER | {"maximum": 3}]}), 9, "a", "oneOf"),
    "Zod 3's optional": (
        of_zod({"type": "array", "uniqueItems": True, "items": {"anyOf": [{"not": {}}, NUMBER]}}),
        [1],
        ["a"],
        "uniqueItems",
    ),
}


def held_to(output, thinking=Thinking.OFF):
    grammar = reply_grammar(ReplyShape(thinking, output=output), codec_of("qwen3").vocabulary)
    return lambda text: allows(codec_of("qwen3"), grammar, text)


@pytest.mark.parametrize("name", LOOSE)
def test_what_no_grammar_can_hold_is_left_out_unless_the_schema_is_strict(name, caplog):
    schema, good, bad, part = LOOSE[name]
    enforceable._warn_once.cache_clear()
    for _ in range(2):
        check = held_to(JsonOutput(schema))
    assert [check(json.dumps({"value": value})) for value in (good, bad)] == [True, False]
    (line,) = caplog.messages
    assert part.rpartition("|")[2] in line
    with pytest.raises(UserError, match=rf"(?s)({part}).*turn strict off"):
        held_to(JsonOutput(schema, strict=True))


@pytest.mark.parametrize("name", LOOSE)
def test_a_forced_call_follows_the_rest_of_such_a_schema(name):
    schema, good, bad, _ = LOOSE[name]
    tools = [{"type": "function", "function": {"name": "set", "parameters": schema}}]
    exchange = Exchange("qwen3", tools=tools, tool_choice="required")
    calls = (written("qwen3", ("set", {"value": value})) for value in (good, bad))
    assert list(map(exchange.allows, calls)) == [True, False]


@pytest.mark.parametrize("strict", [False, True])
def test_the_range_of_int64_is_enforced(strict):
    check = held_to(JsonOutput(of_pydantic(Annotated[int, Field(ge=-(2**63), le=2**63 - 1)]), strict))
    values = (-9 * 10**18, 0, 9 * 10**18, 2**63, -(2**63) - 1)
    assert [check(json.dumps({"value": value})) for value in values] == [True, True, True, False, False]


@pytest.mark.parametrize("strict", [False, True])
def test_a_range_beyond_int64_is_narrowed(strict):
    check = held_to(JsonOutput({"type": "integer", "minimum": 0, "maximum": 10**30}, strict))
    assert [check(str(value)) for value in (-1, 9 * 10**18, 2**63)] == [False, True, False]


def test_a_string_may_escape_any_character():
    check = held_to(JsonOutput({"type": "string"}))
    assert [check(json.dumps(text)) for text in ("Zürich 🦩", "\ud83e")] == [True, False]


def test_pydantics_decimal_is_served():
    assert held_to(JsonOutput(of_pydantic(Annotated[Decimal, Field(max_digits=5)])))('{"value": "1.25"}')


@pytest.mark.parametrize(
    "schema", [{"$ref": "#/$defs/missing"}, {"type": "integer", "minimum": 3, "maximum": 1}]
)
def test_a_schema_that_is_wrong_is_refused_even_if_it_is_not_strict(schema):
    with pytest.raises(UserError, match="cannot be enforced"):
        held_to(JsonOutput(schema))


@pytest.mark.parametrize(
    ("definition", "good", "bad"),
    [
        ('root ::= ("yes" | "no") "}"  # a comment', "no}", "no"),
        ('root ::= word "x"\nword ::= [a-z]+', "abx", "ab"),
        ('root ::= item\nitem ::= [0-9]+ | "(" item ("," item)* ")"', "(1,(22))", "(1,(22)"),
        ('start: "a" NUMBER\nNUMBER: /[0-9]+/', "a12", "a"),
    ],
)
def test_a_clients_grammar_holds_the_answer_after_any_thinking(definition, good, bad):
    check = held_to(GrammarOutput(definition), Thinking.OPTIONAL)
    for thinking in ("", "<think>\nHm.\n</think>\n\n"):
        assert [check(thinking + text) for text in (good, bad)] == [True, False]


@pytest.mark.parametrize(
    ("definition", "words"),
    [
        ("root ::= missing", "missing"),
        ('answer ::= "a"', "root"),
        ('root ::= "a', "GBNF"),
        ("start: (", "cannot be"),
    ],
)
def test_a_grammar_that_is_wrong_is_refused(definition, words):
    with pytest.raises(UserError, match=words):
        held_to(GrammarOutput(definition))
