"""With a real Keycloak: the console in a browser, and clients that renew under traffic."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from leveret.broker.management.web_sessions import REPEAT_SECONDS
from tests.clients.programs import BUILD_SECONDS, build_java, run
from tests.logins.brokers import may
from tests.logins.browsing import chromium, new_page
from tests.logins.keycloak import TOKEN_SECONDS, Keycloak
from tests.logins.tokens import connected
from tests.support.api import Api
from tests.support.daemon import Daemon

pytestmark = [pytest.mark.timeout(2 * BUILD_SECONDS), pytest.mark.differs("it starts a Leveret")]

CONFIG = """
auth_backends.1 = oauth2
auth_backends.2 = internal
auth_oauth2.resource_server_id = rabbitmq
auth_oauth2.issuer = {keycloak.issuer}
auth_oauth2.https.cacertfile = {keycloak.folder}/ca.pem
auth_oauth2.preferred_username_claims.1 = preferred_username
auth_oauth2.additional_scopes_key = realm_access.roles
auth_oauth2.scope_aliases.operator = rabbitmq.tag:management rabbitmq.configure:*/*
management.oauth_enabled = true
management.oauth_client_id = console
"""


@pytest.fixture(scope="module")
def keycloak(tmp_path_factory):
    with Keycloak(tmp_path_factory.mktemp("keycloak")) as server:
        yield server


@pytest.fixture(scope="module")
def broker(keycloak, tmp_path_factory):
    folder = tmp_path_factory.mktemp("broker")
    with Daemon(folder, "--testing", config=CONFIG.format(keycloak=keycloak)) as running:
        keycloak.start(running.http_url)
        yield running


def test_a_browser_logs_in_stays_in_and_logs_out(broker):
    with chromium() as browser, new_page(browser) as page:
        page.goto(f"{broker.http_url}/#/queues")
        page.get_by_role("button", name="Use single sign-on").click()
        page.locator("#username").fill("ann")
        page.locator("#password").fill("secret")
        page.keyboard.press("Enter")
        page.get_by_role("heading", name="Queues", level=1).wait_for()
        expect(page.locator(".whoami")).to_have_text("ann")
        assert "eyJ" not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")

        # Each of these makes the broker use its refresh token, which is good only once.
        for _ in range(2):
            Api(broker).post("testing/clock/advance", seconds=REPEAT_SECONDS)
            page.reload()
            expect(page.locator(".whoami")).to_have_text("ann")

        page.get_by_label("Log out").click()
        page.locator("#kc-logout").click()
        page.get_by_role("button", name="Use single sign-on").click()
        page.locator("#password").wait_for()
    assert "eyJ" not in broker.log


def test_java_and_pika_renew_their_tokens_under_traffic(broker, keycloak, tmp_path):
    seconds = TOKEN_SECONDS + 3
    java = [*build_java("renewal", tmp_path, "Renewal"), broker.port, keycloak.token_url, seconds]
    with connected(broker, keycloak.token()) as connection:
        assert not may(connection, lambda channel: channel.queue_declare("other"))
    with ThreadPoolExecutor() as pool, connected(broker, keycloak.token()) as connection:
        from_java = pool.submit(run, *map(str, java), timeout=120)
        channel, sent = connection.channel(), 0
        channel.confirm_delivery()
        channel.queue_declare("app.pika", exclusive=True)
        deliveries = channel.consume("app.pika", auto_ack=True)
        began = renewed_at = time.monotonic()
        while time.monotonic() < began + seconds:
            channel.basic_publish("", "app.pika", body := b"%d" % (sent := sent + 1))
            if time.monotonic() > renewed_at + TOKEN_SECONDS / 5:
                connection.update_secret(keycloak.token(), "renewal")
                renewed_at = time.monotonic()
            assert next(deliveries)[2] == body
            connection.sleep(0.002)
        assert int(from_java.result()) > 0
    assert "eyJ" not in broker.log
