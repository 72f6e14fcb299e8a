"""One finding of `doctor`."""

from dataclasses import dataclass
from typing import Any, Literal

REFERENCE_SHAPE_NAME = "reference shape"
"""Stands for a model in the timings that are made for a report."""


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str | None = None
    measurements: list[dict[str, Any]] | None = None
    """The figures behind `detail`, where they are too many for one line."""
