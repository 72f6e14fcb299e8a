import errno
import os
import re
from pathlib import Path

import pytest

from mlxserve.checkpoint import stamp
from mlxserve.checkpoint.stamp import stamp_files

READ = [
    "config.json",
    "model.safetensors",
    "tokenizer.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "1_Pooling/config.json",
]


def write(path, text="old"):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize("name", READ)
def test_a_file_that_appears_or_is_replaced_with_its_size_and_time_kept_is_seen(tmp_path, name):
    empty = stamp_files([tmp_path])
    times = write(tmp_path / name).stat()
    before = stamp_files([tmp_path])
    os.utime(write(tmp_path / "new", "new"), ns=(times.st_atime_ns, times.st_mtime_ns))
    (tmp_path / "new").replace(tmp_path / name)
    assert len({empty, before, stamp_files([tmp_path])}) == 3


@pytest.mark.parametrize("size", [3, 1 << 20])
def test_a_file_that_is_overwritten_with_its_time_kept_is_seen_and_a_new_mode_is_not(tmp_path, size):
    path = write(tmp_path / "model.safetensors", "a" * size)
    times, before = path.stat(), stamp_files([tmp_path])
    path.chmod(0o600)
    assert stamp_files([tmp_path]) == before
    os.utime(write(path, "a" * (size // 2) + "b" * (size - size // 2)), ns=(0, times.st_mtime_ns))
    assert stamp_files([tmp_path]) != before


def test_every_json_file_that_the_readers_name_counts(tmp_path):
    sources = Path(stamp.__file__).parent.rglob("*.py")
    names = {name for path in sources for name in re.findall(r'"(\w[\w.]*\.json)"', path.read_text())}
    paths = {str(write(tmp_path / name)) for name in names}
    assert {path for path, *_ in stamp_files([tmp_path])} == paths


def test_files_that_are_never_read_do_not_count(tmp_path):
    write(tmp_path / "config.json")
    before = stamp_files([tmp_path])
    for name in ("README.md", "notes.json", ".DS_Store", "._config.json", ".cache/config.json"):
        write(tmp_path / name)
    assert stamp_files([tmp_path]) == before


def test_a_later_part_of_a_gguf_counts_through_its_link_and_a_neighbour_does_not(tmp_path):
    first, blob = write(tmp_path / "m-00001-of-00002.gguf"), write(tmp_path / "blob")
    (tmp_path / "m-00002-of-00002.gguf").symlink_to(blob)
    before = stamp_files([first])
    write(tmp_path / "other.gguf")
    assert stamp_files([first]) == before
    write(blob, "longer")
    assert stamp_files([first]) != before


def test_a_lack_of_descriptors_neither_feigns_a_change_nor_hides_one(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EMFILE, "Too many open files")

    write(tmp_path / "config.json")
    before = stamp_files([tmp_path])
    monkeypatch.setattr(Path, "iterdir", refuse)
    monkeypatch.setattr(stamp, "_checksum", refuse)
    assert stamp_files([tmp_path], before) == before
    write(tmp_path / "config.json", "longer")
    assert stamp_files([tmp_path], before) != before
