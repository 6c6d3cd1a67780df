"""The ways into a station's queue."""

from tests.system.drawing import Registry

ROUTES = Registry()
KEY = "order.paid"


class Route:
    type = None
    arguments = None
    binding_key = KEY
    binding_arguments = None
    is_plain = False  # One exchange that holds nothing, so a link can read or federate it.
    twin = None  # A second queue that gets every message.
    deduplicates = False

    def __init__(self, station):
        self.station = station
        self.exchange = f"x{station.name}"
        self.key = KEY

    def shape(self, flow):
        """Adapt the flow's traffic and its promise."""

    def declare(self):
        station = self.station
        station.declare_exchange(self.exchange, self.type, self.arguments)
        for queue in filter(None, [station.queue, self.twin]):
            station.bind(self.exchange, queue, self.binding_key, self.binding_arguments)


@ROUTES.add(5)
class Default(Route):
    def shape(self, flow):
        self.exchange, self.key = "", self.station.queue

    def declare(self):
        pass


@ROUTES.add(2)
class Direct(Route):
    type, is_plain = "direct", True


@ROUTES.add(2)
class Topic(Route):
    type, is_plain, binding_key = "topic", True, "order.#"


@ROUTES.add()
class Fanout(Route):
    type, is_plain = "fanout", True


@ROUTES.add()
class Headers(Route):
    type, is_plain = "headers", True
    binding_arguments = property(lambda _: {"x-match": "all", "kind": "order"})


@ROUTES.add(2)
class HalfOfFanout(Route):
    type = "fanout"

    def shape(self, flow):
        self.twin = f"twin{self.station.name}"

    def declare(self):
        self.station.declare_queue(self.twin)
        super().declare()


@ROUTES.add()
class ConsistentHash(Route):
    type, binding_key = "x-consistent-hash", "1"


@ROUTES.add(0.5)
class ModulusHash(Route):
    type = "x-modulus-hash"


@ROUTES.add(0.5)
class RandomQueue(Route):
    type = "x-random"


@ROUTES.add(0.5)
class LocalRandomQueue(Route):
    binding_key = ""

    @property
    def type(self):
        """As in RabbitMQ, only a classic queue may be bound to it."""
        return "x-random" if self.station.is_stream or self.station.is_quorum else "x-local-random"


@ROUTES.add(0.5)
class RecentHistory(Route):
    """The history is kept in front, where no condition binds again and so has it replayed."""

    def declare(self):
        station, inner = self.station, f"inner{self.station.name}"
        station.declare_exchange(inner, "fanout")
        station.declare_exchange(self.exchange, "x-recent-history")
        station.bind(self.exchange, inner, "", to="e")
        station.bind(inner, station.queue, "")


@ROUTES.add()
class Delayed(Route):
    type = "x-delayed-message"
    arguments = property(lambda _: {"x-delayed-type": "direct"})

    def shape(self, flow):
        flow.traffic.longest_delay_ms = 700
        flow.promise.is_ordered = False


@ROUTES.add()
class Deduplicating(Route):
    type, deduplicates = "x-message-deduplication", True
    arguments = property(lambda _: {"x-cache-size": 100_000})

    def shape(self, flow):
        flow.traffic.has_ids = True


@ROUTES.add()
class Alternate(Route):
    def declare(self):
        station, other = self.station, f"other{self.station.name}"
        station.declare_exchange(other, "fanout")
        station.declare_exchange(self.exchange, "direct", {"alternate-exchange": other})
        station.bind(other, station.queue, "")


@ROUTES.add()
class ExchangeToExchange(Route):
    def declare(self):
        station, inner = self.station, f"inner{self.station.name}"
        station.declare_exchange(inner, "topic")
        station.declare_exchange(self.exchange, "fanout")
        station.bind(inner, station.queue, "*.paid")
        station.bind(self.exchange, inner, "", to="e")
