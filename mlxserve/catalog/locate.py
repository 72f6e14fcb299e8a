"""Resolves MODEL as the user typed it to files on this disk, and downloads them if need be.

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

from mlxserve.catalog import ollama
from mlxserve.catalog.aliases import alias_target, aliases, mtp_head_of
from mlxserve.catalog.cache import repo_cache
from mlxserve.catalog.hub_name import MAIN, HubName, parse_hub_name
from mlxserve.catalog.local import LocalModel, entries, lm_studio_models, models_in, select
from mlxserve.catalog.variants import choose_projector, choose_variant, quantization_in
from mlxserve.core.errors import UserError
from mlxserve.core.wire import Progress

logger = logging.getLogger(__name__)

_APPS = {"ollama": "Ollama", "lmstudio": "LM Studio"}
_PREFIXED = re.compile(r"(?:(hf|ollama|lmstudio):(?!//))?(.*)", re.I | re.S)


def locate(model: str, report: Callable[[Progress], None], refresh: bool = False) -> Path:
    """Return the path for `open_model`. A cached model needs no network, unless `refresh` is set."""
    return _locate(model, lambda name, cached: _download(name, cached, report), refresh)


def locate_with_head(
    model: str, report: Callable[[Progress], None], refresh: bool = False, wants_head: bool = True
) -> tuple[Path, Path | None]:
    """Like `locate`, and also return the MTP head that an alias brings.

    The head is downloaded only with its model, so a cached model still needs no network.
    """
    fetched: list[HubName] = []

    def fetch(name: HubName, cached: LocalModel | None) -> Path:
        fetched.append(name)
        return _download(name, cached, report)

    path = _locate(model, fetch, refresh)
    if not wants_head or (head := head_name(model)) is None:
        return path, None
    if fetched or (refresh and path.is_dir()):
        try:
            return path, locate(f"hf:{head}", report, refresh)
        except UserError as error:
            logger.warning("%s will run without its MTP head. %s", model, error)
            return path, None
    if (found := cached_head(model)) is None and path.is_dir():  # a GGUF file mostly has its own
        name = _split_source(model)[1]
        logger.info("%s may reply faster with its MTP head, which `mlxserve pull %s` fetches.", name, head)
    return path, found


def head_name(model: str) -> str | None:
    """Return the repository of the MTP head that MODEL brings, if it is an alias that brings one."""
    source, name = _split_source(model)
    return None if source in _APPS or _as_path(model) else mtp_head_of(name)


def cached_head(model: str) -> Path | None:
    name = parse_hub_name(head) if (head := head_name(model)) else None
    return found.path if name and (found := _cached(name)) else None


def find_projector(model: Path) -> Path | None:
    """Return the mmproj file beside a GGUF model, or the one that Ollama keeps for it."""
    if model.suffix.lower() != ".gguf":
        return ollama.projector_of(model) if model.parent.name == "blobs" else None
    # A large model's quantisations each have a folder, and share the projector above them.
    for folder in model.parents[: 2 if quantization_in(model.parent.name) else 1]:
        names = {*(each.name for each in entries(folder)), model.name}
        if name := choose_projector([each for each in names if os.path.isfile(folder / each)], model.name):
            return folder / name
    return None


def locate_on_disk(model: str) -> Path:
    """Like `locate`, but it downloads nothing."""

    def refuse(name: HubName, cached: LocalModel | None) -> Path:
        raise UserError(
            f"{model} is not on this disk. `mlxserve pull` fetches it, and `mlxserve plan` sizes it."
        )

    return _locate(model, refuse, refresh=False)


def locate_headers(model: str, folder: Path) -> Path:
    """Like `locate`, but a model that is not on this disk comes to `folder` without its weights."""

    def fetch(name: HubName, cached: LocalModel | None) -> Path:
        from mlxserve.catalog import hub

        return hub.fetch_headers(name, folder)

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


def find_downloaded(model: str) -> LocalModel:
    """Return the download that MODEL names, even an unfinished one, or say why MODEL is none."""
    if os.path.exists(os.path.expanduser(model)):
        raise UserError(
            f"{model} is a path, and only downloads are deleted. Remove it yourself if you want to."
        )
    source, name = _split_source(model)
    if on_hub := None if source in _APPS else parse_hub_name(name):
        models = repo_cache(on_hub.repo_id).models(on_hub.revision or MAIN)
        if on_hub.tag:
            models = [each for each in models if each.variant and each.variant.answers_to(on_hub.tag)]
        elif models and not models[0].variant:
            models = models[:1]
        if len(models) > 1:
            raise UserError(
                f"{model} could mean {', '.join(each.name for each in models)}. Name one of them."
            )
        if models:
            return models[0]
    if source != "hf" and (found := _in_apps(source, name)):
        remedy = f"`ollama rm {found.name}`" if found.source == "ollama" else "its list of models"
        raise UserError(f"{found.name} belongs to {_APPS[found.source]}. Delete it with {remedy}.")
    raise UserError(f"No model {model!r} has been downloaded. `mlxserve list` shows the names.")


def _split_source(model: str) -> tuple[str, str]:
    """Returns the prefix that picks a source, which may be empty, and the rest."""
    prefix, name = _PREFIXED.findall(model)[0]
    return prefix.lower(), name


def _locate(model: str, fetch: Callable[[HubName, LocalModel | None], Path], refresh: bool) -> Path:
    if path := _as_path(model):
        return path
    source, name = _split_source(model)
    on_hub = None if source in _APPS else parse_hub_name(name)
    if on_hub and (cached := _cached(on_hub)):
        return fetch(on_hub, cached) if refresh else cached.path
    if source != "hf" and (found := _in_apps(source, name)):
        return _borrow(found, f" To download it instead, use hf:{name}." if on_hub else "")
    if on_hub is None:
        raise _unknown(model, source, name)
    return fetch(on_hub, None)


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
        if variants and not alias_target(model.partition("@")[0]):
            return folder / choose_variant(stem, variants, tag).parts[0]
    return None


def _cached(name: HubName) -> LocalModel | None:
    cache = repo_cache(name.repo_id)
    complete = [model for model in cache.models(name.revision or MAIN) if not model.problem]
    found = select(complete, name.repo_id, name.tag)
    # A cached UD-Q4_K_M must not hide a Q4_K_M that is on the hub.
    if found and found.variant and name.tag and not found.variant.answers_to(name.tag):
        return found if cache.is_absent(found, name.tag) else None
    return found


def _download(name: HubName, cached: LocalModel | None, report: Callable[[Progress], None]) -> Path:
    # These are slow to import, and a cached model does not need them.
    from mlxserve.catalog.hub import download
    from mlxserve.catalog.remote import UnreachableError

    if cached and cached.variant:
        name = replace(name, tag=name.tag or cached.variant.tag)
    try:
        return download(name, report)
    except UnreachableError:
        if cached is None:
            raise
        logger.warning("Hugging Face cannot be reached, so the cached %s stays as it is.", cached.name)
        return cached.path


def _in_apps(source: str, name: str) -> LocalModel | None:
    target = alias_target(name)
    if source != "lmstudio" and (found := ollama.find(name)):
        if source == "ollama" or target is None or not (lack := _unsupported_part(found)):
            return found
        logger.warning("Ollama's %s cannot run: %s is not supported. Taking %s.", found.name, lack, target)
    if source == "ollama":
        return None
    repo_id, _, tag = (target or name).partition(":")
    return select(lm_studio_models(repo_id), repo_id, tag or None)


def _unsupported_part(model: LocalModel) -> str | None:
    """Return what we lack to run an intact GGUF model. Damage does not count, as pulling again mends it."""
    from mlxserve.checkpoint.fields import UnsupportedError
    from mlxserve.sizing.preflight import read_headers  # brings the gguf package and NumPy

    if model.problem:
        return "the form in which Ollama keeps it" if model.is_other_format else None
    try:
        read_headers(model.path)
    except UserError as error:
        return error.what if isinstance(error, UnsupportedError) else None
    return None


def _borrow(model: LocalModel, alternative: str) -> Path:
    from mlxserve.catalog.examine import examine  # brings the gguf package and NumPy

    app = _APPS[model.source]
    if problem := examine(model).problem:
        raise UserError(f"{app}'s {model.name} cannot run. {problem}{alternative}")
    logger.info("Taking %s from %s's folder.%s", model.name, app, alternative)
    return model.path


def _unknown(model: str, source: str, name: str) -> UserError:
    if source in _APPS:
        return UserError(f"{_APPS[source]} has no model {name!r}. `mlxserve list` shows the names.")
    if name.lower().endswith(".gguf"):
        return UserError(f"There is no file {model!r}. Check the path; on the hub, write OWNER/REPO:Q4_K_M.")
    family = re.split("[:@]", name.lower())[0]
    similar = [alias for alias in aliases() if alias.startswith(f"{family}:")]
    similar = similar or difflib.get_close_matches(name.lower(), aliases())
    hint = f"Similar aliases: {', '.join(similar)}." if similar else "`mlxserve list` shows what is here."
    return UserError(
        f"There is no folder {model!r}, and it is not an alias or a Hugging Face id such as Qwen/Qwen3-4B. "
        + hint
    )
