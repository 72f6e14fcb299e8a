"""llama.cpp's programs, found on PATH. A test that needs one skips without it."""

import shutil
import subprocess

import numpy as np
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


def next_logprobs(path, text, folder):
    """The text's tokens, and the distribution of the one after them."""
    # On a Mac it would take the GPU, whose matrix products round their operands to float16.
    on_cpu = ("--device", "none", "-t", 1)
    run("llama-debug", "-m", path, "-p", text, *on_cpu, "--save-logits", "--logits-output-dir", folder)
    stem = folder / f"llamacpp-{path.stem}"
    logits = np.fromfile(f"{stem}.bin", np.float32)
    return tuple(np.fromfile(f"{stem}-tokens.bin", np.int32).tolist()), logits - np.logaddexp.reduce(logits)
