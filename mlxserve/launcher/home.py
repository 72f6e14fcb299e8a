"""Finds the folder that holds the ledger, the disk cache and all other state."""

import os
from pathlib import Path

import platformdirs


def home_folder() -> Path:
    return Path(os.environ.get("MLXSERVE_HOME") or platformdirs.user_cache_dir("mlxserve")).expanduser()
