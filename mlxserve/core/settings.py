"""Holds what the user asked of one engine. None leaves the choice to the engine, which knows the device.

Each field of EngineSettings declares whether it shapes the KV and which runners take it. The disk cache's
fingerprint and the compat runner's refusals are derived from that, and a field that does not declare stops
the import.
"""

from dataclasses import dataclass, fields
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

from mlxserve.core.ranks import RankSettings
from mlxserve.core.units import GIB

_LEAST_SECONDS = 5
# Other servers report up to a minute for 160 GB.
_UNWIRED_BYTES_PER_SECOND = 2 * GIB

_T = TypeVar("_T")

DType = Literal["auto", "bfloat16", "float16", "float32"]
KvCacheDType = Literal["auto", "int8"]
AttentionPath = Literal["auto", "kernel", "gather"]
Speculation = Literal["auto", "off", "ngram", "mtp"]
TowerUse = Literal["auto", "off", "required"]
PAGE_SIZES = (16, 32, 64, 128, 256)
GPU_STEP_TOKENS = 2048
"""The most tokens in a step on a GPU, unless the user says otherwise."""


def wants_mtp(speculative: Speculation, has_draft_model: bool) -> bool:
    """Returns whether the model's own MTP head should draft, if it has one."""
    return speculative in ("auto", "mtp") and not has_draft_model


def exit_grace_seconds(wired_bytes: int) -> float:
    """Returns the time allowed for unwiring this much memory.

    A process that is killed while it holds much wired memory can leave that memory unusable until a reboot.
    """
    return _LEAST_SECONDS + wired_bytes / _UNWIRED_BYTES_PER_SECOND


@dataclass(frozen=True)
class MemorySettings:
    """The user's limits on memory."""

    limit_bytes: int | None = None
    """The most that all servers may take together."""
    utilization: float | None = None
    """The share of the device that this server may take."""
    kv_bytes: int | None = None
    others_limit_bytes: int | None = None
    """The limit that running servers had set when the engine started. It sizes the room for grammars."""


@dataclass(frozen=True)
class SharingSettings:
    """How an engine shares the memory budget with other models and servers."""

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


class KvEffect(Enum):
    """Says whether a setting changes a KV page's bytes, and so belongs in the disk cache's fingerprint."""

    NONE = auto()
    """Pages are the same whatever its value."""
    CHANGES_PAGES = auto()
    """Its value goes into the fingerprint."""
    RESOLVED = auto()
    """What it resolves to goes in instead: the model's files, or the `layout` that the runner reports."""


@dataclass(frozen=True)
class Runners:
    """Says which runners take a setting. The paged runner takes all."""

    paged_only: str | None = None
    """The request as the user knows it, if the compat runner must refuse it."""
    value: object = None
    """The value that is refused. Default: any but the field's default."""
    remedy: str = "Leave the flag out."


_ALL = Runners()


@dataclass(frozen=True)
class EngineSettings:
    """All that an engine process needs to know in order to load and serve one model."""

    model_path: Annotated[Path, KvEffect.RESOLVED, _ALL]
    memory: Annotated[MemorySettings, KvEffect.NONE, _ALL] = MemorySettings()
    sharing: Annotated[SharingSettings, KvEffect.NONE, _ALL] = SharingSettings()
    pinned_siblings: Annotated[tuple["EngineSettings", ...], KvEffect.NONE, _ALL] = ()
    """The server's other models that stay loaded, and so lower this one's capacity for good."""
    hf_overrides: Annotated[str | None, KvEffect.CHANGES_PAGES, _ALL] = None
    """The user's changes to the model's config, as a JSON object."""
    max_model_len: Annotated[int | None, KvEffect.RESOLVED, _ALL] = None
    """It chooses between the two RoPE tables of a model that has a long and a short one."""
    max_num_seqs: Annotated[int, KvEffect.NONE, _ALL] = 64
    max_step_tokens: Annotated[int | None, KvEffect.NONE, _ALL] = None
    page_tokens: Annotated[int, KvEffect.CHANGES_PAGES, _ALL] = 32
    dtype: Annotated[DType, KvEffect.CHANGES_PAGES, _ALL] = "auto"
    kv_cache_dtype: Annotated[KvCacheDType, KvEffect.CHANGES_PAGES, Runners("--kv-cache-dtype int8")] = "auto"
    quantize_bits: Annotated[int | None, KvEffect.CHANGES_PAGES, _ALL] = None
    prefix_caching: Annotated[bool, KvEffect.NONE, _ALL] = True
    swap_bytes: Annotated[int | None, KvEffect.NONE, _ALL] = None
    """The bound of the disk cache, which lives under `sharing.home`. 0 turns it off."""
    attention: Annotated[AttentionPath, KvEffect.RESOLVED, Runners("--attention kernel", "kernel")] = "auto"
    wire: Annotated[bool, KvEffect.NONE, _ALL] = True
    threads: Annotated[int | None, KvEffect.NONE, _ALL] = None
    step_seconds: Annotated[float | None, KvEffect.NONE, _ALL] = 0.2
    """How long a prefill may hold up a stream. None sizes chunks by tokens alone."""
    speculative: Annotated[Speculation, KvEffect.RESOLVED, Runners("--speculative mtp", "mtp")] = "auto"
    """A runner that cannot verify n-grams drafts none, and says so at start-up."""
    draft_model_path: Annotated[Path | None, KvEffect.RESOLVED, Runners("--draft-model")] = None
    """A small model, or an MTP head that is published apart."""
    mtp_head_path: Annotated[Path | None, KvEffect.RESOLVED, _ALL] = None
    """The head that came with an alias. It stands in for one in the model's own files."""
    adapter_path: Annotated[
        Path | None,
        KvEffect.RESOLVED,
        Runners("--adapter-path", remedy="Merge the adapter into the model first, as with `mlx_lm.fuse`."),
    ] = None
    """The folder of a LoRA adapter."""
    tower: Annotated[TowerUse, KvEffect.RESOLVED, Runners("--mmproj", "required")] = "auto"
    """Whether to load the vision tower. By default that happens if there is one, and room for it."""
    mmproj_path: Annotated[Path | None, KvEffect.RESOLVED, _ALL] = None
    """The file with a GGUF model's vision tower."""
    image_max_tokens: Annotated[int | None, KvEffect.NONE, _ALL] = None
    """Larger images are shrunk. Pages are named by the pixels that come of that."""
    ranks: Annotated[
        RankSettings | None,
        KvEffect.RESOLVED,
        Runners("Running on several ranks", remedy="Leave out --tensor-parallel-size and --hostfile."),
    ] = None
    """None for one rank."""

    @property
    def wants_mtp(self) -> bool:
        return wants_mtp(self.speculative, has_draft_model=self.draft_model_path is not None)

    @property
    def needs_drafter(self) -> bool:
        """Whether the user asked for a draft model or an MTP head, so that doing without is an error."""
        return self.speculative == "mtp" or self.draft_model_path is not None

    def kv_shaping(self) -> dict[str, Any]:
        """Return the settings whose values go into the disk cache's fingerprint."""
        return {name: getattr(self, name) for name, kv in _KV.items() if kv is KvEffect.CHANGES_PAGES}

    def refused_by_compat(self) -> Runners | None:
        """Return the declaration of the first setting that asks for what only the paged runner can do."""
        for name, runners in _RUNNERS.items():
            if runners.paged_only:
                value, default = getattr(self, name), getattr(EngineSettings, name)
                if value != default and runners.value in (None, value):
                    return runners
        return None


def declared(settings: type, kind: type[_T]) -> dict[str, _T]:
    """Return the `kind` in each field's `Annotated`, by field. Raises TypeError if a field has none."""
    found = {}
    for field in fields(settings):
        marks = [mark for mark in get_args(field.type) if isinstance(mark, kind)]
        if len(marks) != 1:
            raise TypeError(f"{settings.__name__}.{field.name} needs one {kind.__name__} in its Annotated.")
        found[field.name] = marks[0]
    return found


_KV, _RUNNERS = declared(EngineSettings, KvEffect), declared(EngineSettings, Runners)
