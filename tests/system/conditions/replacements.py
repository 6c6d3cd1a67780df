"""What is replaced, renamed or restarted under something that must remember it."""

import contextlib
import signal

from tests.links.sites import numbers
from tests.support.raw import RawClient
from tests.system.conditions.condition import CONDITIONS, AtLink, AtNode
from tests.system.conditions.machine import Kill
from tests.system.drawing import ODD_ENDINGS
from tests.system.patience import lasting
from tests.system.site import Site


@CONDITIONS.add()
class RestartWithHistory(Kill):
    """An exchange has had its recent history since before the first condition."""

    def __init__(self, world, target, random):
        super().__init__(world, target, random)
        self.how = random.choice([signal.SIGKILL, signal.SIGTERM])
        self.length, size = random.choice([1, 20]), random.choice([0, 50_000])
        self.bodies = [each.ljust(size) for each in numbers(random.choice([5, 50]))]
        self.site = Site(target, "history")

    def prepare(self):
        with self.site as site:
            length = {"x-recent-history-length": self.length}
            site.amqp.exchange_declare("news", "x-recent-history", durable=True, arguments=length)
            site.fill("", self.bodies, "news")

    def faults(self):
        with self.site as site:
            site.declare("late")
            site.amqp.queue_bind("late", "news")
            replayed = site.drain("late")
        if replayed != self.bodies[-self.length :]:
            got = [each[:2] for each in replayed]
            yield f"Balance: the last {self.length} of {len(self.bodies)} were replayed as {got}"
        site.call("DELETE", "vhosts", site.vhost)


@CONDITIONS.add(2)
class DeclaredAgainInTransaction(AtNode):
    """Two of a transaction's three queues are replaced, and one of those is bound again. The
    commit comes once the other conditions have ended.
    """

    depth = -1  # Its messages are published before any alarm could block them.

    def __init__(self, world, target, random):
        super().__init__(world, target, random)
        self.count = random.choice([2, 4000])  # So many are committed in stages.
        self.detail = f"({self.count})"
        self.site = Site(target, "transaction")
        self.answer = None

    def begin(self):
        with self.site as site:
            site.declare("kept", "bound", "unbound")
            for queue in ("kept", "bound", "unbound"):
                site.amqp.queue_bind(queue, "amq.fanout")
            self.client = self.world.cleanup.enter_context(RawClient(site.uri(), 60)).login()
            self.client.call("tx.select")
            for body in numbers(self.count):
                self.client.publish("", body, "amq.fanout", delivery_mode=2)
            for queue in ("bound", "unbound"):
                self.client.call("queue.delete", queue=queue)
                site.declare(queue)
            site.amqp.queue_bind("bound", "amq.fanout")

    def recover(self):
        # Another condition may have cut the connection, even in mid-frame.
        with self.client, contextlib.suppress(EOFError, ConnectionError, AssertionError):
            self.client.send("tx.commit")
            self.answer = self.client.receive().name

    def _miscounts(self):
        queues = self.site.call("GET", "queues", self.site.vhost)
        counts = {queue["name"]: queue["messages"] for queue in queues}
        whole = {"kept": self.count, "bound": self.count, "unbound": 0}
        was_cut = self.answer in (None, "connection.close")
        if counts != whole and not (was_cut and counts == dict.fromkeys(whole, 0)):
            yield f"Balance: {self} was answered with {self.answer}, and left {counts}"

    def faults(self):
        yield from lasting(self._miscounts)
        self.site.call("DELETE", "vhosts", self.site.vhost)


@CONDITIONS.add(10)
class SourceStreamReplaced(AtLink):
    """What the shovel had not read goes with the old stream. It must miss nothing of the new."""

    depth = 1  # So that it may find its link at a standstill.

    @staticmethod
    def targets(world):
        firsts = [link for link in world.links if link.source.is_stream and not link.source.feeder]
        return [link for link in firsts if not link.source.traits]  # A limit would excuse a loss.

    def begin(self):
        source, promise = self.target.source, self.flow.promise
        self.target.interrupt()
        promise.spare |= {"deleted", "unroutable"}
        promise.counts_delivered_too = True
        source.site.call("DELETE", "queues", source.site.vhost, source.queue)
        source.declare()
        promise.diverted |= set(range(len(self.flow.traffic.messages)))


@CONDITIONS.add(3)
class BrokerRenamed(AtLink):
    """A link's own queue is named after its broker. It must stay with the one that it has."""

    @staticmethod
    def targets(world):
        return [link for link in world.links if link.reads_exchange]

    def begin(self):
        link = self.target
        name = f"{link.home.broker.name} renamed{self.random.choice(ODD_ENDINGS)}"
        link.home.call("PUT", "cluster-name", body={"name": name})
        link.interrupt()
        link.restart()

    end = begin

    def faults(self):
        site = self.target.source.site
        links = [each for each in self.flow.links if each.source.site is site]
        queues = {queue["name"] for queue in site.call("GET", "queues", site.vhost)}
        if len(own := queues - self.flow.queue_names()) != sum(it.reads_exchange for it in links):
            yield f"Bounds: after {self}, the links' own queues are {own}"
