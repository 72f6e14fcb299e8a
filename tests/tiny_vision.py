"""Small random vision models, shrunk from their makers' configs, and what transformers makes of images."""

import base64
import functools
import io
import json

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer

from tests import shrunk, tiny

_MARKS = {
    "qwen": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    "gemma4": ["<|image|>", "<|image>", "<image|>"],
}
IMAGE, BEGIN, END = range(tiny.TOKENS, tiny.TOKENS + 3)
_PLACEHOLDERS = {
    "qwen": "<|vision_start|><|image_pad|><|vision_end|>",
    "gemma3": "<start_of_image>",
    "gemma4": "<|image|>",
}
# Like Gemma's, it trims each text.
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{% if p.type == 'image' %}IMAGE{% else %}{{ p.text | trim }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_HALF = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.4]}
_QWEN_TOWER = {"depth": 3, "hidden_size": 48, "num_heads": 2, "intermediate_size": 80, "out_hidden_size": 128}
_QWEN_TOWER |= {"num_position_embeddings": 36}
_QWEN_TEXT = {"vocab_size": tiny.VOCAB_SIZE, "hidden_size": 128, "intermediate_size": 96, "head_dim": 64}
_QWEN_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 3}
_QWEN_TEXT |= {"eos_token_id": tiny.IM_END, "bos_token_id": None, "max_position_embeddings": 4096}
_QWEN_IDS = {"image_token_id": IMAGE, "vision_start_token_id": BEGIN, "vision_end_token_id": END}
_QWEN_PROCESSOR = {"patch_size": 16, "size": {"shortest_edge": 4 * 1024, "longest_edge": 48 * 1024}} | _HALF
_GEMMA_4_TOWER = {"hidden_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 24}
_GEMMA_4_TOWER |= {"num_hidden_layers": 2, "intermediate_size": 80, "position_embedding_size": 256}
_GEMMA_4_TOWER |= {"patch_size": 4, "global_head_dim": 24}
MODELS = ("qwen3.5", "qwen3-vl", "qwen3-vl-moe", "gemma3", "gemma4", "gemma4-small")


def _family(name):
    return "qwen" if name.startswith("qwen") else name.partition("-")[0]


def _config(name):
    """A low theta makes the rows and columns of M-RoPE count in every pair."""
    if name == "qwen3.5":
        values = shrunk.published("Qwen3.5-27B")
        rope = values["text_config"]["rope_parameters"] | {"mrope_section": [3, 3, 2], "rope_theta": 100}
        text = values["text_config"] | _QWEN_TEXT | tiny.HYBRID | {"rope_parameters": rope}
        return (
            values | _QWEN_IDS | {"text_config": text, "vision_config": values["vision_config"] | _QWEN_TOWER}
        )
    if name.startswith("qwen"):
        values = shrunk.published("Qwen3-VL-8B")
        rope = {"rope_type": "default", "mrope_section": [12, 10, 10], "mrope_interleaved": True}
        text = values["text_config"] | _QWEN_TEXT | {"rope_theta": 100, "rope_scaling": rope}
        tower = values["vision_config"] | _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}
        if name.endswith("moe"):
            values |= {"model_type": "qwen3_vl_moe", "architectures": ["Qwen3VLMoeForConditionalGeneration"]}
            text |= tiny.MOE | {"model_type": "qwen3_vl_moe_text", "moe_intermediate_size": 32}
            tower |= {"model_type": "qwen3_vl_moe"}
        return values | _QWEN_IDS | {"text_config": text, "vision_config": tower}
    text = shrunk.config_of(name, pad_token_id=0)
    if name == "gemma3":
        tower = {"model_type": "siglip_vision_model", "hidden_size": 48, "num_attention_heads": 2}
        tower |= {"num_hidden_layers": 2, "intermediate_size": 80, "image_size": 70, "patch_size": 7}
        return {
            "model_type": "gemma3",
            "architectures": ["Gemma3ForConditionalGeneration"],
            "text_config": text,
            "vision_config": tower | {"vision_use_head": False},
            "mm_tokens_per_image": 25,
        } | {"image_token_index": IMAGE, "boi_token_index": BEGIN, "eoi_token_index": END}
    values = shrunk.published("gemma-4-26B-A4B")
    tower = values["vision_config"] | _GEMMA_4_TOWER
    if name.endswith("small"):
        text |= {"use_bidirectional_attention": None}
        tower |= {"use_clipped_linears": True, "standardize": False}
    ids = {"image_token_id": IMAGE, "boi_token_id": BEGIN, "eoi_token_id": END}
    return values | ids | {"text_config": text, "vision_config": tower}


def _image_processor(name):
    if name.startswith("qwen"):
        return transformers.Qwen2VLImageProcessorPil(**_QWEN_PROCESSOR)
    if name == "gemma3":
        return transformers.Gemma3ImageProcessorPil(size={"height": 70, "width": 70}, **_HALF)
    return transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)


def write_model(folder, name):
    """No tensor is left at a neutral value."""
    values = _config(name)
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(values)))
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        in_tower = ".language_model." not in key and "lm_head" not in key
        if key.endswith(("_min", "_max")):
            tensor.fill_(1.5 if key.endswith("_max") else -1.2)
        elif key.endswith("A_log"):
            tensor.uniform_(-6, 0, generator=generator)
        elif key.endswith("bias"):
            tensor.normal_(0, 0.3, generator=generator)
        elif "norm" in key or key.endswith(("scale", "scalar")):
            gain = (
                0.4 if name.startswith("gemma4") and key.endswith(("q_norm.weight", "k_norm.weight")) else 1
            )
            gain = 3 if key.endswith("language_model.norm.weight") else gain
            tensor.uniform_(0.5 * gain, 1.5 * gain, generator=generator)
            # These add that back.
            is_centred = (name == "gemma3" and "vision_tower" not in key) or (
                name == "qwen3.5" and not in_tower and "linear_attn" not in key
            )
            tensor -= float(is_centred)
        elif "position" in key or "pos_embed" in key:
            tensor.normal_(0, 0.5, generator=generator)
        else:
            inputs = tensor[0].numel() if in_tower else tensor.shape[-1]
            tensor.normal_(0, inputs**-0.5, generator=generator)
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(values))
    _image_processor(name).save_pretrained(folder)
    tiny.write_tokenizer(folder, _TEMPLATE.replace("IMAGE", _PLACEHOLDERS[_family(name)]))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(_MARKS[_family(name)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def picture(seed, width, height):
    """Blotches of colour."""
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.BILINEAR)


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return base64.b64encode(file.getvalue()).decode()


def part(image):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(image)}"}}


def user(*content):
    """A message of these texts and pictures."""
    parts = [{"type": "text", "text": each} if isinstance(each, str) else part(each) for each in content]
    return {"role": "user", "content": parts}


@functools.lru_cache(maxsize=2)
def _reference_model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()


def reference_inputs(folder, name, content):
    """The prompt's tokens and the pixels, for one message of these texts and pictures."""
    images = [each for each in content if not isinstance(each, str)]
    pixels = dict(_image_processor(name)(images, return_tensors="pt"))
    token, begin, end = _MARKS[_family(name)]
    if name.startswith("qwen"):
        counts = (pixels["image_grid_thw"].prod(-1) // 4).tolist()
    else:
        pixels.pop("num_crops", None)
        counts = list(map(int, pixels.pop("num_soft_tokens_per_image", [25] * len(images))))
    gap = "\n\n" * (name == "gemma3")
    parts = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image"} for each in content
    ]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": parts}], tokenize=False, add_generation_prompt=True
    )
    first, *rest = text.split(_PLACEHOLDERS[_family(name)])
    for count, after in zip(counts, rest, strict=True):
        first += f"{gap}{begin}{token * count}{end}{gap}{after}"
    return tokenizer.encode(first), pixels


def reference_logprobs(folder, name, content, reply):
    """The prompt's tokens, and the distribution of each token of the reply."""
    prompt, pixels = reference_inputs(folder, name, content)
    tokens = torch.tensor([[*prompt, *reply[:-1]]])
    types = {"token_type_ids" if name == "gemma3" else "mm_token_type_ids": (tokens == IMAGE).long()}
    with torch.no_grad():
        logits = _reference_model(folder)(tokens, **pixels, **types).logits[0, len(prompt) - 1 :]
    return prompt, logits.log_softmax(-1).numpy()
