"""Writes the models of tiny_vision.py as llama.cpp's converter and Ollama's do.

The names of an mmproj file's tensors come from the `gguf` package.
"""

import json
import re
import shutil

import gguf
import numpy as np
from safetensors.torch import load_file, save_file

from tests import shrunk_gguf, to_gguf

_KINDS = {"gemma3": "gemma3", "gemma4": "gemma4v", "qwen3_vl": "qwen3vl_merger", "qwen3_5": "qwen3vl_merger"}
_DECODER = re.compile(r"^(model\.language_model|language_model\.model)\.|^(language_model\.)?(?=lm_head)")
_MERGER = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}
# From llama.cpp's names to those in Ollama's blobs.
_OLLAMA_GEMMA_3 = {"patch_embd": "patch_embedding", "position_embd": "position_embedding"}
_OLLAMA_GEMMA_3 |= {"post_ln": "post_layernorm", "ln1": "layer_norm1", "ln2": "layer_norm2"}
_OLLAMA_GEMMA_3 |= {"attn_out": "attn_output", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
_OLLAMA_GEMMA_3 |= {"input_projection": "mm_input_projection", "soft_emb_norm": "mm_soft_emb_norm"}
_OLLAMA_QWEN = {"patch_embd": "patch_embed", "position_embd": "pos_embed", "post_ln": "merger.norm"}
_OLLAMA_QWEN |= {"ln1": "norm1", "ln2": "norm2", "ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
_OLLAMA_QWEN |= {"deepstack": "deepstack_merger", "fc1": "linear_fc1", "fc2": "linear_fc2"}


def write_decoder(folder, out):
    text = out.parent / ".decoder"
    shutil.copytree(folder, text)
    tensors = load_file(folder / "model.safetensors")
    own = {
        _DECODER.sub(lambda m: "model." * bool(m[1]), name): each
        for name, each in tensors.items()
        if _DECODER.match(name)
    }
    save_file(own, text / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())["text_config"]
    (text / "config.json").write_text(json.dumps(config))
    if config["model_type"].startswith("gemma"):
        shrunk_gguf.convert(text, out)
    else:
        to_gguf.convert(text, out, "F32")
    shutil.rmtree(text)
    return out


def _settings(folder):
    config = json.loads((folder / "config.json").read_text())
    vision, processor = config["vision_config"], json.loads((folder / "preprocessor_config.json").read_text())
    return config, {
        "block_count": vision.get("depth") or vision["num_hidden_layers"],
        "embedding_length": vision["hidden_size"],
        "attention.head_count": vision.get("num_heads") or vision["num_attention_heads"],
        "attention.layer_norm_epsilon": 1e-6,
        "patch_size": vision["patch_size"],
        "image_size": vision.get("image_size", 224),
        "image_mean": list(map(float, processor["image_mean"])),
        "image_std": list(map(float, processor["image_std"])),
    } | ({"projector.scale_factor": 2} if config["model_type"] == "gemma3" else {})


def _tensors(folder, config, layers):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, layers)
    suffixes = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
    for name, tensor in load_file(folder / "model.safetensors").items():
        if _DECODER.match(name):
            continue
        values, (*module, part) = np.atleast_1d(tensor.float().numpy()), name.split(".")
        if "deepstack" in name:
            layer = config["vision_config"]["deepstack_visual_indexes"][int(module[-2])]
            yield f"v.deepstack.{layer}.{module[-1].removeprefix('linear_')}.{part}", values
        elif ".merger." in name:
            yield f"{_MERGER[module[-1]]}.{part}", values
        elif values.ndim == 5:
            yield from (("v.patch_embd.weight", values[:, :, 0]), ("v.patch_embd.weight.1", values[:, :, 1]))
        else:
            name = (
                name.replace("model.visual", "visual").replace("_weight", ".weight").replace(".linear.", ".")
            )
            name = name.replace("model.vision_tower.encoder.", "vision_model.model.").replace(
                "_table", "_table.weight"
            )
            if config["model_type"] == "gemma3" and "vision_model" not in name:
                name = name.replace("vision_tower.", "vision_tower.vision_model.")
            if name.endswith("input_proj.weight"):
                side = config["vision_config"]["patch_size"]
                values = values.reshape(-1, side, side, 3).transpose(0, 3, 1, 2)
            yield names.get_name(name, suffixes), values + ("soft_emb_norm" in name)


def _add(writer, prefix, settings, tensors):
    for key, value in settings.items():
        if type(value) is int:
            writer.add_uint32(f"{prefix}.vision.{key}", value)
        elif value:
            writer.add_key_value(f"{prefix}.vision.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors:
        writer.add_tensor(name, np.ascontiguousarray(values, np.float32))


def write_mmproj(folder, out, rename=str):
    config, settings = _settings(folder)
    layers, deepstack = settings["block_count"], config["vision_config"].get("deepstack_visual_indexes")
    settings["projection_dim"] = config["text_config"]["hidden_size"]
    if deepstack is not None:
        settings["is_deepstack_layers"] = [each in deepstack for each in range(layers)]
    writer = gguf.GGUFWriter(out, "clip")
    writer.add_type("mmproj")
    writer.add_clip_projector_type(_KINDS[config["model_type"]])
    _add(writer, "clip", settings, ((rename(name), each) for name, each in _tensors(folder, config, layers)))
    to_gguf.save(writer)
    return out


def write_ollama_blob(folder, out, monkeypatch):
    """One file, with the tower beside the decoder."""
    config, settings = _settings(folder)
    tensors, save = dict(_tensors(folder, config, settings["block_count"])), to_gguf.save
    words = {"gemma3": _OLLAMA_GEMMA_3, "gemma4": {}}.get(config["model_type"], _OLLAMA_QWEN)
    if words is _OLLAMA_QWEN:
        settings["deepstack_visual_indexes"] = config["vision_config"]["deepstack_visual_indexes"]
        frames = np.stack([tensors["v.patch_embd.weight"], tensors.pop("v.patch_embd.weight.1")], axis=2)
        tensors["v.patch_embd.weight"] = frames.reshape(-1, *frames.shape[2:])
        for name in [name for name in tensors if "qkv" in name]:
            tensors |= zip(
                (name.replace("qkv", each) for each in "qkv"), np.split(tensors.pop(name), 3), strict=True
            )
        tensors = {
            re.sub(r"^mm\.(\d)", lambda m: f"v.merger.linear_fc{int(m[1]) // 2 + 1}", k): v
            for k, v in tensors.items()
        }
    renamed = [
        (".".join(words.get(word, word) for word in name.split(".")), each) for name, each in tensors.items()
    ]
    with monkeypatch.context() as patch:
        patch.setattr(
            to_gguf, "save", lambda writer: (_add(writer, writer.arch, settings, renamed), save(writer))
        )
        return write_decoder(folder, out)
