"""Runs a compiled kernel on guarded copies of its buffers."""

import ctypes
import functools
import mmap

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


class Kernel:
    def __init__(self, source, function):
        self.name = function
        parameters = compiler.parameters(source, function)
        self._indices = {
            name: int(attribute.removeprefix("buffer").strip("()"))
            for name, attribute in parameters
            if attribute.startswith("buffer")
        }
        if max(self._indices.values()) >= MAX_BUFFERS:
            raise CompileError(f"{function} has more than {MAX_BUFFERS} buffers")
        self._dispatch = _runtime().emulator_dispatch
        try:
            self._entry = ctypes.CDLL(compiler.compile_kernel(source, function)).emulator_entry
        except OSError as error:
            raise CompileError(f"{function} calls a function that is not emulated: {error}") from None

    def run(self, inputs, output_bytes, grid, threadgroup):
        """The outputs' bytes, by name. NumPy `inputs` that the kernel does not declare are left out."""
        held = {name: _guarded_input(data) for name, data in inputs.items() if name in self._indices}
        forwards, backwards = (
            self._run_once(held, output_bytes, grid, threadgroup, backwards) for backwards in (False, True)
        )
        for name in output_bytes:
            if not np.array_equal(forwards[name], backwards[name]):
                raise KernelError(
                    f"{self.name}: `{name}` depends on the order of threads; is a barrier missing?"
                )
        return forwards

    def _run_once(self, inputs, output_bytes, grid, threadgroup, backwards):
        outputs = {name: _guarded(size) for name, size in output_bytes.items()}
        addresses = (ctypes.c_void_p * MAX_BUFFERS)()
        for name, buffer in (inputs | outputs).items():
            addresses[self._indices[name]] = buffer.ctypes.data
        fault = self._dispatch(
            self._entry, addresses, _Triple(*grid), _Triple(*threadgroup), backwards, TIME_LIMIT_SECONDS
        )
        if fault:
            raise KernelError(f"{self.name}: {fault.decode()}")
        return outputs


@functools.cache
def _runtime():
    def build(library):
        # Fortified longjmp and shadow stacks both take a change of stack for an attack.
        flags = ["-std=c++17", "-O2", "-U_FORTIFY_SOURCE", "-fno-exceptions", "-fcf-protection=none"]
        toolchain.link_library(*flags, toolchain.HERE / "runtime.cpp", "-o", library, "-lrt")

    # PyDLL keeps the GIL, which guards the runtime's globals.
    runtime = ctypes.PyDLL(toolchain.cached("runtime", build), mode=ctypes.RTLD_GLOBAL)
    runtime.emulator_dispatch.restype = ctypes.c_char_p
    return runtime


def _guarded(size_bytes):
    """Poisoned bytes that end exactly where inaccessible memory begins, with more of it before them."""
    padded_bytes = -(-size_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
    region = mmap.mmap(-1, padded_bytes + 2 * _GUARD_BYTES, flags=mmap.MAP_PRIVATE)
    memory = np.frombuffer(region, np.uint8)
    _protect(memory[:_GUARD_BYTES], _PROT_NONE)
    _protect(memory[-_GUARD_BYTES:], _PROT_NONE)
    memory[_GUARD_BYTES:-_GUARD_BYTES] = POISON
    return memory[-_GUARD_BYTES - size_bytes : -_GUARD_BYTES]


def _guarded_input(data):
    buffer = _guarded(data.nbytes)
    buffer[:] = data.reshape(-1).view(np.uint8)
    _protect(buffer, mmap.PROT_READ)
    return buffer


def _protect(memory, access):
    slack_bytes = memory.ctypes.data % mmap.PAGESIZE
    start = ctypes.c_void_p(memory.ctypes.data - slack_bytes)
    if _libc().mprotect(start, ctypes.c_size_t(memory.nbytes + slack_bytes), access):
        raise OSError(ctypes.get_errno(), "mprotect failed")


@functools.cache
def _libc():
    return ctypes.CDLL(None, use_errno=True)
