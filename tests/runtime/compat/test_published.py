"""Models in the form that their makers publish: what `plan` accepts is served, at the size that it gives."""

import json

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mlxserve.checkpoint.compat.config import CompatConfig
from mlxserve.core.request import Request
from mlxserve.core.settings import EngineSettings
from mlxserve.runtime.compat.probe import probe_sizes
from mlxserve.sizing.compat_probe import Recipe
from mlxserve.sizing.footprint import estimate_footprint
from mlxserve.sizing.preflight import read_headers
from tests import tiny
from tests.runtime.compat.support import start
from tests.runtime.support import UnwiredGpu, generate
from tests.support import third_party_data

PROMPT = tiny.random_tokens(0, 20)
SMALL = {
    "vocab_size": tiny.VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "num_hidden_layers": 6,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts": 8,
    "num_local_experts": 8,
    "n_routed_experts": 8,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": tiny.IM_END,
}
SMALL_TOWER = {"depth": 1, "num_hidden_layers": 1, "intermediate_size": 32, "deepstack_visual_indexes": []}


def shrunk(values, sizes=SMALL):
    """Only the sizes change: every key stays where and as its maker wrote it."""
    values = {key: sizes.get(key, value) for key, value in values.items()}
    if "layer_types" in values:
        values["layer_types"] = values["layer_types"][: SMALL["num_hidden_layers"]]
    for key, inner in (("text_config", SMALL), ("vision_config", SMALL_TOWER)):
        if key in values:
            values[key] = shrunk(values[key], inner)
    return values


def write_published(folder, name, **text_changes):
    """Returns transformers' model. The folder has the maker's config, not the one that transformers saves."""
    values = shrunk(json.loads(third_party_data(f"configs/{name}.json").read_text()))
    values.pop("quantization_config", None)
    values.get("text_config", values).update(text_changes)
    if "num_experts" in text_changes:
        values["model_type"] += "_moe"
    sees = "vision_config" in values
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(**json.loads(json.dumps(values))))
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, 0.1)
    model.float().eval().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(values))
    tiny.write_tokenizer(folder)
    return model


def served(folder, **settings):
    """The prompt's logprobs, and what start-up says."""
    engine, info = start("mlx", folder, attention="gather", max_model_len=256, **settings)
    [[output]] = generate(engine, [Request(PROMPT, 1, prompt_logprobs=0)])
    return np.array([logprob.value for logprob in output.prompt_logprobs]), info


def of_prompt(logits):
    logits = np.array(logits, np.float64)[0, :-1]
    return (logits - np.logaddexp.reduce(logits, -1, keepdims=True))[range(len(logits)), PROMPT[1:]]


def reference(model):
    with torch.no_grad():
        return of_prompt(model(input_ids=torch.tensor([PROMPT])).logits.numpy())


def planned_bytes(folder):
    """By the config alone, as for a model that is still on the hub."""
    config, _ = read_headers(folder)
    settings, device = EngineSettings(folder, dtype="float32"), UnwiredGpu.info
    if isinstance(config, CompatConfig):
        return probe_sizes(Recipe.of(config, None, settings, device)).weights_bytes
    return estimate_footprint(config, None, settings, device).weights_bytes


VL_EXPERTS = {
    "model_type": "qwen3_vl_moe_text",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
}
OTHERS = "GLM-4.7-Flash Ministral-3-3B Qwen3-0.6B Qwen3-30B-A3B Qwen3.5-27B Qwen3.5-35B-A3B gemma-3-1b"


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("Qwen3-VL-8B", {}),
        pytest.param("Qwen3-VL-8B", VL_EXPERTS, marks=pytest.mark.slow),
        *(
            pytest.param(name, {}, marks=pytest.mark.slow)
            for name in (*OTHERS.split(), "gemma-4-26B-A4B", "gpt-oss-20b")
        ),
    ],
)
def test_a_makers_config_is_planned_and_served(name, changes, tmp_path):
    model = write_published(tmp_path, name, **changes)
    logprobs, info = served(tmp_path)
    assert abs(logprobs - reference(model)).max() < 0.02
    assert planned_bytes(tmp_path) == info.weights_bytes


def test_qwen3_vls_experts_as_qwen_publishes_them(tmp_path):
    model = write_published(tmp_path, "Qwen3-VL-8B", **VL_EXPERTS, num_hidden_layers=2)
    tiny.edit_weights(tmp_path, lambda name, old: old.mT.contiguous() if ".experts." in name else old)
    assert abs(served(tmp_path)[0] - reference(model)).max() < 0.02


def test_ministral_in_fp8_as_mistral_publishes_it(tmp_path):
    model = write_published(tmp_path, "Ministral-3-3B")
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if "language_model" in name and name.endswith("_proj.weight")]:
        scale = tensors[name].abs().max() / 448
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scale
        tensors[name.replace("weight", "activation_scale")] = torch.tensor(0.1)
        decoded = tensors[name].float() * scale
        model.model.language_model.get_parameter(name[name.index("layers.") :]).data = decoded
    save_file(tensors, tmp_path / "model.safetensors")
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    tiny.edit_json(tmp_path / "config.json", quantization_config=scheme)
    logprobs, info = served(tmp_path)
    assert abs(logprobs - reference(model)).max() < 0.02
    assert planned_bytes(tmp_path) == info.weights_bytes


def test_awq_of_a_dense_model(tmp_path):
    """AutoAWQ stores [inputs, outputs / 8], with eight outputs in a word in the order below."""
    model, rng = write_published(tmp_path, "Qwen3-8B", num_hidden_layers=2), np.random.default_rng(0)

    def packed(codes):
        words = codes.reshape(len(codes), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]] << 4 * np.arange(8)
        return torch.tensor(words.sum(-1).astype(np.uint32).view(np.int32))

    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        outputs, inputs = tensors.pop(name).shape
        codes, zeros = rng.integers(0, 16, (inputs, outputs)), rng.integers(6, 10, (inputs // 32, outputs))
        scales = torch.tensor(rng.uniform(0.01, 0.03, zeros.shape), dtype=torch.float32)
        parts = {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales}
        tensors |= {name.replace("weight", part): values for part, values in parts.items()}
        steps = torch.tensor(codes - zeros.repeat(32, 0))
        model.get_parameter(name).data = (steps * scales.repeat_interleave(32, 0)).T
    save_file(tensors, tmp_path / "model.safetensors")
    scheme = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
    tiny.edit_json(tmp_path / "config.json", quantization_config=scheme)
    logprobs, info = served(tmp_path)
    assert abs(logprobs - reference(model)).max() < 0.02
    assert planned_bytes(tmp_path) == info.weights_bytes


def test_an_affine_conversion_with_mxfp8_on_single_modules_goes_to_compat(tmp_path):
    def recipe(path, module):
        if "switch_mlp" in path:
            return {"mode": "mxfp8", "bits": 8, "group_size": 32}
        return {"bits": 8, "group_size": 32} if path.endswith("v_proj") else True

    write_published(source := tmp_path / "source", "Qwen3-30B-A3B", num_hidden_layers=2)
    folder = tmp_path / "mixed"
    options = {"quantize": True, "q_group_size": 32, "quant_predicate": recipe, "dtype": "float32"}
    mlx_lm.convert(str(source), str(folder), **options)
    logprobs, info = served(folder)
    assert "compat" in info.runner[0]
    assert "mxfp8 quantisation" in info.runner[0]
    assert abs(logprobs - of_prompt(mlx_lm.load(str(folder))[0](mx.array([PROMPT])))).max() < 0.02
    assert planned_bytes(folder) == info.weights_bytes


def test_shards_with_a_stale_index(compat_model, tmp_path):
    source = compat_model("gemma3")
    folder = tmp_path / "stale"
    folder.mkdir()
    tensors = [item for path in source.glob("*.safetensors") for item in load_file(path).items()]
    for part in (1, 2):
        save_file(dict(tensors[part - 1 :: 2]), folder / f"model-0000{part}-of-00002.safetensors")
    index = {"weight_map": {name: "model-00001-of-00005.safetensors" for name, _ in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text((source / "config.json").read_text())
    tiny.write_tokenizer(folder)
    assert read_headers(folder)[1].keys() == dict(tensors).keys()
    assert served(folder)[0].tolist() == served(source)[0].tolist()
