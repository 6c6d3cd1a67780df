"""What holds on every page: updates, failures, the keyboard, themes and narrow windows."""

import pytest
from playwright.sync_api import expect

from tests.browser.driving import call, path
from tests.support.amqp import publish
from tests.support.daemon import Daemon
from tests.support.waiting import wait_until


def test_updates_leave_forms_and_selections_alone(console, channel):
    channel.queue_declare("jobs")
    console.go("queues")
    console.button("Add a queue").click()
    console.fill({"Name": "half-typ", "Type": "quorum", "Durable": False, "+ Max length": "12"})
    channel.queue_declare("newcomer")
    console.poll()
    expect(console.page.locator("tbody")).to_contain_text("newcomer")
    console.page.keyboard.type("3")
    for label, value in {"Name": "half-typ", "Type": "quorum", "Max length": "123"}.items():
        expect(console.dialog.get_by_label(label, exact=True)).to_have_value(value)
    expect(console.dialog.get_by_label("Durable")).not_to_be_checked()
    console.submit("Cancel")

    for body in (b"first", b"second"):
        channel.basic_publish("", "jobs", body)
    console.show("queues", "jobs", "messages")
    console.main.get_by_label("Select message 2").check()
    console.main.locator("pre").select_text()
    channel.basic_publish("", "jobs", b"third")
    console.poll()
    expect(console.link("Messages 3")).to_be_visible()
    expect(console.main.get_by_label("Select message 2")).to_be_checked()
    assert console.page.evaluate("getSelection().toString()") == "first"


def test_the_keyboard_is_enough(console, site):
    keyboard = console.page.keyboard

    def tab_to(target):
        target.wait_for()
        for _ in range(40):
            keyboard.press("Tab")
            if target.evaluate("element => element === document.activeElement"):
                return
        raise AssertionError(f"Tab never reaches {target}")

    tab_to(console.page.get_by_role("navigation").get_by_role("link", name="Queues"))
    keyboard.press("Enter")
    tab_to(console.button("Add a queue"))
    keyboard.press("Enter")
    expect(console.dialog.get_by_label("Name")).to_be_focused()
    keyboard.type("typed\n")
    expect(console.button("Add a queue")).to_be_focused()
    console.link("typed").wait_for()
    keyboard.type("/typ")
    expect(console.main.get_by_label("Filter queues")).to_have_value("typ")
    tab_to(console.link("typed"))
    keyboard.press("Enter")
    tab_to(console.button("Publish"))
    keyboard.press("Space")
    keyboard.type("hello")
    tab_to(console.dialog.get_by_role("button", name="Publish"))
    keyboard.press("Enter")
    wait_until(lambda: site.depth("typed") == 1)
    keyboard.press("Escape")
    expect(console.button("Publish")).to_be_focused()


def test_a_warning_stays_until_the_user_moves_on(console):
    console.go("definitions")
    console.page.route("**/api/definitions/*", lambda route: route.fulfill(status=503))
    console.button("Download").click()
    expect(console.toasts.locator(".bad")).to_have_count(1)
    console.page.clock.fast_forward(60_000)
    console.poll()
    expect(console.toasts.locator(".bad")).to_have_count(1)
    console.go("queues")
    expect(console.toasts.locator(".bad")).to_have_count(0)


def test_a_lost_connection_and_an_alarm_are_shown(open_console, tmp_path):
    with Daemon(tmp_path) as daemon:
        console = open_console(daemon)
        console.log_in()
        expect(console.main.get_by_role("meter")).to_have_count(3)
        expect(console.main.get_by_role("alert")).to_have_count(0)
        daemon.kill()
        console.page.clock.fast_forward(2500)
        expect(console.main.get_by_role("alert")).to_contain_text("Connection lost")
        expect(console.main).to_contain_text("Deepest queues")
        daemon.config = "disk_free_limit.absolute = 1000000GB"
        daemon.start()
        console.poll()
        expect(console.main.get_by_role("alert")).to_have_text(
            "Publishers are blocked. Free disk space is under its limit."
        )


@pytest.mark.every_browser
def test_every_page_fits_a_narrow_window(console, site, channel):
    long = "long" * 60
    channel.queue_declare(long, arguments={"x-dead-letter-exchange": long})
    channel.basic_publish("", long, long.encode())
    channel.basic_publish("amq.topic", long, b"")
    here = f"amqp:///{site.name}"
    shovel = {"src-uri": here, "src-queue": "in", "dest-uri": here, "dest-exchange": long}
    call(site.broker, "PUT", path("parameters", "shovel", site.name, long), {"value": shovel})
    console.page.set_viewport_size({"width": 380, "height": 700})
    lists = ("Map", "Queues", "Exchanges", "Unroutable", "Connections", "Channels", "Consumers")
    titles = {title.lower(): title for title in (*lists, "Users", "Policies", "Limits")} | {
        "": "Overview",
        path("queues", site.name, long): long,
        "vhosts": "Virtual hosts",
        path("queues", site.name, long, "messages"): long,
        path("exchanges", site.name, "amq.topic"): "amq.topic",
        path("users", "guest"): "guest",
        path("vhosts", site.name): site.name,
        "definitions": "Definitions",
        "dynamic-shovels": "Shovels",
        "federation-upstreams": "Federation",
    }
    for address, title in titles.items():
        console.go(address)
        expect(console.main.get_by_role("heading", level=1)).to_have_text(title)
        assert console.page.evaluate("document.documentElement.scrollWidth") <= 380, address
    console.page.get_by_role("button", name="Menu").click()
    console.page.get_by_role("link", name="Queues").click()
    expect(console.link(long)).to_be_visible()


def test_the_theme_follows_the_system_until_one_is_chosen(open_console, broker):
    console = open_console(broker, color_scheme="dark")
    console.log_in()

    def is_dark():
        colour = console.page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0]) < 128

    assert is_dark()
    console.page.get_by_label("Switch between light and dark").click()
    console.page.reload()
    assert not is_dark()


def test_the_policy_stops_inline_code_and_these_tests_would_notice(open_console, broker):
    console = open_console(broker)
    with console.page.expect_console_message(lambda said: "Content Security Policy" in said.text):
        console.page.evaluate(
            """document.head.append(
                Object.assign(document.createElement("script"), {text: "window.ran = true"})
            )"""
        )
    assert not console.page.evaluate("window.ran")
    assert "Content Security Policy" in console.problems.pop()


def test_the_console_works_under_a_path_prefix(open_console, tmp_path):
    with Daemon(tmp_path, config="management.path_prefix = /ops/mq") as daemon:
        console = open_console(daemon)
        console.log_in("guest", "guest")
        console.go("exchanges")
        expect(console.main).to_contain_text("amq.topic")
        assert console.page.url.startswith(f"{daemon.http_url}/ops/mq/")


@pytest.mark.every_browser
def test_a_phone_shows_the_reader_and_each_policys_virtual_host(console, site, channel):
    channel.queue_declare("q")
    publish(channel, "q", *[b"job"] * 20)
    site.policy("cap", "^none", {"max-length": 1})
    console.choose_vhost("")
    console.page.set_viewport_size({"width": 360, "height": 640})
    console.go("policies")
    expect(console.row("cap").get_by_text(f"in {site.name}")).to_be_visible()
    console.show("queues", "q", "messages")
    console.messages.first.get_by_role("button").click()
    expect(console.main.locator("pre")).to_be_in_viewport(ratio=1)
