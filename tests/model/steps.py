"""Random steps that mostly make sense in the model's present state, and sometimes do not."""

import itertools
import random

from pika import spec

from tests.model.model import Message, Step

CHANNELS = 1, 2, 3
MOST_QUEUES = 4
KEYS = "a", "b", "a.b", "a.b.c"
PATTERNS = *KEYS, "#", "*", "a.*", "a.#", "#.b.#", "*.*.c"
WEIGHTS = {
    "publish": 34,
    "settle": 18,
    "get": 9,
    "bind": 8,
    "consume": 4,
    "end_transaction": 12,
    "declare_queue": 3,
    "declare_exchange": 3,
    "qos": 3,
    "cancel": 2,
    "select_mode": 4,
    "unbind": 1.5,
    "close": 1,
    "recover": 0.5,
    "purge": 0.5,
    "delete_queue": 0.7,
    "delete_exchange": 0.5,
}


class Steps:
    """Each proposal is a method, or None if there is nothing to apply it to."""

    def __init__(self, seed, prefix):
        self.random = random.Random(seed)
        self.prefix = prefix
        self.serial = itertools.count(1)
        self.exchange_names = [f"{prefix}x{n}" for n in range(3)]

    def propose(self, model):
        self.model = model
        self.number = self.pick(*CHANNELS)
        if not (channel := model.channels.get(self.number)):
            return Step(self.number, spec.Channel.Open())
        self.channel = channel
        if len(model.queues) < 2:
            action = "declare_queue"
        elif not model.exchanges:
            action = "declare_exchange"
        else:
            [action] = self.random.choices(list(WEIGHTS), WEIGHTS.values())
        method = getattr(self, action)()
        if method is None:
            return self.propose(model)
        return Step(self.number, method, self.message(method) if action == "publish" else None)

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def queue(self):
        return f"{self.prefix}missing" if self.chance(0.01) else self.pick(*self.model.queues)

    def exchange(self):
        return self.pick(*(self.exchange_names if self.chance(0.03) else self.model.exchanges))

    def headers(self):
        return {name: self.pick(1, 2) for name in ("size", "shape") if self.chance(0.6)}

    def declare_exchange(self):
        name = self.pick(*self.exchange_names)
        if name in self.model.exchanges and self.chance(0.9):
            return None
        durable = self.chance(0.7)
        return spec.Exchange.Declare(
            exchange=name,
            type=self.pick("direct", "fanout", "topic", "topic", "headers"),
            durable=durable,
            auto_delete=not durable and self.chance(0.5),
            arguments={"alternate-exchange": self.pick(*self.exchange_names)}
            if self.chance(0.3)
            else {},
        )

    def delete_exchange(self):
        return spec.Exchange.Delete(exchange=self.exchange(), if_unused=self.chance(0.3))

    def declare_queue(self):
        if len(self.model.queues) >= MOST_QUEUES:
            queue = self.pick(*self.model.queues.values())
            return spec.Queue.Declare(
                queue=queue.name,
                durable=queue.durable != self.chance(0.1),
                auto_delete=queue.auto_delete,
                arguments=queue.arguments,
            )
        arguments = {}
        if self.chance(0.3):
            arguments["x-max-priority"] = self.pick(1, 3)
        if self.chance(0.4):
            arguments["x-max-length"] = self.pick(0, 1, 2, 3, 5)
        if self.chance(0.15):
            arguments["x-max-length-bytes"] = self.pick(10, 30)
        if self.chance(0.4):
            arguments["x-overflow"] = self.pick("drop-head", "reject-publish", "reject-publish-dlx")
        if self.model.queues and self.chance(0.35):
            arguments["x-dead-letter-exchange"] = ""
            arguments["x-dead-letter-routing-key"] = self.queue()
        elif self.chance(0.7):
            arguments["x-dead-letter-exchange"] = self.pick(*self.exchange_names)
            if self.chance(0.5):
                arguments["x-dead-letter-routing-key"] = self.pick(*KEYS)
        # Names are never reused: RabbitMQ sends a late ack to the new queue of the same name.
        return spec.Queue.Declare(
            queue=f"{self.prefix}q{next(self.serial)}",
            durable=self.chance(0.7),
            auto_delete=self.chance(0.15),
            arguments=arguments,
        )

    def delete_queue(self):
        return spec.Queue.Delete(
            queue=self.queue(), if_unused=self.chance(0.2), if_empty=self.chance(0.2)
        )

    def purge(self):
        return spec.Queue.Purge(queue=self.queue())

    def bind(self):
        source, arguments = self.exchange(), {}
        exchange_type = getattr(self.model.exchanges.get(source), "type", None)
        if exchange_type == "headers":
            arguments = self.headers() | self.pick({}, {"x-match": "all"}, {"x-match": "any"})
        key = self.pick(*(PATTERNS if exchange_type == "topic" else KEYS))
        if self.chance(0.25):
            return spec.Exchange.Bind(0, self.exchange(), source, key, arguments=arguments)
        return spec.Queue.Bind(0, self.queue(), source, key, arguments=arguments)

    def unbind(self):
        source = self.pick(*self.model.exchanges)
        if not (bindings := self.model.exchanges[source].bindings):
            return None
        binding = self.pick(*bindings)
        key = binding.key if self.chance(0.9) else "unbound"
        kind = spec.Queue if binding.destination in self.model.queues else spec.Exchange
        return kind.Unbind(0, binding.destination, source, key, arguments=binding.arguments)

    def publish(self):
        if self.chance(0.4):
            return spec.Basic.Publish(0, "", self.queue(), mandatory=self.chance(0.5))
        return spec.Basic.Publish(0, self.exchange(), self.pick(*KEYS), mandatory=self.chance(0.5))

    def message(self, publish):
        return Message(
            publish.exchange,
            publish.routing_key,
            body=b"m%d" % next(self.serial) + b"." * self.pick(0, 0, 3, 9),
            priority=self.pick(None, 0, 1, 2, 9),
            persistent=self.chance(0.7),
            headers=self.headers(),
        )

    def get(self):
        return spec.Basic.Get(queue=self.queue(), no_ack=self.chance(0.15))

    def qos(self):
        return spec.Basic.Qos(prefetch_count=self.pick(0, 1, 1, 2, 3))

    def consume(self):
        serial = next(self.serial)
        # Where a consumer that was full rejoins the rotation is not defined, so only those that
        # are never full share a priority.
        priority = {"x-priority": self.pick(serial, -serial)} if self.channel.prefetch else {}
        if not priority and self.chance(0.6):
            return self.qos()
        return spec.Basic.Consume(
            queue=self.queue(),
            consumer_tag=f"c{serial}",
            no_ack=self.chance(0.15),
            exclusive=self.chance(0.05),
            arguments=priority,
        )

    def cancel(self):
        consumers = [c for queue in self.model.queues.values() for c in queue.consumers]
        tags = [consumer.tag for consumer in consumers if consumer.channel == self.number]
        return spec.Basic.Cancel(self.pick(*tags)) if tags else None

    def settle(self):
        if not self.channel.unacked:
            return None
        tag, multiple = self.pick(*self.channel.unacked), self.chance(0.3)
        if self.chance(0.02):
            tag, multiple = self.random.randint(1, self.channel.last_tag + 1), False
        elif multiple and self.chance(0.3):
            tag = 0
        if self.chance(0.3):
            return spec.Basic.Ack(tag, multiple)
        if multiple or self.chance(0.5):
            return spec.Basic.Nack(tag, multiple, requeue=self.chance(0.4))
        return spec.Basic.Reject(tag, requeue=self.chance(0.4))

    def recover(self):
        return spec.Basic.Recover(requeue=True)

    def select_mode(self):
        if self.channel.mode == "plain" or self.chance(0.1):
            return self.pick(spec.Confirm, spec.Tx).Select()
        return None

    def end_transaction(self):
        if self.channel.mode == "tx" or self.chance(0.02):
            return spec.Tx.Commit() if self.chance(0.75) else spec.Tx.Rollback()
        return None

    def close(self):
        return spec.Channel.Close(200, "", 0, 0)
