"""Vision models in the real engine, against transformers."""

import contextlib
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.checkpoint.vision.opening import find_tower
from mlxserve.core.errors import UserError
from mlxserve.core.settings import EngineSettings, SharingSettings
from mlxserve.models.tower import Tower
from mlxserve.server.openai.chat import ChatOptions
from mlxserve.server.parsing.body import parse_body
from mlxserve.server.turn import turn_job
from mlxserve.sizing import footprint
from mlxserve.text.codec import TextCodec
from tests import mtp, tiny_vision
from tests.runtime.paged.test_families import FASTEST
from tests.runtime.paged.test_hybrid import request_for
from tests.runtime.support import IMPLEMENTATIONS, draft_whatever_it_costs, engine_on, generate, tokens_of
from tests.tiny_vision import picture

WIDE, TALL, OTHER = picture(0, 260, 150), picture(1, 90, 200), picture(2, 260, 150)
TWO = ("Compare ", WIDE, "with", TALL, " and say what differs.")
_QUICK_ON_METAL = ("qwen3-vl", "gemma4")
EVERY_PAIR = [
    pytest.param(name, each, marks=[pytest.mark.slow] * (name not in _QUICK_ON_METAL) + [pytest.mark.metal])
    if each == "metal"
    else (name, each)
    for name in tiny_vision.MODELS
    for each in ("mlx", "metal", *IMPLEMENTATIONS[2:])
]


def request_with(path, content, max_tokens=5, settings=None, **fields):
    """What the front makes of a message of these texts and pictures."""
    checkpoint = open_checkpoint(path)
    tower = find_tower(EngineSettings(path, **settings or {}), checkpoint.config)
    body = {"messages": [tiny_vision.user(*content)], "max_tokens": max_tokens, "seed": 1, "temperature": 1}
    body |= {"logprobs": True, "top_logprobs": 3, "logit_bias": {tiny_vision.IMAGE: -100, 258: -100}} | fields
    turn = parse_body(json.dumps(body).encode(), ChatOptions).turn()
    return turn_job(turn, TextCodec(replace(checkpoint.text, images=tower.config.images)), 4096).requests[0]


def worst_error(folder, name, content, request, outputs):
    prompt, reference = tiny_vision.reference_logprobs(folder, name, content, tokens_of(outputs))
    assert list(request.prompt) == prompt
    return max(
        abs(value - row[token])
        for row, output in zip(reference, outputs, strict=True)
        for token, value in ((output.token, output.logprob.value), *output.logprob.top)
    )


@pytest.fixture
def encoded_tiles(monkeypatch):
    """The shape of each tile that the tower has begun, but for the one that warms it up."""
    shapes, encode = [], Tower.encode

    def noted(self, pixels):
        shapes.extend([pixels.shape] * bool(pixels.any()))
        return encode(self, pixels)

    monkeypatch.setattr(Tower, "encode", noted)
    return shapes


@pytest.mark.parametrize(("name", "implementation"), EVERY_PAIR)
def test_two_images_across_chunks_and_beside_others_equal_transformers(vision_models, name, implementation):
    folder, contents = vision_models(name), [TWO, (TALL, "?")]
    requests = [request_with(folder, each) for each in contents]
    with engine_on(implementation, folder, max_step_tokens=24) as engine:
        *outputs, beside = generate(engine, [*requests, request_for((1, 2, 3), 9)])
        (alone,) = generate(engine, [request_for((1, 2, 3), 9)])
    assert tokens_of(beside) == tokens_of(alone)
    for each in zip(contents, requests, outputs, strict=True):
        assert worst_error(folder, name, *each) < 0.002


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-vl", "gemma3", "gemma4"])
def test_the_caches_go_by_content_and_outlast_the_engine(vision_models, name, tmp_path, encoded_tiles):
    folder, question = vision_models(name), "What does this picture show, all in all?"

    def cached_tokens(engine, *content):
        request = request_with(folder, content)
        (outputs,) = generate(engine, [request])
        assert worst_error(folder, name, content, request, outputs) < 0.002
        return outputs[0].cached_tokens, request.tiles[0]

    with (
        engine_on(FASTEST, folder, sharing=SharingSettings(home=tmp_path)) as engine,
        contextlib.closing(engine),
    ):
        assert cached_tokens(engine, WIDE, question)[0] == 0
        assert cached_tokens(engine, OTHER, question)[0] == 0
        tokens, tile = cached_tokens(engine, WIDE, question)
        assert tokens > tile.end
        # The prefix cache misses, and the encoding is still there.
        assert cached_tokens(engine, "Look:", WIDE, question)[0] == 0
        assert len(encoded_tiles) == 2
    with (
        engine_on(FASTEST, folder, sharing=SharingSettings(home=tmp_path)) as engine,
        contextlib.closing(engine),
    ):
        assert cached_tokens(engine, OTHER, question)[0] > tile.end
        assert len(encoded_tiles) == 2
        assert cached_tokens(engine, picture(3, 260, 150), question)[0] == 0


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-vl", "gemma3"])
def test_a_prompt_that_resumes_within_an_image_while_the_tower_is_paced(vision_models, name):
    """With so little time, a step has one layer of the tower, and the sequence starts without a chunk."""
    folder, content = vision_models(name), ("12345", WIDE, "?")
    request = request_with(folder, content)
    tile = request.tiles[0]
    cut = replace(request, prompt=[*request.prompt[: tile.end], 7], message_ends=(tile.start + 20,))
    with engine_on(FASTEST, folder, step_seconds=1e-9) as engine:
        generate(engine, [cut])
        engine._scheduler._encodings._tokens.clear()
        (outputs,) = generate(engine, [request])
    assert tile.start < outputs[0].cached_tokens < tile.end
    assert worst_error(folder, name, content, request, outputs) < 0.002


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4"])
@pytest.mark.parametrize("after_steps", [2, 4, 14])
def test_a_preempted_request_goes_on_as_it_would_have(vision_models, name, after_steps):
    folder = vision_models(name)
    request, outputs = request_with(folder, TWO, 14), []
    with engine_on(FASTEST, folder, max_step_tokens=24) as engine:
        engine.add(0, request)
        for _ in range(after_steps):
            outputs += [output for _, output in engine.advance()]
        outputs += [output for _, output in engine._engine.shrink(1)]
        assert engine.stats().preemptions_total == 1
        while engine.busy:
            outputs += [output for _, output in engine.advance()]
    assert worst_error(folder, name, TWO, request, outputs) < 0.002


@pytest.mark.parametrize("source", ["n-grams", "draft model"])
@pytest.mark.parametrize("name", ["qwen3.5", "gemma4"])
def test_drafts_and_a_grammar_after_images(vision_models, name, source, monkeypatch):
    draft_whatever_it_costs(monkeypatch)
    folder = vision_models(name)
    request = request_with(folder, TWO, 24, guided_regex="(ab){20}")
    settings = {"speculative": "ngram"} if source == "n-grams" else {"draft_model_path": folder}
    biased = request_with(folder, TWO, 24, logit_bias={5: 99, 6: 99})
    with engine_on(FASTEST, folder, **settings) as engine:
        engine._engine._runner.grammars.get(request.grammar).compile()
        outputs = generate(engine, [request, biased])
        assert engine.stats().guessed_tokens_total > 0
    assert open_checkpoint(folder).text.tokenizer.decode(tokens_of(outputs[0])) == "ab" * 12
    for each in zip([request, biased], outputs, strict=True):
        assert worst_error(folder, name, TWO, *each) < 0.002


@pytest.mark.slow
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3", "gemma4"])
def test_a_large_tile_and_a_deep_one_go_in_blocks(vision_models, name, implementation, monkeypatch):
    monkeypatch.setattr("mlxserve.core.scheduler.config.TOWER_BLOCK_PATCHES", 37)
    monkeypatch.setattr("mlxserve.ops.mlx.cache.LEAST_CHUNK_PAIRS", 500)
    folder, content = vision_models(name), ("See ", WIDE, "?")
    request = request_with(folder, content, 2)
    with engine_on(implementation, folder) as engine:
        assert engine._engine._scheduler._limits.tower.blocks(request.tiles[0].tokens) > 3
        (outputs,) = generate(engine, [request])
    assert worst_error(folder, name, content, request, outputs) < 0.002


def test_an_mtp_head_drafts_after_images(vision_models, tmp_path, monkeypatch):
    draft_whatever_it_costs(monkeypatch)
    folder, layers = vision_models("qwen3.5"), "model.language_model.layers."
    weights = mtp.read_weights(folder)
    attending = next(name for name in weights if name.startswith(layers) and ".self_attn." in name)
    layer = attending.partition("self_attn.")[0]
    head = {name.replace(layer, "mtp.layers.0."): each for name, each in weights.items() if layer in name}
    norm = weights["model.language_model.norm.weight"]
    head |= {f"mtp.{name}.weight": norm for name in mtp.AROUND_THE_LAYER}
    head["mtp.fc.weight"] = norm.diag().repeat(1, 2)
    headed = shutil.copytree(folder, tmp_path / "headed")
    mtp.write_weights(headed, weights | {name: each.clone() for name, each in head.items()})
    request = request_with(headed, TWO, 12)
    with engine_on(FASTEST, headed, speculative="mtp") as engine:
        (outputs,) = generate(engine, [request])
        assert engine.stats().guessed_tokens_total > 0
    assert worst_error(folder, "qwen3.5", TWO, request, outputs) < 0.002


def _rewritten(source, folder, change):
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    save_file(dict(filter(None, (change(*each) for each in tensors.items()))), folder / "model.safetensors")
    return folder


def test_qwen_as_mlx_vlm_saves_it(vision_models, tmp_path):
    def converted(name, tensor):
        name = name.replace("model.visual", "vision_tower").replace(
            "model.language_model", "language_model.model"
        )
        name = name.replace("lm_head", "language_model.lm_head")
        return name, tensor.permute(0, 2, 3, 4, 1).contiguous() if tensor.ndim == 5 else tensor

    folder = _rewritten(source := vision_models("qwen3-vl"), tmp_path / "model", converted)
    with engine_on(FASTEST, folder) as engine:
        (outputs,) = generate(engine, [request := request_with(folder, TWO)])
    assert worst_error(source, "qwen3-vl", TWO, request, outputs) < 0.002


def test_experts_in_either_order_of_their_axes(vision_models, tmp_path):
    def transposed(name, tensor):
        return name, tensor.transpose(1, 2).contiguous() if ".experts." in name else tensor

    folder = _rewritten(source := vision_models("qwen3-vl-moe"), tmp_path / "model", transposed)
    with engine_on(FASTEST, folder) as engine:
        (outputs,) = generate(engine, [request := request_with(folder, TWO)])
    assert worst_error(source, "qwen3-vl-moe", TWO, request, outputs) < 0.002


@pytest.mark.parametrize("fault", ["off", "no tensors", "a missing tensor"])
def test_without_its_tower_a_model_still_reads_text(vision_models, tmp_path, fault, caplog):
    source, lost = (
        vision_models("gemma3"),
        {"no tensors": "vision_tower", "a missing tensor": "post_layernorm"},
    )
    folder = _rewritten(
        source, tmp_path / "model", lambda n, t: None if lost.get(fault, "?") in n else (n, t)
    )
    with engine_on(FASTEST, folder, tower="off" if fault == "off" else "auto") as engine:
        assert len(generate(engine, [request_for((1, 2, 3), 4)])[0]) == 4
        with pytest.raises(ValueError, match="without the vision tower"):
            engine.add(9, request_with(source, TWO))
    assert ("runs without its vision tower" in caplog.text) == (fault != "off")


def test_a_limit_below_what_an_image_takes_is_refused(vision_models):
    with (
        pytest.raises(UserError, match="at least 25"),
        engine_on(FASTEST, vision_models("gemma3"), image_max_tokens=9),
    ):
        pass


@pytest.mark.parametrize("implementation", ["mlx", *IMPLEMENTATIONS[2:]])
@pytest.mark.parametrize("name", ["qwen3-vl", "gemma4-small"])
def test_the_largest_tile_stays_within_the_planned_memory(vision_models, name, implementation, monkeypatch):
    planned, tower_sizes = [], footprint.tower_sizes
    monkeypatch.setattr(footprint, "tower_sizes", lambda *a: planned.append(tower_sizes(*a)) or planned[-1])
    with engine_on(implementation, vision_models(name)) as engine:
        images, sizes = engine._engine._runner._images, planned[-1]
        side = images.config.images.token_pixels
        pixels = np.ones((side * 2, side * sizes.limits.tile_tokens // 2, 3), np.uint8)

        def encode():
            for kept in images._tower.encode(pixels):
                images._ops.submit(kept, ())
                images._ops.wait()

        peak_bytes = images._ops.peak_bytes(encode)
    assert sizes.layer_bytes / 4 < peak_bytes < sizes.layer_bytes + sizes.held_bytes
