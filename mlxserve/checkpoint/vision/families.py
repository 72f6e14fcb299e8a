"""Describes the towers of SmolVLM, Gemma 3, Gemma 4 and Qwen, from transformers' settings for them.

A value that the files leave out is the one that the family's released models have.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.vision.config import CHANNELS, TowerConfig
from mlxserve.checkpoint.vision.image_format import ImageFormat
from mlxserve.core.errors import UserError

# Qwen's own limit is four times this. Such an image would take a minute, and fill a small context.
USUAL_MAX_TOKENS = 4096
_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3
_MOST_LAYERS = 1000
# SmolVLM has tokens for this many rows and columns of squares.
_MOST_SQUARES = 6


@dataclass(frozen=True)
class TowerSource:
    """Holds what a family reads. For a GGUF file, its metadata are translated to these."""

    model: Fields
    """All of config.json."""
    processor: Fields
    output_size: int
    max_tokens: int | None
    """The user's limit for one image."""

    @property
    def vision(self) -> Fields:
        return self.model.section("vision_config")

    @property
    def text(self) -> Fields:
        return self.model.section("text_config")

    def resample(self, usual: int) -> int:
        if (number := self.processor.get("resample", usual)) not in range(6):
            raise self.processor.invalid("resample", "one of Pillow's filters, 0 to 5")
        return int(number)

    def normalization(self) -> dict[str, Any]:
        """Return the mean and the standard deviation of pixels that run from 0 to 1."""
        values = {}
        for name, unchanged in (("mean", 0), ("std", 1)):
            given = self.processor.get(key := f"image_{name}", [0.5] * CHANNELS)
            if (
                not isinstance(given, list)
                or [type(each) in (int, float) for each in given] != [True] * CHANNELS
            ):
                raise self.processor.invalid(key, "three numbers")
            values[name] = tuple(
                given if self.processor.flag("do_normalize", True) else [unchanged] * CHANNELS
            )
        return values

    def require_tokens(self, least_tokens: int) -> None:
        if self.max_tokens is not None and self.max_tokens < least_tokens:
            raise ImageLimitError(
                f"--image-max-tokens is {self.max_tokens}, and this model takes at least {least_tokens} "
                "for an image. Raise it."
            )


class ImageLimitError(UserError):
    """Says that the user's limit on an image's tokens cannot be kept."""


def _layers(vision: Fields, layers: int, heads: int, hidden: int, width: int) -> dict[str, Any]:
    """Return the sizes that every tower has. Qwen has names of its own for two of them."""
    sizes = {
        "layers": vision.count("num_hidden_layers", vision.get("depth", layers)),
        "heads": vision.count("num_attention_heads", vision.get("num_heads", heads)),
        "hidden_size": vision.count("hidden_size", hidden),
        "width": vision.count("intermediate_size", width),
    }
    activation = vision.get("hidden_act", vision.get("hidden_activation", "gelu_pytorch_tanh"))
    if activation != "gelu_pytorch_tanh":
        raise vision.unsupported(f"the activation {activation!r:.40}")
    head_size, rest = divmod(sizes["hidden_size"], sizes["heads"])
    is_plain = vision.get("head_dim", head_size) == head_size and not rest and head_size % 4 == 0
    if not is_plain or vision.get("num_key_value_heads", sizes["heads"]) != sizes["heads"]:
        raise vision.unsupported("a tower with heads of this shape")
    if sizes["layers"] > _MOST_LAYERS:
        raise vision.invalid("num_hidden_layers", f"at most {_MOST_LAYERS}")
    return sizes | {"eps": vision.number("layer_norm_eps", vision.get("rms_norm_eps", 1e-6))}


def smolvlm(source: TowerSource) -> TowerConfig:
    vision, processor = source.vision, source.processor
    square, patch = vision.count("image_size", 224), vision.count("patch_size", 32)
    merge = source.model.count("scale_factor", 2)
    if square // patch % merge or processor.section("max_image_size").get("longest_edge", square) != square:
        raise vision.unsupported("cutting images into squares of another size than the tower's")
    source.require_tokens(tokens := (square // patch // merge) ** 2)
    across = math.isqrt(source.max_tokens // tokens - 1) if source.max_tokens else _MOST_SQUARES
    longest = processor.section("size").count("longest_edge", 4 * square)
    edge = "<fake_token_around_image>"
    images = ImageFormat(
        "tiles" if processor.flag("do_image_splitting", True) else "square",
        patch * merge,
        tokens,
        source.resample(_LANCZOS),
        placeholder="<image>",
        token="<image>",
        before=f"{edge}<global-img>",
        after=edge,
        square_pixels=square,
        longest_pixels=min(longest, max(min(across, _MOST_SQUARES), 1) * square),
        before_square=edge + "<row_{row}_col_{column}>",
    )
    return TowerConfig(
        images,
        patch_pixels=patch,
        merge=merge,
        table_side=square // patch,
        output_size=source.output_size,
        projector="shuffle",
        **_layers(vision, 12, 16, 1152, 3072),
        **source.normalization(),
    )


def gemma_3(source: TowerSource) -> TowerConfig:
    vision = source.vision
    square, patch = vision.count("image_size", 224), vision.count("patch_size", 16)
    across = math.isqrt(source.model.count("mm_tokens_per_image", 256))
    if square // patch % across or source.processor.get("do_pan_and_scan"):
        raise vision.unsupported("pan and scan, or a number of tokens that does not divide the patches")
    source.require_tokens(across**2)
    merge = square // patch // across
    images = ImageFormat(
        "square",
        patch * merge,
        across**2,
        source.resample(_BILINEAR),
        placeholder="<start_of_image>",
        token="<image_soft_token>",
        before="\n\n<start_of_image>",
        after="<end_of_image>\n\n",
        square_pixels=square,
    )
    return TowerConfig(
        images,
        patch_pixels=patch,
        merge=merge,
        table_side=square // patch,
        output_size=source.output_size,
        projector="average",
        sees_ahead="always",
        **_layers(vision, 12, 12, 768, 3072),
        **source.normalization(),
    )


def gemma_4(source: TowerSource) -> TowerConfig:
    vision = source.vision
    patch, merge = vision.count("patch_size", 16), vision.count("pooling_kernel_size", 3)
    table_side = vision.count("position_embedding_size", 10240)
    images = ImageFormat(
        "full size",
        patch * merge,
        min(source.max_tokens or source.processor.count("max_soft_tokens", 280), table_side // merge),
        source.resample(_BICUBIC),
        placeholder="<|image|>",
        token="<|image|>",
        before="<|image>",
        after="<image|>",
    )
    return TowerConfig(
        images,
        patch_pixels=patch,
        merge=merge,
        table_side=table_side,
        output_size=source.output_size,
        projector="average",
        mean=(0.5,) * CHANNELS,  # the model does this itself, so its processor does not
        std=(0.5,) * CHANNELS,
        rope_theta=vision.section("rope_parameters").number("rope_theta", 100.0),
        has_sandwich_layers=True,
        standardizes=vision.flag("standardize"),
        sees_ahead="in windows" if source.text.get("use_bidirectional_attention") == "vision" else "never",
        **_layers(vision, 16, 12, 768, 3072),
    )


def qwen_3_vl(source: TowerSource, usual_sections: tuple[int, ...] = (24, 20, 20)) -> TowerConfig:
    vision, processor, text = source.vision, source.processor, source.text
    patch, merge = vision.count("patch_size", 16), vision.count("spatial_merge_size", 2)
    size, area = processor.section("size"), (patch * merge) ** 2
    most_tokens = max(processor.count("max_pixels", size.get("longest_edge", 2**24)) // area, 1)
    most_tokens = min(most_tokens, source.max_tokens or USUAL_MAX_TOKENS)
    images = ImageFormat(
        "nearest size",
        patch * merge,
        most_tokens,
        source.resample(_BICUBIC),
        placeholder="<|vision_start|><|image_pad|><|vision_end|>",
        token="<|image_pad|>",
        before="<|vision_start|>",
        after="<|vision_end|>",
        least_tokens=min(
            processor.count("min_pixels", size.get("shortest_edge", 2**16)) // area, most_tokens
        ),
    )
    ropes = (text.section("rope_scaling"), text.section("rope_parameters"))
    sections = next(filter(None, (each.whole_numbers("mrope_section") for each in ropes)), usual_sections)
    if len(sections) < 3:
        raise ropes[1].invalid("mrope_section", "three numbers")
    given = vision.get("deepstack_visual_indexes") is not None
    return TowerConfig(
        images,
        patch_pixels=patch,
        merge=merge,
        table_side=math.isqrt(vision.count("num_position_embeddings", 2304)),
        output_size=source.output_size,
        projector="mlp",
        rope_theta=vision.section("rope_parameters").number("rope_theta", 10000.0),
        deepstack_layers=tuple(vision.whole_numbers("deepstack_visual_indexes")) if given else (8, 16, 24),
        mrope_sections=tuple(sections[:3]),
        **_layers(vision, 27, 16, 1152, 4304),
        **source.normalization(),
    )


def qwen_3_5(source: TowerSource) -> TowerConfig:
    return replace(qwen_3_vl(source, (11, 11, 10)), deepstack_layers=())


@dataclass(frozen=True)
class TowerFamily:
    describe: Callable[[TowerSource], TowerConfig]
    projector_type: str
    """What an mmproj file calls the tower."""
    needs_mmproj: bool = False
    """The tower is never within a GGUF model's own file, so that need not be searched."""


_TOWERS = {
    **dict.fromkeys(("idefics3", "smolvlm"), TowerFamily(smolvlm, "idefics3")),
    "llama": TowerFamily(smolvlm, "idefics3", needs_mmproj=True),  # a GGUF file's name for SmolVLM's decoder
    "gemma3": TowerFamily(gemma_3, "gemma3"),
    "gemma4": TowerFamily(gemma_4, "gemma4v"),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), TowerFamily(qwen_3_vl, "qwen3vl_merger")),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), TowerFamily(qwen_3_5, "qwen3vl_merger")),
}


def tower_family(model: ModelConfig) -> TowerFamily | None:
    return _TOWERS.get(model.model_type)
