"""The status page in Chromium."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.support.stats import AWKWARD_NAME, sample_stats, serving
from tools.servers import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or "chromium"
    flags = ["headless", "disable-gpu", "disable-quic", "disable-background-networking", "disable-component-update"]
    flags += ["window-size=1100,900", "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    # With a driver named, Selenium downloads none.
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver") or "chromedriver")) as driver:
        yield driver


def texts(browser, selector):
    return browser.execute_script(f"return [...document.querySelectorAll('{selector}')].map(e => e.textContent)")


def test_the_page_shows_rates_shares_and_a_timeline_with_names_as_text(browser):
    with serving() as address:
        browser.get(f"http://{address}/")
        wait_until(lambda: texts(browser, ".rate"), "the first figures")
        assert texts(browser, ".rate") == ["30%", "99.9%", "100%"]
        assert texts(browser, ".share") == ["50%", "37.5%", "12.5%"]
        waits = ["1.5 s /usr/lib/libbig.so", f"0.5 s {AWKWARD_NAME}"]
        assert texts(browser, "#starts dd") == [*waits, "/usr/lib/libbig.so", "/old/module.pyc"]
        assert texts(browser, ".advice") == ["Next: Record it again."]
        assert texts(browser, "#images h3") == ["torch:latest", AWKWARD_NAME]
        assert texts(browser, ".resident")[0].startswith("25% on this node: 350 MB of 1.4 GB")
        assert (browser.title, texts(browser, "img")) == ("casfs", [])

        wait = browser.find_element(By.CSS_SELECTOR, "[data-what=wait]")  # from 1 s to 2 s, of 4 s
        lane = wait.find_element(By.XPATH, "..").rect
        assert [wait.rect["x"] - lane["x"], wait.rect["width"]] == pytest.approx([lane["width"] / 4] * 2, abs=1)

        loaded = browser.execute_script("return performance.getEntriesByType('resource').map(e => e.name)")
        assert set(loaded) == {f"http://{address}/{name}" for name in ("status.css", "status.js", "stats")}
        assert browser.get_log("browser") == []


def test_the_page_follows_the_daemon_and_says_when_it_has_gone(browser):
    stats = sample_stats()
    with serving(lambda: stats) as address:
        browser.get(f"http://{address}/")
        wait_until(lambda: texts(browser, "#images h3"), "the images")
        stats.images = []
        wait_until(lambda: texts(browser, "#images > p") == ["No image is mounted."], "the next refresh")
    browser.execute_script("return refresh()")
    assert "does not answer" in browser.find_element(By.ID, "problem").text
