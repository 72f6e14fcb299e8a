"""What the scheduler asks of a runner. A step carries only changes, so its size does not grow with depth."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from mlxserve.core.request import Logprob, Request


@dataclass(frozen=True, slots=True)
class Start:
    """A sequence joins the batch, for the first time or after a preemption."""

    sequence_id: int
    request: Request
    generated: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Chunk:
    """Positions `start` to `start + count - 1` of one sequence."""

    sequence_id: int
    start: int
    count: int
    tokens: tuple[int, ...] | None
    """None stands for the one token that the step before samples, which only the runner knows yet."""
    new_pages: tuple[int, ...]
    """Appended to the sequence's page table."""
    samples: bool
    scored: range
    """Prompt positions whose next token's logprob is wanted."""


@dataclass(frozen=True, slots=True)
class Step:
    """Applied in the order of its fields."""

    pool_pages: int
    ended: tuple[int, ...]
    started: tuple[Start, ...]
    chunks: tuple[Chunk, ...]


@dataclass(frozen=True, slots=True)
class StepResult:
    """Each mapping is by sequence id."""

    tokens: dict[int, int]
    logprobs: dict[int, Logprob] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)


class Runner(Protocol):
    @property
    def overlaps(self) -> bool:
        """Whether `launch` returns while the device still works, so that the next step can be built."""

    def launch(self, step: Step) -> None:
        """Steps take effect in the order of their launch."""

    def collect(self) -> StepResult:
        """The result of the oldest step not yet collected."""

    def shrink(self, pages: int, moves: Mapping[int, int]) -> None:
        """Keep only the first `pages`, after moving some from beyond them. No step is in flight."""
