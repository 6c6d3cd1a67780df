from playwright.sync_api import expect

from tests.support.amqp import publish


def test_a_stream_is_added_searched_and_offers_nothing_that_would_fail(console, channel):
    console.go("queues")
    console.button("Add a queue").click()
    console.submit("Add queue", {"Name": "events", "Type": "Stream"})
    publish(channel, "events", "first", "second", "third")
    console.show("queues", "events")
    expect(console.card("Settings")).to_contain_text("from 0, next 3")
    expect(console.button("Purge")).to_have_count(0)
    console.show("queues", "events", "messages")
    console.page.get_by_label("Search messages").fill("third")
    expect(console.page.locator(".reader")).to_contain_text("Offset2")
    console.page.get_by_label("Select this page").check()
    expect(console.page.locator(".selection")).to_contain_text("cannot be taken out of a stream")
