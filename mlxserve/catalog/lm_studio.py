"""The models in LM Studio's folders, which are only ever read. Each is PUBLISHER/MODEL, as on the hub."""

import contextlib
import os
from pathlib import Path

from mlxserve.catalog.local import LocalModel, entries, models_in
from mlxserve.checkpoint.files import read_json, read_text
from mlxserve.core.errors import UserError


def models(repo_id: str | None = None) -> list[LocalModel]:
    """All of them, or those of one repository."""
    found: dict[str, LocalModel] = {}
    for folder in (folder for root in _roots() for owner in entries(root) for folder in entries(owner)):
        name = f"{folder.parent.name}/{folder.name}"
        if repo_id is None or name.casefold() == repo_id.casefold():
            for model in models_in(folder, name, "lmstudio"):
                found.setdefault(model.name.casefold(), model)
    return list(found.values())


def _roots() -> list[Path]:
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
