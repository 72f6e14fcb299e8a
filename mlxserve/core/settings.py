"""What the user asked of one engine. None leaves the choice to the engine, which knows the device."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mlxserve.core.ranks import RankSettings
from mlxserve.core.units import GIB

_LEAST_SECONDS = 5
# Other servers report up to a minute for 160 GB.
_UNWIRED_BYTES_PER_SECOND = 2 * GIB

DType = Literal["auto", "bfloat16", "float16", "float32"]
KvCacheDType = Literal["auto", "int8"]
AttentionPath = Literal["auto", "kernel", "gather"]
Speculation = Literal["off", "ngram"]
PAGE_SIZES = (16, 32, 64, 128, 256)
GPU_STEP_TOKENS = 2048
"""The most tokens in a step on a GPU, unless the user says otherwise."""


def exit_grace_seconds(wired_bytes: int) -> float:
    """Returns the time allowed for unwiring this much memory.

    A process that is killed while it holds much wired memory can leave that memory unusable until a reboot.
    """
    return _LEAST_SECONDS + wired_bytes / _UNWIRED_BYTES_PER_SECOND


@dataclass(frozen=True)
class MemorySettings:
    limit_bytes: int | None = None
    """The most that all servers may take together."""
    utilization: float | None = None
    """The share of the device that this server may take."""
    kv_bytes: int | None = None
    others_limit_bytes: int | None = None
    """The limit that running servers had set when the engine started. It sizes the room for grammars."""


@dataclass(frozen=True)
class SharingSettings:
    name: str = "model"
    home: Path | None = None
    """The folder of the ledger. Without one, the engine has the budget to itself."""
    private_ledger: Path | None = None
    """The folder in which a server's processes see each other while they cannot write to the ledger."""
    unloadable: bool = False
    """Whether it exits when an older need calls for its memory."""
    needed_since: float | None = None
    """When the request arrived that it is loaded for, in seconds since 1970."""
    queue_seconds: float = 300
    """How long a request, or the load itself, may wait for its turn."""
    kv_idle_seconds: float = 300
    """How long an idle engine keeps its prefix cache."""


@dataclass(frozen=True)
class EngineSettings:
    model_path: Path
    memory: MemorySettings = MemorySettings()
    sharing: SharingSettings = SharingSettings()
    pinned_siblings: tuple["EngineSettings", ...] = ()
    """The server's other models that stay loaded, and so lower this one's capacity for good."""
    hf_overrides: str | None = None
    """The user's changes to the model's config, as a JSON object."""
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_step_tokens: int | None = None
    page_tokens: int = 32
    dtype: DType = "auto"
    kv_cache_dtype: KvCacheDType = "auto"
    quantize_bits: int | None = None
    prefix_caching: bool = True
    swap_bytes: int | None = None
    """The bound of the disk cache, which lives under `sharing.home`. 0 turns it off."""
    attention: AttentionPath = "auto"
    wire: bool = True
    threads: int | None = None
    step_seconds: float | None = 0.2
    """How long reading prompts may hold up a stream. None sizes chunks by tokens alone."""
    speculative: Speculation = "ngram"
    draft_model_path: Path | None = None
    ranks: RankSettings | None = None
    """None for one rank."""
