"""Many objects beside the flows, in a virtual host of their own. Each queue gets one message."""

import contextlib

import pika

from tests.support.raw import RawClient
from tests.system.conditions.condition import CONDITIONS, AtNode
from tests.system.drawing import KIB, MIB, log_uniform
from tests.system.patience import lasting
from tests.system.site import Site

PERSISTENT = pika.BasicProperties(delivery_mode=2)
REPLY_TO = "amq.rabbitmq.reply-to"


class Crowd(AtNode):
    depth = -1  # Its message is published before any alarm could block it.
    most = 3000

    def __init__(self, world, target, random):
        super().__init__(world, target, random)
        self.count = max(1 + log_uniform(random, self.most) for _ in range(3))
        self.detail = f"({self.count})"
        self.site = Site(target, f"crowd of {type(self).__name__}")


@CONDITIONS.add()
class ManyQueues(Crowd):
    type = "classic"

    def definitions(self):
        names = [f"q{number}" for number in range(self.count)]
        queue = {"durable": True, "auto_delete": False, "arguments": {"x-queue-type": self.type}}
        return {
            "queues": [queue | {"name": name} for name in names],
            "bindings": [self.binding(name, "#") for name in names],
        }

    def binding(self, queue, key):
        ends = {"source": "amq.topic", "destination": queue, "destination_type": "queue"}
        return ends | {"routing_key": key, "arguments": {}}

    def expected(self):
        return {f"q{number}": 1 for number in range(self.count)}

    def begin(self):
        self.site.open().call("POST", "definitions", self.site.vhost, body=self.definitions())
        with pika.BlockingConnection(pika.URLParameters(self.site.uri())) as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            channel.basic_publish("amq.topic", "k.0", b"one", PERSISTENT)

    def miscounts(self):
        queues = self.site.call("GET", "queues", self.site.vhost)
        counts = {queue["name"]: queue["messages"] for queue in queues}
        wrong = {
            name: counts.get(name) for name, n in self.expected().items() if counts.get(name) != n
        }
        return [f"Balance: {self} has wrong counts: {wrong!s:.200}"] if wrong else []

    def faults(self):
        yield from lasting(self.miscounts)
        self.site.call("DELETE", "vhosts", self.site.vhost)


@CONDITIONS.add()
class ManyStreams(ManyQueues):
    type = "stream"


@CONDITIONS.add()
class ManyKeys(ManyQueues):
    def definitions(self):
        queue = {"name": "q", "durable": True, "auto_delete": False, "arguments": {}}
        keys = [f"k.{number}" if number % 2 else f"#.{number}" for number in range(self.count)]
        return {"queues": [queue], "bindings": [self.binding("q", key) for key in keys]}

    def expected(self):
        return {"q": 1}


@CONDITIONS.add()
class ManyLinks(ManyQueues):
    most = 1000

    def definitions(self):
        definitions, uri = super().definitions(), self.site.seen_from(self.site)
        ends = {"src-uri": uri, "dest-uri": uri, "dest-queue": "all"}
        shovels = [
            {"component": "shovel", "name": f"s{name}", "value": ends | {"src-queue": name}}
            for name in super().expected()
        ]
        return definitions | {"parameters": shovels}

    def expected(self):
        return dict.fromkeys(super().expected(), 0) | {"all": self.count}


@CONDITIONS.add()
class ManyConnections(Crowd):
    most = 800  # The test's own process may have 1,024 files open.

    def begin(self):
        uri = self.site.open().uri()
        self.clients = self.world.cleanup.enter_context(contextlib.ExitStack())
        for _ in range(self.count):
            self.clients.enter_context(RawClient(uri, 60)).login()

    def end(self):
        self.clients.close()

    def faults(self):
        def left():
            count = len(self.site.call("GET", "vhosts", self.site.vhost, "connections"))
            return [f"Bounds: {count} connections outlive their clients"] if count else []

        return lasting(left)


@CONDITIONS.add(2)
class UnreadReplies(AtNode):
    """A client asks by direct reply-to, and reads none of the many replies that a link brings."""

    depth = -1

    def __init__(self, world, target, random):
        super().__init__(world, target, random)
        self.size = random.choice([100 * KIB, MIB, 8 * MIB])
        self.count = random.choice([10, 90, 90]) * MIB // self.size
        self.site = Site(target, "asker")
        self.source = Site(random.choice([target, *world.nodes]), "answerer")
        self.home = random.choice([self.site, self.source])
        self.detail = f"({self.count} of {self.size} B, from {self.source.broker.name})"

    def begin(self):
        site, source = self.site.open(), self.source
        self.client = self.world.cleanup.enter_context(RawClient(site.uri(), 60)).login()
        self.client.call("queue.declare", queue="requests", durable=True)
        self.client.call("basic.consume", queue=REPLY_TO, no_ack=True)
        self.client.publish("requests", reply_to=REPLY_TO)
        address = self.client.get("requests").properties["reply_to"]
        with source:
            source.declare("in")
            for _ in range(self.count):
                source.amqp.basic_publish("", "in", bytes(self.size), PERSISTENT)
        self.home.shovel(source, site, dest_queue=None, dest_exchange="", dest_exchange_key=address)

    def recover(self):
        self.lacking = self.count
        with self.client:
            try:
                while self.lacking and self.client.receive().name == "basic.deliver":
                    self.lacking -= 1
            except TimeoutError:
                return
            except (EOFError, OSError, AssertionError):  # The last, if it was in mid-frame.
                pass
        self.lacking = 0  # Replies end with their connection, which another condition may cut.

    def faults(self):
        if self.lacking:
            yield f"Balance: {self} lacks {self.lacking} replies, now that the client reads"
        for site in (self.source, self.site):
            site.call("DELETE", "vhosts", site.vhost)
