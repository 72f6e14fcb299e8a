"""Separates a model's thinking from its answer."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal

from mlxserve.text.stops import partial_match_start

OPEN_TAG = "<think>"
CLOSE_TAG = "</think>"


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_EFFORT_TOKENS = {"minimal": 256, "low": 1024, "medium": 8192}


@dataclass(frozen=True)
class Reasoning:
    """What a client asks of the thinking. None leaves the choice to the model."""

    enabled: bool | None = None
    effort: Effort | None = None
    budget_tokens: int | None = None

    @property
    def wanted(self) -> bool | None:
        if self.enabled is None and (self.effort or self.budget_tokens is not None):
            return self.effort != "none" and self.budget_tokens != 0
        return self.enabled

    def variables(self) -> dict[str, Any]:
        """Under the names that templates use."""
        variables = {"enable_thinking": self.wanted, "thinking": self.wanted, "reasoning_effort": self.effort}
        return {name: value for name, value in variables.items() if value is not None}

    def limit_tokens(self, knows_effort: bool) -> int | None:
        """For a model that was not trained on efforts, an effort stands for a budget."""
        if self.wanted is False:
            return 0
        if self.budget_tokens is None and self.effort and not knows_effort:
            return _EFFORT_TOKENS.get(self.effort)
        return self.budget_tokens


class Thinking(Enum):
    """Where a prompt leaves the model."""

    OFF = auto()
    """The whole reply is the answer."""
    OPTIONAL = auto()
    """The reply may begin with a thinking block."""
    OPEN = auto()
    """The reply begins inside a thinking block."""


class _Phase(Enum):
    START = auto()
    THOUGHT = auto()
    ANSWER = auto()


class ReasoningSplitter:
    """Only a block at the very start is thinking. The newlines around its tags belong to neither part."""

    def __init__(self, thinking: Thinking) -> None:
        self._phase = _Phase.ANSWER if thinking is Thinking.OFF else _Phase.START
        self._already_open = thinking is Thinking.OPEN
        self._after_tag = False
        self._held = ""

    def push(self, text: str, last: bool = False) -> tuple[str, str]:
        """The (reasoning, answer) text that is now certain. The `last` call holds nothing back."""
        text, self._held = self._held + text, ""
        reasoning = ""
        if self._phase is _Phase.START:
            text = self._read_start(text, last)
        if self._phase is _Phase.THOUGHT:
            reasoning, text = self._read_thought(self._skip_newlines(text), last)
        return reasoning, self._skip_newlines(text)

    def _read_start(self, text: str, last: bool) -> str:
        visible = text.lstrip()
        if visible.startswith(OPEN_TAG):
            self._phase, self._after_tag = _Phase.THOUGHT, True
            return visible.removeprefix(OPEN_TAG)
        if OPEN_TAG.startswith(visible) and not last:
            self._held = text
            return ""
        self._phase = _Phase.THOUGHT if self._already_open else _Phase.ANSWER
        self._after_tag = self._already_open
        return text

    def _read_thought(self, text: str, last: bool) -> tuple[str, str]:
        thought, closed, answer = text.partition(CLOSE_TAG)
        if closed:
            self._phase, self._after_tag = _Phase.ANSWER, True
            return thought.rstrip("\n"), answer
        if not last:
            thought = text[: partial_match_start(text, CLOSE_TAG)].rstrip("\n")
            self._held = text[len(thought) :]
        return thought, ""

    def _skip_newlines(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text
