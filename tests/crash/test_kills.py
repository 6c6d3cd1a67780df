"""Real SIGKILLs of a real process under load. LEVERET_KILLS says how many."""

import contextlib
import os
import threading
from random import Random

import pytest

from tests.support.raw import RawClient
from tests.support.topology import dead_letters_to

KILLS = int(os.environ.get("LEVERET_KILLS", "4"))
WINDOW = 200


def body_of(number):
    # Now and then a large one, so that segments roll and kills fall within writes.
    return b"%12d" % number * (20_000 if number % 50 == 0 else 20)


class Traffic:
    """Numbered messages go to `kept`, which nobody reads, and through `work` into `dead`."""

    def __init__(self, url):
        self.url = url
        self.sent = self.rejected = 0
        self.confirmed = set()

    def declare(self):
        with RawClient(self.url).login() as client:
            arguments = dead_letters_to("dead")
            client.call("queue.declare", queue="work", durable=True, arguments=arguments)
            for queue in ("kept", "dead"):
                client.call("queue.declare", queue=queue, durable=True)
            for queue in ("kept", "work"):
                client.call("queue.bind", queue=queue, exchange="amq.fanout")

    def publish(self, enough, on_enough):
        """Until the broker dies, with many messages in flight."""
        with RawClient(self.url).login() as client:
            client.call("confirm.select")
            first = self.sent
            answered = 0
            with contextlib.suppress(ConnectionError, EOFError):
                while True:
                    while self.sent < first + answered + WINDOW:
                        self.sent += 1
                        client.publish("", body_of(self.sent), "amq.fanout", delivery_mode=2)
                    tag = client.expect("basic.ack").delivery_tag
                    self.confirmed.update(range(first + answered + 1, first + tag + 1))
                    if answered < enough <= tag:
                        on_enough()
                    answered = tag

    def reject(self, client):
        # The stream may end anywhere, so anything may be raised.
        with client, contextlib.suppress(Exception):
            client.call("basic.qos", prefetch_count=WINDOW)
            client.call("basic.consume", queue="work")
            while True:
                client.send("basic.reject", delivery_tag=client.receive().delivery_tag)

    def drain(self, queue):
        with RawClient(self.url).login() as client:
            count = client.call("queue.declare", queue=queue, passive=True).message_count
            client.call("basic.consume", queue=queue, no_ack=True)
            numbers = []
            for _ in range(count):
                body = client.expect("basic.deliver").body
                numbers.append(int(body[:12]))
                assert body == body_of(numbers[-1])
            # Its reply waits until the deliveries are settled on the disk.
            client.call("queue.purge", queue=queue)
            return numbers

    def check(self):
        kept = self.drain("kept")
        assert kept == sorted(set(kept))
        assert self.confirmed <= set(kept)
        # The fanout and each dead-lettering are whole, and the queues keep their order.
        dead = self.drain("dead")
        assert dead + self.drain("work") == kept
        self.rejected += len(dead)
        self.confirmed = set()


@pytest.mark.timeout(60 + 10 * KILLS)
def test_kills_under_load_lose_nothing(daemon):
    random = Random(KILLS)
    traffic = Traffic(daemon.url)
    traffic.declare()
    for kill in range(KILLS):
        consumer = threading.Thread(target=traffic.reject, args=[RawClient(daemon.url).login()])
        consumer.start()
        killer = threading.Timer(random.uniform(0, 0.05), daemon.kill)
        traffic.publish(random.randint(1, 3000), killer.start)
        killer.join()
        consumer.join()
        assert "Traceback" not in daemon.log
        daemon.start()
        # Most backlogs live through several kills before they are counted.
        if kill % 5 == 4 or kill == KILLS - 1:
            assert traffic.confirmed
            traffic.check()
    assert traffic.rejected
