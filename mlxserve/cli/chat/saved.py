"""Saves and loads chats. Every version ever written must open, so a change of meaning takes a new version."""

import json
import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from mlxserve.checkpoint.files import read_text
from mlxserve.cli.chat.conversation import ChatEntry, ChatSettings, ChatState
from mlxserve.core.errors import UserError
from mlxserve.core.files import atomic_write
from mlxserve.core.terminal import encodable

FORMAT = "mlxserve-chat"
VERSION = 2
"""It adds `images` to a message. A chat without any is written as version 1, which every release opens."""


class _Document(BaseModel):
    model: str | None = None
    system: str | None = None
    thinking: bool | None = None
    settings: ChatSettings = Field(default_factory=ChatSettings)
    messages: list[ChatEntry]


def load(path: Path) -> ChatState:
    try:
        saved = _Document.model_validate(_read_document(path))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise UserError(f"{path} is damaged at {place}: {first['msg']}. Mend it in an editor.") from None
    return ChatState(saved.system or "", saved.settings, saved.thinking, saved.messages)


def occupant(path: Path) -> ChatState | None:
    """Returns the chat that saving to this path would replace. `save` itself refuses any other content."""
    try:
        return load(path)
    except UserError:
        return None


def save(path: Path, conversation: ChatState, model: str) -> None:
    document = {
        "format": FORMAT,
        "version": VERSION if any(message.images for message in conversation.messages) else 1,
        "model": model,
        "system": conversation.system,
        "thinking": conversation.thinking,
        "settings": conversation.settings.chosen(),
        "messages": [
            {"role": m.role, "content": m.content}
            | ({"reasoning": m.reasoning} if m.reasoning else {})
            | ({"images": m.images} if m.images else {})
            for m in conversation.messages
        ],
    }
    text = encodable(json.dumps(document, ensure_ascii=False, indent=2)) + "\n"
    try:
        _check_replaceable(path)
        # Renaming onto a symbolic link would replace the link and leave the chat behind it stale.
        with atomic_write(Path(os.path.realpath(path))) as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def _read_document(path: Path) -> dict[str, Any]:
    """Return the JSON of a saved chat whose version this program knows."""
    # Reading a pipe or a device could wait for ever.
    if not os.path.isfile(path):
        problem = "is not a file" if os.path.exists(path) else "does not exist"
        raise UserError(f"{path} {problem}. Check the path.")
    try:
        document = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Check the path, or mend the file.") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise UserError(f"{path} is not a saved chat. Give a file that /save wrote.")
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise UserError(
            f"{path} is a version {version} chat, and this mlxserve reads up to version {VERSION}. "
            "Upgrade mlxserve to open it."
        )
    if version not in (1, VERSION):
        raise UserError(f'{path} has no valid "version". Mend it in an editor.')
    return document


def _check_replaceable(path: Path) -> None:
    if not path.exists() or (path.is_file() and path.stat().st_size == 0):
        return
    try:
        load(path)
    except UserError:
        raise UserError(
            f"{path} exists and is not a chat that this mlxserve can open, so it was left alone. "
            "Choose another name."
        ) from None
    if not os.access(path, os.W_OK):
        raise UserError(f"{path} is read-only, so it was left alone. Choose another name.")
