"""A real disk that fills up: a small tmpfs, which takes root to mount."""

import contextlib
import errno
import os
import select
import subprocess
import threading

import pytest

from tests.support.daemon import Daemon
from tests.support.raw import RawClient
from tests.support.waiting import wait_until

MIB = 1 << 20
BODY_SIZE = 256 * 1024

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 and "CI" not in os.environ, reason="mounting a tmpfs takes root"
)


@contextlib.contextmanager
def broker_on_disk(folder, mebibytes):
    daemon = Daemon(folder)
    daemon.data_dir.mkdir()
    options = f"size={mebibytes}m"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", daemon.data_dir], check=True)
    try:
        with daemon:
            yield daemon
    finally:
        subprocess.run(["umount", "--lazy", daemon.data_dir], check=True)


def take_all_space(daemon):
    filler = daemon.data_dir / "filler"
    with open(filler, "wb", buffering=0) as file, pytest.raises(OSError) as full:
        while True:
            file.write(bytes(MIB))
    assert full.value.errno == errno.ENOSPC
    return filler


def body_of(number, size=BODY_SIZE):
    return b"%8d" % number * (size // 8)


class Publisher:
    def __init__(self, daemon):
        self.client = RawClient(daemon.url).login(capabilities=["connection.blocked"])
        self.client.call("queue.declare", queue="q", durable=True)
        self.client.call("confirm.select")
        self.sent = 0

    def publish(self):
        """From a thread, since a blocked publisher's socket is not read."""
        body = body_of(self.sent)
        self.sent += 1
        threading.Thread(
            target=self.client.publish, args=["q", body], kwargs={"delivery_mode": 2}, daemon=True
        ).start()

    def publish_until_blocked(self):
        """Returns how many are confirmed. One more is on its way."""
        while True:
            self.publish()
            reply = self.client.expect("basic.ack", "connection.blocked")
            if reply.name == "connection.blocked":
                assert reply.reason == "low on disk"
                return self.sent - 1

    def expect_to_resume(self):
        self.client.expect("connection.unblocked")
        assert self.client.expect("basic.ack").delivery_tag == self.sent


def consume(daemon, numbers):
    with RawClient(daemon.url).login() as client:
        for number in numbers:
            message = client.get("q", no_ack=False)
            assert message.body == body_of(number)
            client.send("basic.ack", delivery_tag=message.delivery_tag)
        client.call("basic.qos")


@pytest.mark.parametrize("mebibytes", [76, 140])
def test_a_backlog_that_fills_the_disk_blocks_publishers_until_it_is_drained(tmp_path, mebibytes):
    with broker_on_disk(tmp_path, mebibytes) as daemon:
        publisher = Publisher(daemon)
        confirmed = publisher.publish_until_blocked()
        assert confirmed > 0
        consume(daemon, range(confirmed))
        publisher.expect_to_resume()
        consume(daemon, [confirmed])
        assert "disk alarm cleared" in daemon.log


def test_on_a_disk_that_another_fills_acks_are_kept_and_a_restart_works(tmp_path):
    with broker_on_disk(tmp_path, 300) as daemon:
        wait_until((daemon.data_dir / "reserve").exists)
        publisher = Publisher(daemon)
        for _ in range(20):
            publisher.publish()
            publisher.client.expect("basic.ack")
        take_all_space(daemon)
        confirmed = publisher.publish_until_blocked()
        consume(daemon, range(10))
        assert daemon.stop() == 0
        consume(daemon.start(), range(10, confirmed))


def test_a_write_that_does_not_fit_is_confirmed_only_once_it_does(tmp_path):
    with broker_on_disk(tmp_path, 100) as daemon:
        publisher = Publisher(daemon)
        publisher.publish()
        publisher.client.expect("basic.ack")
        # The alarm would stop a publish before it met the full disk, but not a commit.
        with RawClient(daemon.url).login() as committer:
            committer.call("tx.select")
            committer.publish("q", body_of(1, 10 * MIB), delivery_mode=2)
            committer.call("basic.qos")
            filler = take_all_space(daemon)
            committer.send("tx.commit")
            wait_until(lambda: "the disk is full" in daemon.log)
            consume(daemon, [0])
            assert not select.select([committer.socket], [], [], 0)[0]
            filler.unlink()
            committer.expect("tx.commit-ok")
        daemon.crash_and_restart()
        with RawClient(daemon.url).login() as client:
            bodies = client.drain("q")
        assert bodies[-1] == body_of(1, 10 * MIB)
