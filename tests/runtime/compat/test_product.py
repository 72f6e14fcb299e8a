"""Commands and routes, as a user meets them."""

import json

import torch
import transformers

from mlxserve.core.units import GIB
from tests.product.support import run_command, running
from tests.support import hub_model

# As published by OpenAI, less what has no bearing on size.
GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "num_hidden_layers": 24,
    "num_local_experts": 32,
    "num_attention_heads": 64,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 131072,
    "sliding_window": 128,
    "quantization_config": {"quant_method": "mxfp4"},
}


def test_gpt2_completes_as_transformers_does(tmp_path):
    folder = hub_model("openai-community/gpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = "Alan Turing was an English mathematician who"
    tokens = tokenizer(prompt, return_tensors="pt")
    expected = reference.generate(**tokens, max_new_tokens=12, do_sample=False)[0, -12:]
    # A GPU would run it in bfloat16, where logits near -100 lie half a unit apart and the likeliest tie.
    with running(tmp_path, "serve", folder, "--dtype", "float32") as server:
        assert server.complete(prompt, 12, temperature=0).choices[0].text == tokenizer.decode(expected)
        assert "Runner    compat, on mlx-lm" in server.log


def test_plan_sizes_a_model_by_its_config_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GPT_OSS_20B))
    result = run_command(tmp_path, "plan", tmp_path, "--machine", "m4-max-36", "--json")
    (model,) = json.loads(result.stdout)["models"]
    assert abs(model["weights_bytes"] / GIB - 12.8) < 0.1  # its model card's figure
    assert model["active_weights_bytes"] < model["weights_bytes"] / 3
    assert model["kv_bytes_per_token"] == 12 * 2 * 8 * 64 * 2  # only every other layer grows
    assert model["max_model_len"] == 131072
