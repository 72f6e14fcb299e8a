"""Builds byte-level BPE, which GGUF calls gpt2. The file names its pre-tokenizer but lacks its pattern."""

from dataclasses import dataclass

from gguf import TokenType
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from mlxserve.checkpoint.families import BY_GGUF_ARCHITECTURE
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.gguf.vocabulary import GgufVocabulary, has_merges, read_list, read_merges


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


def _o200k(upper: str, lower: str, symbols: str) -> str:
    """Returns a pattern that splits words where their case changes, and keeps a contraction with its word."""
    shapes = (f"{upper}*{lower}+", f"{upper}+{lower}*")
    words = (rf"[^\r\n\p{{L}}\p{{N}}]?{shape}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for shape in shapes)
    return "|".join((*words, r"\p{N}{1,3}", symbols, _SPACES))


_GPT4O = _o200k(_UPPER, _LOWER, r" ?[^\s\p{L}\p{N}]+[\r\n/]*")
_KIMI_K2 = r"\p{Han}+|" + _o200k(rf"[{_UPPER}&&\P{{Han}}]", rf"[{_LOWER}&&\P{{Han}}]", _SYMBOLS)
# DeepSeek-V2's words are of the letters that have a case, but for these ranges.
_LEFT_OUT = "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\uab6f"
_LEFT_OUT += "\U00010570-\U000105bf\U00010d50-\U00010d8f\U00016e40-\U0001dfff"
_DEEPSEEK_V2 = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_LEFT_OUT}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u0800-\u9fa5\uac00-\ud7ff]+",
    r"\p{N}",
)
_DEEPSEEK_V3_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    "|".join((_DEEPSEEK_V3_WORDS, r" ?[\p{P}\p{S}]+[\r\n]*", _SPACES)),
)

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
        ("smaug-bpe dbrx chatglm-bpe", PreTokenizer((_LLAMA3,))),
        ("glm4 glm5", PreTokenizer((_LLAMA3,), whole_words=True)),
        ("gpt-4o kanana2", PreTokenizer((_GPT4O,), whole_words=True)),
        ("kimi-k2", PreTokenizer((_KIMI_K2,), whole_words=True)),
        ("tekken", PreTokenizer((_TEKKEN,), whole_words=True, add_bos=True)),
        ("smollm refact starcoder minerva-7b", PreTokenizer((r"\p{N}", _GPT2))),
        ("gpt-2 mellum trillion", PreTokenizer((_GPT2,))),
        ("seed-coder", PreTokenizer((_SEED_CODER,))),
        ("deepseek-coder", PreTokenizer(_DEEPSEEK_CODER)),
        ("deepseek-llm", PreTokenizer(_DEEPSEEK_V2)),
        ("deepseek-v3 joyai-llm", PreTokenizer(_DEEPSEEK_V3)),
    )
    for name in names.split()
}
# A special token at its own id marks the vocabulary that a pre-tokenizer was made for.
_IDENTIFYING_TOKENS = {
    "llama-bpe": (128009, "<|eot_id|>"),
    "qwen2": (151643, "<|endoftext|>"),
    "gpt-4o": (200002, "<|return|>"),
    "deepseek-v3": (128803, "<｜User｜>"),
}


def read_pre_tokenizer(fields: Fields) -> PreTokenizer:
    architecture = fields.text("general.architecture", "")
    name = fields.text("tokenizer.ggml.pre", "") or "default"
    if family := BY_GGUF_ARCHITECTURE.get(architecture):
        name = family.fixed_pre_tokenizers.get(architecture) or family.pre_tokenizers.get(name, name)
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
    # Writers leave an empty list out, and a vocabulary of single bytes has no merges.
    needs_merges = has_merges(fields) or any(len(token) > 1 for token in vocabulary.of_type(TokenType.NORMAL))
    merges = read_merges(fields, vocabulary) if needs_merges else []
    tokenizer = Tokenizer(models.BPE(vocabulary.ids, merges, ignore_merges=pre.whole_words))
    if pre.nfc:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
