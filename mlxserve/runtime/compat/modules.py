"""Tells a model's modules apart, and puts things of ours in their place."""

from typing import Any


class ModuleProxy:
    """Takes a module's place, and passes on whatever else is asked of it, such as its weight's type."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __getitem__(self, name: str) -> Any:
        return self._module[name]

    def __contains__(self, name: str) -> bool:
        return name in self._module


def module_at(model: Any, path: str) -> Any:
    for name in filter(None, path.split(".")):
        model = model[int(name) if isinstance(model, list) else name]
    return model


def replace_module(model: Any, path: str, replacement: Any) -> None:
    parent_path, _, name = path.rpartition(".")
    parent = module_at(model, parent_path)
    parent[int(name) if isinstance(parent, list) else name] = replacement


def is_experts(module: Any) -> bool:
    return type(module).__name__.endswith("SwitchLinear")


def is_embedding(module: Any) -> bool:
    return hasattr(module, "as_linear")


def is_matrix(module: Any) -> bool:
    return getattr(module.get("weight"), "ndim", 0) > 1


def find_heads(module: Any) -> list[str]:
    """Returns the paths of possible output heads: outside any layer, and as tall as the embedding."""
    outer = {
        path: each
        for path, each in module.named_modules()
        if is_matrix(each) and not any(part.isdigit() for part in path.split("."))
    }
    heights = {each.weight.shape[0] for each in outer.values() if is_embedding(each)}
    return [path for path, each in outer.items() if each.weight.shape[0] == max(heights, default=0)]
