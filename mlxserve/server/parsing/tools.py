"""Handles the tools that are not plain functions: custom ones become functions, and hosted ones are refused.

Beside other tools such a tool is left out, since agents offer one with every request. But a model that is
asked to search, and has nothing to search with, invents the results. The same goes for the built-in tools
that the client runs, such as a shell, whose schemas only the maker's models know.
"""

from collections.abc import Sequence
from typing import Literal

from pydantic_core import from_json

from mlxserve.server.http.errors import ApiError
from mlxserve.server.parsing.body import RequestFields
from mlxserve.text.tools import Tool, ToolChoice

_QUOTED_CHARS = 60
# How the types begin of Anthropic's and OpenAI's built-in tools that the client runs.
_RUN_BY_CLIENT = ("bash_", "text_editor_", "memory_", "computer", "local_shell", "shell", "apply_patch")

CUSTOM_ARGUMENT = "input"
"""A custom tool is offered as a function with this single string for an argument."""


def refuse_if_only_hosted(hosted_types: Sequence[str], choice: ToolChoice, *, has_other_tools: bool) -> None:
    if hosted_types and not has_other_tools and choice.mode != "none":
        kind = hosted_types[0]
        message = f"The request lets the model use only built-in tools, such as {kind[:_QUOTED_CHARS]!r}."
        raise ApiError(f"{message} {_cause_and_remedy(kind)}", param="tools", code="unsupported_parameter")


def forced_hosted_tool(kind: str) -> ApiError:
    """Return the error for a `tool_choice` that forces a built-in tool."""
    message = f"tool_choice asks for {kind[:_QUOTED_CHARS]!r}, which is no tool with a schema of its own."
    return ApiError(f"{message} {_cause_and_remedy(kind)}", param="tool_choice", code="unsupported_parameter")


def _cause_and_remedy(kind: str) -> str:
    if kind.startswith(_RUN_BY_CLIENT):
        return "This server lacks that tool's schema. Send it as an ordinary tool, with a name and a schema."
    return "This server does not have hosted tools. Offer a tool with a schema, which your client runs."


class InputGrammar(RequestFields):
    """The grammar that a custom tool's input must follow."""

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
    """Return as much of a custom tool's input as these arguments, or this start of them, hold."""
    try:
        parsed = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return None
    text = parsed.get(CUSTOM_ARGUMENT) if isinstance(parsed, dict) else None
    return text if isinstance(text, str) else None
