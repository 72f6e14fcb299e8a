"""Defines what the scheduler asks of a runner, as plain data.

A step carries only changes, so its size does not grow with depth.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from mlxserve.core.request import Logprob, Request, Tile

EncodingKey = tuple[str, bytes]


def encoding_key(request: Request, tile: Tile) -> EncodingKey:
    """Names the tower's output for a tile. Without the salt, a hit's speed would show what others sent."""
    return request.cache_salt, tile.digest


@dataclass(frozen=True, slots=True)
class Encoding:
    """Takes a tile through a part of the vision tower. A runner works on one tile at a time."""

    key: EncodingKey
    tile: Tile
    blocks: range
    """They count through all layers. After the last, the runner keeps the output until the key is evicted."""


@dataclass(frozen=True, slots=True)
class Start:
    """Tells the runner that a sequence joins the batch, for the first time or after a preemption."""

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
    """Asks for positions `start` to `start + count - 1` of one sequence, as a prefill or a decode.

    One that waits for the vision tower has a count of 0, and only brings its pages.
    """

    sequence_id: int
    start: int
    count: int
    tokens: tuple[int, ...] | None
    """None stands for the one token that the step before samples, which only the runner knows yet."""
    new_pages: tuple[int, ...]
    """These are appended to the sequence's page table."""
    samples: bool
    scored: range
    """Prompt positions whose next token's logprob is wanted."""
    draft_count: int = 0
    """How many of the last positions hold drafts. Those that `tokens` lacks, the runner's drafter makes.

    Every position from the one before them is sampled, for as long as the samples equal the drafts.
    """
    next_token: int = 0
    """The token that follows a chunk which does not sample. An MTP head pairs each position with the next."""
    new_window_pages: tuple[int, ...] = ()
    """These are appended to its table for the layers with a window. Any page may stand for one outside it."""

    @property
    def lacks_drafts(self) -> bool:
        return self.draft_count > 0 and len(self.tokens or ()) < self.count


@dataclass(frozen=True, slots=True)
class Step:
    """Describes one forward pass. A runner applies the fields in their order."""

    pool_pages: int
    ended: tuple[int, ...]
    started: tuple[Start, ...]
    chunks: tuple[Chunk, ...]
    draft_chunks: tuple[Chunk, ...] = ()
    """The draft model computes these first. Its KV has the same page numbers."""
    window_pool_pages: int = 0
    evicted_encodings: tuple[EncodingKey, ...] = ()
    encodings: tuple[Encoding, ...] = ()
    """These two come before the chunks, which may use what has just been encoded."""

    @property
    def speculates(self) -> bool:
        return bool(self.draft_chunks) or any(chunk.draft_count for chunk in self.chunks)

    @property
    def runs_drafter(self) -> bool:
        """Whether a draft model or an MTP head runs before the served model."""
        return bool(self.draft_chunks) or any(chunk.lacks_drafts for chunk in self.chunks)


@dataclass(frozen=True, slots=True)
class StepResult:
    """Holds what one step produced. Each mapping is by sequence id."""

    tokens: dict[int, list[int]]
    """The drafts that were accepted, and one token more."""
    seconds: float = 0
    """Its time, counted from its launch or from the end of the step before, whichever came later."""
    logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    embeddings: dict[int, bytes] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)
    encoding_seconds: float = 0
    """The vision tower's time, which `seconds` leaves out."""


class PageContents(Protocol):
    """Holds the contents of pages. Each call takes effect at once, after the steps that were launched."""

    def reserve(self, pages: int) -> None:
        """Grows the store to at least this many pages."""

    def read(self, pages: Sequence[int]) -> list[bytes]:
        """Returns the bytes of full pages, whoever holds them, or of a snapshot's pages."""

    def write(self, contents: Mapping[int, bytes]) -> None:
        """Puts back what `read` gave, perhaps in another process and at another page number."""


class WindowStore(PageContents, Protocol):
    """Holds the pages of the layers that have a sliding window."""

    def shrink(self, pages: int, moves: Mapping[int, int]) -> None:
        """Does for these pages what `Runner.shrink` does for the others."""


class PageStore(PageContents, Protocol):
    """Holds the pages of the other layers, and snapshots."""

    def save(self, sequence_id: int, pages: Sequence[int]) -> None:
        """Fills `snapshot_pages` pages with all that a running sequence has beyond its full pages."""

    def vacate(self, sequence_id: int) -> None:
        """Keeps the full pages of a sequence that has left the batch. Only private pages need this."""


class Runner(Protocol):
    """Runs steps on a model. `launch` and `collect` are apart, so that the device need never be idle."""

    @property
    def store(self) -> PageStore: ...

    @property
    def window_store(self) -> WindowStore | None: ...

    @property
    def overlaps(self) -> bool:
        """Whether `launch` returns while the device still works, so that the next step can be built."""

    def launch(self, step: Step) -> None:
        """Starts a step. Steps take effect in the order of their launch."""

    def collect(self) -> StepResult:
        """Waits for the oldest step not yet collected, and returns its result."""

    def shrink(self, pages: int, moves: Mapping[int, int]) -> None:
        """Keeps only the first `pages`, after moving some from beyond them. No step is in flight."""
