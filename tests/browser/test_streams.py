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


def test_a_stream_opens_at_its_end_an_offset_or_a_time(console, channel):
    channel.queue_declare("events", durable=True, arguments={"x-queue-type": "stream"})
    publish(channel, "events", *map(str, range(200)))
    console.page.set_viewport_size({"width": 360, "height": 740})
    console.show("queues", "events", "messages")
    first = console.messages.first.locator(".offset")
    console.button("Newest").click()
    expect(first).to_have_text("175")
    console.button("Previous").click()
    expect(first).to_have_text("150")
    console.main.get_by_label("From offset").fill("42")
    console.page.keyboard.press("Enter")
    expect(first).to_have_text("42")
    console.page.reload()
    expect(first).to_have_text("42")
    console.main.get_by_label("Select this page").check()
    edges = "all => all.map((each) => each.getBoundingClientRect().right)"
    assert max(console.main.locator(".button, input").evaluate_all(edges)) <= 360
    console.main.get_by_label("From time").fill("2020-01-01T00:00")
    expect(first).to_have_text("0")
    channel.basic_qos(prefetch_count=150)
    channel.basic_consume("events", print, arguments={"x-stream-offset": "first"})
    console.show("queues", "events")
    expect(console.main.locator(".tile", has_text="Unacked")).to_contain_text("150")
    assert max(console.main.locator(".button").evaluate_all(edges)) <= 360


def test_a_streams_form_errors_speak_of_streams(console):
    console.go("queues")
    console.button("Add a queue").click()
    console.fill({"Name": "events", "Type": "Stream", "+ Max age": "7d"})
    console.press("Add queue")
    expect(console.dialog.get_by_role("alert")).to_contain_text("as in 7D")
    console.fill({"Max age": "7D", "Auto-delete": True})
    console.press("Add queue")
    expect(console.dialog.get_by_role("alert")).to_contain_text("Only a classic queue can be")
