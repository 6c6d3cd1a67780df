"""The live trace, and the switch of the firehose."""

from playwright.sync_api import expect

from tests.support.amqp import publish, take
from tests.support.api import Api
from tests.support.waiting import wait_until

MARKUP = "<img src=x onerror=alert(1)>"


def watchers(site):
    text = Api(site.broker).request("GET", "/metrics").text
    return int(float(text.partition("\nleveret_trace_watchers ")[2].split()[0]))


def test_a_queues_messages_are_followed_until_the_page_is_left(console, site, channel):
    channel.queue_declare("jobs")
    console.show("queues", "jobs")
    console.link("Trace").click()
    expect(console.main).to_contain_text("Waiting for messages")
    publish(channel, "jobs", MARKUP.encode(), b"second", headers={MARKUP: MARKUP})
    channel.basic_reject(take(channel, "jobs", auto_ack=False)[0].delivery_tag, requeue=False)
    steps = console.row(f"B {MARKUP}").get_by_role("listitem")
    expect(steps).to_contain_text(["published to jobs by guest", "delivered jobs", "(rejected)"])
    expect(console.row("second").get_by_role("listitem")).to_have_count(1)
    assert (site.depth("jobs"), watchers(site)) == (1, 1)
    console.go("queues")
    wait_until(lambda: watchers(site) == 0)


def test_filters_refusals_stopping_and_the_end_of_a_right(console, site, channel):
    console.go("trace")
    console.main.get_by_label("Queue").fill("nothing")
    console.button("Follow").click()
    expect(console.main.get_by_role("alert")).to_contain_text("nothing")
    expect(console.main.get_by_label("Queue")).to_have_value("nothing")
    console.main.get_by_label("Queue").fill("")
    console.main.get_by_label("Routing key").fill("eu.*")
    console.button("Follow").click()
    expect(console.main).to_contain_text("Waiting for messages")
    for key in ("us.a", "eu.a"):
        publish(channel, key, b"1", exchange="amq.topic")
    expect(console.row("eu.a")).to_contain_text("no route")
    expect(console.row("us.a")).to_have_count(0)
    console.button("Stop").click()
    wait_until(lambda: watchers(site) == 0)
    console.button("Follow").click()
    expect(console.main).to_contain_text("Waiting for messages")
    site.call("DELETE", "permissions", site.name)
    expect(console.main.get_by_role("alert")).to_contain_text("revoked")


def test_the_firehose_is_switched_on_the_vhosts_page(console, site):
    console.show("vhosts")
    console.button("Firehose").click()
    expect(console.dialog.locator("header")).to_contain_text(f"Virtual host {site.name}")
    console.submit("Turn on")
    expect(console.main).to_contain_text("firehose on")
    assert site.call("GET", "vhosts")["tracing"] is True


def test_a_trace_rests_while_updates_are_paused(console, site, channel):
    channel.queue_declare("jobs")
    console.go(f"trace/{site.name}?queue=jobs")
    expect(console.main).to_contain_text("Waiting for messages")
    publish(channel, "jobs", b"before")
    expect(console.row("before")).to_be_visible()
    console.page.get_by_label("Pause updates").click()
    wait_until(lambda: watchers(site) == 0)
    publish(channel, "jobs", b"meanwhile")
    console.page.get_by_label("Resume updates").click()
    wait_until(lambda: watchers(site) == 1)
    publish(channel, "jobs", b"after")
    expect(console.main.locator("tbody tr")).to_contain_text(["after", "before"])
    expect(console.row("meanwhile")).to_have_count(0)
