"""Serves MODEL across network namespaces, and kills, suspends and cuts off its ranks during an answer.

There are two hosts, or with --hosts 3 a ring of three, with a /30 on each cable as on Thunderbolt.
It needs Linux, root, iproute2 and OpenSSH. Every host but the first has an sshd and keys made for this run.
Flags that are not listed here go to `mlxserve serve`.
"""

import argparse
import contextlib
import itertools
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx2
import psutil
from compare_servers import run

from mlxserve.cli.bench.servers import exit_on_signals
from mlxserve.core.errors import UserError
from mlxserve.core.ranks import SECRET_VARIABLE
from mlxserve.launcher import child

# Each host's devices, which lead to the host before it and to the one after it.
DEVICE, ONWARD_DEVICE = "back", "onward"
URL = "http://127.0.0.1:8000"
FAULTS = {"kill": 1, "stop": 1, "cut": 1, "kill-first": 0, "stop-first": 0}
"""With the rank that each befalls."""
LIMIT_SECONDS, START_SECONDS = 30, 180
ANSWER_TOKENS, TOKENS_BEFORE_FAULT = 64, 4


def must(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, timeout=60)
    if done.returncode:
        raise UserError(f"{' '.join(map(str, command))} failed: {done.stderr.strip()}. Run this as root.")
    return done.stdout


def pids_in(namespace: str) -> set[int]:
    """Without that of the `ip` that lists them."""
    return set(filter(psutil.pid_exists, map(int, must("ip", "netns", "pids", namespace).split())))


def wait_for(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


@contextlib.contextmanager
def new_namespace(name: str) -> Iterator[str]:
    must("ip", "netns", "add", name)
    try:
        must("ip", "-n", name, "link", "set", "lo", "up")
        yield name
    finally:
        for pid in pids_in(name):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        must("ip", "netns", "delete", name)


def cable_ends(host: int) -> tuple[str, str]:
    """The addresses on the cable that leads to a host: that of the host before it, and its own."""
    return f"192.0.2.{4 * host + 1}", f"192.0.2.{4 * host + 2}"


def lay_cables(namespaces: list[str]) -> None:
    for host, namespace in enumerate(namespaces):
        before = namespaces[host - 1]
        peer = ["peer", "name", DEVICE, "netns", namespace]
        must("ip", "-n", before, "link", "add", ONWARD_DEVICE, "type", "veth", *peer)
        for end, device, ip in zip(
            (before, namespace), (ONWARD_DEVICE, DEVICE), cable_ends(host), strict=True
        ):
            must("ip", "-n", end, "address", "add", f"{ip}/30", "dev", device)
            must("ip", "-n", end, "link", "set", device, "up")


def set_cables(namespace: str, state: str) -> None:
    for device in (DEVICE, ONWARD_DEVICE):
        must("ip", "-n", namespace, "link", "set", device, state)


def ends_towards(host: int) -> tuple[str, str]:
    """The first host's address on its cable to one of its two neighbours, and that neighbour's."""
    return cable_ends(1) if host == 1 else cable_ends(0)[::-1]


def write_ssh(folder: Path, hosts: range) -> None:
    """Writes keys and an `ssh` that knows them, so that the user's own settings stay out of it."""
    for key in ("host", "user"):
        must("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
    (folder / "known").write_text(f"* {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text("".join(f"Host host{n}\nHostName {ends_towards(n)[1]}\n" for n in hosts))
    (folder / "ssh").write_text(
        f"#!/bin/sh\nexec {shutil.which('ssh')} -F {folder}/config -i {folder}/user "
        f'-oUserKnownHostsFile={folder}/known "$@"\n'
    )
    (folder / "ssh").chmod(0o755)


def start_sshd(namespace: str, host: int, folder: Path) -> subprocess.Popen[bytes]:
    (config := folder / f"sshd{host}").write_text(
        f"ListenAddress {ends_towards(host)[1]}\nHostKey {folder}/host\nPidFile none\n"
        f"AuthorizedKeysFile {folder}/user.pub\n"
        "AuthenticationMethods publickey\nStrictModes no\nUsePAM yes\n"
        f'SetEnv MLXSERVE_HOME={folder}/home{host} "PYTHONPATH={os.getenv("PYTHONPATH", "")}"\n'
    )
    # sshd wants /run/sshd. The mount is seen only by what `ip netns exec` starts here.
    script = 'mount -t tmpfs none /run && mkdir /run/sshd && exec "$0" -D -f "$1"'
    sshd = shutil.which("sshd") or "/usr/sbin/sshd"
    return subprocess.Popen(["ip", "netns", "exec", namespace, "sh", "-c", script, sshd, config])


def rank_pids(client: httpx2.Client) -> list[int]:
    """Empty unless the group is up."""
    with contextlib.suppress(httpx2.TransportError):
        if (status := client.get("/status")).is_success:
            return [rank["pid"] for rank in status.json()["models"][0]["ranks"]]
    return []


def answer(client: httpx2.Client, interrupt: Callable[[], object]) -> tuple[float, str | None]:
    """The longest wait after the interruption, and the error that ended the answer, if any."""
    body = {"prompt": "Once upon a time", "max_tokens": ANSWER_TOKENS, "ignore_eos": True, "stream": True}
    times, last = [], {}
    with client.stream("POST", "/v1/completions", json=body | {"temperature": 0}) as response:
        response.raise_for_status()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                last = json.loads(line.removeprefix("data: "))
                times.append(time.monotonic())
                if len(times) == TOKENS_BEFORE_FAULT:
                    interrupt()
    waits = [after - before for before, after in itertools.pairwise(times[TOKENS_BEFORE_FAULT - 1 :])]
    if "error" in last:
        return max(waits), last["error"]["message"]
    if last["choices"][0]["finish_reason"] != "length":
        raise UserError("An answer ended early, with no error.")
    return max(waits), None


def survives(fault: str, client: httpx2.Client, far: str, log: Path) -> bool:
    rank, old, logged = FAULTS[fault], rank_pids(client), len(log.read_text())

    def cause() -> None:
        if fault == "cut":
            set_cables(far, "down")
        else:
            os.kill(old[rank], signal.SIGKILL if fault.startswith("kill") else signal.SIGSTOP)

    seconds, error = answer(client, cause)
    # Before the link is back, since each host must clear up without the other.
    have_ended = wait_for(lambda: not any(map(psutil.pid_exists, old)), LIMIT_SECONDS)
    set_cables(far, "up")
    is_back = wait_for(lambda: rank_pids(client), START_SECONDS) and answer(client, lambda: None)[1] is None
    said = error or next((s for s in log.read_text()[logged:].splitlines() if "engine stopped" in s), "")
    checks = {
        f"over {LIMIT_SECONDS} s": seconds <= LIMIT_SECONDS,
        "the rank is not named": f"rank {rank}" in said,
        "an old rank is left": have_ended,
        "the group did not come back": is_back,
    }
    verdict = ", ".join(problem for problem, is_good in checks.items() if not is_good) or "ok"
    print(f"{fault}: {verdict}; {'failed' if error else 'resumed'} after {seconds:.1f} s. {said}", flush=True)
    return all(checks.values())


def trial(arguments: argparse.Namespace, flags: list[str], folder: Path) -> bool:
    """Runs on the first host. Says whether all went well."""
    namespaces, others = arguments.inside, range(1, arguments.hosts)
    hosts, log = folder / "hosts.json", folder / "server.log"
    entries = [{"ssh": f"host{host}", "ips": [cable_ends(host)[1]]} for host in range(arguments.hosts)]
    hosts.write_text(json.dumps(entries))
    os.environ[SECRET_VARIABLE] = secrets.token_hex(16)
    mlxserve, ours = [sys.executable, "-m", "mlxserve"], {os.getpid()}
    if arguments.by_hand:
        flags = [*flags, "--wait-for-workers"]
        for host in others:
            # The last rank joins at the hostfile's first address, and so does the only other one of two.
            address = cable_ends(0)[1] if host == others[-1] else ends_towards(host)[0]
            worker = ["ip", "netns", "exec", namespaces[host], *mlxserve, "worker", address, f"--rank={host}"]
            subprocess.Popen(worker, env=os.environ | {"MLXSERVE_HOME": str(folder / f"home{host}")})
    else:
        write_ssh(folder, others)
        ours |= {start_sshd(namespaces[host], host, folder).pid for host in others}
    variables = {"MLXSERVE_HOME": str(folder / "home0"), "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    with log.open("w") as output, httpx2.Client(base_url=URL, timeout=90, trust_env=False) as client:
        command = [*mlxserve, "serve", arguments.model, "--hostfile", hosts, *flags]
        server = subprocess.Popen(command, env=os.environ | variables, stdout=output, stderr=output)
        wait_for(lambda: server.poll() is not None or rank_pids(client), START_SECONDS)
        if not rank_pids(client):
            raise UserError(f"The server did not start: {child.failure(log.read_text().splitlines())}")
        is_well = all(survives(fault, client, namespaces[1], log) for fault in arguments.faults)
    server.terminate()
    wait_for(lambda: all(pids_in(each) <= ours for each in namespaces), LIMIT_SECONDS)
    left = {pid for each in namespaces for pid in pids_in(each)} - ours
    print(f"processes left after the server's end: {len(left)}")
    if left or not is_well:
        print(log.read_text(), file=sys.stderr)
    return is_well and not left


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--by-hand", action="store_true", help="Use `mlxserve worker` in place of ssh.")
    parser.add_argument("--faults", nargs="*", choices=FAULTS, default=FAULTS, help="Default: all.")
    parser.add_argument("--hosts", type=int, choices=(2, 3), default=2, help="Default: %(default)s.")
    parser.add_argument("--inside", nargs="+", help=argparse.SUPPRESS)
    arguments, flags = parser.parse_known_args()
    exit_on_signals()
    if arguments.inside:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return not trial(arguments, flags, Path(folder))
    with contextlib.ExitStack() as cleanup:
        names = [f"mlxserve-{os.getpid()}-{host}" for host in range(arguments.hosts)]
        lay_cables([cleanup.enter_context(new_namespace(name)) for name in names])
        again = ["ip", "netns", "exec", names[0], sys.executable, *sys.argv, "--inside", *names]
        return subprocess.run(again, check=False).returncode != 0


if __name__ == "__main__":
    run(main)
