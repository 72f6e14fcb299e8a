"""Many mixed clients on a small pool, a third of them disconnecting, while the engine is killed at intervals.

python benchmarks/soak.py MODEL [--minutes 20] [--clients 64] [--kill-every 90] [flags of serve]

Exits with 1 unless every request ended, no reply held another's text, and memory and open files levelled off.
"""

import argparse
import asyncio
import contextlib
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field

import httpx2
import psutil
from soak_clients import KINDS, Clients, Json, Tally

from mlxserve.cli.bench.servers import SERVE, Launch, exit_on_signals, started
from mlxserve.core.errors import UserError
from mlxserve.core.units import MIB

# Smaller than 64 clients need, so that they are preempted and the disk cache evicts.
SMALL_POOL = ("--max-model-len", "1024", "--kv-cache-memory", "32MiB", "--swap-space", "256MiB")
# The longest that a request may take: a little over the server's --queue-timeout.
_REQUEST_SECONDS = 360
_RECOVERY_SECONDS = 120
_SAMPLES = 600


@dataclass
class Findings:
    tally: Tally
    series: dict[str, list[float]] = field(default_factory=dict)
    recovery_seconds: list[float] = field(default_factory=list)
    open_at_kills: int = 0
    preemptions: int = 0


class Soak:
    def __init__(self, http: httpx2.AsyncClient) -> None:
        self._http = http
        self._clients = Clients(http, _REQUEST_SECONDS)
        self._stop = asyncio.Event()
        self._findings = Findings(self._clients.tally)
        self._faults = self._clients.tally.faults

    async def run(self, seconds: float, clients: int, kill_every_seconds: float) -> Findings:
        await self._clients.record_answers()
        at_first = await self._status()
        front = psutil.Process(at_first["pid"]).parent()
        async with asyncio.TaskGroup() as tasks:
            for seed in range(clients):
                tasks.create_task(self._clients.run_one(seed, seed % 3 == 2, self._stop))
            tasks.create_task(self._sample(front, seconds / _SAMPLES))
            if kill_every_seconds:
                tasks.create_task(self._kill(kill_every_seconds))
            await asyncio.sleep(seconds)
            self._stop.set()
        await self._check_idle(at_first["restarts_total"])
        completed = self._findings.tally.completed_by_kind
        self._faults += [f"No {kind} request completed." for kind in KINDS if not completed[kind]]
        return self._findings

    async def _status(self) -> Json:
        return (await self._http.get("/status")).json()["models"][0]

    async def _goes_on_after(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._stop.wait(), seconds)
        return not self._stop.is_set()

    async def _sample(self, front: psutil.Process, every_seconds: float) -> None:
        while await self._goes_on_after(max(every_seconds, 0.1)):
            for name, processes in (("front", [front]), ("engine", front.children(recursive=True))):
                with contextlib.suppress(psutil.Error):  # it has just been killed
                    size_bytes = sum(each.memory_info().rss for each in processes)
                    files = sum(each.num_fds() for each in processes)
                    self._findings.series.setdefault(f"{name} MiB", []).append(size_bytes / MIB)
                    self._findings.series.setdefault(f"{name} files", []).append(files)

    async def _kill(self, every_seconds: float) -> None:
        while await self._goes_on_after(every_seconds):
            if not (before := await self._status())["pid"]:  # it stopped by itself, which the count will show
                continue
            self._findings.open_at_kills += before["running"] + before["waiting"]
            self._findings.preemptions += before["preemptions_total"]
            psutil.Process(before["pid"]).kill()
            killed_at = time.monotonic()
            while time.monotonic() - killed_at < _RECOVERY_SECONDS:
                is_healthy = (await self._http.get("/health")).is_success
                if is_healthy and (await self._status())["pid"] not in (0, before["pid"]):
                    break
                await asyncio.sleep(0.1)
            else:
                self._faults.append(f"The engine was not back {_RECOVERY_SECONDS} s after it was killed.")
            self._findings.recovery_seconds.append(time.monotonic() - killed_at)

    async def _check_idle(self, earlier_restarts: int) -> None:
        deadline = time.monotonic() + _RECOVERY_SECONDS
        while any(map((status := await self._status()).get, ("running", "waiting", "kv_used_bytes"))):
            if time.monotonic() > deadline:
                self._faults.append(f"The clients have left, and the server still has work: {status}")
                break
            await asyncio.sleep(0.1)
        self._findings.preemptions += status["preemptions_total"]
        restarts, kills = status["restarts_total"] - earlier_restarts, len(self._findings.recovery_seconds)
        if restarts != kills:
            self._faults.append(f"The engine restarted {restarts} times for {kills} kills.")


def peaks_by_third(values: list[float]) -> list[float]:
    count = len(values)
    return [max(values[count * third // 3 : count * (third + 1) // 3], default=0) for third in range(3)]


def growth(name: str, values: list[float]) -> str | None:
    """Return a fault if the last tenth of the run typically stands above the peak of its first two thirds.

    A level series may reach its highest point at any time, so the end is judged by its median.
    """
    earlier = max(peaks_by_third(values)[:2])
    last = statistics.median(values[len(values) * 9 // 10 :])
    return f"The {name} still grew, from {earlier:.1f} to {last:.1f}." if last > earlier else None


async def soak(url: str, seconds: float, clients: int, kill_every_seconds: float) -> Findings:
    # Without kept connections, the server's open files follow its open requests.
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx2.AsyncClient(
        base_url=url, timeout=_REQUEST_SECONDS, limits=limits, trust_env=False
    ) as http:
        return await Soak(http).run(seconds, clients, kill_every_seconds)


def report(findings: Findings) -> str:
    tally, recoveries = findings.tally, findings.recovery_seconds
    outcomes = ("completed", "disconnected", "unavailable", "failed")
    lines = [
        f"Requests: {', '.join(f'{tally.outcomes[each]:,} {each}' for each in outcomes)}",
        f"Completed: {', '.join(f'{tally.completed_by_kind[kind]:,} {kind}' for kind in KINDS)}",
        f"The slowest took {tally.slowest_seconds:.0f} s. {tally.own_marks:,} repeated their own mark.",
        f"Kills: {len(recoveries)}, with {findings.open_at_kills:,} sequences open. "
        f"Preemptions: {findings.preemptions:,}.",
    ]
    if recoveries:
        lines += [
            f"Healthy again after {statistics.median(recoveries):.1f} s, at most {max(recoveries):.1f} s."
        ]
    for name, values in findings.series.items():
        lines += [f"Peak {name}, by third: {', '.join(f'{peak:.0f}' for peak in peaks_by_third(values))}"]
    return "\n".join([*lines, *tally.faults[:20], "FAILED" if tally.faults else "Passed"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--kill-every", type=float, default=90, metavar="SECONDS", help="0 never kills")
    options, flags = parser.parse_known_args()
    exit_on_signals()
    try:
        with (
            tempfile.TemporaryDirectory() as home,
            started(Launch([*SERVE, options.model, *SMALL_POOL, *flags], {"MLXSERVE_HOME": home})) as url,
        ):
            findings = asyncio.run(soak(url, 60 * options.minutes, options.clients, options.kill_every))
    except UserError as error:
        sys.exit(f"error: {error}")
    findings.tally.faults += filter(None, (growth(*each) for each in findings.series.items()))
    print(report(findings))
    sys.exit(bool(findings.tally.faults))


if __name__ == "__main__":
    main()
