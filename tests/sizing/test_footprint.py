"""The estimate, against what loading and stepping really take."""

import functools
import json
import sys

import mlx.core as mx
import mlx_lm
import pytest
import torch
import transformers

from mlxserve.checkpoint.families import parse_config
from mlxserve.checkpoint.gguf.loaded_formats import BLOCK_TYPES
from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.errors import UserError
from mlxserve.core.memory.budget import headroom_bytes
from mlxserve.core.settings import EngineSettings, MemorySettings
from mlxserve.core.status import DeviceInfo
from mlxserve.core.units import GIB, MIB
from mlxserve.models.decoder import Decoder
from mlxserve.ops.cpu.ops import CpuOps
from mlxserve.ops.mlx.ops import MlxOps
from mlxserve.runtime.paged import scratch
from mlxserve.sizing.footprint import estimate_footprint, warn_if_lowered
from mlxserve.weights.loader import Loader
from tests import shrunk, tiny, to_gguf
from tests.ops.support import CountingCpuOps
from tests.support import ROOT, SMOLLM_135M, hub_model, third_party_data

CPU, GPU = DeviceInfo("CPU", False, 16 * GIB), DeviceInfo("GPU", True, 512 * GIB)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the CPU kernels are for Linux")
ARCHITECTURES = {
    "qwen2": {"model_type": "qwen2", "dtype": torch.float32},
    "moe": tiny.MOE | {"mlp_only_layers": [0]},
    "granite": tiny.GRANITE,
    "hybrid": tiny.HYBRID_MOE,
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    work = tmp_path_factory.mktemp("footprint")
    paths = {name: tiny.write_model(work / name, **options) for name, options in ARCHITECTURES.items()}
    paths["gguf"] = to_gguf.convert(paths["granite"], work / "model.gguf", "Q4_0")
    llama = tiny.write_model(work / "llama", "llama")
    mlx_lm.convert(str(llama), str(work / "affine"), quantize=True, q_bits=3, q_group_size=32)
    # mlx-lm reads the names that transformers 4 wrote.
    source = tiny.write_model(work / "next", **tiny.NEXT)
    old_style = {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "full_attention_interval": 2}
    tiny.edit_json(source / "config.json", **old_style)
    for name, folder in (("mixed", llama), ("mixed hybrid", source)):
        paths[name] = work / name
        mlx_lm.convert(
            str(folder), str(paths[name]), quantize=True, q_group_size=32, quant_predicate=mixed_bits
        )
    return paths | {"affine": work / "affine"}


def mixed_bits(path, module):
    if path.endswith(("v_proj", "down_proj", "in_proj_ba", "lm_head")):
        return {"bits": 8, "group_size": 32}
    return {"bits": 2, "group_size": 64} if ".1." in path else True


def load(checkpoint, ops, bits=None):
    loader = Loader(checkpoint, ops, bits, lambda progress: None)
    return Decoder(checkpoint.config, loader, ops, EngineSettings.page_tokens), loader.loaded_bytes


@pytest.mark.parametrize("device", [GPU, pytest.param(CPU, marks=on_linux)], ids=lambda device: device.name)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("qwen2", None),
        ("qwen2", 6),
        ("moe", 4),
        ("granite", 8),
        ("hybrid", 4),
        ("gguf", None),
        ("affine", None),
        ("mixed", None),
        ("mixed hybrid", None),
    ],
)
def test_weights_are_those_that_loading_gives(models, name, bits, dtype, device):
    checkpoint = open_checkpoint(models[name])
    ops = (MlxOps if device.is_gpu else CountingCpuOps)(getattr(mx, dtype))
    ops.block_types = frozenset(BLOCK_TYPES)  # as Metal's kernels take them
    loaded_bytes = load(checkpoint, ops, bits)[1] - getattr(ops, "packing_bytes", 0)
    settings = EngineSettings(checkpoint.path, dtype=dtype, quantize_bits=bits)
    for tensors in [checkpoint.tensors] if name == "gguf" else [checkpoint.tensors, None]:
        estimate = estimate_footprint(checkpoint.config, tensors, settings, device)
        assert estimate.weights_bytes == pytest.approx(loaded_bytes, rel=0 if device.is_gpu else 0.02)


@pytest.mark.parametrize("device", [GPU, pytest.param(CPU, marks=on_linux)], ids=lambda device: device.name)
@pytest.mark.parametrize("name", [*shrunk.MODELS, "mxfp4"])
def test_other_families_weights_too(shrunk_models, mxfp4_gpt_oss, name, device):
    checkpoint = open_checkpoint(mxfp4_gpt_oss.folder if name == "mxfp4" else shrunk_models(name))
    ops, bits = (MlxOps if device.is_gpu else CountingCpuOps)(mx.bfloat16), None if name == "mxfp4" else 8
    loaded_bytes = load(checkpoint, ops, bits)[1] - getattr(ops, "packing_bytes", 0)
    settings = EngineSettings(checkpoint.path, dtype="bfloat16", quantize_bits=bits)
    for tensors in (checkpoint.tensors, None):
        estimate = estimate_footprint(checkpoint.config, tensors, settings, device)
        assert estimate.weights_bytes == pytest.approx(loaded_bytes, rel=0.02)


@pytest.mark.parametrize("name", ["gemma-3-1b", "gemma-4-26B-A4B", "GLM-4.7-Flash"])
def test_other_families_real_configs_have_the_parameters_that_transformers_counts(name):
    values, footprint = qwen(name)
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**values.get("text_config", values))
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert footprint.weights_bytes == pytest.approx(2 * model.num_parameters(), rel=0.01)


def test_quantising_twice_is_refused(models):
    checkpoint = open_checkpoint(models["affine"])
    with pytest.raises(UserError, match="already quantised"):
        estimate_footprint(checkpoint.config, None, EngineSettings(checkpoint.path, quantize_bits=4), GPU)


def qwen(name):
    values = json.loads(third_party_data(f"configs/{name}.json").read_text())
    return values, estimate_footprint(parse_config(values, name), None, EngineSettings(ROOT), GPU)


def test_a_real_config_has_the_parameters_that_transformers_counts():
    values, footprint = qwen("Qwen3-30B-A3B")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**values))
    assert footprint.weights_bytes == 2 * model.num_parameters()
    # The model card's 3.3B active parameters include the embedding table, which is only looked up.
    table = model.get_input_embeddings().weight.numel()
    assert footprint.active_weights_bytes / 2 + table == pytest.approx(3.3e9, rel=0.02)
    assert 8.5 / 16 < qwen("Qwen3-30B-A3B-FP8")[1].weights_bytes / footprint.weights_bytes < 0.55


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_a_real_config_with_bits_for_single_modules(prefix):
    values = json.loads(third_party_data("configs/Qwen3.5-27B.json").read_text())
    text = values["text_config"]

    def weights_bytes(modules):
        config = parse_config(values | {"quantization": {"bits": 4, "group_size": 64} | modules}, "config")
        return estimate_footprint(config, None, EngineSettings(ROOT), GPU).weights_bytes

    layers = range(text["num_hidden_layers"])
    mlps = [f"{prefix}layers.{layer}.mlp.{part}_proj" for layer in layers for part in ("gate", "up", "down")]
    weights = len(mlps) * text["hidden_size"] * text["intermediate_size"]
    plain_bytes = weights_bytes({})
    assert weights_bytes(dict.fromkeys(mlps, True)) == plain_bytes
    assert weights_bytes({name: {"bits": 8} for name in mlps}) - plain_bytes == weights * 4 / 8
    assert weights_bytes(dict.fromkeys(mlps, False)) - plain_bytes == weights * (16 - 4.5) / 8


def test_a_real_hybrid_config_is_charged_its_text_weights_and_its_states():
    values, footprint = qwen("Qwen3.5-35B-A3B")
    with torch.device("meta"):
        text_config = transformers.AutoConfig.for_model(**values["text_config"])
        model = transformers.AutoModelForCausalLM.from_config(text_config)
    assert footprint.weights_bytes == pytest.approx(2 * model.num_parameters(), rel=1e-4)
    # 10 layers attend with 2 KV heads of 256. The other 30 have 32 heads of 128 by 128, and 3 rows of 8,192.
    assert footprint.shape.bytes_per_token == 10 * 2 * 2 * 256 * 2
    state_bytes = 30 * (32 * 128 * 128 + 3 * 8192) * 4
    assert (footprint.limits.snapshot_pages - 1) * footprint.shape.page_bytes >= state_bytes

    def on(limit_bytes, **settings):
        device, config = DeviceInfo("GPU", True, limit_bytes), parse_config(values, "config")
        return estimate_footprint(config, None, EngineSettings(ROOT, quantize_bits=4, **settings), device)

    one, nine = (on(512 * GIB, max_num_seqs=count).scratch_bytes for count in (1, 9))
    assert nine - one > 8 * state_bytes
    # On a Mac of 36 GB, fewer sequences and shorter deep chunks leave room for a long context.
    tight = on(27 * GIB).limits
    assert 8 <= tight.max_num_seqs < footprint.limits.max_num_seqs
    assert tight.max_model_len > 100_000


@pytest.mark.parametrize("served", ["hybrid", "qwen2"])
def test_a_draft_models_states_and_their_copies_are_in_the_budget(models, served):
    config, small = (open_checkpoint(models[name]).config for name in (served, "hybrid"))
    alone, both = (
        estimate_footprint(config, None, EngineSettings(ROOT), GPU, each) for each in (None, (small, None))
    )
    assert both.limits.draft_has_state
    assert both.scratch_bytes - alone.scratch_bytes >= 2 * both.limits.max_num_seqs * small.state_bytes


@on_linux
def test_a_real_models_scratch_is_covered_and_two_servers_fit_in_1280_mib():
    checkpoint = open_checkpoint(hub_model(SMOLLM_135M))
    config, limit_bytes = checkpoint.config, 1280 * MIB
    settings = EngineSettings(checkpoint.path, MemorySettings(limit_bytes))
    footprint = estimate_footprint(config, checkpoint.tensors, settings, CPU)
    model, _ = load(checkpoint, CpuOps(None, threads=2))
    measured_bytes = scratch.measure_scratch_bytes(model, checkpoint.text, footprint.limits, on_gpu=False)
    assert measured_bytes <= footprint.scratch_bytes < 1.5 * measured_bytes

    spare_bytes = limit_bytes - headroom_bytes(limit_bytes) - 2 * footprint.budget(limit_bytes).fixed_bytes
    assert spare_bytes // footprint.shape.charged_page_bytes * footprint.shape.page_tokens > 3000


@functools.cache
def real_config(name):
    return parse_config(qwen(name)[0], name)


def on_gpu(name, limit_bytes, **settings):
    config, device = real_config(name), DeviceInfo("GPU", True, limit_bytes)
    return estimate_footprint(config, None, EngineSettings(ROOT, quantize_bits=4, **settings), device)


@pytest.mark.parametrize("name", ["Qwen3-30B-A3B", "Qwen3.5-35B-A3B"])
@pytest.mark.parametrize(
    "asked",
    [{"max_step_tokens": 131072}, {"max_num_seqs": 1024}, {"max_step_tokens": 32768, "max_num_seqs": 256}],
)
def test_steps_that_were_sized_for_vllm_leave_the_room_that_the_default_does(name, asked):
    fitting = 0
    for limit_bytes in (int(size * GIB) for size in (19, 21.5, 24, 27, 48)):
        for context in (None, 32768):
            usual = on_gpu(name, limit_bytes, max_model_len=context)
            large = on_gpu(name, limit_bytes, max_model_len=context, **asked)
            usual_bytes, large_bytes = (each.budget(limit_bytes).free_bytes for each in (usual, large))
            needed_bytes = -(-(context or 1) // 32) * usual.shape.charged_page_bytes
            if usual_bytes >= needed_bytes:
                fitting += 1
                assert large_bytes >= max(needed_bytes, usual_bytes * 7 // 8)
                assert large.limits.max_step_tokens >= max(2048, large.limits.max_num_seqs)
    assert fitting > 4


def test_a_large_machine_takes_large_steps_and_a_lowered_flag_is_logged(caplog):
    asked = {"max_step_tokens": 131072, "max_num_seqs": 256}
    limits = on_gpu("Qwen3-30B-A3B", 384 * GIB, **asked).limits
    assert (limits.max_step_tokens, limits.max_num_seqs) == (8192, 256)
    warn_if_lowered(EngineSettings(ROOT, **asked), limits)
    (message,) = caplog.messages
    assert message.startswith("--max-num-batched-tokens is lowered from 131072 to 8192")
    assert on_gpu("Qwen3-30B-A3B", 19 * GIB, max_step_tokens=512).limits.max_step_tokens == 512
