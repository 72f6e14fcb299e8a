"""Qwen3-MoE and GraniteMoE through the whole engine, against transformers."""

import mlx.core as mx
import pytest
import torch
from safetensors.torch import load_file, save_file

from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.core.errors import UserError
from mlxserve.core.request import Request, Sampling
from mlxserve.models.decoder import Decoder
from mlxserve.ops.mlx.ops import MlxOps
from mlxserve.weights.loader import Loader
from tests import tiny
from tests.runtime.support import IMPLEMENTATIONS, engine_on, generate, logprob_errors
from tests.tiny import GRANITE, MOE

VARIANTS = {
    "normalised": MOE | {"norm_topk_prob": True},
    "not-normalised": MOE | {"norm_topk_prob": False},
    "some-dense-layers": MOE | {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "every-expert": MOE | {"num_experts_per_tok": 8},
    "granite": GRANITE,
}
# The first steps sort their tokens by expert, and the last ones have too few to.
REQUESTS = [
    Request(tiny.random_tokens(seed, length), 5, Sampling(seed=seed), logprobs=5, prompt_logprobs=1)
    for seed, length in enumerate((70, 3))
]


def worst_error(implementation, folder, reference=None):
    with engine_on(implementation, folder) as engine:
        results = zip(REQUESTS, generate(engine, REQUESTS), strict=True)
    return max(max(logprob_errors(reference or folder, request, outputs)) for request, outputs in results)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_equals_transformers(implementation, variant, tmp_path):
    assert worst_error(implementation, tiny.write_model(tmp_path, **VARIANTS[variant])) < 0.01


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("layout", ["stacked", "fused"])
def test_expert_layouts(implementation, layout, tmp_path):
    source = tiny.write_model(tmp_path / "source", **MOE)
    tensors = {name: t for shard in source.glob("*.safetensors") for name, t in load_file(shard).items()}
    for block in ("model.layers.0.mlp", "model.layers.1.mlp"):
        gate, up, down = (
            torch.stack([tensors.pop(f"{block}.experts.{expert}.{name}_proj.weight") for expert in range(8)])
            for name in ("gate", "up", "down")
        )
        if layout == "fused":
            tensors |= {
                f"{block}.experts.gate_up_proj": torch.cat([gate, up], 1),
                f"{block}.experts.down_proj": down,
            }
        else:
            stacks = {"gate": gate, "up": up, "down": down}
            tensors |= {f"{block}.switch_mlp.{name}_proj.weight": stack for name, stack in stacks.items()}
    folder = tiny.write_model(tmp_path / layout, **MOE)
    save_file(tensors, folder / "model.safetensors")
    assert not any(".experts.0." in name for name in open_checkpoint(folder).tensors)
    assert worst_error(implementation, folder, reference=source) < 0.01


def load(folder, ops, bits=None):
    checkpoint = open_checkpoint(folder)
    return Decoder(checkpoint.config, Loader(checkpoint, ops, bits, lambda progress: None), ops, 16)


def test_quantize_covers_experts_and_spares_routers(tmp_path):
    block = load(tiny.write_model(tmp_path, **MOE), MlxOps(mx.bfloat16), bits=4).stack.layers[0].mlp
    assert [
        part.bits for layer in (block.gate, block.weights.gate_up, block.weights.down) for part in layer.parts
    ] == [0, 4, 4]


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_step_is_one_graph_whose_size_ignores_the_number_of_experts(tmp_path, tokens):
    def primitives(experts):
        ops, seen = MlxOps(mx.float32), []
        model = load(tiny.write_model(tmp_path / str(experts), **MOE | {"num_experts": experts}), ops, bits=4)
        # Tracing fails on any wait for the device, since the inputs have no values.
        mx.export_function(
            seen.append, lambda x: model.stack.layers[0].mlp(ops, x, x), mx.zeros((tokens, 128))
        )
        return [node["name"] for node in seen if node["type"] == "primitive"]

    few, many = primitives(4), primitives(32)
    assert few == many
    assert few.count("GatherQMM") == 2
    assert ("ArgSort" in few) == (tokens == 40)


@pytest.mark.skipif(mx.metal.is_available(), reason="Metal has the kernel that MLX's CPU back end lacks")
def test_stock_mlx_refuses_16_bit_experts_on_a_cpu(tmp_path):
    with pytest.raises(UserError, match="--dtype float32"):
        load(tiny.write_model(tmp_path, **MOE), MlxOps(mx.bfloat16))
