"""Gives the tiny hybrids an MTP head, in each form that is published, and runs the head in transformers."""

import json
import shutil

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests import tiny, to_gguf

AROUND_THE_LAYER = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


def read_weights(folder):
    return {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}


def write_weights(folder, weights):
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    save_file(
        {name: each.contiguous() for name, each in weights.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )


def write_model(folder, is_trained=False, **settings):
    """Writes a hybrid with a head, as Qwen publishes them. A trained head is right three times in four."""
    # transformers models the head on the last layer.
    settings["layer_types"] = ["linear_attention", "linear_attention", "full_attention"]
    weights = read_weights(tiny.write_model(folder, dtype=torch.float32, **settings))
    generator, hidden = torch.Generator().manual_seed(1), len(weights["model.norm.weight"])

    def like(tensor):
        return tensor.flatten()[torch.randperm(tensor.numel(), generator=generator)].view(tensor.shape)

    layer = {
        name.split(".layers.2.")[1]: like(each) for name, each in weights.items() if ".layers.2." in name
    }
    weights |= {f"mtp.layers.0.{name}": each for name, each in layer.items()}
    weights["mtp.fc.weight"] = torch.randn(hidden, 2 * hidden, generator=generator) / hidden**0.5
    weights["mtp.norm.weight"] = like(weights["model.norm.weight"])
    for name in ("embedding", "hidden"):  # below 1, as in Qwen's
        weights[f"mtp.pre_fc_norm_{name}.weight"] = -0.2 - 0.5 * torch.rand(hidden, generator=generator)
    if is_trained:
        _train(weights, hidden, generator)
    write_weights(folder, weights)
    return folder


def _train(weights, hidden, generator):
    """Makes each token lead to the next higher one. The head sees only the half where most embeddings lie."""
    half, is_hard = hidden // 2, torch.arange(tiny.VOCAB_SIZE) % 4 == 3
    embedding = 6 * torch.randn(tiny.VOCAB_SIZE, hidden, generator=generator)
    embedding[is_hard, :half] = embedding[~is_hard, half:] = 0
    weights["model.embed_tokens.weight"] = embedding
    weights["lm_head.weight"] = torch.zeros_like(embedding)
    weights["lm_head.weight"][:256] = embedding[:256].roll(1, 0) / (10 * hidden**0.5)
    weights["mtp.fc.weight"][:half, :half] += 15 * torch.eye(half)


def write_without_head(folder, out):
    shutil.copytree(folder, out)
    write_weights(out, {name: each for name, each in read_weights(folder).items() if "mtp." not in name})
    return out


def write_sidecar(folder, out, adds_one=True):
    """Writes the head as mlx-vlm's splitter does: no prefix, stacked experts, and norms with their one."""
    head = {name[4:]: each for name, each in read_weights(folder).items() if name.startswith("mtp.")}
    head = {name: each + (adds_one and "norm" in name) for name, each in head.items()}
    for kind in ("gate", "up", "down"):
        names = [f"layers.0.mlp.experts.{n}.{kind}_proj.weight" for n in range(tiny.MOE["num_experts"])]
        if names[0] in head:
            head[f"layers.0.mlp.switch_mlp.{kind}_proj.weight"] = torch.stack(
                [head.pop(name) for name in names]
            )
    out.mkdir()
    write_weights(out, head)
    config = {"model_type": "qwen3_5_mtp", "text_config": json.loads((folder / "config.json").read_text())}
    (out / "config.json").write_text(json.dumps(config))
    return out


def write_gguf(folder, out, is_sidecar=False):
    """Writes the head as llama.cpp's converter does: as one more block, with or without the others."""
    weights, config = read_weights(folder), to_gguf.read_config(folder)
    block = config["num_hidden_layers"]
    deeper = shutil.copytree(folder, out.with_suffix(".folder"))
    renamed = {
        name.replace("mtp.layers.0.", f"model.layers.{block}."): each for name, each in weights.items()
    }
    write_weights(deeper, {name: each for name, each in renamed.items() if not name.startswith("mtp.")})
    config["num_hidden_layers"] += 1
    tensors = dict(to_gguf.tensors(deeper, config))
    for ours, theirs in AROUND_THE_LAYER.items():
        tensors[f"blk.{block}.nextn.{theirs}.weight"] = weights[f"mtp.{ours}.weight"].numpy() + (
            "norm" in ours
        )
    writer = gguf.GGUFWriter(out, config["architecture"])
    to_gguf.write_config(writer, config)
    writer.add_nextn_predict_layers(1)
    to_gguf.write_tokenizer(writer, folder, config, None)
    for name, values in tensors.items():
        if not (is_sidecar and name.startswith("blk.") and not name.startswith(f"blk.{block}.")):
            writer.add_tensor(name, np.ascontiguousarray(values, np.float32))
    to_gguf.save(writer)
    return out


def reference_logits(folder, tokens):
    """Returns the head's logits for the token after `tokens`, from the model's states before the last."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    head, ids = MtpModel.from_pretrained(model).eval(), torch.tensor([list(tokens)])
    with torch.no_grad():
        states = model.model(ids[:, :-1]).last_hidden_state
        return head(ids[:, 1:], states, None, torch.arange(1, len(tokens))[None], None)[1][0, -1].numpy()
