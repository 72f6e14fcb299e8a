import errno
import fcntl
import os
import shutil
from pathlib import Path

import pytest

from mlxserve.core.errors import UserError
from mlxserve.core.files import atomic_write
from mlxserve.core.memory.ledger import Entry, Ledger
from mlxserve.core.memory.tenant import Tenant
from mlxserve.core.units import GIB, MIB


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now

    def pause(self):
        self.now += 0.1


def join(home, name, limit_bytes=GIB, clock=None):
    return Tenant(Ledger(home), Entry(name=name, limit_bytes=limit_bytes), clock or Clock())


def test_version_1_keeps_opening(tmp_path):
    (tmp_path / "ledger").mkdir()
    shutil.copy(Path(__file__).with_name("ledger_v1.json"), tmp_path / "ledger/a.json")
    with (tmp_path / "ledger/a.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        [entry] = Ledger(tmp_path).read().entries
    assert entry == Entry("a", 12, 11, "qwen3:30b", True, 9000, 100, 20, 100, 5, 40, 10, 1798190000.5, True)
    assert Ledger(tmp_path).read().entries == ()
    assert not any((tmp_path / "ledger").iterdir())


def test_the_lowest_live_limit_applies(tmp_path):
    roomy, tight, _ = join(tmp_path, "roomy", 8 * GIB), join(tmp_path, "tight"), join(tmp_path, "front", 0)
    assert not roomy.hold_fixed(2 * GIB)
    tight.membership.abandon()
    assert roomy.hold_fixed(2 * GIB)


def test_of_two_claims_to_the_same_bytes_at_most_one_stands(tmp_path):
    first, second = join(tmp_path, "first"), join(tmp_path, "second")
    write = first.membership.write

    def write_just_after_the_rival(entry):
        if entry.pool_bytes:
            assert second.grow_pool(600, 600, MIB) == 600 * MIB
        write(entry)

    first.membership.write = write_just_after_the_rival
    assert first.grow_pool(600, 600, MIB) == 0
    assert Ledger(tmp_path).read().used_bytes == 600 * MIB


def test_an_entry_that_stays_unreadable_blocks_for_seconds_only(tmp_path):
    clock, silent = Clock(), join(tmp_path, "silent")
    (tmp_path / f"ledger/{silent.entry.id}.json").write_text("{")
    join(tmp_path, "new", clock=clock).wait_for_fixed(MIB, 0, 60, clock.pause)
    assert 2.9 < clock.now - 1000 < 3.5


def test_a_load_with_no_hope_is_refused_with_who_holds_what(tmp_path):
    clock, resident = Clock(), join(tmp_path, "resident")
    assert resident.hold_fixed(700 * MIB)
    with pytest.raises(UserError, match=r"needs 401 MiB.*resident \(pid 0\) holds 700 MiB.*--quantize"):
        join(tmp_path, "new", clock=clock).wait_for_fixed(400 * MIB, MIB, 60, clock.pause)
    assert clock.now < 1004


def test_a_load_does_not_wait_for_ever_on_a_neighbour_that_never_shrinks(tmp_path, caplog):
    caplog.set_level("INFO")
    clock, hoarder = Clock(), join(tmp_path, "hoarder")
    hoarder.grow_pool(900, 900, MIB)
    with pytest.raises(UserError, match="did not come free in time"):
        join(tmp_path, "new", clock=clock).wait_for_fixed(400 * MIB, MIB, 20, clock.pause)
    assert caplog.text.count("is waiting for it") == 1


def test_a_folder_that_cannot_be_written_costs_only_the_sharing(tmp_path, caplog):
    (tmp_path / "file").touch()
    tenant = join(tmp_path / "file", "alone")
    assert tenant.hold_fixed(500 * MIB)
    assert not tenant.hold_fixed(GIB)
    assert caplog.text.count("MLXSERVE_HOME") == 1


@pytest.mark.parametrize("at_first", [True, False])
def test_a_servers_processes_see_each_other_while_the_ledger_cannot_be_written(
    tmp_path, monkeypatch, at_first
):
    home, private = tmp_path / "home", tmp_path / "private"

    def outside_home(path, temporary):
        if path.is_relative_to(home):
            raise OSError(errno.EROFS, "Read-only file system")
        return atomic_write(path, temporary)

    if at_first:
        monkeypatch.setattr("mlxserve.core.memory.ledger.atomic_write", outside_home)
    first, second = (Tenant(Ledger(home, private_folder=private), Entry(limit_bytes=GIB)) for _ in range(2))
    assert private.exists() == at_first
    monkeypatch.setattr("mlxserve.core.memory.ledger.atomic_write", outside_home)
    assert first.hold_fixed(600 * MIB)
    assert not second.hold_fixed(600 * MIB)

    monkeypatch.undo()
    first.update()
    second.update()
    assert Ledger(home).read().used_bytes == 600 * MIB
    assert not any(private.iterdir())


def test_with_no_file_descriptor_left_the_others_are_not_taken_for_dead(tmp_path, monkeypatch):
    first, second = join(tmp_path, "first"), join(tmp_path, "second")
    assert first.hold_fixed(600 * MIB)
    second.update()

    def fail(*arguments):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", fail)
        assert not second.hold_fixed(600 * MIB)


@pytest.mark.parametrize(
    ("front", "engine", "source"),
    [
        ({"limit_bytes": GIB}, {"limit_bytes": GIB}, "set by --memory-limit of http://trial (pid 7)"),
        ({}, {"limit_bytes": GIB, "limit_is_devices": True}, "the device's own"),
        (
            {},
            {"limit_bytes": GIB},
            "that of http://trial (pid 7): its device's, or its --gpu-memory-utilization",
        ),
    ],
    ids=["a flag", "the device", "an engine of release 0.1.0"],
)
def test_a_refusal_names_who_set_the_limit(tmp_path, front, engine, source):
    members = [
        Tenant(Ledger(tmp_path), Entry(pid=7, server_pid=7, name="http://trial", **front)),
        Tenant(Ledger(tmp_path), Entry(pid=8, server_pid=7, is_engine=True, **engine)),
    ]
    assert join(tmp_path, "other", 8 * GIB).holdings().endswith(f"That limit is {source}.")
    for member in members:
        member.leave()
