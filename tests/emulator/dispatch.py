"""Runs a compiled kernel on guarded copies of its buffers."""

import contextlib
import ctypes
import functools
import mmap
import os
from dataclasses import dataclass, field

import numpy as np

from tests.emulator import compiler, toolchain
from tests.emulator.errors import CompileError, KernelError

TIME_LIMIT_SECONDS = 60
MAX_BUFFERS = 31
# All ones: NaN in every float type, and -1 as an integer.
POISON = 0xFF
_GUARD_BYTES = 64 << 20
_PROT_NONE = 0

_Triple = ctypes.c_uint * 3


@dataclass(frozen=True)
class Reads:
    """Given to a kernel, this collects how often each dispatch loads each byte of one input."""

    input_name: str
    dispatches: list = field(default_factory=list)


class Kernel:
    def __init__(self, source, function, reads=None):
        self.name = function
        parameters = compiler.parameters(source, function)
        self._indices = {
            name: int(attribute.removeprefix("buffer").strip("()"))
            for name, attribute in parameters
            if attribute.startswith("buffer")
        }
        if max(self._indices.values()) >= MAX_BUFFERS:
            raise CompileError(f"{function} has more than {MAX_BUFFERS} buffers")
        self._reads = reads if reads and reads.input_name in self._indices else None
        self._dispatch = _runtime().emulator_dispatch
        library = compiler.compile_kernel(source, function, counts_reads=self._reads is not None)
        try:
            self._entry = ctypes.CDLL(library).emulator_entry
        except OSError as error:
            raise CompileError(f"{function} calls a function that is not emulated: {error}") from None

    def run(self, inputs, output_bytes, grid, threadgroup):
        """The outputs' bytes, by name. NumPy `inputs` that the kernel does not declare are left out."""
        held = {
            name: _guarded_input(self._indices[name], data)
            for name, data in inputs.items()
            if name in self._indices
        }
        with self._watching(held):
            forwards = self._run_once(held, output_bytes, grid, threadgroup, backwards=False)
        backwards = self._run_once(held, output_bytes, grid, threadgroup, backwards=True)
        for name in output_bytes:
            if forwards[name] != backwards[name]:
                raise KernelError(
                    f"{self.name}: `{name}` depends on the order of threads; is a barrier missing?"
                )
        return {name: np.frombuffer(data, np.uint8) for name, data in forwards.items()}

    @contextlib.contextmanager
    def _watching(self, inputs):
        if self._reads is None:
            yield
            return
        buffer = inputs[self._reads.input_name]
        counts = np.zeros(buffer.nbytes, np.uint32)
        self._reads.dispatches.append(counts)
        _runtime().emulator_watch(buffer.ctypes.data, buffer.nbytes, counts.ctypes.data)
        try:
            yield
        finally:
            _runtime().emulator_watch(None, 0, None)

    def _run_once(self, inputs, output_bytes, grid, threadgroup, backwards):
        outputs = {name: _guarded_output(self._indices[name], size) for name, size in output_bytes.items()}
        addresses = (ctypes.c_void_p * MAX_BUFFERS)()
        for name, buffer in (inputs | outputs).items():
            addresses[self._indices[name]] = buffer.ctypes.data
        fault = self._dispatch(
            self._entry, addresses, _Triple(*grid), _Triple(*threadgroup), backwards, TIME_LIMIT_SECONDS
        )
        if fault:
            raise KernelError(f"{self.name}: {fault.decode()}")
        return {name: buffer.tobytes() for name, buffer in outputs.items()}


@functools.cache
def _runtime():
    def build(library):
        # Fortified longjmp and shadow stacks both take a change of stack for an attack.
        flags = ["-std=c++17", "-O2", "-U_FORTIFY_SOURCE", "-fno-exceptions", "-fcf-protection=none"]
        toolchain.link_library(*flags, toolchain.HERE / "runtime.cpp", "-o", library, "-lrt")

    # PyDLL keeps the GIL, which guards the runtime's globals.
    runtime = ctypes.PyDLL(toolchain.cached("runtime", build), mode=ctypes.RTLD_GLOBAL)
    runtime.emulator_dispatch.restype = ctypes.c_char_p
    runtime.emulator_watch.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
    return runtime


@functools.lru_cache(maxsize=48)
def _guarded_pages(index, pages, access):
    """Two views of the same pages: one for us to fill, and the kernel's, between inaccessible memory.

    They are kept for the next dispatch, since mapping them takes longer than most kernels run.
    """
    size_bytes = pages * mmap.PAGESIZE
    with open(os.memfd_create(f"buffer {index}"), "r+b") as file:
        file.truncate(size_bytes + 2 * _GUARD_BYTES)
        ours, theirs = (np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8) for _ in range(2))
    inner = slice(_GUARD_BYTES, -_GUARD_BYTES)
    _protect(theirs, _PROT_NONE)
    _protect(theirs[inner], access)
    return ours[inner], theirs[inner]


def _guarded(index, size_bytes, access):
    """Poisoned bytes that end exactly where inaccessible memory begins, with more of it before them."""
    ours, theirs = _guarded_pages(index, -(-size_bytes // mmap.PAGESIZE), access)
    ours[:] = POISON
    return ours[len(ours) - size_bytes :], theirs[len(ours) - size_bytes :]


def _guarded_output(index, size_bytes):
    return _guarded(index, size_bytes, mmap.PROT_READ | mmap.PROT_WRITE)[1]


def _guarded_input(index, data):
    ours, theirs = _guarded(index, data.nbytes, mmap.PROT_READ)
    ours[:] = data.reshape(-1).view(np.uint8)
    return theirs


def _protect(memory, access):
    slack_bytes = memory.ctypes.data % mmap.PAGESIZE
    start = ctypes.c_void_p(memory.ctypes.data - slack_bytes)
    if _libc().mprotect(start, ctypes.c_size_t(memory.nbytes + slack_bytes), access):
        raise OSError(ctypes.get_errno(), "mprotect failed")


@functools.cache
def _libc():
    return ctypes.CDLL(None, use_errno=True)
