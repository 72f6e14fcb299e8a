"""Separates a model's thinking from its answer."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal, get_args

from mlxserve.text.stops import partial_match_start
from mlxserve.text.thinking_tags import THINK, ThinkingTags

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_EFFORT_TOKENS = {"minimal": 256, "low": 1024, "medium": 8192}
EFFORTS: tuple[Effort, ...] = get_args(Effort)


def nearest_effort(effort: Effort, known: Collection[Effort]) -> Effort | None:
    """Return the known level that is closest, or the higher of two. Some effort never becomes none."""
    levels = [
        level for level in reversed(EFFORTS) if level in known and (level != "none" or effort == "none")
    ]
    return min(levels, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)), default=None)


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
        """Return the request under the names of the variables that templates use."""
        variables = {"enable_thinking": self.wanted, "thinking": self.wanted, "reasoning_effort": self.effort}
        return {name: value for name, value in variables.items() if value is not None}

    def limit_tokens(self, knows_effort: bool) -> int | None:
        """Return the budget for thinking. For a model that knows no efforts, an effort stands for one."""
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
    LABEL = auto()
    THOUGHT = auto()
    ANSWER = auto()


class ReasoningSplitter:
    """Splits a reply's text into thinking and answer as it arrives.

    A block at the very start is thinking, and a later one only after `expect_block`. The newlines around the
    tags belong to neither part.
    """

    def __init__(self, thinking: Thinking, tags: ThinkingTags = THINK) -> None:
        self._tags = tags
        self._phase = _Phase.ANSWER if thinking is Thinking.OFF else _Phase.START
        self._already_open = thinking is Thinking.OPEN
        self._expects_block = False
        self._after_tag = False
        self._held = ""

    @property
    def is_thinking(self) -> bool:
        """Whether text that came now would be thinking."""
        return self._already_open if self._phase is _Phase.START else self._phase is not _Phase.ANSWER

    @property
    def closing_tag(self) -> str:
        return self._tags.close

    @property
    def reads_tags(self) -> bool:
        """Whether a tag that came now would be taken as one, and not passed on as part of the answer."""
        if self._phase is _Phase.START and not self._already_open:
            return self._expects_block
        return self._phase is not _Phase.ANSWER or self._expects_block

    def expect_block(self) -> None:
        """Say that the model wrote the opening tag as a special token, which cannot be an answer's text."""
        self._expects_block = self._phase in (_Phase.START, _Phase.ANSWER)

    def push(self, text: str, last: bool = False) -> tuple[str, str]:
        """Return the (reasoning, answer) text that is now certain. The `last` call holds nothing back."""
        text, self._held = self._held + text, ""
        reasoning = earlier_answer = ""
        if self._phase is _Phase.START:
            text = self._read_start(text, last)
        if self._phase is _Phase.ANSWER and self._expects_block and self._tags.open in text:
            earlier_answer, _, text = text.partition(self._tags.open)
            self._open_block()
        if self._phase is _Phase.LABEL:
            text = self._read_label(text, last)
        if self._phase is _Phase.THOUGHT:
            reasoning, text = self._read_thought(self._skip_newlines(text), last)
        return reasoning, earlier_answer + self._skip_newlines(text)

    def _open_block(self) -> None:
        self._phase, self._after_tag, self._expects_block = _Phase.LABEL, True, False

    def _read_start(self, text: str, last: bool) -> str:
        visible = text.lstrip()
        if visible.startswith(self._tags.open):
            self._open_block()
            return visible.removeprefix(self._tags.open)
        if self._tags.open.startswith(visible) and not last:
            self._held = text
            return ""
        self._phase = _Phase.THOUGHT if self._already_open else _Phase.ANSWER
        self._after_tag = self._already_open
        return text

    def _read_label(self, text: str, last: bool) -> str:
        label = self._tags.label
        if len(text) < len(label) and label.startswith(text):
            self._held = "" if last else text
            return ""
        self._phase = _Phase.THOUGHT
        return text.removeprefix(label)

    def _read_thought(self, text: str, last: bool) -> tuple[str, str]:
        thought, closed, answer = text.partition(self._tags.close)
        if closed:
            self._phase, self._after_tag = _Phase.ANSWER, True
            return thought.rstrip("\n"), answer
        if not last:
            thought = text[: partial_match_start(text, self._tags.close)].rstrip("\n")
            self._held = text[len(thought) :]
        return thought, ""

    def _skip_newlines(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text
