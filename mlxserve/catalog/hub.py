"""Chooses what to download from a Hugging Face repository. Only data files are fetched, never code."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlxserve.catalog.cache import repo_cache
from mlxserve.catalog.hub_name import MAIN, HubName
from mlxserve.catalog.local import required_files
from mlxserve.catalog.remote import Listing, explained
from mlxserve.catalog.snapshot import Snapshot
from mlxserve.catalog.transfer import RemoteFile, fill
from mlxserve.catalog.variants import Variant, choose_projector, choose_variant, find_variants
from mlxserve.checkpoint.files import read_json
from mlxserve.checkpoint.gguf.header import read_header
from mlxserve.checkpoint.safetensors import INDEX_FILE, choose_shards, has_shards
from mlxserve.checkpoint.text.assets import TOOL_TEMPLATE_FILE
from mlxserve.checkpoint.text.embedding import embedding_files
from mlxserve.checkpoint.vision.opening import PROCESSOR_FILES
from mlxserve.core.errors import UserError
from mlxserve.core.units import MIB
from mlxserve.core.wire import Progress
from mlxserve.power import StayAwake
from mlxserve.sizing.preflight import refuse_unrunnable

# How much of a GGUF file is fetched in search of its header's end. The first part's header holds the
# vocabulary, about 8 MiB for Llama 3's. The others hold only tensor tables.
_FIRST_PART_HEAD_BYTES = (16 * MIB, 64 * MIB)
_LATER_PART_HEAD_BYTES = (MIB, *_FIRST_PART_HEAD_BYTES)
_OPTIONAL_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    *PROCESSOR_FILES,
    TOOL_TEMPLATE_FILE,
    INDEX_FILE,
)


def download(name: HubName, report: Callable[[Progress], None]) -> Path:
    """Fetches what the cache lacks or holds damaged, and returns what `open_model` takes.

    A model that cannot run is refused first, and leaves nothing in the cache.
    """
    with StayAwake(), explained(name):
        listing, cache = Listing(name), repo_cache(name.repo_id)
        snapshot = Snapshot(cache, listing.commit, report)
        variant = _gguf_variant(listing, name.tag)
        with tempfile.TemporaryDirectory(prefix="mlxserve-") as scratch:
            if variant is None:
                small, weights = _checked_safetensors(listing, Path(scratch))
            else:
                small, weights = _projector(listing, variant), [listing.file(part) for part in variant.parts]
                if not all(map(snapshot.holds, weights)):
                    _fetch_gguf_headers(listing, variant, Path(scratch))
        revision = name.revision or MAIN
        cache.begin(revision, listing.commit)
        # The weights come last, so a folder that has them all has everything else.
        snapshot.fetch(small, weights)
        cache.set_ref(revision, listing.commit)
        if variant and name.tag and not variant.answers_to(name.tag):
            cache.record_absent(listing.commit, name.tag)
    return snapshot.folder / variant.parts[0] if variant else snapshot.folder


def fetch_headers(name: HubName, folder: Path) -> Path:
    """Fetches enough to size a model into `folder`: config.json, or GGUF files with holes for weights."""
    with explained(name):
        listing = Listing(name)
        if variant := _gguf_variant(listing, name.tag):
            for projector in _projector(listing, variant):
                _fetch_gguf_header(projector, folder, _LATER_PART_HEAD_BYTES)
            return _fetch_gguf_headers(listing, variant, folder)
        _fetch_config(listing, folder)
        if not has_shards(listing.sizes):
            _shards(listing, folder)  # names the file that is missing
    return folder


def _gguf_variant(listing: Listing, tag: str | None) -> Variant | None:
    """Returns None if the safetensors model is the one meant."""
    variants = find_variants(listing.sizes)
    has_safetensors = "config.json" in listing.sizes and has_shards(listing.sizes)
    if tag is None and (has_safetensors or not variants):
        return None
    return choose_variant(listing.repo_id, variants, tag)


def _projector(listing: Listing, variant: Variant) -> list[RemoteFile]:
    """Returns the model's mmproj file, if it has one."""
    name = choose_projector(listing.sizes, variant.parts[0])
    return [listing.file(name)] if name else []


def _fetch_gguf_headers(listing: Listing, variant: Variant, folder: Path) -> Path:
    """Returns the first part, or refuses a model that cannot run.

    The architecture that the hub reports is no use: it may be that of a projector or a draft in the same
    repository.
    """
    first, *later = map(listing.file, variant.parts)
    path = _fetch_gguf_header(first, folder, _FIRST_PART_HEAD_BYTES)
    for part in later:
        _fetch_gguf_header(part, folder, _LATER_PART_HEAD_BYTES)
    refuse_unrunnable(path, listing.repo_id)
    return path


def _fetch_gguf_header(file: RemoteFile, folder: Path, head_sizes: Sequence[int]) -> Path:
    path, fetched_bytes = folder / Path(file.name).name, 0
    path.touch()
    for head_bytes in head_sizes:
        os.truncate(path, fetched_bytes)
        fetched_bytes = min(file.size_bytes, head_bytes)
        fill(path, replace(file, size_bytes=fetched_bytes))
        os.truncate(path, file.size_bytes)
        # A header that runs into the hole reads as damaged. One that is damaged is reported by the caller.
        with contextlib.suppress(UserError):
            if read_header(path).data_offset_bytes <= fetched_bytes:
                break
    return path


def _checked_safetensors(listing: Listing, folder: Path) -> tuple[list[RemoteFile], list[RemoteFile]]:
    """Returns the small files and the shards, or refuses a model that cannot run."""
    _fetch_config(listing, folder)
    small = (
        *required_files(folder),
        *sorted(listing.sizes.keys() & _OPTIONAL_FILES),
        *embedding_files(listing.sizes),
    )
    return list(map(listing.file, small)), _shards(listing, folder)


def _fetch_config(listing: Listing, folder: Path) -> None:
    """Refuses a model that its config or its want of a tokenizer keeps from running."""
    for name in ("config.json", *embedding_files(listing.sizes)):
        (folder / name).parent.mkdir(exist_ok=True)
        fill(folder / name, listing.file(name))
    refuse_unrunnable(folder, listing.repo_id, listing.sizes)
    if "tokenizer.json" in required_files(folder) and "tokenizer.json" not in listing.sizes:
        raise UserError(
            f"{listing.repo_id} has no tokenizer.json, and mlxserve reads no other tokenizer file and runs "
            "no code from a repository. Choose a conversion that has one."
        )


def _shards(listing: Listing, folder: Path) -> list[RemoteFile]:
    def read_index() -> dict[str, Any]:
        fill(folder / INDEX_FILE, listing.file(INDEX_FILE))
        try:
            return read_json(folder / INDEX_FILE)
        except UserError as error:
            raise UserError(str(error).replace(str(folder), listing.repo_id)) from None

    return list(map(listing.file, choose_shards(listing.sizes, read_index, listing.repo_id)))
