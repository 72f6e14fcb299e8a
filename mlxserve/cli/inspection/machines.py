"""The machine that a plan is for: this one, or a profile of a Mac."""

import asyncio
import tomllib
from dataclasses import dataclass
from importlib import resources
from typing import Any

from mlxserve.core.errors import UserError
from mlxserve.core.status import DeviceInfo
from mlxserve.core.units import GIB
from mlxserve.supervisor.process import describe_device

_BYTES_PER_GB = 10**9  # of bandwidth; RAM is sold in powers of two


@dataclass(frozen=True)
class Machine:
    device: DeviceInfo
    bandwidth_bytes_per_second: int | None
    assumption: str | None = None
    """For a profile, how its limit was arrived at."""


def _profiles() -> dict[str, Any]:
    return tomllib.loads(resources.files("mlxserve.configs").joinpath("machines.toml").read_text("utf-8"))


def machine_profile(name: str) -> Machine:
    profiles, name = _profiles(), name.lower()
    chips, working_sets = profiles["bandwidth"], profiles["working_set"]
    chip, _, ram = name.rpartition("-")
    if ram not in chips.get(chip, {}):
        choices = "; ".join(f"{each}-{'/'.join(options)}" for each, options in chips.items())
        raise UserError(f"There is no machine {name!r}. Write CHIP-GB, as in m4-max-128, from: {choices}.")
    limit_bytes = int(working_sets["gib"][ram] * GIB)
    return Machine(
        DeviceInfo(name, is_gpu=True, limit_bytes=limit_bytes, memory_bytes=int(ram) * GIB),
        chips[chip][ram] * _BYTES_PER_GB,
        f"the GPU's working set is assumed to be macOS {working_sets['macos']}'s for {ram} GB of RAM",
    )


def this_machine() -> Machine:
    device = asyncio.run(describe_device())
    return Machine(device, known_bandwidth(device))


def known_bandwidth(device: DeviceInfo) -> int | None:
    """In bytes a second, for a device that Metal names like "Apple M4 Max"."""
    chip = "-".join(device.name.lower().removeprefix("apple ").split())
    gb_per_second: int | None = (
        _profiles()["bandwidth"].get(chip, {}).get(str((device.memory_bytes or 0) // GIB))
    )
    return gb_per_second and gb_per_second * _BYTES_PER_GB
