"""Bodies that hold half an emoji, or are compressed."""

import gzip
import json
import random
import zlib

import pytest

from mlxserve.server.http import body_limits
from mlxserve.server.parsing.body import parse_json
from tests.server.support import HELLO, MODEL

CHAT = "/v1/chat/completions"
BODY = json.dumps({"messages": HELLO}).encode()
GZIP = {"Content-Encoding": "gzip"}


def test_only_lone_surrogates_change_in_any_string():
    pieces = ["\ud83d", "\ude00", "😀", "\\", "ud83d", "\\ude00", "\ud7ff", "\ue000", '"', "a"]
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 6)))
        expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert parse_json(json.dumps({text: [text]}).encode()) == {expected: [expected]}
    assert parse_json(rb'"\uD83D \uD83D\uDE00"') == "\ufffd 😀"


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, lambda text: {"messages": [*HELLO, {"role": "tool", "tool_call_id": "a", "content": text}]}),
        ("/v1/completions", lambda text: {"prompt": text}),
        ("/v1/responses", lambda text: {"input": text}),
        ("/v1/messages", lambda text: {"max_tokens": 9, "messages": [{"role": "user", "content": text}]}),
        ("/v1/embeddings", lambda text: {"model": MODEL, "input": text}),
    ],
)
def test_half_an_emoji_reaches_the_model_as_a_replacement_character(qwen, path, fields):
    response = qwen.http.post(path, content=json.dumps(fields("cut \ud83d")))
    assert response.status_code == 200, response.text
    assert "cut \ufffd" in qwen.engine.assets.tokenizer.decode(qwen.engine.requests[0].prompt)


@pytest.mark.parametrize(
    ("encoding", "content"),
    [
        ("gzip", gzip.compress(BODY)),
        ("GZIP", gzip.compress(BODY[:9]) + gzip.compress(BODY[9:])),
        ("identity", BODY),
    ],
    ids=["gzip", "two members", "identity"],
)
def test_a_compressed_body_is_the_same_request(api, encoding, content):
    api.http.post(CHAT, content=BODY)
    assert api.http.post(CHAT, content=content, headers={"Content-Encoding": encoding}).status_code == 200
    plain, encoded = api.engine.requests
    assert encoded == plain


def test_the_size_limit_counts_the_body_once_it_is_decompressed(api):
    for extra_bytes, status in ((0, 200), (1, 413)):
        content = gzip.compress(BODY.ljust(body_limits.MAX_BODY_BYTES + extra_bytes), compresslevel=1)
        assert api.http.post(CHAT, content=content, headers=GZIP).status_code == status


@pytest.mark.parametrize(
    "content",
    [BODY, gzip.compress(BODY)[:-9], gzip.compress(BODY)[:10] + b"\xff" * 20],
    ids=["plain", "cut", "damaged"],
)
def test_a_body_that_is_not_the_gzip_it_claims(api, content):
    response = api.http.post(CHAT, content=content, headers=GZIP)
    assert (response.status_code, "not valid gzip" in response.text) == (400, True)


@pytest.mark.parametrize("encoding", ["deflate", "zstd", "br", "gzip, br"])
def test_another_encoding_is_refused_by_name(api, encoding):
    response = api.http.post(CHAT, content=zlib.compress(BODY), headers={"Content-Encoding": encoding})
    assert (response.status_code, response.headers["Accept-Encoding"]) == (415, "gzip")
    assert repr(encoding) in response.json()["error"]["message"]
