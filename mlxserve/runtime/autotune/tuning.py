"""Keeps the timings of the Metal kernels under the state folder, so that a Mac makes them only once."""

import contextlib
import hashlib
import json
import logging
import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from mlxserve.core.files import atomic_write
from mlxserve.core.version import __version__
from mlxserve.ops.metal.choice import Timing
from mlxserve.ops.metal.shape import KernelShape
from mlxserve.ops.metal.source import sources_digest
from mlxserve.runtime.autotune.self_check import run_child, serve_parent
from mlxserve.runtime.autotune.timing import time_kernels

logger = logging.getLogger(__name__)

TIME_LIMIT_SECONDS = 60.0
FOLDER = "kernel-timings"
_VERSION = 1


@dataclass(frozen=True)
class Tuning:
    """Holds what one file stores, beside its version."""

    machine: dict[str, str]
    shape: dict[str, Any]
    model: str
    """The first one that had this shape."""
    timings: tuple[Timing, ...]
    problem: str | None
    """Why the timing stopped early. That is kept too, or a hang would delay every start."""


def tuned(shape: KernelShape, kernels: Sequence[str], chip: str, model: str, home: Path | None) -> Tuning:
    machine = _machine(chip)
    key = json.dumps([_VERSION, machine, asdict(shape), list(kernels)])
    path = home / FOLDER / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json" if home else None
    if path and (stored := _read(path)) and (stored.machine, stored.shape) == (machine, asdict(shape)):
        return stored
    logger.info("Timing the Metal kernels against plain MLX, once for each shape of model.")
    findings, problem = run_child(__name__, "the timing of the kernels", shape, kernels, TIME_LIMIT_SECONDS)
    if problem:
        logger.warning("Kernels that were not timed stay in use: %s.", problem.rstrip("."))
    tuning = Tuning(machine, asdict(shape), model, tuple(Timing(**each) for each in findings), problem)
    if path:
        try:
            _write(path, tuning)
        except OSError as error:
            logger.warning("The timings cannot be saved, so the next start makes them again: %s.", error)
    return tuning


def stored_tunings(chip: str, home: Path) -> list[Tuning]:
    """Return those that still hold for this machine and its software."""
    paths: list[Path] = []
    with contextlib.suppress(OSError):
        paths = sorted((home / FOLDER).glob("*.json"))
    machine = _machine(chip)
    return [tuning for tuning in map(_read, paths) if tuning and tuning.machine == machine]


def _machine(chip: str) -> dict[str, str]:
    return {
        "chip": chip,
        "os": f"{platform.mac_ver()[0]} {platform.version()}",
        "mlx": metadata.version("mlx"),
        # A release may launch or time the same source in another way.
        "mlxserve": __version__,
        "kernels": sources_digest(),
    }


def _read(path: Path) -> Tuning | None:
    """Return None for a file that is missing, damaged, of another version, or names an unknown kernel."""
    try:
        fields = json.loads(path.read_bytes())
        if fields.pop("version") != _VERSION:
            return None
        tuning = Tuning(**fields | {"timings": tuple(Timing(**each) for each in fields["timings"])})
        return tuning if all(map(_is_plausible, tuning.timings)) else None
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        return None


def _is_plausible(timing: Timing) -> bool:
    numbers = (timing.rows, timing.depth_tokens, timing.kernel_seconds, timing.twin_seconds)
    return all(0 < number < 1e9 for number in numbers)


def _write(path: Path, tuning: Tuning) -> None:
    """Write in one step, since another server may be reading or writing it."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(json.dumps({"version": _VERSION, **asdict(tuning)}, indent=1).encode())


if __name__ == "__main__":
    serve_parent(lambda shape, kernels: map(asdict, time_kernels(shape, kernels)))
