"""Removes old prompts from the disk cache and the chat's input history, whichever release wrote them.

The chat opens its history through this module too, since both must take the same lock.
"""

import contextlib
import fcntl
import os
import re
import threading
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

from mlxserve.core.kv_cache.disk.files import cache_folder, tag_as_cache
from mlxserve.core.kv_cache.disk.space import KEPT_SECONDS, expire
from mlxserve.system import exclude_from_time_machine

_SWEEP_SECONDS = 3600
# An entry is "\n# DATE\n", then each of its lines after a "+".
_ENTRY = re.compile(rb"\n# (\d{4}-[\d :.-]+)\n(?:\+[^\n]*\n?)*")
_LOCK_SECONDS, _POLL_SECONDS = 1, 0.01


def sweep(home: Path) -> None:
    """Remove what has expired, and mark an earlier release's cache for backups to skip. Creates no folder."""
    expire_history(home)
    if (folder := cache_folder(home)).is_dir():
        expire(folder)
        with contextlib.suppress(OSError):
            exclude_from_time_machine(tag_as_cache(folder))


@contextlib.contextmanager
def sweeping(home: Path) -> Iterator[None]:
    """Sweeps now and every hour. The engines cannot, as they may be unloaded or have the disk cache off."""
    has_ended = threading.Event()

    def work() -> None:
        while not has_ended.is_set():
            with contextlib.suppress(OSError):
                sweep(home)
            has_ended.wait(_SWEEP_SECONDS)

    threading.Thread(target=work, name="retention", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def history_path(home: Path) -> Path:
    return home / "chat_history"


@contextlib.contextmanager
def open_history(path: Path, flags: int = 0) -> Iterator[BinaryIO]:
    """Opens the file, made private, and locked against other chats. Raises OSError if that cannot be done."""
    with open(os.open(path, os.O_RDWR | flags, 0o600), "r+b") as file:
        os.fchmod(file.fileno(), 0o600)
        exclude_from_time_machine(path)
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(_POLL_SECONDS)
        yield file


def expire_history(home: Path) -> None:
    """Removes what was typed longer ago than the disk cache keeps a prompt."""
    with contextlib.suppress(OSError), open_history(history_path(home)) as file:
        data = file.read()
        if (kept := _ENTRY.sub(_unless_expired, data)) != data:
            file.seek(0)
            file.write(kept)
            file.truncate()


def _unless_expired(entry: re.Match[bytes]) -> bytes:
    with contextlib.suppress(ValueError):
        if time.time() - datetime.fromisoformat(entry[1].decode()).timestamp() < KEPT_SECONDS:
            return entry[0]
    return b""
