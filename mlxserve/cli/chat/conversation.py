"""What has been said, and how the next answer is asked for."""

from dataclasses import dataclass, field
from typing import Any, Literal

from mlxserve.cli.chat.safe_text import encodable
from mlxserve.cli.chat.settings import Settings


@dataclass(frozen=True, slots=True)
class Message:
    role: Literal["user", "assistant"]
    content: str
    reasoning: str = ""
    """Kept for the reader. It is not sent back, because it would fill the context."""


@dataclass(slots=True)
class Conversation:
    system: str = ""
    settings: Settings = field(default_factory=Settings)
    thinking: bool | None = None
    """None leaves the choice to the model's template."""
    messages: list[Message] = field(default_factory=list)

    def request(self, question: str) -> dict[str, Any]:
        """The fields of a chat completion that asks `question` next."""
        turns = [("system", self.system)] if self.system else []
        turns += [(message.role, message.content) for message in self.messages]
        turns.append(("user", question))
        fields: dict[str, Any] = {"messages": [{"role": r, "content": encodable(c)} for r, c in turns]}
        if self.thinking is not None:
            fields["chat_template_kwargs"] = {"enable_thinking": self.thinking}
        return fields | self.settings.chosen()
