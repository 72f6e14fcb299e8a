"""The page in a real browser, before the real app with scripted engines."""

import os
import time

import pytest
from selenium.webdriver.common.keys import Keys

from mlxserve.core.errors import RequestFailedError
from mlxserve.core.memory.ledger import Entry, LedgerState
from mlxserve.core.status import EngineStats
from mlxserve.core.units import GIB, MIB
from mlxserve.server.http.access import NamedKey
from mlxserve.server.model import ServedModel
from mlxserve.text.codec import TextCodec
from tests.dashboard.browser import Page, chromium
from tests.server import support
from tests.server.support import MODEL, STALL, ScriptedEngine, serve, wait_for
from tests.text.support import smollm_assets

MARKUP = '<img src=x onerror="document.title=1">&amp;'
THINKER = f"thinker {MARKUP} {'long' * 20}"


@pytest.fixture(scope="module")
def browser():
    with chromium() as session:
        yield session


@pytest.fixture(scope="module")
def codec():
    return TextCodec(smollm_assets())


@pytest.fixture(scope="module")
def served(codec):
    engine, thinking = ScriptedEngine(codec.assets), TextCodec(codec.assets, None, "qwen3")
    with serve(codec, [ServedModel(THINKER, engine, lambda: thinking, thinking.defaults)]) as endpoint:
        yield endpoint, engine


@pytest.fixture
def engine(served):
    return served[0].engine


@pytest.fixture
def page(browser, served):
    """No test may leave a script's error or a breach of the content policy in the console."""
    endpoint, thinker = served
    endpoint.engine.reset()
    thinker.reset()
    page = Page(browser, endpoint.port)
    page.expect("#health", "Healthy")
    yield page
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []


def say(page, text):
    page.find("#message").send_keys(text, Keys.ENTER)


def polls(page):
    return page.run("return performance.getEntriesByName(new URL('status', location)).length")


def test_the_budget_shows_every_process_to_scale_and_fits_any_width(page, monkeypatch):
    pid = os.getpid()
    entries = (
        Entry("a", 7, 1, MARKUP, is_engine=True, fixed_bytes=GIB),
        Entry("b", 8, pid, THINKER, True, limit_bytes=4 * GIB, fixed_bytes=GIB, pool_bytes=512 * MIB),
        Entry("c", pid, pid, "http://here", fixed_bytes=256 * MIB),
    )
    monkeypatch.setattr(support, "MEMORY", LedgerState(entries, stopped=frozenset("a")))
    page.expect(".heading", "2.75 GiB of 4.00 GiB · 1.25 GiB free")
    assert page.texts("#processes tr") == [
        f"This server pid {pid} 256 MiB 256 MiB",
        f"{THINKER} pid 8 1.00 GiB 512 MiB 1.50 GiB",
        f"{MARKUP} another server’s model · pid 7 · suspended 1.00 GiB 0 B 1.00 GiB",
    ]
    shares = "const bar = arguments[0]; return [...bar.children].map((c) => c.offsetWidth / bar.offsetWidth)"
    expected = pytest.approx([1 / 16, 0, 1 / 4, 1 / 8, 1 / 4, 0], abs=0.003)
    page.wait(lambda: page.run(shares, page.find("#budget")) == expected)
    assert page.find("#budget").accessible_name == "69% of the budget is in use"

    emulate, backgrounds = page.browser.execute_cdp_cmd, set()
    for width, scheme in ((320, "dark"), (800, "dark"), (1280, "light")):
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        emulate("Emulation.setDeviceMetricsOverride", size)
        emulate(
            "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        )
        assert (
            page.run("const root = document.documentElement; return root.scrollWidth - root.clientWidth") == 0
        )
        backgrounds.add(page.find("body").value_of_css_property("background-color"))
    assert len(backgrounds) == 2


def test_figures_follow_the_engine_through_a_restart(page, engine):
    hits = {"prompt_tokens_total": 1000, "cached_tokens_total": 600, "disk_hit_tokens_total": 150}
    engine.stats = EngineStats(running=2, waiting=7, generated_tokens_total=5000, **hits)
    page.expect("#cache", "60% reused Memory 45% Disk 15%")
    page.expect("#queue", "7 waiting 2 running")
    engine.state, engine.trouble, engine.stats = "loading", MARKUP, EngineStats(restarts_total=3)
    page.expect("#models li", MODEL, "Restarting", MARKUP, "Restarts 3")
    assert (page.texts("#health"), page.browser.title) == (["Unhealthy"], "Unhealthy · mlxserve")


def test_rates_allow_for_new_engines_new_servers_and_gaps(page):
    script = """
        const [readings, done] = arguments;
        import("./dashboard/rates.js").then(({Rates}) => {
          const rates = new Rates();
          done(readings.map(([pid, uptime_seconds, engine, generated_tokens_total]) =>
            rates.note({pid, uptime_seconds, models: [{pid: engine, generated_tokens_total}]})[0].generated));
        });
    """
    # The server's pid, its uptime, the engine's pid and its tokens, and the rate that should follow.
    readings = {
        (1, 10, 2, 900): None,
        (1, 11, 2, 950): 50,
        (1, 12, 2, 1040): 70,
        (1, 16, 2, 1040): 0,
        (1, 18, 3, 20): 10,
        (1, 90, 3, 5000): None,
        (4, 91, 5, 0): None,
    }
    assert page.browser.execute_async_script(script, list(readings)) == list(readings.values())


def test_a_conversation_by_keyboard_alone_stays_text(page, served):
    _, thinker = served
    thinker.say(f"<think>Well {MARKUP}</think>It is {MARKUP} 🦩")
    page.press(Keys.TAB)
    page.press(Keys.ENTER)
    assert page.focus == "message"
    page.press(MARKUP, Keys.SHIFT, Keys.ENTER)
    order = []
    for _ in range(3):
        page.press(Keys.SHIFT, Keys.TAB)
        order.append(page.browser.switch_to.active_element.accessible_name)
    assert order == ["Conversation", "Clear", "Model"]
    page.press(THINKER[0])  # on a Mac an arrow key would open the list, and not move the choice
    say(page, "second line")
    page.expect("#announcement", f"It is {MARKUP} 🦩", "tokens")
    assert page.texts(".question p, .reasoning, .answer") == [
        f"{MARKUP} second line",
        f"Well {MARKUP}",
        f"It is {MARKUP} 🦩",
    ]
    assert page.texts("main img") == []

    say(page, "And then?")
    wait_for(lambda: len(thinker.requests) == 2)
    prompt = thinker.assets.tokenizer.decode(thinker.requests[1].prompt)
    assert prompt.endswith(
        f"{MARKUP}\nsecond line\nassistant\nIt is {MARKUP} 🦩\nuser\nAnd then?\nassistant\n"
    )
    page.find("#clear").click()
    say(page, "Anew")
    wait_for(lambda: len(thinker.requests) == 3)
    assert "And then" not in thinker.assets.tokenizer.decode(thinker.requests[2].prompt)


def test_an_open_request_is_listed_without_its_text_until_it_is_stopped(page, engine):
    engine.say("So far", then=STALL)
    say(page, "A secret")
    page.expect(".answer", "So far")
    page.expect("#requests tbody tr", MODEL, f" {len(engine.requests[0].prompt)} 0 2 ")
    assert "secret" not in "".join(page.texts(".figures"))
    assert page.texts("#send") == ["Stop"]
    page.press(Keys.ESCAPE)
    page.expect(".reply", "So far Stopped")
    wait_for(lambda: engine.running == 0)
    page.expect("#request-count", "None")


def test_errors_are_shown_and_lose_no_text(page, engine):
    engine.queue_limit = 0
    say(page, "Keep me")
    page.expect("#chat-error", "The queue is full.")
    assert (page.find("#message").get_property("value"), page.texts(".question")) == ("Keep me", [])
    engine.queue_limit = 9
    engine.say("Half a", then=RequestFailedError(f"It broke {MARKUP}"))
    page.press(Keys.ENTER)
    page.expect("#chat-error", f"It broke {MARKUP}")
    assert page.texts(".question p, .reply") == ["Keep me", f"{MODEL} Half a Failed"]


def test_a_reply_that_fills_the_context_says_that_it_was_cut(page, engine):
    word = engine.say(" more")[0]
    engine.script = lambda request: [word] * request.max_tokens
    say(page, "Go on")
    page.expect(".reply", "more more", "Cut off at the length limit")


def test_it_says_when_the_server_is_unreachable_and_recovers(page):
    page.browser.set_network_conditions(offline=True, latency=0, throughput=-1)
    try:
        page.expect("#outage", "does not answer", "are from")
        say(page, "Hello")
        page.expect("#chat-error", "connection to the server failed")
    finally:
        page.browser.delete_network_conditions()
    page.expect("#health", "Healthy")
    assert page.texts("#outage") == [""]


@pytest.mark.parametrize("reason", ["hidden", "paused"])
def test_it_does_not_poll_unseen(page, reason):
    browser = page.browser
    halt, resume = (browser.minimize_window, browser.maximize_window)
    if reason == "paused":
        halt = resume = page.find("#pause").click
    halt()
    page.wait(lambda: page.run("return document.hidden") == (reason == "hidden"))
    before = polls(page)
    time.sleep(2.5)
    assert polls(page) <= before + 1  # one may have been on its way
    resume()
    page.wait(lambda: polls(page) > before + 1)


def test_it_asks_for_the_key_and_keeps_it_for_the_tab(browser, codec):
    with serve(codec, api_keys=("open sesame",)) as endpoint:
        page = Page(browser, endpoint.port)
        page.wait(lambda: page.focus == "key")
        assert page.texts("#panels") == []
        page.press("ключ", Keys.ENTER)
        page.expect("#key-error", "refused")
        page.press("open sesame", Keys.ENTER)
        page.wait(lambda: page.focus == "message")
        browser.refresh()
        page.expect("#health", "Healthy")
        say(page, "Hello")
        page.expect(".answer", "Hi there")


def test_each_key_has_a_row_that_fits_any_width(page, codec):
    assert page.texts("#clients") == []
    name = "a.very.long.name@example.network"
    with serve(codec, api_keys=(NamedKey("one", name), "two")) as endpoint:
        endpoint.sdk.api_key = "one"
        usage = endpoint.chat().usage
        endpoint.app.state.metrics.activity.clients["key-1"].prompt_tokens_total = 123_456_789
        page = Page(page.browser, endpoint.port)
        page.wait(lambda: page.focus == "key")
        page.press("two", Keys.ENTER)
        page.wait(lambda: page.focus == "message")
        endpoint.engine.script = lambda request: [STALL]
        say(page, "Hello")
        page.expect("#requests tbody tr", "key-1")
        assert page.texts("#clients tbody tr") == [
            f"{name} 0 1 0 {usage.prompt_tokens} 0 {usage.completion_tokens}",
            "key-1 1 0 0 123M 0 0",
            "No valid key 0 1 1 0 0 0",
        ]
        for width in (1280, 320):
            size = {"width": width, "height": 1300, "deviceScaleFactor": 1, "mobile": False}
            page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
            assert (
                page.run("const root = document.documentElement; return root.scrollWidth - root.clientWidth")
                == 0
            )
            assert page.find("#clients tbody th").size["width"] > 70
        page.press(Keys.ESCAPE)


def test_the_browser_refuses_markup_and_inline_scripts(page, served):
    endpoint, _ = served
    assert "default-src 'none'" in endpoint.http.head("/").headers["Content-Security-Policy"]
    assert endpoint.http.get("/dashboard/routes.py").status_code == 404
    for change in ("document.body.innerHTML = 'a'", "document.createElement('script').text = 'a'"):
        assert page.run(f"try {{ {change} }} catch (error) {{ return error.name }}") == "TypeError"
    page.browser.get_log("browser")  # which now has those two breaches
