"""From MODEL as the user typed it to files on this disk.

A path comes first, then the Hugging Face cache, then Ollama, then LM Studio; only then is anything
downloaded. A prefix such as `ollama:` picks one source.
"""

import difflib
import logging
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from mlxserve.catalog import lm_studio, ollama
from mlxserve.catalog.aliases import aliases
from mlxserve.catalog.cache import repo_cache
from mlxserve.catalog.hub_name import parse_hub_name
from mlxserve.catalog.local import LocalModel, models_in, select
from mlxserve.catalog.variants import choose_variant
from mlxserve.core.errors import UserError
from mlxserve.core.wire import Progress

logger = logging.getLogger(__name__)

_APPS = {"ollama": "Ollama", "lmstudio": "LM Studio"}
_PREFIXED = re.compile(r"(?:(hf|ollama|lmstudio):(?!//))?(.*)", re.I | re.S)
_HUB_NAME = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(?P<id>\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::(?P<tag>.+))?", re.A
)


def locate(model: str, report: Callable[[Progress], None], refresh: bool = False) -> Path:
    """What `open_model` takes. A cached model needs no network, unless `refresh` asks the hub anyway."""
    return _locate(model, lambda repo_id, tag, cached: _download(repo_id, tag, cached, report), refresh)


def locate_headers(model: str, folder: Path) -> Path:
    """Like `locate`, but a model that is not on this disk comes to `folder` without its weights."""

    def fetch(repo_id: str, tag: str | None, cached: LocalModel | None) -> Path:
        from mlxserve.catalog import hub

        return hub.fetch_headers(repo_id, tag, folder)

    return _locate(model, fetch, refresh=False)


def with_revision(model: str, revision: str | None) -> str:
    """Returns a MODEL that names `revision` of the same repository, for the --revision flag."""
    if revision is None:
        return model
    source, name = _split_source(model)
    if _as_path(model):
        raise UserError(f"{model} is a path on this disk, which has no revisions. Leave out --revision.")
    if source in _APPS or (on_hub := parse_hub_name(name)) is None:
        raise UserError(
            f"--revision needs a Hugging Face id or an alias, and {model!r} is neither. Leave the flag out, "
            "or name the model as OWNER/REPO."
        )
    if on_hub.revision not in (None, revision):
        raise UserError(
            f"{model} names the revision {on_hub.revision}, and --revision names {revision}. Give only one."
        )
    return str(replace(on_hub, revision=revision))


def _split_source(model: str) -> tuple[str, str]:
    """Returns the prefix that picks a source, which may be empty, and the rest."""
    prefix, name = _PREFIXED.findall(model)[0]
    return prefix.lower(), name


def _locate(model: str, fetch: Callable[[str, str | None, LocalModel | None], Path], refresh: bool) -> Path:
    if path := _as_path(model):
        return path
    source, name = _split_source(model)
    on_hub = None if source in _APPS else _hub_name(name)
    if on_hub and (cached := _cached(*on_hub)):
        return fetch(*on_hub, cached) if refresh else cached.path
    if source != "hf" and (found := _in_apps(source, name)):
        return _borrow(found, f" To download it instead, use hf:{name}." if on_hub else "")
    if on_hub is None:
        raise _unknown(model, source, name)
    return fetch(*on_hub, None)


def _hub_name(name: str) -> tuple[str, str | None] | None:
    """The repository and the quantisation that an id or an alias stands for."""
    match = _HUB_NAME.fullmatch(aliases().get(name.lower(), name))
    if match is None or re.search(r"\.\.|--|(\.gguf|\.git|[.-])$|[.-]/", match["id"]):
        return None
    return match["id"], match["tag"]


def _as_path(model: str) -> Path | None:
    path = os.path.expanduser(model)
    if os.path.isfile(path):
        if path.endswith((".safetensors", ".json")):
            raise UserError(f"{model} is one file of a model. Give the folder that holds it.")
        # Not resolved: in the hub's cache, a link has the other parts beside it and its blob does not.
        return Path(path).absolute()
    if os.path.isdir(path):
        folder = Path(path).absolute()
        found = select(models_in(folder, model, "path"), model, None)
        if found is None and not any(folder.glob("*.json")):
            raise UserError(f"{model} holds neither config.json nor a GGUF model. Give a model's own folder.")
        return found.path if found else folder
    stem, _, tag = path.rpartition(":")
    if tag and os.path.isdir(stem):
        folder = Path(stem).absolute()
        variants = [each.variant for each in models_in(folder, stem, "path") if each.variant]
        # A folder named qwen3 must not hide the alias qwen3:30b.
        if variants and model.lower() not in aliases():
            return folder / choose_variant(stem, variants, tag).parts[0]
    return None


def _cached(repo_id: str, tag: str | None) -> LocalModel | None:
    return select([model for model in repo_cache(repo_id).models() if not model.problem], repo_id, tag)


def _download(
    repo_id: str, tag: str | None, cached: LocalModel | None, report: Callable[[Progress], None]
) -> Path:
    from mlxserve.catalog import hub  # slow to import, and a cached model does not need it

    if cached and cached.variant:
        tag = tag or cached.variant.tag
    try:
        return hub.download(repo_id, tag, report)
    except hub.UnreachableError:
        if cached is None:
            raise
        logger.warning("Hugging Face cannot be reached, so the cached %s stays as it is.", cached.name)
        return cached.path


def _in_apps(source: str, name: str) -> LocalModel | None:
    if source != "lmstudio" and (found := ollama.find(name)):
        return found
    if source == "ollama":
        return None
    repo_id, _, tag = aliases().get(name.lower(), name).partition(":")
    return select(lm_studio.models(repo_id), repo_id, tag or None)


def _borrow(model: LocalModel, alternative: str) -> Path:
    from mlxserve.catalog.examine import examine  # brings the gguf package and NumPy

    app = _APPS[model.source]
    if problem := examine(model).problem:
        raise UserError(f"{app}'s {model.name} cannot run. {problem}{alternative}")
    logger.info("Taking %s from %s's folder.%s", model.name, app, alternative)
    if model.source == "ollama":
        logger.info("The template, system prompt and parameters of its Modelfile do not apply.")
    return model.path


def _unknown(model: str, source: str, name: str) -> UserError:
    if source in _APPS:
        return UserError(f"{_APPS[source]} has no model {name!r}. `mlxserve list` shows the names.")
    if name.lower().endswith(".gguf"):
        return UserError(f"There is no file {model!r}. Check the path; on the hub, write OWNER/REPO:Q4_K_M.")
    family = name.lower().partition(":")[0]
    similar = [alias for alias in aliases() if alias.startswith(f"{family}:")]
    similar = similar or difflib.get_close_matches(name.lower(), aliases())
    hint = f"Similar aliases: {', '.join(similar)}." if similar else "`mlxserve list` shows what is here."
    return UserError(
        f"There is no folder {model!r}, and it is not an alias or a Hugging Face id such as Qwen/Qwen3-4B. "
        + hint
    )
