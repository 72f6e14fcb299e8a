import random

import pytest
from tokenizers import Tokenizer, decoders, models

from mlxserve.text.vocabulary import Detokenizer, Vocabulary
from tests.text.support import ids, qwen_assets, sentencepiece_assets, smollm_assets

WORDS = [
    "the",
    " hello",
    " ",
    "  ",
    "\n",
    "\t",
    "café",
    "🦩",
    "👩‍👩‍👧",
    "𠜎",
    "語",
    "\ufffd",
    "ß",
    "\xad",
    "12",
    " .",
]


@pytest.mark.parametrize("load", [smollm_assets, qwen_assets, sentencepiece_assets])
def test_pieces_join_to_the_text(load):
    rng, vocabulary = random.Random(0), Vocabulary(load().tokenizer)
    dummy_space = " " if load is sentencepiece_assets else ""
    for _ in range(300):
        text = "".join(rng.choices(WORDS, k=rng.randint(1, 12)))
        tokens, detokenizer = ids(load(), text), Detokenizer(vocabulary)
        assert "".join(map(detokenizer.push, tokens)) == dummy_space + text
        assert b"".join(map(vocabulary.bytes_of, tokens)) == (dummy_space + text).encode()


@pytest.mark.parametrize("load", [smollm_assets, qwen_assets])
def test_any_tokens_read_as_in_tokenizers_less_the_broken_bytes(load):
    rng, assets = random.Random(1), load()
    vocabulary = Vocabulary(assets.tokenizer)
    for _ in range(500):
        # The single bytes have low ids.
        tokens = [rng.randrange(rng.choice([300, assets.tokenizer.get_vocab_size(False)])) for _ in range(10)]
        text = "".join(map(Detokenizer(vocabulary, vocabulary.special).push, tokens))
        assert text == assets.tokenizer.decode(tokens).replace("\ufffd", "")


def test_labels_of_partial_characters_and_padding_rows():
    assets = sentencepiece_assets()
    vocabulary = Vocabulary(assets.tokenizer)
    assert [vocabulary.label(token) for token in ids(assets, "ß")] == [" ", "bytes:\\xc3", "bytes:\\x9f"]
    assert vocabulary.label(assets.vocab_size + 5) == ""


def test_a_metaspace_decoder_keeps_the_leading_space():
    tokenizer = Tokenizer(models.WordLevel({"▁one": 0, "s": 1}))
    tokenizer.decoder = decoders.Metaspace()
    assert "".join(map(Detokenizer(Vocabulary(tokenizer)).push, [0, 1, 0])) == " ones one"
