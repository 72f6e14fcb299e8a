"""Finds a model in the Hugging Face cache, or downloads it. Only data files are fetched, never code."""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub as hf
from huggingface_hub import errors
from huggingface_hub.hf_api import RepoFile
from tqdm import tqdm

from mlxserve.checkpoint.config import parse_config
from mlxserve.checkpoint.files import read_json
from mlxserve.checkpoint.safetensors import INDEX_FILE, shard_names
from mlxserve.core.errors import UserError
from mlxserve.core.units import format_size
from mlxserve.core.wire import Progress

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 20
_REQUIRED_FILES = ("config.json", "tokenizer.json")
_OPTIONAL_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX_FILE,
)


def cached_folder(repo_id: str) -> Path | None:
    """A complete local copy. The network is not asked, so a cached model starts offline."""
    config = hf.try_to_load_from_cache(repo_id, "config.json")
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    return (
        folder if all((folder / name).exists() for name in (*_REQUIRED_FILES, *shard_names(folder))) else None
    )


def download(repo_id: str, report: Callable[[Progress], None]) -> Path:
    with _explained(repo_id):
        api = hf.HfApi()
        api.model_info(repo_id, timeout=_TIMEOUT_SECONDS)
        # The library's own client would wait for ever on a listing.
        hf.get_session().timeout = httpx2.Timeout(_TIMEOUT_SECONDS)
        sizes = {file.path: file.size for file in api.list_repo_tree(repo_id) if isinstance(file, RepoFile)}
        _require(repo_id, sizes, _REQUIRED_FILES)
        # The small files come first: an architecture that we cannot run is refused before its weights
        # are fetched, and a folder that has all its weights has everything else.
        config_path = _fetch(repo_id, "config.json")
        parse_config(read_json(config_path), f"{repo_id}/config.json")
        folder = config_path.parent
        for name in sizes.keys() & {*_REQUIRED_FILES, *_OPTIONAL_FILES}:
            _fetch(repo_id, name)
        shards = shard_names(folder)
        _require(repo_id, sizes, shards)
        _fetch_large(repo_id, {name: sizes[name] for name in shards if not (folder / name).exists()}, report)
    return folder


def _require(repo_id: str, sizes: dict[str, int], names: Iterable[str]) -> None:
    if missing := [name for name in names if name not in sizes]:
        raise UserError(
            f"{repo_id} has no {missing[0]}. Choose a repository with config.json, tokenizer.json and "
            "safetensors weights."
        )


def _fetch_large(repo_id: str, sizes: dict[str, int], report: Callable[[Progress], None]) -> None:
    total_bytes, cache = sum(sizes.values()), hf.constants.HF_HUB_CACHE
    if total_bytes > (free_bytes := shutil.disk_usage(cache).free):
        raise UserError(
            f"{repo_id} needs {format_size(total_bytes)}, and {cache} has {format_size(free_bytes)} free. "
            "Make room, or point HF_HOME at a larger disk."
        )
    logger.info("Downloading %s of %s to %s", format_size(total_bytes), repo_id, cache)
    done_bytes = 0

    def advance(step_bytes: int) -> None:
        nonlocal done_bytes
        done_bytes += step_bytes
        report(Progress("Downloading", done_bytes, total_bytes))

    for name in sizes:
        _fetch(repo_id, name, advance)


def _fetch(repo_id: str, name: str, advance: Callable[[int], None] = lambda step_bytes: None) -> Path:
    class Relay(tqdm):  # type: ignore[type-arg]
        """Hands the library's progress to us instead of drawing it."""

        def __init__(self, **options: Any) -> None:
            super().__init__(total=options.get("total"), disable=True)

        def update(self, n: float | None = 1) -> None:
            advance(int(n or 0))

        # With these two, Xet downloads report network bytes here rather than through a second bar.
        def update_transfer(self, n: int) -> None: ...

        def set_transfer_postfix_str(self, text: str, refresh: bool = False) -> None: ...

    return Path(hf.hf_hub_download(repo_id, name, etag_timeout=_TIMEOUT_SECONDS, tqdm_class=Relay))


@contextmanager
def _explained(repo_id: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise UserError(
            f"{repo_id} is gated. Accept its terms at https://huggingface.co/{repo_id}, then set HF_TOKEN."
        ) from None
    except errors.RepositoryNotFoundError:
        raise UserError(
            f"{repo_id} is neither a local path nor a model on Hugging Face. Check the spelling, or set "
            "HF_TOKEN if it is private."
        ) from None
    except errors.OfflineModeIsEnabled:
        raise UserError(f"{repo_id} is not downloaded yet. Unset HF_HUB_OFFLINE to fetch it.") from None
    except errors.HfHubHTTPError as error:
        raise UserError(
            f"Hugging Face answered {error.response.status_code} for {repo_id}. Check the spelling and "
            "HF_TOKEN, or try again later."
        ) from None
    except (httpx2.HTTPError, errors.LocalEntryNotFoundError) as error:
        raise UserError(
            f"{repo_id} is not downloaded yet, and Hugging Face cannot be reached ({type(error).__name__}). "
            "Check the network, or give the path of a local folder."
        ) from None
    except (OSError, RuntimeError) as error:
        raise UserError(f"Downloading {repo_id} failed: {error}. Check the disk and try again.") from None
