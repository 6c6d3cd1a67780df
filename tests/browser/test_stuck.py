"""What does not move says so, in the same words on every page. What is only slow does not."""

import pika
from playwright.sync_api import expect

from tests.browser.driving import call
from tests.support.amqp import publish
from tests.support.daemon import Daemon
from tests.support.topology import dead_letters_to
from tests.support.waiting import wait_until

SHOVEL = {"src-uri": "amqp://", "src-queue": "old", "dest-uri": "amqp://", "dest-exchange": "no"}


def test_a_hung_worker_and_a_stuck_link_head_the_overview(open_console, tmp_path):
    with (
        Daemon(tmp_path, "--testing") as daemon,
        pika.BlockingConnection(pika.URLParameters(daemon.url)) as connection,
    ):
        channel = connection.channel()
        channel.basic_qos(prefetch_count=1)
        channel.queue_declare("<i>jobs</i>")
        channel.basic_consume("<i>jobs</i>", print, consumer_tag="worker")
        channel.queue_declare("delay", arguments={"x-message-ttl": 10**8, **dead_letters_to("old")})
        for queue in ("<i>jobs</i>", "delay"):
            publish(channel, queue, b"1", b"2")
        call(daemon, "PUT", "parameters/shovel/V/archive", {"value": SHOVEL})
        console = open_console(daemon, address="#/queues")
        console.log_in()
        jobs = console.row("<i>jobs</i>")
        wait_until(lambda: console.poll() or "working for" in jobs.inner_text(), 40, 0.3)

        call(daemon, "POST", "testing/clock/advance", {"seconds": 10})
        for queue, hint in (("<i>jobs</i>", "as its prefetch allows"), ("delay", "no consumer")):
            console.show("queues", queue)
            expect(console.main.locator(".notice.info")).to_contain_text(hint)
            expect(console.main.locator(".notice.warn")).to_have_count(0)
        console.go("")
        stuck = console.card("Not moving").locator("tbody tr")
        expect(stuck).to_have_count(1)

        call(daemon, "POST", "testing/clock/advance", {"seconds": 60})
        expect(stuck).to_contain_text(["no exchange 'no'", "no ack for"])
        console.go("map")
        expect(console.main.locator(".node.stuck")).to_contain_text("no ack for")
        expect(console.main.locator(".node.queue", has_text="delay")).to_contain_text("expiring")
        console.go("")
        stuck.get_by_role("link", name="<i>jobs</i>").click()
        expect(console.main).to_contain_text("The consumer 'worker' has left its oldest message")
        for part in (console.main.locator(".heading"), console.card("Consumers")):
            expect(part).to_contain_text("no ack for")
        channel.basic_ack(0, multiple=True)
        expect(console.main).not_to_contain_text("no ack for")
