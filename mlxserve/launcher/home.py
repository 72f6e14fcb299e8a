"""Finds the folder that holds the ledger, the disk cache and all other state."""

import contextlib
import os
from pathlib import Path

import platformdirs

_LATEST_LOG = "latest.log"


def home_folder() -> Path:
    return Path(os.environ.get("MLXSERVE_HOME") or platformdirs.user_cache_dir("mlxserve")).expanduser()


def usual_log_path(home: Path) -> Path:
    return home / "server.log"


def note_log_path(home: Path, path: Path) -> None:
    """Leave a link to the log of the server that is starting, for `mlxserve logs`."""
    with contextlib.suppress(OSError):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        (home / _LATEST_LOG).unlink(missing_ok=True)
        (home / _LATEST_LOG).symlink_to(path.absolute())


def latest_log_path(home: Path) -> Path:
    link = home / _LATEST_LOG
    return link.readlink() if link.is_symlink() else usual_log_path(home)
