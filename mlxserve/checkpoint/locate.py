"""From MODEL as the user typed it to files on this disk."""

import re
from collections.abc import Callable
from pathlib import Path

from mlxserve.checkpoint import hub
from mlxserve.core.errors import UserError
from mlxserve.core.wire import Progress

_REPO_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def locate(model: str, report: Callable[[Progress], None]) -> Path:
    path = Path(model).expanduser()
    if model and path.is_dir():
        return path.absolute()
    if path.is_file():
        raise UserError(f"{model} is a file. Give the folder that holds config.json and the weights.")
    if not _REPO_ID.fullmatch(model) or ".." in model or "--" in model:
        raise UserError(
            f"There is no folder {model!r}, and it is not a Hugging Face id such as Qwen/Qwen3-4B."
        )
    return hub.cached_folder(model) or hub.download(model, report)
