"""Who holds how much of the memory budget, as files that every process of the user can read.

Each member writes only its own entry, `ID.json`, and keeps `ID.lock` locked while it lives. The system
drops that lock when a process dies, which is how its share returns at once. Nothing is ever locked for
all, so no process can hold up another by stopping at a bad moment.
"""

import contextlib
import fcntl
import json
import math
import os
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

FORMAT_VERSION = 1
_MAX_ENTRY_BYTES = 1 << 16


@dataclass(frozen=True)
class Entry:
    """Later versions may add fields, but must keep the meaning of these."""

    id: str = ""
    pid: int = 0
    server_pid: int = 0
    name: str = ""
    """A model's name, or the URL of a server's front process."""
    is_engine: bool = False
    limit_bytes: int = 0
    """What this member's device and flags allow for all; 0 for no opinion."""

    fixed_bytes: int = 0
    """Held, and not given back while it lives: the process itself, weights and scratch."""
    pool_bytes: int = 0
    """Held by its KV pool, with the room that a resize needs."""

    fixed_wanted_bytes: int = 0
    floor_bytes: int = 0
    """The least pool with which it makes progress."""
    demand_bytes: int = 0
    """The pool with which none of its requests would wait."""
    promised_bytes: int = 0
    """The pool that its longest admitted request may come to need."""
    since: float = 0
    """When its oldest open need arose, in seconds since 1970; 0 when it has none."""
    unloadable: bool = False

    @property
    def held_bytes(self) -> int:
        return self.fixed_bytes + self.pool_bytes


@dataclass(frozen=True)
class Snapshot:
    """The live members."""

    entries: tuple[Entry, ...] = ()
    stopped: frozenset[str] = frozenset()
    """Members that are suspended. They keep what they hold, and nobody waits for them."""
    unreadable: frozenset[str] = frozenset()
    """Members whose entry is damaged. They write it again within a second."""

    @property
    def limit_bytes(self) -> int:
        """The lowest that any member has set; 0 if none has."""
        return min((entry.limit_bytes for entry in self.entries if entry.limit_bytes), default=0)

    @property
    def used_bytes(self) -> int:
        return sum(entry.held_bytes for entry in self.entries)


class Ledger:
    def __init__(self, home: Path, is_stopped: Callable[[int], bool] = lambda pid: False) -> None:
        self.folder = home / "ledger"
        self._is_stopped = is_stopped
        self._last_seen: dict[str, Entry] = {}

    def read(self) -> Snapshot:
        try:
            ids = sorted(
                name.removesuffix(".lock") for name in os.listdir(self.folder) if name.endswith(".lock")
            )
        except OSError:
            ids = []
        live = {
            member: self._read_entry(member) or self._last_seen.get(member)
            for member in ids
            if self._is_live(member)
        }
        self._last_seen = {member: entry for member, entry in live.items() if entry}
        return Snapshot(
            entries=tuple(self._last_seen.values()),
            stopped=frozenset(
                member for member, entry in self._last_seen.items() if self._is_stopped(entry.pid)
            ),
            unreadable=frozenset(live.keys() - self._last_seen.keys()),
        )

    def _is_live(self, member: str) -> bool:
        """Clears away a dead member's files."""
        try:
            descriptor = os.open(self.folder / f"{member}.lock", os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return False
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        finally:
            os.close(descriptor)
        _remove_files(self.folder, member)
        return False

    def _read_entry(self, member: str) -> Entry | None:
        try:
            values = json.loads(_read_bytes(self.folder / f"{member}.json"))
            known = {field.name: values[field.name] for field in fields(Entry)}
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return None
        for field in fields(Entry):
            value = known[field.name]
            if type(value) is not field.type and (field.type, type(value)) != (float, int):
                return None
            if not isinstance(value, str) and not 0 <= value < math.inf:
                return None
        return replace(Entry(**known), id=member)


class Membership:
    """One member's own two files."""

    def __init__(self, ledger: Ledger) -> None:
        self.id = uuid.uuid4().hex
        self._folder = ledger.folder
        self._lock: int | None = None

    def write(self, entry: Entry) -> None:
        """Also mends files that were damaged or removed. Raises OSError if the folder cannot be written."""
        data = json.dumps({"version": FORMAT_VERSION, **asdict(replace(entry, id=self.id))}).encode()
        path, draft = self._folder / f"{self.id}.json", self._folder / f"{self.id}.new"
        with contextlib.suppress(OSError):
            if self._holds_lock() and _read_bytes(path) == data:
                return
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft.write_bytes(data)
        draft.replace(path)
        if not self._holds_lock():
            # Locked before it gets its name, or a reader could take this member for dead.
            self.abandon()
            self._lock = os.open(draft, os.O_CREAT | os.O_RDWR, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.replace(self._folder / f"{self.id}.lock")

    def abandon(self) -> None:
        """What the end of the process does."""
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def leave(self) -> None:
        _remove_files(self._folder, self.id)
        self.abandon()

    def _holds_lock(self) -> bool:
        try:
            named = os.stat(self._folder / f"{self.id}.lock")
        except OSError:
            return False
        return self._lock is not None and os.path.samestat(named, os.fstat(self._lock))


def _read_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_MAX_ENTRY_BYTES)


def _remove_files(folder: Path, member: str) -> None:
    for suffix in ("json", "new", "lock"):
        with contextlib.suppress(OSError):
            (folder / f"{member}.{suffix}").unlink()
