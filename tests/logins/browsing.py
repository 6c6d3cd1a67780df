"""A browser for the tests that leave the console for a provider's pages."""

import contextlib

from playwright.sync_api import sync_playwright

from tests.browser.conftest import TIMEOUT_MS
from tests.browser.driving import launch


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright, launch(playwright) as browser:
        yield browser


@contextlib.contextmanager
def new_page(browser):
    """The providers' certificates come from throwaway authorities."""
    with browser.new_context(ignore_https_errors=True) as context:
        context.set_default_timeout(3 * TIMEOUT_MS)
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error.stack))
        yield page
        assert not errors
