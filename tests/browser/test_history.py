"""What the broker has counted: charts, publishers, the head's age, and losses."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.driving import call, path
from tests.support.amqp import publish
from tests.support.waiting import wait_until


@pytest.mark.every_browser
def test_a_queue_opens_with_its_past_its_publishers_and_its_losses(open_console, site, channel):
    def samples():
        target = path("queues", site.name, "q") + "?lengths_age=600&lengths_incr=5"
        return call(site.broker, "GET", target)["messages_details"]["samples"]

    channel.queue_declare("q", arguments={"x-max-length": 4})
    publish(channel, "q", *[b"job"] * 6)
    message = {"routing_key": "q", "payload": "by hand"}
    site.call("POST", "exchanges", "amq.default", "publish", body=message)
    wait_until(lambda: samples()[0]["sample"] == 4)
    channel.basic_get("q", auto_ack=True)

    console = open_console(site.broker, address=f"#/{path('queues', site.name, 'q')}")
    console.log_in(site.name, "secret")
    line = console.card("Queued messages").locator(".series-1 polyline")
    heights = [point.split(",")[1] for point in line.get_attribute("points").split()]
    # The axis ends at 4, which the queue had before this page was opened.
    assert "0" in heights and heights[-1] == "25"
    with console.page.expect_response(lambda answer: "lengths_age=86400&" in answer.url):
        console.main.get_by_label("Range of queued messages").select_option(label="Last day")
    expect(console.card("Message rates")).to_contain_text("min earlier")

    rows = console.card("Publishers").locator("tbody tr")
    expect(rows).to_contain_text(["<b>worker</b> (1)", "Closed channels, the API"])
    expect(rows.locator("td:nth-child(4)")).to_have_text(["6", "1"])
    expect(console.card("Dropped messages").locator("td")).to_have_text(
        ["Over the length limit", "3", "0"]
    )
    age = console.main.locator(".tile", has_text="Oldest").locator(".tile-value")
    expect(age).to_have_text(re.compile(r"\d+ m?s"))


def test_kept_dead_letters_can_be_read_and_discarded(console, site, channel):
    arguments = {
        "x-queue-type": "quorum",
        "x-overflow": "reject-publish",
        "x-dead-letter-strategy": "at-least-once",
        "x-dead-letter-exchange": "gone",
        "x-message-ttl": 0,
    }
    channel.queue_declare("q", durable=True, arguments=arguments)
    publish(channel, "q", b"first", b"second")
    wait_until(lambda: site.call("GET", "queues", "q")["messages_kept"] == 2)
    console.show("queues", "q")
    console.button("Purge").click()
    expect(console.dialog).to_contain_text("0 ready messages and 2 kept dead letters")
    console.submit("Cancel")
    console.link("Kept dead letters 2").click()
    expect(console.main.get_by_role("article")).to_contain_text("Expired while waiting in q")
    console.main.get_by_label("Select message 1").check()
    console.button("Discard…").click()
    console.submit("Discard")
    expect(console.messages).to_have_count(1)
    [left] = site.call("GET", "queues", "q", "dead-letters")["items"]
    assert left["payload"] == "second"
