"""The `cache` command shows what the disk cache holds, or clears it."""

import contextlib
import itertools
import json
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path

from mlxserve.cli.table import table
from mlxserve.core.errors import UserError
from mlxserve.core.kv_cache.disk.files import LABEL_NAME, LABEL_SEPARATOR, cache_folder
from mlxserve.core.kv_cache.disk.space import bound_bytes, files_of, model_folders
from mlxserve.core.terminal import printable
from mlxserve.core.units import format_size
from mlxserve.launcher.home import home_folder
from mlxserve.launcher.retention import sweep


@dataclass(frozen=True)
class CachedModel:
    name: str
    id: str
    files: int
    size_bytes: int
    last_used: str


def print_cache(as_json: bool) -> None:
    sweep(home_folder())
    folder = cache_folder(home_folder())
    models = [model for each in _folders_by_model(folder) if (model := _describe(each))]
    models.sort(key=lambda model: -model.size_bytes)
    used_bytes = sum(model.size_bytes for model in models)
    default_bytes = bound_bytes(folder, None, used_bytes)
    if as_json:
        summary = {"folder": str(folder), "used_bytes": used_bytes, "default_limit_bytes": default_bytes}
        print(json.dumps(summary | {"models": list(map(asdict, models))}, indent=2))
        return
    if models:
        rows = [(m.name, m.id[:8], f"{m.files:,}", format_size(m.size_bytes), m.last_used) for m in models]
        print(table([("MODEL", "ID", "FILES", "SIZE", "LAST USED"), *rows]))
    print(
        printable(
            f"{format_size(used_bytes)} in {folder}. "
            f"Without --swap-space, it may grow to {format_size(default_bytes)}."
        )
    )


def clear_cache(name: str | None) -> None:
    """Clear the disk cache. That is safe beside running servers, which at worst prefill a prompt again."""
    models = _folders_by_model(cache_folder(home_folder()))
    if name is not None:
        # As paths, since a shell's completion ends a folder with a slash.
        models = [
            folders
            for folders in models
            if any(Path(name) in map(Path, (_name(each), each.name, each.name[:8])) for each in folders)
        ]
        if not models:
            raise UserError(f"The disk cache has nothing of {name!r}. `mlxserve cache` lists its models.")
    print(f"Cleared {format_size(_clear_all(itertools.chain(*models)))}.")


def clear_deleted(names: Collection[str], repository: Path) -> int:
    """Clear the prompts of a deleted model, under whatever name it was served. Returns their size."""

    def is_deleted(folder: Path) -> bool:
        name, path = _label(folder)
        if not path:
            return name.casefold() in names
        has_weights = Path(path).is_file() or any(Path(path).glob("*.safetensors"))
        return Path(path).is_relative_to(repository) and not has_weights

    return _clear_all([*filter(is_deleted, model_folders(cache_folder(home_folder())))])


def _clear_all(folders: Iterable[Path]) -> int:
    freed_bytes = 0
    for folder in folders:
        try:
            freed_bytes += _clear(folder)
        except OSError as error:
            raise UserError(f"Cannot clear {folder}: {error.strerror}. Check its permissions.") from None
    return freed_bytes


def _clear(folder: Path) -> int:
    files = list(files_of(folder))
    for path in (*(Path(file.path) for file in files), folder / LABEL_NAME):
        with contextlib.suppress(FileNotFoundError):
            path.unlink()
    with contextlib.suppress(OSError):  # a server has written to it since
        folder.rmdir()
    return sum(file.size_bytes for file in files)


def _folders_by_model(cache: Path) -> list[list[Path]]:
    """A model has a folder for each group of its layers, and their names differ only in the last digit."""
    by_model = itertools.groupby(sorted(model_folders(cache)), lambda each: each.name[:-1])
    return [list(folders) for _, folders in by_model]


def _describe(folders: list[Path]) -> CachedModel | None:
    if not (files := [file for folder in folders for file in files_of(folder)]):
        return None
    last_used = datetime.fromtimestamp(max(files).wanted_ns // 10**9).astimezone()
    size_bytes = sum(file.size_bytes for file in files)
    return CachedModel(
        _name(folders[0]), folders[0].name, len(files), size_bytes, last_used.isoformat(" ", "minutes")
    )


def _name(folder: Path) -> str:
    return _label(folder)[0]


def _label(folder: Path) -> tuple[str, str]:
    """Return a model's name and its path, which an earlier release did not note."""
    try:
        name, _, path = (folder / LABEL_NAME).read_text("utf-8", "replace").partition(LABEL_SEPARATOR)
    except OSError:
        return "unknown", ""
    return name, path
