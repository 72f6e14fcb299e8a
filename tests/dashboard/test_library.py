"""The library on the page: listing, loading, unloading and downloading."""

import asyncio

import pytest
from selenium.webdriver.common.keys import Keys

from mlxserve.core.errors import EngineUnavailableError, UserError
from mlxserve.core.units import GIB
from mlxserve.core.wire import Progress
from mlxserve.server.model import ModelDescription, ServedModel
from tests.dashboard.browser import MARKUP, THINKER
from tests.server.support import MODEL, ScriptedEngine, wait_for


class ScriptedLibrary:
    """A download reports one step, and then waits for `outcome`: an error, or anything else for success."""

    def __init__(self, registry, codec):
        self.registry, self.codec = registry, codec
        self.allows_pull, self.outcome, self.pulling = False, None, None

    def add(self, name, capabilities=("completion",)):
        """The model goes first, so that every other one moves."""
        engine = ScriptedEngine(self.codec.assets)
        engine.state = "unloaded"
        about = ModelDescription("paged", capabilities, "llama", quantization="Q4_K_M", size_bytes=GIB)
        model = ServedModel(name, engine, lambda: self.codec, self.codec.defaults, describe=lambda: about)
        self.registry.replace([model, *self.registry], {})
        return engine

    async def rescan(self, max_age_seconds):
        pass

    async def pull(self, name):
        self.pulling = name
        try:
            yield Progress("Downloading", GIB, 4 * GIB)
            while not self.outcome:
                await asyncio.sleep(0.01)
            if isinstance(self.outcome, Exception):
                raise self.outcome
            self.add(name)
        finally:
            self.pulling = self.outcome = None


@pytest.fixture
def library(page, served, codec):
    registry = served[0].app.state.models
    models, registry.library = list(registry), ScriptedLibrary(registry, codec)
    yield registry.library
    registry.library = None
    registry.replace(models, {})


def test_fifty_models_take_a_line_each_and_only_loaded_ones_get_tiles(page, library):
    for number in range(47):
        library.add(f"chat-{number}")
    library.add("embedder", ("embedding",))
    page.expect("#library-count", "50 models · 48.00 GiB")
    assert page.texts("#library li")[0] == "embedder llama · Q4_K_M · embedding 1.00 GiB Load"
    assert page.texts("#models h3") == [MODEL, THINKER]
    assert page.find("#library-card").size["height"] < 400
    assert page.texts("#pull") == []
    offered = page.run("return [...arguments[0].options].map((each) => each.value)", page.find("#chat-model"))
    assert (len(offered), "embedder" in offered) == (49, False)
    assert page.find("#chat-model").get_property("value") == MODEL
    assert page.overflow_at(320) == 0
    page.find("#library-filter").send_keys("q4 EMBED")
    assert page.texts("#library bdi") == ["embedder"]


def test_a_model_loads_and_unloads_and_says_why_not(page, library):
    async def fail(arrived_at):
        raise EngineUnavailableError(f"No room {MARKUP}")

    async def stay():
        return False

    engine = library.add("spare")
    page.expect("#library li", "spare")
    button = page.find('[aria-label="Load spare"]')
    engine.load = fail
    button.click()
    page.expect("#library-card .outcome", f"spare did not load. No room {MARKUP}")
    del engine.load
    library.add("newcomer")
    page.expect("#library li", "newcomer")
    page.press(Keys.ENTER)  # the focus has stayed with its model
    page.expect("#models li", "spare Ready", "Throughput")
    assert page.texts("#library-card .outcome") == [""]

    page.expect("#library li", "spare", "Unload")
    engine.unload = stay
    button.click()
    page.expect("#library-card .outcome", "spare is busy")
    del engine.unload
    page.find('#models [aria-label="Unload spare"]').click()
    page.wait(lambda: page.texts("#models h3") == [MODEL, THINKER])
    page.wait(lambda: button.text == "Load")
    assert engine.state == "unloaded"
    assert page.texts(".outcome") == ["", ""]


def test_an_empty_library_says_how_to_get_a_model_and_downloads_one(page, library):
    library.allows_pull = True
    library.registry.replace([], {})
    page.expect("#library-empty", "mlxserve pull")
    page.say("Anyone?")
    page.expect("#chat-error", "no model that can chat")

    page.find("#pull-name").send_keys("new:1b", Keys.ENTER)
    page.expect("#pull-progress", "Downloading · 1.00 GiB of 4.00 GiB")
    assert (library.pulling, page.find("#pull-bar").get_property("value")) == ("new:1b", 0.25)
    page.find("#pull-button").click()
    page.expect("#pull-outcome", "Stopped")
    wait_for(lambda: library.pulling is None)
    for outcome, told in ((UserError(f"No {MARKUP}"), f"No {MARKUP}"), (True, "Downloaded new:1b.")):
        library.outcome = outcome
        page.find("#pull-button").click()
        page.expect("#pull-outcome", told)
    page.expect("#library li", "new:1b")
    assert page.texts("#library-empty") == []
    assert page.find("#chat-model").get_property("value") == "new:1b"
