"""One browser and one server for the whole folder, since starting them takes longer than most tests."""

import pytest

from mlxserve.server.model import ServedModel
from mlxserve.text.codec import TextCodec
from tests.dashboard.browser import THINKER, Page, chromium
from tests.server.support import ScriptedEngine, serve
from tests.text.support import smollm_assets


@pytest.fixture(scope="package")
def browser():
    with chromium() as session:
        yield session


@pytest.fixture(scope="package")
def codec():
    return TextCodec(smollm_assets())


@pytest.fixture(scope="package")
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
