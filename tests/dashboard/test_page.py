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
from mlxserve.server.monitoring.record import RequestRecord
from tests.dashboard.browser import MARKUP, POLL_SECONDS, THINKER, Page
from tests.server import support
from tests.server.support import MODEL, STALL, serve, wait_for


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
        emulate(
            "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        )
        assert page.overflow_at(width) == 0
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


def test_rates_and_colours_follow_a_model_whose_place_in_the_list_changes(page):
    script = """
        const {Rates} = await import("./dashboard/rates.js");
        const {assignColours, modelSeries} = await import("./dashboard/colours.js");
        const model = (name, pid, generated_tokens_total) =>
          ({name, pid, generated_tokens_total, state: pid ? "ready" : "unloaded"});
        const rates = new Rates();
        return [[model("b", 2, 900)], [model("a", 3, 5), model("old", 0, 70), model("b", 2, 950)]].map(
          (models, uptime_seconds) => {
            assignColours(models);
            const found = rates.note({pid: 1, uptime_seconds, models});
            return models.map(({name}, index) => [found[index].generated, modelSeries(name)]);
          });
    """
    assert page.run(script) == [[[None, 0]], [[5, 1], [0, "server"], [50, 0]]]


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
    page.say("second line")
    page.expect("#announcement", f"It is {MARKUP} 🦩", "tokens")
    assert page.texts(".question p, .reasoning, .answer") == [
        f"{MARKUP} second line",
        f"Well {MARKUP}",
        f"It is {MARKUP} 🦩",
    ]
    assert page.texts("main img") == []

    page.say("And then?")
    wait_for(lambda: len(thinker.requests) == 2)
    prompt = thinker.assets.tokenizer.decode(thinker.requests[1].prompt)
    assert prompt.endswith(
        f"{MARKUP}\nsecond line\nassistant\nIt is {MARKUP} 🦩\nuser\nAnd then?\nassistant\n"
    )
    page.find("#clear").click()
    page.say("Anew")
    wait_for(lambda: len(thinker.requests) == 3)
    assert "And then" not in thinker.assets.tokenizer.decode(thinker.requests[2].prompt)


def test_an_open_request_is_listed_without_its_text_until_it_is_stopped(page, engine):
    engine.say("So far", then=STALL)
    page.say("A secret")
    page.expect(".answer", "So far")
    page.expect("#requests tbody tr", MODEL, f" {len(engine.requests[0].prompt)} 0 2 ")
    assert "secret" not in "".join(page.texts(".figures"))
    assert page.texts("#send") == ["Stop"]
    page.press(Keys.ESCAPE)
    page.expect(".reply", "So far Stopped")
    wait_for(lambda: engine.running == 0)
    page.expect("#request-count", "None")


def test_a_prefill_shows_its_progress_from_its_first_chunk(page, engine):
    engine.script = lambda request: [STALL]
    page.say("Hello")
    page.expect("#requests tbody tr", "not yet")
    assert page.texts(".prefill") == []
    engine.on_prefill(16)
    prompt_tokens = len(engine.requests[0].prompt)
    page.expect(".prefill", f"Prefill: 16 of {prompt_tokens}")
    share = page.run("return arguments[0].style.getPropertyValue('--share')", page.find(".prefill"))
    assert float(share.removesuffix("%")) == pytest.approx(1600 / prompt_tokens, abs=0.5)
    page.press(Keys.ESCAPE)
    page.expect("#finished tbody tr:first-child", MODEL, "Client left", "/v1/chat/completions")


def test_finished_requests_show_their_client_and_where_their_time_went(page, served):
    times = {"queue_seconds": 0.02, "prefill_seconds": 0.3, "decode_seconds": 4}
    record = RequestRecord(
        "id", time.monotonic(), "ann", model=MODEL, prompt_tokens=1200, cached_tokens=64, **times
    )
    record.generated_tokens, record.sent_status, record.read_load_seconds = 7, 200, lambda: 15
    served[0].app.state.metrics.activity.note_finished(record, "/api/chat")
    page.expect("#finished tbody tr:first-child", "· ann · /api/chat 1,200 64 7 15 s 20 ms 300 ms 4.0 s")
    served[0].engine.queue_limit = 0
    page.say("Hello")
    page.expect("#finished tbody tr:first-child", "HTTP 503")
    assert page.overflow_at(320) == 0
    assert page.texts("#finished tbody tr:nth-child(2) td")[:4] == ["15 s", "20 ms", "300 ms", "4.0 s"]


def test_errors_are_shown_and_lose_no_text(page, engine):
    engine.queue_limit = 0
    page.say("Keep me")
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
    page.say("Go on")
    page.expect(".reply", "more more", "Cut off at the length limit")


def test_it_says_when_the_server_is_unreachable_and_recovers(page):
    page.browser.set_network_conditions(offline=True, latency=0, throughput=-1)
    try:
        page.expect("#outage", "does not answer", "are from")
        page.say("Hello")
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
    time.sleep(5 * POLL_SECONDS)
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
        page.say("Hello")
        page.expect(".answer", "Hi there")
        page.find("#models button").click()
        page.expect("#models-empty", "None")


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
        page.say("Hello")
        page.expect("#requests tbody tr", "key-1")
        assert page.texts("#clients tbody tr") == [
            f"{name} 0 1 0 {usage.prompt_tokens} 0 {usage.completion_tokens}",
            "key-1 1 0 0 123M 0 0",
            "No valid key 0 1 1 0 0 0",
        ]
        for width in (1280, 320):
            assert page.overflow_at(width) == 0
            assert page.find("#clients tbody th").size["width"] > 70
        page.press(Keys.ESCAPE)


def test_the_browser_refuses_markup_and_inline_scripts(page, served):
    endpoint, _ = served
    answer = endpoint.http.head("/", headers={"Accept": "text/html"})
    assert "default-src 'none'" in answer.headers["Content-Security-Policy"]
    assert "img-src 'self';" in answer.headers["Content-Security-Policy"]
    assert answer.headers["Content-Type"].startswith("text/html")
    assert endpoint.http.get("/dashboard/routes.py").status_code == 404
    for change in ("document.body.innerHTML = 'a'", "document.createElement('script').text = 'a'"):
        assert page.run(f"try {{ {change} }} catch (error) {{ return error.name }}") == "TypeError"
    page.browser.get_log("browser")  # which now has those two breaches
