"""The architectures of the installed mlx-lm, read from its files, since importing it would import MLX."""

import ast
import functools
import importlib.util
import re
from pathlib import Path
from typing import Any

from mlxserve.core.errors import UserError


def mlx_lm_folder() -> Path:
    if (found := importlib.util.find_spec("mlx_lm")) is None or found.origin is None:
        raise UserError("mlx-lm is not installed. Install mlxserve again.")
    return Path(found.origin).parent


@functools.cache
def architectures() -> dict[str, str]:
    """The module under mlx_lm/models for each `model_type`."""
    sources = {path.stem: path.read_text("utf-8") for path in (mlx_lm_folder() / "models").glob("*.py")}
    modules = {name: name for name, text in sources.items() if re.search(r"\bModel\b(\(|$)", text, re.M)}
    return modules | _table("MODEL_REMAPPING")


def module_for(model_type: str, class_names: list[Any]) -> str | None:
    """`class_names` is the config's `architectures`, which tells apart models that share a type."""
    for (kind, class_name), module in _table("MODEL_ARCHITECTURE_REMAPPING").items():
        if kind == model_type and class_name in class_names:
            return str(module)
    return architectures().get(model_type)


@functools.cache
def _table(name: str) -> dict[Any, Any]:
    for node in ast.parse((mlx_lm_folder() / "utils.py").read_bytes()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return dict(ast.literal_eval(node.value))
    return {}
