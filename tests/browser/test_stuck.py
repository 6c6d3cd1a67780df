"""What does not move says so, in the same words on every page."""

from playwright.sync_api import expect

from tests.browser.test_links import shovel
from tests.support.amqp import publish
from tests.support.waiting import wait_until


def test_a_hung_worker_and_a_stuck_link_head_the_overview(console, site, channel):
    channel.queue_declare("<i>jobs</i>")
    channel.basic_consume("<i>jobs</i>", print, consumer_tag="worker")
    publish(channel, "<i>jobs</i>", b"1", b"2")
    shovel(site, "archive", src_queue="old", dest_exchange="missing")
    wait_until(lambda: site.call("GET", "stuck")["queues"]["count"], 40, 0.3)
    console.go("queues")
    expect(console.row("<i>jobs</i>")).to_contain_text("no ack for")
    console.go("")
    stuck = console.card("Not moving")
    expect(stuck.get_by_role("row")).to_contain_text(["no exchange 'missing'", "no ack for"])
    stuck.get_by_role("link", name="<i>jobs</i>").click()
    expect(console.main).to_contain_text("The consumer 'worker' has left its oldest message")
    for part in (console.main.locator(".heading"), console.card("Consumers")):
        expect(part).to_contain_text("no ack for")
    channel.basic_ack(0, multiple=True)
    expect(console.main).not_to_contain_text("no ack for")
