"""Draws Markdown as a model writes it: every word shows, and code can be copied off the screen.

A mark is hidden only where it plainly is markup. Where drawing would lose any other character, the block is
shown as it was written.
"""

import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from rich import markdown
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

Line = list[Segment]
_CODE_INDENT = " " * 4

# These rules would hide tags, addresses, indentation or a line of "=", or decode "&#13;" and "%1B".
_HIDING_RULES = [
    *("html_block", "html_inline", "reference", "link", "image", "autolink", "entity", "newline", "lheading")
]
_ESCAPE = re.compile(r"\\[!-/:-@\[-`{-~]?")
# What may stand around the stars of emphasis, and first between them.
_BEFORE_EMPHASIS = re.compile(r"""(^|[\s—])[("'\[“‘]*$""")
_AFTER_EMPHASIS = re.compile(r"""[)"'\]”’.,:;!?]*($|[\s—])|['’-]\w""")
_EMPHASISED = re.compile(r"""[\w("'`$\[]|[^\x00-\x7f]""")
_ARITHMETIC = re.compile(r"\d[^a-zA-Z]*$|\d.*[+*/=^]|\d.* - ")
_QUOTE_MARKS = re.compile(r"[\s\d.)*+-]*((?:>(?: |$))*)")


def _keep_backslash(state: StateInline, silent: bool) -> bool:
    """An escape still stops the mark after it from being markup, but the backslash shows."""
    if not (escape := _ESCAPE.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += escape[0]
    state.pos = escape.end()
    return True


PARSER = MarkdownIt().enable("table").disable(_HIDING_RULES)
PARSER.inline.ruler.at("escape", _keep_backslash)


def draw_plain(console: Console, text: str, style: str = "") -> list[Line]:
    return _lines(console, Text(text, style=style, overflow="fold"))


def draw_markdown(console: Console, source: str) -> list[Line]:
    tokens = _parse(source)
    lines = _lines(console, _Document(tokens))
    # Markdown drops a table's surplus cells and a heading's last "#", and deep nesting leaves no room.
    drawn = "".join(segment.text for line in lines for segment in line)
    if Counter("".join(source.split())) - Counter(drawn) - Counter("".join(_markup(tokens, source))):
        return draw_plain(console, source)
    return lines


def draw_markdown_end(console: Console, source: str, height: int) -> list[Line]:
    """Draw only the last lines, without highlighting the code that lies above them."""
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
    for index, token in enumerate(tokens):
        # Small models write code without a fence, and Markdown would drop its indentation.
        if token.type == "code_block":
            token.content = textwrap.indent(token.content, _CODE_INDENT)
        elif token.type == "list_item_open":
            has_text = tokens[index + 1].type != "list_item_close"
            token.meta["is_bullet"] = has_text and token.markup in ("-", "*")
        elif token.children:
            token.children = _as_meant(token.children)
    return tokens


def _as_meant(inline: list[Token]) -> list[Token]:
    """Turns emphasis back into its marks unless it is around words: `(a)*(b)*c`, `__init__`, `**/*.py`."""
    opened: list[int] = []
    literal: set[int] = set()
    for index, token in enumerate(inline):
        if token.nesting > 0:
            opened.append(index)
        elif token.nesting < 0 and not _is_emphasis(inline, start := opened.pop(), index):
            literal |= {start, index}
    return [
        Token("text", "", 0, content=token.markup) if index in literal else token
        for index, token in enumerate(inline)
    ]


def _is_emphasis(inline: list[Token], start: int, end: int) -> bool:
    before, inside, after = map(_text_of, (inline[:start], inline[start:end], inline[end:]))
    # Chinese and Japanese put no space around a word.
    opens = _BEFORE_EMPHASIS.search(before) or cell_len(before[-1]) > 1
    closes = _AFTER_EMPHASIS.match(after) or cell_len(after[0]) > 1
    is_words = _EMPHASISED.match(inside) and not _ARITHMETIC.match(inside)
    return bool(inline[start].markup.startswith("*") and opens and closes and is_words)


def _text_of(inline: list[Token]) -> str:
    return "".join(f"`{token.content}`" if token.type == "code_inline" else token.content for token in inline)


def _markup(tokens: list[Token], source: str) -> Iterator[str]:
    """Yields the characters of the source that drawing may hide, because a style or a shape shows them."""
    lines, quoted_until = source.split("\n"), 0
    for index, token in enumerate(tokens):
        start, end = token.map or (0, 0)
        match token.type:
            case "inline":
                for child in token.children or ():
                    yield child.markup * (2 if child.type == "code_inline" else abs(child.nesting))
            case "fence" if token.markup[0] == "`" or re.fullmatch(r"\s*\w*\s*", token.info):
                yield 2 * token.markup
            case "heading_open" if tokens[index + 1].content:
                yield token.markup
            case "list_item_open" if token.meta["is_bullet"]:
                yield token.markup
            case "hr":
                yield token.markup[0] * lines[start].count(token.markup[0])
            case "blockquote_open" if start >= quoted_until:
                quoted_until = end
                yield from (match[1] for line in lines[start:end] if (match := _QUOTE_MARKS.match(line)))
            case "table_open":
                yield re.sub(r"[^|:-]", "", lines[start + 1])
            case "tr_open" | "th_open" | "td_open":
                yield "|"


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
        if token.info:
            item.marker = f"{token.info:>2}{token.markup} "
        else:
            item.marker = " • " if token.meta["is_bullet"] else f" {token.markup} "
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
