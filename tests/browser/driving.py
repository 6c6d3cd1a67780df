"""Starts a browser, works the console as a person does, and asks the broker what came of it."""

import itertools
import shutil
from urllib.parse import quote

from tests.support.api import Api

# Without these, Chromium calls its maker's servers at every start.
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


def launch(playwright, name="chromium", more_flags=()):
    program = shutil.which(name) or shutil.which(f"{name}-esr")
    assert program, f"these tests need {name} on PATH"
    if name == "firefox":
        # This channel speaks WebDriver BiDi, so it needs no build of Playwright's own.
        return playwright.firefox.launch(executable_path=program, channel="moz-firefox")
    return playwright.chromium.launch(executable_path=program, args=[*FLAGS, *more_flags])


def path(*names):
    return "/".join(quote(name, safe="") for name in names)


def call(daemon, method, target, body=None):
    """A request to the HTTP API, as guest."""
    return Api(daemon).call(method, target, body)


def log_in(page, name="guest", password="guest"):
    page.get_by_label("User name").fill(name)
    page.get_by_label("Password").fill(password)
    page.keyboard.press("Enter")


def assert_apart(nodes):
    """No two of these elements overlap."""
    boxes = nodes.evaluate_all("nodes => nodes.map((node) => node.getBoundingClientRect())")
    for a, b in itertools.permutations(boxes, 2):
        beside = a["right"] <= b["left"] or b["right"] <= a["left"]
        assert beside or a["bottom"] <= b["top"] or b["bottom"] <= a["top"], (a, b)


class Console:
    def __init__(self, page, vhost, problems):
        self.page = page
        self.vhost = vhost
        self.problems = problems
        self.main = page.get_by_role("main")
        self.dialog = page.get_by_role("dialog")
        self.toasts = page.locator(".toasts")
        self.messages = self.main.get_by_role("list", name="Messages").get_by_role("listitem")

    def log_in(self, name="guest", password="guest"):
        log_in(self.page, name, password)

    def go(self, address):
        self.page.evaluate("address => { location.hash = address }", f"#/{address}")

    def show(self, section, *names):
        """Open the page of something in the test's virtual host."""
        self.go(path(section, self.vhost, *names))

    def button(self, name):
        return self.main.get_by_role("button", name=name, exact=True)

    def link(self, name):
        return self.main.get_by_role("link", name=name, exact=True)

    def card(self, title):
        return self.main.get_by_role("region", name=title, exact=True)

    def row(self, text):
        return self.main.get_by_role("row").filter(has_text=text)

    def fill(self, fields):
        """A label that starts with + is a setting to add first."""
        for label, value in fields.items():
            if label.startswith("+"):
                self.dialog.get_by_role("button", name=label, exact=True).click()
            field = self.dialog.get_by_label(label.removeprefix("+ "), exact=True)
            if isinstance(value, bool):
                field.set_checked(value)
            elif field.evaluate("field => field.tagName") == "SELECT":
                field.select_option(value)
            else:
                field.fill(value)

    def press(self, action):
        self.dialog.get_by_role("button", name=action, exact=True).click()

    def submit(self, action, fields=None):
        self.fill(fields or {})
        self.press(action)
        self.dialog.wait_for(state="hidden")

    def review(self, action, fields=None):
        """Send a form as far as its review, and return that."""
        self.fill(fields or {})
        self.press(action)
        review = self.dialog.locator(".review")
        review.wait_for()
        return review

    def confirm(self, action, fields=None):
        self.review(action, fields)
        self.submit("Confirm")

    def choose_vhost(self, name):
        self.page.get_by_label("Show", exact=True).select_option(name)

    def poll(self):
        """Bring the next update forward, and wait until the broker has answered it."""
        with self.page.expect_response("**/api/whoami"):
            self.page.clock.fast_forward(2500)
