"""Vision towers from GGUF files, against transformers on the weights that they were made from."""

import pytest

from mlxserve.catalog.locate import find_projector
from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.checkpoint.vision.opening import find_tower
from mlxserve.core.errors import UserError
from mlxserve.core.settings import EngineSettings
from tests import to_gguf_vision
from tests.runtime.paged.test_families import FASTEST
from tests.runtime.paged.test_images import request_with, worst_error
from tests.runtime.support import engine_on, generate
from tests.tiny_vision import picture

# A GGUF file lacks the processor's limits on an image's size, so these are at the tiny Qwen's.
CONTENT = ("Compare ", picture(0, 256, 192), "with", picture(1, 128, 384), " now.")


def error_of(path, folder, name, implementation=FASTEST, **settings):
    settings["image_max_tokens"] = 48 if name.startswith("qwen") else 70
    request = request_with(path, CONTENT, settings=settings)
    with engine_on(implementation, path, **settings) as engine:
        (outputs,) = generate(engine, [request])
    return worst_error(folder, name, CONTENT, request, outputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-vl", "gemma3", "gemma4", "gemma4-small"])
def test_an_mmproj_file_beside_its_model(vision_models, name, tmp_path):
    folder = vision_models(name)
    path = to_gguf_vision.write_decoder(folder, tmp_path / "model-F32.gguf")
    to_gguf_vision.write_mmproj(folder, tmp_path / "mmproj-F32.gguf")
    for implementation in {"mlx", FASTEST}:
        assert error_of(path, folder, name, implementation, mmproj_path=find_projector(path)) < 0.002


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-vl", "gemma3", "gemma4"])
def test_the_tower_within_ollamas_blob(vision_models, name, tmp_path, monkeypatch):
    path = to_gguf_vision.write_ollama_blob(vision_models(name), tmp_path / "sha256-0", monkeypatch)
    assert error_of(path, vision_models(name), name) < 0.002


def test_an_early_file_whose_up_and_down_are_swapped(vision_models, tmp_path):
    def swapped(name):
        return name.replace("ffn_up", "ffn_down") if "ffn_up" in name else name.replace("ffn_down", "ffn_up")

    folder = vision_models("gemma3")
    path = to_gguf_vision.write_decoder(folder, tmp_path / "model.gguf")
    mmproj = to_gguf_vision.write_mmproj(folder, tmp_path / "mmproj.gguf", swapped)
    assert error_of(path, folder, "gemma3", mmproj_path=mmproj) < 0.002


def test_another_models_projector_is_refused_only_if_it_was_asked_for(vision_models, tmp_path):
    path = to_gguf_vision.write_decoder(vision_models("gemma3"), tmp_path / "model.gguf")
    other = to_gguf_vision.write_mmproj(vision_models("qwen3-vl"), tmp_path / "mmproj.gguf")
    config, faults = open_checkpoint(path).config, []
    assert find_tower(EngineSettings(path, mmproj_path=other), config, faults.append) is None
    assert "'qwen3vl_merger'" in str(faults[0])
    with pytest.raises(UserError, match="is no projector"):
        find_tower(EngineSettings(path, mmproj_path=path, tower="required"), config)
