"""The state of a fake Mac that all its processes and the test share: the model, the clocks and a record."""

import ctypes
import json
import mmap
import os
import time
from dataclasses import dataclass
from pathlib import Path

real_monotonic = time.monotonic
# No more than the supervisor's period, so that it sees all the time that passes.
_TICK_SECONDS = 0.5
_SERVER_GONE_SECONDS = 0.5


@dataclass(frozen=True)
class Model:
    ram_gb: int = 16
    macos: str = "27.0"
    """From 26 on it unwires an idle GPU's memory, and from 27 on psutil cannot read its memory."""
    prefill_tokens_per_second: float = 1000
    wired_bytes_per_second: float = 20e6
    """Slow, so that a tiny model takes as long as a real one."""
    free_percent: int | None = 80
    """None makes sysctl fail."""
    kernel_prefix: str = ""
    """Metal source that goes before each kernel's body."""
    slow_kernels: tuple = ()
    """Those that lose against their fallbacks, since the emulator's speed says nothing of a GPU's."""

    @property
    def major_version(self):
        return int(self.macos.partition(".")[0])

    @property
    def working_set_bytes(self):
        return int(self.ram_gb * 2**30 * (0.74 if self.ram_gb <= 24 else 0.78))


class _Shared(ctypes.Structure):
    _fields_ = (
        ("skipped_seconds", ctypes.c_double),  # awake, beyond the time that really passed
        ("asleep_seconds", ctypes.c_double),
        ("polled_at", ctypes.c_double),  # when a server last looked at its timers, in real time
        ("steps_to_kill", ctypes.c_int),  # for holding up the display
        ("is_gpu_hung", ctypes.c_bool),
    )


class Machine:
    def __init__(self, folder):
        self._folder = Path(folder)
        self.model = Model(**json.loads((self._folder / "model.json").read_text()))
        with (self._folder / "state").open("a+b") as file:
            file.truncate(ctypes.sizeof(_Shared))
            self.state = _Shared.from_buffer(mmap.mmap(file.fileno(), 0))

    def pass_time(self, seconds):
        """Moves the clocks on while this process rests, in ticks that a server's timers each get to see."""
        state = self.state
        while seconds > 0:
            state.skipped_seconds += min(seconds, _TICK_SECONDS)
            seconds -= _TICK_SECONDS
            ticked_at = real_monotonic()
            while seconds > 0 and real_monotonic() - _SERVER_GONE_SECONDS < state.polled_at < ticked_at:
                time.sleep(0.001)

    def sleep(self, seconds):
        """Sleeps and wakes: the date moves on, and the monotonic clock does not."""
        self.state.asleep_seconds += seconds

    def keep_awake(self):
        """Holds a power assertion for as long as this process lives."""
        (self._folder / "assertions" / str(os.getpid())).touch()

    @property
    def is_kept_awake(self):
        return any(_is_alive(file.name) for file in (self._folder / "assertions").iterdir())

    def record(self, call, **details):
        with (self._folder / "calls.jsonl").open("a") as file:
            print(json.dumps({"call": call, "pid": os.getpid(), **details}), file=file)

    def calls(self, call, pid=None):
        path = self._folder / "calls.jsonl"
        recorded = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
        return [each for each in recorded if each["call"] == call and pid in (None, each["pid"])]


def _is_alive(pid):
    try:
        return ") Z" not in Path("/proc", pid, "stat").read_text()
    except OSError:
        return False
