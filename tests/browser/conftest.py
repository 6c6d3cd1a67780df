"""All tests share the browsers and one broker. Each has its own virtual host and user."""

import contextlib
import functools
from dataclasses import dataclass

import pika
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser.driving import Console, call, launch, path
from tests.support import mqtt, stomp
from tests.support.daemon import Daemon

TIMEOUT_MS = 20_000
expect.set_options(timeout=TIMEOUT_MS)


def pytest_generate_tests(metafunc):
    in_both = metafunc.definition.get_closest_marker("every_browser")
    metafunc.parametrize(
        "browser", ["chromium", "firefox"] if in_both else ["chromium"], indirect=True
    )


@pytest.fixture(scope="package")
def browser_named():
    with sync_playwright() as playwright, contextlib.ExitStack() as stack:
        yield functools.cache(lambda name: stack.enter_context(launch(playwright, name)))


@pytest.fixture
def browser(browser_named, request):
    return browser_named(request.param)


@pytest.fixture(scope="package")
def broker(tmp_path_factory):
    with Daemon(
        tmp_path_factory.mktemp("console"), config=mqtt.LISTENERS + stomp.LISTENERS
    ) as daemon:
        yield daemon


@dataclass
class Site:
    """A virtual host, and an administrator of the same name."""

    broker: Daemon
    name: str

    def call(self, method, kind, *names, body=None):
        return call(self.broker, method, path(kind, self.name, *names), body)

    def add_user(self, name, tags, configure=".*", write=".*", read=".*"):
        call(self.broker, "PUT", path("users", name), {"password": "secret", "tags": tags})
        rights = {"configure": configure, "write": write, "read": read}
        self.call("PUT", "permissions", name, body=rights)

    def policy(self, name, pattern, definition, **more):
        body = {"pattern": pattern, "definition": definition, **more}
        self.call("PUT", "policies", name, body=body)

    def depth(self, queue):
        return self.call("GET", "queues", queue)["messages_ready"]


@pytest.fixture
def site(broker, unique):
    site = Site(broker, unique("site"))
    site.call("PUT", "vhosts", body={})
    site.add_user(site.name, ["administrator"])
    yield site
    site.call("DELETE", "vhosts")


@pytest.fixture
def channel(site):
    parameters = pika.URLParameters(site.broker.url.replace("%2F", site.name))
    parameters.client_properties = {"connection_name": "<b>worker</b>"}
    connection = pika.BlockingConnection(parameters)
    channel = connection.channel()
    channel.confirm_delivery()
    yield channel
    # The test may have closed it from the console.
    with contextlib.suppress(pika.exceptions.AMQPError):
        connection.close()


@pytest.fixture
def open_console(browser):
    """Any script error, alert, policy violation or request to elsewhere fails the test."""
    problems = []

    def watch(page, origin):
        def logged(message):
            # Chromium logs the API's refusals and a stopped broker, which the console handles.
            is_answer = "status of" in message.text and "/api/" in message.location["url"]
            if message.type == "error" and not is_answer and "net::ERR_" not in message.text:
                problems.append(message.text)

        page.on("console", logged)
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: origin in request.url or problems.append(request.url))

    with contextlib.ExitStack() as stack:

        def open_console(daemon, vhost="/", address="", **options):
            context = stack.enter_context(browser.new_context(reduced_motion="reduce", **options))
            context.set_default_timeout(TIMEOUT_MS)
            context.on("page", lambda page: watch(page, daemon.http_url))
            page = context.new_page()
            page.clock.install()
            page.goto(f"{daemon.http_url}/{address}")
            return Console(page, vhost, problems)

        yield open_console
    assert not problems


@pytest.fixture
def console(open_console, site):
    console = open_console(site.broker, site.name)
    console.log_in(site.name, "secret")
    console.choose_vhost(site.name)
    return console
