"""A flow: one publisher, a chain of stations joined by carriers, and a consumer at each end.

It has virtual hosts of its own, so whatever they count as dropped is its own.
"""

from collections import Counter

from tests.system.drawing import ODD_ENDINGS, name_of
from tests.system.features.carriers import CARRIERS, Link
from tests.system.features.client import Client
from tests.system.features.consumers import Consumer
from tests.system.features.dropped import SetAside
from tests.system.features.publishers import PUBLISHERS
from tests.system.features.queues import QUEUES, TRAITS, trimming
from tests.system.features.routes import ROUTES
from tests.system.features.scheduling import GroupConsumer
from tests.system.features.stomp import StompConsumer, WebStompConsumer, can_name
from tests.system.features.web_amqp import WebConsumer
from tests.system.promise import Promise
from tests.system.site import Site
from tests.system.station import Station
from tests.system.traffic import Traffic

# An ack is on disk within 200 ms on an idle machine. A crash may repeat what is newer than this.
ACK_SECONDS = 3
CONSUMERS = (Consumer, StompConsumer, WebStompConsumer, WebConsumer)


class Flow:
    def __init__(self, number, random, nodes):
        self.number = number
        self.ending = random.choice(ODD_ENDINGS) if random.random() < 0.3 else ""
        self.traffic = Traffic(random, nodes[0].message_limit)
        self.promise = Promise()
        self.set_aside = SetAside(self)
        self.rejects_every = self.fails_every = 0
        self.is_touched = False  # By a condition that may stop it.
        self.has_stalled = False
        length = random.choices([0, 1, 2], [2, 5, 2])[0]
        while not self._draw_chain(random, [CARRIERS.draw(random) for _ in range(length)]):
            pass
        self.links = [each for each in self.carriers if isinstance(each, Link)]
        self._place(random, nodes)
        self._shape(random)
        self._draw_clients(random)

    def __str__(self):
        lines = [f"flow {self.number}{self.ending[:20]}: {name_of(self.publisher)}, {self.traffic}"]
        for station in self.stations:
            consumer = f"{name_of(self.consumer)}, prefetch {self.consumer.prefetch}"
            lines += [str(station), str(station.drain or consumer)]
        return "\n    -> ".join(lines)

    def _draw_chain(self, random, carriers):
        """The stations are drawn to fit the carriers, or choosy carriers would be rare."""
        for _ in range(300):
            self.stations = []
            for index, drain in enumerate([*carriers, None]):
                kind = None if drain and drain.reads_exchange else QUEUES.draw(random)
                name = f"{self.number}-{index}{self.ending}"
                self.stations.append(Station(self, name, ROUTES.draw(random), kind))
            ends = zip(carriers, self.stations, self.stations[1:], strict=False)
            self.carriers = [kind(source, target) for kind, source, target in ends]
            if all(carrier.fits() for carrier in self.carriers):
                return True
        return False

    def _place(self, random, nodes):
        self.sites = []
        for station in self.stations:
            if not station.feeder or random.random() >= station.feeder.same_vhost_share:
                self.sites.append(Site(random.choice(nodes), f"v{station.name[:30]}"))
            station.site = self.sites[-1]
        self.nodes = {site.broker for site in self.sites}

    def _shape(self, random):
        for station in self.stations:
            station.route.shape(self)
            if station.kind:
                station.kind(station)
        for carrier in self.carriers:
            carrier.shape(random)
        for station in self.stations:
            if station.queue and not (station.drain and station.drain.owns_source):
                for _ in range(random.choice([0, 0, 1, 2])):
                    trait = trimming if station.is_stream else TRAITS.draw(random)
                    if trait not in station.traits and trait(station, random):
                        station.traits.append(trait)

    def _draw_clients(self, random):
        def consumer(station, queue):
            kind = random.choices(CONSUMERS, [3, 1, 1, 1])[0] if can_name(self) else Consumer
            if queue == station.queue and "group-by" in station.settings:
                kind = GroupConsumer
            return kind(self, station, queue, random.choice([1, 10, 200]))

        self.publisher = PUBLISHERS.draw(random, lambda kind: kind.fits(self))(self)
        self.consumer = consumer(self.stations[-1], self.stations[-1].queue)
        self.undertakers = {
            each: consumer(each, each.dead_letter_queue)
            for each in self.stations
            if each.dead_letter_queue
        }
        self.twins = {
            each: consumer(each, each.route.twin) for each in self.stations if each.route.twin
        }
        self.consumers = [self.consumer, *self.undertakers.values(), *self.twins.values()]
        movers = [each for each in self.carriers if isinstance(each, Client)]
        self.clients = [self.publisher, *self.consumers, *movers]

    def declare(self):
        for site in self.sites:
            site.open()
        for station in self.stations:
            station.declare()
        for carrier in reversed(self.carriers):
            carrier.start()

    def queue_names(self):
        return {each.queue for each in [*self.stations, *self.consumers]}

    def delivered(self):
        return sum(len(consumer.deliveries) for consumer in self.consumers)

    def dropped(self):
        vhosts = [site.call("GET", "vhosts", site.vhost) for site in self.sites]
        return sum((Counter(vhost["dropped"]) for vhost in vhosts), Counter())

    def expect_refusals(self, station):
        self.promise.may_refuse = True
        if station.feeder:
            station.feeder.expect_refusals()

    def expect_reconnections(self):
        """Returns how many messages each of those who connect again may have held."""
        windows = [each.prefetch for each in self.consumers]
        windows += [link.prefetch for link in self.links if link.far]
        self.promise.interrupt(sum(windows))
        return windows

    def expect_restart(self, stopped_at, was_clean):
        """Call it once the node is back."""
        promise, windows = self.promise, self.expect_reconnections()
        if not was_clean:
            deliveries = list(self.consumer.deliveries)
            settled = {each.number for each in deliveries if each.time < stopped_at - ACK_SECONDS}
            promise.repeats += (len(self.traffic.messages) - len(settled)) * len(windows)
        promise.counts_survived = False
        promise.may_vanish |= not self.traffic.is_persistent
