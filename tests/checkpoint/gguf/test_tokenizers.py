"""Tokenizers built from GGUF metadata, against llama.cpp's vectors, tokenizer.json and SentencePiece."""

import io
import json
import random
import struct
from pathlib import Path

import gguf
import pytest
import sentencepiece
from gguf import TokenType
from huggingface_hub import snapshot_download
from llguidance import LLMatcher
from tokenizers import Tokenizer

from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.gguf import read_header
from mlxserve.checkpoint.gguf.byte_level import PRE_TOKENIZERS, read_pre_tokenizer
from mlxserve.checkpoint.gguf.header import Array
from mlxserve.checkpoint.gguf.text_assets import read_text_assets
from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.errors import UserError
from mlxserve.core.request import Sampling
from mlxserve.runtime.sampling.grammar import Grammars
from mlxserve.text.codec import TextCodec
from tests.checkpoint.gguf.support import IDS, ROWS, TOKENS, TYPES, finish, refusal, write
from tests.support import ROOT, SMOLLM_135M, third_party_data
from tests.to_gguf import write_tokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SCRAPS = [
    *["the", "The", "token", "izer", "HTTPServer", "don't", "I'LL", "7", "2025", "3.14159", "½", "٣"],
    *["é", "e\u0301", "日本語", "привет", "🦙", "====", "/", "...", "{"],
    *[" ", " ", " ", "  ", "       ", "\n", "\n\n", "\r\n", "\t", "\xa0"],
]


def random_texts(extra=(), count=300):
    generator = random.Random(0)
    return ["".join(generator.choices([*SCRAPS, *extra], k=generator.randrange(30))) for _ in range(count)]


def converted(tmp_path, folder, rows, arch, pre):
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", arch)
    write_tokenizer(writer, folder, {"vocab_size": rows}, pre)
    return read_text_assets(read_header(finish(writer)))


def assets_with(tmp_path, settings, others=None):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()} | (others or {})
    return open_checkpoint(write(tmp_path / "model.gguf", metadata)).text


def assert_passes_vectors(assets, name):
    stem = f"tokenizers/vectors/ggml-vocab-{name}.gguf"
    texts = third_party_data(f"{stem}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = third_party_data(f"{stem}.out").read_text().splitlines()
    assert len(texts) == 46
    codec = TextCodec(assets)
    for text, line in zip(texts, lines, strict=True):
        tokens = [int(token) for token in line.split()]
        assert codec.encode(text, add_special_tokens=False) == tokens
        assert codec.decode(tokens) == text


def test_qwen_passes_llama_cpps_vectors(tmp_path):
    assets = converted(tmp_path, third_party_data("tokenizers/qwen3"), 151_936, "qwen3", "qwen2")
    assert_passes_vectors(assets, "qwen2")
    assert (assets.vocab_size, assets.stop_token_ids) == (151_669, {151_643, 151_645})
    assert assets.tokenizer.encode("e\u0301").ids == assets.tokenizer.encode("é").ids


def test_gpt2_passes_llama_cpps_vectors():
    header = read_header(third_party_data("tokenizers/vectors/ggml-vocab-gpt-2.gguf"))
    assert_passes_vectors(read_text_assets(header), "gpt-2")


@pytest.mark.parametrize(
    ("repo", "arch", "pre"), [(SMOLLM_135M, "llama", "smollm"), (GRANITE, "granitemoe", "refact")]
)
def test_equals_the_models_own_tokenizer(tmp_path, repo, arch, pre):
    folder = Path(snapshot_download(repo, allow_patterns=["tokenizer*.json"]))
    original = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assets = converted(tmp_path, folder, original.get_vocab_size() + 5, arch, pre)
    assert assets.tokenizer.get_vocab() == original.get_vocab()
    for text in random_texts(
        token.content for token in list(original.get_added_tokens_decoder().values())[:4]
    ):
        assert assets.tokenizer.encode(text).ids == original.encode(text).ids, repr(text)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    assert assets.chat_template == settings["chat_template"]
    assert assets.special_tokens["eos_token"] == settings["eos_token"]


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("qwen2", "myHTTP 'LL _ 1 2 3 4 _// x"),
        ("llama-bpe", "myHTTP 'LL _ 123 4 _// x"),
        ("tekken", "my HTTP 'LL _ 1 2 3 4 _// x"),
        ("refact", "myHTTP ' LL _ 1 2 3 4 _// x"),
        ("gpt-2", "myHTTP ' LL _1234 _// x"),
    ],
)
def test_pre_tokenizers_split_in_their_own_ways(tmp_path, pre, pieces):
    found = assets_with(tmp_path, {"pre": pre}).tokenizer.pre_tokenizer.pre_tokenize_str("myHTTP'LL 1234 //x")
    assert " ".join(piece for piece, _ in found).replace("Ġ", "_") == pieces


def test_llama_3_takes_whole_words_and_adds_bos(tmp_path):
    bos = {"bos_token_id": IDS["<|endoftext|>"]}
    assert assets_with(tmp_path, bos).tokenizer.encode("abc").tokens == ["ab", "c"]
    llama = bos | {"pre": "llama-bpe"}
    assert assets_with(tmp_path, llama).tokenizer.encode("abc").tokens == ["<|endoftext|>", "abc"]
    settings = llama | {"add_bos_token": False, "add_eos_token": True}
    assert assets_with(tmp_path, settings).tokenizer.encode("abc").tokens == ["abc", "<|im_end|>"]


@pytest.mark.parametrize("pre", [None, "default"])
@pytest.mark.parametrize(
    ("token_id", "token", "named"), [(128009, "<|eot_id|>", "llama-bpe"), (151643, "<|endoftext|>", "qwen2")]
)
def test_a_file_that_names_no_pre_tokenizer_is_known_by_its_vocabulary(pre, token_id, token, named):
    def fields(tokens):
        data = b"".join(struct.pack("<Q", len(each)) + each.encode() for each in tokens)
        listed = Array(gguf.GGUFValueType.STRING, len(tokens), data)
        return Fields({"tokenizer.ggml.pre": pre, "tokenizer.ggml.tokens": listed}, "blob")

    assert read_pre_tokenizer(fields(["a"] * token_id + [token])) == PRE_TOKENIZERS[named]
    with pytest.raises(UserError, match="does not name its pre-tokenizer"):
        read_pre_tokenizer(fields(["a", token]))


def train_sentencepiece(space_prefix):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter((ROOT / "LICENSE").read_text().splitlines() + random_texts(count=50)),
        model_writer=model,
        model_type="bpe",
        vocab_size=600,
        character_coverage=0.98,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=space_prefix,
        num_threads=1,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def sentencepiece_assets(tmp_path, reference, space_prefix):
    ids = range(reference.vocab_size())
    tests = {
        TokenType.UNKNOWN: reference.is_unknown,
        TokenType.CONTROL: reference.is_control,
        TokenType.BYTE: reference.is_byte,
    }
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list([reference.id_to_piece(i) for i in ids])
    writer.add_token_scores([reference.get_score(i) for i in ids])
    writer.add_token_types([next((kind for kind in tests if tests[kind](i)), TokenType.NORMAL) for i in ids])
    if not space_prefix:
        writer.add_add_space_prefix(False)
    return read_text_assets(read_header(finish(writer)))


@pytest.mark.parametrize("space_prefix", [True, False])
def test_sentencepiece_equals_the_library(tmp_path, space_prefix):
    reference = train_sentencepiece(space_prefix)
    codec = TextCodec(sentencepiece_assets(tmp_path, reference, space_prefix))
    for text in [*random_texts(["𓀀"]), (ROOT / "LICENSE").read_text()]:
        tokens = reference.encode(text)
        assert codec.encode(text, add_special_tokens=True) == [reference.bos_id(), *tokens], repr(text)
        assert codec.decode(tokens) == text
        spelled = b"".join(map(codec.vocabulary.bytes_of, tokens)).decode()
        assert spelled == (f" {text}" if space_prefix and text else text)
    turns = [*reference.encode("the"), reference.eos_id(), *reference.encode("token")]
    assert codec.encode("the</s>token", add_special_tokens=False) == turns
    assert codec.assets.stop_token_ids == {reference.eos_id()}


@pytest.mark.parametrize("model", ["byte-level", "sentencepiece"])
def test_grammars_follow_the_vocabulary(tmp_path, model):
    if model == "sentencepiece":
        assets = sentencepiece_assets(tmp_path, train_sentencepiece(True), True)
    else:
        assets = assets_with(tmp_path, {})
    matcher = Grammars(assets).matcher(LLMatcher.grammar_from_regex("ab the 𓀀"), [])
    tokens = []
    while (token := int(matcher.allowed().nonzero()[0][-1])) not in assets.stop_token_ids:
        matcher.consume(token)
        tokens.append(token)
    assert TextCodec(assets).decode(tokens) == "ab the 𓀀"


def test_token_types_and_stop_tokens(tmp_path):
    codec = TextCodec(assets_with(tmp_path, {"eot_token_id": IDS["ab"], "eom_token_id": IDS["12"]}))
    assert codec.encode("a<think><|im_end|>", False) == [IDS["a"], IDS["<think>"], IDS["<|im_end|>"]]
    assert codec.vocabulary.special == {IDS["<|endoftext|>"], IDS["<|im_start|>"], IDS["<|im_end|>"]}
    assert codec.assets.stop_token_ids == {
        IDS[token] for token in ("<|endoftext|>", "<|im_end|>", "ab", "12")
    }


def test_an_end_marker_written_as_plain_text_is_special(tmp_path):
    assets = assets_with(tmp_path, {"token_type": None, "eos_token_id": None})
    assert assets.tokenizer.encode("<|im_end|>").ids == [IDS["<|im_end|>"]]
    assert IDS["<|im_end|>"] in assets.stop_token_ids


@pytest.mark.parametrize(
    ("name", "kind"), [("<unused{}>", TokenType.UNUSED), ("[PAD{}]", TokenType.USER_DEFINED)]
)
def test_only_trailing_padding_is_left_out(tmp_path, name, kind):
    tokens = [*TOKENS, name.format(0), "", "<last>", name.format(1), name.format(2)]
    types = [*TYPES, kind, TokenType.NORMAL, TokenType.CONTROL, kind, kind]
    assets = assets_with(tmp_path, {"tokens": tokens, "token_type": [int(each) for each in types]})
    assert assets.vocab_size == len(tokens) - 2 < ROWS
    assert assets.tokenizer.encode("<last>").ids == [tokens.index("<last>")]


def test_sampling_defaults_and_template(tmp_path):
    plain = assets_with(tmp_path, {"bos_token_id": -1, "padding_token_id": 9999})
    assert (plain.sampling, plain.chat_template) == (Sampling(), None)
    assert plain.special_tokens == {"eos_token": "<|im_end|>"}
    values = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1}
    metadata = {f"general.sampling.{key}": value for key, value in values.items()}
    assets = assets_with(tmp_path, {}, metadata | {"tokenizer.chat_template": "\ufeffa\r\nb"})
    assert assets.sampling == Sampling(0.6, 20, 0.95, 0.05, 1.1, repetition_window=64)
    assert assets.chat_template == "a\nb"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": "bert"}, "the tokenizer 'bert' is not supported"),
        ({"model": None}, "tokenizer.ggml.model is missing"),
        ({"pre": "jais\x1b[2J"}, r"the pre-tokenizer 'jais\x1b[2J' is not supported"),
        ({"pre": None}, "does not name its pre-tokenizer"),
        ({"tokens": None}, "tokens is missing"),
        ({"tokens": [1, 2]}, "tokens is a list of 2 numbers, and should be a list of strings"),
        ({"tokens": [b"\xff\xfe"]}, "which is not UTF-8"),
        ({"tokens": ["a", "a"], "token_type": None}, "the token 'a' appears twice"),
        ({"tokens": ["[PAD0]"], "token_type": None}, "its vocabulary is empty"),
        ({"token_type": [1, 1]}, "should be a list of 264 whole numbers"),
        ({"merges": None}, "merges is missing"),
        ({"merges": ["ab"]}, "the merge 'ab' does not join"),
        ({"merges": ["a zz"]}, "the merge 'a zz' does not join"),
        ({"merges": ["b a"]}, "the merge 'b a' does not join"),
        ({"eos_token_id": 264}, "eos_token_id is 264"),
        ({"add_bos_token": True}, "bos_token_id is missing"),
        ({"add_bos_token": "yes"}, "should be true or false"),
        ({"model": "llama"}, "scores is missing"),
        ({"model": "llama", "tokens": ["a" * 9999], "token_type": None, "scores": [0.0]}, "9,999 characters"),
    ],
)
def test_vocabularies_that_are_refused(tmp_path, settings, cause):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    assert cause in refusal(write(tmp_path / "model.gguf", metadata))
