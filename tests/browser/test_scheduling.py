"""Retries, groups, a rate and a pause, on a queue's page and in its forms."""

from playwright.sync_api import expect

from tests.support.amqp import publish


def test_a_queue_says_what_waits_until_when_and_who_holds_up_a_key(console, site, channel):
    console.go("queues")
    console.button("Add a queue").click()
    console.fill({"Name": "q", "+ Retry delays": "5400000,5000", "+ Group by": "header:customer"})
    expect(console.dialog).to_contain_text("That is 1 h 30 min, 5 s.")
    console.submit("Add queue")
    for customer, count in (("<b>acme</b>", 3), ("globex", 2)):
        publish(channel, "q", *[b"job"] * count, headers={"customer": customer})
    channel.basic_nack(channel.basic_get("q")[0].delivery_tag)
    channel.basic_consume("q", print, consumer_tag="billing")
    console.show("queues", "q")
    expect(console.main.locator(".tile", has_text="Retrying")).to_contain_text("next in 1 h")
    console.link("Groups 2").click()
    expect(console.row("<b>acme</b> held up")).to_contain_text("A retry in 1 h")
    expect(console.row("globex")).to_contain_text("Consumer billing on <b>worker</b>")
    console.link("A retry").click()
    expect(console.messages).to_contain_text("due in 1 h")
    console.main.get_by_label("Select this page").check()
    console.button("Retry now").click()
    console.submit("Retry")
    assert site.call("GET", "queues", "q")["messages_retrying"] == 0


def test_a_queue_is_given_a_rate_paused_and_resumed(console, site, channel):
    channel.queue_declare("q")
    publish(channel, "q", b"job")
    console.show("queues", "q")
    console.button("Change").click()
    console.confirm("Save", {"+ Delivery rate": "0.5"})
    heading = console.main.locator(".heading .about")
    expect(heading).to_contain_text("at most 0.5/s")
    console.button("Pause").click()
    console.submit("Pause")
    expect(heading).to_contain_text("paused")
    assert channel.basic_get("q")[0] is None
    console.button("Resume").click()
    expect(heading).not_to_contain_text("paused")
    assert channel.basic_get("q")[0] is not None
