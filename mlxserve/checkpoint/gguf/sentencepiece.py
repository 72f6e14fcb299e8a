"""Builds SentencePiece BPE, from each piece's score (GGUF's llama) or from a list of merges (its gemma4)."""

from gguf import TokenType
from tokenizers import Tokenizer, decoders, models, normalizers

from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.gguf.header import damaged
from mlxserve.checkpoint.gguf.vocabulary import GgufVocabulary, read_list, read_merges

_SPACE = "▁"
# Finding a piece's merges takes time in the square of its length. Real ones have a few dozen characters.
_MAX_PIECE_CHARACTERS = 512


def build_sentencepiece(fields: Fields, vocabulary: GgufVocabulary, lists_merges: bool) -> Tokenizer:
    # Gemma's files give their unknown token the type of a control token.
    unknown = next(iter(vocabulary.of_type(TokenType.UNKNOWN) or vocabulary.ids.keys() & {"<unk>"}), None)
    merges = (read_merges if lists_merges else _derive_merges)(fields, vocabulary)
    tokenizer = Tokenizer(
        models.BPE(vocabulary.ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    # No Gemma puts a space before a text, but Ollama's converter does not write that down.
    is_gemma = lists_merges or fields.text("general.architecture", "").startswith("gemma")
    if fields.flag("tokenizer.ggml.add_space_prefix", not is_gemma):
        # A normalizer runs on each stretch between added tokens, which is where llama.cpp adds the space.
        encoding.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _derive_merges(fields: Fields, vocabulary: GgufVocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best-scoring piece, so any split of one is a merge."""
    scores = read_list(fields, "tokenizer.ggml.scores", float, vocabulary.listed)
    ranked, ids, tokens = [], vocabulary.ids, vocabulary.tokens
    for piece, kind, score in zip(tokens, vocabulary.types, scores, strict=False):
        if kind != TokenType.NORMAL:
            continue
        if len(piece) > _MAX_PIECE_CHARACTERS:
            raise damaged(fields.origin, f"a token is {len(piece):,} characters long")
        for cut in range(1, len(piece)):
            if (left := piece[:cut]) in ids and (right := piece[cut:]) in ids:
                # Among equal scores, as runs of spaces have, the leftmost piece keeps growing.
                # Their ids then put Gemma's runs before its best ordinary piece, which has that score too.
                ranked.append((-score, -cut, ids[piece], tokens[ids[left]], tokens[ids[right]]))
    return [(left, right) for *_, left, right in sorted(ranked)]
