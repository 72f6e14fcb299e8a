"""Gemma, gpt-oss, GLM and DeepSeek from GGUF, against transformers. llama.cpp vouches for the files."""

import gguf
import mlx.core as mx
import numpy as np
import pytest

from tests import llama_cpp, shrunk, shrunk_gguf, tiny
from tests.checkpoint.gguf.support import refusal
from tests.runtime.paged.test_families import assert_quantised_match
from tests.runtime.paged.test_parity import check, request
from tests.runtime.support import IMPLEMENTATIONS, engine_on
from tests.weights.gguf.support import ALL_OPS, load, rewrite

REQUEST = request(tiny.random_tokens(0, 50), 4, prompt_logprobs=1)


@pytest.fixture(scope="module")
def files(shrunk_models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    return {name: shrunk_gguf.convert(shrunk_models(name), folder / f"{name}.gguf") for name in shrunk.MODELS}


@pytest.mark.parametrize("name", shrunk.MODELS)
def test_llama_cpp_reads_the_file_as_the_same_model(shrunk_models, files, name, tmp_path):
    tokens, logprobs = llama_cpp.next_logprobs(
        files[name], "A text that is well over two windows long.", tmp_path
    )
    # Its KV is float16.
    assert np.abs(logprobs - tiny.reference_logprobs(shrunk_models(name), tokens)[-1]).max() < 0.1


@pytest.mark.parametrize("implementation", ["mlx", *IMPLEMENTATIONS[2:]])
@pytest.mark.parametrize("name", shrunk.MODELS)
def test_equals_transformers(shrunk_models, files, name, implementation):
    with engine_on(implementation, files[name]) as engine:
        check(engine, shrunk_models(name), REQUEST)


def renamed(*pairs):
    def change(tensors):
        for old, new in pairs:
            tensors = {name.replace(old, new): values for name, values in tensors.items()}
        return tensors | {"v.blk.0.attn_q.weight": np.ones((4, 4), np.float32)}

    return change


def join_latent_parts(tensors):
    for layer in range(2):
        keys, values = (tensors.pop(f"blk.{layer}.attn_{part}_b.weight") for part in "kv")
        joined = np.concatenate([keys.transpose(0, 2, 1), values], axis=1)
        tensors[f"blk.{layer}.attn_kv_b.weight"] = joined.reshape(-1, joined.shape[-1])
    return tensors


def split_experts(tensors):
    for name in [name for name in tensors if "gate_up" in name]:
        halves = np.split(tensors.pop(name), 2, axis=1)
        tensors |= {
            name.replace("gate_up", part): half.copy()
            for part, half in zip(("gate", "up"), halves, strict=True)
        }
    return renamed(("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"))(tensors)


OTHER_LAYOUTS = {
    "Ollama's gptoss": (
        "gpt-oss",
        renamed(("attn_output", "attn_out"), ("sinks.weight", "sinks"), ("post_attention_norm", "ffn_norm")),
        {"gptoss.rope.scaling.type": None, "gptoss.expert_feed_forward_length": None},
        "gptoss",
    ),
    "Ollama's glm4moelite": ("glm", renamed(), {"glm4moelite.expert_gating_func": None}, "glm4moelite"),
    "Ollama's gemma3": (
        "gemma3",
        renamed(),
        {
            "gemma3.context_length": 131072,
            "gemma3.rope.global.freq_base": 1e6,
            "gemma3.rope.local.freq_base": 1e4,
        }
        | {
            f"gemma3.rope.{key}": None
            for key in ("freq_base", "freq_base_swa", "scaling.type", "scaling.factor")
        },
        None,
    ),
    "Ollama's gemma4": ("gemma4", split_experts, {}, None),
    "llama.cpp's first deepseek2": ("deepseek", join_latent_parts, {}, None),
}


@pytest.mark.parametrize("layout", OTHER_LAYOUTS)
def test_other_converters_layouts(shrunk_models, files, layout, tmp_path):
    name, *changes = OTHER_LAYOUTS[layout]
    with engine_on(IMPLEMENTATIONS[-1], rewrite(files[name], tmp_path / "m.gguf", *changes)) as engine:
        check(engine, shrunk_models(name), REQUEST)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_mxfp4_experts_equal_transformers(mxfp4_gpt_oss, implementation, tmp_path):
    path = shrunk_gguf.convert(mxfp4_gpt_oss.rounded, tmp_path / "m.gguf", "MXFP4")
    with engine_on(implementation, path) as engine:
        assert_quantised_match(engine, implementation, mxfp4_gpt_oss.rounded)


@pytest.mark.parametrize("ops", ALL_OPS)
def test_mxfp4_experts_take_the_memory_that_they_take_in_the_file(mxfp4_gpt_oss, ops, tmp_path):
    paths = [shrunk_gguf.convert(mxfp4_gpt_oss.rounded, tmp_path / kind, kind) for kind in ("F32", "MXFP4")]
    stored = [sum(each.n_bytes for each in gguf.GGUFReader(path).tensors) for path in paths]
    loaded = [load(path, ops(mx.float32))[1] for path in paths]
    assert loaded[0] - loaded[1] == stored[0] - stored[1]


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("glm", {"deepseek2.expert_gating_func": 1}, "biased sigmoid router"),
        ("glm", {"deepseek2.attention.temperature_scale": 0.1}, "scales its queries"),
        ("gemma4", {"gemma4.rope.dimension_count": 64}, "rotated size"),
        ("gemma4", {"gemma4.attention.head_count_kv": [2, 2]}, "head_count_kv"),
        ("gemma4-small", {"gemma4.attention.shared_kv_layers": 3}, "shares KV with no layer like it"),
        ("gpt-oss", {"gpt-oss.expert_weights_scale": 2.0}, "scaling the experts' weights"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(files, name, settings, words, tmp_path):
    assert words in refusal(rewrite(files[name], tmp_path / "m.gguf", dict, settings))
