"""Opens an engine's part of the disk cache, under a name that no other model or layout can have."""

import functools
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from mlxserve.core.kv_cache.disk.disk import DaemonExecutor, Disk
from mlxserve.core.kv_cache.disk.files import LABEL_SEPARATOR, PageFiles, cache_folder
from mlxserve.core.kv_cache.disk.space import DEFAULT_MOST_BYTES, Space, bound_bytes, files_of, model_folders
from mlxserve.core.memory.budget import headroom_bytes
from mlxserve.core.settings import EngineSettings
from mlxserve.core.units import MIB, format_size
from mlxserve.core.version import __version__
from mlxserve.system import exclude_from_time_machine

# The budget's headroom pays for pages on their way: about four buffers at the worst.
_BUFFER_SHARE, _MOST_BUFFER_BYTES = 1 / 12, 64 * MIB
# A page on its way also has a job of about 2 KiB, which matters where pages are tiny.
_MOST_BUFFER_PAGES = 512


def identify_files(model_path: Path, weight_files: Iterable[Path]) -> list[object]:
    """Identify a model by its config and by the size and times of its weights. Call this before loading.

    Hashing the weights would take as long as loading them, and no program can change a file and keep its
    change time. The config is hashed, since it holds RoPE's settings.
    """
    config = model_path / "config.json"
    identity: list[object] = [hashlib.sha256(config.read_bytes()).hexdigest() if config.is_file() else None]
    for path in sorted(set(map(os.path.realpath, weight_files))):
        status = os.stat(path)
        identity.append([path, status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    return identity


def open_disks(
    settings: EngineSettings,
    files: list[object],
    layout: list[object],
    pages_bytes: Sequence[int],
    limit_bytes: int,
) -> list[Disk]:
    """Open this model's disk cache for each group of layers, given its page size, or none if it is off.

    `layout` is what shapes a page besides the settings, as chosen at start-up: back end, types and runner.
    """
    if (folder := _folder(settings)) is None:
        return []
    buffer_bytes = min(int(headroom_bytes(limit_bytes) * _BUFFER_SHARE), _MOST_BUFFER_BYTES) // len(
        pages_bytes
    )
    # No checksum can tell that another release computed a page differently, or laid it out differently.
    identity = [files, settings.kv_shaping(), layout, *pages_bytes, __version__]
    fingerprint = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:31]
    # One thread writes for all, so that they can keep one count of the folder's size.
    space, threads, disks = Space(folder, settings.swap_bytes), functools.cache(DaemonExecutor), []
    label = f"{settings.sharing.name}{LABEL_SEPARATOR}{settings.model_path}"
    for group, page_bytes in enumerate(pages_bytes):
        # Only the last digit differs, so that `mlxserve cache` sees one model.
        page_files = PageFiles(folder, f"{fingerprint}{group}", label, exclude_from_time_machine)
        buffer_pages = min(max(buffer_bytes // page_bytes, 1), _MOST_BUFFER_PAGES)
        disks.append(Disk(page_files, space, page_bytes, buffer_pages, threads))
    return disks


def describe_disk(settings: EngineSettings) -> str:
    if (folder := _folder(settings)) is None:
        return "off"
    try:
        bound = bound_bytes(folder, settings.swap_bytes, 0)
        # What it holds counts as free, but is slow to add up.
        if bound < (settings.swap_bytes or DEFAULT_MOST_BYTES):
            used_bytes = sum(file.size_bytes for each in model_folders(folder) for file in files_of(each))
            bound = bound_bytes(folder, settings.swap_bytes, used_bytes)
    except OSError as error:
        return f"{folder} cannot be used ({error.strerror})"
    return f"keeps up to {format_size(bound)} of prompts in {folder}"


def _folder(settings: EngineSettings) -> Path | None:
    """Return the cache's folder, or None if it is off."""
    home = settings.sharing.home
    return cache_folder(home) if home and settings.swap_bytes != 0 and settings.prefix_caching else None
