"""Chooses each row's next token by its own request's rules.

It is written once over `xp`. With MLX it stays on the device and never waits for it. With NumPy it runs on
the CPU kernels' output. The order is bias, penalties, masks, temperature, top-k, top-p, min-p, and
the rarer cut-offs.
"""

import copy
import hashlib
import math
import secrets
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from mlxserve.core.request import Request
from mlxserve.ops.base import Ops, Tensor
from mlxserve.runtime.sampling.draw import pick
from mlxserve.runtime.sampling.grammar import Matcher
from mlxserve.runtime.sampling.token_rules import RuleMasks

# One bit short of float32's, so that a draw times the total still rounds to less than the total.
_DRAW_BITS = 23


@dataclass(frozen=True, slots=True)
class _Offsets:
    """Holds numbers to add to some logits. A whole row for each sequence would outweigh a short prompt."""

    tokens: NDArray[np.int32]
    values: NDArray[np.float32]

    @classmethod
    def of(cls, values: dict[int, float]) -> "_Offsets | None":
        if not values:
            return None
        return cls(np.array(list(values), np.int32), np.array(list(values.values()), np.float32))

    def row(self, vocab_size: int) -> NDArray[np.float32]:
        row = np.zeros(vocab_size, np.float32)
        row[self.tokens] = self.values
        return row


class SamplerState:
    """Holds what one sequence carries from token to token."""

    def __init__(
        self,
        xp: ModuleType,
        vocab_size: int,
        request: Request,
        generated: Sequence[int],
        matcher: Matcher | None,
        masks: RuleMasks,
    ) -> None:
        self.request = request
        self.sampling = sampling = request.sampling
        self.matcher = matcher
        self._xp = xp
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._sampled = len(generated)
        self._unmatched: tuple[Tensor, int] | None = None
        self._masks = masks
        self._vocab_size = vocab_size
        self._bias = _Offsets.of(dict(sampling.logit_bias))
        self._stop_mask: _Offsets | None = None
        self._in_prompt = self._counts = None
        self._min_tokens = request.min_tokens
        if matcher is None:  # a grammar decides for itself where the reply ends
            rules = masks.rules
            self._min_tokens = max(
                request.min_tokens, rules.min_new_tokens, rules.min_length - len(request.prompt)
            )
        if self._min_tokens > len(generated):
            stops = (token for token in request.stop_token_ids if token < vocab_size)
            self._stop_mask = _Offsets.of(dict.fromkeys(stops, -math.inf))
        self._window = sampling.repetition_window if sampling.repetition_penalty != 1 else 0
        self._keeps_history = masks.needs_history or self._window > 0
        self._history = array("i", (*request.prompt, *generated) if self._keeps_history else ())
        if sampling.repetition_penalty != 1 and not self._window:
            self._in_prompt = masks.vector(dict.fromkeys(request.prompt, 1))
        if self._in_prompt is not None or sampling.presence_penalty or sampling.frequency_penalty:
            counts = np.bincount(np.array(generated, np.int64), minlength=vocab_size)
            self._counts = xp.array(counts.astype(np.float32))

    @property
    def adjusts(self) -> bool:
        parts = (self._bias, self._stop_mask, self._counts, self.matcher)
        return self._masks.adjusts or self._keeps_history or any(part is not None for part in parts)

    @property
    def needs_tokens(self) -> bool:
        """Whether a token changes the rules for the next, by more than moving the position."""
        return self._keeps_history or self._counts is not None or self.matcher is not None

    def adjust(self, scores: Tensor) -> Tensor:
        xp, sampling, masks = self._xp, self.sampling, self._masks
        self._match()
        if self._bias is not None:
            scores = scores + xp.array(self._bias.row(self._vocab_size))
        if masks.adjusts:
            scores = masks.add_biases(scores, self._history)
        if (seen := self._seen_tokens()) is not None:
            penalty = sampling.repetition_penalty
            scores = xp.where(seen > 0, xp.where(scores > 0, scores / penalty, scores * penalty), scores)
        if self._counts is not None and (sampling.presence_penalty or sampling.frequency_penalty):
            scores = scores - sampling.frequency_penalty * self._counts
            scores = scores - sampling.presence_penalty * xp.minimum(self._counts, 1)
        if self._stop_mask is not None:
            scores = scores + xp.array(self._stop_mask.row(self._vocab_size))
        if masks.adjusts:
            scores = masks.add_bans(scores, self._history, len(self.request.prompt), self._sampled)
        if self.matcher is not None:
            scores = xp.where(xp.array(self.matcher.allowed()), scores, -math.inf)
        return scores

    def _seen_tokens(self) -> Tensor | None:
        """Returns a vector that is positive for the tokens that the repetition penalty applies to."""
        if self._window:
            return self._masks.vector(dict.fromkeys(self._history[-self._window :], 1))
        return None if self._in_prompt is None else self._in_prompt + self._counts

    def draw(self) -> float:
        """Return a number in [0, 1) from the seed and position alone, whatever the batch or preemption."""
        digest = hashlib.blake2b(f"{self._seed:x}:{self._sampled}".encode(), digest_size=4).digest()
        return math.ldexp(int.from_bytes(digest) >> (32 - _DRAW_BITS), -_DRAW_BITS)

    @property
    def failure(self) -> str | None:
        return self.matcher.failure if self.matcher else None

    def record(self, tokens: Tensor, row: int) -> None:
        """Takes a token that the device may not have computed yet."""
        self._sampled += 1
        if self._sampled >= self._min_tokens:
            self._stop_mask = None
        if self._counts is not None:
            self._counts[tokens[row : row + 1]] += 1
        if self.matcher or self._keeps_history:
            self._unmatched = (tokens, row)

    def record_known(self, token: int) -> None:
        self.record(None if self._counts is None else self._xp.array([token]), 0)
        self._consume(token)

    def fork(self) -> "SamplerState":
        self._match()
        fork = copy.copy(self)
        fork.matcher = self.matcher and self.matcher.fork()
        fork._counts = None if self._counts is None else self._xp.array(self._counts)
        fork._history = self._history[:]
        return fork

    def _match(self) -> None:
        if self._unmatched:
            # This waits for the step before, but only now that the model's graph is built.
            tokens, row = self._unmatched
            self._consume(tokens.tolist()[row])

    def _consume(self, token: int) -> None:
        self._unmatched = None
        if self._keeps_history:
            self._history.append(token)
        if self.matcher:
            self.matcher.consume(token)


@dataclass(slots=True)
class LogitRows:
    """Stands for one sequence's rows of logits: one for its last token, and one for each draft after that.

    Each row is sampled just as it would be without drafts, had the rows before it given those tokens.
    So drafts change neither the distribution nor what a seed gives.
    """

    state: SamplerState
    drafts: Sequence[int] = ()
    peaks: Tensor = None
    """Set by `sample`: the highest logit of every row of the batch. One NaN makes it NaN."""

    @property
    def count(self) -> int:
        return 1 + len(self.drafts)

    def states(self) -> Iterator[SamplerState]:
        """Yield the state for each row. Each is valid only until the next is asked for."""
        state = self.state.fork() if self.drafts else self.state
        yield state
        for index in range(len(self.drafts)):
            # Drafts that the device is still computing are waited for only if they matter.
            state.record_known(self.drafts[index] if state.needs_tokens else 0)
            yield state

    def settle(self, sampled: list[int]) -> list[int]:
        """Return the samples that count: up to the first that differs from its draft."""
        if not self.drafts:
            return sampled
        tokens = []
        for token, draft in zip_longest(sampled, self.drafts):
            tokens.append(token)
            if token in self.state.request.stop_token_ids:
                break
            self.state.record_known(token)
            if token != draft:
                break
        return tokens


def sample(ops: Ops, logits: Tensor, sequences: Sequence[LogitRows]) -> Tensor:
    """Return int32 tokens for [rows, vocab_size] logits."""
    with np.errstate(invalid="ignore"):  # such a row's request fails, by its peak
        tokens = (_sample_at_once if ops.lazy else _sample_in_turn)(ops, logits, sequences)
    peaks, row = logits.max(axis=-1), 0
    for rows in sequences:
        rows.peaks = peaks
        if not rows.drafts:  # the others wait for `settle`
            rows.state.record(tokens, row)
        row += rows.count
    return tokens


def _sample_at_once(ops: Ops, logits: Tensor, sequences: Sequence[LogitRows]) -> Tensor:
    adjusts = any(rows.state.adjusts for rows in sequences)
    scores = logits.astype(ops.xp.float32) if adjusts else logits
    adjusted, rules, draws = [], [], []
    for row, state in enumerate(chain.from_iterable(rows.states() for rows in sequences)):
        if adjusts:
            adjusted.append(state.adjust(scores[row]))
        rules.append(state.sampling)
        draws.append(state.draw())
    return pick(ops, ops.xp.stack(adjusted) if adjusts else scores, rules, draws)


def _sample_in_turn(ops: Ops, logits: Tensor, sequences: Sequence[LogitRows]) -> Tensor:
    """Sample row by row, which keeps temporaries in the cache and skips the rows after a wrong draft."""
    tokens, first_row = np.zeros(len(logits), np.int32), 0
    for rows in sequences:
        for row, (state, draft) in enumerate(
            zip(rows.states(), (*rows.drafts, None), strict=True), first_row
        ):
            (tokens[row],) = pick(ops, state.adjust(logits[row])[None], [state.sampling], [state.draw()])
            if tokens[row] != draft:
                break
        first_row += rows.count
    return tokens
