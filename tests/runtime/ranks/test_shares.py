"""What each rank reads, put together again, is what one rank reads. No group is formed here."""

import json
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from mlxserve.checkpoint.families import parse_config
from mlxserve.checkpoint.gguf.loaded_formats import BLOCK_TYPES
from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.errors import UserError
from mlxserve.models.decoder import Decoder, LayerStack
from mlxserve.models.mlp import Moe
from mlxserve.ops.base import ExpertWeights
from mlxserve.ops.mlx.ops import MlxOps
from mlxserve.sizing.rank_budget import rank_footprint
from mlxserve.sizing.splitting import rank_config
from mlxserve.weights.loader import Loader
from tests import llama_cpp, tiny, to_gguf
from tests.runtime.ranks.support import local, settings_for
from tests.runtime.support import UnwiredGpu
from tests.support import third_party_data
from tests.weights.gguf.support import floats_of
from tests.weights.test_fp8 import BLOCK, encode

SMALL = {"num_hidden_layers": 1, "hidden_size": 256}
# A quarter of this width is neither a block of GGUF's K types nor one of FP8's scales.
MOE = tiny.MOE | SMALL | {"moe_intermediate_size": 256, "num_experts": 4}


def rewritten(folder, change, **config):
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= load_file(path)
        path.unlink()
    (folder / "model.safetensors.index.json").unlink()
    change(tensors, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", **config)
    return folder


def affine(folder):
    from mlx_lm.convert import convert

    plain = tiny.write_model(folder / "plain", **MOE)
    # mlx-lm knows these by their older names.
    tiny.edit_json(plain / "config.json", num_experts=MOE["num_experts"], rope_theta=1e4)
    convert(str(plain), str(folder / "mlx"), quantize=True, q_bits=6)
    return folder / "mlx"


def fp8(folder):
    def change(tensors, path):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[name], tensors[f"{name}_scale_inv"], _ = encode(tensors[name], np.random.default_rng(0))
        save_file(tensors, path)

    scheme = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [BLOCK] * 2}
    return rewritten(tiny.write_model(folder, **MOE), change, quantization_config=scheme)


def granite(folder):
    return tiny.write_model(folder / "plain", **tiny.GRANITE | SMALL | {"intermediate_size": 256})


FORMATS = {
    "biases": lambda folder: tiny.write_model(folder, "llama", attention_bias=True, mlp_bias=True, **SMALL),
    "separate experts": lambda folder: tiny.write_model(folder, dtype=torch.float16, **MOE),
    "fused experts": granite,
    "affine": affine,
    "fp8": fp8,
    "Q8_0": lambda folder: to_gguf.convert(granite(folder), folder / "model.gguf", "Q8_0"),
    "Q4_K_M": lambda folder: llama_cpp.quantize(
        to_gguf.convert(granite(folder), folder / "f16.gguf"), folder / "model.gguf", "Q4_K_M"
    ),
}


def load(checkpoint, settings, rank, block_types=()):
    """The only layer, and the bytes that the rank holds."""
    share = replace(checkpoint, config=rank_config(checkpoint.config, checkpoint.tensors, settings, rank))
    ops = MlxOps(mx.float32, frozenset(block_types))
    loader = Loader(share, ops, None, lambda progress: None)
    arguments = (share.config, loader, ops, 16, False)
    (layer,) = (LayerStack.load(*arguments) if rank else Decoder(*arguments).stack).layers
    loader.finish()
    return layer, loader.loaded_bytes


def values(linear):
    """With the bias as a last column."""
    weights = np.concatenate([floats_of(p) if p.bits else np.array(p.weight) for p in linear.parts], -2)
    biases = [np.array(part.bias) for part in linear.parts if part.bias is not None]
    return weights, np.concatenate(biases) if biases else np.zeros(weights.shape[:-1], np.float32)


def assert_split_by_outputs(whole, parts, sizes, copies):
    """`sizes` are those of a rank's joined modules, each of which lies on so many ranks."""
    for axis, expected, held in zip(
        (-2, -1), values(whole), zip(*map(values, parts), strict=True), strict=True
    ):
        modules = zip(*(np.split(each, np.cumsum(sizes)[:-1], axis) for each in held), strict=True)
        pieces = []
        for module, count in zip(modules, copies, strict=True):
            assert all(
                np.array_equal(each, module[rank // count * count]) for rank, each in enumerate(module)
            )
            pieces += module[::count]
        assert np.array_equal(np.concatenate(pieces, axis), expected)


def assert_split_by_inputs(whole, parts):
    (weights, bias), (held, biases) = values(whole), zip(*map(values, parts), strict=True)
    assert np.array_equal(np.concatenate(held, -1), weights)
    assert np.array_equal(sum(biases), bias)


@pytest.mark.parametrize("kind", FORMATS)
def test_four_shares_make_the_whole(kind, tmp_path):
    checkpoint = open_checkpoint(FORMATS[kind](tmp_path))
    config = checkpoint.config
    whole, whole_bytes = load(checkpoint, settings_for(tmp_path, None), 0)
    for expert_parallel in {False, bool(config.moes)}:
        settings = settings_for(tmp_path, local(4, expert_parallel=expert_parallel))
        layers, sizes = zip(*(load(checkpoint, settings, rank) for rank in range(4)), strict=True)
        attention, mlp = [layer.mixer for layer in layers], [mlp_of(layer) for layer in layers]
        assert_split_by_outputs(whole.mixer.qkv_proj, [a.qkv_proj for a in attention], [64] * 3, [1, 2, 2])
        assert_split_by_inputs(whole.mixer.out_proj, [a.out_proj for a in attention])
        if expert_parallel:
            for name in ("gate_up", "down"):
                held = np.concatenate([values(getattr(each, name))[0] for each in mlp])
                assert np.array_equal(held, values(getattr(mlp_of(whole), name))[0])
        else:
            width = config.layers[0].mlp.width // 4
            assert_split_by_outputs(mlp_of(whole).gate_up, [m.gate_up for m in mlp], [width] * 2, [1, 1])
            assert_split_by_inputs(mlp_of(whole).down, [m.down for m in mlp])

        assert max(sizes[1:]) < 0.3 * whole_bytes
        for rank in range(4):
            _, size_bytes = load(checkpoint, settings, rank, BLOCK_TYPES)
            planned = rank_footprint((config, checkpoint.tensors), settings, UnwiredGpu.info, rank)
            assert planned.weights_bytes == pytest.approx(size_bytes, rel=0.01)


def qwen(name):
    return parse_config(json.loads(third_party_data(f"configs/{name}.json").read_text()), name)


@pytest.mark.parametrize(
    ("name", "size", "options", "message"),
    [
        ("Qwen3-0.6B", 3, {}, r"its 16 attention heads\. The sizes that divide it are 1, 2, 4, 8, 16\.$"),
        (
            "Qwen3-30B-A3B",
            8,
            {"quantize_bits": 4},
            r"768, quantised in groups of 64.* 1, 2, 4\. Or add --enable",
        ),
        ("Qwen3.5-35B-A3B", 2, {}, "recurrent layers"),
    ],
)
def test_a_size_that_does_not_divide(name, size, options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        rank_config(qwen(name), None, settings_for(tmp_path, local(size), **options), 0)


def mlp_of(layer):
    mlp = layer.mlp
    return mlp.weights if isinstance(mlp, Moe) else ExpertWeights(mlp.gate_up_proj, mlp.down_proj)
