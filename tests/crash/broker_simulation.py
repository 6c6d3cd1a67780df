"""Random AMQP traffic on the real broker, with crashes. `Promises` says what must hold.

Meanwhile a `Yard` of other connections and an operator moves messages about, and keeps a balance.

After each crash, a second broker starts from a copy of the disk and is drained, so that the first
can go on with its backlog.
"""

import contextlib
import dataclasses
import re
from collections import defaultdict, deque
from random import Random

from leveret.broker.core.settings import Settings
from leveret.storage.errors import StorageError
from tests.crash import faults
from tests.crash.balance import Yard
from tests.crash.disk import PLENTY, SimulatedDisk
from tests.crash.loop import Crash
from tests.crash.machine import Machine
from tests.crash.promises import DEAD, Promises
from tests.support.topology import dead_letters_to

LIVES = 4
PUBLISHING, CONSUMING, TRANSACTING = 1, 2, 3

_BURY = dead_letters_to(DEAD)
QUEUES = {
    DEAD: {},
    "plain": {},
    "left": {},
    "right": {},
    "ranked": {"x-max-priority": 2},
    "work": _BURY,
    "brief": _BURY | {"x-message-ttl": 100},
    "bounded": _BURY | {"x-max-length": 2},
    "quorum": _BURY | {"x-queue-type": "quorum", "x-delivery-limit": 1},
    # Its dead letters wait whenever `_WAY_OUT` is unbound.
    "careful": {
        "x-queue-type": "quorum",
        "x-message-ttl": 100,
        "x-overflow": "reject-publish",
        "x-dead-letter-exchange": "amq.fanout",
        "x-dead-letter-strategy": "at-least-once",
    },
    "released": {},
    "unique": {"x-message-deduplication": True, "x-cache-size": 1000},
    "filtered": {},
}
# Each exchange's type, its arguments and its queues.
EXCHANGES = {
    "fan": ("fanout", {}, ["left", "right"]),
    "later": ("x-delayed-message", {"x-delayed-type": "fanout"}, ["released"]),
    "once": ("x-message-deduplication", {"x-cache-size": 1000}, ["filtered"]),
}
_TARGETS = [*(name for name in QUEUES if name not in (DEAD, "released", "filtered")), *EXCHANGES]
_WAY_OUT = {"exchange": "amq.fanout", "queue": DEAD}
_BUDGETS = {True: [1, 1000, 8000], False: [64 << 20], None: [1000, 8000, 1 << 20]}
_PURGEABLE = ["plain", "left", "ranked"]


class BrokerSimulation:
    def __init__(self, seed, paging=None, **disk_options):
        self.random = random = Random(seed)
        self.disk = SimulatedDisk(Random(seed), **disk_options)
        self.disk.cache_hits = random.choice([0, 0.8, 1])
        self.settings = Settings(
            segment_bytes=random.choice([1500, 4000, 16_000]),
            message_memory_bytes=random.choice(_BUDGETS[paging]),
            disk_free_limit_bytes=random.choice([0, 3000]),
            memory_limit_bytes=PLENTY,
            commit_units=random.choice([0, Settings.commit_units]),
            dropped_messages_bytes=random.choice([1000, PLENTY, PLENTY, PLENTY]),
        )
        self.promises = Promises()
        self.now = 0.0
        self.seen = self.disk.seen
        self.yard = Yard(random, self.seen)

    def run(self):
        survivors = (set(), set())
        for _ in range(LIVES):
            self.machine = self.client = None
            self.yard.begin(None)
            try:
                self.live(survivors)
            except Crash:
                pass
            finally:
                for client in filter(None, [self.client, *self.yard.clients]):
                    if client.errors:
                        raise client.errors[0]
            if self.machine:
                self.now = self.machine.loop.now + self.random.choice([0, 1])
            faults.end_life(self.disk, self.random)
            survivors = self.inspect()
        return self.seen

    def inspect(self):
        """Drain a copy of the disk, late enough for every delay and TTL to have passed."""
        disk = SimulatedDisk(Random(0), self.disk.contents())
        disk.latency = lambda: 0
        settings = dataclasses.replace(self.settings, segment_bytes=1 << 20)
        deliveries = defaultdict(list)

        def on_event(method):
            if method.name == "basic.deliver":
                deliveries[method.consumer_tag].append(method)

        with Machine(settings, disk, _unexpected, self.now + 1000) as machine:
            vhost = machine.node.vhosts["/"]
            definitions = definitions_in(vhost)
            client = machine.connect(on_event)
            if DEAD in vhost.queues:
                client.call("queue.bind", **_WAY_OUT)
            machine.loop.run_for(1.1)
            self.yard.check_restart(machine)
            for name, queue in vhost.queues.items():
                if queue.depth.count:
                    client.call("basic.consume", queue=name, consumer_tag=name, no_ack=True)
            machine.loop.run_for(0.01)
        return self.promises.check_restart(deliveries, definitions), definitions

    def live(self, survivors):
        random = self.random
        if random.random() < 0.25:
            faults.arm(self.disk, random, within=40)
        try:
            self.machine = Machine(self.settings, self.disk, self.failed, self.now)
        except (StorageError, Crash) as error:
            if isinstance(error, StorageError) and "Input/output error" not in str(error):
                raise
            self.seen.add("recovery cut short")
            raise Crash from None
        self.promises.restarted(*survivors)
        self.yard.begin(self.machine)
        with self.machine, contextlib.ExitStack() as ending:
            ending.callback(self.yard.end)
            self.connect()
            self.declare_topology()
            self.yard.open()
            faults.arm(self.disk, random, within=400)
            actions = {
                self.publish: 10,
                self.resend: 1,
                self.get: 4,
                self.subscribe: 1,
                self.answer: 7,
                self.transact: 1,
                self.purge: 0.4,
                self.redefine: 0.7,
                self.reconnect: 0.2,
                self.fill_disk: 0.2,
                self.pause: 8,
            } | self.yard.actions()
            for action in random.choices(list(actions), actions.values(), k=random.randrange(280)):
                action()
            random.choice([self.pause, self.pause, self.stop, self.drain])()

    def failed(self, error):
        """The process takes a while to stop, and must confirm nothing meanwhile."""
        assert "Input/output error" in str(error), error
        self.machine.loop.call_later(0.2, _crash)

    def connect(self):
        self.unconfirmed = deque()
        self.last_confirmed = 0
        self.unacked = {}  # Copies, by delivery tag.
        self.subscribed = set()
        self.answered = set()
        self.on_reply = {}
        self.client = self.machine.connect(self.on_event)
        self.client.call("confirm.select")
        self.client.call("channel.open", CONSUMING)
        self.client.call("basic.qos", CONSUMING, prefetch_count=self.random.choice([0, 1, 3]))
        self.client.call("channel.open", TRANSACTING)
        self.client.call("tx.select", TRANSACTING)

    def on_event(self, method):
        if method.name == "basic.ack":
            for _ in range(method.delivery_tag - self.last_confirmed):
                self.promised(*self.unconfirmed.popleft())
            self.last_confirmed = method.delivery_tag
        elif method.name in ("basic.deliver", "basic.get-ok"):
            queue = getattr(method, "consumer_tag", None) or self.getting_from
            copy = self.promises.copy_of(method, queue)
            assert copy not in self.answered, f"delivered after its ack: {copy}"
            copy.delivered_from.add(queue)
            method.copy, method.queue = copy, queue
            if method.channel == CONSUMING:
                self.unacked[method.delivery_tag] = method
            if queue in (DEAD, "released"):
                self.seen.add(f"moved from {copy.queue}")
        elif method.name == "connection.close" and method.reply_code != 320:
            assert re.search("Input/output error|disk failed", method.reply_text), method
            raise Crash
        elif method.name in self.on_reply:
            self.on_reply.pop(method.name)()

    def promised(self, request, copies):
        for copy in copies:
            copy.owed = True
        if any(copy.persistent for copy in copies):
            self.promises.durable_through(request)

    def request(self, name, channel, on_reply, **arguments):
        """A reply counts from the moment it is written, even if a crash follows at once."""
        self.on_reply[f"{name}-ok"] = on_reply
        self.client.call(name, channel, **arguments)

    def define(self, key, exists, name, **arguments):
        definitions = self.promises.definitions
        if definitions[key] != {exists}:
            definitions[key].add(exists)
            self.request(name, 1, lambda: definitions.update({key: {exists}}), **arguments)

    def declare_topology(self):
        for queue, arguments in QUEUES.items():
            self.declare_queue(queue, arguments)
        for exchange, (kind, arguments, queues) in EXCHANGES.items():
            declare = {"exchange": exchange, "type": kind, "durable": True, "arguments": arguments}
            self.define(("exchange", exchange), True, "exchange.declare", **declare)
            for queue in queues:
                key = ("binding", exchange, queue)
                self.define(key, True, "queue.bind", exchange=exchange, queue=queue)
        # It shares records with the durable queues, and must never be there after a restart.
        self.client.call("queue.declare", queue="scratch")
        self.client.call("queue.bind", queue="scratch", exchange="fan")

    def declare_queue(self, queue, arguments):
        declare = {"queue": queue, "durable": True, "arguments": arguments}
        self.define(("queue", queue), True, "queue.declare", **declare)

    def redefine(self):
        queue = self.random.choice(["plain", "ranked"])
        if self.random.random() < 0.3 and queue not in self.subscribed:
            self.promises.remove(self.promises.standing(queue))
            self.unacked = {tag: m for tag, m in self.unacked.items() if m.queue != queue}
            request = self.promises.requests
            self.define(("queue", queue), False, "queue.delete", queue=queue)
            self.promises.durable_through(request)
            self.declare_queue(queue, QUEUES[queue])
        else:
            self.set_way_out(self.random.random() < 0.5)

    def set_way_out(self, bound):
        name = "queue.bind" if bound else "queue.unbind"
        self.define(("binding", *_WAY_OUT.values()), bound, name, **_WAY_OUT)

    def new_body(self):
        size = self.random.choice([0, 20, 300])
        return b"%d:" % self.promises.next_request() + self.random.randbytes(size)

    def publish(self):
        random = self.random
        target = random.choice(_TARGETS)
        # A quorum queue and a durable delay keep transient messages too.
        persistent = target in ("quorum", "careful", "later") or random.random() < 0.8
        queues = EXCHANGES[target][2] if target in EXCHANGES else [target]
        priority = random.randrange(3) if target == "ranked" else 0
        copies = self.promises.published(self.new_body(), queues, persistent, priority)
        self.send(target, copies)
        if target in ("unique", "once") and random.random() < 0.3:
            self.reconnect()
            self.resend(among=1)

    def resend(self, among=6):
        """As a publisher does that is not sure. The broker must know whether it has the message."""
        known = [
            copy
            for copies in self.promises.copies.values()
            for copy in copies.values()
            if copy.queue in ("unique", "filtered") and copy.persistent
        ]
        # Of one that was acknowledged but never confirmed, either outcome would be right.
        if known := [copy for copy in known[-among:] if copy.owed or not copy.removed_at]:
            copy = self.random.choice(known)
            self.seen.add(f"resent a {'lost' if copy.gone and not copy.owed else 'kept'} message")
            if copy.gone and not copy.owed:
                [copy] = self.promises.published(copy.body, [copy.queue], True)
            self.send("once" if copy.queue == "filtered" else "unique", [copy])

    def send(self, target, copies, channel=PUBLISHING):
        copy = copies[0]
        properties = {"delivery_mode": 1 + copy.persistent, "priority": copy.priority}
        if target == "later":
            properties["headers"] = {"x-delay": self.random.choice([10, 300, 5000])}
        elif target in ("unique", "once"):
            properties["headers"] = {"x-deduplication-header": copy.body.split(b":")[0].decode()}
        elif target == "work" and self.random.random() < 0.5:
            properties["expiration"] = str(self.random.choice([0, 10, 300, 5000]))
        exchange, key = (target, "") if target in EXCHANGES else ("", target)
        self.client.publish(key, copy.body, exchange, channel, **properties)
        if channel == PUBLISHING:
            self.unconfirmed.append((self.promises.next_request(), copies))

    def get(self, channel=CONSUMING):
        holding = [copy.queue for copy in self.promises.standing()]
        self.getting_from = self.random.choice([DEAD, DEAD, *holding[:10], *holding[-10:]])
        return self.client.get(self.getting_from, channel, no_ack=False)

    def subscribe(self):
        queue = self.random.choice(list(QUEUES))
        if queue in self.subscribed:
            self.client.call("basic.cancel", CONSUMING, consumer_tag=queue)
        else:
            self.client.call("basic.consume", CONSUMING, queue=queue, consumer_tag=queue)
        self.subscribed ^= {queue}

    def answer(self):
        if not self.unacked:
            return
        tag = self.random.choice(list(self.unacked))
        chance = self.random.random()
        buries = "x-dead-letter-exchange" in QUEUES[self.unacked[tag].queue]
        if chance < 0.25 or (buries and chance < 0.7):
            del self.unacked[tag]
            self.client.send("basic.reject", CONSUMING, delivery_tag=tag, requeue=chance < 0.25)
        else:
            self.ack(tag)

    def ack(self, tag):
        copy = self.unacked.pop(tag).copy
        self.promises.remove([copy])
        self.answered.add(copy)
        self.client.send("basic.ack", CONSUMING, delivery_tag=tag)

    def transact(self):
        taken = list(filter(None, [self.get(TRANSACTING) for _ in range(2)]))
        added = []
        for target, queues in self.random.choices(
            [("fan", ["left", "right"]), ("work", ["work"])], k=2
        ):
            copies = self.promises.published(self.new_body(), queues, True)
            self.send(target, copies, TRANSACTING)
            added += copies
            self.machine.loop.run_for(self.random.choice([0, 0.05]))
        for delivery in taken:
            self.client.send("basic.ack", TRANSACTING, delivery_tag=delivery.delivery_tag)
        removed = [delivery.copy for delivery in taken]
        self.promises.remove(removed)
        self.promises.whole(added, removed)
        request = self.promises.next_request()
        self.request("tx.commit", TRANSACTING, lambda: self.promised(request, added))

    def purge(self):
        queue = self.random.choice(_PURGEABLE)
        doomed = [copy for copy in self.promises.standing(queue) if not copy.removed_at]
        self.promises.remove(doomed)

        def purged():
            out = {delivery.copy for delivery in self.unacked.values()}
            for copy in doomed:
                if copy in out:
                    copy.removed_at = None
                else:
                    copy.gone = True

        self.request("queue.purge", 1, purged, queue=queue)

    def reconnect(self):
        # Once this is answered, the broker has read all that was sent before.
        self.client.call("basic.qos", CONSUMING)
        self.client.close()
        if not self.client.errors:
            self.connect()

    def fill_disk(self):
        faults.fill_for_a_while(self.disk, self.machine.loop, self.random)

    def pause(self):
        self.machine.loop.run_for(self.random.choice([0, 0.001, 0.01, 0.03, 0.1, 1.1]))

    def stop(self):
        self.client.call("basic.qos", CONSUMING)
        try:
            self.machine.stop()
        except StorageError as error:
            assert "Input/output error" in str(error) or "in time" in str(error)
            return
        self.promises.durable_through(self.promises.requests)
        self.seen.add("clean stop")

    def drain(self):
        """With no crash in between, all that was confirmed comes out, transient or not."""
        if any(fault.startswith("EIO in read") for fault in self.seen):
            return
        self.disk.disarm()
        self.set_way_out(True)
        for queue in sorted(QUEUES.keys() - self.subscribed):
            self.client.send("basic.consume", CONSUMING, queue=queue, consumer_tag=queue, nowait=1)
        loop = self.machine.loop
        while any(copy.owed and not copy.removed_at for copy in self.promises.standing()):
            loop.run_until(lambda: self.unacked)
            self.ack(next(iter(self.unacked)))
        self.seen.add("drained")


def definitions_in(vhost):
    keys = {("queue", name) for name in vhost.queues}
    for name, exchange in vhost.exchanges.items():
        if name and not name.startswith("amq."):
            keys.add(("exchange", name))
        keys |= {("binding", name, each.destination.name) for each in exchange.bindings.values()}
    return keys


def _crash():
    raise Crash


def _unexpected(error):
    raise error
