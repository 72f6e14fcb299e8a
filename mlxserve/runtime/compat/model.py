"""Loads one of mlx-lm's models, ready to run."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlxserve.core.wire import Progress
from mlxserve.ops.cpu.ops import CpuOps
from mlxserve.runtime.compat import library
from mlxserve.runtime.compat.building import build, build_stored, parameters
from mlxserve.runtime.compat.cpu_layers import is_packable, pack
from mlxserve.runtime.compat.modules import ModuleProxy, find_heads, is_matrix, module_at, replace_module
from mlxserve.sizing.compat_probe import Recipe


class _Head(ModuleProxy):
    """Applies the output head to the last rows only. For all of a long chunk, logits take gigabytes."""

    rows = 1

    def __call__(self, x: mx.array) -> Any:
        is_lookup = mx.issubdtype(x.dtype, mx.integer)
        return self._module(x if is_lookup else x[..., -self.rows :, :])

    def as_linear(self, x: mx.array) -> Any:
        return self._module.as_linear(x[..., -self.rows :, :])


class CompatModel:
    """Wraps one of mlx-lm's models, so that it gives logits only for the rows that are wanted."""

    def __init__(self, module: Any, head_paths: list[str], dtype: mx.Dtype) -> None:
        self.dtype = dtype
        self._module = module
        self._heads = [_Head(module_at(module, path)) for path in head_paths]
        for path, head in zip(head_paths, self._heads, strict=True):
            replace_module(module, path, head)

    def new_caches(self) -> list[Any]:
        return list(library.module("models.cache").make_prompt_cache(self._module))

    def raw_logits(self, tokens: mx.array, caches: list[Any], rows: int) -> Any:
        """Returns logits for at least the last `rows` of [batch, length] tokens."""
        for head in self._heads:
            head.rows = rows
        return self._module(tokens, cache=caches)

    def logits(self, tokens: mx.array, caches: list[Any], rows: int = 1) -> mx.array:
        """Returns logits of the shape [batch * rows, vocabulary]."""
        logits: mx.array = self.raw_logits(tokens, caches, rows)[:, -rows:]
        return logits.reshape(-1, logits.shape[-1])


def load_model(
    recipe: Recipe, ops: CpuOps | None, report: Callable[[Progress], None]
) -> tuple[CompatModel, int]:
    """Returns the model and its weights' size. They are read a module at a time, so none is held twice."""
    module, dtype = build(recipe)
    heads = find_heads(module)
    stored = dict(build_stored(recipe).named_modules()) if ops else {}
    stored = {path: each for path, each in stored.items() if is_matrix(each)}
    total_bytes, packed_bytes, done_bytes = _size_bytes(module), 0, 0
    for path, each in sorted(module.named_modules(), key=lambda named: named[0]):
        if not is_matrix(each):
            continue
        done_bytes += _size_bytes(each)
        if ops and is_packable(each):
            replace_module(module, path, packed := pack(each, stored.pop(path), ops, dtype))
            packed_bytes += packed.packed.nbytes
        else:
            mx.eval(each.parameters())
        report(Progress("Loading weights", min(done_bytes, total_bytes), total_bytes))
    mx.eval(module.parameters())
    weights_bytes = packed_bytes + _size_bytes(module)
    return CompatModel(module, heads, dtype), weights_bytes


def _size_bytes(module: Any) -> int:
    return sum(array.nbytes for array in parameters(module).values())
