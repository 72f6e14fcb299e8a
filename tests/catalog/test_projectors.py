"""Which mmproj file goes with a model: on the hub, in a folder and in Ollama's store."""

import pytest

from mlxserve.catalog.locate import find_projector
from mlxserve.catalog.variants import choose_projector
from tests import to_gguf_vision
from tests.catalog.support import add_to_ollama, find, ollama_layer, write
from tests.support import third_party_data


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("m-Q4_K_M m-Q8_0 mmproj-BF16 mmproj-F16 mmproj-F32", "mmproj-F16"),
        ("m-UD-Q4_K_XL Q8_0/m-Q8_0-00001-of-00002 mmproj-model-f16", "mmproj-model-f16"),
        ("m-Q4_K_M other-Q4_K_M mmproj-other-f16 mmproj-m-Q8_0", "mmproj-m-Q8_0"),
        ("m.Q4_K_M other.Q4_K_M m.mmproj-f16", "m.mmproj-f16"),
        ("m-Q4_K_M other-Q4_K_M mmproj-F16 mmproj-other-F16", None),
        ("Qwen3-VL-8B-Q4_K_M mmproj-Qwen3.5-9B-F16", None),
        ("gemma-3-4b-it-qat-Q4_0 mmproj-gemma-3-4b-it-f16", "mmproj-gemma-3-4b-it-f16"),
        ("gemma-3-4b-it-q4_0 mmproj-model-f16-4B", "mmproj-model-f16-4B"),
        ("m-Q4_K_M ._mmproj-F16", None),
    ],
)
def test_a_projector_is_taken_only_where_it_can_be_no_other_models(names, chosen):
    files = [f"{name}.gguf" for name in names.split()]
    assert choose_projector(files, files[0]) == (chosen and f"{chosen}.gguf")


def test_a_real_repositorys_projector():
    words = third_party_data("listings/ggml-org-Qwen3.6-35B-A3B.txt").read_text().split()
    files = [word for word in words if word.endswith(".gguf")]
    assert choose_projector(files, "Qwen3.6-35B-A3B-Q4_K_M.gguf") == "mmproj-Qwen3.6-35B-A3B-BF16.gguf"


def test_a_quantisation_in_its_own_folder_shares_the_projector_above(tmp_path):
    projector = write(tmp_path / "mmproj-F16.gguf", b"")
    assert find_projector(write(tmp_path / "Q8_0" / "m-Q8_0.gguf", b"")) == projector
    assert find_projector(write(tmp_path / "others" / "m-Q8_0.gguf", b"")) is None


def test_a_pull_brings_the_projector(hub, vision_models, tmp_path):
    (repo := tmp_path / "repo").mkdir()
    to_gguf_vision.write_decoder(vision_models("gemma3"), repo / "m-F32.gguf")
    to_gguf_vision.write_mmproj(vision_models("gemma3"), repo / "mmproj-F16.gguf")
    write(repo / "mmproj-F32.gguf", b"unwanted")
    hub.repos["maker/seeing"] = repo
    assert find_projector(find("maker/seeing")).read_bytes() == (repo / "mmproj-F16.gguf").read_bytes()
    assert "mmproj-F32.gguf" not in hub.downloads


def test_ollamas_projector_layer(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    layer = ollama_layer(tmp_path, b"projector", "application/vnd.ollama.image.projector")
    add_to_ollama(tmp_path, "registry.ollama.ai/library/seeing/latest", b"weights", [layer])
    add_to_ollama(tmp_path, "registry.ollama.ai/library/blind/latest", b"others")
    found = {path.read_bytes(): find_projector(path) for path in (tmp_path / "blobs").iterdir()}
    assert found[b"weights"].read_bytes() == b"projector"
    assert found[b"others"] is None
