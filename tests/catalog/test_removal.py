import pytest

from mlxserve.catalog.cache import repo_cache
from mlxserve.catalog.listing import local_models
from mlxserve.catalog.locate import find_downloaded
from mlxserve.catalog.removal import delete_model
from tests.catalog.support import add_repo, find, write


@pytest.fixture
def cache(hub, tmp_path, unchecked):
    add_repo(hub, tmp_path, {"m-Q4_K_M.gguf": b"small", "m-Q8_0.gguf": b"large"})
    find("maker/m:Q4_K_M")
    return repo_cache("maker/m")


def blobs(cache):
    return {path.read_bytes() for path in (cache.folder / "blobs").iterdir()}


def test_a_blob_goes_with_its_last_link_and_other_quantisations_stay(hub, cache):
    hub.commit = "d" * 40
    for tag in ("Q4_K_M", "Q8_0"):
        find(f"maker/m:{tag}", refresh=True)
    delete_model(find_downloaded("maker/m:Q4_K_M"))
    assert (list(local_models()), blobs(cache)) == (["maker/m:Q8_0"], {b"large"})
    delete_model(find_downloaded("maker/m:Q8_0"))
    assert not cache.folder.exists()


def test_a_users_file_and_another_programs_snapshot_stay(hub, cache):
    notes = write(cache.snapshot(hub.commit) / "notes.txt", b"mine")
    write(cache.blob("abc"), b"onnx")
    cache.link("abc", cache.snapshot("e" * 40) / "onnx" / "model.onnx")
    delete_model(find_downloaded("maker/m:Q4_K_M"))
    assert (local_models(), blobs(cache), notes.read_bytes()) == ({}, {b"onnx"}, b"mine")
