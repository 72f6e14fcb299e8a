"""Runs the kernels of instruction sets that this processor lacks, behind the extension's own interface.

NEON is cross-compiled and run by qemu. AVX-512 is compiled over SIMDe's portable intrinsics.
"""

import contextlib
import functools
import platform
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mlxserve.ops.cpu import ops
from tests.support import ROOT

INSTRUCTION_SETS = ("avx2", "avx512-bw", "avx512-vnni", "neon")

_HERE = Path(__file__).parent
_KERNELS = ROOT / "cpu_kernels"
_FLAGS = ["-std=c++17", "-ffp-contract=off", "-pthread", "-Wno-psabi", f"-I{_KERNELS}"]
# struct Argument in cpu_kernels/arguments.h, and its kinds.
_ARGUMENT = struct.Struct("<qdqqqq")
_NONE, _NUMBER = 0, 1
_ARRAY_KINDS = {"uint8": 2, "int32": 3, "float32": 4}


@contextlib.contextmanager
def select(name, monkeypatch, build_folder):
    """Makes `CpuOps` use this instruction set: natively if the processor can, and emulated if not."""
    if sys.platform != "linux":
        pytest.skip("the CPU kernels are for Linux")
    assert ops.unavailable_reason() is None
    monkeypatch.setenv(ops.ISA_VARIABLE, name)
    with contextlib.ExitStack() as processes:
        if name not in ops._cpu.instruction_sets():
            monkeypatch.setattr(ops, "_cpu", _Emulated(name, _build(name, build_folder), processes))
        yield


@functools.cache
def _build(name, folder):
    """Returns the command that starts the server."""
    program = folder / f"serve-{name}"
    if platform.machine() != "x86_64" or name == "avx2":
        pytest.skip(f"{name} cannot be emulated on this processor")
    if name == "neon":
        if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
            pytest.skip("emulating NEON needs the packages g++-aarch64-linux-gnu and qemu-user")
        compiler, runner = (
            ["aarch64-linux-gnu-g++", "-static", "-O1"],
            ["qemu-aarch64", "-cpu", "neoverse-n1"],
        )
    else:
        if not (shutil.which("g++") and Path("/usr/include/simde").is_dir()):
            pytest.skip("emulating AVX-512 needs the packages g++ and libsimde-dev")
        compiler, runner = (
            ["g++", "-O0", "-mavx2", "-mfma", "-mf16c", "-include", _HERE / "portable_avx512.h"],
            [],
        )
    sources = [_HERE / "serve.cpp", _KERNELS / f"isa_{name.replace('-', '_')}.cpp"]
    kernels = f"-DKERNELS=k{name.title().replace('-', '')}Kernels"
    subprocess.run([*compiler, *_FLAGS, kernels, *sources, "-o", program], check=True)
    return [*runner, program]


class _Emulated:
    """Stands in for the extension. A context is a process of serve.cpp."""

    def __init__(self, name, command, processes):
        self._name, self._command, self._processes = name, command, processes

    def instruction_sets(self):
        return [self._name]

    def new_context(self, _name, threads):
        server = subprocess.Popen(
            [*self._command, str(threads)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._processes.enter_context(server)
        self._processes.callback(server.kill)
        return server

    def __getattr__(self, call):
        return functools.partial(_call, call)


def _call(name, server, *given):
    arguments = [np.asarray(a) if isinstance(a, memoryview) else a for a in given]
    server.stdin.write(struct.pack("<32sq", name.encode(), len(arguments)))
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            kind, shape = _ARRAY_KINDS[argument.dtype.name], np.atleast_2d(argument).shape
            server.stdin.write(_ARGUMENT.pack(kind, 0, 0, *shape, argument.flags.writeable))
            server.stdin.write(argument.tobytes())
        else:
            server.stdin.write(
                _ARGUMENT.pack(_NONE if argument is None else _NUMBER, argument or 0, 0, 0, 0, 0)
            )
    server.stdin.flush()
    reply = server.stdout.read(8)
    assert reply, f"{name} ended the emulated kernels with status {server.wait()}"
    for argument in arguments:
        if isinstance(argument, np.ndarray) and argument.flags.writeable:
            argument.reshape(-1)[:] = np.frombuffer(server.stdout.read(argument.nbytes), argument.dtype)
    return int.from_bytes(reply, "little")
