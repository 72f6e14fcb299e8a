"""Which model makes an embedding, and which tokens of an input it is given."""

from dataclasses import replace

import openai
import pytest
from tokenizers import Tokenizer, processors

from mlxserve.checkpoint.text.embedding import Embedding
from mlxserve.text.codec import TextCodec
from tests.server.support import CONTEXT_TOKENS, HELLO, MODEL, serve
from tests.text.support import ids, qwen_assets, sentencepiece_assets

PATH = "/v1/embeddings"
LONG_TEXT = " ".join(["the"] * 20 + ["hello"] * 300 + ["world"] * 20)


def embed(endpoint, **fields):
    return endpoint.http.post(PATH, json=fields)


@pytest.fixture(scope="module")
def wrapping():
    """Serve a model whose tokenizer puts a token before every text and another after it."""
    assets = sentencepiece_assets()
    tokenizer = Tokenizer.from_str(assets.tokenizer.to_str())
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    with serve(TextCodec(replace(assets, tokenizer=tokenizer))) as endpoint:
        yield endpoint


def test_an_embedding_comes_only_from_the_model_that_was_named(api):
    with pytest.raises(openai.NotFoundError, match=f"'nomic-embed-text' here. This server has '{MODEL}'"):
        api.sdk.embeddings.create(model="nomic-embed-text", input="Hello")
    assert api.engine.requests == []
    for name in (MODEL, None, ""):
        assert embed(api, model=name, input="Hello").json()["model"] == MODEL
    assert api.sdk.chat.completions.create(model="nomic-embed-text", messages=HELLO).model == MODEL


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ("", "input[1] is empty"),
        ([], "input[1] is empty"),
        ([5] * CONTEXT_TOKENS, f"{CONTEXT_TOKENS - 1} tokens, but input[1] has {CONTEXT_TOKENS} tokens"),
        ("information " * 30_000, "input[1] has over"),
    ],
    ids=["no text", "no tokens", "long", "huge"],
)
def test_a_bad_input_is_named_by_its_index(api, second, words):
    response = embed(api, input=["fine", second, "fine"])
    error = response.json()["error"]
    assert (response.status_code, error["param"], api.engine.requests) == (400, "input[1]", [])
    assert words in error["message"]
    assert "reply" not in error["message"]


@pytest.mark.parametrize(
    ("fields", "count", "side"),
    [
        ({"truncate": True}, CONTEXT_TOKENS - 1, "right"),
        ({"truncate_prompt_tokens": -1}, CONTEXT_TOKENS - 1, "right"),
        ({"truncate_prompt_tokens": 9999}, CONTEXT_TOKENS - 1, "right"),
        ({"truncate_prompt_tokens": 9}, 9, "right"),
        ({"truncate_prompt_tokens": 9, "truncation_side": "left"}, 9, "left"),
    ],
)
def test_truncation_keeps_the_tokens_that_the_tokenizers_own_keeps(wrapping, fields, count, side):
    reference = Tokenizer.from_str(wrapping.engine.assets.tokenizer.to_str())
    reference.enable_truncation(count, direction=side)
    for text in (LONG_TEXT, "hello"):
        usage = embed(wrapping, input=text, **fields).json()["usage"]
        expected = reference.encode(text).ids
        assert (list(wrapping.engine.requests[-1].prompt), usage["prompt_tokens"]) == (
            expected,
            len(expected),
        )


def test_token_ids_are_truncated_as_they_are(wrapping):
    for side, expected in (("right", (5, 6)), ("left", (6, 7))):
        embed(wrapping, input=[5, 6, 7], truncate_prompt_tokens=2, truncation_side=side)
        assert tuple(wrapping.engine.requests[-1].prompt) == expected


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"truncate": False}, "set truncate to true"),
        ({"truncate_prompt_tokens": 2}, "Set it above 2"),
        ({"truncate": True, "truncate_prompt_tokens": 9}, "disagree"),
        ({"embd_normalize": 1}, "should be 2 or -1"),
        ({"input_type": "query"}, "into the text"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(wrapping, fields, words):
    assert words in embed(wrapping, input=LONG_TEXT, **fields).json()["error"]["message"]


@pytest.mark.parametrize("fields", [{"normalize": False}, {"use_activation": False}, {"embd_normalize": -1}])
def test_a_vector_is_scaled_unless_the_request_says_not(api, fields):
    assert embed(api, input="Hello").json()["data"][0]["embedding"] == pytest.approx([0.6, 0.8])
    assert embed(api, content="Hello", **fields).json()["data"][0]["embedding"] == [3, 4]


def test_the_models_own_files_are_obeyed():
    assets = replace(
        qwen_assets(), embedding=Embedding("mean", normalizes=False, prompt="query:", max_tokens=4)
    )
    with serve(TextCodec(assets)) as endpoint:
        requests = endpoint.engine.requests
        assert embed(endpoint, input=" one").json()["data"][0]["embedding"] == [3, 4]
        assert list(requests[-1].prompt) == ids(assets, "query: one")
        scaled = embed(endpoint, input=[5], normalize=True).json()["data"][0]["embedding"]
        assert (scaled, tuple(requests[-1].prompt)) == (pytest.approx([0.6, 0.8]), (5,))
        assert "is 4 tokens, but input[0] has 5" in embed(endpoint, input=" one two three").text
        embed(endpoint, input=" one two three", truncate=True, truncation_side="left")
        assert list(requests[-1].prompt) == ids(assets, "query: two three")
