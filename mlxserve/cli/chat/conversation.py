"""Holds what has been said, and builds the request for the next answer."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mlxserve.checkpoint.files import read_text
from mlxserve.cli.chat.images import image_url
from mlxserve.cli.chat.options import ChatFlags
from mlxserve.core.errors import UserError
from mlxserve.core.terminal import encodable
from mlxserve.launcher.settings.flag_values import parse_count, parse_object


class ChatSettings(BaseModel):
    """None leaves a field to the endpoint. Saved chats hold these, so a range may widen but never narrow."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    temperature: float | None = Field(default=None, ge=0, le=2, description="a number from 0 (greedy) to 2")
    top_p: float | None = Field(default=None, gt=0, le=1, description="a number above 0, up to 1 (off)")
    top_k: int | None = Field(default=None, ge=0, description="a whole number from 0 (off)")
    min_p: float | None = Field(default=None, ge=0, le=1, description="a number from 0 (off) to 1")
    repetition_penalty: float | None = Field(default=None, gt=0, description="a number above 0 (1 is off)")
    presence_penalty: float | None = Field(default=None, ge=-2, le=2, description="a number from -2 to 2")
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2, description="a number from -2 to 2")
    max_tokens: int | None = Field(default=None, ge=1, description="a whole number from 1")
    seed: int | None = Field(default=None, ge=0, lt=2**63, description="a whole number from 0, below 2^63")

    def chosen(self) -> dict[str, float]:
        return self.model_dump(exclude_none=True)

    def changed(self, name: str, value: str | None) -> "ChatSettings":
        try:
            return ChatSettings.model_validate(self.chosen() | {name: value})
        except ValidationError:
            raise UserError(f"{name} takes {ALLOWED[name]}, not {value}.") from None


ALLOWED = {name: field.description or "" for name, field in ChatSettings.model_fields.items()}


def setting_name(typed: str) -> str:
    name = typed.lower().replace("-", "_")
    if name not in ALLOWED:
        raise UserError(f"There is no setting {typed}. Choose from {', '.join(ALLOWED)}.")
    return name


@dataclass(frozen=True, slots=True)
class ChatEntry:
    role: Literal["user", "assistant"]
    content: str
    reasoning: str = ""
    """Kept for the reader. It is not sent back, because it would fill the context."""
    images: tuple[str, ...] = ()
    """Each is a data: URL."""

    def as_message(self) -> dict[str, Any]:
        text = encodable(self.content)
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in self.images]
        return {"role": self.role, "content": [*parts, {"type": "text", "text": text}] if parts else text}


@dataclass(slots=True)
class ChatState:
    system: str = ""
    settings: ChatSettings = field(default_factory=ChatSettings)
    thinking: bool | None = None
    """None leaves the choice to the model's template."""
    messages: list[ChatEntry] = field(default_factory=list)
    response_format: dict[str, Any] | None = field(default=None, compare=False)
    """This is from --format, and is not saved."""
    next_images: list[str] = field(default_factory=list, compare=False)
    """These go with the next message."""

    def request(self, question: ChatEntry) -> dict[str, Any]:
        """Return the fields of a chat completion that asks `question` next."""
        system = [{"role": "system", "content": encodable(self.system)}] if self.system else []
        turns = (*self.messages, question)
        fields: dict[str, Any] = {"messages": [*system, *(each.as_message() for each in turns)]}
        if self.thinking is not None:
            fields["chat_template_kwargs"] = {"enable_thinking": self.thinking}
        if self.response_format:
            fields["response_format"] = self.response_format
        return fields | self.settings.chosen()


def first_state(flags: ChatFlags, system: str | None, seed: int | None) -> ChatState:
    """Return the empty conversation that these flags ask for."""
    state = ChatState(system or "", thinking=flags.think, response_format=_response_format(flags.format))
    state.next_images += map(image_url, flags.image or ())
    values = vars(flags) | {"seed": seed, "max_tokens": flags.max_tokens and parse_count(flags.max_tokens)}
    for name in ALLOWED:
        if (value := values.get(name)) is not None:
            state.settings = state.settings.changed(name, str(value))
    return state


def _response_format(given: str | None) -> dict[str, Any] | None:
    if given is None or given.lower() == "json":
        return None if given is None else {"type": "json_object"}
    if given.lstrip().startswith("{"):
        schema = parse_object("--format", given)
    elif os.path.exists(path := os.path.expanduser(given)):
        schema = parse_object(path, read_text(Path(path)))
    else:
        raise UserError(
            f"--format is {given!r:.100}. Give json, a JSON schema, or the path of a file with one."
        )
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
