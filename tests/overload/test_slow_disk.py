"""A disk that has stopped answering holds up only those who wait for it."""

import asyncio
import contextlib
import socket
import threading
from types import SimpleNamespace

import pytest
import uvloop

from leveret.broker.core.settings import Address, Settings
from leveret.broker.runtime.service import Service
from leveret.storage.disk import LocalDisk, LocalFile
from tests.overload.conftest import MIB, count, message, send_until_stalled
from tests.support.raw import RawClient
from tests.support.waiting import wait_until


@pytest.fixture
def slow(request, tmp_path, monkeypatch):
    """A broker whose syncs wait while `disk_answers` is clear."""
    disk_answers = threading.Event()
    disk_answers.set()
    sync = LocalFile.sync
    monkeypatch.setattr(LocalFile, "sync", lambda file: disk_answers.wait(60) and sync(file))
    settings = Settings(listeners=[Address("127.0.0.1", 0)], **getattr(request, "param", {}))
    service = Service(settings, LocalDisk(tmp_path))
    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    asyncio.run_coroutine_threadsafe(service.start(), loop).result()
    with contextlib.ExitStack() as clients:
        url = f"amqp://guest:guest@{service.addresses[0]}/%2F"
        yield SimpleNamespace(
            disk_answers=disk_answers, login=lambda: clients.enter_context(RawClient(url)).login()
        )
    disk_answers.set()
    asyncio.run_coroutine_threadsafe(service.stop(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def has_sent(client):
    client.socket.setblocking(False)
    try:
        return bool(client.socket.recv(1, socket.MSG_PEEK))
    except BlockingIOError:
        return False
    finally:
        client.socket.settimeout(15)


def test_confirms_and_durable_replies_wait_while_others_are_served(slow):
    publisher, declarer, second_declarer, committer, other = (slow.login() for _ in range(5))
    other.call("queue.declare", queue="kept", durable=True)
    publisher.call("confirm.select")
    committer.call("tx.select")
    slow.disk_answers.clear()
    publisher.write(message("kept", b"1", delivery_mode=2))
    committer.write(message("kept", b"2", delivery_mode=2))
    committer.send("tx.commit")
    for client in (declarer, second_declarer):
        client.send("queue.declare", queue="new", durable=True)

    other.call("queue.declare", queue="passing")
    wait_until(lambda: count(other, "kept") == 2)
    for number in range(50):
        other.write(message("passing", bytes([number])))
        assert other.get("passing").body == bytes([number])
    assert not any(map(has_sent, (publisher, committer, declarer, second_declarer)))

    slow.disk_answers.set()
    publisher.expect("basic.ack")
    committer.expect("tx.commit-ok")
    declarer.expect("queue.declare-ok")
    second_declarer.expect("queue.declare-ok")


@pytest.mark.parametrize(
    "slow, most", [({}, 12 * MIB), ({"message_memory_bytes": 8 * MIB}, 3 * MIB)], indirect=["slow"]
)
def test_a_publisher_that_outruns_the_disk_is_slowed_and_loses_nothing(slow, most):
    publisher, other = slow.login(), slow.login()
    other.call("queue.declare", queue="q", durable=True)
    slow.disk_answers.clear()
    one = message("q", bytes(10_000), delivery_mode=2)
    sent = send_until_stalled(publisher, one, 500 * MIB)
    assert count(other, "q") * len(one) < most
    slow.disk_answers.set()
    publisher.write(one[sent % len(one) :])
    assert count(publisher, "q") == sent // len(one) + 1
