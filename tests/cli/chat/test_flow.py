import random

import pytest
from rich.console import Console

from mlxserve.cli.chat.view import MarkdownFlow, ThinkingFlow

BLOCKS = [
    "# Title",
    "Underlined\n---",
    "A **bold** paragraph that is long enough to be wrapped at this width.\nIts second line.",
    "```python\ndef f():\n\n    return '# not a title'\n```",
    "````\n```\n- not an item\n```\n````",
    "    indented\n\n    code",
    "1. one\n2. two\n   - nested\n\n   ```sh\n   ls\n\n   ```\n3. three",
    "- loose\n\n- list",
    "> quoted\n>\n> - 日本語",
    "| a | b |\n|---|--:|\n| 1 | a longer cell |",
    "***",
    "<div>\n[bold]",
]


def drawn(text, flow_class=MarkdownFlow, piece_sizes=lambda: 10**6):
    flow = flow_class(Console(width=40))
    lines = []
    while text:
        size = piece_sizes()
        flow.pending, text = flow.pending + text[:size], text[size:]
        lines += flow.take_final()
        assert len(flow.tail(5)) <= 5
    return ["".join(segment.text for segment in line) for line in lines + flow.take_all()]


@pytest.mark.parametrize("flow_class", [MarkdownFlow, ThinkingFlow])
@pytest.mark.parametrize("seed", range(10))
def test_the_result_does_not_depend_on_how_the_text_arrives(flow_class, seed):
    rng = random.Random(seed)
    text = "".join(block + rng.choice(["\n", "\n\n"]) for block in rng.sample(BLOCKS, 6))
    assert drawn(text, flow_class, lambda: rng.randint(1, 9)) == drawn(text, flow_class)


@pytest.mark.parametrize(
    "text",
    [
        "<div>\nVec<T> <!-- note -->\n</div>",
        "[bold]x[/bold] :smile: [/]",
        "[1]: https://example.org",
        "handlers[i](event) ![a](b.png)",
        r"^\d+\.\d+$",
        "ls \\\n  -l",
        ">>> print(1)",
        "# C #",
        "Title\n=====",
        "a:\n  b: 1",
        "~~~~^^^",
        "| a |\n|---|\n| x \\| y |",
        "2*3*4 and __init__",
        "&lt; &#13;",
        "def f(x):\n    if x:\n        x += 1\n\n    return x",
        "Roses are red,\nviolets are blue.",
        "| a |\n|---|\n| x | surplus |",
    ],
)
def test_text_that_markdown_would_swallow_is_shown(text):
    assert drawn(text) == text.split("\n")


def test_markup_is_drawn_and_code_is_not_padded():
    text = "# T\n*a* **b** `c`\n- d\n  - e\n\n9. f\n10. g\n```py\nif x:\n    y\n```"
    expected = ["T", "", "a b c", "", " • d", "    • e", "", " 9. f", "10. g", "", "py", "if x:", "    y"]
    assert drawn(text) == expected


@pytest.mark.parametrize("template", ["| a | b |\n|-|-|\n| {} | c |", "```\n{}\n```", "> " * 30 + "{}"])
def test_what_is_wider_than_the_screen_is_folded(template):
    assert "".join(drawn(template.format("z" * 200))).count("z") == 200


@pytest.mark.parametrize("block", ["A paragraph.\n\n", "- an item\n"])
def test_only_the_end_of_a_long_answer_is_drawn_again(block):
    flow = MarkdownFlow(Console(width=40))
    flow.pending = block * 100
    flow.take_final()
    assert flow.pending == block


WORDS = [
    *(r"^\d+\.\d+$", r"C:\Users\_a\*.txt", r"\\host\share", r"\(x\)", r"\[y\]", r"\*a\*", r"\#", "end\\"),
    *("&amp;", "&#42;", "&nbsp;", "%1B", "<b>", "</b>", "<br>", "<!--x-->", "<https://a.b>", "Vec<T>"),
    *(
        "__init__",
        "_private_",
        "a_b_c",
        "a*b*c",
        "(a)*(b)*(c)",
        "2**3**4",
        "**/*.py",
        "x = a **2 + b** 2",
        "2 *3* 4",
        "/*c*/",
        ".*x.*",
        "é*b*c",
    ),
    *(
        "*.log",
        "*args",
        "x[i]*y[j]*z",
        "a~~b~~c",
        "[a](http://b/c_d_)",
        "![a](b.png)",
        "[1]:",
        "[red]",
        ":cat:",
    ),
    *("#1", ">=3", ">>>", "-5", "+1", "1.5", "$x$", "日本語", "a|b", r"a\|b"),
]
# Each shape with what is left of it when its own markup is hidden.
SHAPES = [
    ("{}", "{}"),
    ("{}\n{}", "{}{}"),
    ("## x {} x", "x{}x"),
    ("- x {}\n- y {}", "•x{}•y{}"),
    ("* {}", "•{}"),
    ("+ {}", "+{}"),
    ("7. {}\n7. {}\n003. {}", "7.{}7.{}003.{}"),
    ("2) {}", "2){}"),
    ("> x {}", "▌x{}"),
    ("**bold** and `code`, {}", "boldandcode,{}"),
    ("```\n{}\n```", "{}"),
    ("| h | i |\n|---|---|\n| {} | {} |", "hi{}{}"),
]


@pytest.mark.parametrize("seed", range(8))
def test_drawing_changes_no_text(seed):
    """All but the markup of the shape is on the screen, in order, or else the source is as it was written."""
    rng, styled = random.Random(seed), 0
    for _ in range(40):
        shape, left = rng.choice(SHAPES)
        words = [word for word in WORDS if not (shape.startswith("|") and word == "a|b")]
        texts = [" ".join(rng.sample(words, rng.randint(1, 4))) for _ in range(shape.count("{}"))]
        source = shape.format(*texts)
        flow = MarkdownFlow(Console(width=200))
        flow.pending = source
        shown = "".join("".join(part.text for line in flow.take_all() for part in line).split())
        shown, expected = shown.replace("─", ""), "".join(left.format(*texts).split())
        assert shown in (expected, "".join(source.split())), source
        styled += shown == expected
    assert styled > 30


def test_emphasis_around_words_is_drawn():
    text = """**A:** (*b*), "***c***". **`d`**'s 这是**重点**内容"""
    assert drawn(text) == ['A: (b), "c". d\'s 这是重点内容']
