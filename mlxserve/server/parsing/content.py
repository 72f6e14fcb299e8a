"""Turns the parts and roles of any API's messages into text and roles that a model can read.

A client sends its whole history with every turn, so to refuse one piece of it would end the conversation.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from mlxserve.server.http.errors import ApiError
from mlxserve.server.parsing.body import RequestFields
from mlxserve.server.parsing.history import leave_out_item
from mlxserve.text.calls.format import as_json
from mlxserve.text.prompt.template_polyfills import SYSTEM_ROLES

_MEDIA_WORDS = frozenset({"audio", "document", "file", "image", "screenshot", "upload", "video"})
_QUOTED_TYPE_CHARS = 40
_UNREAD_MEDIA = "[An image, a recording or a file was attached here, which this model cannot read.]"
_UNREAD_RESULT = "[The tool returned an image or a file, which this model cannot read.]"


class ContentPart(RequestFields):
    """A piece of a message's content."""

    def as_text(self) -> str | None:
        """Return what the model is shown of it, or None for nothing."""
        return None

    def refusal(self, path: str) -> str | None:
        """Return the error for the part at this path of a request, if the user has only just sent it."""
        return None


class TextPart(ContentPart):
    text: str

    def as_text(self) -> str:
        return self.text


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

    def refusal(self, path: str) -> str | None:
        if not self.is_media:
            return None
        # Claude Code would send the part again in its next message. At these words it takes the part out.
        subject = "image" if "image" in self.type else "PDF" if self.type == "document" else "media"
        return (
            f"Could not process {subject} in {path}: this server reads only text. "
            f"Remove the {self.type[:_QUOTED_TYPE_CHARS]!r} entry."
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
    texts = (part.as_text() for part in parts)
    return "\n".join(
        _UNREAD_RESULT if is_result and text is _UNREAD_MEDIA else text for text in texts if text is not None
    )


def refuse_new_media(messages: Sequence[tuple[str, Sequence[ContentPart]]], param: str) -> None:
    """Refuse what the model cannot read in the user's newest message, so that the user comes to know.

    Each of `messages` is a role and its parts. Once another message follows, the model gets a note instead.
    """
    # Agents put instructions of their own behind what the user has just sent.
    positions = (p for p in reversed(range(len(messages))) if messages[p][0] not in SYSTEM_ROLES)
    if (newest := next(positions, None)) is None or messages[newest][0] != "user":
        return
    for position, part in enumerate(messages[newest][1]):
        path = f"{param}[{newest}].content[{position}]"
        if refusal := part.refusal(path):
            raise ApiError(refusal, param=path)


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
