"""The message browser, delayed messages and unroutable ones."""

import json

import pika
import pytest
from playwright.sync_api import expect

from tests.support.amqp import publish


def drain(channel, queue):
    deliveries = iter(lambda: channel.basic_get(queue, auto_ack=True), (None, None, None))
    return [(body, got.redelivered) for got, _, body in deliveries]


def test_bodies_and_headers_are_shown_as_they_are(console, channel):
    channel.queue_declare("mixed")
    forged = {"x-death": [{"queue": {"href": "x"}}, 3], "<u>name</u>": 2**63 - 1, "t": {"id": "x"}}
    large = b"x" * 30_000 + b" the end"
    bodies = [
        b'{"big":12345678901234567890,"2":[],"city":"\\u6771\\u4eac \\"<b>"}',
        "مرحبا <script>alert(1)</script>".encode(),
        b"\xff\x00AB",
        large,
    ]
    for body in bodies:
        channel.basic_publish("", "mixed", body, pika.BasicProperties(headers=forged))
    console.show("queues", "mixed", "messages")
    reader = console.main.get_by_role("article")
    shown = reader.locator("pre")
    formatted = '{\n  "big": 12345678901234567890,\n  "2": [],\n  "city": "東京 \\"<b>"\n}'
    assert shown.text_content() == formatted
    for text in ("<u>name</u>", str(2**63 - 1), '[{"queue":{"href":"x"}},3]', '{"id":"x"}'):
        expect(reader).to_contain_text(text)

    console.messages.first.get_by_role("button").click()
    for expected in (bodies[1].decode(), "0000 ff 00 41 42 ..AB"):
        console.page.keyboard.press("ArrowDown")
        expect(shown).to_have_text(expected)
    console.page.keyboard.press("ArrowDown")
    expect(reader).to_contain_text("Only the start is shown")
    with console.page.expect_download() as download:
        console.button("Download").click()
    assert download.value.path().read_bytes() == large
    console.button("Show it all").click()
    expect(shown).to_contain_text("the end")
    assert drain(channel, "mixed") == [(body, False) for body in bodies]


def test_a_forged_death_with_a_table_for_its_count_is_shown(console, channel):
    channel.queue_declare("q")
    death = {"queue": "origin", "reason": "expired", "time": 1, "count": {"toString": 1}}
    publish(channel, "q", b"job", headers={"x-death": [death]})
    console.show("queues", "q", "messages")
    expect(console.main.get_by_role("article")).to_contain_text("Expired while waiting in origin")


@pytest.mark.every_browser
def test_search_pages_and_moves(console, site, channel):
    channel.queue_declare("source")
    channel.queue_declare("target")
    for number in range(60):
        channel.basic_publish("", "source", f"job {number} {'订单' * (number % 20 == 7)}".encode())
    console.show("queues", "source", "messages")
    console.button("Next").click()
    expect(console.main).to_contain_text("26–50 of 60")
    console.main.get_by_label("Search messages").fill("订单")
    expect(console.messages).to_have_count(3)
    console.main.get_by_label("Select this page").check()
    console.button("Move…").click()
    console.submit("Move", {"To queue": "target"})
    expect(console.main).to_contain_text("No message matches")
    moved = [body.decode() for body, _ in drain(channel, "target")]
    assert moved == ["job 7 订单", "job 27 订单", "job 47 订单"]

    console.main.get_by_label("Search messages").fill("")
    console.main.get_by_label("Select this page").check()
    console.button("Select all 57").click()
    console.button("Move…").click()
    console.submit("Move", {"To queue": "target"})
    assert (site.depth("source"), site.depth("target")) == (0, 57)


def test_delayed_messages_are_released_and_cancelled(console, site, channel):
    channel.exchange_declare("later", "x-delayed-message", arguments={"x-delayed-type": "fanout"})
    channel.queue_declare("due")
    channel.queue_bind("due", "later")
    for body in (b"release me", b"cancel me", b"keep me"):
        properties = pika.BasicProperties(headers={"x-delay": 9_030_000})
        channel.basic_publish("later", "", body, properties)
    console.show("exchanges", "later")
    console.link("Delayed messages 3").click()
    expect(console.messages.first).to_contain_text("due in 2 h")
    for text, action, confirmation in (
        ("release me", "Release now", "Release"),
        ("cancel me", "Discard…", "Discard"),
    ):
        console.messages.filter(has_text=text).get_by_role("checkbox").check()
        console.button(action).click()
        console.submit(confirmation)
    expect(console.messages).to_have_count(1)
    expect(console.messages).to_contain_text("keep me")
    assert drain(channel, "due") == [(b"release me", False)]


def test_an_unroutable_message_leads_to_the_reason(console, channel):
    channel.queue_declare("orders")
    channel.queue_bind("orders", "amq.topic", "order.*")
    channel.basic_publish("amq.topic", "oder.placed&x=#", b"typo")
    console.go("unroutable")
    expect(console.row("oder.placed")).to_contain_text("dropped")
    console.link("Why?").click()
    expect(console.main).to_contain_text("matches the key 'oder.placed&x=#'")


@pytest.mark.every_browser
def test_text_that_is_copied_from_the_reader_is_found(console, channel):
    channel.queue_declare("q")
    bodies = [json.dumps({"customer": "张伟", "items": [1, {"a": None}]}), bytes(range(120, 170))]
    publish(channel, "q", *bodies)
    console.show("queues", "q", "messages")
    box = console.main.get_by_label("Search messages")
    for index, preview in enumerate(("customer", "78 79")):
        console.messages.nth(index).get_by_role("button").click()
        expect(console.main.locator("pre")).to_contain_text(preview)
        box.fill(console.main.locator("pre").inner_text())
        expect(console.main).to_contain_text("1 found in 2 messages")
        expect(console.messages).to_contain_text([preview])
        box.fill("")
        expect(console.messages).to_have_count(2)


def test_a_search_says_how_far_it_got_and_is_selected_as_a_whole(console, site, channel):
    for name in ("q", "to"):
        channel.queue_declare(name)
    publish(channel, "q", *[b"Gr\xc3\xbcn", b"rot"] * 60)
    console.show("queues", "q", "messages")
    console.main.get_by_label("Search messages").fill("GRÜN")
    expect(console.main).to_contain_text("The search stopped after message 49 of 120")
    console.button("Search further").click()
    expect(console.main).to_contain_text("25 found in 50–99 of 120")
    publish(channel, "q", "grün, but late".encode())
    console.main.get_by_label("Select this page").check()
    console.button("Select all matches").click()
    expect(console.main).to_contain_text("60 selected")
    console.button("Move…").click()
    console.submit("Move", {"To queue": "to"})
    assert (site.depth("q"), site.depth("to")) == (61, 60)


def test_a_download_goes_by_id(console, channel):
    channel.queue_declare("q")
    large = b"x" * 30_000
    publish(channel, "q", b"ahead", large)
    console.show("queues", "q", "messages")
    console.messages.last.get_by_role("button").click()
    channel.basic_get("q", auto_ack=True)
    with console.page.expect_download() as download:
        console.button("Download").click()
    assert download.value.path().read_bytes() == large
    channel.basic_get("q", auto_ack=True)
    console.button("Download").click()
    expect(console.toasts).to_contain_text("no longer waiting")


def test_the_list_keeps_its_place_its_ticks_and_up_with_ones_own_changes(console, site, channel):
    channel.queue_declare("q")
    publish(channel, "q", *[f"job {number}." for number in range(60)])
    console.show("queues", "q", "messages")
    page_box = console.main.get_by_label("Select this page")
    page_box.check()
    site.call("POST", "queues", "q", "get", body={"count": 10, "ackmode": "ack_requeue_false"})
    console.button("Next").click()
    expect(console.main).to_contain_text("16–40 of 50")
    expect(console.messages.first).to_contain_text("job 25.")
    page_box.check()
    page_box.uncheck()
    expect(console.main).to_contain_text("25 selected")
    console.button("Publish").click()
    console.press("Publish")
    expect(console.main).to_contain_text("16–40 of 51")
    console.submit("Done")
    console.button("Purge").click()
    expect(console.dialog).to_contain_text("51 ready messages")
    console.submit("Purge")
    expect(console.main).to_contain_text("No ready messages")


def test_long_json_and_previews_show_what_is_escaped(console, channel):
    channel.queue_declare("q")
    publish(channel, "q", json.dumps({"path": "C:\\u0041", "cities": ["東京 😀"] * 3000}))
    console.show("queues", "q", "messages")
    for shown in (console.messages, console.main.locator("pre")):
        expect(shown).to_contain_text('"東京 😀"')
        expect(shown).to_contain_text("C:\\\\u0041")


def test_discarding_what_has_just_been_delivered_leaves_nothing(console, site, channel):
    channel.exchange_declare("later", "x-delayed-message", arguments={"x-delayed-type": "fanout"})
    publish(channel, "", b"x", exchange="later", headers={"x-delay": 10**8})
    console.show("exchanges", "later", "delayed")
    console.main.get_by_label("Select this page").check()
    site.call("POST", "exchanges", "later", "delayed", "cancel", body={"all": True})
    console.button("Discard…").click()
    console.submit("Discard")
    said = "Discarded 0 messages. 1 had been delivered or removed already."
    expect(console.toasts).to_have_text(said)
