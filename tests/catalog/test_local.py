"""Models that are already on this disk: by path, and in the folders of Ollama and LM Studio."""

import json
import os
import shutil

import pytest

from mlxserve.catalog.aliases import aliases
from mlxserve.cli.models import print_models
from mlxserve.core.errors import UserError
from tests.catalog.support import add_repo, add_to_ollama, find, listed, ollama_layer, write

pytestmark = pytest.mark.usefixtures("hub")

LIBRARY = "registry.ollama.ai/library"


def test_paths(tmp_path, tiny_qwen3):
    folder = tmp_path / "mes modèles"
    names = ("m-Q8_0.gguf", "m-Q4_0-00001-of-00002.gguf", "m-Q4_0-00002-of-00002.gguf", "mmproj-F16.gguf")
    whole, first, second, _ = (write(folder / name, b"GGUF") for name in names)
    assert find("~/mes modèles") == first
    assert find("mes modèles:q8_0") == whole
    assert find(str(second)) == second
    shutil.copytree(tiny_qwen3, folder, dirs_exist_ok=True)
    assert find(str(folder)) == folder


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("qwen3:31b", "Similar aliases: .*qwen3:30b"),
        ("models/absent.gguf", "no file"),
        ("empty", "neither config.json nor a GGUF"),
        ("model.safetensors", "Give the folder"),
        ("ollama:qwen3:30b", "Ollama has no model"),
        ("lmstudio:a/b", "LM Studio has no model"),
        *((odd, "no folder") for odd in ("", "~nobody/x", "a/../b", "a--b/c", "x" * 5000, "a/b:")),
    ],
    ids=lambda value: value[:20],
)
def test_names_that_lead_nowhere(hub, tmp_path, model, words):
    (tmp_path / "empty").mkdir()
    write(tmp_path / "model.safetensors", b"")
    with pytest.raises(UserError, match=words):
        find(model)
    assert not hub.tokens


def test_every_alias_leads_to_its_repository():
    for alias, repo_id in aliases().items():
        with pytest.raises(UserError, match=f"{repo_id} is neither"):
            find(alias.upper())


def test_ollamas_names(tmp_path, gguf_bytes, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    store = tmp_path / ".ollama" / "models"
    places = (f"{LIBRARY}/pet/latest", "registry.ollama.ai/me/pet/v1", "hf.co/maker/m/Q8_0")
    blobs = [add_to_ollama(store, place, gguf_bytes + bytes(index)) for index, place in enumerate(places)]
    models = listed()
    assert models.keys() == {"pet:latest", "me/pet:v1", "hf.co/maker/m:Q8_0"}
    assert {(model.source, model.quantization, model.runnable) for model in models.values()} == {
        ("ollama", "Q8_0", True)
    }
    assert [find(name) for name in ("PET", "ollama:me/pet:v1", "maker/m:q8_0")] == blobs


def test_ollamas_newer_layout_wins_and_may_list_manifests(tmp_path, gguf_bytes):
    store = tmp_path / "ollama"
    add_to_ollama(store, f"{LIBRARY}/pet/1b", b"stale")
    blob = add_to_ollama(store, "ollama.com/library/pet/1b", gguf_bytes, tree="manifests-v2")
    assert find("pet:1b") == blob
    manifest = store / "manifests-v2/ollama.com/library/pet/1b"
    children = [{"digest": "sha256:" + "f" * 64}, ollama_layer(store, manifest.read_bytes(), "manifest")]
    manifest.write_text(json.dumps({"manifests": children}))
    assert {name: model.path for name, model in listed().items()} == {"pet:1b": str(blob)}


def test_an_alias_takes_ollamas_copy_until_its_own_is_cached(hub, tmp_path, gguf_bytes, tiny_qwen3):
    hub.repos[aliases()["qwen3:30b"]] = tiny_qwen3
    blob = add_to_ollama(tmp_path / "ollama", f"{LIBRARY}/qwen3/30b", gguf_bytes)
    assert find("qwen3:30b") == find("qwen3:30b", refresh=True) == blob
    assert not hub.tokens
    assert listed().keys() == {"qwen3:30b"}
    assert find("hf:qwen3:30b") == find("qwen3:30b") != blob
    assert listed().keys() == {"mlx-community/Qwen3-30B-A3B-4bit", "ollama:qwen3:30b"}


def test_a_damaged_copy_is_not_replaced_by_a_download_unasked(tmp_path, gguf_bytes):
    add_to_ollama(tmp_path / "ollama", f"{LIBRARY}/qwen3/30b", gguf_bytes[:-100])
    with pytest.raises(UserError, match=r"cut short.*use hf:qwen3:30b"):
        find("qwen3:30b")


def test_an_alias_passes_over_an_ollama_copy_whose_architecture_we_lack(
    hub, tmp_path, gguf_bytes, tiny_qwen3, caplog
):
    hub.repos[aliases()["gemma4"]] = tiny_qwen3
    for name in ("gemma4", "pet"):
        add_to_ollama(tmp_path / "ollama", f"{LIBRARY}/{name}/latest", gguf_bytes.replace(b"qwen3", b"other"))
    for name in ("ollama:gemma4", "pet"):
        with pytest.raises(UserError, match="'other' is not supported"):
            find(name)
    assert not hub.tokens
    assert find("gemma4:latest") == find("hf:gemma4")
    assert "Ollama's gemma4:latest cannot run: the architecture 'other'" in caplog.text


def test_an_alias_passes_over_an_ollama_copy_of_separate_tensors(hub, tmp_path, tiny_qwen3):
    hub.repos[aliases()["qwen3.5"]] = tiny_qwen3
    layer = ollama_layer(tmp_path / "ollama", b"tensor", "application/vnd.ollama.image.tensor")
    write(
        tmp_path / "ollama/manifests" / LIBRARY / "qwen3.5/latest", json.dumps({"layers": [layer]}).encode()
    )
    assert find("qwen3.5") == find("hf:qwen3.5")


def test_lm_studios_folders(hub, tmp_path, gguf_bytes, tiny_qwen3):
    write(tmp_path / ".cache/lm-studio/models/old/m-GGUF/m-Q8_0.gguf", gguf_bytes)
    write(tmp_path / ".cache/lm-studio/models/old/m-GGUF/downloading_m-Q4_0.gguf.part", b"")
    mlx = shutil.copytree(tiny_qwen3, tmp_path / ".lmstudio/models/mlx-community/Qwen3-8B-4bit")
    write(tmp_path / ".lmstudio-home-pointer", f"{tmp_path / 'moved'}\r\n".encode())
    settings = json.dumps({"downloadsFolder": str(tmp_path / "big disk")})
    write(tmp_path / "moved/settings.json", settings.encode("utf-8-sig"))
    write(tmp_path / "big disk/moi/mon modèle/weights.gguf", gguf_bytes)
    assert {name: model.quantization for name, model in listed().items()} == {
        "old/m-GGUF:Q8_0": "Q8_0",
        "mlx-community/Qwen3-8B-4bit": "BF16",
        "moi/mon modèle:weights": "Q8_0",
    }
    assert find("qwen3:8b") == mlx
    add_repo(hub, tmp_path, {"m-Q8_0.gguf": gguf_bytes}, "old/m-GGUF")
    find("hf:old/m-GGUF")
    assert listed()["lmstudio:old/m-GGUF:Q8_0"].runnable


def test_damaged_models_are_listed_with_their_causes(tmp_path, gguf_bytes, tiny_qwen3):
    store, studio = tmp_path / "ollama", tmp_path / ".lmstudio/models/a"
    add_to_ollama(store, f"{LIBRARY}/good/1", gguf_bytes)
    add_to_ollama(store, f"{LIBRARY}/gone/1", b"gone").unlink()
    adapter = ollama_layer(store, b"lora", "application/vnd.ollama.image.adapter")
    add_to_ollama(store, f"{LIBRARY}/lora/1", gguf_bytes, [adapter])
    add_to_ollama(
        store,
        f"{LIBRARY}/astray/1",
        gguf_bytes,
        [adapter | {"mediaType": "application/vnd.ollama.image.model", "digest": "../x"}],
    )
    for name, text in {"cut": b'{"lay', "cloud": b'{"layers": null}', "odd": b'{"layers": [1]}'}.items():
        write(store / "manifests" / LIBRARY / name / "1", text)
    os.mkfifo(store / "manifests" / LIBRARY / "odd" / "pipe")
    write(studio / "lfs/m-Q4_0.gguf", b"version https://git-lfs.github.com/spec/v1")
    write(studio / "split/m-Q4_0-00001-of-00002.gguf", gguf_bytes)
    write(studio / "t5/config.json", b'{"model_type": "t5"}')
    write(studio.parent.parent / "settings.json", b"[")
    shard = min(shutil.copytree(tiny_qwen3, studio / "short").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    causes = {
        "gone:1": "is missing",
        "lora:1": "LoRA",
        "astray:1": "not a valid manifest",
        "cut:1": "not valid JSON",
        "cloud:1": "no GGUF file",
        "odd:1": "not a valid manifest",
        "odd:pipe": "not a valid manifest",
        "a/lfs:Q4_0": "LFS pointer",
        "a/split:Q4_0": "00002-of-00002.gguf is missing",
        "a/t5": "'t5' is not supported",
        "a/short": "cut short",
    }
    models = listed()
    assert [name for name in models if models[name].runnable] == ["good:1"]
    for name, cause in causes.items():
        assert cause in models[name].problem
        with pytest.raises(UserError, match=cause):
            find(name)


def test_names_stay_inert_in_the_table(tmp_path, capsys):
    write(tmp_path / ".lmstudio/models/a" / "$(x)\x1b[2J\n\u202e[red]" / "m-Q4_0.gguf", b"")
    print_models(as_json=False)
    assert r"'a/$(x)\x1b[2J\n\u202e[red]:Q4_0'  lmstudio" in (table := capsys.readouterr().out)
    assert all(line.isprintable() for line in table.split("\n"))
