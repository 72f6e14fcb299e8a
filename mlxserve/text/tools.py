"""Describes the tools that a model is offered, and how it may use them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

TOOL_NAME = re.compile(r"[\w.:/-]{1,256}")


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})
    """The JSON schema of the arguments."""
    strict: bool = False
    """Arguments are held to the schema, and a schema that cannot be enforced is an error."""

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolChoice:
    """Whether the model may or must call tools, and which."""

    mode: Literal["none", "auto", "required"] = "auto"
    names: tuple[str, ...] = ()
    """If any, only these may be called. A named choice is "required" with one name, and not parallel."""
    parallel: bool = True
