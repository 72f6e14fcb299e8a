"""Checks the variables that are handed to a chat template. The command line imports this."""

from collections.abc import Mapping
from typing import Any

from mlxserve.core.errors import UserError

_RESERVED = frozenset(
    {
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversations",
        "documents",
        "messages",
        "return_assistant_tokens_mask",
        "self",
        "tools",
    }
)


def check_variables(variables: Mapping[str, Any], origin: str) -> None:
    """Refuse the names under which the renderer itself passes the conversation and its options."""
    if reserved := sorted(_RESERVED & variables.keys()):
        raise UserError(f"{origin} cannot set {', '.join(reserved)}. Leave that out.")
    if not isinstance(variables.get("enable_thinking", False), bool | None):
        raise UserError(f"In {origin}, enable_thinking must be true or false, without quotes.")
