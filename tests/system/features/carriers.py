"""What takes messages from one station to the next: a link, or dead-lettering."""

from tests.support.waiting import wait_until
from tests.system.drawing import Registry, name_of
from tests.system.features.client import Client
from tests.system.features.queues import stream
from tests.system.features.routes import KEY, Default
from tests.system.site import Site
from tests.system.station import exactly

CARRIERS = Registry()


class Carrier:
    reads_exchange = False  # Then the station before it has no queue.
    takes_queue_policy = False
    owns_source = False  # Then the queue before it has no traits.
    same_vhost_share = 0
    keeps_signature = True
    makes_room = True  # It lets a full `drop-head` queue drop its head.

    def __init__(self, source, target):
        self.source, self.target = source, target
        self.stations = (source, target)
        self.flow = source.flow
        source.drain = target.feeder = self

    def fits(self):
        """Whether it can join its stations. If not, they are drawn again."""
        return True

    def shape(self, random):
        """Draw its own settings, once the stations have their places."""

    def expect_refusals(self):
        """The target may be full."""

    def start(self):
        pass


@CARRIERS.add(4)
class DeadLetters(Carrier):
    owns_source = True
    same_vhost_share = 1

    def __str__(self):
        return f"dead letters, {self.strategy}"

    def fits(self):
        return self.source.kind is not stream

    def shape(self, random):
        source, route = self.source, self.target.route
        self.strategy = "at-most-once"
        if source.is_quorum and random.random() < 0.8:
            self.strategy = "at-least-once"
            source.set(random, {"dead-letter-strategy": self.strategy})
        if overflow := random.choice([None, "drop-head", "reject-publish", "reject-publish-dlx"]):
            source.set(random, {"overflow": overflow})
        source.set(random, {"message-ttl": random.choice([0, 50])})
        source.arguments["x-dead-letter-exchange"] = route.exchange
        source.arguments["x-dead-letter-routing-key"] = route.key
        self.flow.promise.is_ordered = False

    def expect_refusals(self):
        if self.strategy == "at-most-once":
            self.flow.promise.kept.add("refused")
            self.flow.promise.counts_delivered_too = True


@CARRIERS.add(2)
class Moves(Carrier, Client):
    """An operator moves all that waits, over and over."""

    makes_room = False
    same_vhost_share = 1

    def __str__(self):
        return "moves"

    def fits(self):
        return self.source.kind is not stream and type(self.target.route) is Default

    def shape(self, random):
        Client.__init__(self, self.flow, self.source.site)

    def expect_refusals(self):
        self.flow.promise.is_ordered = False  # What finds no room is skipped.

    def work(self):
        path = ("queues", self.site.vhost, self.source.queue, "move")
        self.site.request("POST", *path, body={"all": True, "destination": self.target.queue})
        self.stopping.wait(0.3)


class Link(Carrier):
    """It is made by a user who has rights in its own virtual hosts only."""

    relay = None  # A condition may put one in front of the other broker.
    is_deaf = False  # Its source says nothing, so it cannot know that messages wait there.
    is_removed = False
    _last_move = None

    def __str__(self):
        return (
            f"{name_of(self)} {self.name[:8]!r}, {self.way}, prefetch {self.prefetch}, {self.tags}"
        )

    def shape(self, random):
        self.name = f"l{self.source.name}"
        self.user = f"maker{self.source.name[:3]}"
        self.prefetch = random.choice([1, 20, 1000, 1000])
        self.way = "within" if self.source.node is self.target.node else random.choice(self.ways)
        self.home = (self.source if self.way == "push" else self.target).site
        self.far = {"push": self.target.node, "pull": self.source.node}.get(self.way)
        self.tags = random.choice(["policymaker", "administrator"])
        # Another broker sees only a client, who needs the tag even as an administrator.
        if self.flow.traffic.signer and (self.tags == "policymaker" or self.way == "push"):
            self.tags += ",impersonator"
        self.maker = Site(self.home.broker, self.home.vhost, f"{self.user}:secret")

    def expect_refusals(self):
        if self.way == "push":
            self.flow.promise.is_ordered = False

    def uri(self, station):
        if station.node is self.far:
            return station.site.uri(f"{self.user}:secret", self.relay and self.relay.port)
        return station.site.seen_from(self.home)

    def local_sites(self):
        return [each.site for each in self.stations if each.node is not self.far]

    def start(self):
        for station in self.stations:
            station.site.add_user(self.user, tags=self.tags)
        self.define()
        wait_until(self.is_ready, 60, pause=0.1)

    def is_ready(self):
        """Until a link has bound its queue, an exchange has nobody to keep messages for."""
        site, exchange = self.source.site, self.source.route.exchange
        path = ("exchanges", site.vhost, exchange, "bindings", "source")
        is_bound = not self.reads_exchange or site.call("GET", *path)
        return is_bound and self.status()["state"] == "running"

    def define(self, **changes):
        """Put its parameter, with these keys changed."""
        status, answer = self.maker.put_parameter(
            self.component, self.name, **self.value() | changes
        )
        assert status < 300, answer

    def interrupt(self):
        """Its connection ends. Within one broker there is none, so nothing may be repeated."""
        self.flow.promise.interrupt(self.prefetch if self.far else 0)

    def has_backlog(self):
        if self.is_deaf or self.source.node.is_frozen:
            return False
        if self.source.is_stream:
            return self._has_stream_grown()
        if self.source.queue:
            # A paused queue gives its link nothing, and says so itself.
            queue = self.source.describe_queue()
            return bool(queue and queue["messages"] and queue["status"] != "paused")
        site = self.source.site
        queues = site.call("GET", "queues", site.vhost)
        return any(q["messages"] for q in queues if q["name"] not in self.flow.queue_names())

    def _has_stream_grown(self):
        """Since the link last moved. A link within the broker is no consumer that shows a lag."""
        forwarded, end = self.status().get("forwarded"), self.source.describe_queue()["next_offset"]
        if self._last_move is None or self._last_move[0] != forwarded:
            self._last_move = (forwarded, end)
        return end > self._last_move[1] + 3  # A few strays need not count as forwarded.


@CARRIERS.add(8)
class Shovel(Link):
    component, ways, same_vhost_share = "shovel", ("push", "pull"), 0.4

    def value(self):
        source, target = self.source, self.target
        value = {"src_uri": self.uri(source), "dest_uri": self.uri(target)}
        value |= {"src_prefetch_count": self.prefetch, "reconnect_delay": 1}
        if self.reads_exchange:
            value |= {"src_exchange": source.route.exchange}
            value |= {"src_exchange_key": source.route.binding_key}
        else:
            value |= {"src_queue": source.queue, "src_predeclared": True}
        if source.is_stream:
            value |= {"src_consumer_args": {"x-stream-offset": "first"}}
        if not target.route.exchange:
            return value | {"dest_queue": target.queue, "dest_predeclared": True}
        # Where it can, a message keeps its key, so that strays reach the next exchange.
        key = {} if source.route.key == KEY else {"dest_exchange_key": KEY}
        return value | {"dest_exchange": target.route.exchange} | key

    def status(self):
        return {"state": "missing"} | self.home.shovels().get(self.name, {})

    def edit(self):
        self.define(reconnect_delay=2, dest_add_forward_headers=True)

    def restart(self):
        self.home.call("DELETE", "shovels", "vhost", self.home.vhost, self.name, "restart")


@CARRIERS.add(3)
class ShovelFromExchange(Shovel):
    reads_exchange = True

    def fits(self):
        return self.source.route.is_plain


class Federation(Link):
    component, ways = "federation-upstream", ("pull",)

    def shape(self, random):
        super().shape(random)
        self.keeps_signature = random.random() < 0.5

    def value(self):
        value = {"uri": self.uri(self.source), "prefetch_count": self.prefetch, "max_hops": 3}
        value |= {"reconnect_delay": 1, "trust_user_id": self.keeps_signature}
        return value | self.upstream_name()

    def define(self, **changes):
        super().define(**changes)
        self.set_policy()

    def set_policy(self):
        definition = {"federation-upstream": self.name}
        self.maker.set_policy(self.name, self.pattern, definition, to=self.applies_to)

    def status(self):
        for link in self.home.links():
            if link["upstream"] == self.name:
                return link | {"state": link["status"], "reason": link.get("error")}
        return {"state": "missing"}

    def edit(self):
        self.define(reconnect_delay=2)

    def restart(self):
        if "id" in (link := self.status()):
            path = ("federation-links", "vhost", self.home.vhost, link["id"], link["node"])
            self.home.call("DELETE", *path, "restart")


@CARRIERS.add(3)
class FederatedExchange(Federation):
    reads_exchange, applies_to = True, "exchanges"
    pattern = property(lambda self: exactly(self.target.route.exchange))

    def fits(self):
        source, target = self.source.route, self.target.route
        return source.is_plain and source.type == target.type

    def upstream_name(self):
        return {"exchange": self.source.route.exchange}


@CARRIERS.add(3)
class FederatedQueue(Federation):
    takes_queue_policy, applies_to = True, "queues"
    pattern = property(lambda self: exactly(self.target.queue))

    def fits(self):
        source, target = self.source, self.target
        is_last = target.drain is None  # It moves messages only for a consumer.
        return (
            is_last and type(target.route) is Default and stream not in (source.kind, target.kind)
        )

    def upstream_name(self):
        return {"queue": self.source.queue}

    def has_backlog(self):
        return not self.flow.is_touched and super().has_backlog()
