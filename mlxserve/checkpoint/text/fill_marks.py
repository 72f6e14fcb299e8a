"""Lists the tokens with which code models are asked to fill in the middle of a file."""

from collections.abc import Container
from typing import NamedTuple


class FillMarks(NamedTuple):
    """Holds the tokens that stand before the prefix, the suffix and the middle."""

    prefix: str
    suffix: str
    middle: str
    """Without one, the suffix comes first and the model continues the prefix."""


_KNOWN = (
    FillMarks("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen and CodeGemma
    FillMarks("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder and Granite
    FillMarks("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    FillMarks(*(f"<\uff5cfim\u2581{word}\uff5c>" for word in ("begin", "hole", "end"))),  # DeepSeek
    FillMarks("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    FillMarks("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    FillMarks("[PREFIX]", "[SUFFIX]", ""),  # Codestral
)
REPOSITORY_MARKS = ("<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>")
FILE_MARKS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<filename>")
END_MARKS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "\u2581<EOT>", "<|EOT|>")
"""A fill ends at these, and at any other mark, whatever the model's configs say."""


def find_fill_marks(tokens: Container[str]) -> FillMarks | None:
    return next((marks for marks in _KNOWN if all(mark in tokens for mark in marks if mark)), None)
