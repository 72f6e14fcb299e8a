"""Describes a model on this disk, and finds those in one folder or in LM Studio's. It only ever reads."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mlxserve.catalog.variants import Variant, choose_variant, find_variants, variants_named
from mlxserve.checkpoint.families import is_sidecar_config
from mlxserve.checkpoint.files import read_json, read_text
from mlxserve.checkpoint.safetensors import INDEX_FILE, shard_names
from mlxserve.core.errors import UserError

Source = Literal["hf", "ollama", "lmstudio", "path"]


@dataclass(frozen=True)
class LocalModel:
    name: str
    source: Source
    format: Literal["safetensors", "gguf"]
    path: Path
    """What `open_model` takes."""
    size_bytes: int
    problem: str | None = None
    """Why it cannot run, as far as is known without opening its weights."""
    variant: Variant | None = None
    is_other_format: bool = False
    """True if it is intact, but its program keeps it in a form that we do not read."""
    manifest: Path | None = None
    """Ollama's file that names its weights, its parameters and its system prompt."""

    @property
    def stem(self) -> str | None:
        """What tells it from the other models of its repository, at any commit."""
        return self.variant.stem if self.variant else None


def entries(folder: Path) -> list[Path]:
    """Return what a folder holds, or nothing if it is absent or unreadable."""
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except (OSError, ValueError):
        return []


def file_bytes(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def models_in(folder: Path, name: str, source: Source) -> list[LocalModel]:
    """Find a folder's safetensors model, if any, then each GGUF quantisation in it or one level down."""
    top = entries(folder)
    files = [path for entry in top for path in (entry, *entries(entry)) if os.path.isfile(path)]
    sizes = {path.relative_to(folder).as_posix(): file_bytes(path) for path in files}
    models = [
        LocalModel(
            f"{name}:{variant.tag}",
            source,
            "gguf",
            folder / variant.parts[0],
            variant.size_bytes,
            _incomplete(folder, variant.missing),
            variant,
        )
        for variant in find_variants(sizes)
    ]
    weights = [path for path in top if path.suffix == ".safetensors"]
    # GGUF repositories often carry a config.json too.
    if weights or INDEX_FILE in sizes or ("config.json" in sizes and not models):
        try:
            needed = (*required_files(folder), *shard_names(folder))
            problem = _incomplete(folder, [file for file in needed if file not in sizes])
        except UserError as error:
            problem = str(error)
        if INDEX_FILE in sizes and not weights:  # a stale index would name files that never come
            problem = f"The weights are missing from {folder}. Finish the download."
        size_bytes = sum(map(file_bytes, weights))
        models.insert(0, LocalModel(name, source, "safetensors", folder, size_bytes, problem))
    return models


def required_files(folder: Path) -> tuple[str, ...]:
    """Return what a safetensors model needs beside its weights. An MTP head uses its model's tokenizer."""
    with contextlib.suppress(UserError):
        if is_sidecar_config(read_json(folder / "config.json")):
            return ("config.json",)
    return ("config.json", "tokenizer.json")


def _incomplete(folder: Path, missing: Sequence[str]) -> str | None:
    return f"{folder / missing[0]} is missing. Finish the download." if missing else None


def select(models: Sequence[LocalModel], name: str, tag: str | None) -> LocalModel | None:
    """Return the one of a repository's models that `name:tag` means, if it is there."""
    if tag is not None:
        named = variants_named([model.variant for model in models if model.variant], tag)
        models = [model for model in models if model.variant in named]
    models = [model for model in models if model.problem is None] or models
    if not models or models[0].variant is None:
        return models[0] if models else None
    by_variant = {model.variant: model for model in reversed(models) if model.variant}
    return by_variant[choose_variant(name, list(reversed(by_variant)), tag)]


def lm_studio_models(repo_id: str | None = None) -> list[LocalModel]:
    """Return LM Studio's models, or those of one repository. Each is PUBLISHER/MODEL, as on the hub."""
    found: dict[str, LocalModel] = {}
    owners = (owner for root in _lm_studio_roots() for owner in entries(root))
    for folder in (folder for owner in owners for folder in entries(owner)):
        name = f"{folder.parent.name}/{folder.name}"
        if repo_id is None or name.casefold() == repo_id.casefold():
            for model in models_in(folder, name, "lmstudio"):
                found.setdefault(model.name.casefold(), model)
    return list(found.values())


def _lm_studio_roots() -> list[Path]:
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache" / "lm-studio"]
    with contextlib.suppress(UserError):
        homes.insert(0, Path(read_text(Path.home() / ".lmstudio-home-pointer").strip().strip('"')))
    roots = []
    for home in homes:
        with contextlib.suppress(UserError, ValueError, RecursionError):
            if isinstance(chosen := read_json(home / "settings.json").get("downloadsFolder"), str):
                roots.append(Path(os.path.expanduser(chosen)))
        roots.append(home / "models")
    return [root for root in dict.fromkeys(roots) if root.is_absolute()]
