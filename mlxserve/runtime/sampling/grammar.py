"""Computes token masks with llguidance, in bounded memory.

llguidance's lexer keeps every state that any mask has visited. Inside a string with a length, that is a dozen
new states for each character. So a lexer has a cap on its states, and when it reaches the cap the grammar is
compiled anew and the reply so far is replayed, which takes only one state for each byte.
"""

import copy
import re
import threading
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar
from weakref import WeakSet, WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from mlxserve.checkpoint.text.assets import TextAssets
from mlxserve.core.units import KIB
from mlxserve.sizing.grammar_sizes import grammar_index_bytes

_Result = TypeVar("_Result")

FORMAT_FAULT = "The response format"
"""How every failure begins that the request's grammar is the cause of."""

# llguidance does not say how much memory it holds. These sizes were measured with Qwen3's vocabulary.
_BASE_BYTES, _BYTES_PER_CHAR, _STATE_BYTES = 512 * KIB, 160, 640
# The parser keeps a row for each lexeme of a reply, with items for each property that may come next.
_ROW_BYTES, _ROW_BYTES_PER_OBJECT = 512, 12
_LEAST_STATES, _MOST_SPARE_STATES = 4096, 1 << 18
# More than the replay's one state, so that a long reply is replayed less and less often.
_STATES_PER_BYTE = 1.5
_USUAL_TOKEN_BYTES, _USUAL_ROWS = 4, 8192
# A lexer that is full after so few masks and tokens for each sequence gets twice the room.
_LEAST_USES = 32
# Trying the tags' spellings draws on the same fuel as a mask, for which llguidance allows 200,000.
_FUEL_PER_STATE, _MOST_FUEL = 150, 5_000_000
# Far above the widest object that `text.schema` lets through.
_MOST_ROW_ITEMS, _MOST_MASK_ITEMS = 1 << 15, 1 << 21
# Where a length is counted beside a pattern or another length, a state is about twice as large.
_COMBINED = re.compile(r'"pattern"|"format"|Of"')
_COUNT = re.compile(r'(?:Length": |\{\d*,|\{)(\d{1,10})')
# Some vocabularies have thousands of spare tokens, such as <unused123>, which no model writes.
_NUMBERED_TOKEN = re.compile(r"\d\d")


@dataclass(frozen=True)
class _Index:
    """The vocabulary as llguidance sees it."""

    tokenizer: LLTokenizer
    spellings: dict[int, list[int]]
    """Each tag's text in ordinary tokens, by the tag's own token."""


class _Lexer:
    """One compilation of a grammar. Every copy of its first matcher shares its states, and so its cap."""

    def __init__(self, index: _Index, text: str, states: int, fuel: int) -> None:
        limits = LLParserLimits(
            max_items_in_row=_MOST_ROW_ITEMS,
            step_max_items=_MOST_MASK_ITEMS,
            step_lexer_fuel=fuel,
            max_lexer_states=states,
            precompute_large_lexemes=False,  # that would pass the cap
            verbose_errors=False,
        )
        self.index = index
        self.start = LLMatcher(index.tokenizer, text, log_level=0, limits=limits)
        self.has_compiled = not self.start.is_error()
        bits = np.frombuffer(self.start.compute_bitmask(), np.uint8)
        self._first_token = int(np.unpackbits(bits, bitorder="little").argmax())
        self.uses = 0

    @property
    def is_full(self) -> bool:
        """Whether it has reached its cap. llguidance may not say so, so this tries what it once allowed."""
        if self.start.is_error():
            return self.has_compiled and "too many" in self.start.get_error()
        probe = self.start.deep_copy()
        probe.compute_bitmask()
        return not probe.consume_token(self._first_token)


class Grammar:
    """A grammar that sequences share, with an estimate of its memory from before it is compiled."""

    def __init__(self, text: str, index: Callable[[], _Index]) -> None:
        self.text = text
        self.lexer: _Lexer | None = None
        self.failure: str | None = None
        self.matchers: WeakSet[Matcher] = WeakSet()
        self.least_bytes = 0
        """What a reply that is about to be replayed had grown to before."""
        self._index = index
        self._spare_states = _least_states(text)
        self._replayed_bytes = 0
        self._row_bytes = _ROW_BYTES + _ROW_BYTES_PER_OBJECT * text.count("{")
        self._state_bytes = _STATE_BYTES * (2 if 'Length"' in text and _COMBINED.search(text) else 1)
        self._longest_count = max(map(int, _COUNT.findall(text)), default=0)

    @property
    def size_bytes(self) -> int:
        """What it may hold until it is next compiled."""
        rows = sum(len(matcher.tokens) for matcher in self.matchers)
        compiled_bytes = _BASE_BYTES + _BYTES_PER_CHAR * len(self.text)
        return max(
            compiled_bytes + self._state_bytes * self._states + self._row_bytes * rows, self.least_bytes
        )

    def growth_bytes(self, reply_tokens: int) -> int:
        """Return how much more it is likely to need for a reply of this length."""
        counted_bytes = min(self._longest_count, _USUAL_TOKEN_BYTES * reply_tokens) - self._replayed_bytes
        rows = min(reply_tokens, _USUAL_ROWS) - max(
            (len(matcher.tokens) for matcher in self.matchers), default=0
        )
        return int(max(counted_bytes, 0) * _STATES_PER_BYTE * self._state_bytes) + max(rows, 0) * _ROW_BYTES

    @property
    def _states(self) -> int:
        return self._spare_states + int(_STATES_PER_BYTE * self._replayed_bytes)

    def compile(self) -> None:
        """Compile it and compute the first mask, which is the slowest. This releases the GIL."""
        self.lexer = None
        try:
            index = self._index()
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in llguidance is not an Exception
            cause = str(error).partition("\n")[0]
            self.failure = (
                f"{FORMAT_FAULT} cannot be applied to this model's tokenizer ({cause}). "
                "Leave out response_format."
            )
            return
        while self.lexer is None:
            fuel = min(_FUEL_PER_STATE * self._spare_states, _MOST_FUEL)
            self.lexer = _Lexer(index, self.text, self._states, fuel)
            if self.lexer.is_full and self._widen():
                self.lexer = None

    def renew(self, reply_bytes: int) -> bool:
        """Replace a full lexer with one that has room for this reply. Return False if that cannot help."""
        assert self.lexer is not None
        uses = self.lexer.uses
        if uses < _LEAST_USES * len(self.matchers) and not self._widen() and not uses:
            return False
        self._replayed_bytes = max(self._replayed_bytes, reply_bytes)
        self.compile()
        return True

    def close(self) -> None:
        """Free its memory now, since a runner keeps a sequence that has ended until its next step."""
        for matcher in self.matchers:
            matcher.close()
        self.matchers.clear()
        self.lexer, self._spare_states = None, _least_states(self.text)
        self.least_bytes = self._replayed_bytes = 0

    def _widen(self) -> bool:
        if self._spare_states >= _MOST_SPARE_STATES:
            return False
        self._spare_states *= 2
        return True


def _least_states(text: str) -> int:
    """Return a lexer's first cap. A large grammar is slow to compile, so it gets more room."""
    return _LEAST_STATES + len(text) // 4


class Matcher:
    """One sequence's place in its grammar.

    llguidance allows a tag's token, such as </tool_call>, only where the grammar names it. But a model has
    no other way to write that text in a string, so here the token is also allowed wherever its letters are.
    """

    def __init__(self, grammar: Grammar, vocab_size: int) -> None:
        self.tokens = array("I")
        """What llguidance has consumed, with such tags spelled out."""
        self.failure = grammar.failure
        self._grammar = grammar
        self._vocab_size = vocab_size
        self._place = (grammar.lexer, grammar.lexer.start.deep_copy()) if grammar.lexer else None
        grammar.matchers.add(self)

    def consume(self, token: int) -> None:
        def consume_it(lexer: _Lexer, matcher: LLMatcher) -> tuple[list[int], bool]:
            spelling = lexer.index.spellings.get(token)
            tokens = spelling if spelling and not matcher.validate_tokens([token]) else [token]
            return tokens, not all(map(matcher.consume_token, tokens))

        self.tokens.extend(self._with_room(consume_it) or ())

    def allowed(self) -> NDArray[np.bool_]:
        def mask(lexer: _Lexer, matcher: LLMatcher) -> tuple[NDArray[np.bool_], bool]:
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
            if matcher.is_error():
                return allowed, True
            has_refused = False
            for tag, spelling in lexer.index.spellings.items():
                if allowed[spelling[0]] and not allowed[tag]:
                    allowed[tag] = matcher.validate_tokens(spelling) == len(spelling)
                    has_refused |= not allowed[tag]
            return allowed, has_refused

        allowed = self._with_room(mask)
        # After a failure, the sample will be thrown away.
        return np.ones(self._vocab_size, np.bool_) if allowed is None else allowed

    def fork(self) -> "Matcher":
        # Not a rollback afterwards, which llguidance refuses for grammars that count tokens.
        fork = copy.copy(self)
        fork.tokens = self.tokens[:]
        fork._place = self._place and (self._place[0], self._place[1].deep_copy())
        return fork

    def close(self) -> None:
        self._place = None

    def _with_room(self, work: Callable[[_Lexer, LLMatcher], tuple[_Result, bool]]) -> _Result | None:
        """Run `work`, again after a replay if the lexer was full. Return None once the matcher has failed.

        `work` also returns whether llguidance refused anything, which a full lexer may be the cause of.
        """
        while self._place:
            result, has_refused = work(*self._place)
            error = self._place[1].get_error().partition("\n")[0]
            if has_refused and self._place[0].is_full:
                if self._replay():
                    continue
                error = error or "too many states"
            if not error:
                self._place[0].uses += 1
                return result
            self._place = None
            self.failure = f"{FORMAT_FAULT} is too complex to follow ({error}). Use a simpler one."
        return None

    def _replay(self) -> bool:
        assert self._place is not None
        grammar, tokens = self._grammar, self.tokens.tolist()
        must_renew = grammar.lexer is self._place[0]  # or another sequence has done so
        reply_bytes = len(self._place[0].index.tokenizer.decode_bytes(tokens))
        self._place = None
        if (must_renew and not grammar.renew(reply_bytes)) or grammar.lexer is None:
            return False
        self._place = (grammar.lexer, grammar.lexer.start.deep_copy())
        self._place[1].consume_tokens(tokens)
        return True


class Grammars:
    """The grammars that are in use with one vocabulary. One that nobody refers to is not kept."""

    def __init__(self, text: TextAssets) -> None:
        self._text = text
        self._index: _Index | None = None
        self._indexing = threading.Lock()
        self._in_use: WeakValueDictionary[str, Grammar] = WeakValueDictionary()
        self.vocab_size = text.vocab_size
        self.index_bytes = grammar_index_bytes(text.vocab_size)

    def get(self, text: str) -> Grammar:
        """Return the grammar that is in use, or a new one that has yet to be compiled."""
        if (grammar := self._in_use.get(text)) is None:
            grammar = self._in_use[text] = Grammar(text, self._indexed)
        return grammar

    def matcher(self, text: str, generated: Iterable[int]) -> Matcher:
        grammar = self.get(text)
        if grammar.lexer is None and grammar.failure is None:
            grammar.compile()
        matcher = Matcher(grammar, self._text.vocab_size)
        for token in generated:
            matcher.consume(token)
        return matcher

    def build_index(self) -> None:
        """Index the vocabulary now. That holds the GIL for about a second, which would pause every reply."""
        self.get('start: "a"').compile()

    def drop_index(self) -> None:
        self._index = None

    def _indexed(self) -> _Index:
        with self._indexing:
            if self._index is None:
                stops, source = sorted(self._text.stop_token_ids) or None, self._text.tokenizer.to_str()
                tokenizer = LLTokenizer(source, n_vocab=self._text.vocab_size, eos_token=stops)
                spellings = {
                    token: tokenizer.greedy_tokenize(added.content)
                    for token, added in self._text.tokenizer.get_added_tokens_decoder().items()
                    if token < tokenizer.vocab_size
                    and tokenizer.is_special_token(token)
                    and token not in tokenizer.eos_tokens
                    and not _NUMBERED_TOKEN.search(added.content)
                }
                self._index = _Index(tokenizer, spellings)
            return self._index
