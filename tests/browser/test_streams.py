"""What differs for a stream."""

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


def test_the_settings_say_whether_an_argument_or_the_policy_wins(console, site, channel):
    arguments = {"x-queue-type": "stream", "x-max-age": "7D", "x-max-length-bytes": 1 << 20}
    channel.queue_declare("events", durable=True, arguments=arguments)
    site.policy("brief", "events", {"max-age": "1D", "max-length-bytes": 1 << 30})
    console.show("queues", "events")
    values = console.card("Settings").get_by_role("definition")
    expect(values.filter(has_text="1D")).to_have_text("1D by policy")
    expect(values.filter(has_text="1 GiB")).to_contain_text("its own argument wins")
