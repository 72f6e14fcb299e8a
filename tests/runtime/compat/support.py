"""Tiny models of architectures for the compat runner."""

import sys

from mlxserve.core.settings import EngineSettings
from mlxserve.runtime.device import CpuDevice
from mlxserve.runtime.startup import start_engine
from tests import tiny
from tests.runtime.support import UnwiredGpu

IMPLEMENTATIONS = ["mlx", "cpu"] if sys.platform == "linux" else ["mlx"]
WINDOW = 24
MODELS = {
    "gemma3": {
        "model_type": "gemma3_text",
        # A square, since mlx-lm rounds its root to bfloat16.
        "hidden_size": 64,
        "head_dim": 32,
        "num_hidden_layers": 3,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "query_pre_attn_scalar": 64,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 2e4, "factor": 4.0},
        },
        "tie_word_embeddings": True,
    },
    "gpt_oss": {
        "model_type": "gpt_oss",
        "hidden_size": 64,
        "head_dim": 32,
        "intermediate_size": 96,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "sliding_window": WINDOW,
        "rope": tiny.YARN | {"truncate": False},
        "max_position_embeddings": 256,
    },
    "mamba": {"model_type": "mamba", "hidden_size": 64, "intermediate_size": 128, "state_size": 8},
    "deepseek_v3": {
        "model_type": "deepseek_v3",
        "hidden_size": 64,
        "num_key_value_heads": 4,
        "head_dim": 16,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 32,
        "v_head_dim": 24,
        "kv_lora_rank": 32,
        "q_lora_rank": 64,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 32,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "rope": tiny.YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
        "max_position_embeddings": 256,
    },
}


def start(implementation, folder, **settings):
    """The engine and its info. "mlx" takes the Mac's path, with steps that overlap."""
    defaults = {"dtype": "float32", "page_tokens": 16, "max_step_tokens": 48, "max_num_seqs": 8}
    settings = EngineSettings(folder, **defaults | {"step_seconds": None} | settings)
    engine, info, _ = start_engine(settings, CpuDevice() if implementation == "cpu" else UnwiredGpu())
    assert info.backend.startswith(implementation)
    return engine, info
