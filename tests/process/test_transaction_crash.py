"""After SIGKILL a transaction is there in full or not at all."""

import contextlib
import threading

import pytest

from tests.support.raw import RawClient
from tests.support.waiting import wait_until

PERSISTENT = {"delivery_mode": 2}


def contents(daemon, *queues):
    with RawClient(daemon.url).login() as client:
        return [client.drain(queue) for queue in queues]


def declare(client, *queues, **arguments):
    for queue in queues:
        client.call("queue.declare", queue=queue, durable=True, **arguments)


@pytest.mark.parametrize("end", ["tx.commit", "tx.rollback", None])
def test_publishes_acks_and_rejects_last_only_if_committed(daemon, end):
    with RawClient(daemon.url).login() as client:
        declare(client, "left", "right", "dead")
        dead_letters = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
        declare(client, "source", arguments=dead_letters)
        client.call("tx.select")
        for body in b"acked", b"rejected", b"held":
            client.publish("source", body, **PERSISTENT)
        client.call("tx.commit")
        for _ in range(3):
            client.get("source", no_ack=False)
        client.send("basic.ack", delivery_tag=1)
        client.send("basic.reject", delivery_tag=2)
        for queue in "left", "right":
            client.publish(queue, b"new", **PERSISTENT)
        if end:
            client.call(end)
        # A durable change, so that anything written ahead of a commit is on the disk too.
        if end != "tx.commit":
            declare(client, "synced")
        daemon.crash_and_restart()
    if end == "tx.commit":
        expected = [[b"held"], [b"new"], [b"new"], [b"rejected"]]
    else:
        expected = [[b"acked", b"rejected", b"held"], [], [], []]
    assert contents(daemon, "source", "left", "right", "dead") == expected


def test_a_kill_amid_commits_neither_loses_nor_doubles_a_moving_message(daemon):
    """Each transaction swaps the counter for its successor and records that in two queues."""
    committed = []

    def count_up(client):
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                counter = client.get("counter", no_ack=False)
                successor = b"%d" % (int(counter.body) + 1)
                client.publish("left", successor.ljust(20_000), **PERSISTENT)
                client.send("basic.ack", delivery_tag=counter.delivery_tag)
                client.publish("counter", successor, **PERSISTENT)
                client.publish("right", successor.ljust(20_000), **PERSISTENT)
                client.call("tx.commit")
                committed.append(int(successor))

    with RawClient(daemon.url).login() as client:
        declare(client, "counter", "left", "right")
        client.call("tx.select")
        client.publish("counter", b"0", **PERSISTENT)
        client.call("tx.commit")
    for _ in range(3):
        enough = len(committed) + 20
        with RawClient(daemon.url).login() as client:
            client.call("tx.select")
            worker = threading.Thread(target=count_up, args=[client])
            worker.start()
            wait_until(lambda enough=enough: len(committed) >= enough)
            daemon.kill()
            worker.join()
        daemon.start()

    (counter,), left, right = contents(daemon, "counter", "left", "right")
    assert int(counter) - committed[-1] in (0, 1)
    assert committed == sorted(set(committed))
    assert [*map(int, left)] == [*map(int, right)] == list(range(1, int(counter) + 1))
