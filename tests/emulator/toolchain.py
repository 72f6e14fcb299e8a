"""clang for the kernels, the system's C++ compiler for the rest, and a cache of what they build."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

from tests.emulator.errors import CompileError

HERE = Path(__file__).resolve().parent
CACHE = HERE.parent.parent / "build" / "emulator"
TIME_LIMIT_SECONDS = 120


def clang(*arguments, source):
    """Distributions' clang may lack _Float16 and __bf16, and g++ lacks address spaces: use ziglang's."""
    zig = Path(importlib.util.find_spec("ziglang").origin).with_name("zig")
    target = [f"--target={platform.machine()}-linux-gnu"]
    if platform.machine() == "x86_64":
        target.append("-mf16c")
    _run([zig, "clang", *target, *arguments, "-xc++", "-"], source)


def link_library(*arguments):
    _run([*shlex.split(os.environ.get("CXX", "c++")), "-shared", "-fPIC", *arguments], "")


def _run(command, source):
    result = subprocess.run(command, input=source, text=True, capture_output=True, timeout=TIME_LIMIT_SECONDS)
    if result.returncode:
        raise CompileError(result.stderr)


def cached(key, build):
    """The file that `build(path)` writes, built once for each key. Processes may race for it."""
    path = CACHE / _fingerprint() / (hashlib.sha256(key.encode()).hexdigest()[:32] + ".so")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            build(Path(scratch) / path.name)
            (Path(scratch) / path.name).replace(path)
    return path


@functools.cache
def _fingerprint():
    versions = [importlib.metadata.version(package) for package in ("mlx", "ziglang")]
    digest = hashlib.sha256(repr([platform.machine(), *versions]).encode())
    for file in sorted([*HERE.glob("*.py"), *HERE.glob("*.cpp"), *HERE.glob("include/*")]):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]
