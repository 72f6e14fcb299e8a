"""What is kept in the state folder and in logs, and for how long."""

import logging
import os
import plistlib
import stat
import time
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest

from mlxserve import system
from mlxserve import system as backups
from mlxserve.cli.chat.keyboard import PrivateHistory
from mlxserve.core.errors import UserError
from mlxserve.core.kv_cache.disk.files import PageFiles
from mlxserve.core.kv_cache.disk.space import Space
from mlxserve.core.units import MIB
from mlxserve.launcher import logs, retention
from tests.waiting import wait_for

DAY_NS = 24 * 3600 * 10**9
SIGNATURE = "Signature: 8a477f597d28d172789f06886806bc55"


def key(name):
    return name.encode().ljust(16)


def cached(home, model, **days_unused):
    files = PageFiles(home / "kv", key(model).hex(), model)
    for name, days in days_unused.items():
        files.write(key(name), [b"page"], time.time_ns() - int(days * DAY_NS))
    return files


@pytest.mark.parametrize("sweep", [retention.sweep, lambda home: Space(home / "kv", MIB).make_room(1)])
def test_prompts_of_any_model_expire_after_fourteen_unused_days(tmp_path, sweep):
    served = cached(tmp_path, "served", old=14.1, recent=13.9, used=30, misdated=-400)
    gone = cached(tmp_path, "gone", old=15)
    served.touch(key("used"), time.time_ns())
    sweep(tmp_path)
    assert [name for name in ("old", "recent", "used", "misdated") if served.has(key(name))] == [
        "recent",
        "used",
    ]
    assert not gone.has(key("old"))


def test_a_cache_that_is_linked_beside_other_files_touches_none_of_them(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    (tmp_path / "kv").symlink_to(disk)
    files, own = cached(tmp_path, "m", old=15), f"v1/{key('m').hex()}"
    names = [
        "a.jpg",
        "v1/photos/a.jpg",
        "v1/work/src/main.py",
        f"{own}/notes.txt",
        f"linked/{key('k').hex()}",
    ]
    for path in (disk / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    (disk / "v1" / key("link").hex()).symlink_to(disk / "linked")
    (disk / "CACHEDIR.TAG").unlink()
    for _ in range(2):
        for path in disk.rglob("*"):
            os.utime(path, (0, 0))
        retention.sweep(tmp_path)
    assert not files.has(key("old"))
    assert [(disk / name).read_text() for name in names] == ["mine"] * len(names)
    assert list(disk.rglob("CACHEDIR.TAG")) == [disk / "v1" / "CACHEDIR.TAG"]


def test_a_server_goes_on_sweeping(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "_SWEEP_SECONDS", 0.01)
    with retention.sweeping(tmp_path):
        for _ in range(2):
            files = cached(tmp_path, "m", old=15)
            wait_for(lambda files=files: not files.has(key("old")), "the sweep")


@pytest.mark.parametrize("macos", [None, 26])
def test_backups_skip_a_new_cache_and_one_of_the_first_release(tmp_path, monkeypatch, macos):
    marks = {}

    def setxattr(path, name, value, size, position, options):
        marks[os.fsdecode(path)] = (name.decode(), plistlib.loads(value[: size.value]))

    monkeypatch.setattr(system, "macos_version", lambda: macos)
    monkeypatch.setattr(backups.ctypes, "CDLL", lambda name: SimpleNamespace(setxattr=setxattr))
    cached(tmp_path, "m", page=0)
    tag = tmp_path / "kv/CACHEDIR.TAG"
    assert tag.read_text().startswith(SIGNATURE)
    tag.unlink()
    retention.sweep(tmp_path)
    assert tag.read_text().startswith(SIGNATURE)
    PrivateHistory(tmp_path).store_string("hi")
    mark = ("com.apple.metadata:com_apple_backup_excludeItem", "com.apple.backupd")
    assert marks == {str(tmp_path / name): mark for name in ("kv", "chat_history") if macos}


@pytest.mark.parametrize("sweep", [retention.sweep, PrivateHistory])
def test_what_was_typed_long_ago_leaves_the_history(tmp_path, sweep):
    history, path = PrivateHistory(tmp_path), tmp_path / "chat_history"
    path.write_text(f"\n# {datetime.now() - timedelta(15)}\n+old secret\n+\n+# its end\n")
    history.store_string(recent := "new\n# 2001-01-01 00:00:00\nlines")
    sweep(tmp_path)
    assert "secret" not in path.read_text()
    assert list(history.load_history_strings()) == [recent]


@pytest.mark.parametrize("name", ["notes", "notes.1"])
def test_a_log_is_refused_where_rotation_would_delete_another_file(tmp_path, name):
    (tmp_path / name).write_text("My notes")
    with pytest.raises(UserError, match=f"{name} exists and is not a log"):
        logs.check_log_file(tmp_path / "notes")


def test_a_log_is_private_and_bounded_and_spares_a_file_that_appears_later(tmp_path, monkeypatch):
    def write(count):
        for _ in range(count):
            handlers[0].emit(logging.makeLogRecord({"msg": "A line.", "levelno": logging.INFO}))
        handlers[0].wait_until_written()

    handlers, path, old = [], tmp_path / "log", tmp_path / "log.1"
    monkeypatch.setattr(logs, "_LOG_FILE_BYTES", 200)
    monkeypatch.setattr(logs, "_install", handlers.append)
    monkeypatch.setattr(logging, "raiseExceptions", True)
    assert logs.log_to_file(path)
    handlers[0].setFormatter(logs._Formatter())
    write(20)
    logs.check_log_file(path)
    assert {stat.S_IMODE(each.stat().st_mode) for each in (path, old)} == {0o600}
    old.write_text("My notes")
    write(20)
    handlers[0].close()
    assert old.read_text() == "My notes"
    assert 0 < path.stat().st_size <= 200
    assert path.read_text().count("A line.") > 1
