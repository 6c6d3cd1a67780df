"""Logging in. A login ends in every tab, and leaves no password in the browser."""

import base64
import json
import signal

import pytest
from playwright.sync_api import expect

from tests.browser.driving import call, path
from tests.support.daemon import Daemon
from tests.support.waiting import wait_until
from tests.support.web import Handler, WebServer


@pytest.fixture
def other_site():
    class Page(Handler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(b"<!doctype html><h1>Elsewhere</h1>")

    with WebServer(Page) as server:
        yield f"http://127.0.0.1:{server.server_port}/"


def test_logging_in_and_out(open_console, site, unique):
    plain = unique("plain")
    site.add_user(plain, [])
    console = open_console(site.broker, address="#/exchanges")
    for name, password, reason in (
        (site.name, "wrong", "Wrong user name or password"),
        (plain, "secret", "needs a tag"),
    ):
        console.log_in(name, password)
        expect(console.main.get_by_role("alert")).to_contain_text(reason)
    console.log_in(site.name, "secret")
    expect(console.main.get_by_role("heading", level=1)).to_have_text("Exchanges")

    other_tab = console.page.context.new_page()
    other_tab.goto(f"{site.broker.http_url}/#/{path('exchanges', site.name, 'amq.default')}")
    expect(other_tab.get_by_role("heading", level=1)).to_have_text("(default exchange)")
    other_tab.get_by_label("Log out").click()
    console.page.get_by_label("User name").wait_for()
    console.page.reload()
    expect(console.page.get_by_label("User name")).to_be_focused()


@pytest.mark.every_browser
def test_a_tab_that_was_away_does_not_outlive_a_logout(console, site, other_site):
    console.main.get_by_role("heading", name="Overview").wait_for()
    away = console.page.context.new_page()
    away.goto(f"{site.broker.http_url}/#/users")
    expect(away.get_by_role("heading", level=1)).to_have_text("Users")
    held = away.evaluate("JSON.stringify([localStorage, sessionStorage, document.cookie])")
    token = base64.b64encode(f"{site.name}:secret".encode()).decode()
    assert "secret" not in held and token not in held and json.loads(held)[2] == ""
    [cookie] = console.page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"]) == (True, "Strict")

    away.goto(other_site)
    console.page.get_by_label("Log out").click()
    console.page.get_by_label("User name").wait_for()
    away.evaluate("history.back()")
    expect(away.get_by_label("User name")).to_be_visible()
    expect(console.page.get_by_label("User name")).to_be_visible()
    wait_until(lambda: console.page.context.cookies() == [])
    assert all(url.startswith(other_site) for url in console.problems)
    console.problems.clear()


def test_a_name_with_a_colon_logs_in(open_console, site, unique):
    name = unique("téam:ann")
    site.add_user(name, ["management"])
    console = open_console(site.broker)
    console.log_in(name, "secret")
    expect(console.page.locator(".whoami")).to_have_text(name)


def test_logging_out_does_not_wait_for_a_broker_that_hangs(open_console, tmp_path):
    with Daemon(tmp_path, "--in-memory") as daemon:
        console = open_console(daemon)
        console.log_in()
        console.main.get_by_role("heading", name="Overview").wait_for()
        daemon.process.send_signal(signal.SIGSTOP)
        console.page.get_by_label("Log out").click()
        console.log_in()
        daemon.process.send_signal(signal.SIGCONT)
        console.main.get_by_role("heading", name="Overview").wait_for()
        assert daemon.log.count("logged out of the console") == 1
        console.page.reload()
        console.main.get_by_role("heading", name="Overview").wait_for()


def test_a_warning_about_a_stray_space_leaves_out_the_password(console):
    console.go("federation")
    console.button("Add an upstream").click()
    review = console.review(
        "Add upstream", {"Name": "far", "URI": "amqp://ann:hunter2@127.0.0.1:1 "}
    )
    expect(review).to_contain_text("amqp://127.0.0.1:1␣ has a space")
    expect(review).not_to_contain_text("hunter2")


def test_a_lost_tag_ends_the_login(console, site):
    console.main.get_by_role("heading", name="Overview").wait_for()
    call(site.broker, "PATCH", path("users", site.name), {"tags": ["management"]})
    console.poll()
    expect(console.main.get_by_role("alert")).to_contain_text("Your session has ended")


def test_the_last_administrator_is_warned(open_console, tmp_path):
    with Daemon(tmp_path, "--in-memory") as daemon:
        console = open_console(daemon, address="#/users/guest")
        console.log_in()
        console.button("Delete").click()
        expect(console.dialog).to_contain_text("'guest' is the last administrator")
        expect(console.dialog).to_contain_text("permissions in '/' go too")
        console.submit("Cancel")
        console.button("Change password or tags").click()
        review = console.review("Save", {"administrator": False, "management": True})
        expect(review).to_contain_text("'guest' is the last administrator")
        assert call(daemon, "GET", "whoami")["tags"] == ["administrator"]
        console.submit("Confirm")
        expect(console.page.get_by_label("User name")).to_be_visible()
        assert call(daemon, "GET", "whoami")["tags"] == ["management"]
