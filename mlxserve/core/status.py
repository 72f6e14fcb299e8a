"""Defines what an engine reports about itself."""

from dataclasses import dataclass
from typing import Any, Literal

from mlxserve.core.kv_cache.window import Window, pages_for, tokens_within

REFERENCE_SHAPE_NAME = "reference shape"
"""Stands for a model in the timings that are made for a report."""
RunnerName = Literal["paged", "compat", "encoder"]


@dataclass(frozen=True)
class Check:
    """Holds the result of one of `mlxserve doctor`'s checks."""

    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str | None = None
    measurements: list[dict[str, Any]] | None = None
    """The figures behind `detail`, where they are too many for one line."""


@dataclass(frozen=True, slots=True)
class DeviceInfo:
    """Describes the GPU or CPU that an engine runs on."""

    name: str
    is_gpu: bool
    limit_bytes: int
    """Metal's recommended working set, or the RAM that this process may use."""
    max_buffer_bytes: int | None = None
    memory_bytes: int | None = None
    """All of a Mac's RAM."""


@dataclass(frozen=True, slots=True)
class RankInfo:
    """Describes one process of a model that is split over several."""

    rank: int
    host: str
    pid: int
    weights_bytes: int


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """Describes a loaded model. Nothing in it changes while the engine runs."""

    pid: int
    backend: str
    device: str
    notes: tuple[str, ...]
    """Short facts for the start-up summary, such as the attention path and wiring."""
    limit_bytes: int
    weights_bytes: int
    scratch_bytes: int
    kv_bytes_per_token: int
    kv_capacity_tokens: int
    page_tokens: int
    max_model_len: int
    max_num_seqs: int
    conversions: tuple[str, ...] = ()
    """What loading did to weights that were not in MLX's format."""
    embedding_size: int = 0
    prefix_caching: bool = True
    ranks: tuple[RankInfo, ...] = ()
    """These are given if there are several. The sizes above are then those of rank 0."""
    max_step_tokens: int = 0
    runner: tuple[str, ...] = ()
    """Which one serves the model and what that costs, as lines of the start-up summary."""
    disk_cache: str = ""
    is_gpu: bool = False
    window: Window | None = None
    keeps_kv: bool = True
    """An encoder keeps none, so its pool says nothing about memory."""
    images: str = ""
    """A line of the start-up summary about the vision tower, if that is loaded."""

    @property
    def kv_capacity_bytes(self) -> int:
        return self.kv_capacity_tokens * self.kv_bytes_per_token

    def context_tokens(self, clients: int) -> int:
        """Returns the context that each of this many clients can hold at once."""
        pages_each = self.kv_capacity_tokens // self.page_tokens // clients
        return min(self.max_model_len, tokens_within(pages_each, self.page_tokens, self.window))

    def pool_tokens(self, context_tokens: int) -> int:
        """Returns how much of the KV cache's capacity one context of this length takes."""
        return pages_for(context_tokens, self.page_tokens, self.window) * self.page_tokens


@dataclass(frozen=True, slots=True)
class EngineStats:
    """Holds an engine's counts after a step. The fields that end in `_total` only ever grow."""

    running: int = 0
    waiting: int = 0
    kv_allocated_tokens: int = 0
    """The pages of a sliding window count as so many tokens of the other layers as have their size."""
    kv_used_tokens: int = 0
    steps_total: int = 0
    prompt_tokens_total: int = 0
    """Prompt tokens of admitted requests, cached ones included."""
    cached_tokens_total: int = 0
    prefill_tokens_total: int = 0
    """The tokens that were prefilled, including those prefilled again after a preemption."""
    generated_tokens_total: int = 0
    preemptions_total: int = 0
    restarts_total: int = 0
    """The supervisor counts these. The other totals start again with each engine."""
    guessed_tokens_total: int = 0
    """The draft tokens that the model verified."""
    accepted_tokens_total: int = 0
    """The draft tokens that were accepted, of the `guessed_tokens_total` that were verified."""
    disk_hit_tokens_total: int = 0
    """The cached tokens that had to be read from the disk."""
    disk_read_bytes_total: int = 0
    disk_written_bytes_total: int = 0
