"""Tokenising in pieces and from the cache, against the tokenizer's own result for the whole text."""

import functools
import json
import pydoc_data.topics
import random
import subprocess
import sys
from dataclasses import replace

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, processors

from mlxserve.checkpoint.gguf import read_header
from mlxserve.checkpoint.gguf.byte_level import PRE_TOKENIZERS
from mlxserve.checkpoint.gguf.text_assets import read_text_assets
from mlxserve.server.turn import turn_job
from mlxserve.text.cancellation import WorkCancelled
from mlxserve.text.codec import TextCodec
from mlxserve.text.prompt import pieces
from mlxserve.text.prompt.pieces import ByteCache, PieceEncoder
from tests.checkpoint.gguf.test_tokenizers import SCRAPS, sentencepiece_assets, train_sentencepiece
from tests.support import ROOT, third_party_data
from tests.text.families import GRANITE, TOOLS, codec_of
from tests.text.prompts import APIS, body_in, calls, every_template, result, say, tokens_of, turn_of
from tests.text.support import qwen_assets, smollm_assets, working

PROSE = "\n".join(pydoc_data.topics.topics.values())
ODD = [
    *SCRAPS,
    *",.;:\"()/'<>a\u3001\u3002\uff0c\u0301\u0338▁",
    "'s",
    "한글",
    "かな",
    "𓀀",
    "\u1161",
    "\u3099",
]
FLAGGED = [
    AddedToken("<L>", lstrip=True, normalized=False),
    AddedToken("<R>", rstrip=True, normalized=False),
    AddedToken("<B>", lstrip=True, rstrip=True, normalized=False),
    AddedToken("<W>", single_word=True, normalized=False),
    AddedToken("<N>", normalized=True),
    AddedToken("<L><R>", normalized=False),
    AddedToken("><", normalized=False),
    AddedToken("\n\n", normalized=False),
]


def changed(tokenizer, *added, **stages):
    copy = Tokenizer.from_str(tokenizer.to_str())
    for name, stage in stages.items():
        setattr(copy, name, stage)
    copy.add_tokens(list(added))
    return copy


def split_by(*patterns):
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])


def from_hub(repo):
    tokenizer = Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def small_qwen(*added, **stages):
    tokenizer = Tokenizer.from_file(str(third_party_data("tokenizers/qwen3-4k/tokenizer.json")))
    return changed(tokenizer, *added, **stages)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return sentencepiece_assets(tmp_path_factory.mktemp("gguf"), train_sentencepiece(True), True)


@pytest.fixture
def tiny_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "MIN_PIECE_CHARS", 3)
    monkeypatch.setattr(pieces, "LONG_PIECE_CHARS", 5)


def assert_equals_whole(tokenizer, *, cuts_at_words, count=150):
    encoder, rng = PieceEncoder(tokenizer, ByteCache()), random.Random(0)
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    added = added[:4] + added[-len(FLAGGED) :]
    with working(cache_scope="") as work:
        for _ in range(count):
            text = "".join(rng.choices([*ODD, *added * rng.randrange(3)], k=rng.randrange(60)))
            start = rng.randrange(len(PROSE))
            text += PROSE[start : start + rng.randrange(100)] + rng.choice(added)
            for part in (text, text[: rng.randrange(len(text))], text[rng.randrange(len(text)) :]):
                wraps = rng.random() < 0.5
                whole = tokenizer.encode(part, add_special_tokens=wraps).ids
                assert encoder.encode(part, wraps, "").tolist() == whole, part
        checks = []
        work.pause = lambda: checks.append(1)
        encoder.encode("only some plain words here", False)
    assert (len(checks) > 1) == cuts_at_words


WRAPS = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
TWICE = processors.TemplateProcessing("$A <s> $A", special_tokens=[("<s>", 1)])
BYTE_LEVEL = {
    "qwen3": (True, lambda: qwen_assets().tokenizer),
    "smollm": (True, lambda: smollm_assets().tokenizer),
    "granite": (True, lambda: from_hub(GRANITE)),
    "gpt-2 from GGUF": (
        True,
        lambda: (
            read_text_assets(
                read_header(third_party_data("tokenizers/vectors/ggml-vocab-gpt-2.gguf"))
            ).tokenizer
        ),
    ),
    "tokens that take in spaces": (True, lambda: small_qwen(*FLAGGED, post_processor=WRAPS)),
    "a text that is written twice": (False, lambda: small_qwen(post_processor=TWICE)),
    "a token with two words": (False, lambda: small_qwen("the the", "token")),
    "NFKC": (False, lambda: small_qwen(*FLAGGED, normalizer=normalizers.NFKC())),
    "a normalizer that trims": (False, lambda: small_qwen(*FLAGGED, normalizer=normalizers.Strip())),
    "a space in front": (False, lambda: small_qwen(*FLAGGED, pre_tokenizer=pre_tokenizers.ByteLevel(True))),
    "an unknown pattern": (False, lambda: small_qwen(pre_tokenizer=split_by(".{1,7}"))),
    "WordPiece": (False, lambda: from_hub("sentence-transformers/all-MiniLM-L6-v2")),
}


@pytest.mark.parametrize("kind", BYTE_LEVEL)
def test_pieces_equal_the_whole(kind, tiny_pieces):
    cuts_at_words, make = BYTE_LEVEL[kind]
    assert_equals_whole(make(), cuts_at_words=cuts_at_words)


def test_each_known_pattern_splits_where_a_text_is_cut(tiny_pieces):
    """The words themselves are compared, since a vocabulary may lack the token that would show a fault."""
    rng = random.Random(0)
    texts = ["".join(rng.choices(ODD, k=40)) for _ in range(100)]
    for pattern in sorted(pieces._WORD_PATTERNS):
        split = split_by(pattern).pre_tokenize_str
        for text in texts:
            for cut in (match.start() + 1 for match in pieces._WORD_END.finditer(text)):
                apart = split(text[:cut]) + split("a" + text[cut:])[1:]
                assert [word for word, _ in apart] == [word for word, _ in split(text)], (pattern, text)
    for pre in set(PRE_TOKENIZERS.values()):
        is_known = pre.patterns[-1] in pieces._WORD_PATTERNS
        tokenizer = small_qwen(pre_tokenizer=split_by(*pre.patterns))
        assert_equals_whole(tokenizer, cuts_at_words=is_known, count=20)


def metaspace(scheme, split=False):
    stage = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=split)
    return {"normalizer": normalizers.Sequence([]), "pre_tokenizer": stage}


@pytest.mark.parametrize(
    "stages",
    [
        {},
        metaspace("first"),
        metaspace("always"),
        metaspace("always", split=True),
        metaspace("never"),
        {
            "normalizer": normalizers.Replace(" ", "▁"),
            "pre_tokenizer": pre_tokenizers.Split(" ", "merged_with_previous"),
        },
    ],
    ids=["GGUF", "first", "always", "split", "never", "Gemma"],
)
def test_sentencepiece_pieces_equal_the_whole(sentencepiece, stages, tiny_pieces):
    assert_equals_whole(changed(sentencepiece.tokenizer, *FLAGGED, **stages), cuts_at_words=True)


def test_a_vocabulary_with_a_token_of_two_words_is_not_cut_at_words(sentencepiece, tiny_pieces):
    saved = json.loads(sentencepiece.tokenizer.to_str())
    saved["model"]["vocab"]["e▁"] = len(saved["model"]["vocab"])
    saved["model"]["merges"].insert(0, ["e", "▁"])
    assert_equals_whole(Tokenizer.from_str(json.dumps(saved)), cuts_at_words=False)


def assert_histories_equal_whole(codec, monkeypatch, turns):
    rng = random.Random(1)
    scraps = [*ODD, *rng.sample(sorted(codec.vocabulary.added), 3), "<think>", "</think>", "<|im_end|>"]

    def text():
        return "".join(rng.choices(scraps if rng.random() < 0.3 else SCRAPS, k=rng.randrange(1, 40)))

    messages = [say("system", text()), say("user", text())]
    for turn in range(turns):
        thought = {"reasoning_content": text()}
        messages += rng.choice(
            [
                [calls((f"c{turn}", "write", {"text": text()})) | thought, result(f"c{turn}", text())],
                [say("assistant", text(), **thought), say("user", text())],
            ]
        )
        place = rng.randrange(len(messages))
        if (change := rng.random()) < 0.3:
            messages[place] = messages[place] | {"content": text()}
        elif change < 0.5:
            del messages[2:place]
        body = {"messages": messages, "tools": TOOLS[: rng.randrange(3)], "add_special_tokens": turn % 3 == 0}
        with monkeypatch.context() as patch, working(cache_scope=""):
            patch.setattr(pieces, "MIN_PIECE_CHARS", 16)
            patch.setattr(pieces, "LONG_PIECE_CHARS", 32)
            reused = tokens_of(codec, body)
        with monkeypatch.context() as patch:
            patch.setattr(PieceEncoder, "_pieces", lambda _, whole: [pieces._Piece(whole, 0, 0)])
            assert reused == tokens_of(codec, body)
    assert codec.token_cache.size_bytes


@pytest.mark.parametrize("turns", [8, pytest.param(60, marks=pytest.mark.slow)])
def test_histories_that_grow_change_and_shrink_equal_the_whole(sentencepiece, monkeypatch, turns):
    source = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}</s>{% endfor %}"
    others = (qwen_assets(), smollm_assets(), replace(sentencepiece, chat_template=source))
    for codec in (*map(codec_of, every_template()), *map(TextCodec, others)):
        assert_histories_equal_whole(codec, monkeypatch, turns)


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that is handed to a tokenizer."""
    sizes, tokens = [], PieceEncoder._tokens

    def counted(self, piece, **options):
        sizes.append(len(piece.text))
        return tokens(self, piece, **options)

    monkeypatch.setattr(PieceEncoder, "_tokens", counted)
    return sizes


def history(steps, first="Fix it.", note=""):
    messages = [say("user", first)]
    for step in range(steps):
        text = note + PROSE[step * 2000 :][:2000]
        messages += [calls((f"c{step}", "read", {"path": f"{step}.py"})), result(f"c{step}", text)]
    return messages


@pytest.mark.parametrize(("api", "note"), [*((api, "") for api in APIS), ("chat", "<|im_end|>")])
def test_a_turn_tokenises_only_what_is_new(api, note, tokenised):
    codec = TextCodec(qwen_assets())

    def cost(messages):
        tokenised.clear()
        turn_job(turn_of(api, body_in(api, messages)), codec, 200_000)
        return sum(tokenised)

    with working(cache_scope=""):
        assert cost(history(50, note=note)) > 100_000
        assert cost(history(51, note=note)) < 8_000
        assert cost(history(51, "Mend it, please.", note)) < 16_000
        assert cost(history(30, note=note)) < 8_000


def test_keys_and_salts_share_no_tokens(tokenised):
    codec, text = codec_of("qwen3"), PROSE[:40_000]

    def is_reused(scope, salt):
        tokenised.clear()
        with working(cache_scope=scope):
            codec.encode_packed(text, False, salt)
        return sum(tokenised) < len(text)

    owners = [("a", ""), ("b", ""), ("a", "b"), ("ab", ""), ("", "ab")]
    assert [is_reused(*owner) for owner in owners * 2] == [False] * 5 + [True] * 5
    assert not any(is_reused(*owner) for owner in [(None, ""), ("a", None)] * 2)


def test_the_cache_keeps_to_its_limit_and_to_the_budget():
    cache, held, room_bytes = ByteCache(1 << 20), [0], 1 << 30
    cache.try_hold = lambda size: size <= room_bytes and not held.append(size)
    for room_bytes in (1 << 30, 600_000, 0):
        for number in range(500):
            cache.put(b"%d" % number, bytes(4000))
            assert cache.size_bytes <= held[-1] <= min(room_bytes, 1 << 20)
        assert (cache.get(b"0"), cache.get(b"499")) == (None, bytes(4000) if room_bytes else None)
        cache.clear()
        assert held[-1] == cache.size_bytes == 0


def test_tokenising_stops_between_pieces(tokenised):
    codec = codec_of("qwen3")
    with working() as work:
        work.pause = lambda: setattr(work, "is_cancelled", len(tokenised) >= 3)
        with pytest.raises(WorkCancelled):
            codec.encode_packed(PROSE, False)
    assert len(tokenised) == 3
    assert max(tokenised) < 10_000


def test_a_text_that_cannot_be_cut_is_charged_whole():
    def hold(size_bytes):
        if size_bytes > 8 << 20:
            raise MemoryError

    encode = functools.partial(codec_of("qwen3").encode_packed, add_special_tokens=False)
    with working(hold=hold):
        encode(PROSE[:200_000])
        with pytest.raises(MemoryError):
            encode("1" * 200_000)


PEAK = """
import pydoc_data.topics, sys, threading, time
import psutil
from tokenizers import Tokenizer
from mlxserve.text.prompt.pieces import PieceEncoder, ByteCache

encoder = PieceEncoder(Tokenizer.from_file(sys.argv[1]), ByteCache())
text = ("".join(pydoc_data.topics.topics.values()) * 3)[:800_000]
encoder.encode(text[:20_000], False)
size = psutil.Process().memory_info
sizes, thread = [size().rss], threading.Thread(target=encoder.encode, args=(text, False))
thread.start()
while thread.is_alive():
    sizes.append(size().rss)
    time.sleep(0.002)
print(max(sizes) - sizes[0])
"""


def test_a_long_text_takes_little_memory():
    command = [sys.executable, "-c", PEAK, third_party_data("tokenizers/qwen3-4k/tokenizer.json")]
    assert int(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout) < 12 << 20


def test_the_tokenizer_still_lets_its_cache_of_words_be_turned_off():
    assert callable(small_qwen().model._resize_cache)
