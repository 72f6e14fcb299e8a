"""Lists the tags around each family's thinking, by vLLM's names. The command line imports this."""

from dataclasses import dataclass

from mlxserve.core.errors import UserError


@dataclass(frozen=True)
class ThinkingTags:
    """The tags between which a model writes its thinking."""

    open: str
    close: str
    label: str = ""
    """A word that follows the opening tag on a line of its own, and is not part of the thinking."""
    empty_end: str = ""
    """What closes a block that a template has just opened, if that is more than the closing tag."""

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.open + self.label)


THINK = ThinkingTags("<think>", "</think>", empty_end="\n</think>\n\n")
GEMMA4 = ThinkingTags("<|channel>", "<channel|>", label="thought")
MISTRAL = ThinkingTags("[THINK]", "[/THINK]")

HARMONY_PARSER = "openai_gptoss"
"""gpt-oss has no tags: its call format reads the thinking from the headers of its messages."""
OPEN_PARSER = "deepseek_r1"
"""The one parser for which a reply begins as thinking even if the prompt did not open a block."""
_PARSERS = {
    "qwen3": THINK,
    OPEN_PARSER: THINK,
    "glm45": THINK,
    "glm47": THINK,
    "gemma4": GEMMA4,
    "mistral": MISTRAL,
    HARMONY_PARSER: None,
}


def parser_tags(name: str) -> ThinkingTags | None:
    if name not in _PARSERS:
        raise UserError(
            f"There is no reasoning parser {name!r}. Use one of {', '.join(_PARSERS)}, "
            "or leave --reasoning-parser out to detect it."
        )
    return _PARSERS[name]


def detect_tags(template: str) -> ThinkingTags | None:
    return next(
        (tags for tags in (GEMMA4, MISTRAL, THINK) if tags.open in template or tags.close in template), None
    )
