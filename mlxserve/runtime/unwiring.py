"""Unwires the GPU's memory however this process ends, short of a kill or a crash.

A process that ends with much memory wired can leave that memory unusable until the Mac is rebooted.
"""

import atexit
import ctypes
import os
import signal
import threading

from mlxserve.runtime.device import Device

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
