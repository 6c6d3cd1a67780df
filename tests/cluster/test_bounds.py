"""Neither the size of a batch nor the number of stalled clients is without bound."""

import contextlib
import itertools
import os
import resource
import socket

import pytest

from leveret.broker.cluster.database import Fault, Unavailable
from leveret.broker.cluster.mirror import Mirror
from leveret.broker.cluster.pool import Pool
from leveret.broker.cluster.postgres import Postgres
from leveret.broker.cluster.urls import servers_in
from leveret.storage.memory_disk import MemoryDisk
from tests.cluster.conftest import MIB, await_confirm, await_health, database_of, publisher, put
from tests.support.memory import memory
from tests.support.raw import RawClient
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(400)

CONSUMERS = int(os.environ.get("LEVERET_STALLED_CONSUMERS", "1000"))
PIECE = bytes(120 << 10)
# The relays' budget of 16 MiB with some slack, and each consumer's TLS and one record of it. With
# no budget, each would cost 256 KiB.
STALLED_BYTES = 24 * MIB + CONSUMERS * (40 << 10)
# A standby copies the log in reads of 4 MiB, a moment after the confirm. Each is in libpq's input
# buffer, in its result, in Python's rows and in their join, and the allocator keeps some.
COPYING_BYTES = 24 * MIB


def test_a_batch_of_over_a_gibibyte_is_committed_whole_or_not_at_all(cluster, postgres):
    """As when nine publishers finish 120 MiB each at once. The fifth chunk's answer is lost."""
    [a] = cluster.start("a")
    a.kill()  # The test goes on in its term.
    with contextlib.closing(Pool(servers_in(cluster.url))) as pool:
        database = Postgres(pool, "leveret", True)
        before, append, calls = database.look(None), database.append, itertools.count(1)

        def unreliable_append(*arguments):
            append(*arguments)
            if next(calls) == 5:
                raise Unavailable(Fault.SILENT)

        database.append = unreliable_append
        mirror, start = Mirror(MemoryDisk(), database, before), before.position.size
        pieces = [b"first", *[bytes(120 * MIB)] * 9, b"last"]
        with pytest.raises(Unavailable):
            mirror.append(start, pieces)
        assert database.look(None).position == before.position
        mirror.append(start, pieces)
        end = database.look(None).position.size
        assert end == start + sum(map(len, pieces)) > 1 << 30
        [tail] = [file for file in before.files if file.size is None]
        assert database.read(tail, start, start).startswith(b"first\0")
        assert database.read(tail, end - 1, end).endswith(b"\0last")
    postgres.primary.query(f"drop database {database_of(cluster)} with (force)")


def test_nodes_give_back_the_memory_of_large_messages(cluster):
    nodes = a, b = cluster.start("ab", config="total_memory_available_override_value = 512MiB\n")
    put(b, "q", b"small")
    before = [memory(node) for node in nodes]
    with publisher(b) as client, b.client(120) as consumer:
        consumer.get("q")
        for number in range(2):
            client.publish("q", body := bytes([number]) * (120 * MIB), delivery_mode=2)
            await_confirm(client)
            assert consumer.get("q").body == body
        await_health(a)
        for node, at_first in zip(nodes, before, strict=True):
            wait_until(lambda: memory(node) < at_first + 64 * MIB, 30)  # noqa: B023
    assert memory(b, "VmHWM") < before[1] + 64 * MIB


def test_consumers_that_stall_behind_a_standby_cost_it_little(cluster):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))
    a, b = cluster.start("ab")
    before = memory(b)
    with contextlib.ExitStack() as stack:
        for _ in range(CONSUMERS):
            client = stack.enter_context(RawClient(b.url, 60))
            client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            queue = client.login().call("queue.declare", exclusive=True).queue
            client.call("queue.bind", queue=queue, exchange="amq.fanout")
            client.call("basic.consume", queue=queue, no_ack=True)
        with publisher(a) as sender:
            for _ in range(4):
                sender.publish("", PIECE, "amq.fanout")
                await_confirm(sender)
        client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, MIB)
        assert [client.expect("basic.deliver").body for _ in range(4)] == [PIECE] * 4
        assert memory(b, "VmHWM") - before < STALLED_BYTES
        put(b, "q", bytes(8 * MIB))  # Others are still served.
        wait_until(lambda: sum(file.stat().st_size for file in b.data_dir.iterdir()) > 8 * MIB, 60)
        assert memory(b, "VmHWM") - before < STALLED_BYTES + COPYING_BYTES
        print(f"standby: {memory(b, 'VmHWM') // MIB} MiB; leader: {memory(a, 'VmHWM') // MIB} MiB")
