"""Records who holds how much of the memory budget, in files that every process of the user can read.

Each member writes only its own entry, `ID.json`, and keeps `ID.lock` locked while it lives. The system
drops that lock when a process dies, which is how its share returns at once. Nothing is ever locked for
all, so no process can hold up another by stopping at a bad moment.
"""

import contextlib
import errno
import fcntl
import json
import math
import os
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

from mlxserve.core.files import atomic_write

FORMAT_VERSION = 1
_MAX_ENTRY_BYTES = 1 << 16
OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
# Entries that release 0.1.0 wrote lack these.
_ADDED_FIELDS = (
    "limit_is_devices",
    "server_limit_bytes",
    "reserved_bytes",
    "least_pool_bytes",
    "lendable_bytes",
    "wants_reservation",
    "model_path",
)


@dataclass(frozen=True)
class Entry:
    """What one process holds and needs. Later versions may add fields, but must keep the meaning of these."""

    id: str = ""
    pid: int = 0
    server_pid: int = 0
    name: str = ""
    """A model's name, or the URL of a server's front process."""
    is_engine: bool = False
    limit_bytes: int = 0
    """What this member's device and --memory-limit allow for all; 0 for no opinion."""

    fixed_bytes: int = 0
    """Held, and not given back on demand: the process itself, weights, scratch and reservations."""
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

    limit_is_devices: bool = False
    """Whether `limit_bytes` is the device's own, which no flag has lowered."""
    server_limit_bytes: int = 0
    """What --gpu-memory-utilization allows for the members with this `server_pid`; 0 for no opinion."""
    reserved_bytes: int = 0
    """The part of `fixed_bytes` that goes back when requests end or caches are dropped."""
    least_pool_bytes: int = 0
    """The pool that an ordinary request needs, which no reservation may take."""
    lendable_bytes: int = 0
    """The part of `promised_bytes` that no reply needs yet. Reservations may borrow it, and loads may not."""
    wants_reservation: bool = False
    """Whether what it wants beyond `fixed_bytes` is a reservation, and not a load."""
    model_path: str = ""
    """Where an engine's model is, which `rm` must leave alone."""

    @property
    def committed_bytes(self) -> int:
        """The part of its promise that a reply needs now, or within its next tokens."""
        return self.promised_bytes - self.lendable_bytes

    @property
    def held_bytes(self) -> int:
        return self.fixed_bytes + self.pool_bytes


@dataclass(frozen=True)
class LedgerState:
    """The entries of the live members, as they were read at one moment."""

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

    def of_server(self, server_pid: int) -> "LedgerState | None":
        """Return a server's members as if they were alone under its own limit, or None if it has none."""
        members = [entry for entry in self.entries if entry.server_pid == server_pid]
        if not any(entry.server_limit_bytes for entry in members):
            return None
        return replace(self, entries=tuple(replace(e, limit_bytes=e.server_limit_bytes) for e in members))

    def budgets_of(self, member: Entry) -> "list[LedgerState]":
        """Return each budget that binds a member: the one that all share, and then its server's own."""
        return [self, own] if (own := self.of_server(member.server_pid)) else [self]


class Ledger:
    """Reads the entries of all live members."""

    def __init__(
        self,
        home: Path,
        is_stopped: Callable[[int], bool] = lambda pid: False,
        private_folder: Path | None = None,
    ) -> None:
        """A server's processes write to `private_folder` while they cannot write under `home`."""
        self.folder = home / "ledger"
        self.private_folder = private_folder
        self._is_stopped = is_stopped
        self._last_seen: dict[str, Entry] = {}

    def read(self) -> LedgerState:
        live: dict[str, Entry | None] = {}
        try:
            # The private entry comes first, since the shared one is then out of date.
            for folder in filter(None, (self.private_folder, self.folder)):
                for member in _live_members(folder):
                    live[member] = live.get(member) or self._read_entry(folder, member)
        except OSError:  # no file descriptor is left, which says nothing about the others
            live = dict.fromkeys(self._last_seen)
        self._last_seen = {
            member: entry for member in live if (entry := live[member] or self._last_seen.get(member))
        }
        return LedgerState(
            entries=tuple(self._last_seen.values()),
            stopped=frozenset(
                member for member, entry in self._last_seen.items() if self._is_stopped(entry.pid)
            ),
            unreadable=frozenset(live.keys() - self._last_seen.keys()),
        )

    def _read_entry(self, folder: Path, member: str) -> Entry | None:
        try:
            values = {name: getattr(Entry, name) for name in _ADDED_FIELDS}
            values |= json.loads(_read_bytes(folder / f"{member}.json"))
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


def _live_members(folder: Path) -> list[str]:
    """List the members that hold their lock. Raises OSError only if no file descriptor is left."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        if error.errno in OUT_OF_DESCRIPTORS:
            raise
        return []
    members = (name.removesuffix(".lock") for name in names if name.endswith(".lock"))
    return [member for member in members if _is_live(folder, member)]


def _is_live(folder: Path, member: str) -> bool:
    """Return whether a member holds its lock, and remove its files if it does not."""
    try:
        descriptor = os.open(folder / f"{member}.lock", os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        if error.errno in OUT_OF_DESCRIPTORS:
            raise
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    _remove_files(folder, member)
    return False


class Membership:
    """One member's own files, in the shared folder or else in its server's private one."""

    def __init__(self, ledger: Ledger) -> None:
        self.id = uuid.uuid4().hex
        self._shared = _Files(ledger.folder, self.id)
        self._private = _Files(ledger.private_folder, self.id) if ledger.private_folder else None

    def write(self, entry: Entry) -> None:
        """Publish the entry. Raises OSError if other servers cannot see it, though its own server may."""
        data = json.dumps({"version": FORMAT_VERSION, **asdict(replace(entry, id=self.id))}).encode()
        try:
            self._shared.write(data)
        except OSError:
            if self._private:
                with contextlib.suppress(OSError):
                    self._private.write(data)
            raise
        if self._private and self._private.is_open:
            self._private.leave()

    def abandon(self) -> None:
        """Drop the locks, as the end of the process does."""
        for files in filter(None, (self._shared, self._private)):
            files.abandon()

    def leave(self) -> None:
        for files in filter(None, (self._shared, self._private)):
            files.leave()


class _Files:
    """A member's entry and lock in one folder."""

    def __init__(self, folder: Path, member: str) -> None:
        self.id = member
        self._folder = folder
        self._lock: int | None = None

    @property
    def is_open(self) -> bool:
        return self._lock is not None

    def write(self, data: bytes) -> None:
        """Write the entry, and restore damaged or removed files. Raises OSError if that is impossible."""
        path, draft = self._folder / f"{self.id}.json", self._folder / f"{self.id}.new"
        with contextlib.suppress(OSError):
            if self._holds_lock() and _read_bytes(path) == data:
                return
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_write(path, draft) as file:
            file.write(data)
        if not self._holds_lock():
            # Locked before it gets its name, or a reader could take this member for dead.
            self.abandon()
            self._lock = os.open(draft, os.O_CREAT | os.O_RDWR, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.replace(self._folder / f"{self.id}.lock")

    def abandon(self) -> None:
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
