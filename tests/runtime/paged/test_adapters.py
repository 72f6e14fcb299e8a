"""LoRA adapters in the real engine, against transformers on the merged weights."""

import contextlib
import json
import shutil

import mlx.core as mx
import pytest
import torch
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_model
from safetensors.torch import load_file, save_file

from mlxserve.core.errors import UserError
from mlxserve.core.settings import SharingSettings
from tests import tiny
from tests.runtime.paged.test_families import FASTEST
from tests.runtime.paged.test_hybrid import request_for
from tests.runtime.support import IMPLEMENTATIONS, engine_on, generate, logprob_errors

REQUEST = request_for(tiny.random_tokens(0, 40), 4)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("base"), dtype=torch.float32)


def peft_adapter(base, folder, seed=0, ends=("q_proj", "v_proj", "up_proj", "down_proj"), **options):
    """Returns the adapter as PEFT saves it, and the model with B @ A * alpha / rank added."""
    (adapter := folder / "adapter").mkdir(parents=True)
    merged, generator, tensors = (
        shutil.copytree(base, folder / "merged"),
        torch.Generator().manual_seed(seed),
        {},
    )

    def adapted(name, weight):
        if not name.removesuffix(".weight").endswith(ends):
            return weight
        down, up = (
            0.05 * torch.randn(size, generator=generator) for size in ((4, weight.shape[1]), (len(weight), 4))
        )
        module = f"base_model.model.{name.removesuffix('.weight')}"
        tensors[f"{module}.lora_A.weight"], tensors[f"{module}.lora_B.weight"] = down, up
        return weight + up @ down * 12 / (2 if options.get("use_rslora") else 4)

    tiny.edit_weights(merged, adapted)
    save_file(tensors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 12} | options)
    )
    return adapter, merged


def mlx_lm_adapter(base, folder):
    """Returns the adapter as mlx-lm's trainer saves it, and the model as mlx-lm fuses it."""
    (adapter := folder / "adapter").mkdir()
    model, parameters = load_model(base)[0], {"rank": 4, "scale": 3.0, "dropout": 0.0}
    model.freeze()
    mx.random.seed(0)
    linear_to_lora_layers(model, 1, parameters)
    layers = {name: module for name, module in model.named_modules() if hasattr(module, "lora_b")}
    for module in layers.values():
        module.lora_b = 0.05 * mx.random.normal(module.lora_b.shape)
    mx.save_safetensors(adapter / "adapters.safetensors", dict(tree_flatten(model.trainable_parameters())))
    config = {"fine_tune_type": "lora", "num_layers": 1, "lora_parameters": parameters}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    fused = {f"{name}.weight": torch.tensor(module.fuse().weight.tolist()) for name, module in layers.items()}

    def with_fused(name, weight):
        block, _, rest = name.partition(".experts.")
        if not rest:
            return fused.get(name, weight)
        expert, _, projection = rest.partition(".")
        stack = fused.get(f"{block}.switch_mlp.{projection}")
        return weight if stack is None else stack[int(expert)].clone()

    tiny.edit_weights(merged := shutil.copytree(base, folder / "merged"), with_fused)
    return adapter, merged


def errors(implementation, base, adapter, merged, **settings):
    """The worst error against the merged weights, and against the base model's."""
    with engine_on(implementation, base, adapter_path=adapter, **settings) as engine:
        (outputs,) = generate(engine, [REQUEST])
    return [max(logprob_errors(each, REQUEST, outputs)) for each in (merged, base)]


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("write", [peft_adapter, mlx_lm_adapter])
def test_an_adapter_equals_its_merged_weights(base, tmp_path, write, implementation):
    error, difference = errors(implementation, base, *write(base, tmp_path))
    assert error < 0.002 < 0.2 < difference


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_beside_quantised_weights_it_adds_only_their_own_error(base, tmp_path, implementation):
    error, difference = errors(
        implementation, base, *peft_adapter(base, tmp_path, use_rslora=True), quantize_bits=8
    )
    assert 10 * error < difference


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_it_is_not_rounded_into_16_bit_weights(base, tmp_path, implementation):
    rounded, stored = (shutil.copytree(base, tmp_path / name) for name in ("rounded", "stored"))
    tiny.edit_weights(rounded, lambda name, weight: weight.bfloat16().float())
    tiny.edit_weights(stored, lambda name, weight: weight.bfloat16())
    error, _ = errors(implementation, stored, *peft_adapter(rounded, tmp_path), dtype="float32")
    assert error < 0.002


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_every_projection_of_a_hybrid(tmp_path, implementation):
    base = tiny.write_model(tmp_path / "base", dtype=torch.float32, **tiny.HYBRID)
    adapter = peft_adapter(base, tmp_path, ends=("_proj", "_proj_qkv", "_proj_z", "_proj_a", "_proj_b"))
    error, difference = errors(implementation, base, *adapter)
    assert error < 0.002 < 0.1 < difference


@pytest.mark.slow
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("name", ["gemma4-small", "glm", "gpt-oss"])
def test_the_attention_of_other_families(shrunk_models, tmp_path, name, implementation):
    base, ends = shrunk_models(name), ("q_proj", "k_proj", "o_proj", "q_a_proj", "q_b_proj", "_with_mqa")
    widened = shutil.copytree(base, tmp_path / "base")
    tiny.edit_weights(widened, lambda name, weight: weight.float())
    error, difference = errors(implementation, base, *peft_adapter(widened, tmp_path, ends=ends))
    assert error < 0.002 < 0.05 < difference


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_mlx_lms_adapter_for_experts(tmp_path, implementation):
    (base := tmp_path / "base").mkdir()
    tiny.write_model(base, dtype=torch.float32, **tiny.MOE)
    tiny.edit_json(base / "config.json", rope_theta=1e4, num_experts=8)
    error, difference = errors(implementation, base, *mlx_lm_adapter(base, tmp_path))
    assert error < 0.002 < 0.1 < difference


def test_no_adapter_hits_the_prompts_that_another_or_the_base_model_cached(base, tmp_path):
    first, second = (peft_adapter(base, tmp_path / str(seed), seed)[0] for seed in range(2))

    def cached_tokens(adapter):
        settings = {"adapter_path": adapter, "sharing": SharingSettings(home=tmp_path)}
        with engine_on(FASTEST, base, **settings) as engine, contextlib.closing(engine):
            return generate(engine, [request_for(tiny.random_tokens(0, 70), 1)])[0][0].cached_tokens

    assert [cached_tokens(each) for each in (None, first, first, None)] == [0, 0, 64, 64]
    shutil.copytree(second, first, dirs_exist_ok=True)  # as training does
    assert cached_tokens(first) == 0


@pytest.mark.parametrize(
    ("fault", "cause"), [("dora", "use_dora"), ("shape", "has the shape"), ("module", "match none")]
)
def test_what_cannot_be_applied_is_refused(base, tmp_path, fault, cause):
    adapter, _ = peft_adapter(base, tmp_path, use_dora=fault == "dora")
    tensors = load_file(path := adapter / "adapter_model.safetensors")
    changed = {
        name.replace("layers.1", "layers.7") if fault == "module" else name: each[:2]
        if fault == "shape"
        else each
        for name, each in tensors.items()
    }
    save_file(changed, path)
    with pytest.raises(UserError, match=cause), engine_on(FASTEST, base, adapter_path=adapter):
        pass
