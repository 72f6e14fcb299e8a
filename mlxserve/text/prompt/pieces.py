"""Tokenises a long text in pieces, with the same result as in one go, and remembers the pieces' tokens.

A tokenizer takes over a hundred times a text's size in memory, and cannot be interrupted. And an agent sends
its whole history with each turn, though only the end is new.

A text is cut only where no token can span the cut, and each piece is tokenised with what stands for its
neighbours, since tokenizers treat the ends of a text differently:

- Before an added token. The tokenizer splits there first, and handles each stretch between on its own. The
  token is also put behind the piece before it, whose white space it may take in.
- Behind a word, if the tokenizer is of a kind that is known to split there. Another word is put before the
  next piece, so that this gets no space in front, as the start of a text may.
"""

import functools
import hashlib
import json
import re
import threading
import unicodedata
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tokenizers import Tokenizer, models

from mlxserve.checkpoint.gguf.byte_level import PRE_TOKENIZERS
from mlxserve.core.units import MIB
from mlxserve.text import cancellation
from mlxserve.text.prompt.escaping import any_of

MIN_PIECE_CHARS = 1 << 12
LONG_PIECE_CHARS = 1 << 13
"""From here on a piece ends behind a word. An added token is better, since an edit before it moves no cut."""
MAX_CACHE_BYTES = 16 * MIB
# The most that tokenizers takes for a byte of text, which is when each is a word and a token of its own.
_TOKENISING_BYTES = 400
_ENTRY_BYTES = 256
_CACHE_STEP_BYTES = 256 << 10

# ASCII, Cyrillic, kana, Chinese and Hangul: letters or digits in any Unicode, and unchanged by NFC.
_LETTER = "[0-9A-Za-z\u0410-\u044f\u3041-\u3096\u30a1-\u30fa\u4e00-\u9fa5\uac00-\ud7a3]"
_WORD_END = re.compile(f'{_LETTER}[ \n,.;:"()/\u3001\u3002\uff0c]')
_WORD_AND_SPACE = re.compile(f"{_LETTER}[ ]")
_STAND_IN_WORD = "a"
_SPACE_PIECE = "\u2581"

# None of these has a match that spans a word's end, and none looks back, or ahead from a letter.
_CASES = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = [r"[^\r\n\p{L}\p{N}]?" + shape.format(*_CASES) for shape in ("{}*{}+", "{}+{}*")]
_OTHERS = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORD_PATTERNS = {
    *(PRE_TOKENIZERS[name].patterns[0] for name in ("gpt-2", "llama3", "qwen2", "qwen35", "tekken")),
    "|".join([*_CASED_WORDS, r"\p{N}", _OTHERS]),  # Mistral's own spelling of tekken
    "|".join([*(f"{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for word in _CASED_WORDS), r"\p{N}{1,3}", _OTHERS]),
}
_DIGIT_PATTERN = r"\p{N}"


class ByteCache:
    """Keeps the most recently used values within a memory budget. It is safe to use from several threads."""

    def __init__(self, limit_bytes: int = MAX_CACHE_BYTES) -> None:
        self.try_hold: Callable[[int], bool] = lambda size_bytes: True
        """Sets the cache's part of a memory budget to a size, and returns whether there was room."""
        self.size_bytes = 0
        self._limit_bytes = limit_bytes
        self._held_bytes = 0
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, digest: bytes) -> bytes | None:
        with self._lock:
            if digest in self._entries:
                self._entries.move_to_end(digest)
            return self._entries.get(digest)

    def put(self, digest: bytes, value: bytes, spared: Sequence[int] = ()) -> None:
        """Remember the value, in place of the least recently used if there is no more room.

        `spared` are the sizes of the latest values, which it must not displace.
        """
        size_bytes = len(value) + _ENTRY_BYTES
        with self._lock:
            if digest in self._entries:
                return
            wanted_bytes = min(self.size_bytes + size_bytes + _CACHE_STEP_BYTES, self._limit_bytes)
            if self.size_bytes + size_bytes > self._held_bytes and self.try_hold(wanted_bytes):
                self._held_bytes = wanted_bytes
            if size_bytes + sum(spared) + _ENTRY_BYTES * len(spared) > self._held_bytes:
                return
            self._entries[digest] = value
            self.size_bytes += size_bytes
            while self.size_bytes > self._held_bytes:
                self.size_bytes -= len(self._entries.popitem(last=False)[1]) + _ENTRY_BYTES

    def clear(self) -> None:
        """Forget everything, and give the memory back to the budget."""
        with self._lock:
            self._entries.clear()
            self.size_bytes = self._held_bytes = 0
            self.try_hold(0)


class _Piece(NamedTuple):
    """A part of a text between the stand-ins for its neighbours, and how many tokens those are."""

    text: str
    tokens_before: int
    tokens_after: int


class PieceEncoder:
    """One tokenizer's encoding. `replacements` has what to put in the place of some of a text's tokens."""

    def __init__(
        self, tokenizer: Tokenizer, cache: ByteCache, replacements: Mapping[int, list[int]] | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._cache = cache
        self._replacements = replacements
        self._added = [*tokenizer.get_added_tokens_decoder().values()]
        # The tokenizer's own cache of words takes megabytes in every thread, and saves no time.
        if resize_cache := getattr(tokenizer.model, "_resize_cache", None):
            resize_cache(0)
        word, wrapped = (tokenizer.encode(_STAND_IN_WORD, add_special_tokens=adds) for adds in (False, True))
        self._word_tokens = len(word)
        # Tokens that a post-processor adds are the same for every text.
        is_added = wrapped.special_tokens_mask
        start = is_added.index(0) if 0 in is_added else 0
        self._opening: list[int] = wrapped.ids[:start]
        self._closing: list[int] = wrapped.ids[start + len(word) :]
        layouts = (stage["single"] for stage in _stages(tokenizer.post_processor) if "single" in stage)
        has_text_once = all(sum("Sequence" in item for item in layout) == 1 for layout in layouts)
        self._only_wraps = has_text_once and (len(word) > 0 or len(wrapped) == 0)

    def encode(self, text: str, add_special_tokens: bool, cache_salt: str | None = None) -> "array[int]":
        """Return the text's tokens. With a salt, reuse those of texts with that salt in the work's scope."""
        if not self._only_wraps:
            return self._tokens(_Piece(text, 0, 0), add_special_tokens=add_special_tokens)
        work = cancellation.current_work.get()
        scope = None if work is None or cache_salt is None else work.cache_scope
        owner = json.dumps([scope, cache_salt, self._replacements is None]).encode()
        key = hashlib.sha256(owner).digest()
        tokens = array("I", self._opening if add_special_tokens else ())
        for piece in self._pieces(text):
            cancellation.check()
            if scope is None or len(piece.text) < MIN_PIECE_CHARS:
                packed = self._tokens(piece).tobytes()
            else:
                packed = self._remembered(piece, key)
            cancellation.reserve(2 * len(packed))  # the array is copied as it grows
            tokens.frombytes(packed)
        tokens.extend(self._closing if add_special_tokens else ())
        return tokens

    def _remembered(self, piece: _Piece, key: bytes) -> bytes:
        digest = hashlib.sha256(key + bytes([piece.tokens_before, piece.tokens_after]))
        digest.update(piece.text.encode())
        if (packed := self._cache.get(digest.digest())) is None:
            packed = self._tokens(piece).tobytes()
            self._cache.put(digest.digest(), packed)
        return packed

    def _tokens(self, piece: _Piece, add_special_tokens: bool = False) -> "array[int]":
        size_bytes = len(piece.text) if piece.text.isascii() else len(piece.text.encode())
        with cancellation.scratch(size_bytes * _TOKENISING_BYTES):
            # This call releases the GIL and keeps no offsets. `encode` does neither.
            (encoding,) = self._tokenizer.encode_batch_fast(
                [piece.text], add_special_tokens=add_special_tokens
            )
            own = slice(piece.tokens_before, len(encoding) - piece.tokens_after)
            if (replacements := self._replacements) is None:
                return array("I", encoding.ids[own])
            tokens = array("I")
            for token, is_wrapping in zip(encoding.ids[own], encoding.special_tokens_mask[own], strict=True):
                tokens.extend((token,) if is_wrapping else replacements.get(token, (token,)))
            return tokens

    def _pieces(self, text: str) -> Iterator[_Piece]:
        """Cut the text. A longer text with the same beginning has the same first pieces."""
        start, before, tokens_before = 0, "", 0
        added = self._added_cuts(text) if len(text) > MIN_PIECE_CHARS else iter(())
        token = next(added, None)
        while True:
            while token and token.start() < start + MIN_PIECE_CHARS:
                token = next(added, None)
            end = token.start() if token else len(text)
            is_long = end > start + LONG_PIECE_CHARS
            if (
                is_long
                and self._word_cut
                and (word := self._word_cut.search(text, start + LONG_PIECE_CHARS, end))
            ):
                yield _Piece(before + text[start : word.start() + 1], tokens_before, 0)
                start, before, tokens_before = word.start() + 1, _STAND_IN_WORD, self._word_tokens
            elif token:
                yield _Piece(before + text[start : token.end()], tokens_before, 1)
                start, before, tokens_before = end, "", 0
            else:
                yield _Piece(before + text[start:], tokens_before, 0)
                return

    def _added_cuts(self, text: str) -> Iterator[re.Match[str]]:
        pattern, certain = self._added_pattern
        return (match for match in pattern.finditer(text) if match[0] in certain)

    @functools.cached_property
    def _added_pattern(self) -> tuple[re.Pattern[str], frozenset[str]]:
        """What the tokenizer searches a text for first, and those finds that always become a token."""
        first = [token for token in self._added if not token.normalized]
        # A neighbour may take in white space, also that of a token.
        certain = (t.content for t in first if not t.single_word and t.content == t.content.strip())
        return re.compile(any_of(token.content for token in first)), frozenset(certain)

    @functools.cached_property
    def _word_cut(self) -> re.Pattern[str] | None:
        """Matches two characters that the tokenizer always parts, or is None if no such pair is known."""
        # If an added token holds a word's end, a cut might fall in it or right behind it.
        contents = (unicodedata.normalize("NFC", t.content).replace(_SPACE_PIECE, " ") for t in self._added)
        if any(_WORD_END.search(f"{content} ") for content in contents):
            return None
        normalizers = _stages(self._tokenizer.normalizer)
        splitters = _stages(self._tokenizer.pre_tokenizer)
        if all(stage["type"] == "NFC" for stage in normalizers) and _split_words(splitters):
            return _WORD_END
        if any(stage["type"] == "Replace" for stage in normalizers):
            # Gemma's then splits at spaces, of which none is left.
            splitters = [stage for stage in splitters if stage.get("pattern") != {"String": " "}]
        elif not any(stage["type"] == "Metaspace" for stage in splitters):
            return None
        if all(map(_only_respells_spaces, [*normalizers, *splitters])) and self._merges_end_at_spaces():
            return _WORD_AND_SPACE
        return None

    def _merges_end_at_spaces(self) -> bool:
        """Return whether this is SentencePiece's kind of BPE, with no token that goes on behind a word."""
        model = self._tokenizer.model
        if not isinstance(model, models.BPE) or model.token_to_id(_SPACE_PIECE) is None:
            return False
        if model.ignore_merges or model.continuing_subword_prefix or model.end_of_word_suffix:
            return False
        # Without it, a letter that the vocabulary lacks is dropped, and its neighbours meet.
        if not model.unk_token:
            return False
        spans = re.compile(f"({_LETTER}|<0x..>|{re.escape(model.unk_token)}){_SPACE_PIECE}")
        pieces = map(model.id_to_token, range(self._tokenizer.get_vocab_size(with_added_tokens=False)))
        return all(piece is not None and not spans.search(piece) for piece in pieces)


def _stages(part: Any) -> list[dict[str, Any]]:
    """Return the settings of each step of a normalizer, a pre-tokenizer or a post-processor."""

    def flat(stage: dict[str, Any]) -> list[dict[str, Any]]:
        if stage["type"] != "Sequence":
            return [stage]
        (steps,) = (value for key, value in stage.items() if key != "type")
        return [each for step in steps for each in flat(step)]

    return [] if part is None else flat(json.loads(part.__getstate__()))


def _split_words(splitters: list[dict[str, Any]]) -> bool:
    """Return whether these pre-tokenizers end a word at each `_WORD_END`, whatever stands further off."""
    match splitters:
        case [{"type": "Digits"}, *rest]:
            return _split_words(rest)
        case [{"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": regex}}, *rest]:
            if regex == _DIGIT_PATTERN:
                return _split_words(rest)
            return regex in _WORD_PATTERNS and [stage["type"] for stage in rest] == ["ByteLevel"]
        case [{"type": "ByteLevel", "use_regex": True, "add_prefix_space": False}]:
            return True
    return False


def _only_respells_spaces(stage: dict[str, Any]) -> bool:
    """Return whether a step does no more than add a space in front, or write spaces as SentencePiece does."""
    match stage:
        case {"type": "Prepend", "prepend": space} | {"type": "Metaspace", "replacement": space}:
            return bool(space == _SPACE_PIECE)
        case {"type": "Replace", "pattern": {"String": " "}, "content": space}:
            return bool(space == _SPACE_PIECE)
    return False
