"""Memory, the summary, --quantize, and files whose tensors are wrong."""

import os
import subprocess
import sys
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
import torch

from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.errors import UserError
from mlxserve.core.units import format_size
from mlxserve.ops.mlx.ops import MlxOps
from mlxserve.sizing import weight_sizes
from mlxserve.weights.gguf.reader import GgufReader
from tests import llama_cpp, tiny, to_gguf
from tests.ops.support import CountingCpuOps
from tests.support import ROOT
from tests.weights.gguf.support import ALL_OPS, MOE, load, rewrite
from tests.weights.test_loader import prompt_logprobs

# The growth of the resident set, in a process of its own. Writing 5 resets the kernel's high-water mark.
MEASURE_RESIDENT_PEAK = """
import re, sys
from pathlib import Path
from tests.weights.gguf.support import CpuOps, load

def status_bytes(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

ops = CpuOps(None)
Path("/proc/self/clear_refs").write_text("5")
before = status_bytes("VmRSS")
model, loaded_bytes, _ = load(Path(sys.argv[1]), ops)
print(status_bytes("VmHWM") - before - loaded_bytes)
"""


@pytest.fixture(scope="module")
def moe_folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("moe"), **MOE)


@pytest.fixture(scope="module")
def moe_floats(moe_folder):
    return to_gguf.convert(moe_folder, moe_folder.parent / "moe-f32.gguf", "F32")


@pytest.fixture(scope="module")
def large_moe(tmp_path_factory):
    """Stacks of experts that are large beside the noise in a process's memory, as Q4_K and Q6_K."""
    work = tmp_path_factory.mktemp("large")
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 1}
    floats = to_gguf.convert(tiny.write_model(work / "source", **MOE | sizes), work / "f16.gguf")

    def repeat_experts(tensors):
        return {
            name: np.concatenate([data] * 96) if "_exps" in name or "gate_inp" in name else data
            for name, data in tensors.items()
        }

    small = llama_cpp.quantize(floats, work / "small.gguf", "Q4_K_M")
    return rewrite(small, work / "large.gguf", repeat_experts, {"qwen3moe.expert_count": 96 * 8})


def largest_tensor_bytes(path):
    return max(entry.size_bytes for entry in open_checkpoint(path).tensors.values())


def estimated_bytes(path, bits=None, on_cpu_kernels=False):
    checkpoint = open_checkpoint(path)
    stored = weight_sizes.stored_tensors(checkpoint.config, checkpoint.tensors)
    loading = weight_sizes.Loading(2, on_cpu_kernels, bits, frozenset())
    return weight_sizes.weights_bytes(checkpoint.config, stored, loading)[0]


def test_mlx_peaks_within_twice_the_largest_tensor(large_moe):
    ops, results = MlxOps(mx.bfloat16), []
    peak_bytes = ops.peak_bytes(lambda: results.append(load(large_moe, ops)))
    [(_, loaded_bytes, _)] = results
    assert loaded_bytes <= peak_bytes <= loaded_bytes + 2 * largest_tensor_bytes(large_moe)
    assert estimated_bytes(large_moe) == loaded_bytes


@pytest.mark.skipif(sys.platform != "linux", reason="the CPU kernels are for Linux")
def test_the_resident_set_peaks_within_twice_the_largest_tensor(large_moe):
    command = [sys.executable, "-c", MEASURE_RESIDENT_PEAK, str(large_moe)]
    excess_bytes = int(subprocess.check_output(command, cwd=ROOT, timeout=120))
    assert 0 < excess_bytes <= 2 * largest_tensor_bytes(large_moe)


def test_the_summary_says_what_was_converted(moe_folder, moe_floats, tmp_path):
    path = to_gguf.convert(moe_folder, tmp_path / "model.gguf", "Q4_0")
    file_bytes = sum(e.size_bytes for e in open_checkpoint(path).tensors.values() if e.dtype == "Q4_0")
    sizes = f"{format_size(file_bytes)} -> {format_size(file_bytes * 5 / 4.5)}"
    assert load(path, MlxOps(mx.float16))[2] == [f"Q4_0 repacked as 4-bit: {sizes}"]
    assert load(moe_floats, MlxOps(mx.float32))[2] == []
    with pytest.raises(UserError, match="already quantised"):
        load(path, MlxOps(mx.float16), bits=4)


@pytest.mark.slow
@pytest.mark.parametrize("ops", ALL_OPS)
@pytest.mark.parametrize(("dtype", "torch_dtype"), [("F16", torch.float16), ("BF16", torch.bfloat16)])
def test_quantising_a_float_file_equals_quantising_its_safetensors(ops, dtype, torch_dtype, tmp_path):
    folder = tiny.write_model(tmp_path / "source", dtype=torch_dtype, **MOE)
    path = to_gguf.convert(folder, tmp_path / "model.gguf", dtype)
    implementation = "mlx" if ops is MlxOps else "cpu"
    ours, expected = (prompt_logprobs(implementation, each, quantize_bits=4) for each in (path, folder))
    np.testing.assert_allclose(ours, expected, atol=1e-3)
    counting = (MlxOps if ops is MlxOps else CountingCpuOps)(mx.float16)
    loaded_bytes = load(path, counting, bits=4)[1] - getattr(counting, "packing_bytes", 0)
    assert estimated_bytes(path, 4, ops is not MlxOps) == pytest.approx(loaded_bytes, rel=0.02)


UP = "blk.1.ffn_up_exps.weight"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t | {UP: t[UP][:7]}, rf"{UP} has the shape \[7, 96, 128\].*\[8, 96, 128\]"),
        (lambda t: {name: t[name] for name in t if name != UP}, f"{UP} is missing"),
        (lambda t: t | {"blk.0.extra.weight": t[UP]}, "with the tensor blk.0.extra.weight is not supported"),
        (lambda t: t | {"blk.0.ffn_up.weight": t[UP]}, "no place for 1 of the tensors, such as blk.0.ffn_up"),
    ],
)
def test_wrong_tensors_are_named(moe_floats, tmp_path, change, words):
    with pytest.raises(UserError, match=words):
        load(rewrite(moe_floats, tmp_path / "model.gguf", change), MlxOps(mx.float32))


def test_a_quantised_norm(moe_floats):
    checkpoint = open_checkpoint(moe_floats)
    tensors = {name: replace(entry, dtype="Q8_0") for name, entry in checkpoint.tensors.items()}
    with pytest.raises(UserError, match=r"output_norm.weight is of type Q8_0"):
        GgufReader(replace(checkpoint, tensors=tensors), MlxOps(mx.float32)).floats("model.norm.weight", 128)


@pytest.mark.filterwarnings("error")
def test_damage_inside_a_tensor(moe_folder, tmp_path):
    path = to_gguf.convert(moe_folder, tmp_path / "model.gguf", "Q8_0")
    checkpoint = open_checkpoint(path)
    entry = checkpoint.tensors["token_embd.weight"]

    def read():
        GgufReader(checkpoint, MlxOps(mx.float16)).matrix("model.embed_tokens", *entry.shape)

    with path.open("r+b") as file:
        file.seek(entry.offset_bytes)
        file.write(np.float16("inf").tobytes())
    with pytest.raises(UserError, match=r"token_embd.weight holds weights that are infinite"):
        read()
    os.truncate(path, entry.offset_bytes + 100)
    with pytest.raises(UserError, match=r"ends inside the tensor token_embd.weight"):
        read()
    path.unlink()
    with pytest.raises(UserError, match=r"Cannot read .*No such file"):
        read()
