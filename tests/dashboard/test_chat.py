"""The chat's Markdown, scrolling and images. The tests play the chat's endpoint inside the browser."""

import base64

import pytest
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

from mlxserve.server.model import ModelDescription
from tests.dashboard.browser import MARKUP, THINKER
from tests.server.support import MODEL

# `bodies` collects what the page sends. `emit(text)` adds to the open reply, and `emit()` ends it.
INTERCEPT = r"""
    const fetchReally = fetch;
    window.bodies = [];
    window.fetch = async (path, options) => {
      if (path !== "v1/chat/completions") return fetchReally(path, options);
      bodies.push(JSON.parse(options.body));
      if (window.refusal) return Response.json({error: {message: refusal}}, {status: 400});
      return new Response(new ReadableStream({start(stream) {
        window.emit = (content) => {
          const data = content ? JSON.stringify({choices: [{delta: {content}}]}) : "[DONE]";
          stream.enqueue(new TextEncoder().encode(`data: ${data}\n\n`));
        };
      }}));
    };
"""
DRAW = """
    const {Markdown} = await import("./dashboard/markdown.js");
    const draw = (pieces) => {
      const element = document.createElement("div"), markdown = new Markdown(element);
      for (const piece of pieces) markdown.append(piece);
      return element;
    };
    const outline = (node) => node.data ?? (node.localName === "figure"
      ? `{${node.dataset.language}:${node.querySelector("code").textContent}}`
      : `${node.localName}{${[...node.childNodes].map(outline).join("")}}`);
"""
OUTLINES = {
    "# One #\n## C#\n#tag\n\nBig\n===": "h3{One}h4{C#}p{#tag}h3{Big}",
    "*a* **b** ***c*** ~~d~~ _e_": "p{em{a} strong{b} em{strong{c}} del{d} em{e}}",
    "**a *b*** **c (*d*)** **e:**f": "p{strong{a em{b}} strong{c (em{d})} strong{e:}f}",
    r"a_b_c 2*3*4 x * y \*z\* **open": "p{a_b_c 2*3*4 x * y *z* **open}",
    "`*a*` `` b`c `` `open": "p{code{*a*} code{b`c} `open}",
    "```py\n# a\n\n\tb\n```\nafter": "{py:# a\n\n\tb}p{after}",
    "````\n```\n````\n~~~\nstill *open*": "{:```}{:still *open*}",
    "- a\n  - b\n    1. c\n- d": "ul{li{p{a}ul{li{p{b}ol{li{p{c}}}}}}li{p{d}}}",
    "1. a\n  - b\n\n2. c\n   ```\n   d\n   ```": "ol{li{p{a}ul{li{p{b}}}}li{p{c}{:d}}}",
    "> a\n> > b\n\n* * *\r\nc\r\n---": "blockquote{p{a}blockquote{p{b}}}hr{}p{c}hr{}",
    "x\n| a | b |\n|:-|-:|\n| `c` | d\\|e |": "p{x}table{thead{tr{th{a}th{b}}}tbody{tr{td{code{c}}td{d|e}}}}",
    "[*a*](https://x.test/b_(c))": "p{span{em{a} (a{https://x.test/b_(c)})}}",
    "(see http://x.test/a_b_c).": "p{(see a{http://x.test/a_b_c}).}",
    "[https://x.test](https://x.test)": "p{a{https://x.test/}}",
    "![cat](http://x.test/c.png)": "p{span{cat (a{http://x.test/c.png})}}",
    "[a](https://bücher.test)": "p{span{a (a{https://xn--bcher-kva.test/})}}",
} | {
    text: f"p{{{text}}}"
    for text in (
        MARKUP,
        "<script>a()</script>",
        "[a](javascript:b()) [c](//x.test) [d](/status) ![e](data:image/png,f)",
        "[a](https://bank.test@x.test)",
    )
}
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
GIF = "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"


@pytest.fixture
def chat(page):
    page.run(INTERCEPT)
    return page


@pytest.fixture
def vision(served, monkeypatch):
    model = served[0].app.state.models.get(MODEL)
    monkeypatch.setattr(model, "describe", lambda: ModelDescription(capabilities=("completion", "vision")))


def give(page, how, name, media_type, data):
    script = """
        const [how, name, type, data] = arguments, transfer = new DataTransfer();
        transfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name, {type}));
        const Kind = how === "paste" ? ClipboardEvent : DragEvent;
        const options = {clipboardData: transfer, dataTransfer: transfer, bubbles: true, cancelable: true};
        document.getElementById("message").dispatchEvent(new Kind(how, options));
    """
    page.run(script, how, name, media_type, data)


def thumbnails(page, place):
    return page.run(f"return [...document.querySelectorAll('{place} canvas')].map((each) => each.ariaLabel)")


def test_markdown_comes_out_the_same_whole_and_a_character_at_a_time(page):
    script = "return arguments[0].map((text) => [outline(draw([text])), outline(draw(text))])"
    sources = [*OUTLINES, "\n\n".join(OUTLINES).replace("still *open*", "~~~")]
    *found, (whole, streamed) = page.run(DRAW + script, sources)
    expected = {text: [f"div{{{outline}}}"] * 2 for text, outline in OUTLINES.items()}
    assert dict(zip(OUTLINES, found, strict=True)) == expected
    assert whole == streamed


def test_no_text_takes_quadratic_time_or_nests_without_end(page):
    """At this length a quadratic parser takes many seconds, and a linear one a few hundredths."""
    script = """
        const {parseBlocks} = await import("./dashboard/markdown-blocks.js");
        const depth = (nodes) =>
          nodes.reduce((most, {children}) => children ? Math.max(most, 1 + depth(children)) : most, 0);
        return arguments[0].filter(([before, unit, after]) => {
          const text = before + unit.repeat(100_000 / unit.length) + after.repeat(10_000) + "x";
          const beganAt = performance.now();
          return depth(parseBlocks(text.split("\\n"))) > 100 || performance.now() - beganAt > 1500;
        });
    """
    units = [("", unit, "") for unit in ("> ", "- ", "[a](", '[](a "', "`", "a|\n", "_a b* ")]
    units += [("# a", " ", ""), ("a|b\n|", "-", ""), ("http://a", ")", ""), ("", "*a ", "a* ")]
    units += [("", "[", "](http://a)"), ("- a", "\n", "")]
    assert page.run(script, units) == []


def test_a_reply_is_drawn_while_it_streams_and_leaves_the_reader_alone(chat):
    chat.say("Go")
    chat.run("emit(arguments[0])", "![a](http://x.test/a.png)\n\n" + "Text\n\n" * 60 + "```py\nif a < b:\n")
    chat.expect(".reply[aria-busy] pre", "if a < b:")
    link, button, transcript = map(chat.find, (".answer a", ".answer button", "#transcript"))
    assert (link.get_attribute("href"), chat.texts("main img")) == ("http://x.test/a.png", [])
    assert "noopener" in link.get_attribute("rel")

    gap = "const box = arguments[0]; return box.scrollHeight - box.scrollTop - box.clientHeight"
    assert chat.run(gap, transcript) <= 1
    top = chat.run("arguments[0].scrollTop -= 5; return arguments[0].scrollTop", transcript)
    chat.run("emit('\\tone()\\n')")
    chat.expect("pre", "one()")
    assert transcript.get_property("scrollTop") == top
    chat.run("arguments[0].scrollTop = 1e6; emit('\\ttwo()\\n```'); emit()", transcript)
    chat.expect("#announcement", "two()")
    assert chat.run(gap, transcript) <= 1

    chat.browser.execute_cdp_cmd("Browser.grantPermissions", {"permissions": ["clipboardReadWrite"]})
    button.click()  # it would be stale if the block had been built anew
    chat.expect(".answer button", "Copied")
    assert chat.run("return navigator.clipboard.readText()") == "if a < b:\n\tone()\n\ttwo()"


def test_images_are_sent_as_parts_and_stay_in_the_history(vision, chat, tmp_path):
    (tmp_path / "picked.png").write_bytes(base64.b64decode(PNG))
    give(chat, "paste", "pasted.png", "image/png", PNG)
    give(chat, "drop", "dropped.gif", "image/gif", GIF)
    chat.find("#picker").send_keys(str(tmp_path / "picked.png"))
    chat.wait(lambda: thumbnails(chat, "#attachments") == ["pasted.png", "dropped.gif", "picked.png"])
    chat.find('[aria-label="Remove pasted.png"]').click()

    chat.run("window.refusal = 'Not now'")
    chat.say("What?")
    chat.expect("#chat-error", "Not now")
    assert thumbnails(chat, "#attachments") == ["dropped.gif", "picked.png"]
    chat.run("window.refusal = null")
    chat.press(Keys.ENTER)
    chat.run("emit('Dots'); emit()")
    chat.expect("#announcement", "Dots")
    assert (thumbnails(chat, "#attachments"), thumbnails(chat, ".question")) == (
        [],
        ["dropped.gif", "picked.png"],
    )

    choice = Select(chat.find("#chat-model"))
    choice.select_by_index(1)
    chat.say("More")
    chat.expect("#chat-error", f"{THINKER} cannot read images. This conversation has some")
    choice.select_by_index(0)
    chat.say("")
    urls = (f"data:image/gif;base64,{GIF}", f"data:image/png;base64,{PNG}")
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    first = {"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}
    later = [first, {"role": "assistant", "content": "Dots"}, {"role": "user", "content": "More"}]
    assert [body["messages"] for body in chat.run("return bodies")] == [[first], [first], later]


def test_it_says_why_it_refuses_an_image(vision, page):
    give(page, "drop", "a.svg", "image/svg+xml", PNG)
    page.expect("#chat-error", "a.svg is not a PNG, JPEG, WebP or GIF")
    give(page, "drop", "b.png", "image/png", "AAAA")
    page.expect("#chat-error", "b.png cannot be read")
    Select(page.find("#chat-model")).select_by_index(1)
    give(page, "paste", "c.png", "image/png", PNG)
    page.expect("#chat-error", f"{THINKER} cannot read images.")
    assert thumbnails(page, "#attachments") == []
