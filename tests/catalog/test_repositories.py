"""Repositories as they are really published: which shards count, and what is refused before its weights."""

import json
import shutil

import pytest

from mlxserve.catalog import hub as downloads
from mlxserve.catalog.locate import locate_headers
from mlxserve.checkpoint.opening import open_model
from mlxserve.checkpoint.safetensors import INDEX_FILE, choose_shards
from mlxserve.core.errors import UserError
from tests import tiny
from tests.catalog.support import WEIGHTS, add_repo, find, listed, write
from tests.mock_hub import Fault
from tests.support import third_party_data


@pytest.fixture
def repo(hub, tmp_path, tiny_qwen3):
    hub.repos["maker/m"] = shutil.copytree(tiny_qwen3, tmp_path / "repo")
    return hub.repos["maker/m"]


def stale_index(folder):
    names = {f"tensor{part}": f"model-000{part:02}-of-00013.safetensors" for part in range(1, 14)}
    tiny.edit_json(folder / INDEX_FILE, weight_map=names)


def no_index(folder):
    (folder / INDEX_FILE).unlink()


def index_with_subfolder(folder):
    names = json.loads((folder / INDEX_FILE).read_text())["weight_map"]
    write(folder / "optiq/optiq_vision.safetensors", b"a vision tower")
    tiny.edit_json(folder / INDEX_FILE, weight_map=names | {"visual.w": "optiq/optiq_vision.safetensors"})


LAYOUTS = [stale_index, no_index, index_with_subfolder]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_loader_the_hub_and_the_list_take_the_same_shards(hub, repo, tiny_qwen3, layout):
    layout(repo)
    tensors = open_model(tiny_qwen3).tensors.keys()
    assert open_model(find("repo")).tensors.keys() == open_model(find("maker/m")).tensors.keys() == tensors
    weights = sorted(name for name in hub.downloads if name.endswith(".safetensors"))
    assert weights == sorted(path.name for path in tiny_qwen3.glob("*.safetensors"))
    hub.tokens.clear()
    assert listed()["maker/m"].runnable
    assert not hub.tokens


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_missing_shard_is_named_by_all_three(hub, repo, layout):
    layout(repo)
    cached, name = find("maker/m"), sorted(repo.glob("*.safetensors"))[1].name
    for folder in (cached, repo):
        (folder / name).unlink()
    hub.transfers.clear()
    assert f"{name} is missing" in listed()["maker/m"].problem
    with pytest.raises(UserError, match=f"{name} is missing"):
        open_model(repo)
    with pytest.raises(UserError, match=f"maker/m has no {name}"):
        find("maker/m")
    assert set(hub.downloads) <= {"config.json", INDEX_FILE}


def test_an_interrupted_download_is_not_listed_by_a_stale_indexs_names(hub, repo):
    stale_index(repo)
    hub.faults += [Fault(status=404)] * 4
    with pytest.raises(UserError, match="404"):
        find("maker/m")
    assert listed()["maker/m"].problem.startswith("The weights are missing")


def shards(pattern, numbers):
    return [f"{pattern.format(number)}.safetensors" for number in numbers]


@pytest.mark.parametrize(
    "names",
    [
        shards("model.safetensors-{:05}-of-00002", (1, 2)),
        shards("model-{:05}-of-00002", (0, 1, 2)),
        shards("model-{:05}-of-000163", range(1, 164)),
        shards("model-{}-of-61", range(1, 62)),
    ],
    ids=["Qwen3.5", "gpt-oss", "DeepSeek", "Kimi"],
)
def test_the_makers_ways_of_numbering(names):
    others = ["consolidated.safetensors", "original/model-00001-of-00001.safetensors"]
    assert choose_shards({*names, *others, "model-00001-of-00009.safetensors"}, dict, "m") == names


def test_only_an_index_can_choose_between_two_complete_sets():
    two, three = shards("model-{:05}-of-00002", (1, 2)), shards("model-{:05}-of-00003", (1, 2, 3))
    assert (
        choose_shards({*two, *three, INDEX_FILE}, lambda: {"weight_map": dict(enumerate(three))}, "m")
        == three
    )
    with pytest.raises(UserError, match="several sets of weights"):
        choose_shards({*two, *three}, dict, "m")


@pytest.mark.parametrize("weight_map", [None, [], {"w": 3}, {"w": "../model.safetensors"}, {"w": "/w"}])
def test_an_index_that_names_nothing_beside_it(weight_map):
    with pytest.raises(UserError, match="does not map tensors"):
        choose_shards({INDEX_FILE}, lambda: {"weight_map": weight_map}, "m")


def test_the_default_models_real_listing(hub, tmp_path, tiny_qwen3):
    listing = third_party_data("listings/mlx-community-Qwen3-30B-A3B-4bit.json")
    hub.add_listing("mlx-community/Qwen3-30B-A3B-4bit", listing, tiny_qwen3, tmp_path / "repo")
    folder, real = find("qwen3:30b"), json.loads(listing.read_text())
    unused = {".gitattributes", "README.md", "merges.txt", "vocab.json"}
    assert folder.name == real["revision"]
    assert {path.name for path in folder.iterdir()} == real["files"].keys() - unused
    served, original = open_model(folder), open_model(tiny_qwen3)
    assert served.tensors.keys() == original.tensors.keys()
    assert served.text.chat_template == original.text.chat_template


def assert_refused(hub, tmp_path, words):
    """`plan` and `pull` agree, and the cache stays empty."""
    (tmp_path / "headers").mkdir()
    for fetch in (find, lambda model: locate_headers(model, tmp_path / "headers")):
        with pytest.raises(UserError, match=f"^maker/m.*{words}"):
            fetch("maker/m")
    assert not (tmp_path / "hub").exists()
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_a_repository_without_tokenizer_json_is_refused(hub, tmp_path, repo):
    (repo / "tokenizer.json").rename(repo / "tiktoken.model")
    assert_refused(hub, tmp_path, "has no tokenizer.json")


def test_a_repository_without_safetensors_is_refused(hub, tmp_path, repo):
    for path in repo.glob("model*"):
        path.rename(path.with_suffix(".bin"))
    assert_refused(hub, tmp_path, "has no model.safetensors")


def test_nvidias_real_config_is_refused(hub, tmp_path, repo):
    shutil.copyfile(third_party_data("configs/Qwen3.6-35B-A3B-NVFP4.json"), repo / "config.json")
    assert_refused(hub, tmp_path, "(?i:modelopt)")


@pytest.mark.slow
def test_a_config_that_mlx_lms_class_does_not_take_is_refused(hub, tmp_path, repo):
    (repo / "config.json").write_text('{"model_type": "gpt_neox", "vocab_size": 320}')
    assert_refused(hub, tmp_path, "")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [(b"qwen3", b"other", "architecture 'other'"), (b"gpt2", b"bert", "tokenizer 'bert'")],
)
def test_a_gguf_model_is_refused_by_its_header(hub, tmp_path, gguf_bytes, monkeypatch, old, new, words):
    monkeypatch.setattr(downloads, "_FIRST_PART_HEAD_BYTES", (20_000,))
    add_repo(hub, tmp_path, {"m-Q8_0.gguf": gguf_bytes.replace(old, new)})
    assert_refused(hub, tmp_path, words)
    assert (tmp_path / "headers/m-Q8_0.gguf").read_bytes()[20_000:].strip(b"\0") == b""


def test_a_long_header_is_fetched_whole_and_only_for_a_new_model(hub, tmp_path, gguf_bytes, monkeypatch):
    monkeypatch.setattr(downloads, "_FIRST_PART_HEAD_BYTES", (1000, 20_000, 40_000))
    add_repo(hub, tmp_path, {"m-Q8_0.gguf": gguf_bytes})
    assert find("maker/m").read_bytes() == find("maker/m", refresh=True).read_bytes() == gguf_bytes
    assert [each.start for each in hub.transfers] == [0, 1000, 0]


def test_a_draft_is_not_fetched_and_does_not_decide_the_architecture(hub, tmp_path, gguf_bytes):
    names = third_party_data("listings/ggml-org-Qwen3-8B.txt").read_text().split()
    add_repo(hub, tmp_path, dict.fromkeys(names, WEIGHTS) | {"Qwen3-8B-Q8_0.gguf": gguf_bytes})
    hub.info = {"gguf": {"architecture": "dflash"}}
    assert {find("maker/m").name} == set(hub.downloads) == {"Qwen3-8B-Q8_0.gguf"}


def test_an_embedding_models_files_are_fetched_and_checked_before_its_weights(hub, repo):
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    write(repo / "modules.json", json.dumps(modules).encode())
    write(repo / "1_Pooling/config.json", b'{"pooling_mode": "max"}')
    with pytest.raises(UserError, match=r"maker/m/1_Pooling/config\.json: the pooling 'max'"):
        find("maker/m")
    assert not any(name.endswith(".safetensors") for name in hub.downloads)
    write(repo / "1_Pooling/config.json", b'{"pooling_mode": "mean"}')
    assert open_model(find("maker/m")).text.embedding.pooling == "mean"
