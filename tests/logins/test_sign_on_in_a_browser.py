"""Single sign-on in Chromium, through a proxy that has its own name, TLS and path."""

import contextlib
import http.client

import pytest
from playwright.sync_api import expect

from tests.browser.driving import log_in
from tests.logins.browsing import chromium, new_page
from tests.support.daemon import Daemon
from tests.support.provider import ADMINISTRATOR
from tests.support.web import Handler, WebServer

pytestmark = pytest.mark.differs("the console is Leveret's")

CONSOLE = """
management.oauth_enabled = true
management.oauth_client_id = console
management.oauth_disable_basic_auth = false
auth_oauth2.resource_servers.portal.scope_prefix = rabbitmq.
management.oauth_resource_servers.rabbitmq.label = <b>Staff</b>
management.oauth_resource_servers.portal.oauth_initiated_logon_type = idp_initiated
management.oauth_resource_servers.portal.oauth_provider_url = {provider.issuer}/portal
"""


@pytest.fixture(scope="module")
def home(provider, tmp_path_factory):
    """The proxy tells the broker nothing of the address under which it shows it."""
    config = provider.config + CONSOLE.format(provider=provider)

    class Proxy(Handler):
        def do_GET(self):
            path, body = self.path.removeprefix("/ops/mq"), self.read_body()
            headers = {name: value for name, value in self.headers.items() if name != "Host"}
            upstream = http.client.HTTPConnection("127.0.0.1", broker.management_port)
            with contextlib.closing(upstream):
                upstream.request(self.command, path, body, headers)
                with upstream.getresponse() as response:
                    answer = response.read()
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer)

        do_POST = do_DELETE = do_GET

    with (
        Daemon(tmp_path_factory.mktemp("broker"), "--in-memory", config=config) as broker,
        WebServer(Proxy, provider.tls) as proxy,
    ):
        provider.console = f"https://127.0.0.1:{proxy.server_port}/ops/mq"
        yield f"{provider.console}/"
        assert provider.leaked_into(broker.log) == []


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser, provider):
    provider.user = {"scopes": ADMINISTRATOR}
    with new_page(browser) as opened:
        yield opened


def test_a_login_returns_to_its_page_and_a_logout_reaches_the_provider(page, home, provider):
    provider.user = {"scopes": ["tag:management", "configure:*/*"]}
    page.goto(f"{home}#/queues")
    page.get_by_role("button", name="Log in to <b>Staff</b>").click()
    expect(page.locator(".whoami")).to_have_text("ann")
    expect(page).to_have_url(f"{home}#/queues")
    expect(page.get_by_role("button", name="Add a queue").first).to_be_visible()
    [cookie] = page.context.cookies()
    assert (cookie["secure"], cookie["path"]) == (True, "/ops/mq/api")
    assert not provider.leaked_into(page.evaluate("JSON.stringify([localStorage, sessionStorage])"))

    page.get_by_label("Log out").click()
    expect(page).to_have_url(home)
    assert provider.requests["end_session"] == 1
    log_in(page)
    expect(page.locator(".whoami")).to_have_text("guest")


def test_a_providers_page_can_post_the_token(page, home, provider):
    for scopes in (["read:*/*"], ADMINISTRATOR):
        provider.user = {"scopes": scopes, "aud": "portal"}
        page.goto(home)
        page.get_by_role("button", name="Log in to portal").click()
        page.get_by_role("button", name="Go", exact=True).click()
        if scopes is not ADMINISTRATOR:
            expect(page.get_by_role("alert")).to_contain_text("needs a tag")
    expect(page.locator(".whoami")).to_have_text("ann")
    expect(page).to_have_url(f"{home}#/")


def test_a_link_that_somebody_has_made_up_changes_no_login(page, home, provider):
    before = provider.requests["token"]
    page.goto(f"{home}js/oidc-oauth/login-callback.html?code=stolen&state=any")
    expect(page.get_by_role("alert")).to_contain_text("did not begin in this tab")
    assert provider.requests["token"] == before
    log_in(page)
    expect(page.locator(".whoami")).to_have_text("guest")
    page.goto(f"{home}js/oidc-oauth/login-callback.html?key=wrong")
    expect(page.locator(".whoami")).to_have_text("guest")
