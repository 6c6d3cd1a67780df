"""Real nodes and a real database fail at random, while numbered messages flow through each node.

Each node has a publisher of its own, so two leaders that both confirmed would lose messages.
LEVERET_ROUNDS sets how many failures there are.
"""

import contextlib
import itertools
import os
import struct
import threading
import time
from random import Random

import pytest

from tests.support.cluster import Cluster
from tests.support.network import Network
from tests.support.postgres import Postgres
from tests.support.waiting import wait_until

ROUNDS = int(os.environ.get("LEVERET_ROUNDS", "9"))
ROUNDS_PER_CLUSTER = 25
WINDOW = 10
# A client gives up on a silent node after this long, as heartbeats would make it.
PATIENCE = 2
GONE = (OSError, EOFError, struct.error)  # The last is for a frame cut short in its header.


class Lost(Exception):
    pass


def receive(client, wanted):
    method = client.receive()
    if method.name == "connection.close":
        raise Lost
    assert method.name == wanted, method
    return method


class Traffic:
    """`kept` is read only at the end, for the order. `flowing` is consumed all the while."""

    def __init__(self, nodes):
        self.confirmed = {node.name: [] for node in nodes}
        self.consumed = set()
        self.unflagged = []  # Those that came again as if they were new.
        self.errors = []
        self.publishing = self.consuming = True
        with nodes[0].client() as client:
            for queue in ("kept", "flowing"):
                client.call("queue.declare", queue=queue, durable=True)
                client.call("queue.bind", queue=queue, exchange="amq.fanout")
        jobs = [(self._publish, [node], itertools.count()) for node in nodes]
        self.threads = [
            threading.Thread(target=self._keep_going, args=job, daemon=True)
            for job in (*jobs, (self._consume, nodes, None))
        ]
        for thread in self.threads:
            thread.start()

    def _keep_going(self, job, nodes, numbers):
        for node in itertools.cycle(nodes):
            try:
                with node.client(PATIENCE) as client:
                    return job(client, node.name, numbers)
            except (Lost, *GONE):
                time.sleep(0.05)
            except AssertionError as error:
                # A frame that is cut short, or a close in place of a reply, is a lost connection.
                if "basic." in str(error) and "connection.close" not in str(error):
                    self.errors.append(error)
            if not self.consuming:
                return None

    def _publish(self, client, name, numbers):
        client.call("confirm.select")
        sent, acked = [], 0
        while self.publishing:
            for number in itertools.islice(numbers, WINDOW):
                sent.append(f"{name} {number} ".encode().ljust(200, b"."))
                client.publish("", sent[-1], "amq.fanout", delivery_mode=2)
            while acked < len(sent):
                tag = receive(client, "basic.ack").delivery_tag
                self.confirmed[name] += sent[acked:tag]
                acked = tag
            time.sleep(0.02)

    def _consume(self, client, name, _):
        client.call("basic.qos", prefetch_count=50)
        client.call("basic.consume", queue="flowing")
        while self.consuming:
            delivery = receive(client, "basic.deliver")
            if delivery.body in self.consumed and not delivery.redelivered:
                self.unflagged.append(delivery.body[:20])
            self.consumed.add(delivery.body)
            client.send("basic.ack", delivery_tag=delivery.delivery_tag)

    def await_progress(self, nodes):
        counts = {node.name: len(self.confirmed[node.name]) + WINDOW for node in nodes}
        wait_until(lambda: all(len(self.confirmed[n]) > at for n, at in counts.items()), 60)

    def check(self, node):
        self.publishing = False
        for thread in self.threads[:-1]:
            thread.join()
        confirmed = set(itertools.chain(*self.confirmed.values()))
        wait_until(lambda: confirmed <= self.consumed, 60)
        with node.client() as client:
            count = client.call("queue.declare", queue="kept", passive=True).message_count
            client.call("basic.consume", queue="kept", no_ack=True)
            kept = [receive(client, "basic.deliver").body for _ in range(count)]
        assert len(kept) == len(set(kept))
        for name, bodies in self.confirmed.items():
            own = set(bodies)
            assert [body for body in kept if body in own] == bodies, name
        assert not self.unflagged and not self.errors


class Failures:
    def __init__(self, cluster, postgres, traffic, random):
        self.cluster, self.postgres, self.traffic, self.random = cluster, postgres, traffic, random

    def _others_go_on(self, node):
        self.traffic.await_progress([each for each in self.cluster.nodes if each is not node])

    def kill_leader(self, leader):
        leader.kill()
        self._others_go_on(leader)
        leader.start()

    def freeze_leader(self, leader):
        leader.freeze()
        self._others_go_on(leader)
        leader.thaw()

    def pause_leader(self, leader):
        """For about as long as its lease."""
        leader.freeze()
        time.sleep(self.random.uniform(1.8, 2.8))
        leader.thaw()

    def cut_leader_off(self, leader):
        self.cluster.network.cut(leader.namespace)
        self._others_go_on(leader)
        self.cluster.network.mend(leader.namespace)

    def stop_leader(self, leader):
        assert leader.stop() == 0, leader.log
        leader.start()

    def restart_database(self, _):
        self.postgres.primary.stop()
        time.sleep(self.random.choice([0, 3]))
        self.postgres.primary.start()

    def promote_database(self, _):
        self.postgres.promote()

    def wipe_one(self, _):
        node = self.random.choice(self.cluster.nodes)
        node.kill()
        node.wipe()
        node.start()

    def wipe_all(self, _):
        for node in self.cluster.nodes:
            node.kill()
            node.wipe()
        for node in self.cluster.nodes:
            node.start()


KINDS = [name for name in vars(Failures) if not name.startswith("_")]


@pytest.mark.timeout(60 * ROUNDS_PER_CLUSTER)
@pytest.mark.parametrize("first", range(0, ROUNDS, ROUNDS_PER_CLUSTER))
def test_nothing_confirmed_is_lost_reordered_or_repeated_unflagged(tmp_path, first):
    random = Random(first)
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(Network())
        postgres = stack.enter_context(Postgres(network.host, standby=True))
        cluster = stack.enter_context(Cluster(tmp_path, postgres.new_database(), network))
        nodes = cluster.start("abc", config="segment_size = 256KiB\nmessage_memory = 256KiB\n")
        traffic = Traffic(nodes)
        stack.callback(setattr, traffic, "consuming", False)
        failures = Failures(cluster, postgres, traffic, random)
        kinds = itertools.cycle(random.sample(KINDS, len(KINDS)))
        for kind in itertools.islice(kinds, min(ROUNDS - first, ROUNDS_PER_CLUSTER)):
            print(time.strftime("%X"), kind)
            traffic.await_progress(nodes)
            getattr(failures, kind)(cluster.leader())
        traffic.await_progress(nodes)
        traffic.check(cluster.leader())
