"""Matchers whose lexers are capped: they allow what an uncapped one does, in the memory that they book."""

import ctypes
import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer

from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.units import MIB
from mlxserve.runtime.sampling import grammar
from mlxserve.runtime.sampling.grammar import FORMAT_FAULT, Grammars
from mlxserve.text.grammar.schema import ANSWER_SPACING, json_rule, schema_fault
from tests import tiny
from tests.support import third_party_data

WORDS = "the quick brown fox jumps over a lazy dog and then some more words "


def of_schema(schema):
    return f"start: {json_rule(schema, ANSWER_SPACING)}"


def optional(count):
    properties = {f"p{number}": {"type": "integer"} for number in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


@pytest.fixture
def text(tiny_qwen3):
    return open_checkpoint(tiny_qwen3).text


@pytest.mark.parametrize(
    "source",
    [
        of_schema({"type": "array", "items": {"type": "string", "minLength": 60, "maxLength": 90}}),
        'start: thought "!" /[a-z]{150}/\nthought[max_tokens=50]: /[a-z]{0,80}/',
    ],
)
def test_sequences_and_guesses_on_a_full_lexer_get_the_masks_of_an_uncapped_one(text, source, monkeypatch):
    plain = Grammars(text).matcher(source, ())
    monkeypatch.setattr(grammar, "_least_states", lambda text: 40)
    monkeypatch.setattr(grammar, "_LEAST_USES", 1)
    grammars, rng, lexers = Grammars(text), random.Random(0), set()
    pairs = [(plain.fork(), grammars.matcher(source, ())) for _ in range(3)]
    for _ in range(600):
        expected, matcher = rng.choice(pairs)
        allowed = expected.allowed()
        assert np.array_equal(matcher.allowed(), allowed)
        wrong = matcher.fork()
        wrong.consume(int(np.flatnonzero(~allowed[:256])[0]))
        assert wrong.failure
        choices = [int(token) for token in np.flatnonzero(allowed) if token != tiny.IM_END]
        if choices := [token for token in choices if text.tokenizer.id_to_token(token) != "]"]:
            token = choices[-1] if rng.random() < 0.05 else rng.choice(choices)
            expected.consume(token)
            matcher.consume(token)
        assert not matcher.failure
        lexers.add(grammars.get(source).lexer)
    assert len(lexers) > 3


@pytest.mark.parametrize("length", [25_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_long_string_is_followed_to_its_very_length(text, length):
    matcher = Grammars(text).matcher(of_schema({"type": "string", "maxLength": length}), ())
    quote, letter = map(text.tokenizer.token_to_id, '"a')
    matcher.consume(quote)
    for _ in range(length):
        assert matcher.allowed()[letter]
        matcher.consume(letter)
    assert np.flatnonzero(matcher.allowed()).tolist() == [quote]
    assert not matcher.failure


def test_a_grammar_that_no_cap_can_hold_fails_with_a_remedy(text, monkeypatch):
    monkeypatch.setattr(grammar, "_least_states", lambda text: 4)
    monkeypatch.setattr(grammar, "_MOST_SPARE_STATES", 8)
    matcher = Grammars(text).matcher(of_schema({"type": "string", "maxLength": 99}), ())
    matcher.consume(text.tokenizer.token_to_id('"'))
    matcher.allowed()
    assert matcher.failure.startswith(FORMAT_FAULT)
    assert "simpler" in matcher.failure


def test_an_object_that_is_too_wide_is_refused_before_it_is_compiled():
    assert schema_fault(optional(501)) is None
    wide = optional(1025)
    assert "1,025 properties that are not required" in schema_fault({"type": "array", "items": wide})
    assert schema_fault(wide | {"required": list(wide["properties"])}) is None


class _HeapInfo(ctypes.Structure):
    _fields_ = [("figures", ctypes.c_size_t * 10)]


def heap_bytes():
    if not (read := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        pytest.skip("it reads glibc's heap")
    read.restype = _HeapInfo
    figures = read().figures
    return figures[4] + figures[7]


@pytest.fixture(scope="module")
def qwen():
    tokenizer = Tokenizer.from_file(str(third_party_data("tokenizers/qwen3/tokenizer.json")))
    assets = SimpleNamespace(
        tokenizer=tokenizer, vocab_size=tokenizer.get_vocab_size(), stop_token_ids={151645}
    )
    grammars, before = Grammars(assets), heap_bytes()
    grammars.build_index()
    assert 50 * MIB < heap_bytes() - before < grammars.index_bytes
    return grammars, tokenizer


def lengths(count, least):
    return {f"p{number}": {"type": "string", "maxLength": least + number} for number in range(count)}


CHOICES = [random.Random(seed).randbytes(5).hex() for seed in range(11_000)]
REPLIES = {
    "length": (of_schema({"type": "string", "maxLength": 100_000}), '"' + WORDS * 300),
    "pattern": (of_schema({"type": "string", "maxLength": 9000, "pattern": "^[a-z ]+$"}), '"' + WORDS * 40),
    "regex": ("start: /[a-z ]*e[a-z ]{20}/", WORDS * 5),
    "object": (of_schema({"type": "object"}), json.dumps({f"k{n}": [n, {"a": "b"}] for n in range(300)})),
    "optional": (of_schema(optional(1024)), json.dumps({f"p{n}": 1 for n in range(40)})),
    "lengths": (
        of_schema({"properties": lengths(1500, 50), "required": list(lengths(1500, 50))}),
        json.dumps({f"p{n}": "hello there" for n in range(30)})[:-1],
    ),
    "rivals": (of_schema({"anyOf": list(lengths(100, 500).values())}), '"' + WORDS * 5),
    "choices": (f"start: T\nT: {' | '.join(map(json.dumps, CHOICES))}", CHOICES[5]),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", REPLIES)
def test_a_grammar_holds_no_more_than_it_books(qwen, kind):
    (grammars, tokenizer), (source, reply) = qwen, REPLIES[kind]
    tokens, before = tokenizer.encode(reply).ids, heap_bytes()
    matcher, worst = grammars.matcher(source, ()), (0,)
    for index, token in enumerate(tokens):
        matcher.allowed()
        matcher.consume(token)
        if index % (len(tokens) // 25 + 1):  # reading the heap is slow
            continue
        real_bytes, booked_bytes = heap_bytes() - before, grammars.get(source).size_bytes
        worst = max(worst, (real_bytes / booked_bytes, real_bytes / MIB))
    assert not matcher.failure
    print(kind, worst, booked_bytes / MIB)
    assert worst[0] <= 1
