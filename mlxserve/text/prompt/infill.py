"""Writes the prompt that asks a code model for the text between a prefix and a suffix."""

from array import array
from collections.abc import Sequence

from mlxserve.checkpoint.text.assets import TextAssets
from mlxserve.checkpoint.text.fill_marks import END_MARKS, FILE_MARKS, REPOSITORY_MARKS, FillMarks
from mlxserve.text.calls.format import CallFormat
from mlxserve.text.prompt.escaping import Prompt
from mlxserve.text.prompt.pieces import ByteCache
from mlxserve.text.prompt.reserved import ReservedTokens

_SNIPPET_SEPARATOR = "\n\n--- snippet ---\n\n"


class Infill:
    """Puts one model's marks around a file's text, in which a mark that the user typed stays text."""

    def __init__(
        self, assets: TextAssets, marks: FillMarks, call_format: CallFormat, cache: ByteCache
    ) -> None:
        added = {entry.content: token for token, entry in assets.tokenizer.get_added_tokens_decoder().items()}
        own = [mark for mark in (*marks, *END_MARKS, *REPOSITORY_MARKS, *FILE_MARKS) if mark in added]
        self._marks = marks
        self._repository_mark, self._file_mark = (
            next(filter(own.__contains__, each), "") for each in (REPOSITORY_MARKS, FILE_MARKS)
        )
        self._reserved = ReservedTokens(assets, " ".join(own), call_format, None, cache)
        self.end_tokens = [added[mark] for mark in own]

    def tokens(
        self, prefix: str, suffix: str, files: Sequence[tuple[str, str]] = (), cache_salt: str | None = None
    ) -> "array[int]":
        """`files` are the names and texts of others that the model should know."""
        marks, escape = self._marks, self._reserved.escaper.text
        if not files:
            context = ""
        elif self._file_mark:
            context = self._repository_mark and f"{self._repository_mark}project\n"
            for name, text in (*files, ("current", "")):
                context += f"{self._file_mark}{escape(name)}\n{escape(text)}"
        else:
            context = "".join(escape(text) + _SNIPPET_SEPARATOR for _, text in files)
        before, after = marks.prefix + escape(prefix), marks.suffix + escape(suffix)
        escaped = context + (before + after + marks.middle if marks.middle else after + before)
        return self._reserved.encode(Prompt.from_escaped(escaped), True, cache_salt)
