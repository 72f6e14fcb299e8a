"""Draws Markdown as a model writes it: every word shows, and code can be copied off the screen."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

Line = list[Segment]
_CODE_INDENT = " " * 4

# These rules would hide tags and addresses, or decode "&#13;" and "%1B" into control characters.
_HIDING_RULES = ["html_block", "html_inline", "reference", "link", "image", "autolink", "entity"]
PARSER = MarkdownIt().enable(["table", "strikethrough"]).disable(_HIDING_RULES)


def draw_plain(console: Console, text: str, style: str = "") -> list[Line]:
    return _lines(console, Text(text, style=style, overflow="fold"))


def draw_markdown(console: Console, source: str) -> list[Line]:
    lines = _lines(console, _Document(_parse(source)))
    # Markdown drops a table's surplus cells, and deep nesting leaves no room for text.
    drawn = "".join(segment.text for line in lines for segment in line)
    if Counter(filter(str.isalnum, source)) - Counter(drawn):
        return draw_plain(console, source)
    return lines


def draw_markdown_end(console: Console, source: str, height: int) -> list[Line]:
    """The last lines only, without highlighting the code that lies above them."""
    tokens = _parse(source)
    for token in tokens:
        if token.tag == "code":
            token.content = "\n".join(token.content.split("\n")[-height - 1 :])
    return _lines(console, _Document(tokens))[-height:]


def _lines(console: Console, renderable: RenderableType) -> list[Line]:
    lines = [_without_padding(line) for line in console.render_lines(renderable, pad=False)]
    filled = [index for index, line in enumerate(lines) if line]
    return lines[filled[0] : filled[-1] + 1] if filled else []


def _without_padding(line: Line) -> Line:
    while line and not line[-1].text.strip():
        line.pop()
    if line:
        line[-1] = Segment(line[-1].text.rstrip(), line[-1].style)
    return line


def _parse(source: str) -> list[Token]:
    tokens = PARSER.parse(source)
    for token in tokens:
        # Small models write code without a fence, and Markdown would drop its indentation.
        if token.type == "code_block":
            token.content = textwrap.indent(token.content, _CODE_INDENT)
        elif token.children and f"\n{_CODE_INDENT}" in token.content:
            token.children = [Token("text", "", 0, content=token.content)]
        elif token.children:
            token.children = list(_as_meant(token.children))
    return tokens


def _as_meant(inline: list[Token]) -> Iterator[Token]:
    """Keeps the line breaks of a poem, and the marks of `2*3*4` and `__init__`."""
    is_literal: list[bool] = []
    before = ""
    for token in inline:
        if token.type == "softbreak":
            token = Token("hardbreak", "br", 0)
        elif token.tag in ("em", "strong"):
            if token.nesting > 0:
                is_literal.append(token.markup == "__" or (before.isascii() and before.isalnum()))
            if is_literal[-1] if token.nesting > 0 else is_literal.pop():
                token = Token("text", "", 0, content=token.markup)
        before = token.content[-1:]
        yield token


class _Code(markdown.CodeBlock):
    @classmethod
    def create(cls, markdown: markdown.Markdown, token: Token) -> "_Code":
        # This theme uses the terminal's own palette and background.
        return cls(token.info.strip(), "ansi_dark")

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if self.lexer_name:
            yield Text(self.lexer_name, style="dim")
        language = self.lexer_name.partition(" ")[0] or "text"
        yield Syntax(self.text.plain.rstrip(), language, theme=self.theme, word_wrap=True)


class _Heading(markdown.Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.text


class _Item(markdown.ListItem):
    """Shows the number that the model wrote, so that an item looks the same alone as in its list."""

    marker: str

    @classmethod
    def create(cls, markdown: markdown.Markdown, token: Token) -> "_Item":
        item = cls()
        item.marker = f"{token.info:>2}{token.markup} " if token.info else " • "
        return item

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        indent = " " * len(self.marker)
        lines = console.render_lines(self.elements, options.update(width=options.max_width - len(indent)))
        for index, line in enumerate(lines or [[]]):
            yield Segment(indent) if index else Segment(self.marker, console.get_style("cyan"))
            yield from line
            yield Segment.line()


class _List(markdown.ListElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield from self.items


class _Table(markdown.TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            if isinstance(table, Table):
                for column in table.columns:
                    column.overflow = "fold"
            yield table


class _Document(markdown.Markdown):
    elements: ClassVar[dict[str, type[markdown.MarkdownElement]]] = markdown.Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
        "heading_open": _Heading,
        "list_item_open": _Item,
        "bullet_list_open": _List,
        "ordered_list_open": _List,
        "table_open": _Table,
    }

    def __init__(self, tokens: list[Token]) -> None:
        super().__init__("")
        self.parsed = tokens
