"""Destinations that are full, gone or silent."""

import time

from tests.links.relay import Relay
from tests.support.waiting import wait_until
from tests.system.conditions.condition import CONDITIONS, AtLink, AtStation, Unbinding
from tests.system.features.carriers import FederatedQueue, Link, Shovel
from tests.system.station import exactly


@CONDITIONS.add(7)
class FullDestination(AtStation):
    builds_backlog = True

    @staticmethod
    def targets(world):
        fed = [each for each in world.stations if each.feeder and each.queue]
        fitting = [each for each in fed if not each.is_stream and "overflow" not in each.settings]
        # Half of a fanout is the harder case, and the rarer.
        return fitting + 3 * [each for each in fitting if each.route.twin]

    def begin(self):
        self.flow.expect_refusals(self.target)
        if self.target.drain is None:
            self.flow.consumer.is_away = True
            self.flow.promise.is_ordered &= not self.target.is_quorum
        # An operator policy leaves the queue's own policy in force.
        limit = {"max-length": self.random.choice([0, 3]), "overflow": "reject-publish"}
        pattern = exactly(self.target.queue)
        self.target.site.set_policy("full", pattern, limit, to="queues", kind="operator-policies")

    def end(self):
        self.target.site.call("DELETE", "operator-policies", self.target.site.vhost, "full")
        self.flow.consumer.is_away = False


@CONDITIONS.add(7)
class FullSiblings(AtStation):
    """More queues are bound beside the station's own. They take nothing, and go one by one."""

    builds_backlog = True

    @staticmethod
    def targets(world):
        fed = [each for each in world.stations if each.feeder and each.queue]
        gone = [each.target for each in world.conditions if isinstance(each, ExchangeGone)]
        return [s for s in fed if (s.route.is_plain or s.route.twin) and s not in gone]

    def __init__(self, world, target, random):
        super().__init__(world, target, random)
        self.names = [f"full{n}-{target.name}" for n in range(random.choice([1, 3]))]
        self.detail = f"({len(self.names)})"

    def begin(self):
        station, route = self.target, self.target.route
        self.flow.promise.may_refuse = True
        self.flow.promise.spare.add("deleted")  # The copies that were kept for them.
        if isinstance(station.feeder, Link):
            station.feeder.expect_refusals()
        for name in self.names:
            station.declare_queue(name, {"x-max-length": 0, "x-overflow": "reject-publish"})
            station.bind(route.exchange, name, route.binding_key, route.binding_arguments)

    def end(self):
        for name in self.names:
            self.target.site.call("DELETE", "queues", self.target.site.vhost, name)
            time.sleep(0.2)  # So that the feeder tries again in between.


@CONDITIONS.add(3)
class SourceDeclaredAgain(Unbinding):
    depth = 1  # So that it may find its link at a standstill.

    @staticmethod
    def targets(world):
        firsts = [link for link in world.links if not link.source.feeder]
        return [link for link in firsts if not link.source.is_stream]

    def begin(self):
        super().begin()
        source, promise = self.target.source, self.flow.promise
        if source.queue:
            promise.losses |= {"deleted", "unroutable"}
            promise.counts_delivered_too = True
            source.site.call("DELETE", "queues", source.site.vhost, source.queue)
        else:
            source.site.call("DELETE", "exchanges", source.site.vhost, source.route.exchange)
        source.declare()
        if source.route.twin:
            promise.diverted |= set(range(len(self.flow.traffic.messages))) - self.passed

    def stopped_flows(self):
        return [self.flow] if self.target.reads_exchange else []


class ShovelsDestination(AtStation):
    builds_backlog = True

    def expect_returns(self):
        # The other broker closes the channel or returns some of the messages in flight.
        self.target.feeder.interrupt()
        self.target.feeder.expect_refusals()

    def end(self):
        self.target.declare()


@CONDITIONS.add(4)
class ExchangeGone(ShovelsDestination):
    @staticmethod
    def targets(world):
        stations = [link.target for link in world.links if isinstance(link, Shovel)]
        return [each for each in stations if each.queue and each.route.is_plain]

    def begin(self):
        self.expect_returns()
        site = self.target.site
        site.call("DELETE", "exchanges", site.vhost, self.target.route.exchange)
        if self.random.random() < 0.5:
            self.detail = "and declared again, with no bindings"
            self.target.declare_exchange(self.target.route.exchange, self.target.route.type)


@CONDITIONS.add(2)
class QueueGone(ShovelsDestination):
    @staticmethod
    def targets(world):
        stations = [link.target for link in world.links if isinstance(link, Shovel)]
        # A new stream starts its offsets again, which its readers would have to be told.
        fitting = [each for each in stations if each.queue and not each.is_stream]
        # A federated queue would declare it in its own image meanwhile, as in RabbitMQ.
        fitting = [each for each in fitting if not isinstance(each.drain, FederatedQueue)]
        return [each for each in fitting if each.route.is_plain or not each.route.exchange]

    def begin(self):
        self.expect_returns()
        if isinstance(self.target.drain, Shovel):
            self.target.drain.interrupt()
        self.flow.promise.losses.add("deleted")
        self.flow.promise.counts_delivered_too = True
        self.target.site.call("DELETE", "queues", self.target.site.vhost, self.target.queue)


@CONDITIONS.add(3)
class NetworkDown(AtLink):
    builds_backlog = True

    @staticmethod
    def targets(world):
        return [link for link in world.links if link.far]

    def stopped_flows(self):
        return [self.flow]

    def prepare(self):
        link = self.target
        link.relay = link.relay or self.world.cleanup.enter_context(Relay(link.far.port))

    def begin(self):
        self.target.interrupt()
        self.target.relay.is_down = True

    def end(self):
        self.target.relay.is_down = False


@CONDITIONS.add(3)
class SilentNeighbour(NetworkDown):
    def begin(self):
        self.target.interrupt()
        self.target.is_deaf = self.target.way == "pull"
        self.target.relay.is_mute = True

    def end(self):
        # The relay has thrown bytes away, so its connections cannot go on.
        relay = self.target.relay
        relay.is_down = True
        wait_until(lambda: not relay.connections, 60)
        relay.is_down = relay.is_mute = relay.drops_confirms = self.target.is_deaf = False


@CONDITIONS.add(5)
class NeverConfirms(SilentNeighbour):
    """Its heartbeats still come."""

    @staticmethod
    def targets(world):
        return [link for link in world.links if link.way == "push"]

    def begin(self):
        self.target.interrupt()
        self.target.relay.drops_confirms = True
