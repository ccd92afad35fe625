"""The page in real Chromium, which must be on PATH."""

import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    executable = shutil.which("chromium")
    assert executable, "install Chromium, such as with `apt-get install chromium`"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


class Visitor:
    def __init__(self, page):
        self.page = page

    def wait(self):
        self.page.wait_for_selector("#game[aria-busy=false]")
        return self

    def press(self, name):
        self.page.get_by_role("button", name=name).first.click()
        self.wait()

    def choose(self, menu, value):
        self.page.select_option(f"#{menu}", value)
        self.wait()

    def run(self, sql, keys="Control+Enter"):
        self.page.fill("#sql", sql)
        self.page.press("#sql", keys)
        self.wait()

    def find(self, text):
        """Search for a task, and take the first that is found."""
        self.page.fill("#task", text)
        self.page.keyboard.press("Enter")
        self.page.wait_for_selector("#found", state="hidden")
        self.wait()

    def go(self, move):
        """Use the browser's history, or its address bar."""
        self.page.evaluate(
            f"new Promise(done => {{ addEventListener('hashchange', () => done()); {move} }})"
        )
        self.wait()

    def in_frame(self):
        return Visitor(self.page.frames[1])

    def sign_in(self, key):
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")
        return self

    def sees(self, *selectors):
        """Whether all that these select lies within the window."""
        boxes = (self.page.locator(selector).bounding_box() for selector in selectors)
        height = self.page.viewport_size["height"]
        return all(-1 < box["y"] < height - box["height"] + 1 for box in boxes)

    def text(self, selector):
        return self.page.text_content(selector)

    def texts(self, selector):
        return self.page.locator(selector).all_text_contents()


@pytest.fixture
def visit(browser):
    """visit(url) opens a browser of its own. The test fails on any script error or outside call."""
    contexts, faults = [], []

    def open_page(url, **options):
        contexts.append(context := browser.new_context(**options))
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda call: "//127.0.0.1:" in call.url or faults.append(call.url))
        page.goto(url)
        return Visitor(page)

    yield open_page
    cookies = [cookie for context in contexts for cookie in context.cookies()]
    for context in contexts:
        context.close()
    assert not faults
    assert not cookies
