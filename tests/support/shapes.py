"""Combinations of features under load, drawn by seed, and a driver that plays one through.

The driver needs a *stage*: `connect()` gives a link with `send`, `recv` and `close`, none of which
blocks; `wait()` lets a moment pass; `now()` is in seconds; `dropped()` counts the broker's drops.
"""

from dataclasses import dataclass, fields
from random import Random

from leveret.protocol.frames import BASIC_ACK, BASIC_DELIVER, BASIC_NACK, METHOD, Framer
from tests.support import raw
from tests.support.raw import method_frame
from tests.support.topology import dead_letters_to

DAY_MS = 86_400_000
FRAME_MAX = 131072
_DECLARE_OK, _CLOSES = 0x32000B, (0x0A0032, 0x140028)
_PATIENCE_SECONDS = 120


@dataclass(frozen=True)
class Shape:
    """Times and limits grow with the scale, so that the same share of the messages meets each."""

    queues: int = 1
    width: int = 1  # How many queues get each message.
    size: int = 1024
    quorum: bool = False
    persistent: bool = True
    queue_ttl: str = ""  # "long" or "short"
    own_ttl: str = ""  # "long" or "random"
    limit: str = ""  # "count" or "bytes"
    refusing: bool = False
    priorities: bool = False
    dead_letters: bool = False
    delay: str = ""  # "even" or "random"
    consumers: str = "absent"  # "eager", "slow", "leaving" or "requeueing"
    one_at_a_time: bool = False  # How the queues are drained at the end.

    def __str__(self):
        given = [
            (f.name, getattr(self, f.name))
            for f in fields(self)
            if getattr(self, f.name) != f.default
        ]
        return " ".join(name if value is True else f"{name}={value}" for name, value in given)

    def messages(self, budget):
        """At scale 1: half as many again as the budget holds, unless copies make that too many."""
        copies = min(1.5 * budget / (self.size / self.width + 350), 3 * budget / self.size)
        copies = copies if self.width > 10 else min(copies, 100_000)
        return max(round(copies / self.width), self.queues // self.width, 2)


def draw(seed, budget, most_queues=5000):
    random = Random(seed)
    size = random.choice([16, 64, 1024, 1024, 6500, 100_000, 1 << 20])
    size = min(size, budget // 32)
    most = max(min(most_queues, 3 * budget // size // 2), 1)
    queues = min(random.choice([1, 1, 10, 200, 5000]), most)
    width = random.choice([1, 1, min(10, queues), queues])
    limit = random.choice(["", "", "count", "bytes"])
    return Shape(
        queues=queues - queues % width,
        width=width,
        size=size,
        quorum=random.random() < 0.3,
        persistent=random.random() < 0.7,
        queue_ttl=random.choice(["", "", "long", "short"]),
        own_ttl=random.choice(["", "", "long", "random"]),
        limit=limit,
        refusing=bool(limit) and random.random() < 0.3,
        priorities=random.random() < 0.3,
        dead_letters=random.random() < 0.5,
        delay=random.choice(["", "", "", "even", "random"]),
        consumers=random.choice(["absent", "eager", "slow", "leaving", "requeueing"]),
        one_at_a_time=random.random() < 0.5,
    )


class Client:
    """It counts what comes and keeps none of it."""

    def __init__(self, stage):
        self.link = stage.connect()
        self.unsent = bytearray(raw.PROTOCOL_HEADER)
        self.framer = Framer(FRAME_MAX)
        self.replies = self.awaited = self.confirmed = self.delivered = self.acked = 0
        self.depths = []  # As each declare has been answered.
        self.send("connection.start-ok", 0, mechanism="PLAIN", response="\0guest\0guest")
        self.send("connection.tune-ok", 0, channel_max=1, frame_max=FRAME_MAX)
        self.ask("connection.open", 0, virtual_host="/")
        self.ask("channel.open")
        self.awaited += 2  # The broker's start and tune.

    def send(self, name, channel=1, **arguments):
        self.unsent += method_frame(name, channel, **arguments)

    def ask(self, name, channel=1, **arguments):
        self.send(name, channel, **arguments)
        self.awaited += 1

    def is_answered(self):
        return self.replies == self.awaited

    def ack(self):
        if self.acked < self.delivered:
            self.acked = self.delivered
            self.send("basic.ack", delivery_tag=self.delivered, multiple=True)

    def pump(self):
        """Returns whether anything moved."""
        sent = self.link.send(self.unsent) if self.unsent else 0
        del self.unsent[:sent]
        data, framer = self.link.recv(), self.framer
        framer.feed(data)
        while framer.advance():
            if framer.kind != METHOD:
                continue
            if framer.method == BASIC_DELIVER:
                self.delivered += 1
            elif framer.method in (BASIC_ACK, BASIC_NACK):
                self.confirmed = framer.delivery_tag()
            else:
                assert framer.method not in _CLOSES, framer.payload()
                self.replies += 1
                if framer.method == _DECLARE_OK:
                    self.depths.append(int.from_bytes(framer.payload()[-8:-4]))
        return bool(sent or data)


class Play:
    """`declare`, `fill` and `drain`, in that order. `span` is how long random times may be."""

    def __init__(self, stage, shape, messages, span_seconds):
        self.stage = stage
        self.shape = shape
        self.messages = messages
        self.copies = messages * shape.width
        self.names = [f"q{number}" for number in range(shape.queues)]
        self.clients = []
        self.consumed = 0
        self._span_ms = max(round(1000 * span_seconds), 1)

    def connect(self):
        self.clients.append(Client(self.stage))
        return self.clients[-1]

    def leave(self, client):
        client.ask("basic.qos")
        self.until(client.is_answered)
        self.consumed += client.acked
        self.clients.remove(client)
        client.link.close()

    def until(self, condition, meanwhile=lambda: None, quiet=_PATIENCE_SECONDS):
        """Returns False if nothing has moved for a `quiet` time, which is an error unless given."""
        moved_at = self.stage.now()
        while not condition():
            meanwhile()
            if sum(client.pump() for client in self.clients):
                moved_at = self.stage.now()
            elif self.stage.now() - moved_at > quiet:
                assert quiet != _PATIENCE_SECONDS, f"stuck: {self.shape}"
                return False
            else:
                self.stage.wait()
        return True

    def _arguments(self):
        shape = self.shape
        half = max(self.copies // shape.queues // 2, 1)
        return {
            **({"x-queue-type": "quorum"} if shape.quorum else {}),
            **({"x-max-priority": 5} if shape.priorities and not shape.quorum else {}),
            **(
                {"long": {"x-message-ttl": DAY_MS}, "short": {"x-message-ttl": 20}}.get(
                    shape.queue_ttl, {}
                )
            ),
            **(
                {
                    "count": {"x-max-length": half},
                    "bytes": {"x-max-length-bytes": half * shape.size},
                }.get(shape.limit, {})
            ),
            **({"x-overflow": "reject-publish"} if shape.refusing else {}),
            **(dead_letters_to("dead") if shape.dead_letters else {}),
        }

    def declare(self):
        client, arguments = self.connect(), self._arguments()
        delayed = {"type": "x-delayed-message", "arguments": {"x-delayed-type": "direct"}}
        kind = delayed if self.shape.delay else {"type": "direct"}
        client.ask("exchange.declare", exchange="in", durable=True, **kind)
        client.ask("queue.declare", queue="dead", durable=True)
        for number, name in enumerate(self.names):
            client.ask("queue.declare", queue=name, durable=True, arguments=arguments)
            client.ask(
                "queue.bind", queue=name, exchange="in", routing_key=str(number // self.shape.width)
            )
        self.until(client.is_answered)
        self.leave(client)

    def _headers(self):
        shape, random = self.shape, Random(0)
        headers = []
        for _ in range(997):
            properties = {"delivery_mode": 1 + shape.persistent}
            if shape.own_ttl:
                properties["expiration"] = str(
                    DAY_MS if shape.own_ttl == "long" else random.randint(1, self._span_ms)
                )
            if shape.priorities:
                properties["priority"] = random.randrange(6)
            if shape.delay:
                properties["headers"] = {
                    "x-delay": self._span_ms
                    if shape.delay == "even"
                    else random.randint(1, self._span_ms)
                }
            headers.append(raw.header_frame(shape.size, raw.encode_properties(**properties)))
        return headers

    def consume(self, names, prefetch):
        client = self.connect()
        client.ask("basic.qos", prefetch_count=prefetch)
        for name in names:
            client.ask("basic.consume", queue=name, consumer_tag=name)
        self.until(client.is_answered)
        return client

    def fill(self):
        shape, room = self.shape, FRAME_MAX - 8
        groups = range(shape.queues // shape.width)
        methods = [method_frame("basic.publish", exchange="in", routing_key=str(n)) for n in groups]
        body = b"".join(
            raw.frame(raw.BODY, 1, bytes(min(room, shape.size - at)))
            for at in range(0, shape.size, room)
        )
        headers = self._headers()
        prefetch = {"eager": 100, "slow": 10, "leaving": 250}.get(shape.consumers)
        consumer = prefetch and self.consume(self.names, prefetch)
        publisher = self.connect()
        publisher.ask("confirm.select")
        published, acked_at = 0, self.stage.now()

        def go_on():
            nonlocal published, acked_at
            if len(publisher.unsent) < 1 << 18:
                end = min(
                    published + (1 << 18) // (shape.size + 80) + 1,
                    publisher.confirmed + 5000,
                    self.messages,
                )
                publisher.unsent += b"".join(
                    methods[n % len(methods)] + headers[n % len(headers)] + body
                    for n in range(published, end)
                )
                published = end
            if shape.consumers == "eager" or (
                shape.consumers == "slow" and self.stage.now() - acked_at > 0.1
            ):
                acked_at = self.stage.now()
                consumer.ack()

        self.until(lambda: publisher.confirmed == self.messages, go_on)
        self.leave(publisher)
        if shape.consumers == "requeueing":
            consumer = self.consume(self.names, 0)
            self.until(lambda: consumer.delivered == self.copies, quiet=0.2)
            for name in self.names:
                consumer.ask("basic.cancel", consumer_tag=name)
            self.until(consumer.is_answered)
            consumer.send("basic.nack", multiple=True, requeue=True)
        if consumer:
            self.leave(consumer)

    def drain(self):
        """It ends only if every copy has been acknowledged or counted as dropped."""
        if self.shape.queue_ttl == "short" or self.shape.own_ttl == "random":
            # Or the share that expires, and with it the work, would depend on the broker's speed.
            self._rest(self._span_ms / 1000 * (1 + bool(self.shape.delay)) + 0.05)
        if self.shape.one_at_a_time:
            self._drain_each()
        client = self.consume([*self.names, "dead"], 100)
        give_up_at = self.stage.now() + _PATIENCE_SECONDS + self._span_ms / 500
        left = self.copies - self.consumed
        while not self._receive(client, left, quiet=0.1):
            left = self.copies - self.consumed - self.stage.dropped()
            assert self.stage.now() < give_up_at, f"{left - client.delivered} copies are missing"
        client.ack()
        self.leave(client)
        assert self.consumed + self.stage.dropped() == self.copies

    def _rest(self, seconds):
        end = self.stage.now() + seconds
        while self.stage.now() < end:
            self.stage.wait()

    def _receive(self, client, total, quiet):
        return self.until(lambda: client.delivered >= total, client.ack, quiet=quiet)

    def _drain_each(self):
        client = self.connect()
        client.ask("basic.qos", prefetch_count=500)
        # All at once, since these questions are the driver's and no part of draining.
        for name in self.names:
            client.ask("queue.declare", queue=name, passive=True)
        self.until(client.is_answered)
        for name, depth in zip(self.names, client.depths, strict=True):
            if depth:
                wanted = client.delivered + depth
                client.send("basic.consume", queue=name, consumer_tag=name, nowait=True)
                self._receive(client, wanted, quiet=0.01)
                client.send("basic.cancel", consumer_tag=name, nowait=True)
        client.ask("basic.qos")
        self.until(client.is_answered)
        client.ack()
        self.leave(client)
