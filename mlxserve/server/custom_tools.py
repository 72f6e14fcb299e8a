"""OpenAI's custom tools, whose input is plain text, as the functions that open models know how to call."""

from typing import Literal

from pydantic_core import from_json

from mlxserve.server.body import Fields
from mlxserve.text.tools import Tool

CUSTOM_ARGUMENT = "input"
"""A custom tool is offered as a function with this single string for an argument."""


class InputGrammar(Fields):
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


def custom_tool(name: str, description: str, grammar: InputGrammar) -> Tool:
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    is_regex = grammar.syntax == "regex" and bool(grammar.definition)
    if is_regex:
        text["pattern"] = f"^(?:{grammar.definition})$"
    elif grammar.definition:
        text["description"] += f" It must follow this Lark grammar:\n{grammar.definition}"
    schema = {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
    return Tool(name, description, schema | {"additionalProperties": False}, is_regex)


def custom_input(arguments: str) -> str | None:
    """As much of a custom tool's input as these arguments, or this start of them, hold."""
    try:
        parsed = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return None
    text = parsed.get(CUSTOM_ARGUMENT) if isinstance(parsed, dict) else None
    return text if isinstance(text, str) else None
