"""Defines the bounds within which a scheduler fills its steps."""

from dataclasses import dataclass

from mlxserve.core.kv_cache.window import Window, pages_for, tokens_within
from mlxserve.core.units import ceil_div

# A whole layer on a large screenshot would hold up other streams for seconds.
TOWER_BLOCK_PATCHES = 1024


def tower_blocks(patches: int) -> int:
    """Return the number of blocks in which a tower takes a tile through each layer."""
    return ceil_div(patches, TOWER_BLOCK_PATCHES)


@dataclass(frozen=True)
class TowerLimits:
    """Holds what the scheduler must know about a vision tower."""

    layers: int
    tile_tokens: int
    """The largest tile has this many."""
    cache_tokens: int
    """The runner keeps encodings of so many tokens, which is at least the largest tile's."""
    even_tokens: int
    """In a tile of this size, attention costs as much as the weights do."""
    whole_tiles: bool = False
    """A tile's tokens see each other, so they make a chunk of their own, by which a step may run over."""
    token_patches: int = 1

    def blocks(self, tokens: int) -> int:
        """Returns the blocks of all layers, for a tile of this size."""
        return self.layers * tower_blocks(tokens * self.token_patches)

    def block_work(self, tokens: int) -> float:
        """Returns a figure that is proportional to the time of one of them."""
        return tokens * (1 + tokens / self.even_tokens) / tower_blocks(tokens * self.token_patches)


@dataclass(frozen=True)
class SchedulerConfig:
    """Holds the scheduler's limits, and what it must know about the model and its runner."""

    page_tokens: int
    max_model_len: int
    max_num_seqs: int
    max_step_tokens: int
    max_step_scored: int = 64
    """Prompt logprobs need a row of logits for each position, which is far larger than its activations."""
    max_chunk_pairs: int = 2**25
    """Bounds chunk length times context, because macOS kills GPU work that runs for seconds on end."""
    prefix_caching: bool = True
    step_seconds: float | None = None
    """Prefill may hold up a stream for this long."""
    even_depth_tokens: int = 4096
    """The depth at which attention costs a token as much as the weights do."""
    ngram_drafts: bool = False
    draft_model: bool = False
    draft_has_state: bool = False
    """The draft model has recurrent layers, so it cannot reuse cached pages."""
    mtp: bool = False
    """An MTP head drafts. Its KV is in the served model's pages, so it never has a prompt to prefill."""
    snapshot_pages: int = 0
    """The size of a snapshot: a sequence's unfinished page, and its state. 0 takes none."""
    has_state: bool = False
    """Some layers keep a state in place of pages, so a sequence can go on only from a snapshot."""
    private_pages: bool = False
    """The runner copies a sequence's pages into a cache of its own, so a page costs once for each holder."""
    whole_prompts: bool = False
    """Every token sees later ones too, so a prompt is never cut into chunks, and a step may run over."""
    window: Window | None = None
    """This is set if the layers with a sliding window have a pool of their own."""
    tower: TowerLimits | None = None
    """This is set if the model reads images."""

    def pages_for(self, tokens: int) -> int:
        return pages_for(tokens, self.page_tokens, self.window)

    def tokens_within(self, pages: int) -> int:
        return tokens_within(pages, self.page_tokens, self.window)

    @property
    def speculates(self) -> bool:
        return self.ngram_drafts or self.draft_model or self.mtp

    @property
    def max_drafting_seqs(self) -> int:
        """The largest batch that gets drafts.

        A state with drafts takes three copies. The budget has two for each sequence, and for one more.
        """
        return 2 * (self.max_num_seqs + 1) // 3 if self.has_state else self.max_num_seqs

    @property
    def max_step_sampled(self) -> int:
        """The most rows sampled in a step. Drafts use the scratch of prompt scoring, as no step has both."""
        return self.max_num_seqs + min(self.max_step_scored, 16)
