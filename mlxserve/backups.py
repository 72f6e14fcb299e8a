"""Keeps files that hold prompts out of the Mac's backups. Both processes use it."""

import ctypes
import os
import plistlib
from pathlib import Path

from mlxserve import system

# What `tmutil addexclusion` writes. The mark stays with the item, and covers all that a folder holds.
_ATTRIBUTE = b"com.apple.metadata:com_apple_backup_excludeItem"
_VALUE = plistlib.dumps("com.apple.backupd", fmt=plistlib.FMT_BINARY)


def exclude_from_time_machine(path: Path) -> None:
    """Marks a file or folder, since Time Machine ignores CACHEDIR.TAG. A disk that cannot is passed over."""
    if system.macos_version() is not None:
        # Python has no os.setxattr on macOS. The last two arguments are a position and options.
        ctypes.CDLL(None).setxattr(os.fsencode(path), _ATTRIBUTE, _VALUE, ctypes.c_size_t(len(_VALUE)), 0, 0)
