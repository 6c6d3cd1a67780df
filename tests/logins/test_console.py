"""The console for a user of a back end, and the connections' pages."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser.driving import launch, log_in, path
from tests.logins.brokers import url_of
from tests.support.api import Api
from tests.support.login_service import PASSWORD

pytestmark = pytest.mark.differs("the console is Leveret's")
expect.set_options(timeout=20_000)


def test_the_console_offers_actions_and_shows_each_login(broker_with, service, connect):
    chain = {"auth_backends.1": "internal", "auth_backends.2": "http"}
    with (
        broker_with(chain | service.settings) as broker,
        sync_playwright() as playwright,
        launch(playwright) as browser,
    ):
        admin = Api(broker, "shop")
        connect(admin.user("app", "", ".*").amqp_url)
        admin.call("PATCH", "users/app", {"password": "hush-new", "overlap_seconds": 60})
        connect(url_of(broker, "till", PASSWORD)).channel().queue_declare("orders")
        page = browser.new_page()
        page.goto(f"{broker.http_url}/#/{path('queues', 'shop', 'orders')}")
        log_in(page, "ann+monitoring", PASSWORD)
        expect(page.get_by_role("button", name="Purge")).to_be_visible()

        page.goto(f"{broker.http_url}/#/connections")
        rows = page.locator("tbody tr")
        expect(rows.filter(has_text="app")).to_contain_text("Old password")
        expect(rows.filter(has_text="till")).to_contain_text("HTTP")
        rows.filter(has_text="till").get_by_role("link").first.click()
        expect(page.get_by_role("main")).to_contain_text("LoginHTTP")
