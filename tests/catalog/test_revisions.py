"""Branches, tags and commits: how they are written, downloaded and kept apart from main."""

import shutil
from types import SimpleNamespace

import huggingface_hub as hf
import pytest

from mlxserve.catalog.cache import repo_cache
from mlxserve.catalog.hub_name import HubName, parse_hub_name
from mlxserve.catalog.locate import locate_headers, with_revision
from mlxserve.core.errors import UserError
from tests import tiny
from tests.catalog.support import add_repo, add_to_ollama, find, listed, write

REPO = "mlx-community/Qwen3-8B-4bit"
OLD, NEW = "a1" * 20, "b2" * 20


@pytest.mark.parametrize(
    ("typed", "tag", "revision"),
    [
        (f"{REPO}@v1.0", None, "v1.0"),
        (f"{REPO}@refs/pr/3:Q4_K_M", "Q4_K_M", "refs/pr/3"),
        (f"{REPO}:Q4_K_M@team/next", "Q4_K_M", "team/next"),
        ("Qwen3:8B@Next", None, "Next"),
        ("qwen3:latest", None, None),
        (f"hf.co/{REPO}:Q8_0@v1", "Q8_0", "v1"),
        (f"https://huggingface.co/{REPO}/", None, None),
        (f"https://huggingface.co/{REPO}?library=mlx", None, None),
        (f"https://huggingface.co/{REPO}/tree/main", None, "main"),
        (f"https://huggingface.co/{REPO}/tree/v1:Q8_0", "Q8_0", "v1"),
        (f"https://huggingface.co/{REPO}/tree/refs%2Fpr%2F3", None, "refs/pr/3"),
        (f"https://huggingface.co/{REPO}/tree/refs/pr/3/Q8_0", "Q8_0", "refs/pr/3"),
        (f"https://huggingface.co/{REPO}/commit/{OLD}", None, OLD),
        (f"https://huggingface.co/{REPO}/blob/v1/config.json", None, "v1"),
        (f"https://huggingface.co/{REPO}/resolve/main/a/m%20b.gguf?download=true", "a/m b.gguf", "main"),
        (f"hf://{REPO}", None, None),
        (f"hf://{REPO}:Q8_0@v1", "Q8_0", "v1"),
        (f"hf://models/{REPO}@v1/m.gguf", "m.gguf", "v1"),
    ],
)
def test_the_ways_of_writing_one(typed, tag, revision):
    name = HubName(REPO, tag, revision)
    assert parse_hub_name(typed) == parse_hub_name(str(name)) == name


@pytest.mark.parametrize("revision", ["", "../up", "/root", "a//b", ".hidden", "a b", "x" * 300])
def test_a_revision_that_is_no_name_is_refused(hub, revision):
    with pytest.raises(UserError, match="is not a revision"):
        find(f"{REPO}@{revision}")
    assert not hub.tokens


def test_the_flag(hub, tmp_path):
    assert with_revision("anything", None) == "anything"
    assert with_revision("hf:qwen3:8b", "v1") == with_revision(f"{REPO}@v1", "v1") == f"{REPO}@v1"
    assert with_revision(f"{REPO}:Q8_0", "v1") == f"{REPO}@v1:Q8_0"
    write(tmp_path / "my/model/config.json", b"{}")
    for model, words in {"my/model": "a path", "ollama:qwen3": "neither", f"{REPO}@v2": "only one"}.items():
        with pytest.raises(UserError, match=words):
            with_revision(model, "v1")


@pytest.fixture
def branch(hub, tmp_path, tiny_qwen3):
    """Differs from main in its config alone."""
    folder = shutil.copytree(tiny_qwen3, tmp_path / "branch")
    tiny.edit_json(folder / "config.json", max_position_embeddings=777)
    hub.repos[REPO] = tiny_qwen3
    hub.revisions[REPO, "team/next"] = OLD, folder
    return folder


def is_branch(folder):
    return "777" in (folder / "config.json").read_text()


@pytest.mark.parametrize("revision", ["team/next", OLD, OLD[:8]])
def test_a_cached_revision_needs_no_hub_is_listed_and_is_not_main(hub, branch, revision):
    folder = find(f"qwen3:8b@{revision}")
    assert is_branch(folder)
    hub.tokens.clear()
    assert find(f"{REPO}@{revision}") == find(f"hf://{REPO}@{OLD}") == find(f"{REPO}@{OLD[:7]}") == folder
    assert {name: model.aliases for name, model in listed().items()} == {f"{REPO}@{revision}": ()}
    assert not hub.tokens
    assert hf.snapshot_download(REPO, revision=revision, local_files_only=True) == str(folder)
    assert not is_branch(find(REPO))
    assert find(f"{REPO}@main") == find(REPO)
    assert listed().keys() == {REPO, f"{REPO}@{revision}"}
    assert hf.scan_cache_dir().warnings == []


def test_weights_that_revisions_share_take_no_more_download_or_disk(hub, branch, monkeypatch):
    find(REPO)
    hub.transfers.clear()
    room_bytes = 64 * 2**20 + (branch / "config.json").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=room_bytes))
    assert is_branch(find(f"{REPO}@team/next"))
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_an_earlier_commit_of_a_branch_is_not_taken_for_one_of_main(hub, tmp_path, gguf_bytes):
    add_repo(hub, tmp_path, {"m-Q8_0.gguf": gguf_bytes, "m-Q4_0.gguf": gguf_bytes})
    find("maker/m:Q4_0")
    for commit in (OLD, NEW):
        hub.revisions["maker/m", "next"] = commit, write(tmp_path / commit / "m-Q8_0.gguf", gguf_bytes).parent
        assert find("maker/m:Q8_0@next", refresh=True).parent.name == commit
    assert listed().keys() == {"maker/m:Q4_0", "maker/m@next:Q8_0", f"maker/m@{OLD}:Q8_0"}
    assert find("maker/m:Q8_0").parent.name == hub.commit


def test_a_commit_that_another_tool_fetched_is_not_main(hub, branch):
    shutil.copytree(branch, repo_cache(REPO).snapshot(OLD))
    assert listed().keys() == {f"{REPO}@{OLD}"}
    assert not is_branch(find(REPO))
    assert listed().keys() == {REPO, f"{REPO}@{OLD}"}


def test_ollamas_copy_does_not_stand_in_for_a_revision(tmp_path, branch, gguf_bytes):
    add_to_ollama(tmp_path / "ollama", "registry.ollama.ai/library/qwen3/8b", gguf_bytes)
    assert is_branch(find("qwen3:8b@team/next"))
    assert is_branch(locate_headers(f"{REPO}@team/next", tmp_path))


def test_a_revision_that_the_hub_lacks(branch):
    with pytest.raises(UserError, match="has no branch, tag or commit named v9"):
        find(f"{REPO}@v9")
    assert not listed()
