"""A broker as plain lists: given a step, it says what each channel must receive.

Steps and replies are pika's method objects. A real broker may run its queues concurrently, so a
step whose outcome depends on which of them acts first raises `Race`, and is never sent.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from unittest.mock import ANY

from pika import spec

from tests.model.routing import Binding, Exchange, route


class Race(Exception):
    """The step has more than one right outcome."""


class Refusal(Exception):
    """The broker closes the channel with this reply code."""


class Death(NamedTuple):
    queue: str
    reason: str
    count: int


@dataclass(frozen=True)
class Message:
    exchange: str
    key: str
    body: bytes
    priority: int | None
    persistent: bool
    headers: dict
    deaths: tuple = ()


class Step(NamedTuple):
    channel: int
    method: object
    message: Message | None = None


class Entry(NamedTuple):
    """A message in a queue. Entries sort in delivery order."""

    rank: int
    arrival: int
    message: Message
    redelivered: bool = False


@dataclass
class Consumer:
    channel: int
    tag: str
    auto_ack: bool
    exclusive: bool
    priority: int
    prefetch: int
    held: int = 0

    def has_room(self):
        return self.auto_ack or not self.prefetch or self.held < self.prefetch


@dataclass
class Queue:
    name: str
    durable: bool
    auto_delete: bool
    arguments: dict
    ready: list = field(default_factory=list)
    consumers: list = field(default_factory=list)

    def exceeds_limit(self, *newcomers):
        messages = [*(entry.message for entry in self.ready), *newcomers]
        size = sum(len(message.body) for message in messages)
        return len(messages) > self.arguments.get(
            "x-max-length", len(messages)
        ) or size > self.arguments.get("x-max-length-bytes", size)

    def declare_ok(self):
        return "Queue.DeclareOk", len(self.ready), len(self.consumers)

    @property
    def overflow(self):
        return self.arguments.get("x-overflow", "drop-head")


class Delivery(NamedTuple):
    queue: str
    entry: Entry
    consumer: Consumer | None


@dataclass
class Channel:
    mode: str = "plain"
    prefetch: int = 0
    last_tag: int = 0
    last_confirm: int = 0
    unacked: dict = field(default_factory=dict)
    uncommitted_publishes: list = field(default_factory=list)
    uncommitted_settlements: list = field(default_factory=list)


class Model:
    def __init__(self):
        self.exchanges = {}
        self.queues = {}
        self.channels = {}
        self.arrivals = 0
        # For each queue: how many came, were acknowledged, dropped and dead-lettered, and why.
        self.fates = defaultdict(Counter)
        # What the latest step causes. Events are in order within a (channel, stream) only.
        self.expected = defaultdict(list)
        # Who fed each queue and channel in that step, causes before their effects.
        self.fed_by = {}
        # The source of each dead letter of that step, in the same order.
        self.dead_lettering = []

    def persistent_in(self, name):
        queue = self.queues[name]
        held = []
        for channel in self.channels.values():
            held += channel.unacked.values()
            for deliveries, _ in channel.uncommitted_settlements:
                held += deliveries.values()
        entries = queue.ready + [each.entry for each in held if each.queue == name]
        return [entry.message for entry in entries if queue.durable and entry.message.persistent]

    def apply(self, step):
        self.expected = defaultdict(list)
        self.fed_by = {}
        self.dead_lettering = []
        handler = getattr(self, step.method.NAME.lower().replace(".", "_"))
        try:
            reply = handler(step.channel, step.method, *filter(None, [step.message]))
        except Refusal as refusal:
            self.channel_close(step.channel, None)
            reply = "Channel.Close", refusal.args[0]
        if step.method.synchronous or reply:
            self.expected[step.channel, "reply"].append(reply or (f"{step.method.NAME}Ok",))

    def restart(self):
        """With every channel closed, keep what is durable."""
        for name, resource in (self.queues | self.exchanges).items():
            if not resource.durable:
                self._delete(name)
        for queue in self.queues.values():
            # After a restart a broker may flag any message as a possible duplicate.
            queue.ready = [e._replace(redelivered=ANY) for e in queue.ready if e.message.persistent]

    # Channels

    def channel_open(self, number, _):
        self.channels[number] = Channel()

    def channel_close(self, number, _):
        self._roll_back(self.channels[number])
        channel = self.channels.pop(number)
        for queue in list(self.queues.values()):
            if any(consumer.channel == number for consumer in queue.consumers):
                self._feed(queue.name, "close")
            self._remove_consumers(queue, lambda consumer: consumer.channel == number)
        self._settle(channel.unacked, "requeue", "close")

    def basic_qos(self, number, method):
        self.channels[number].prefetch = method.prefetch_count

    def confirm_select(self, number, _):
        self._switch_mode(self.channels[number], "confirm")

    def tx_select(self, number, _):
        self._switch_mode(self.channels[number], "tx")

    def tx_commit(self, number, _):
        channel = self.channels[number]
        require(channel.mode == "tx", 406)
        for message, mandatory, queues in channel.uncommitted_publishes:
            if any(name not in self.queues for name in queues):
                raise Race("RabbitMQ 4 fails a commit to a deleted queue, and 3 does not")
            if not self._publish(number, message, mandatory, queues):
                raise Race("how much of a refused transaction takes effect is not defined")
        for index, (deliveries, outcome) in enumerate(channel.uncommitted_settlements):
            self._settle(deliveries, outcome, f"settlement {index}")
        channel.uncommitted_publishes, channel.uncommitted_settlements = [], []

    def tx_rollback(self, number, _):
        require(self.channels[number].mode == "tx", 406)
        self._roll_back(self.channels[number])

    def _switch_mode(self, channel, mode):
        require(channel.mode in ("plain", mode), 406)
        channel.mode = mode

    def _roll_back(self, channel):
        for deliveries, _ in channel.uncommitted_settlements:
            channel.unacked |= deliveries
        channel.uncommitted_publishes, channel.uncommitted_settlements = [], []

    # Exchanges, queues and bindings

    def exchange_declare(self, _, method):
        alternate = method.arguments.get("alternate-exchange")
        wanted = Exchange(method.type, method.durable, method.auto_delete, alternate)
        existing = self.exchanges.setdefault(method.exchange, wanted)
        require(replace(existing, bindings=[]) == wanted, 406)

    def exchange_delete(self, _, method):
        if exchange := self.exchanges.get(method.exchange):
            require(not (method.if_unused and exchange.bindings), 406)
            self._delete(method.exchange)

    def queue_declare(self, _, method):
        wanted = Queue(method.queue, method.durable, method.auto_delete, method.arguments)
        queue = self.queues.setdefault(method.queue, wanted)
        require(replace(queue, ready=[], consumers=[]) == wanted, 406)
        return queue.declare_ok()

    def queue_purge(self, _, method):
        queue = self._queue(method.queue)
        purged, queue.ready = queue.ready, []
        self.fates[queue.name]["dropped", "purged"] += len(purged)
        return "Queue.PurgeOk", len(purged)

    def queue_delete(self, _, method):
        if not (queue := self.queues.get(method.queue)):
            return "Queue.DeleteOk", 0
        require(not (method.if_empty and queue.ready), 406)
        require(not (method.if_unused and queue.consumers), 406)
        for consumer in queue.consumers:
            self.expected[consumer.channel, f"cancel {consumer.tag}"].append(("Basic.Cancel",))
        self._delete(queue.name)
        return "Queue.DeleteOk", len(queue.ready)

    def queue_bind(self, _, method):
        self._bind(method.exchange, Binding(method.queue, method.routing_key, method.arguments))

    def exchange_bind(self, _, method):
        self._bind(method.source, Binding(method.destination, method.routing_key, method.arguments))

    def queue_unbind(self, _, method):
        binding = Binding(method.queue, method.routing_key, method.arguments)
        self._unbind(method.exchange, lambda other: other == binding)

    def exchange_unbind(self, _, method):
        binding = Binding(method.destination, method.routing_key, method.arguments)
        self._unbind(method.source, lambda other: other == binding)

    def _queue(self, name):
        require(name in self.queues, 404)
        return self.queues[name]

    def _bind(self, source, binding):
        require(source in self.exchanges, 404)
        require(binding.destination in self.queues | self.exchanges, 404)
        if binding not in self.exchanges[source].bindings:
            self.exchanges[source].bindings.append(binding)

    def _unbind(self, source, doomed):
        exchange = self.exchanges.get(source)
        if exchange and any(map(doomed, exchange.bindings)):
            exchange.bindings = [binding for binding in exchange.bindings if not doomed(binding)]
            if exchange.auto_delete and not exchange.bindings:
                self._delete(source)

    def _delete(self, name):
        self.queues.pop(name, None)
        self.exchanges.pop(name, None)
        for source in list(self.exchanges):
            self._unbind(source, lambda binding: binding.destination == name)

    # Publishing

    def basic_publish(self, number, method, message):
        require(message.exchange in ("", *self.exchanges), 404)
        channel = self.channels[number]
        queues = self._route(message)
        if channel.mode == "tx":
            channel.uncommitted_publishes.append((message, method.mandatory, queues))
            return
        accepted = self._publish(number, message, method.mandatory, queues)
        if channel.mode == "confirm":
            channel.last_confirm += 1
            confirm = "Basic.Ack" if accepted else "Basic.Nack"
            self.expected[number, "publisher"].append((confirm, channel.last_confirm))

    def _route(self, message):
        return [name for name in route(self.exchanges, message) if name in self.queues]

    def _publish(self, number, message, mandatory, queues):
        if mandatory and not queues:
            self.expected[number, "publisher"].append(("Basic.Return", 312, message))
        accepted = [self._enqueue(self.queues[name], message, "publisher") for name in queues]
        return all(accepted)

    def _enqueue(self, queue, message, sender):
        self._feed(queue.name, sender)
        self.fates[queue.name]["came"] += 1
        if queue.overflow != "drop-head" and queue.exceeds_limit(message):
            if (
                queue.overflow == "reject-publish-dlx"
                and "x-dead-letter-exchange" in queue.arguments
            ):
                self._dead_letter(queue, message, "maxlen")
            else:
                self.fates[queue.name]["dropped", "refused"] += 1
            return False
        self.arrivals += 1
        rank = -min(message.priority or 0, queue.arguments.get("x-max-priority", 0))
        queue.ready = sorted([*queue.ready, Entry(rank, self.arrivals, message)])
        self._dispatch(queue)
        self._drop_excess(queue)
        return True

    def _drop_excess(self, queue):
        while queue.overflow == "drop-head" and queue.exceeds_limit():
            self._dead_letter(queue, queue.ready.pop(0).message, "maxlen")

    def _dead_letter(self, queue, message, reason):
        if "x-dead-letter-exchange" not in queue.arguments:
            self.fates[queue.name]["dropped", reason] += 1
            return
        self.fates[queue.name]["dead_lettered", reason] += 1
        self.dead_lettering.append(queue.name)
        counts = {(death.queue, death.reason): death.count for death in message.deaths}
        latest = Death(queue.name, reason, counts.pop((queue.name, reason), 0) + 1)
        if len(counts) > 1:
            raise Race("RabbitMQ 3 and 4 order the older deaths differently")
        letter = replace(
            message,
            exchange=queue.arguments["x-dead-letter-exchange"],
            key=queue.arguments.get("x-dead-letter-routing-key", message.key),
            deaths=(latest, *(Death(*cause, count) for cause, count in counts.items())),
        )
        # Going back to a queue is a cycle, unless a consumer rejected the message since.
        cycle = set()
        for death in letter.deaths:
            if death.reason == "rejected":
                break
            cycle.add(death.queue)
        routed = self._route(letter)
        if cycle.issuperset(routed):
            self.fates[queue.name]["dropped", "cycle" if routed else "unroutable"] += 1
        for name in routed:
            if name not in cycle:
                self._enqueue(self.queues[name], letter, queue.name)

    def _feed(self, receiver, sender):
        if self.fed_by.setdefault(receiver, sender) != sender:
            raise Race(f"{receiver} hears from both {self.fed_by[receiver]} and {sender}")

    # Consuming

    def basic_get(self, number, method):
        queue = self._queue(method.queue)
        if not queue.ready:
            return ("Basic.GetEmpty",)
        return "Basic.GetOk", *self._hand_over(queue, number, method.no_ack, None), len(queue.ready)

    def basic_consume(self, number, method):
        queue = self._queue(method.queue)
        require(not any(method.exclusive or other.exclusive for other in queue.consumers), 403)
        consumer = Consumer(
            number,
            method.consumer_tag,
            method.no_ack,
            method.exclusive,
            method.arguments.get("x-priority", 0),
            self.channels[number].prefetch,
        )
        queue.consumers.append(consumer)
        self._feed(queue.name, "consumer")
        self._dispatch(queue)

    def basic_cancel(self, _, method):
        for queue in list(self.queues.values()):
            self._remove_consumers(queue, lambda consumer: consumer.tag == method.consumer_tag)

    def _remove_consumers(self, queue, doomed):
        if any(map(doomed, queue.consumers)):
            queue.consumers = [consumer for consumer in queue.consumers if not doomed(consumer)]
            if queue.auto_delete and not queue.consumers:
                self._delete(queue.name)

    def _dispatch(self, queue):
        while queue.ready and (free := [c for c in queue.consumers if c.has_room()]):
            consumer = max(free, key=lambda consumer: consumer.priority)
            queue.consumers.remove(consumer)
            queue.consumers.append(consumer)
            consumer.held += 1
            self._feed(consumer.channel, queue.name)
            delivery = self._hand_over(queue, consumer.channel, consumer.auto_ack, consumer)
            event = "Basic.Deliver", consumer.tag, *delivery
            self.expected[consumer.channel, "deliveries"].append(event)

    def _hand_over(self, queue, number, auto_ack, consumer):
        channel, entry = self.channels[number], queue.ready.pop(0)
        channel.last_tag += 1
        self.fates[queue.name]["acked"] += auto_ack
        if not auto_ack:
            channel.unacked[channel.last_tag] = Delivery(queue.name, entry, consumer)
        return channel.last_tag, entry.redelivered, entry.message

    # Acknowledging

    def basic_ack(self, number, method):
        self._answer(number, method.delivery_tag, method.multiple, "ack")

    def basic_nack(self, number, method):
        outcome = "requeue" if method.requeue else "reject"
        self._answer(number, method.delivery_tag, method.multiple, outcome)

    def basic_reject(self, number, method):
        self.basic_nack(number, spec.Basic.Nack(method.delivery_tag, False, method.requeue))

    def basic_recover(self, number, _):
        deliveries, self.channels[number].unacked = self.channels[number].unacked, {}
        self._settle(deliveries, "requeue", "consumer")

    def _answer(self, number, tag, multiple, outcome):
        channel = self.channels[number]
        if multiple and tag == 0:
            tags = list(channel.unacked)
        else:
            require(tag in channel.unacked, 406)
            tags = [other for other in channel.unacked if other <= tag] if multiple else [tag]
        deliveries = {tag: channel.unacked.pop(tag) for tag in tags}
        if channel.mode == "tx":
            channel.uncommitted_settlements.append((deliveries, outcome))
        else:
            self._settle(deliveries, outcome, "consumer")

    def _settle(self, deliveries, outcome, sender):
        for queue in self.queues.values():
            if own := [each for _, each in sorted(deliveries.items()) if each.queue == queue.name]:
                self._check_order(queue, own, outcome, sender)
                self._settle_in(queue, own, outcome, sender)

    def _check_order(self, queue, deliveries, outcome, sender):
        """RabbitMQ settles a run of tags consumer by consumer, and priority by priority."""
        dead_lettered = outcome == "reject" and "x-dead-letter-exchange" in queue.arguments
        if outcome == "ack" and not queue.consumers:
            return
        self._feed(queue.name, sender)
        if dead_lettered and len({each.entry.rank for each in deliveries}) > 1:
            raise Race("the order of these dead letters is not defined")
        if outcome == "requeue":
            order_shows = queue.consumers or queue.exceeds_limit(
                *(d.entry.message for d in deliveries)
            )
        else:
            order_shows = dead_lettered or (queue.consumers and queue.ready)
        # Each get counts as a consumer of its own.
        holders = {d.consumer.tag if d.consumer else d.entry.arrival for d in deliveries}
        if len(holders) > 1 and order_shows and sender != "close":
            raise Race("which consumer's messages are settled first is not defined")

    def _settle_in(self, queue, deliveries, outcome, sender):
        depth = len(queue.ready)
        for _, entry, consumer in deliveries:
            if consumer:
                consumer.held -= 1
            if outcome == "requeue":
                queue.ready = sorted([*queue.ready, entry._replace(redelivered=True)])
            elif outcome == "reject":
                self._dead_letter(queue, entry.message, "rejected")
            else:
                self.fates[queue.name]["acked"] += 1
        self._drop_excess(queue)
        if sender == "close" and len(queue.ready) == depth:
            raise Race("a queue may hear of a close late, and here nothing would show that it has")
        self._dispatch(queue)


def require(condition, reply_code):
    if not condition:
        raise Refusal(reply_code)
