"""Where state lives."""

import os
from pathlib import Path

import platformdirs


def home_folder() -> Path:
    return Path(os.environ.get("MLXSERVE_HOME") or platformdirs.user_cache_dir("mlxserve")).expanduser()
