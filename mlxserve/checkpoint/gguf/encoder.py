"""Reads an encoder's config and tokenizer from a GGUF file, as llama.cpp's converter writes them."""

import functools

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from mlxserve.checkpoint.encoder import EncoderCheckpoint, EncoderConfig, EncoderNames
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.gguf.byte_level import build_byte_level, read_pre_tokenizer
from mlxserve.checkpoint.gguf.header import Array, Header, damaged
from mlxserve.checkpoint.gguf.tensors import tensor_table
from mlxserve.checkpoint.gguf.vocabulary import GgufVocabulary, read_list, read_vocabulary
from mlxserve.checkpoint.text.assets import TextAssets
from mlxserve.checkpoint.text.embedding import Embedding, read_gguf_embedding
from mlxserve.core.errors import UserError
from mlxserve.core.request import Sampling

_BERT, _NOMIC = "bert", "nomic-bert"
_SPACE = "\u2581"
_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)


def is_encoder(header: Header) -> bool:
    return header.fields.get("general.architecture") in (_BERT, _NOMIC)


def open_gguf_encoder(headers: list[Header], overrides: str | None = None) -> EncoderCheckpoint:
    """Reads nothing past the headers, so the weights need not have been downloaded."""
    fields, tensors = headers[0].fields, tensor_table(headers)
    if overrides:
        raise UserError("--hf-overrides cannot change an encoder in a GGUF file. Leave the flag out.")
    architecture, is_cross_encoder = fields.text("general.architecture"), "cls.output.weight" in tensors
    if "token_embd.weight" not in tensors:
        raise UserError(f"{fields.origin} has no tensor token_embd.weight. Download a complete model.")
    if is_cross_encoder and "cls.weight" not in tensors:
        raise fields.unsupported(
            "a BERT reranker whose pooling layer the converter left out", "Use the model's safetensors."
        )
    if is_cross_encoder and tensors["cls.output.weight"].shape[:-1] not in ((), (1,)):
        raise fields.unsupported("a classifier with several labels", "A reranker has one.")
    if (kind := fields.text("tokenizer.ggml.model")) not in ("bert", "t5", "gpt2"):
        raise fields.unsupported(f"the tokenizer {kind!r:.100}", "Use the model's safetensors.")

    def count(name: str) -> int:
        return fields.count(f"{architecture}.{name}")

    if count("embedding_length") % (2 * count("attention.head_count")):
        raise fields.invalid(f"{architecture}.attention.head_count", "a divisor of half of the hidden size")
    is_nomic = architecture == _NOMIC
    config = EncoderConfig(
        architecture,
        tensors["token_embd.weight"].shape[0],
        count("embedding_length"),
        count("block_count"),
        count("attention.head_count"),
        count("feed_forward_length"),
        positions=count("context_length"),
        type_count=fields.count("tokenizer.ggml.token_type_count", 2),
        eps=fields.number(f"{architecture}.attention.layer_norm_epsilon"),
        activation="swiglu" if is_nomic else "gelu",
        embedding=Embedding("cls", normalizes=False)
        if is_cross_encoder
        else read_gguf_embedding(fields, architecture, usual="mean"),
        rope_theta=fields.number(f"{architecture}.rope.freq_base", 10000.0) if is_nomic else None,
        is_cross_encoder=is_cross_encoder,
    )
    names = EncoderNames(
        tokens="token_embd",
        types="token_types",
        positions="position_embd",
        embedding_norm="token_embd_norm",
        layers="blk",
        qkv=("attn_qkv",) if "blk.0.attn_qkv.weight" in tensors else ("attn_q", "attn_k", "attn_v"),
        out="attn_output",
        attention_norm="attn_output_norm",
        up=("ffn_gate", "ffn_up") if is_nomic else ("ffn_up",),
        down="ffn_down",
        output_norm="layer_output_norm",
        pooler="cls",
        classifier="cls.output",
    )
    return EncoderCheckpoint(headers[0].path, config, tensors, names, functools.partial(_read_text, fields))


def _read_text(fields: Fields) -> TextAssets:
    vocabulary, kind = read_vocabulary(fields), fields.text("tokenizer.ggml.model")

    def token(usual: int, *roles: str) -> tuple[str, int]:
        keys = [key for role in roles if fields.get(key := f"tokenizer.ggml.{role}_token_id") is not None]
        index = fields.get(keys[0]) if keys else usual
        if type(index) is not int or not 0 <= index < len(vocabulary.tokens):
            raise fields.invalid(f"tokenizer.ggml.{roles[0]}_token_id", "the id of a token")
        return vocabulary.tokens[index].removeprefix(_SPACE), index

    # "seperator" is GGUF's own spelling.
    if kind == "bert":
        tokenizer = _word_piece(fields, vocabulary, token(100, "unknown")[0])
        tokenizer.post_processor = processors.BertProcessing(
            token(102, "seperator", "eos"), token(101, "cls", "bos")
        )
    else:
        if kind == "t5":
            tokenizer = _unigram(fields, vocabulary, token(3, "unknown")[1])
        else:
            tokenizer = build_byte_level(fields, vocabulary, read_pre_tokenizer(fields))
        tokenizer.post_processor = processors.RobertaProcessing(token(2, "eos"), token(0, "bos"))
    special = (each for kind in _SPECIAL_TYPES for each in vocabulary.of_type(kind))
    tokenizer.add_special_tokens([AddedToken(each, special=True, normalized=False) for each in special])
    return TextAssets(tokenizer, None, {}, frozenset(), Sampling())


def _word_piece(fields: Fields, vocabulary: GgufVocabulary, unknown: str) -> Tokenizer:
    """The converter marks the pieces that begin a word, where WordPiece marks those that continue one."""

    def piece(token: str, kind: int) -> str:
        is_whole = kind != TokenType.NORMAL or token.startswith(_SPACE) or (token[0], token[-1]) == ("[", "]")
        return token.removeprefix(_SPACE) if is_whole else f"##{token}"

    pieces = list(map(piece, vocabulary.tokens, vocabulary.types))
    ids = {each: index for index, each in enumerate(pieces)}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown))
    lowercases = fields.flag("tokenizer.ggml.normalizer.lowercase", True)
    strips_accents = fields.flag("tokenizer.ggml.normalizer.strip_accents", lowercases)
    tokenizer.normalizer = normalizers.BertNormalizer(strip_accents=strips_accents, lowercase=lowercases)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _unigram(fields: Fields, vocabulary: GgufVocabulary, unknown: int) -> Tokenizer:
    scores = read_list(fields, "tokenizer.ggml.scores", float, vocabulary.listed)
    tokenizer = Tokenizer(models.Unigram(list(zip(vocabulary.tokens, scores, strict=False)), unknown))
    steps: list[normalizers.Normalizer] = []
    if isinstance(charsmap := fields.get("tokenizer.ggml.precompiled_charsmap"), Array):
        try:
            steps.append(normalizers.Precompiled(charsmap.data))
        except Exception:  # tokenizers raises plain Exception
            raise damaged(fields.origin, "its precompiled_charsmap cannot be read") from None
    if fields.flag("tokenizer.ggml.remove_extra_whitespaces"):
        steps += [normalizers.Replace(Regex("^ +| +$"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    scheme = "always" if fields.flag("tokenizer.ggml.add_space_prefix", True) else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return tokenizer
