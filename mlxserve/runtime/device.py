"""Describes the machine to the engine, and wires its memory. Every Mac-only call is in MacDevice.

A process that ends with much memory wired can leave that memory unusable until the Mac is rebooted.
"""

import atexit
import ctypes
import os
import platform
import signal
import threading
from collections.abc import Callable
from typing import Protocol

import mlx.core as mx

from mlxserve.core.status import DeviceInfo
from mlxserve.core.units import MIB
from mlxserve.system import cgroup_memory, macos_version, total_memory_bytes

_FIRST_MACOS_THAT_WIRES = 15
# MLX's heap of small buffers is wired too, but is not counted as active memory.
_WIRING_SLACK_BYTES = 16 * MIB
# The rest of the RAM is left to the system and its page cache.
_LINUX_RAM_SHARE = 0.9


class Device(Protocol):
    """Gives the engine the limits of a machine, and keeps its memory from being paged out."""

    info: DeviceInfo

    @property
    def cannot_wire(self) -> str | None:
        """Why memory cannot be wired here, if it cannot."""

    def wire(self) -> None:
        """Wire what is allocated now. Call it with only long-lived buffers alive."""

    def unwire(self) -> None:
        """Unwire everything for good, because the process is about to end. Any thread may call it."""


class MacDevice:
    """Stands for a Mac's GPU, whose memory macOS pages out unless it is wired."""

    def __init__(self, before_wiring: Callable[[int], None]) -> None:
        """`before_wiring` is told each new wired limit, in bytes."""
        self._before_wiring = before_wiring
        details = mx.device_info()
        self.info = DeviceInfo(
            name=str(details["device_name"]),
            is_gpu=True,
            limit_bytes=int(details["max_recommended_working_set_size"]),
            max_buffer_bytes=int(details["max_buffer_length"]),
            memory_bytes=int(details["memory_size"]),
        )
        self._wired_limit_bytes = 0
        self._is_ending = False

    @property
    def cannot_wire(self) -> str | None:
        return None if (macos_version() or 0) >= _FIRST_MACOS_THAT_WIRES else "that needs macOS 15"

    def wire(self) -> None:
        # Wiring short-lived buffers is tied to kernel panics, so the limit leaves them only the slack.
        mx.synchronize()
        mx.clear_cache()
        limit_bytes = min(mx.get_active_memory() + _WIRING_SLACK_BYTES, self.info.limit_bytes)
        # MLX looks for unwired buffers only when the limit changes. It keeps those that still fit.
        if limit_bytes == self._wired_limit_bytes:
            limit_bytes -= 1
        self._before_wiring(limit_bytes)
        if not self._is_ending:
            self._wired_limit_bytes = limit_bytes
            mx.set_wired_limit(limit_bytes)

    def unwire(self) -> None:
        self._is_ending = True
        if self._wired_limit_bytes:
            mx.set_wired_limit(0)
            mx.clear_cache()


class CpuDevice:
    """Stands for a machine without Metal, whose limit is its RAM or its cgroup's."""

    cannot_wire = "there is no GPU"

    def __init__(self) -> None:
        ram_bytes = min([total_memory_bytes(), *(limit for limit, _ in cgroup_memory())])
        name = str(mx.device_info().get("device_name") or platform.machine())
        self.info = DeviceInfo(name, is_gpu=False, limit_bytes=int(ram_bytes * _LINUX_RAM_SHARE))

    def wire(self) -> None:
        raise RuntimeError("only a GPU's memory can be wired")

    def unwire(self) -> None:
        """Nothing is ever wired here."""


def keep_gpu_warm() -> None:
    """Start one small product. A Mac lowers an idle GPU's clock, and is reported to raise it only slowly."""
    square = mx.ones((64, 64))
    mx.async_eval(square @ square)


def detect_device(before_wiring: Callable[[int], None] = lambda size_bytes: None) -> Device:
    return MacDevice(before_wiring) if mx.metal.is_available() else CpuDevice()


_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)

_devices: list[Device] = []


def unwire_at_exit(device: Device) -> None:
    """Arranges to unwire at a normal exit and at a signal. Call it once, on the main thread."""
    if device.cannot_wire:
        return
    _devices.append(device)
    atexit.register(unwire_now)
    # Python would run a handler on the main thread, which may be waiting for a GPU that never answers.
    arrivals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in _ENDING_SIGNALS:
        signal.signal(number, lambda number, frame: None)
    threading.Thread(target=_end_at_signal, args=(arrivals,), name="signals", daemon=True).start()


def unwire_now() -> None:
    """Unwires from any thread. Call it before `os._exit`, which runs no exit handlers."""
    for device in _devices:
        device.unwire()


def _end_at_signal(arrivals: int) -> None:
    while (number := os.read(arrivals, 1)[0]) not in _ENDING_SIGNALS:
        pass
    try:
        unwire_now()
    finally:
        # The exit status must name the signal, and Python lets only the main thread restore a handler.
        ctypes.CDLL(None).signal(number, None)
        os.kill(os.getpid(), number)
