"""Token masks from llguidance."""

import copy
import re
import threading
from collections.abc import Iterable, Mapping

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from mlxserve.checkpoint.text_assets import TextAssets

# Measured with vocabularies of 49,152 and 151,669 tokens.
_INDEX_BYTES_PER_TOKEN = 900
# Trying the tags' spellings draws on the same fuel as a mask, for which llguidance allows 200,000.
_LIMITS = LLParserLimits(step_lexer_fuel=600_000)
# Some vocabularies have thousands of spare tokens, such as <unused123>, which no model writes.
_NUMBERED_TOKEN = re.compile(r"\d\d")


class GrammarMatcher:
    """One sequence's place in its grammar.

    llguidance allows a tag's token, such as </tool_call>, only where the grammar names it. But a model has
    no other way to write that text in a string, so here the token is also allowed wherever its letters are.
    """

    def __init__(self, tokenizer: LLTokenizer, grammar: str, spellings: Mapping[int, list[int]]) -> None:
        """`spellings` has each tag's text in ordinary tokens, by the tag's own token."""
        self._spellings = spellings
        self._vocab_size = tokenizer.vocab_size
        self._matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
        self._matcher.compute_bitmask()  # the first is the slowest, and copies keep what it builds

    def consume(self, token: int) -> None:
        if token in self._spellings and not self._matcher.validate_tokens([token]):
            self._matcher.consume_tokens(self._spellings[token])
        else:
            self._matcher.consume_token(token)

    def fork(self) -> "GrammarMatcher":
        # Not a rollback afterwards, which llguidance refuses for grammars that count tokens.
        fork = copy.copy(self)
        fork._matcher = self._matcher.deep_copy()
        return fork

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():  # the sample will be thrown away
            return np.ones(self._vocab_size, np.bool_)
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        for tag, spelling in self._spellings.items():
            if allowed[spelling[0]] and not allowed[tag]:
                allowed[tag] = self._matcher.validate_tokens(spelling) == len(spelling)
        return allowed

    @property
    def failure(self) -> str | None:
        if not self._matcher.is_error():
            return None
        cause = self._matcher.get_error().partition("\n")[0]
        return f"The response format could not be followed ({cause}). Try a simpler schema."


class UnbuiltMatcher:
    """Stands in for a GrammarMatcher for one step, at whose end its request fails."""

    def __init__(self, vocab_size: int, error: BaseException) -> None:
        self._vocab_size = vocab_size
        cause = str(error).partition("\n")[0]
        self.failure = (
            f"A response format cannot be applied to this model's tokenizer ({cause}). "
            "Leave out response_format."
        )

    def consume(self, token: int) -> None:
        pass

    def fork(self) -> "UnbuiltMatcher":
        return self

    def allowed(self) -> NDArray[np.bool_]:
        return np.ones(self._vocab_size, np.bool_)


Matcher = GrammarMatcher | UnbuiltMatcher


class _Compiled(str):
    """A grammar that carries its matcher, which thus lives as long as the requests that have it."""

    matcher: Matcher


class Grammars:
    def __init__(self, text: TextAssets) -> None:
        self._text = text
        self._tokenizer: LLTokenizer | None = None
        self._spellings: dict[int, list[int]] = {}
        self._building = threading.Lock()

    def prepare(self, spare_bytes: int) -> None:
        """Indexing the vocabulary holds the GIL for about a second. Where memory is short it is put off."""
        if spare_bytes >= _INDEX_BYTES_PER_TOKEN * self._text.vocab_size:
            self.compile('start: "a"')

    def compile(self, grammar: str) -> str:
        """Releases the GIL. `matcher` is quick for the grammar that this returns."""
        compiled = _Compiled(grammar)
        try:
            compiled.matcher = GrammarMatcher(self._indexed_tokenizer(), grammar, self._spellings)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in llguidance is not an Exception
            compiled.matcher = UnbuiltMatcher(self._text.vocab_size, error)
        return compiled

    def matcher(self, grammar: str, generated: Iterable[int]) -> Matcher:
        if not isinstance(grammar, _Compiled):
            return self.matcher(self.compile(grammar), generated)
        matcher = grammar.matcher.fork()
        for token in generated:
            matcher.consume(token)
        return matcher

    def _indexed_tokenizer(self) -> LLTokenizer:
        with self._building:
            if self._tokenizer is None:
                stops, source = sorted(self._text.stop_token_ids) or None, self._text.tokenizer.to_str()
                tokenizer = LLTokenizer(source, n_vocab=self._text.vocab_size, eos_token=stops)
                self._spellings |= {
                    token: tokenizer.greedy_tokenize(added.content)
                    for token, added in self._text.tokenizer.get_added_tokens_decoder().items()
                    if token < tokenizer.vocab_size
                    and tokenizer.is_special_token(token)
                    and token not in tokenizer.eos_tokens
                    and not _NUMBERED_TOKEN.search(added.content)
                }
                self._tokenizer = tokenizer
            return self._tokenizer
