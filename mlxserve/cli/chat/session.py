"""The state of one chat on a terminal, and how it speaks to the user."""

from dataclasses import dataclass, field
from pathlib import Path

from rich.console import Console
from rich.text import Text

from mlxserve.cli.chat.conversation import Conversation
from mlxserve.cli.chat.endpoint import Model
from mlxserve.cli.chat.safe_text import inert


@dataclass(slots=True)
class Session:
    console: Console
    model: Model
    conversation: Conversation = field(default_factory=Conversation)
    path: Path | None = None
    """Where this conversation was last saved or loaded."""
    copies: list[Conversation] = field(default_factory=list)
    """This conversation as it was each time that it was saved or loaded. /save may replace any of them."""

    def say(self, text: str, style: str = "") -> None:
        # The terminal does the wrapping, so that a long path can be copied whole.
        self.console.print(Text(inert(text), style=style), soft_wrap=True)
