"""Turns the parts and roles of any API's messages into text and roles that a model can read.

A client sends its whole history with every turn, so to refuse one piece of it would end the conversation.
"""

import re
import secrets
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from pydantic import AliasChoices, AliasPath, Field, PrivateAttr

from mlxserve.server.http.errors import ApiError
from mlxserve.server.parsing.body import RequestFields
from mlxserve.server.parsing.history import leave_out_item
from mlxserve.text.calls.format import as_json
from mlxserve.text.prompt.template_polyfills import SYSTEM_ROLES

_MEDIA_WORDS = frozenset({"audio", "document", "file", "image", "screenshot", "upload", "video"})
_QUOTED_TYPE_CHARS = 40
_UNREAD_MEDIA = "[An image, a recording or a file was attached here, which this model cannot read.]"
_UNREAD_RESULT = "[The tool returned an image or a file, which this model cannot read.]"
# Messages are joined, moved and cleared as text, so an image travels in that, between marks that no request
# can spell.
_MARK = secrets.token_hex(16)
ATTACHED_IMAGE = re.compile(rf"<{_MARK} (?P<path>\S*) (?P<source>[^<]*)<{_MARK}>")
"""Matches an image in a message's text. It has a `path` only if the user has just sent it."""


def unread_note(is_result: bool) -> str:
    return _UNREAD_RESULT if is_result else _UNREAD_MEDIA


class ContentPart(RequestFields):
    """A piece of a message's content."""

    def as_text(self) -> str | None:
        """Return what the model is shown of it, or None for nothing."""
        return None

    def take_as_new(self, path: str) -> None:
        """Note that the user has only just sent the part at this path, or raise ApiError to refuse it."""


class TextPart(ContentPart):
    text: str

    def as_text(self) -> str:
        return self.text


class ImagePart(ContentPart):
    """An image in the form of any API. Whether the model can read it shows later."""

    source: Any = Field(
        None,
        validation_alias=AliasChoices(
            AliasPath("image_url", "url"),
            "image_url",
            AliasPath("source", "data"),
            AliasPath("source", "url"),
            "data",
            "image",
        ),
    )
    _path: str = PrivateAttr("")

    def as_text(self) -> str:
        source = self.source if isinstance(self.source, str) and "<" not in self.source else ""
        return f"<{_MARK} {self._path} {source}<{_MARK}>"

    def take_as_new(self, path: str) -> None:
        self._path = path


IMAGE_PARTS = dict.fromkeys(("image_url", "input_image", "image"), ImagePart)


class OtherPart(ContentPart):
    """Media, a block of a tool that the API's maker runs, or a kind that is newer than this server."""

    type: str
    text: Any = None

    @property
    def is_media(self) -> bool:
        words = self.type.split("_")
        # Such as file_search_result, which only speaks of files.
        return not _MEDIA_WORDS.isdisjoint(words) and words[-1] not in ("call", "result", "use")

    def as_text(self) -> str | None:
        if self.is_media:
            return _UNREAD_MEDIA
        if isinstance(self.text, str):
            return self.text
        leave_out_item(self.type)
        return None

    def take_as_new(self, path: str) -> None:
        if not self.is_media:
            return
        # Claude Code would send the part again in its next message. At these words it takes the part out.
        subject = "image" if "image" in self.type else "PDF" if self.type == "document" else "media"
        raise ApiError(
            f"Could not process {subject} in {path}: this server reads only text and images. "
            f"Remove the {self.type[:_QUOTED_TYPE_CHARS]!r} entry.",
            param=path,
        )


def as_parts(content: Any) -> Any:
    """Return content as a list of parts. A string is one, also in a list."""
    parts = [content] if isinstance(content, str) else content
    if not isinstance(parts, list):
        return parts
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def as_result_parts(content: Any) -> Any:
    """Return a tool's result as a list of parts. Whatever else the tool gave is shown as JSON."""

    def is_part(part: Any) -> bool:
        if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
            return isinstance(part, str)
        return kind not in ("text", "input_text", "output_text") or isinstance(part.get("text"), str)

    if isinstance(content, dict) and is_part(content) and OtherPart(type=content["type"]).is_media:
        return [content]
    is_list = isinstance(content, list) and all(map(is_part, content))
    return as_parts(content if is_list or isinstance(content, str) else as_json(content))


def joined_text(parts: Iterable[ContentPart], *, is_result: bool = False) -> str:
    """Return the parts' texts, each on a line of its own. A template decides what stands around an image."""
    texts: list[str] = []
    follows_text = False
    for part in parts:
        if (text := part.as_text()) is not None:
            is_text = not isinstance(part, ImagePart)
            texts += (
                "\n" * (is_text and follows_text),
                unread_note(is_result) if text == _UNREAD_MEDIA else text,
            )
            follows_text = is_text
    return "".join(texts)


def refuse_new_media(messages: Sequence[tuple[str, Sequence[ContentPart]]], param: str) -> None:
    """Refuse what the model cannot read in the user's newest message, so that the user comes to know.

    Each of `messages` is a role and its parts. Once another message follows, the model gets a note instead.
    """
    # Agents put instructions of their own behind what the user has just sent.
    positions = (p for p in reversed(range(len(messages))) if messages[p][0] not in SYSTEM_ROLES)
    if (newest := next(positions, None)) is None or messages[newest][0] != "user":
        return
    for position, part in enumerate(messages[newest][1]):
        part.take_as_new(f"{param}[{newest}].content[{position}]")


def with_known_role(role: str, text: str) -> tuple[Literal["system", "user", "assistant"], str]:
    """Return a message in a role that every template has. Any other speaks as a user, under its own name."""
    match role:
        case "system" | "developer":
            return "system", text
        case "assistant" | "model":
            return "assistant", text
        case "user":
            return "user", text
    return "user", f"{role}: {text}"
