"""Builds byte-level BPE, which GGUF calls gpt2. The file names its pre-tokenizer but lacks its pattern."""

from dataclasses import dataclass

from gguf import TokenType
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from mlxserve.checkpoint.families import BY_GGUF_ARCHITECTURE
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.gguf.header import damaged
from mlxserve.checkpoint.gguf.vocabulary import GgufVocabulary, read_list

_MERGES = "tokenizer.ggml.merges"


@dataclass(frozen=True)
class PreTokenizer:
    """Says how a text is split into the pieces within which BPE merges."""

    patterns: tuple[str, ...]
    """Each splits further the pieces that the one before it left."""
    nfc: bool = False
    whole_words: bool = False
    """A piece that is itself a token is taken as it is, whatever the merges would make of it."""
    add_bos: bool = False
    """For a file that does not say."""


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_QWEN2 = "|".join((_WORDS, r"\p{N}", _SYMBOLS, _SPACES))
# Combining marks count as letters.
_MARKED_WORDS = _WORDS.removesuffix(r"\p{L}+") + r"[\p{L}\p{M}]+"
_QWEN35 = "|".join((_MARKED_WORDS, r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES))
_LLAMA3 = "|".join((_WORDS, r"\p{N}{1,3}", _SYMBOLS, _SPACES))
_SEED_CODER = "|".join((_WORDS, r"\p{N}", r" ?[^\s\p{L}\p{N}\r\n]+", _SPACES))
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = r"[^\r\n\p{L}\p{N}]?" + f"(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_TEKKEN = "|".join((_CASED_WORDS, r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES))

# The names are those of llama.cpp, for the models that have an architecture of ours.
PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in (
        ("qwen2 deepseek-r1-qwen", PreTokenizer((_QWEN2,), nfc=True)),
        ("qwen35", PreTokenizer((_QWEN35,), nfc=True)),
        ("megrez kormo", PreTokenizer((_QWEN2,))),
        (
            "llama-bpe llama3 llama-v3 falcon3 pixtral midm-2.0",
            PreTokenizer((_LLAMA3,), whole_words=True, add_bos=True),
        ),
        ("smaug-bpe dbrx", PreTokenizer((_LLAMA3,))),
        ("tekken", PreTokenizer((_TEKKEN,), whole_words=True, add_bos=True)),
        ("smollm refact starcoder minerva-7b", PreTokenizer((r"\p{N}", _GPT2))),
        ("gpt-2 mellum trillion", PreTokenizer((_GPT2,))),
        ("seed-coder", PreTokenizer((_SEED_CODER,))),
        ("deepseek-coder", PreTokenizer(_DEEPSEEK_CODER)),
    )
    for name in names.split()
}
# A special token at its own id marks the vocabulary that a pre-tokenizer was made for.
_IDENTIFYING_TOKENS = {"llama-bpe": (128009, "<|eot_id|>"), "qwen2": (151643, "<|endoftext|>")}


def read_pre_tokenizer(fields: Fields) -> PreTokenizer:
    name = fields.text("tokenizer.ggml.pre", "") or "default"
    if family := BY_GGUF_ARCHITECTURE.get(fields.text("general.architecture", "")):
        name = family.pre_tokenizers.get(name, name)
    if name == "default":
        name = _recognised_pre_tokenizer(fields)
    if name not in PRE_TOKENIZERS:
        raise fields.unsupported(
            f"the pre-tokenizer {name!r:.100}",
            f"Use the model's safetensors, or a model with one of these: {', '.join(PRE_TOKENIZERS)}.",
        )
    return PRE_TOKENIZERS[name]


def _recognised_pre_tokenizer(fields: Fields) -> str:
    """Names the pre-tokenizer of a file that does not, as early conversions and some of Ollama's do not."""
    tokens = read_list(fields, "tokenizer.ggml.tokens", str)
    for name, (token_id, token) in _IDENTIFYING_TOKENS.items():
        if tokens[token_id : token_id + 1] == [token]:
            return name
    # llama.cpp guesses here, and warns that the replies will be worse.
    raise fields.unsupported(
        "a BPE vocabulary that does not name its pre-tokenizer", "Download a newer conversion of the model."
    )


def build_byte_level(fields: Fields, vocabulary: GgufVocabulary, pre: PreTokenizer) -> Tokenizer:
    merges = _read_merges(fields, vocabulary)
    tokenizer = Tokenizer(models.BPE(vocabulary.ids, merges, ignore_merges=pre.whole_words))
    if pre.nfc:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _read_merges(fields: Fields, vocabulary: GgufVocabulary) -> list[tuple[str, str]]:
    # Writers leave an empty list out, and a vocabulary of single bytes has no merges.
    if fields.get(_MERGES) is None and all(len(token) == 1 for token in vocabulary.of_type(TokenType.NORMAL)):
        return []
    merges, ids = [], vocabulary.ids
    for merge in read_list(fields, _MERGES, str):
        left, _, right = merge.partition(" ")
        # Tokenizers panics on some bad merges, which prints a Rust trace.
        if left not in ids or right not in ids or left + right not in ids:
            raise damaged(fields.origin, f"the merge {merge!r:.100} does not join two tokens into a third")
        merges.append((left, right))
    return merges
