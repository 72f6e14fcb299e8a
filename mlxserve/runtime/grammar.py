"""Token masks from llguidance."""

import copy
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from mlxserve.checkpoint.text_assets import TextAssets


class GrammarMatcher:
    """One sequence's place in its grammar."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str, generated: Iterable[int]) -> None:
        self._vocab_size = tokenizer.vocab_size
        self._matcher = LLMatcher(tokenizer, grammar, log_level=0)
        for token in generated:
            self.consume(token)

    def consume(self, token: int) -> None:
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
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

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


class Grammars:
    def __init__(self, text: TextAssets) -> None:
        self._text = text

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        # Built on first use: it takes time and memory that most servers never need.
        stops = sorted(self._text.stop_token_ids) or None
        return LLTokenizer(self._text.tokenizer.to_str(), n_vocab=self._text.vocab_size, eos_token=stops)

    def matcher(self, grammar: str, generated: Iterable[int]) -> Matcher:
        try:
            return GrammarMatcher(self._tokenizer, grammar, generated)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in llguidance is not an Exception
            return UnbuiltMatcher(self._text.vocab_size, error)
