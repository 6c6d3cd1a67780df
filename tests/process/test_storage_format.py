"""Data that any format wrote stays readable."""

import shutil
from pathlib import Path

import pytest

from leveret.broker.core.settings import Settings
from leveret.broker.operations import moves
from leveret.storage.offline.check import check
from leveret.storage.segments import FIRST_FORMAT_VERSION, FORMAT_VERSION
from tests.crash.machine import Machine
from tests.fixtures.write_format import CENTURY_MS
from tests.fixtures.write_hard_cases import DAY_MS, NUMBERS
from tests.support.daemon import Daemon
from tests.support.log import disk_with
from tests.support.raw import RawClient
from tests.support.waiting import wait_until


@pytest.fixture(params=range(FIRST_FORMAT_VERSION, FORMAT_VERSION + 1))
def folder(request):
    return Path(__file__).parents[1] / "fixtures" / f"format-{request.param}"


def fixture_disk(folder):
    return disk_with({path.name: path.read_bytes() for path in folder.iterdir()})


def test_it_passes_the_check(folder):
    findings = check(fixture_disk(folder))
    assert findings.live
    assert not findings.damage


def test_a_broker_serves_it(tmp_path, folder):
    daemon = Daemon(tmp_path)
    shutil.copytree(folder, daemon.data_dir)
    with daemon, RawClient(daemon.url).login() as client:
        client.publish("order.x", b"again", "once", headers={"x-deduplication-header": "a"})
        client.publish("unique", b"again", headers={"x-deduplication-header": "b"})
        client.publish("order.paid", b"routed", "events")
        client.publish("capped", b"dropped")
        client.publish("capped", b"newest")

        first = client.get("orders")
        assert (first.body, first.exchange, first.routing_key) == (b"shared", "events", "order.new")
        assert (first.properties["content_type"], first.headers["n"].value) == ("text/plain", 1)
        assert client.drain("orders") == [b"", b"routed"]
        assert client.drain("audit") == [b"shared", b"once", b"routed"]
        assert client.drain("unique") == [b"unique"]
        assert client.drain("ranked") == [b"high", b"low"]
        assert client.drain("capped") == [b"newest"]
        assert client.get("quorum").headers["x-delivery-count"].value == 1
        assert wait_until(lambda: client.drain("released")) == [b"due"]

        with RawClient(f"amqp://clerk:secret@127.0.0.1:{daemon.port}/shop").login() as clerk:
            clerk.call("queue.declare", queue="clerk-inbox")
            clerk.send("queue.declare", queue="other")
            clerk.expect_close("channel", 403)


def test_its_long_delay_ends_in_time(folder):
    with Machine(Settings(), fixture_disk(folder), pytest.fail, now=CENTURY_MS / 1000) as machine:
        client = machine.connect(lambda method: None)
        machine.loop.run_for(0.1)
        assert client.drain("released") == [b"due", b"held"]


@pytest.mark.parametrize("ending", ["killed", "stopped"])
@pytest.mark.parametrize("restarts", [0, 2])
def test_the_hard_cases_of_format_2_open_whole(ending, restarts):
    disk = fixture_disk(Path(__file__).parents[1] / "fixtures/format-2-hard" / ending)
    for _ in range(restarts):  # Long enough for its segments to be merged into the new format.
        with Machine(Settings(), disk, pytest.fail) as machine:
            machine.loop.run_for(5)
        disk = disk_with(disk.stored_contents())
    with Machine(Settings(), disk, pytest.fail) as machine:
        client = machine.connect()
        assert client.drain("ranked") == sorted(NUMBERS, key=lambda body: -(int(body) % 4))
        client.publish("unique", b"again", headers={"x-deduplication-header": 7})
        assert client.drain("unique") == NUMBERS
        assert client.get("counted").headers["x-delivery-count"].value == 3
        assert client.get("work").redelivered
        assert machine.ask(moves.replay(machine.operations(), "dead", None, lambda: "")).done == 5
        assert client.drain("work") == NUMBERS[6:] + NUMBERS[:5]

        assert client.drain("careful") == NUMBERS[30:]
        client.call("queue.bind", queue="dead", exchange="amq.fanout")
        machine.loop.run_for(2)
        assert client.drain("dead") == NUMBERS[:30]

        for days, dead, released in ((900, [], []), (1100, NUMBERS, []), (2100, [], NUMBERS[::-1])):
            machine.wall_offset = days * DAY_MS / 1000
            machine.loop.run_for(2)
            assert (client.drain("dead"), client.drain("released")) == (dead, released)
