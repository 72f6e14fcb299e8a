"""Headless Chromium, and the dashboard in it."""

import contextlib
import os
import shutil

import pytest
from selenium import webdriver
from selenium.common.exceptions import TimeoutException
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait

MARKUP = '<img src=x onerror="document.title=1">&amp;'
THINKER = f"thinker {MARKUP} {'long' * 20}"
POLL_SECONDS = 0.1

# The page reads /status once a second, and the tests would spend most of their time waiting for that.
_HURRY = f"""{{
  const wait = setTimeout;
  window.setTimeout = (action, ms) => wait(action, ms === 1000 ? {1000 * POLL_SECONDS} : ms);
}}"""
_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-sync",
    "--window-size=1100,800",
    # These only save processor time.
    "--disable-features=BackForwardCache,RenderDocument,WebUIOmniboxPopup,WebUIOmniboxAimPopup",
    "--disable-smooth-scrolling",
    "--force-prefers-reduced-motion",
)


@contextlib.contextmanager
def chromium():
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    driver = shutil.which("chromedriver")
    if not browser or not driver:
        pytest.skip("needs chromium and chromedriver on PATH (Debian: chromium, chromium-driver)")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # Chromium refuses to start as root with its sandbox.
    for flag in (*_FLAGS, *(["--no-sandbox"] if os.geteuid() == 0 else [])):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        session.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": _HURRY})
        yield session


class Page:
    def __init__(self, browser, port):
        self.browser = browser
        browser.get(f"http://127.0.0.1:{port}/")

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def run(self, script, *arguments):
        return self.browser.execute_script(script, *arguments)

    def texts(self, selector):
        """Of those that are shown, with each run of white space as one space."""
        script = (
            "return [...document.querySelectorAll(arguments[0])]"
            ".filter((each) => each.checkVisibility()).map((each) => each.innerText)"
        )
        return [" ".join(text.split()) for text in self.run(script, selector)]

    def wait(self, condition):
        return WebDriverWait(self.browser, 20, poll_frequency=0.03).until(lambda _: condition())

    def expect(self, selector, *parts):
        """Waits until one element that matches has all the parts."""
        try:
            self.wait(lambda: any(all(part in text for part in parts) for text in self.texts(selector)))
        except TimeoutException:
            pytest.fail(f"{selector} shows {self.texts(selector)}, without {parts}")

    def press(self, *keys):
        self.browser.switch_to.active_element.send_keys(*keys)

    def say(self, text):
        self.find("#message").send_keys(text, Keys.ENTER)

    def overflow_at(self, width):
        """Returns by how many pixels the page is wider than a window of this width."""
        size = {"width": width, "height": 1300, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        return self.run("const root = document.documentElement; return root.scrollWidth - root.clientWidth")

    @property
    def focus(self):
        return self.run("return document.activeElement.id")
