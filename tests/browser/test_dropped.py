"""Dropped messages, a purge that keeps, finding a message, and why a dead letter went astray."""

import pytest
from playwright.sync_api import expect

from tests.support.amqp import drain, publish, take
from tests.support.topology import HOUR, dead_letters_to

DYING = {"x-message-ttl": 0}


@pytest.mark.every_browser
def test_a_purge_is_kept_searched_and_put_back(console, site, channel):
    channel.queue_declare("q", durable=True)
    publish(channel, "q", *[f"job {number}" for number in range(30)], "<b>invoice</b>")
    console.show("queues", "q")
    console.button("Purge").click()
    console.submit("Purge", {"Keep them under Dropped for 1 d": True})
    console.link("Dropped 31").click()
    console.main.get_by_label("Search messages").fill("invoice")
    expect(console.messages).to_have_count(1)
    for text in ("<b>invoice</b>", "Purged", "Goes for good"):
        expect(console.main.get_by_role("article")).to_contain_text(text)
    console.main.get_by_label("Select this page").check()
    console.button("Put back").click()
    console.submit("Put back")
    expect(console.toasts).to_contain_text("Put back 1 message.")
    expect(console.link("Dropped 30")).to_be_visible()
    assert drain(channel, "q") == [b"<b>invoice</b>"]


def test_those_of_a_deleted_queue_go_to_another_or_are_discarded(console, site, channel):
    name = "<i>gone</i>/?"
    channel.queue_declare(name, arguments=DYING | dead_letters_to("nowhere"))
    channel.queue_declare("brief", durable=True, arguments={"x-message-ttl": HOUR})
    publish(channel, name, "first", "second")
    channel.queue_delete(name)
    console.go("dropped")
    expect(console.row(name)).to_contain_text("deletedReached no queue2")
    console.link(name).click()
    console.main.get_by_label("Select message 1").check()
    console.button("Put in…").click()
    review = console.review("Put in the queue", {"To queue": "brief"})
    expect(review).to_contain_text("'brief' drops a message after 1 h")
    console.submit("Confirm")
    expect(console.messages).to_have_count(1)
    console.main.get_by_label("Select this page").check()
    console.button("Discard…").click()
    console.submit("Discard")
    expect(console.main).to_contain_text("Nothing is set aside")
    assert drain(channel, "brief") == [b"first"]


def test_a_message_is_found_wherever_it_is(console, channel):
    identity = "<u>order&7</u>"
    channel.exchange_declare("later", "x-delayed-message", arguments={"x-delayed-type": "fanout"})
    queues = {
        "waits": {},
        "dead": {},
        "dies": DYING | dead_letters_to("dead"),
        "loses": DYING | dead_letters_to("nowhere"),
        "retries": {"x-retry-delays": str(HOUR)},
    }
    for name, arguments in queues.items():
        channel.queue_declare(name, arguments=arguments)
    for name in queues.keys() - {"dead"}:
        publish(channel, name, "." * 30_000 + f"end of {name}", message_id=identity)
    channel.basic_nack(take(channel, "retries", False)[0].delivery_tag)
    publish(channel, "", "soon", exchange="later", message_id=identity, headers={"x-delay": HOUR})
    publish(channel, "waits", *["common"] * 45, message_id="same")

    console.go("find")
    console.main.get_by_label("Message id").fill(identity)
    console.button("Find").click()
    places = console.main.get_by_role("heading", level=2)
    expect(places).to_have_text(
        [
            "delayed in exchange later",
            "dead-lettered to queue dead",
            "waiting in queue waits",
            "retrying in queue retries",
            "dropped from queue loses Reached no queue",
        ]
    )
    expect(console.main).to_contain_text("5 found among 50 messages")
    console.button("Show it all").last.click()
    expect(console.main).to_contain_text("end of loses")
    console.page.reload()
    console.link("loses").first.click()
    expect(console.messages).to_have_count(1)

    console.go(f"find/{console.vhost}?id=same")
    for shown in (20, 40):
        expect(places).to_have_count(shown)
        console.button("Search further").click()
    expect(console.main).to_contain_text("45 found among 50 messages")


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (dead_letters_to("q"), "it has died in queue 'q', so going there would be a cycle"),
        ({"x-dead-letter-exchange": "gone"}, "exchange 'gone' does not exist"),
    ],
)
def test_why_names_a_dead_letter_s_cycle_or_missing_exchange(console, channel, arguments, why):
    channel.queue_declare("q", arguments=DYING | arguments)
    publish(channel, "q", "letter")
    console.go("unroutable")
    console.link("Why?").click()
    expect(console.main).to_contain_text(f"No queue would get it: {why}.")


def test_a_lower_limit_says_what_a_full_dead_letter_queue_would_drop(console, channel):
    channel.queue_declare("dead", arguments={"x-max-length": 2, "x-overflow": "reject-publish"})
    channel.queue_declare("q", arguments=dead_letters_to("dead"))
    publish(channel, "q", *"0123456789")
    console.show("queues", "q")
    console.button("Change").click()
    review = console.review("Save", {"+ Max length": "1"})
    for text in ("drops 7", "dead-letters 2", "queue 'dead' would be full", "7 of them can be put"):
        expect(review).to_contain_text(text)
