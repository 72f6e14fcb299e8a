"""Knows some chat formats by the markers in a vocabulary, for GGUF files that say too little about theirs.

Converters disagree on which markers are special, a file names only some of its stop tokens, and Ollama's
files often have no chat template, since Ollama writes their prompts with code of its own.
"""

from collections.abc import Container
from dataclasses import dataclass
from importlib import resources


@dataclass(frozen=True)
class ChatFormat:
    """Describes the tokens that give one family's prompts their structure."""

    name: str
    architectures: tuple[str, ...]
    """The GGUF architectures that get the built-in template."""
    template_file: str
    stops: tuple[str, ...]
    markers: tuple[str, ...]
    """The other tokens that are special in the maker's tokenizer. A vocabulary must have these too."""
    never_stops: tuple[str, ...] = ()
    """The markers that end a turn in other formats, or in a file's metadata, but not here."""

    @property
    def special_tokens(self) -> tuple[str, ...]:
        return (*self.stops, *self.markers, *self.never_stops)

    def template(self) -> str:
        return resources.files("mlxserve.configs").joinpath(self.template_file).read_text("utf-8")


GEMMA4 = ChatFormat(
    "Gemma 4",
    ("gemma4",),
    "gemma4.jinja",
    stops=("<eos>", "<turn|>", "<|tool_response>"),
    markers=(
        *("<bos>", "<|turn>", "<|think|>", "<|channel>", "<channel|>", "<|tool>", "<tool|>"),
        *("<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'),
    ),
)
CHAT_FORMATS = (
    GEMMA4,
    ChatFormat(
        "Gemma 3",
        ("gemma3",),
        "gemma3.jinja",
        stops=("<eos>", "<end_of_turn>"),
        markers=("<bos>", "<start_of_turn>"),
    ),
    ChatFormat(
        "gpt-oss",
        ("gpt-oss", "gptoss"),
        "gpt-oss.jinja",
        stops=("<|return|>", "<|call|>"),
        markers=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"),
        never_stops=("<|end|>",),
    ),
    ChatFormat(
        "GLM-4.7",
        ("deepseek2", "glm4moelite"),
        "glm-4.7.jinja",
        stops=("<|endoftext|>", "<|user|>", "<|observation|>"),
        markers=("[gMASK]", "<sop>", "<|system|>", "<|assistant|>"),
    ),
)


def find_chat_format(tokens: Container[str]) -> ChatFormat | None:
    return next((each for each in CHAT_FORMATS if all(map(tokens.__contains__, each.special_tokens))), None)
