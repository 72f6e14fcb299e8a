"""Tells from a config which quantised models mlx-lm's classes can read, and what they make of them.

mlx-lm accepts each method's config for any class, and fails only on meeting the tensors, after the download.
"""

from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.quantization import (
    AFFINE_BITS,
    AFFINE_GROUP_SIZES,
    FLOAT_FORMATS,
    REMEDY,
    MlxFormat,
    read_method,
    read_mlx_scheme,
)

# For each method and its variant, the classes whose `sanitize` converts its tensors.
_READERS = {
    ("fp8", None): (
        "deepseek_v3",
        "deepseek_v32",
        "deepseek_v41",
        "glm_moe_dsa",
        "kimi_k25",
        "mimo_v2_flash",
        "minimax",
        "ministral3",
        "mistral4",
    ),
    ("compressed-tensors", "pack-quantized"): ("deepseek_v3", "kimi_k25", "mistral4"),
    ("compressed-tensors", "mxfp4-pack-quantized"): ("kimi_k3",),
    ("modelopt", "NVFP4"): ("muse_spark",),
    ("mxfp4", None): ("gpt_oss",),
    ("mxfp8", None): ("minimax_m3_vl",),
}
_VARIANT_KEYS = {"compressed-tensors": "format", "modelopt": "quant_algo"}
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def refuse_unreadable(config: Fields, decoder: str) -> None:
    """`decoder` is the module under mlx_lm/models that holds the language model."""
    if scheme := read_mlx_scheme(config):
        for each in scheme.formats:
            is_affine = each.bits in AFFINE_BITS and each.group_size in AFFINE_GROUP_SIZES
            if not (is_affine if each.mode == "affine" else each in FLOAT_FORMATS.values()):
                what = f"{each.bits}-bit {each.mode:.40} quantisation in groups of {each.group_size}"
                raise config.unsupported(what, REMEDY)
        return
    method, settings = read_method(config)
    if method == "awq":
        _refuse_other_awq(config, settings)
    elif method not in (None, "bitnet"):
        variant = f"{settings.get(key)!s:.40}" if settings.get(key := _VARIANT_KEYS.get(method, "")) else None
        if decoder not in _READERS.get((method, variant), ()):
            name = f"{method} ({variant})" if variant else method
            raise config.unsupported(f"{name} quantisation of a {decoder} model", REMEDY)


def converted_format(config: Fields, module: str, is_experts: bool) -> MlxFormat | None:
    """Returns the format in which mlx-lm holds a module that another tool quantised, or None for floats."""
    method, settings = read_method(config)
    is_in_a_layer = ".layers." in module
    if method == "awq" and is_in_a_layer:
        kept = settings.get("modules_to_not_convert", [])
        return (
            None
            if any(str(each) in module for each in kept)
            else MlxFormat(4, settings.count("group_size", 128))
        )
    if (
        method == "mxfp8" or (method == "fp8" and settings.get("weight_block_size") == [32, 32])
    ) and is_in_a_layer:
        return FLOAT_FORMATS["mxfp8"]
    # The published models of the other methods quantise only their experts.
    by_method = {"mxfp4": FLOAT_FORMATS["mxfp4"], "modelopt": FLOAT_FORMATS["nvfp4"]}
    by_method["compressed-tensors"] = (
        MlxFormat(4, 32) if settings.get("format") == "pack-quantized" else FLOAT_FORMATS["mxfp4"]
    )
    return by_method.get(method or "") if is_experts else None


def _refuse_other_awq(config: Fields, settings: Fields) -> None:
    """mlx-lm repacks AWQ after a class has stacked its experts, which it then does not recognise."""
    if settings.get("bits", 4) != 4 or str(settings.get("version", "gemm")).lower() != "gemm":
        raise config.unsupported("awq quantisation other than 4-bit GEMM", REMEDY)
    if any(each.get(key) for each in (config, config.section("text_config")) for key in _EXPERT_KEYS):
        raise config.unsupported("awq quantisation of a model with experts", REMEDY)
