"""Refuses the requests that depend on a tool which only an API's maker can run, such as web search.

Beside other tools such a tool is left out, since agents offer one with every request. But a model that is
asked to search, and has nothing to search with, invents the results.
"""

from collections.abc import Sequence

from mlxserve.server.errors import ApiError
from mlxserve.text.tools import ToolChoice

_QUOTED_CHARS = 60
_REMEDY = "Offer a tool with a schema of its own, which your client runs."


def refuse_if_only_hosted(hosted_types: Sequence[str], choice: ToolChoice, *, has_other_tools: bool) -> None:
    if hosted_types and not has_other_tools and choice.mode != "none":
        message = (
            f"This server does not have hosted tools such as {hosted_types[0][:_QUOTED_CHARS]!r}, "
            f"and the request lets the model use no other. {_REMEDY}"
        )
        raise ApiError(message, param="tools", code="unsupported_parameter")


def forced_hosted_tool(name: str) -> ApiError:
    """Return the error for a `tool_choice` that forces a hosted tool."""
    message = (
        f"tool_choice asks for {name[:_QUOTED_CHARS]!r}, which is none of the client's own tools, "
        f"and this server does not have hosted tools. {_REMEDY}"
    )
    return ApiError(message, param="tool_choice", code="unsupported_parameter")
