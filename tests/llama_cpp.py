"""llama.cpp's programs, found on PATH. A test that needs one skips without it."""

import shutil
import subprocess

import pytest


def run(program, *arguments):
    path = shutil.which(program)
    if path is None:
        pytest.skip(f"{program} is not on PATH; install llama.cpp")
    command = [path, *map(str, arguments)]
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=240
    )
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout


def quantize(source, out, kind, *flags):
    run("llama-quantize", *flags, source, out, kind)
    return out


def split(source, prefix, tensors_per_part):
    """The parts, in order."""
    run("llama-gguf-split", "--split-max-tensors", tensors_per_part, source, prefix)
    return sorted(prefix.parent.glob(f"{prefix.name}-*-of-*.gguf"))
