"""Downloads from the mock hub, and what goes wrong with them."""

import hashlib
import shutil
from types import SimpleNamespace

import filelock
import huggingface_hub as hf
import pytest

from mlxserve.catalog import snapshot, transfer
from mlxserve.catalog.cache import repo_cache
from mlxserve.catalog.locate import locate
from mlxserve.core.errors import UserError
from mlxserve.core.units import MIB
from tests.catalog.support import WEIGHTS, add_repo, find, write
from tests.mock_hub import Fault

MODEL, FILE = "maker/m:Q4_K_M", "m-Q4_K_M.gguf"
DIGEST = hashlib.sha256(WEIGHTS).hexdigest()


@pytest.fixture(autouse=True)
def cache(hub, tmp_path):
    split = {f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf": bytes([part]) * 999 for part in (1, 2)}
    add_repo(hub, tmp_path, {FILE: WEIGHTS, "mmproj-Q8_0.gguf": b"eyes", "config.json": b"{}", **split})
    return repo_cache("maker/m")


def starts(hub):
    return [each.start for each in hub.transfers]


def test_only_the_named_quantisation_comes_from_one_commit(hub):
    progress = []
    first = locate("maker/m:q8_0", progress.append)
    assert hub.downloads == [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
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
    scan = hf.scan_cache_dir()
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
        ([Fault(cut_after_bytes=1000), Fault(ignore_range=True)], [0, 0]),
        ([Fault(cut_after_bytes=1000, stall=True)], [0, 1000]),
    ],
)
def test_a_poor_connection_is_ridden_out(hub, monkeypatch, faults, expected_starts):
    if faults[0].stall:
        monkeypatch.setattr(transfer, "_TIMEOUT_SECONDS", 1)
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
        ([Fault(status=403)], "answered 403"),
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
    assert not [path for path in cache.folder.rglob("*") if not path.is_dir()]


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


def test_a_stalled_neighbour_is_not_waited_for_for_ever(cache, monkeypatch):
    monkeypatch.setattr(snapshot, "_LOCK_PATIENCE_SECONDS", 0)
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
        (MODEL, {"info": {"gguf": {"architecture": "gemma3"}}}, "'gemma3' is not supported"),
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
