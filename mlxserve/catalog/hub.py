"""Chooses what to download from a Hugging Face repository. Only data files are fetched, never code."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import httpx2
import huggingface_hub as hf
from huggingface_hub import errors
from huggingface_hub.hf_api import RepoFile

from mlxserve.catalog.cache import repo_cache
from mlxserve.catalog.local import REQUIRED_FILES
from mlxserve.catalog.snapshot import Snapshot
from mlxserve.catalog.transfer import RemoteFile, fill
from mlxserve.catalog.variants import choose_variant, find_variants
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.files import read_json
from mlxserve.checkpoint.foreign.config import parse_any_config
from mlxserve.checkpoint.gguf.config import read_architecture
from mlxserve.checkpoint.safetensors import INDEX_FILE, SINGLE_FILE, shard_names
from mlxserve.core.errors import UserError
from mlxserve.core.units import MIB
from mlxserve.core.wire import Progress

_TIMEOUT_SECONDS = 20
# The first header holds the vocabulary, about 8 MiB for Llama 3's. The others hold only tensor tables.
_FIRST_PART_HEAD_BYTES = 16 * MIB
_LATER_PART_HEAD_BYTES = MIB
_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_OPTIONAL_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
)


class UnreachableError(UserError):
    """There is no network, or the user has switched it off."""


class _Listing:
    """A repository's files at its newest commit, which every later request names."""

    def __init__(self, repo_id: str) -> None:
        api = hf.HfApi()
        # The library's own client would wait for ever on a listing.
        hf.get_session().timeout = httpx2.Timeout(_TIMEOUT_SECONDS)
        self.repo_id = repo_id
        try:
            self.info = api.model_info(repo_id, timeout=_TIMEOUT_SECONDS)
            self.commit = str(self.info.sha)
            tree = api.list_repo_tree(repo_id, revision=self.commit, recursive=True)
            self._files = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}
            self.sizes = {name: int(entry.size) for name, entry in self._files.items()}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise self._malformed() from None
        if not _HASH.fullmatch(self.commit):
            raise self._malformed()

    def file(self, name: str) -> RemoteFile:
        if name not in self._files:
            raise UserError(
                f"{self.repo_id} has no {name}. Choose a repository with a complete GGUF model, or with "
                "config.json, tokenizer.json and safetensors weights."
            )
        entry = self._files[name]
        digest = str(entry.lfs.sha256 if entry.lfs else entry.blob_id)
        # Both become paths in the cache.
        if not _HASH.fullmatch(digest) or {"", ".", ".."} & set(name.split("/")):
            # The hub masks the digests of a gated repository.
            raise _gated(self.repo_id) if self.info.gated else self._malformed()
        url = hf.hf_hub_url(self.repo_id, name, revision=self.commit)
        return RemoteFile(name, url, self.sizes[name], digest)

    def _malformed(self) -> UserError:
        return UserError(
            f"The answer about {self.repo_id} is not a Hugging Face listing. Sign in to this network, or "
            "check the proxy and HF_ENDPOINT."
        )


def download(repo_id: str, tag: str | None, report: Callable[[Progress], None]) -> Path:
    """Fetches what the cache lacks or holds damaged. Returns what `open_model` takes."""
    with _explained(repo_id):
        listing = _Listing(repo_id)
        cache = repo_cache(repo_id)
        snapshot = Snapshot(cache, listing.commit, report)
        if (parts := _gguf_parts(listing, tag)) is None:
            path = _fetch_safetensors(listing, snapshot)
        else:
            snapshot.fetch([listing.file(name) for name in parts])
            path = snapshot.folder / parts[0]
        cache.set_main(listing.commit)
    return path


def fetch_headers(repo_id: str, tag: str | None, folder: Path) -> Path:
    """Enough to size a model, outside the cache: its config.json, or GGUF files with holes for weights."""
    with _explained(repo_id):
        listing = _Listing(repo_id)
        if (parts := _gguf_parts(listing, tag)) is None:
            fill(folder / "config.json", listing.file("config.json"), lambda done_bytes: None)
            parse_any_config(read_json(folder / "config.json"), f"{repo_id}/config.json")
            return folder
        for name in parts:
            file, path = listing.file(name), folder / Path(name).name
            head_bytes = _FIRST_PART_HEAD_BYTES if name == parts[0] else _LATER_PART_HEAD_BYTES
            fill(path, replace(file, size_bytes=min(file.size_bytes, head_bytes)), lambda done_bytes: None)
            os.truncate(path, file.size_bytes)
    return folder / Path(parts[0]).name


def _gguf_parts(listing: _Listing, tag: str | None) -> tuple[str, ...] | None:
    """None if the safetensors model is the one meant."""
    variants = find_variants(listing.sizes)
    has_safetensors = "config.json" in listing.sizes and listing.sizes.keys() & {SINGLE_FILE, INDEX_FILE}
    if tag is None and (has_safetensors or not variants):
        return None
    _refuse_architecture(listing)
    return choose_variant(listing.repo_id, variants, tag).parts


def _refuse_architecture(listing: _Listing) -> None:
    """Before the download, by what the hub read from one of the GGUF files, which may be a projector."""
    if (architecture := (listing.info.gguf or {}).get("architecture")) not in (None, "clip"):
        read_architecture(Fields({"general.architecture": architecture}, listing.repo_id))


def _fetch_safetensors(listing: _Listing, snapshot: Snapshot) -> Path:
    config, *small = map(listing.file, (*REQUIRED_FILES, *sorted(listing.sizes.keys() & _OPTIONAL_FILES)))
    # An architecture that we cannot run is refused before its weights are fetched.
    parse_any_config(read_json(snapshot.fetch_quietly(config)), f"{listing.repo_id}/config.json")
    if INDEX_FILE in listing.sizes:
        snapshot.fetch_quietly(listing.file(INDEX_FILE))
    shards = [SINGLE_FILE] if SINGLE_FILE in listing.sizes else shard_names(snapshot.folder)
    # The weights come last, so a folder that has them all has everything else.
    snapshot.fetch([*small, *map(listing.file, shards)])
    return snapshot.folder


def _gated(repo_id: str) -> UserError:
    return UserError(
        f"{repo_id} is gated. Accept its terms at https://huggingface.co/{repo_id}, then set HF_TOKEN."
    )


@contextmanager
def _explained(repo_id: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise _gated(repo_id) from None
    except errors.RepositoryNotFoundError:
        raise UserError(
            f"{repo_id} is neither a local path nor a model on Hugging Face. Check the spelling, or set "
            "HF_TOKEN if it is private."
        ) from None
    except errors.OfflineModeIsEnabled:
        raise UnreachableError(
            f"{repo_id} cannot be downloaded while HF_HUB_OFFLINE is set. Unset it."
        ) from None
    except errors.HfHubHTTPError as error:
        raise UserError(
            f"Hugging Face answered {error.response.status_code} for {repo_id}. Check the spelling and "
            "HF_TOKEN, or try again later."
        ) from None
    except httpx2.HTTPError as error:
        raise UnreachableError(
            f"Hugging Face cannot be reached to download {repo_id} ({type(error).__name__}). Check the "
            "network, or choose a model from `mlxserve list`."
        ) from None
    except OSError as error:
        raise UserError(
            f"Downloading {repo_id} failed: {error}. Check the disk, then run the same command to resume."
        ) from None
