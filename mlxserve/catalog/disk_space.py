"""How much a download may write to a disk."""

import ctypes
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

from mlxserve.system import macos_version

_CORE_FOUNDATION = "/System/Library/Frameworks/CoreFoundation.framework/CoreFoundation"
_CF_NUMBER_SINT64_TYPE = 4


def free_bytes(folder: Path) -> int:
    """Returns the free space, on a Mac with the caches and local snapshots that macOS purges on demand."""
    unused_bytes = shutil.disk_usage(folder).free
    return max(unused_bytes, _important_usage_bytes(folder)) if macos_version() else unused_bytes


def _important_usage_bytes(folder: Path) -> int:
    """Returns what Finder shows as available, or 0 for a volume that does not say."""
    try:
        library = ctypes.CDLL(_CORE_FOUNDATION)
        key = ctypes.c_void_p.in_dll(library, "kCFURLVolumeAvailableCapacityForImportantUsageKey")
    except (OSError, ValueError):
        return 0
    create_url = library.CFURLCreateFromFileSystemRepresentation
    copy_property = library.CFURLCopyResourcePropertyForKey
    create_url.restype, copy_property.restype = ctypes.c_void_p, ctypes.c_bool
    path, number, capacity = os.fsencode(folder), ctypes.c_void_p(), ctypes.c_int64()
    with ExitStack() as releases:
        if url := ctypes.c_void_p(create_url(None, path, ctypes.c_long(len(path)), ctypes.c_bool(True))):
            releases.callback(library.CFRelease, url)
            if copy_property(url, key, ctypes.byref(number), None) and number:
                releases.callback(library.CFRelease, number)
                library.CFNumberGetValue(
                    number, ctypes.c_long(_CF_NUMBER_SINT64_TYPE), ctypes.byref(capacity)
                )
    return capacity.value
