"""The map and its tracer, and the console among 10,000 queues."""

import pytest
from playwright.sync_api import expect

from tests.browser.driving import assert_apart, call
from tests.support.daemon import Daemon


def expect_lit(console, *names):
    expect(console.main.locator(".node.lit strong")).to_have_text(list(names))


@pytest.mark.every_browser
def test_the_path_of_a_key_or_headers_lights_up(console, site, channel):
    channel.exchange_declare("orders", "topic", arguments={"alternate-exchange": "sorter"})
    channel.exchange_declare("sorter", "headers")
    channel.queue_declare("eu", arguments={"x-dead-letter-exchange": "gone"})
    channel.queue_declare("us")
    channel.queue_declare("urgent")
    channel.queue_bind("eu", "orders", "eu.#")
    channel.queue_bind("us", "orders", "us.#")
    channel.queue_bind("urgent", "sorter", arguments={"level": 9})
    channel.basic_consume("us", print)
    console.go("map")
    expect(console.button("exchange gone · does not exist")).to_be_visible()
    for kind, count in {"binding": 3, "alternate": 1, "dead": 1, "consumer": 1}.items():
        expect(console.main.locator(f".edge.{kind}")).to_have_count(count)

    key = console.main.get_by_label("Routing key")
    key.fill("us.west")
    expect_lit(console, "orders", "us", "<b>worker</b>")
    expect(console.main.locator(".edge-label.lit")).to_have_text("us.#")
    key.fill("asia")
    expect(console.main).to_contain_text("no binding of exchange 'sorter' matches these headers")
    console.button("+ Header").click()
    console.page.keyboard.type("level")
    console.main.get_by_label("Value", exact=True).fill("9")
    console.main.get_by_label("Type of value").select_option("number")
    expect_lit(console, "orders", "sorter", "urgent")
    console.page.reload()
    expect_lit(console, "orders", "sorter", "urgent")
    assert [queue["messages"] for queue in site.call("GET", "queues")] == [0, 0, 0]

    console.main.get_by_label("Trace from exchange").select_option("amq.default")
    key.fill("eu")
    expect_lit(console, "(default exchange)", "eu")


def test_circles_and_shared_queues_are_drawn_without_overlap(console, channel):
    for name in "abc":
        channel.exchange_declare(name)
    for source, destination in ("ab", "bc", "ca", "aa"):
        channel.exchange_bind(destination, source, "round")
    retry = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "work"}
    channel.queue_declare("retry", arguments=retry)
    channel.queue_declare("work", arguments={"x-dead-letter-exchange": "a"})
    for name in "abc":
        channel.queue_bind("work", name, name)
    console.go("map")
    nodes = console.main.locator(".node")
    expect(nodes).to_have_count(6)
    expect(console.main.locator(".edge")).to_have_count(10)
    assert_apart(nodes)


def test_ten_thousand_queues(open_console, tmp_path):
    names = [f"device-{number:04}" for number in range(10_000)]
    bound = {"source": "amq.direct", "destination_type": "queue", "arguments": {}}
    definitions = {
        "queues": [{"name": name, "durable": True, "auto_delete": False} for name in names],
        "bindings": [{"destination": name, "routing_key": name, **bound} for name in names],
    }
    with Daemon(tmp_path, "--in-memory") as daemon:
        call(daemon, "POST", "definitions/%2F", definitions)
        message = {"routing_key": "device-7777", "payload": "ping"}
        call(daemon, "POST", "exchanges/%2F/amq.direct/publish", message)
        console = open_console(daemon, address="#/queues")
        console.log_in()
        first = console.main.locator("tbody tr").first
        expect(console.main).to_contain_text("1–50 of 10,000 queues")
        expect(console.main.locator("tbody tr")).to_have_count(50)
        console.button("Next").click()
        expect(first).to_contain_text("device-0050")
        console.button("Ready").click()
        expect(first).to_contain_text("device-7777")
        console.main.get_by_label("Filter queues").fill("-999")
        expect(console.main.locator("tbody tr")).to_have_count(10)
        console.main.get_by_label("Regex").check()
        console.main.get_by_label("Filter queues").fill("-99[89].$")
        expect(console.main.locator("tbody tr")).to_have_count(20)

        console.go("map")
        expect(console.main).to_contain_text("9,970 more are not shown")
        expect(console.main.get_by_role("button", name="queue device-7777")).to_be_visible()
        console.main.get_by_label("Find a queue or exchange").fill("4242")
        console.page.keyboard.press("Enter")
        expect(console.main.locator(".node strong")).to_have_text(["amq.direct", "device-4242"])
        console.main.get_by_label("Routing key").fill("device-9001")
        expect_lit(console, "amq.direct", "device-9001")
