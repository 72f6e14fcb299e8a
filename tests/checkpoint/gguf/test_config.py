"""The config of a GGUF file equals that of the checkpoint that it was converted from."""

import numpy as np
import pytest

from mlxserve.checkpoint.layer_spec import RopeConfig
from mlxserve.checkpoint.opening import open_checkpoint
from mlxserve.models.rope import inverse_frequencies, score_gain
from tests import tiny
from tests.checkpoint.gguf.support import WIDTH, refusal, write
from tests.to_gguf import convert

LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "qwen3 with YaRN": {"rope": tiny.YARN},
    "qwen2, tied": {"model_type": "qwen2", "tie_word_embeddings": True},
    "llama with biases": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "llama, linear": {"model_type": "llama", "rope": {"rope_type": "linear", "factor": 2.0}},
    "llama 3": {"model_type": "llama", "rope": tiny.YARN | LLAMA3},
    "qwen3_moe": tiny.MOE | {"norm_topk_prob": True},
    "granitemoe": tiny.GRANITE,
}
VECTOR = np.ones(4, np.float32)


@pytest.mark.parametrize("name", MODELS)
def test_config_equals_the_originals(tmp_path, name):
    original = open_checkpoint(tiny.write_model(tmp_path, **MODELS[name])).config
    checkpoint = open_checkpoint(convert(tmp_path, tmp_path / "model.gguf", pre="gpt-2"))
    config = checkpoint.config
    ours, theirs = config.attentions[0], original.attentions[0]
    assert config.with_rope(lambda _: theirs.rope) == original
    speeds = [inverse_frequencies(each.rope, each.head_size) for each in (ours, theirs)]
    np.testing.assert_allclose(*speeds, rtol=1e-6)
    assert score_gain(ours.rope) == pytest.approx(score_gain(theirs.rope))
    assert "rope_freqs.weight" not in checkpoint.tensors


def config_with(tmp_path, settings, arch="llama"):
    metadata = {f"{arch}.{key}": value for key, value in settings.items()}
    return open_checkpoint(write(tmp_path / "model.gguf", metadata, arch=arch)).config


@pytest.mark.parametrize(
    ("settings", "rope"),
    [
        ({}, RopeConfig(10000)),
        ({"rope.scaling.factor": 4.0}, RopeConfig(10000, "linear", {"factor": 4})),
        ({"rope.scale_linear": 2.0}, RopeConfig(10000, "linear", {"factor": 2})),
        ({"rope.scaling.type": "linear", "rope.scaling.factor": 0.0}, RopeConfig(10000)),
        ({"rope.scaling.type": "none", "rope.scaling.factor": 4.0}, RopeConfig(10000)),
    ],
)
def test_rope_defaults_are_llama_cpps(tmp_path, settings, rope):
    assert config_with(tmp_path, settings).attentions[0].rope == rope


def test_yarn_takes_the_context_and_an_extra_gain(tmp_path):
    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
    plain = config_with(tmp_path, yarn).attentions[0].rope
    doubled = config_with(tmp_path, yarn | {"rope.scaling.attn_factor": 2.0}).attentions[0].rope
    assert plain.parameters["original_max_position_embeddings"] == 512
    assert score_gain(doubled) == pytest.approx(4 * score_gain(plain))


def test_settings_that_change_nothing_are_accepted(tmp_path):
    idle = {"expert_count": 0, "attention.sliding_window": 512, "pooling_type": 3, "attention.causal": True}
    assert config_with(tmp_path, idle) == config_with(tmp_path, {})


def test_what_ollamas_converter_leaves_out_or_adds(tmp_path):
    zeros = {"attention.key_length": 0, "attention.value_length": 0, "attention.head_count_kv": [1]}
    assert config_with(tmp_path, zeros, "qwen3") == config_with(tmp_path, {}, "qwen3")
    settings = {"expert_feed_forward_length": None, "feed_forward_length": 99, "norm_top_k_prob": False}
    moe = config_with(tmp_path, settings, "qwen3moe").moes[0]
    assert (moe.width, moe.normalize) == (WIDTH, False)


def test_moe_defaults_are_llama_cpps(tmp_path):
    settings = {"expert_feed_forward_length": None, "feed_forward_length": 2 * WIDTH}
    assert config_with(tmp_path, settings, "qwen3moe").moes[0].width == WIDTH
    settings = {"logit_scale": 4.0, "residual_scale": 0.0}
    config = config_with(tmp_path, settings, "granitemoe")
    (layer,) = config.layers
    assert (config.logits_multiplier, config.embedding_multiplier) == (0.25, 1)
    assert (layer.residual_multiplier, layer.mixer.scale) == (1, None)


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.type": "adapter"}, "is a LoRA adapter"),
        ({"general.type": "mmproj"}, "(mmproj), not a language model"),
        ({"llama.expert_count": 8}, "a llama model with experts is not supported"),
        ({"llama.attention.sliding_window": 128}, "sliding-window attention is not supported"),
        ({"llama.rope.dimension_count": 4}, "partial rotary embedding is not supported"),
        ({"llama.attention.value_length": 16}, "a value size other than the key size"),
        ({"llama.pooling_type": 4}, "an embedding model"),
        ({"llama.attention.causal": False}, "an embedding model"),
        ({"llama.rope.scaling.type": "longrope"}, "'longrope' is not supported"),
        ({"llama.rope.scaling.type": "", "llama.rope.scaling.factor": 16.0}, "factor of 16 with the type"),
        ({"llama.rope.scaling.attn_factor": 1.2}, "attn_factor without YaRN"),
        ({"llama.rope.freq_base": 1.0}, "freq_base is 1.0"),
        ({"llama.rope.freq_base": float("nan")}, "freq_base is nan"),
        ({"llama.block_count": 2_000_000_000}, "block_count is 2000000000, and should be the 1 layers"),
        ({"llama.block_count": "1"}, "block_count is '1'"),
        ({"llama.context_length": None}, "context_length is missing"),
        ({"llama.attention.head_count": 0}, "head_count is 0"),
        ({"llama.attention.head_count": [4, 4]}, "head_count is a list of 2 numbers"),
        ({"llama.attention.head_count_kv": 3}, "a divisor of the 4 attention heads"),
        ({"llama.attention.head_count_kv": [1, 2]}, "different numbers of KV heads is not supported"),
        ({"llama.attention.head_count_kv": [0]}, "should be positive for the layers that attend"),
        ({"llama.attention.key_length": 7}, "key_length is 7, and should be even"),
        ({"llama.attention.key_length": 2**30}, "blk.0.attn_q.weight has the shape (32, 32)"),
        ({"llama.feed_forward_length": 2**30}, "blk.0.ffn_down.weight has the shape (32, 4)"),
    ],
)
def test_settings_that_are_refused(tmp_path, metadata, cause):
    assert cause in refusal(write(tmp_path / "model.gguf", metadata))


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"granitemoe.expert_used_count": 4}, {}, "at most the 3 experts"),
        ({"granitemoe.expert_count": 2**30}, {}, "blk.0.ffn_down_exps.weight has the shape"),
        ({}, {"blk.0.ffn_up_shexp.weight": VECTOR}, "a shared expert is not supported"),
        ({}, {"blk.0.attn_qkv.weight": VECTOR}, "has 4 rows, too few for queries, keys and values"),
        ({}, {"blk.0.attn_sinks.weight": VECTOR}, "with the tensor blk.0.attn_sinks.weight is not supported"),
        ({}, {"blk.0.attn_q.scale": VECTOR[:1]}, "with the tensor blk.0.attn_q.scale is not supported"),
        ({}, {"token_embd.weight": None}, "has no tensor token_embd.weight"),
        ({}, {"token_embd.weight": VECTOR}, "token_embd.weight has the shape (4,)"),
        ({}, {"token_embd.weight": np.ones((9, 32), np.float32)}, "264 tokens and the model only 9"),
        ({}, {"rope_freqs.weight": VECTOR[:3]}, "should be 4 positive F32 numbers"),
        ({}, {"rope_freqs.weight": VECTOR * 0}, "should be 4 positive F32 numbers"),
    ],
)
def test_tensors_that_are_refused(tmp_path, metadata, tensors, cause):
    assert cause in refusal(write(tmp_path / "model.gguf", metadata, tensors, "granitemoe"))
