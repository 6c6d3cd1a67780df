"""Spring's STOMP broker relay, and stompjs in a browser. tests/stomp has stomp.py."""

import http.server
from functools import partial

import pytest
from playwright.sync_api import sync_playwright

from tests.browser.driving import launch
from tests.clients.programs import BUILD_SECONDS, build, build_java, run
from tests.support.amqp import message_count
from tests.support.operator import Operator
from tests.support.protocols import broker, broker_url, rabbitmq_major  # noqa: F401
from tests.support.web import WebServer

pytestmark = pytest.mark.timeout(BUILD_SECONDS)


def test_springs_broker_relay(broker, channel, tmp_path, unique):  # noqa: F811
    name = unique()
    printed = run(*build_java("relay", tmp_path, "Relay"), str(broker.stomp_port), name, timeout=90)
    assert [line[1:].strip() for line in printed.splitlines() if line.startswith("@")] == [
        "CONNECTED 1.2",
        "RECEIPT news",
        "MESSAGE 0 sale",
        "MESSAGE false order",
        "MESSAGE true order",
        "RECEIPT bye",
    ]
    assert message_count(channel, name) == 0


@pytest.fixture
def site(tmp_path):
    """The port of a web server that has stompjs."""
    build("stompjs", tmp_path, "npm", "install", "--prefer-offline", "--no-audit", "--no-fund")
    bundle = "node_modules/@stomp/stompjs/bundles/stomp.umd.js"
    (tmp_path / "index.html").write_text(f'<!doctype html><script src="{bundle}"></script>')
    files = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with WebServer(files) as server:
        yield server.server_port


@pytest.mark.differs("RabbitMQ sends a binary body as text, and lets any page be guest")
def test_stompjs_in_a_browser(broker, channel, site, tmp_path, unique):  # noqa: F811
    name, script = unique(), (tmp_path / "page.js").read_text()
    given = {"url": f"ws://127.0.0.1:{broker.web_stomp_port}/ws", "name": name, "login": {}}
    expected = ["naïve 鍵", "é" * 20, [255, 0, 254], "last", "a:b"]
    with sync_playwright() as playwright:
        # As after DNS rebinding, another site's name leads to this machine.
        flags = ["--host-resolver-rules=MAP rebound.test 127.0.0.1"]
        with launch(playwright, more_flags=flags) as browser:
            page = browser.new_page()
            page.goto(f"http://127.0.0.1:{site}/")
            assert page.evaluate(script, given) == expected
            page.goto(f"http://rebound.test:{site}/")
            assert "not from a page at 'http://rebound.test" in page.evaluate(script, given)
            login = {"login": Operator(broker).add_user(unique()), "passcode": "secret"}
            assert page.evaluate(script, given | {"login": login}) == expected
    assert message_count(channel, name) == 0
