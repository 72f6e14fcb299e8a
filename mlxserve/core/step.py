"""What the scheduler asks of a runner. A step carries only changes, so its size does not grow with depth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from mlxserve.core.request import Logprob, Request


@dataclass(frozen=True, slots=True)
class Start:
    """A sequence joins the batch, for the first time or after a preemption."""

    sequence_id: int
    request: Request
    generated: tuple[int, ...]
    snapshot: tuple[int, ...] = ()
    """Pages that `PageStore.save` filled at the position where its first chunk starts, maybe inside a page.

    They are intact until `launch` returns.
    """
    spare_pages: tuple[int, ...] = ()
    """With private pages: they pay for its copies of pages that others hold, so must hold nothing."""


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
    draft_count: int = 0
    """How many of the last positions hold guesses. Those that `tokens` lacks, the draft model makes.

    Every position from the one before them is sampled, for as long as the samples equal the guesses.
    """


@dataclass(frozen=True, slots=True)
class Step:
    """Applied in the order of its fields."""

    pool_pages: int
    ended: tuple[int, ...]
    started: tuple[Start, ...]
    chunks: tuple[Chunk, ...]
    draft_chunks: tuple[Chunk, ...] = ()
    """What the draft model reads first. Its KV has the same page numbers."""

    @property
    def speculates(self) -> bool:
        return bool(self.draft_chunks) or any(chunk.draft_count for chunk in self.chunks)


@dataclass(frozen=True, slots=True)
class StepResult:
    """Each mapping is by sequence id."""

    tokens: dict[int, list[int]]
    """The guesses that were right, and one token more."""
    seconds: float = 0
    """From its launch, or from the end of the step before if that came later."""
    logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    embeddings: dict[int, bytes] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)


class PageStore(Protocol):
    """The contents of pages. Each call takes effect at once, after the steps that were launched."""

    def reserve(self, pages: int) -> None:
        """Have at least this many."""

    def read(self, pages: Sequence[int]) -> list[bytes]:
        """Of full pages, whoever holds them, and of those of snapshots."""

    def write(self, contents: Mapping[int, bytes]) -> None:
        """Puts back what `read` gave, perhaps in another process and at another page number."""

    def save(self, sequence_id: int, pages: Sequence[int]) -> None:
        """Fills `snapshot_pages` pages with all that a running sequence has beyond its full pages."""

    def vacate(self, sequence_id: int) -> None:
        """With private pages only: the sequence has left the batch, and its full pages must outlast it."""


class Runner(Protocol):
    @property
    def store(self) -> PageStore: ...

    @property
    def overlaps(self) -> bool:
        """Whether `launch` returns while the device still works, so that the next step can be built."""

    def launch(self, step: Step) -> None:
        """Steps take effect in the order of their launch."""

    def collect(self) -> StepResult:
        """The result of the oldest step not yet collected."""

    def shrink(self, pages: int, moves: Mapping[int, int]) -> None:
        """Keep only the first `pages`, after moving some from beyond them. No step is in flight."""
