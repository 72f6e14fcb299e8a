"""What every process on the fake Mac sees of the system: clocks, sockets, memory and other processes."""

import ctypes
import os
import platform
import selectors
import socket
import time

import psutil

from tests.product.fake_mac.machine import real_monotonic

_SOCKET_BUFFER_BYTES = 8192
_BUSY_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.001, 0.02


def install(machine):
    platform.mac_ver = lambda: (machine.model.macos, ("", "", ""), "arm64")
    _install_clocks(machine.state)
    _install_small_socket_pairs()
    _install_memory(machine.model)
    # The emulator's work stands for the GPU's, during which a process uses no processor time.
    cpu_times = psutil.Process.cpu_times
    psutil.Process.cpu_times = lambda self: cpu_times(self)._replace(user=0, system=0)
    os.getloadavg = lambda: (0, 0, 0)


def _install_clocks(state):
    real_time, select = time.time, selectors.DefaultSelector.select
    time.monotonic = time.perf_counter = lambda: real_monotonic() + state.skipped_seconds
    time.time = lambda: real_time() + state.skipped_seconds + state.asleep_seconds
    time.time_ns = lambda: int(time.time() * 1e9)
    seen_seconds, moved_at = 0, 0

    def poll(self, timeout=None):
        """Returns early, since an event loop's next timer is due sooner whenever the clock skips."""
        nonlocal seen_seconds, moved_at
        state.polled_at = now = real_monotonic()
        if state.skipped_seconds != seen_seconds:
            seen_seconds, moved_at = state.skipped_seconds, now
        longest = _BUSY_POLL_SECONDS if now - moved_at < _IDLE_POLL_SECONDS else _IDLE_POLL_SECONDS
        return select(self, longest if timeout is None else min(timeout, longest))

    selectors.DefaultSelector.select = poll


def _install_small_socket_pairs():
    socketpair = socket.socketpair

    def small_pair(*options):
        pair = socketpair(*options)
        for end in pair:  # Linux doubles what it is asked for
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES // 2)
        return pair

    socket.socketpair = small_pair


def _install_memory(model):
    sysconf = os.sysconf
    sizes = {"SC_PHYS_PAGES": model.ram_gb * 2**30 // sysconf("SC_PAGE_SIZE")}
    os.sysconf = lambda name: sizes.get(name) or sysconf(name)
    values = {b"kern.memorystatus_level": model.free_percent, b"kern.memorystatus_vm_pressure_level": 1}

    def sysctlbyname(library, name, value, size, new_value, new_size):
        if model.free_percent is None or name not in values:
            return -1
        ctypes.cast(value, ctypes.POINTER(ctypes.c_int))[0] = values[name]
        return 0

    ctypes.CDLL.sysctlbyname = sysctlbyname

    def fail():
        raise RuntimeError(
            "host_statistics64(HOST_VM_INFO64) syscall failed: (ipc/mig) array not large enough"
        )

    if model.major_version >= 27:
        psutil.virtual_memory = psutil.swap_memory = fail
