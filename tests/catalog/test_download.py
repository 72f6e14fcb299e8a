"""Downloads from the mock hub, and what goes wrong with them."""

import hashlib
import shutil
import sys
import threading
from types import SimpleNamespace

import filelock
import huggingface_hub as hf
import pytest

from mlxserve.catalog import snapshot, transfer
from mlxserve.catalog import snapshot as disk_space
from mlxserve.catalog.cache import repo_cache
from mlxserve.catalog.locate import locate
from mlxserve.core.errors import UserError
from mlxserve.core.units import MIB
from mlxserve.core.wire import Progress
from mlxserve.power import StayAwake
from tests.catalog.support import WEIGHTS, add_repo, find, write
from tests.mock_hub import Fault
from tests.waiting import wait_for

MODEL, FILE = "maker/m:Q4_K_M", "m-Q4_K_M.gguf"
DIGEST = hashlib.sha256(WEIGHTS).hexdigest()


@pytest.fixture(autouse=True)
def cache(hub, tmp_path, unchecked):
    split = {f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf": bytes([part]) * 999 for part in (1, 2)}
    add_repo(hub, tmp_path, {FILE: WEIGHTS, "config.json": b"{}", **split})
    return repo_cache("maker/m")


def starts(hub):
    return [each.start for each in hub.transfers]


def test_only_the_named_quantisation_comes_from_one_commit(hub):
    progress = []
    first = locate("maker/m:q8_0", progress.append)
    assert sorted(hub.downloads) == [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    assert {each.revision for each in hub.transfers} == {hub.commit}
    assert [path.read_bytes()[0] for path in sorted(first.parent.iterdir())] == [1, 2]
    assert (progress[-1].done_bytes, progress[-1].total_bytes) == (1998, 1998)


def test_the_token_stays_with_the_hub(hub):
    find(MODEL)
    assert ("hub", "Bearer hf_mock") in hub.tokens
    assert {token for role, token in hub.tokens if role == "storage"} == {None}


def test_the_library_reads_our_cache(hub, tiny_qwen3):
    hub.repos["maker/tiny"] = tiny_qwen3
    folder, file = find("maker/tiny"), find(MODEL)
    assert hf.snapshot_download("maker/tiny", local_files_only=True) == str(folder)
    assert hf.hf_hub_download("maker/m", FILE, local_files_only=True) == str(file)
    assert file.resolve().name == DIGEST
    scan = hf.scan_cache_dir(hf.constants.HF_HUB_CACHE)
    assert ({repo.repo_id for repo in scan.repos}, scan.warnings) == ({"maker/m", "maker/tiny"}, [])


def test_a_gguf_repository_without_a_tag_says_what_it_takes(hub, caplog):
    caplog.set_level("INFO", "mlxserve")
    assert find("https://huggingface.co/maker/m").name == FILE
    assert "taking maker/m:Q4_K_M. The others are Q8_0" in caplog.text


def test_cached_models_need_no_hub_even_after_main_has_moved(hub, monkeypatch):
    old = find(MODEL)
    hub.commit = "d" * 40
    new = find("maker/m:Q8_0")
    hub.tokens.clear()
    assert [find(name) for name in (MODEL, "MAKER/m:q8_0", "maker/m")] == [old, new, old]
    assert not hub.tokens
    monkeypatch.setattr(hf.constants, "HF_HUB_OFFLINE", True)
    assert find(MODEL, refresh=True) == old
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        find("maker/m:Q2_K")


def test_another_branch_is_not_taken_for_main(hub, cache):
    write(cache.snapshot("e" * 40) / FILE, b"an early checkpoint")
    write(cache.folder / "refs" / "step-1000", b"e" * 40)
    assert find(MODEL).read_bytes() == WEIGHTS


def test_a_refresh_reuses_what_is_unchanged_and_mends_what_is_damaged(hub):
    find(MODEL)
    hub.commit = "d" * 40
    path = find(MODEL, refresh=True)
    assert (path.parent.name, hub.downloads) == (hub.commit, [FILE])
    path.write_bytes(WEIGHTS[::-1])
    assert find(MODEL, refresh=True).read_bytes() == WEIGHTS


def test_an_edited_config_is_used_and_a_refresh_keeps_a_copy(hub, tiny_qwen3):
    hub.repos["maker/tiny"] = tiny_qwen3
    config = find("maker/tiny") / "config.json"
    config.write_text(edited := config.read_text().replace("2048", "4096"))
    assert (find("maker/tiny") / "config.json").read_text() == edited
    find("maker/tiny", refresh=True)
    assert config.read_text() == (tiny_qwen3 / "config.json").read_text() != edited
    assert config.with_name("config.json.bak").read_text() == edited


@pytest.mark.parametrize(
    ("faults", "expected_starts"),
    [
        ([Fault(cut_after_bytes=1000)] * 4, [0, 1000, 2000, 3000, 4000]),
        ([Fault(cut_after_bytes=1000), Fault(status=503), Fault(status=429)], [0, 1000]),
        ([Fault(cut_after_bytes=1000), Fault(status=403), Fault(status=403)], [0, 1000]),
        ([Fault(cut_after_bytes=1000), Fault(ignore_range=True)], [0, 0]),
        ([Fault(cut_after_bytes=1000, stall=True)], [0, 1000]),
    ],
)
def test_a_poor_connection_is_ridden_out(hub, monkeypatch, faults, expected_starts):
    if faults[0].stall:
        monkeypatch.setattr(transfer, "TIMEOUT_SECONDS", 1)
    hub.faults += faults
    assert find(MODEL).read_bytes() == WEIGHTS
    assert starts(hub) == expected_starts


def test_a_large_file_comes_in_several_requests(hub, monkeypatch):
    monkeypatch.setattr(transfer, "_REQUEST_BYTES", 90_000)
    assert find(MODEL).read_bytes() == WEIGHTS
    assert starts(hub) == [0, 90_000, 180_000]


@pytest.mark.parametrize(
    ("faults", "words"),
    [
        ([Fault(cut_after_bytes=0)] * 3, r"stopped at 1 KiB of 195 KiB \(connection lost\)"),
        ([Fault(cut_after_bytes=1024, ignore_range=True)] * 3, "stopped at 1 KiB"),
        ([Fault(html=True)], "an HTML page"),
        ([Fault(status=403)] * 3, r"stopped at 1 KiB .*answered 403"),
        ([Fault(status=404)], "answered 404"),
    ],
)
def test_a_failed_download_is_explained_and_the_next_resumes_it(hub, faults, words):
    hub.faults += [Fault(cut_after_bytes=1024), *faults]
    with pytest.raises(UserError, match=words):
        find(MODEL)
    assert find(MODEL).read_bytes() == WEIGHTS
    assert starts(hub)[-1] == 1024


def test_a_file_with_the_wrong_checksum_never_enters_the_cache(hub, cache):
    hub.faults.append(Fault(corrupt=True))
    with pytest.raises(UserError, match="checksum"):
        find(MODEL)
    assert [path.name for path in cache.folder.rglob("*") if not path.is_dir()] == ["main"]


@pytest.mark.parametrize("kept", [bytes(1000), WEIGHTS + b"more"], ids=["wrong", "too long"])
def test_a_damaged_part_from_before_is_started_again(cache, kept):
    write(cache.partial(DIGEST), kept)
    assert find(MODEL).read_bytes() == WEIGHTS


def test_disk_space_is_checked_first_and_counts_what_is_kept(hub, cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=64 * MIB + 100_000))
    with pytest.raises(UserError, match=r"of disk, and .* free\. Make room"):
        find(MODEL)
    assert not hub.downloads
    write(cache.partial(DIGEST), WEIGHTS[:150_000])
    assert find(MODEL).read_bytes() == WEIGHTS


def test_a_macs_purgeable_space_counts_as_free(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=MIB))
    monkeypatch.setattr(disk_space, "macos_version", lambda: 26)
    monkeypatch.setattr(disk_space, "_CORE_FOUNDATION", "/absent")
    with pytest.raises(UserError, match="has 1 MiB free"):
        find(MODEL)
    monkeypatch.setattr(disk_space, "_important_usage_bytes", lambda folder: 100 * MIB)
    assert find(MODEL).read_bytes() == WEIGHTS


@pytest.mark.skipif(sys.platform != "darwin", reason="asks macOS")
def test_macos_says_how_much_it_can_free(tmp_path):
    assert 0 < disk_space._important_usage_bytes(tmp_path) <= shutil.disk_usage(tmp_path).total


def test_the_mac_stays_awake_for_a_download_and_no_longer(hub, monkeypatch):
    events = []
    monkeypatch.setattr(StayAwake, "hold", lambda self: events.append(("hold", hub.downloads)))
    monkeypatch.setattr(StayAwake, "release", lambda self: events.append(("release", hub.downloads)))
    assert find(MODEL) == find(MODEL)
    assert events == [("hold", []), ("release", [FILE])]


@pytest.fixture
def parts(hub, tmp_path):
    """Six parts of one model, which is two more than are fetched at once."""
    files = {f"m-Q6_K-0000{part}-of-00006.gguf": WEIGHTS + bytes([part]) for part in range(1, 7)}
    add_repo(hub, tmp_path, files)
    return files


def download_threads():
    return [thread for thread in threading.enumerate() if thread.name == "download"]


def test_parts_come_side_by_side_and_progress_is_their_sum(hub, cache, parts):
    write(cache.partial(hashlib.sha256(parts[max(parts)]).hexdigest()), WEIGHTS[:500])
    hub.faults += [Fault(cut_after_bytes=1000, stall=True)] * 4
    total_bytes, reports = sum(map(len, parts.values())), []

    def report(progress):
        assert threading.current_thread() is threading.main_thread()
        reports.append(progress.done_bytes)
        if progress == Progress("Downloading", 4 * 1000 + 500, total_bytes):
            hub.release.set()

    folder = locate("maker/m:Q6_K", report).parent
    assert hub.release.is_set()
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == parts
    assert (sorted(reports), reports[-1]) == (reports, total_bytes)
    assert sorted(starts(hub)) == [0, 0, 0, 0, 0, 500]


def test_ctrl_c_does_not_wait_for_silent_connections_and_each_part_resumes(hub, parts):
    hub.faults += [Fault(cut_after_bytes=1000, stall=True)] * 4

    def interrupt(progress):
        if progress.done_bytes == 4 * 1000:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        locate("maker/m:Q6_K", interrupt)
    assert [thread.daemon for thread in download_threads()] == [True] * 4
    hub.release.set()
    wait_for(lambda: not download_threads(), "the threads to end")
    assert len(hub.transfers) == 4
    assert {path.name: path.read_bytes() for path in find("maker/m:Q6_K").parent.iterdir()} == parts
    assert sorted(each.name for each in hub.transfers if each.start == 0) == sorted(parts)


def test_a_failure_in_one_part_ends_the_others(hub, parts):
    first, *others = parts
    hub.faults += [Fault(name, status=429, headers={"Retry-After": 500}) for name in others]
    hub.faults.append(Fault(first, status=404))
    with pytest.raises(UserError, match="answered 404"):
        find("maker/m:Q6_K")
    wait_for(lambda: not download_threads(), "the threads to end")
    assert not hub.downloads
    assert {fault.name for fault in hub.faults} >= set(others[3:])


def test_a_cached_stand_in_needs_no_hub_and_hides_no_exact_quantisation(hub, tmp_path):
    add_repo(hub, tmp_path, {"m-UD-Q4_K_M.gguf": b"dynamic", "m-UD-Q5_K_M.gguf": b"five"})
    assert find("maker/m:UD-Q4_K_M").read_bytes() == b"dynamic"
    assert find(MODEL).read_bytes() == WEIGHTS
    assert find("maker/m:Q5_K_M").read_bytes() == b"five"
    hub.tokens.clear()
    assert find("maker/m:q5_k_m").read_bytes() == b"five"
    assert not hub.tokens


def test_a_stalled_neighbour_is_not_waited_for_for_ever(cache, monkeypatch):
    monkeypatch.setattr(snapshot, "_LOCK_TIMEOUT_SECONDS", 0)
    with filelock.FileLock(write(cache.lock(DIGEST), b"")), pytest.raises(UserError, match="has stalled"):
        find(MODEL)


def test_a_disk_without_links(monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    monkeypatch.setattr("pathlib.Path.symlink_to", refuse)
    assert find(MODEL).read_bytes() == WEIGHTS


@pytest.mark.parametrize(
    ("model", "changes", "words"),
    [
        (MODEL, {"gated": ["maker/m"]}, "is gated"),
        ("maker/n:Q4_K_M", {}, "spelling"),
        ("maker/m:Q5_K_M", {}, r"Q8_0 \(2 KiB\), Q4_K_M \(195 KiB\)"),
        (MODEL, {"commit": "../elsewhere"}, "not a Hugging Face listing"),
        (MODEL, {"renamed": {FILE: f"../{FILE}"}}, "not a Hugging Face listing"),
        (MODEL, {"renamed": {FILE: "m-Q4_K_M-00001-of-00002.gguf"}}, "has no m-Q4_K_M-00002-of-00002"),
    ],
)
def test_refusals_come_before_any_download(hub, model, changes, words):
    vars(hub).update(changes)
    with pytest.raises(UserError, match=words):
        find(model)
    assert not hub.downloads
