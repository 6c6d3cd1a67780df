"""Several connections and an operator in a virtual host of their own, and the balance.

The balance: every confirmed message is waiting, held, acknowledged, or counted as dropped for a
reason that its queue allows, and what must be set aside is there after any crash. No message
here is ever in two queues, so counts can be added up.
"""

import contextlib
import re
from collections import Counter, deque

from leveret.broker.access.principal import Permission
from leveret.broker.operations import browsing, moves
from leveret.broker.operations.dropped import Dropped, purge_and_keep
from leveret.broker.state.policies import Policy
from leveret.protocol.errors import AmqpError
from leveret.protocol.properties import header_to_python
from leveret.storage.errors import StorageError
from tests.crash.loop import Crash
from tests.support.topology import dead_letters_to

VHOST = "yard"

_QUEUES = {
    "dead": {},
    "ruled": {"x-max-priority": 1},  # By a policy that keeps changing.
    "small": {"x-max-length": 2, "x-overflow": "reject-publish"},
    "quorum": {"x-queue-type": "quorum"},
    # Its dead letters go through a delayed exchange of the same name.
    "jobs": {"x-message-ttl": 50, "x-dead-letter-exchange": "jobs"},
    # What "out" is bound to keeps changing: a full queue, this one itself, or nothing.
    "careful": {
        "x-queue-type": "quorum",
        "x-message-ttl": 50,
        "x-overflow": "reject-publish",
        "x-dead-letter-exchange": "amq.direct",
        "x-dead-letter-routing-key": "out",
        "x-dead-letter-strategy": "at-least-once",
    },
}
_AUTO = {
    "durable": True,
    "auto_delete": True,
    "arguments": dead_letters_to("dead") | {"x-max-length": 1},
}
_KEEPING = {"x-keep-dropped": 10**9}
_WAYS_OUT = ["small", "careful", "dead"]
_BINDINGS = [("later", "small", "small"), ("later", "ruled", "ruled"), ("jobs", "dead", "jobs")]
_BINDINGS += [("amq.topic", "dead", "#")]
_SAFE_POLICIES = [
    {"dead-letter-exchange": "", "dead-letter-routing-key": "dead"},
    {"dead-letter-exchange": "amq.topic"},
]
_LOSSY_POLICIES = [{"dead-letter-exchange": "missing"}, {"expires": 10**9}]
_LIMITS = [{}, {"max-length": 1}, {"max-length-bytes": 500}, {"message-ttl": 50}]


class Peer:
    """One connection, which publishes with confirms or consumes."""

    def __init__(self, yard):
        self.yard = yard
        self.unconfirmed = deque()
        self.confirmed = 0
        self.unacked = {}  # Bodies, by delivery tag.
        self.subscribed = set()
        self.client = yard.machine.connect(self.on_event, VHOST)
        self.client.call("confirm.select")
        self.client.call("basic.qos", prefetch_count=yard.random.choice([0, 1, 3]))
        yard.clients.append(self.client)

    def on_event(self, method):
        yard = self.yard
        if method.name in ("basic.ack", "basic.nack"):
            for _ in range(method.delivery_tag - self.confirmed):
                body, persistent = self.unconfirmed.popleft()
                yard.nacks += method.name == "basic.nack"
                if persistent and method.name == "basic.ack" and body not in yard.acked:
                    yard.owed.add(body)
            self.confirmed = method.delivery_tag
        elif method.name in ("basic.deliver", "basic.get-ok"):
            deaths = (method.headers or {}).get("x-death")
            deaths = sum(each.value["count"].value for each in deaths.value) if deaths else 0
            yard.check_flag(method.body, deaths, method.redelivered)
            yard.delivered.add((method.body, deaths))
            self.unacked[method.delivery_tag] = method.body
        elif method.name == "basic.cancel":
            self.subscribed.discard(method.consumer_tag)
        elif method.name == "connection.close" and method.reply_code != 320:
            assert re.search("Input/output error|disk failed", method.reply_text), method
            raise Crash


class Yard:
    """In a `lossy` one, the operator and the consumers also ask for messages to be dropped.

    If it `keeps` them all, a dropped message may be missing only if it has had to give way.
    """

    def __init__(self, random, seen):
        self.random = random
        self.seen = seen
        self.lossy = random.random() < 0.4
        self.keeps = random.random() < 0.6
        self.owed = set()  # Confirmed and persistent, and not acknowledged.
        self.delivered = set()  # Bodies, each with how often it had died by then.
        self.serial = 0
        self.inherited = 0
        self.begin(None)

    def begin(self, machine):
        self.machine = machine
        self.dropped_in_life = self.gone_for_good = self.given_way = 0
        self.clients = []
        self.acked = set()
        self.entered = self.inherited
        self.acks = self.nacks = 0

    def open(self):
        admin = self.machine.admin
        with self.machine.node.turns:
            admin.put_vhost(VHOST)
            admin.set_permission(VHOST, "guest", Permission(".*", ".*", ".*"))
            if not admin.policies(VHOST, False):
                self.set_policy(_SAFE_POLICIES)
        self.publishers = [Peer(self), Peer(self)]
        self.consumers = [Peer(self), Peer(self)]
        self.operator = Peer(self)
        for name, kind in (("later", "direct"), ("jobs", "fanout")):
            declare = {"type": "x-delayed-message", "arguments": {"x-delayed-type": kind}}
            self.operator.client.send(
                "exchange.declare", exchange=name, durable=True, nowait=True, **declare
            )
        self.declare()

    def declare(self):
        client = self.operator.client
        for name, arguments in _QUEUES.items():
            arguments = arguments | _KEEPING if self.keeps else arguments
            client.send("queue.declare", queue=name, durable=True, arguments=arguments, nowait=True)
        for exchange, queue, key in _BINDINGS:
            client.send("queue.bind", queue=queue, exchange=exchange, routing_key=key, nowait=True)
        client.call("queue.declare", queue="auto", **_AUTO)

    def actions(self):
        safe = {
            self.publish: 8,
            self.get: 3,
            self.subscribe: 1,
            self.answer: 5,
            self.poison: 0.1,
            self.reconnect: 0.3,
            self.change_policy: 1,
            self.change_way_out: 1,
            self.end_auto_delete: 0.4,
            self.move: 1,
            self.replay: 1,
            self.release: 0.7,
            self.put_back: 0.7,
            self.audit: 1,
        }
        final = {} if self.keeps else {self.delete: 0.3, self.cancel: 0.2}
        return safe | ({self.purge: 0.4, self.purge_and_keep: 0.2} | final if self.lossy else {})

    # Clients

    def publish(self, key=None):
        random = self.random
        peer = random.choice(self.publishers)
        exchange, key = (
            ("", key)
            if key
            else random.choice(
                [*(("", name) for name in _QUEUES), ("later", "small"), ("later", "ruled")]
            )
        )
        for _ in range(random.choice([1, 1, 4])):
            self.serial += 1
            body = b"%d:" % self.serial + b"." * random.choice([0, 200])
            persistent = random.random() < 0.9
            headers = {"x-delay": random.choice([10, 300])} if exchange or key == "jobs" else {}
            properties = {"delivery_mode": 1 + persistent, "priority": random.randrange(2)}
            peer.client.publish(key, body, exchange, headers=headers, **properties)
            peer.unconfirmed.append((body, persistent))
            self.entered += 1

    def get(self):
        self.random.choice(self.consumers).client.get(self.some_queue(), no_ack=False)

    def some_queue(self):
        return self.random.choice(list(_QUEUES))

    def subscribe(self):
        peer, queue = self.random.choice(self.consumers), self.some_queue()
        if queue in peer.subscribed:
            peer.subscribed.remove(queue)
            peer.client.call("basic.cancel", consumer_tag=queue)
        else:
            peer.subscribed.add(queue)
            peer.client.call("basic.consume", queue=queue, consumer_tag=queue)

    def answer(self):
        peer = self.random.choice(self.consumers)
        if not peer.unacked:
            return
        tag = self.random.choice(list(peer.unacked))
        body, chance = peer.unacked.pop(tag), self.random.random()
        if chance < 0.5:
            self.acks += 1
            self.acked.add(body)
            self.owed.discard(body)
            peer.client.send("basic.ack", delivery_tag=tag)
        else:
            peer.client.send(
                "basic.reject", delivery_tag=tag, requeue=chance < 0.8 or not self.lossy
            )

    def poison(self):
        client = self.operator.client
        for _ in range(22):
            if delivery := client.get("quorum", no_ack=False):
                client.send("basic.reject", delivery_tag=delivery.delivery_tag, requeue=True)

    def reconnect(self):
        peer = self.consumers.pop(0)
        peer.client.call("basic.qos")
        peer.client.close()
        self.consumers.append(Peer(self))

    def end_auto_delete(self):
        self.publish("auto")
        self.machine.loop.run_for(self.random.choice([0, 0, 0.01]))
        self.operator.client.send("basic.consume", queue="auto", consumer_tag="a", nowait=True)
        self.operator.client.send("basic.cancel", consumer_tag="a", nowait=True)
        self.declare()
        self.seen.add("auto-delete")

    # The operator, whose requests go on while the clients do

    def change_policy(self):
        with self.machine.node.turns:
            self.set_policy(_SAFE_POLICIES + _LOSSY_POLICIES * self.lossy)

    def set_policy(self, ways):
        definition = self.random.choice(ways) | self.random.choice(_LIMITS)
        self.machine.admin.set_policy(VHOST, Policy("p", "^ruled$", "queues", 0, definition))

    def change_way_out(self):
        client, binding = self.operator.client, {"exchange": "amq.direct", "routing_key": "out"}
        exchange = self.machine.node.vhosts[VHOST].exchanges["amq.direct"]
        for bound in list(exchange.bindings.values()):
            client.call("queue.unbind", queue=bound.destination.name, **binding)
        if queue := self.random.choice([*_WAYS_OUT, None]):
            client.call("queue.bind", queue=queue, **binding)

    def request(self, name, operation, *arguments):
        async def ask():
            with contextlib.suppress(AmqpError, StorageError):
                operations = self.machine.operations(VHOST)
                outcome = await self.machine.request(operation(operations, *arguments))
                self.seen.update(
                    [name] * bool(outcome.done), [f"{name} skipped"] * len(outcome.skipped)
                )

        self.machine.loop.spawn(ask())

    def move(self):
        self.request("move", moves.move, self.some_queue(), self.some_queue(), None, lambda: "")

    def replay(self):
        self.request("replay", moves.replay, "dead", None, lambda: "")

    def release(self):
        self.request("release", moves.release_delayed, "later", None, lambda: "")

    def put_back(self):
        async def put_back(operations, source):
            return await Dropped(operations, *source[:2]).put_back(None, None, lambda: "")

        if sources := list(self.machine.node.vhosts[VHOST].router.dropped.by_source):
            self.request("put back", put_back, self.random.choice(sources))

    def purge_and_keep(self):
        with self.machine.node.turns, contextlib.suppress(AmqpError):
            purge_and_keep(self.machine.operations(VHOST), self.some_queue())

    def cancel(self):
        self.request("cancel", moves.cancel_delayed, "later", None)

    def purge(self):
        self.operator.client.call("queue.purge", queue=self.some_queue())

    def delete(self):
        self.operator.client.call("queue.delete", queue=self.some_queue())
        self.declare()
        for peer in self.consumers:
            peer.client.call("basic.qos")  # By now it has heard of any cancel.

    # The checks

    def check_flag(self, body, deaths, redelivered):
        assert redelivered or (body, deaths) not in self.delivered, f"not flagged: {body[:8]}"

    def drops(self, machine):
        """How many it has counted, but for refused publishes. Each must have been asked for."""
        vhost = machine.node.vhosts.get(VHOST)
        if vhost is None:
            return 0
        for name, queue in vhost.queues.items():
            assert queue.losses.dropped.keys() <= self.allowed(name), (
                f"balance: {name} dropped {queue.losses.dropped}"
            )
        totals = Counter(vhost.router.queue_losses.dropped)
        totals.update(vhost.router.exchange_losses.dropped)
        # A publish is unroutable while its queue is gone, and a lossy yard has the other reasons.
        assert self.lossy or totals.keys() <= {"deleted", "unroutable", "refused"}, (
            f"balance: {totals}"
        )
        later = vhost.exchanges.get("later")
        assert self.lossy or not (later and later.losses.dropped), "balance: a delay was dropped"
        self.seen.update(f"dropped as {reason}" for reason in totals)
        # Beside publishes, only a deleted queue's last dead letters may be refused.
        nacked = self.nacks if machine is self.machine else 0
        return totals.total() - min(nacked if self.lossy else totals["refused"], totals["refused"])

    def allowed(self, queue):
        always = {"refused"} if queue == "small" else set()
        if not self.lossy:
            return always
        by_policy = {"maxlen", "expired", "unroutable"} if queue == "ruled" else set()
        # Only an at-most-once dead letter may be lost while the queue that it is for is gone.
        dead_lettering = {"jobs": {"unroutable"}, "auto": {"unroutable"}, "careful": set()}
        return always | by_policy | dead_lettering.get(queue, {"rejected"}) | {"purged"}

    def audit(self):
        """The counts must add up exactly, at a moment when the broker has answered everything."""
        self.machine.loop.run_until(lambda: not any(peer.unconfirmed for peer in self.publishers))
        self.machine.loop.run_for(0)
        for peer in self.consumers:
            peer.client.call("basic.qos")
        vhost = self.machine.node.vhosts[VHOST]
        outboxes = [
            queue.removals.outbox for queue in vhost.queues.values() if queue.removals.outbox
        ]
        present = sum(queue.depth.count for queue in vhost.queues.values())
        present += sum(
            each.on_its_way.count + each.kept.count - _to_be_set_aside(each)
            for each in {*outboxes, *vhost._orphans.values()}
        )
        present += sum(vhost.exchanges[name].delays.total() for name in ("later", "jobs"))
        present += self.unacked(vhost)
        dropped = self.drops(self.machine)
        entered = self.entered + self.machine.node.registry.dropped_room.ended["put_back"]
        assert entered == present + self.acks + self.nacks + dropped, (
            f"balance: {entered} came, and {present} are there, {self.acks} acknowledged, "
            f"{self.nacks} nacked and {dropped} dropped"
        )
        self.seen.update(["kept"] * any(each.kept.count for each in outboxes))

    def unacked(self, vhost):
        return sum(
            channel.deliveries.unacked.count
            for session in self.machine.sessions.all
            if session.vhost is vhost
            for channel in session.channels.values()
        )

    def end(self):
        """Before the broker is released, which makes its channels forget their deliveries."""
        if vhost := self.machine.node.vhosts.get(VHOST):
            # A deleted queue's deliveries are counted when they come back, or end with the process.
            of_deleted = self.unacked(vhost) - sum(queue.unacked for queue in vhost.queues.values())
            self.dropped_in_life = self.drops(self.machine) + of_deleted
            # The auto-delete queue takes its messages with it, and a publish may find it gone.
            self.gone_for_good = of_deleted + vhost.router.queue_losses.dropped.get("deleted", 0)
            self.gone_for_good += vhost.router.tallies["amqp091"].traffic.drop_unroutable
        self.given_way = _given_way(self.machine)

    def check_restart(self, inspector):
        """`inspector` has started from what this life left, and has come to rest."""
        waiting, aside = inspector.ask(self._list(inspector))
        found = Counter(waiting + aside)
        self.seen.update(["set aside"] * bool(aside))
        assert max(found.values(), default=1) == 1, f"there twice: {found.most_common(1)}"
        dropped = at_the_start = self.drops(inspector)
        dropped += self.dropped_in_life
        missing = self.owed - found.keys()
        dropped = self.gone_for_good if self.keeps else dropped
        dropped += self.given_way + _given_way(inspector)
        assert len(missing) <= dropped, f"balance: {dropped} dropped, but these are gone: {missing}"
        self.owed -= missing
        self.inherited = len(waiting) + at_the_start

    async def _list(self, machine):
        if VHOST not in machine.node.vhosts:
            return [], []
        operations = machine.operations(VHOST)
        lanes = [
            lanes_of(operations, name)
            for name in operations.vhost.queues
            for lanes_of in (browsing.ready_lanes, browsing.kept_lanes)
        ]
        lanes += [x.delays.lanes() for x in operations.vhost.exchanges.values() if x.delays]
        places = list(map(browsing.pages_of, lanes))
        bodies = []
        for pages in places:
            async for _, entries in pages:
                for entry in entries:
                    message = entry.loaded()
                    deaths = header_to_python(message.header).get("headers", {}).get("x-death", [])
                    flagged = entry.redelivered or message.redelivered
                    self.check_flag(message.body, sum(each["count"] for each in deaths), flagged)
                    bodies.append(message.body)
        piles = browsing.pages_of([pile.lane for pile in operations.vhost.router.dropped.piles()])
        return bodies, [entry.loaded().body async for _, entries in piles for entry in entries]


def _given_way(machine):
    return machine.node.registry.dropped_room.ended["no_room"]


def _to_be_set_aside(outbox):
    """These have been counted as dropped already."""
    return sum(
        each.lane.count for each in outbox._handovers if each.forwarding.cause == "set-aside"
    )
