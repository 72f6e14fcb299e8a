"""The vocabularies of Gemma, gpt-oss, GLM and DeepSeek, as llama.cpp's converter and Ollama's write them."""

import json

import pytest
from gguf import TokenType
from llguidance import LLMatcher

from mlxserve.checkpoint.gguf import read_header
from mlxserve.checkpoint.gguf.header import Array
from mlxserve.checkpoint.gguf.text_assets import read_text_assets, require_known_tokenizer
from mlxserve.core.errors import UserError
from mlxserve.core.request import Sampling
from mlxserve.runtime.sampling.grammar import Grammars
from mlxserve.text.codec import TextCodec
from mlxserve.text.prompt.template import Conversation
from tests.checkpoint.gguf.support import TOKENS, TYPES, base_metadata, write
from tests.support import third_party_data

PREFIX = "tokenizer.ggml."
GLM_MARKERS = ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]


def header_with(tmp_path, arch, settings, others=None):
    metadata = {PREFIX + key: value for key, value in settings.items()} | (others or {})
    return read_header(write(tmp_path / "model.gguf", metadata, arch=arch))


def with_tokens(tokens, kind=TokenType.NORMAL):
    return {"tokens": [*TOKENS, *tokens], "token_type": [*map(int, TYPES), *[int(kind)] * len(tokens)]}


def real_settings(name):
    """Returns the keys of a real vocabulary that was cut down to the tokens of the test texts."""
    fields = read_header(third_party_data(f"tokenizers/cut/{name}.gguf")).fields
    values = dict.fromkeys(base_metadata("llama")) | dict(fields.values)
    return {
        key.removeprefix(PREFIX): value.unpack() if isinstance(value, Array) else value
        for key, value in values.items()
        if key.startswith(PREFIX)
    }


def as_ollama_writes(name, settings):
    tokens, types = settings["tokens"], settings["token_type"]
    if name == "gemma3":
        # It takes SentencePiece's user-defined pieces for ordinary ones, which leaves them the best score.
        own = {index for index, kind in enumerate(types) if kind == TokenType.USER_DEFINED}
        return settings | {
            "tokens": [token.replace(" ", "▁") for token in tokens],
            "token_type": [1 if index in own else kind for index, kind in enumerate(types)],
            "scores": [0.0 if index in own else score for index, score in enumerate(settings["scores"])],
            "add_space_prefix": None,
        }
    if name == "gemma4":
        return settings | {
            "model": "llama",
            "pre": "gemma4",
            "scores": [float(index) for index in range(len(tokens))],
            "token_type": [1 if kind in (TokenType.NORMAL, TokenType.BYTE) else 3 for kind in types],
            "add_space_prefix": None,
            "add_bos_token": False,
        }
    return settings | {"pre": "default"}


@pytest.fixture(
    scope="module",
    params=[
        ("gemma3", "gemma3", False),
        ("gemma3", "gemma3", True),
        ("gemma4", "gemma4", False),
        ("gemma4", "gemma4", True),
        ("gpt-oss", "gpt-oss", False),
        ("gpt-oss", "gptoss", True),
        ("deepseek-v3", "deepseek2", False),
        ("deepseek-llm", "deepseek2", False),
    ],
    ids=lambda case: case[0] + "-ollama" * case[2],
)
def real(request, tmp_path_factory):
    name, arch, is_ollama = request.param
    settings = as_ollama_writes(name, real_settings(name)) if is_ollama else real_settings(name)
    template = {"tokenizer.chat_template": "{{ messages[0].content }}"} if arch == "deepseek2" else {}
    header = header_with(tmp_path_factory.mktemp(name), arch, settings, template)
    return name, is_ollama, TextCodec(read_text_assets(header))


def test_texts_split_as_in_the_reference(real):
    name, is_ollama, codec = real
    for text, tokens in json.loads(third_party_data(f"tokenizers/cut/{name}.json").read_text()):
        # Without its type, no merge leads to one of Gemma 3's HTML tags, here or in llama.cpp.
        if not (is_ollama and name == "gemma3" and "</s>" in text):
            assert codec.encode(text, add_special_tokens=False) == tokens, repr(text)
        assert b"".join(map(codec.vocabulary.bytes_of, tokens)).decode() == codec.decode(tokens) == text


def test_stop_tokens_and_bos(real):
    name, _, codec = real
    stops = {
        "gemma3": {"<eos>", "<end_of_turn>"},
        "gemma4": {"<eos>", "<turn|>", "<|tool_response>"},
        "gpt-oss": {"<|endoftext|>", "<|return|>", "<|call|>"},
    }
    found = {codec.decode([token]) for token in codec.assets.stop_token_ids}
    assert found == stops.get(name, {"<｜end▁of▁sentence｜>"})
    if name in stops:
        assert codec.decode(codec.encode("a", True)) == ("a" if name == "gpt-oss" else "<bos>a")


def test_a_message_cannot_write_special_tokens(real):
    _, _, codec = real

    def encoded(text):
        tokens = codec.encode(codec.prompt(Conversation([{"role": "user", "content": text}])), False)
        assert text in codec.decode(tokens)
        return [token for token in tokens if token in codec.vocabulary.special]

    assert encoded(codec.decode(sorted(codec.vocabulary.special))) == encoded("Hello")


def test_a_grammar_allows_the_tokenizers_own_tokens(real):
    _, _, codec = real
    matcher = Grammars(codec.assets).matcher(LLMatcher.grammar_from_json_schema({"type": "object"}), [])
    for token in codec.encode('{"the":\n\n       "token  𓀀"}', False):
        assert matcher.allowed()[token]
        matcher.consume(token)
    assert set(matcher.allowed().nonzero()[0]) == codec.assets.stop_token_ids


@pytest.mark.parametrize(
    ("arch", "pre", "pieces"),
    [
        ("deepseek2", "glm4", "myHTTP 'LL _ 123 4 _a汉 _// x"),
        ("glm4moelite", "qwen2", "myHTTP 'LL _ 123 4 _a汉 _// x"),
        ("gptoss", "gpt-2", "my HTTP'LL _ 123 4 _a汉 _// x"),
        ("deepseek2", "kimi-k2", "my HTTP'LL _ 123 4 _a 汉 _// x"),
        ("deepseek2", "deepseek-v3", "myHTTP 'LL _ 123 4 _a 汉 _// x"),
    ],
)
def test_pre_tokenizers_split_in_their_own_ways(tmp_path, arch, pre, pieces):
    tokenizer = read_text_assets(header_with(tmp_path, arch, {"pre": pre})).tokenizer
    found = tokenizer.pre_tokenizer.pre_tokenize_str("myHTTP'LL 1234 a汉 //x")
    assert " ".join(tokenizer.decoder.decode([piece]).replace(" ", "_") for piece, _ in found) == pieces


def test_the_end_of_a_harmony_message_is_no_stop_even_if_the_file_says_so(tmp_path):
    markers = [
        "<|end|>",
        "<|start|>",
        "<|channel|>",
        "<|constrain|>",
        "<|message|>",
        "<|return|>",
        "<|call|>",
    ]
    end = len(TOKENS)
    assets = read_text_assets(header_with(tmp_path, "gpt-oss", with_tokens(markers) | {"eot_token_id": end}))
    assert assets.stop_token_ids & set(range(end, end + 7)) == {end + 5, end + 6}
    assert end in read_text_assets(header_with(tmp_path, "llama", with_tokens(markers[:1]))).stop_token_ids


@pytest.mark.parametrize("arch", ["deepseek2", "glm4moelite"])
def test_glm_has_its_stops_and_sampling(tmp_path, arch):
    assets = read_text_assets(header_with(tmp_path, arch, with_tokens(GLM_MARKERS) | {"pre": "glm4"}))
    stops = set(map(assets.tokenizer.id_to_token, assets.stop_token_ids))
    assert stops - {"<|im_end|>"} == {"<|endoftext|>", "<|user|>", "<|observation|>"}
    assert assets.sampling == Sampling(temperature=1.0, top_p=0.95)
    assert assets.sampling_source == "the maker's advice for GLM-4"


@pytest.mark.parametrize(
    ("arch", "template", "family"),
    [
        ("gemma3", None, "Gemma"),
        ("gemma4", None, "Gemma"),
        ("gpt-oss", None, "gpt-oss"),
        ("gptoss", None, "gpt-oss"),
        ("deepseek2", "<｜Assistant｜></think>", "DeepSeek-R1"),
        ("deepseek2", "Assistant:", ""),
    ],
)
def test_the_makers_sampling_applies(tmp_path, arch, template, family):
    assets = read_text_assets(header_with(tmp_path, arch, {}, {"tokenizer.chat_template": template}))
    assert assets.sampling_source.removeprefix("the maker's advice for ") == family


@pytest.mark.parametrize(
    ("kind", "template", "surplus"),
    [(TokenType.USER_DEFINED, None, 0), (TokenType.USER_DEFINED, "<image>", 1), (TokenType.NORMAL, None, 1)],
)
def test_added_tokens_beyond_the_embedding_are_dropped_unless_needed(tmp_path, kind, template, surplus):
    header = header_with(
        tmp_path, "gemma3", with_tokens(["<image>"], kind), {"tokenizer.chat_template": template}
    )
    assert read_text_assets(header, len(TOKENS)).vocab_size == len(TOKENS) + surplus
    assert read_text_assets(header).vocab_size == len(TOKENS) + 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"model": "t5"}, "the tokenizer 't5'"), ({"pre": "jais"}, "pre-tokenizer 'jais'")],
)
def test_an_unknown_tokenizer_is_refused_from_the_header(tmp_path, settings, cause):
    require_known_tokenizer(header_with(tmp_path, "gemma4", {"model": "gemma4", "pre": "jais"}).fields)
    with pytest.raises(UserError, match=cause):
        require_known_tokenizer(header_with(tmp_path, "gemma4", settings).fields)
