"""Which of a file's types stay as they are, and that models compute the same either way."""

import json
import logging
import math

import gguf
import numpy as np
import pytest

from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.request import Request
from mlxserve.core.settings import EngineSettings, MemorySettings
from mlxserve.core.units import MIB
from mlxserve.ops.gguf_blocks import random_blocks
from mlxserve.ops.metal.choice import Timing
from mlxserve.runtime import backend
from mlxserve.runtime.autotune.tuning import Tuning
from mlxserve.runtime.device import CpuDevice
from mlxserve.runtime.startup import start_engine
from mlxserve.sizing.footprint import estimate_footprint
from tests import shrunk, shrunk_gguf, tiny, to_gguf
from tests.emulator import metal_available
from tests.product.support import run_command
from tests.runtime.support import IMPLEMENTATIONS, UnwiredGpu, engine_on, generate
from tests.support import third_party_data
from tests.weights.gguf.support import MOE, decoded_tensors, rewrite

Kind = gguf.GGMLQuantizationType
WIDE = {
    "hidden_size": 256,
    "moe_intermediate_size": 256,
    "intermediate_size": 256,
    "max_position_embeddings": 4096,
}


def in_blocks(source, out, kinds=("Q4_K", "Q6_K")):
    """Each matrix of whole blocks gets random ones, of each type in turn, as large as its floats were."""
    rng = np.random.default_rng(0)

    def change(tensors):
        for index, (name, values) in enumerate(tensors.items()):
            if values.ndim > 1 and values.shape[-1] % 256 == 0 and "gate_inp" not in name:
                kind = kinds[index % len(kinds)]
                blocks = random_blocks(rng, kind, *values.shape)
                gain = values.std() / gguf.quants.dequantize(blocks, Kind[kind]).std()
                halves = blocks.view(np.float16).reshape(-1, gguf.GGML_QUANT_SIZES[Kind[kind]][1] // 2)
                halves[:, [0, 1] if kind == "Q4_K" else [-1]] *= gain
                tensors[name] = (blocks, Kind[kind])
        return tensors

    return rewrite(source, out, change)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    work = tmp_path_factory.mktemp("moe")
    floats = to_gguf.convert(tiny.write_model(work / "model", **MOE | WIDE), work / "floats.gguf", "F32")
    return in_blocks(floats, work / "blocks.gguf")


def with_tiled_heads(work):
    sizes = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_value_head_dim": 64}
    return to_gguf.convert(
        tiny.write_model(work / "model", **tiny.HYBRID | sizes), work / "floats.gguf", "F32"
    )


def with_latents(work):
    return shrunk_gguf.convert(
        shrunk.write_model(work / "model", "glm", kv_lora_rank=256), work / "floats.gguf"
    )


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["stock", *IMPLEMENTATIONS[1:]])
@pytest.mark.parametrize(("write", "tensor"), [(with_tiled_heads, "ssm_out"), (with_latents, "attn_v_b")])
def test_blocks_that_cannot_be_rearranged_equal_their_floats(write, tensor, implementation, tmp_path):
    path = in_blocks(write(tmp_path), tmp_path / "blocks.gguf", ["Q6_K"])
    assert open_checkpoint(path).tensors[f"blk.0.{tensor}.weight"].dtype == "Q6_K"
    floats = rewrite(path, tmp_path / "decoded.gguf", lambda _: decoded_tensors(path))

    def logprobs(engine):
        [[output]] = generate(engine, [Request(tiny.random_tokens(0, 20), 1, prompt_logprobs=0)])
        return np.array([each.value for each in output.prompt_logprobs])

    with engine_on("mlx", floats) as engine:
        expected = logprobs(engine)
    if implementation == "stock":
        engine, info, _ = start_engine(EngineSettings(path, attention="gather"), CpuDevice())
        assert info.conversions == ("Q6_K as in the file",)
        errors = abs(logprobs(engine) - expected)
    else:
        with engine_on(implementation, path) as engine:
            errors = abs(logprobs(engine) - expected)
    assert np.median(errors) < 0.05 if implementation == "cpu" else errors.max() < 0.002


def file_bytes(path):
    return sum(entry.size_bytes for entry in open_checkpoint(path).tensors.values())


@pytest.mark.skipif("cpu" not in IMPLEMENTATIONS, reason="the CPU kernels are for Linux")
def test_on_the_cpu_the_plan_and_the_weights_are_the_size_of_the_file(moe):
    checkpoint, settings = open_checkpoint(moe), EngineSettings(moe)
    _, info, _ = start_engine(settings, CpuDevice())
    planned = estimate_footprint(checkpoint.config, checkpoint.tensors, settings, CpuDevice().info)
    assert info.weights_bytes == planned.weights_bytes == file_bytes(moe)


def start_on_a_mac(path, monkeypatch, repacked_seconds, failures=(), **settings):
    """The self-check and the timing are made up. Only the blocks' kernels are left in use."""
    timings = tuple(Timing("Q4_K", rows, 1, 1e-4, repacked_seconds) for rows in (1, 512))
    monkeypatch.setattr(backend, "usable_kernels", lambda shape: shape.block_types.split())
    monkeypatch.setattr(backend, "check_kernels", lambda shape: dict.fromkeys(failures, "it was wrong"))
    monkeypatch.setattr(backend, "tuned", lambda *_: Tuning({}, {}, "", timings, None))
    monkeypatch.setattr("mlxserve.runtime.paged.factory.choose_step_style", lambda *_: None)
    settings = {"max_step_tokens": 16, "max_num_seqs": 2, "speculative": "off"} | settings
    with metal_available():
        return start_engine(EngineSettings(path, **settings), UnwiredGpu())[1]


@pytest.mark.slow
@pytest.mark.metal
@pytest.mark.parametrize(
    ("repacked_seconds", "failures", "lines"),
    [
        (1e-4, [], ["Q4_K, Q6_K as in the file"]),
        (5e-5, [], ["Q6_K as in the file", "Q4_K repacked as 4-bit"]),
        (1e-4, ["Q6_K"], ["Q4_K as in the file", "Q6_K requantised to 8-bit"]),
    ],
)
def test_a_mac_converts_a_type_whose_kernel_is_slower_or_wrong(
    moe, monkeypatch, repacked_seconds, failures, lines
):
    info = start_on_a_mac(moe, monkeypatch, repacked_seconds, failures)
    assert [line.partition(":")[0] for line in info.conversions] == lines
    assert (info.weights_bytes <= file_bytes(moe)) == (len(lines) == 1)


@pytest.mark.metal
def test_a_faster_form_is_not_taken_at_the_cost_of_context(moe, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    checkpoint, memory = open_checkpoint(moe), MemorySettings(limit_bytes=320 * MIB)
    for _ in range(2):  # what is held for grammars goes by the limit
        settings = EngineSettings(moe, memory, max_step_tokens=16, max_num_seqs=2)
        footprint = estimate_footprint(checkpoint.config, checkpoint.tensors, settings, UnwiredGpu.info)
        memory = MemorySettings(
            memory.limit_bytes - footprint.budget(memory.limit_bytes).free_bytes + 2 * MIB
        )
    # The tests' own process is far larger than an engine's.
    monkeypatch.setattr("mlxserve.system.resident_bytes", lambda: 0)
    info = start_on_a_mac(moe, monkeypatch, 5e-5, memory=memory)
    assert info.conversions == ("Q4_K, Q6_K as in the file",)
    assert info.max_model_len < 4096
    assert "Q4_K would be faster" in caplog.text


def write_header_of_235b(path):
    """Has the types that llama.cpp gives a Q3_K_M, and a hole for the weights."""
    config = json.loads(third_party_data("configs/Qwen3-235B-A22B.json").read_text())
    (path.parent / "config.json").write_text(json.dumps(config))
    tiny.write_tokenizer(path.parent)
    config, writer = to_gguf.read_config(path.parent), gguf.GGUFWriter(path, "qwen3moe")
    to_gguf.write_config(writer, config)
    to_gguf.write_tokenizer(writer, path.parent, config, None)
    layer = {"attn_q": ("Q3_K", 8192, 4096), "attn_k": ("Q3_K", 512, 4096), "attn_v": ("Q4_K", 512, 4096)}
    layer |= {"attn_output": ("Q4_K", 4096, 8192), "ffn_gate_inp": ("F32", 128, 4096)}
    layer |= {f"ffn_{part}_exps": ("Q3_K", 128, 1536, 4096) for part in ("gate", "up")}
    layer |= {
        "ffn_down_exps": ("Q4_K", 128, 4096, 1536),
        "attn_norm": ("F32", 4096),
        "ffn_norm": ("F32", 4096),
    }
    layer |= {"attn_q_norm": ("F32", 128), "attn_k_norm": ("F32", 128)}
    tensors = {f"blk.{index}.{name}": each for index in range(94) for name, each in layer.items()}
    tensors |= {
        "token_embd": ("Q3_K", 151936, 4096),
        "output": ("Q6_K", 151936, 4096),
        "output_norm": ("F32", 4096),
    }
    total_bytes = 0
    for name, (kind, *shape) in tensors.items():
        inputs, size_bytes = gguf.GGML_QUANT_SIZES[Kind[kind]]
        total_bytes += (size_bytes := math.prod(shape) // inputs * size_bytes)
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), size_bytes, Kind[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        file.truncate(path.stat().st_size + total_bytes + 32)
    return total_bytes


def test_qwen3_235b_in_q3_k_m_fits_a_mac_of_192_gb(tmp_path):
    total_bytes = write_header_of_235b(path := tmp_path / "model.gguf")
    result = run_command(tmp_path, "plan", path, "--machine", "m2-ultra-192", "--json")
    path.unlink()
    report = json.loads(result.stdout)
    (model,) = report["models"]
    assert (report["fits"], model["max_model_len"], model["kept_types"]) == (
        True,
        40960,
        ["Q3_K", "Q4_K", "Q6_K"],
    )
    assert model["weights_bytes"] == pytest.approx(total_bytes, rel=0.002)
    assert total_bytes == pytest.approx(112e9, rel=0.01)
