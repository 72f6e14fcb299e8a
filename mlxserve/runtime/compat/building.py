"""Builds one of mlx-lm's models with nothing evaluated: no weight is read until it is needed."""

import contextlib
import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from mlxserve.checkpoint.compat.config import CompatConfig
from mlxserve.checkpoint.compat.quantization import converted_format
from mlxserve.checkpoint.fields import Fields, UnsupportedError
from mlxserve.checkpoint.quantization import read_mlx_scheme
from mlxserve.ops.base import dtype_name
from mlxserve.runtime.compat import library
from mlxserve.runtime.compat.cpu_layers import is_packable
from mlxserve.runtime.compat.modules import find_heads, is_embedding, is_experts, module_at, replace_module
from mlxserve.runtime.compat.patches import patch_model, patched_weights
from mlxserve.sizing.compat_probe import Recipe
from mlxserve.sizing.weight_sizes import group_size_for, quantised_twice

_FLOAT_NAMES = ("bfloat16", "float16", "float32")
# With 4 bits in the embedding that is also its output head, GPT-2 writes nonsense.
_TIED_HEAD_BITS = 8


def build_stored(recipe: Recipe) -> Any:
    """Builds the model in the types that its files have, or would have if there are none yet."""
    if not mx.metal.is_available():
        # On a CPU, MLX compiles by calling a C++ compiler, which takes seconds and may be missing.
        mx.disable_compile()
    config, values = recipe.config, dict(recipe.config.values)
    # load_model reads a folder. This one holds only what we have checked, and so no code.
    with tempfile.TemporaryDirectory(prefix="mlxserve-") as folder, library.explained(config.origin, "build"):
        architecture = library.module(f"models.{config.module}")

        def new_model(arguments: Any) -> Any:
            model = architecture.Model(arguments)
            patch_model(model, config)
            sanitize = getattr(model, "sanitize", dict)
            model.sanitize = lambda weights: weights and sanitize(patched_weights(config.decoder, weights))
            return model

        if not recipe.shards:
            values |= {"quantization": None, "quantization_config": None}
        Path(folder, "config.json").write_text(json.dumps(values))
        for number, shard in enumerate(recipe.shards):
            Path(folder, f"model-{number}.safetensors").symlink_to(shard)
        model, _ = library.module("utils").load_model(
            Path(folder),
            lazy=True,
            strict=bool(recipe.shards),
            get_model_classes=lambda config: (new_model, architecture.ModelArgs),
        )
        del model.__dict__["sanitize"]  # the cycle would keep weights alive that have been packed
        if (
            config.has_own_head
            and _tied_heads(model)
            and not any("lm_head" in name for name in parameters(model))
        ):
            raise UnsupportedError(
                config.origin,
                "an output head that differs from the embedding",
                f"mlx-lm's {config.module} always ties them. Choose another model.",
            )
        if not recipe.shards:
            _assume_storage(model, config)
    return model


def build(recipe: Recipe) -> tuple[Any, mx.Dtype]:
    """Builds the model as it will run, and returns it with the type of its activations."""
    model = build_stored(recipe)
    if recipe.quantize_bits:
        _quantize(model, recipe.quantize_bits, Path(recipe.config.origin).parent)
    stored = _main_float_type(model)
    if recipe.dtype != "auto":
        dtype: mx.Dtype = getattr(mx, recipe.dtype)
    elif recipe.is_gpu:
        dtype = mx.bfloat16 if stored == mx.float32 else stored
    else:
        dtype = mx.float32
    # Left to itself, a checkpoint keeps the few tensors that its makers saved in float32.
    if dtype != stored or dtype == mx.float32:
        packed = {path for path, each in model.named_modules() if recipe.on_cpu_kernels and is_packable(each)}
        cast(model, dtype, packed)
    return model, dtype


def cast(model: Any, dtype: mx.Dtype, kept_modules: set[str]) -> None:
    may_cast = getattr(model, "cast_predicate", lambda name: True)
    cast_arrays = [
        (name, array.astype(dtype))
        for name, array in parameters(model).items()
        if mx.issubdtype(array.dtype, mx.floating)
        and may_cast(name)
        and name.rpartition(".")[0] not in kept_modules
    ]
    if cast_arrays:
        model.update(tree_unflatten(cast_arrays))


def parameters(module: Any) -> dict[str, mx.array]:
    return dict(tree_flatten(module.parameters()))


def _main_float_type(model: Any) -> mx.Dtype:
    sizes: Counter[str] = Counter()
    for array in parameters(model).values():
        sizes[dtype_name(array.dtype)] += array.size
    dtype: mx.Dtype = getattr(mx, max(_FLOAT_NAMES, key=sizes.__getitem__))
    return dtype


def _tied_heads(model: Any) -> list[str]:
    """Returns the paths of the embeddings that also serve as the output head."""
    heads = find_heads(model)
    return heads if all(is_embedding(module_at(model, path)) for path in heads) else []


def _quantizable(model: Any) -> Iterator[tuple[str, Any]]:
    return ((path, each) for path, each in model.named_modules() if hasattr(each, "to_quantized"))


def _quantize(model: Any, bits: int, origin: Path) -> None:
    if any(hasattr(each, "bits") for _, each in model.named_modules()):
        raise quantised_twice(origin)
    # A class may keep its routers and the like at a higher precision.
    advise = getattr(model, "quant_predicate", None) or (lambda path, module: True)
    tied_heads = _tied_heads(model)
    for path, each in _quantizable(model):
        if (group_size := group_size_for(each.weight.shape[-1])) and (advice := advise(path, each)):
            own_bits = advice.get("bits", bits) if isinstance(advice, dict) else bits
            own_bits = _TIED_HEAD_BITS if path in tied_heads else own_bits
            replace_module(model, path, each.to_quantized(group_size=group_size, bits=own_bits))


def _assume_storage(model: Any, config: CompatConfig) -> None:
    """Gives a model without weights the types and formats that its config says its files have."""
    values = config.text_values
    if values.get("tie_word_embeddings", True):
        # Some classes drop their output head only on finding no weights for it. Others expect real ones.
        for each in (each for each in model.modules() if hasattr(each, "sanitize")):
            with contextlib.suppress(Exception):
                each.sanitize({})
    name = values.get("dtype") or values.get("torch_dtype")
    cast(model, getattr(mx, name if name in _FLOAT_NAMES else "float32"), set())
    fields = Fields(config.values, config.origin)
    scheme = read_mlx_scheme(fields)
    for path, each in _quantizable(model):
        stored = scheme.format_of(path) if scheme else converted_format(fields, path, is_experts(each))
        if stored and each.weight.shape[-1] % stored.group_size == 0:
            replace_module(model, path, each.to_quantized(stored.group_size, stored.bits, mode=stored.mode))
