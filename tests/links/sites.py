"""A virtual host of a test's own, on Leveret or on RabbitMQ, and the links that it runs."""

from urllib.parse import quote

import pika

from tests.support.amqp import message_count
from tests.support.operator import Operator
from tests.support.waiting import wait_until

QUORUM = {"x-queue-type": "quorum"}


def numbers(count, first=0):
    return [b"%d" % number for number in range(first, first + count)]


class Site(Operator):
    def __enter__(self):
        self.call("PUT", "vhosts", self.vhost, body={})
        self.permit("guest")
        self.reconnect()
        return self

    def reconnect(self):
        self.amqp = self.channel()

    def is_leveret(self):
        return self.call("GET", "overview")["product_name"] == "Leveret"

    def uri(self, login="guest:guest", port=None):
        port = port or self.broker.port
        return f"amqp://{login}@127.0.0.1:{port}/{quote(self.vhost, safe='')}"

    def seen_from(self, site):
        """A URI with no host if both are on one broker."""
        local = f"amqp:///{quote(self.vhost, safe='')}"
        return local if site.broker is self.broker else self.uri()

    def declare(self, *queues, **arguments):
        for queue in queues:
            self.amqp.queue_declare(queue, durable=True, arguments=arguments)

    def fill(self, key, bodies, exchange="", **properties):
        """Persistent, with one wait for all of them."""
        properties = pika.BasicProperties(**{"delivery_mode": 2} | properties)
        with self.connect() as connection:
            channel = connection.channel()
            channel.tx_select()
            for body in bodies:
                channel.basic_publish(exchange, key, body, properties)
            channel.tx_commit()

    def ready(self, queue):
        return message_count(self.amqp, queue)

    def await_ready(self, queue, count):
        wait_until(lambda: self.ready(queue) == count, 30)

    def receive(self, queue, count):
        """The next (method, properties, body) of so many messages. The rest stay."""
        got = []
        with self.connect() as connection:
            channel = connection.channel()
            channel.basic_qos(prefetch_count=min(count, 65535))
            for delivery in channel.consume(queue, inactivity_timeout=30):
                assert delivery[0], f"only {len(got)} of {count} came"
                got.append(delivery)
                if len(got) == count:
                    channel.cancel()
                    channel.basic_ack(delivery[0].delivery_tag, multiple=True)
                    return got

    def bodies(self, queue, count):
        return [body for _, _, body in self.receive(queue, count)]

    def replay(self, stream, last):
        """Its bodies, from the first up to this one."""
        got = []
        with self.connect() as connection:
            channel = connection.channel()
            channel.basic_qos(prefetch_count=65535)
            start = {"x-stream-offset": "first"}
            for method, _, body in channel.consume(stream, arguments=start, inactivity_timeout=30):
                assert method, f"only {len(got)} came"
                got.append(body)
                if body == last:
                    return got

    def drain(self, queue):
        return self.bodies(queue, count) if (count := self.ready(queue)) else []

    def drain_until(self, queue, last):
        """The bodies without their repeats, once this one has come."""
        seen = []
        wait_until(lambda: seen.extend(self.drain(queue)) or last in seen, 40)
        return list(dict.fromkeys(seen))

    def put_parameter(self, component, name, **value):
        """In a key, `_` stands for `-`. Returns the status and the answer."""
        value = {key.replace("_", "-"): each for key, each in value.items()}
        return self.request("PUT", "parameters", component, self.vhost, name, body={"value": value})

    def shovel(self, source, target, name="s", **value):
        """From the queue `in` to the queue `out`, but for the keys that are given or None."""
        usual = {"src_uri": source.seen_from(self), "dest_uri": target.seen_from(self)}
        usual |= {"src_queue": "in", "dest_queue": "out", "reconnect_delay": 1}
        value = {key: each for key, each in (usual | value).items() if each is not None}
        status, answer = self.put_parameter("shovel", name, **value)
        assert status < 300, answer

    def federate(self, upstream, pattern="^x$", name="u", **value):
        value = {"uri": upstream.seen_from(self), "reconnect_delay": 1} | value
        status, answer = self.put_parameter("federation-upstream", name, **value)
        assert status < 300, answer
        self.set_policy("federate", pattern, {"federation-upstream-set": "all"})

    def links(self):
        return self.call("GET", "federation-links", self.vhost)

    def await_links(self, count=1, status="running"):
        wait_until(lambda: [each["status"] for each in self.links()] == [status] * count, 30)
        return self.links()

    def copied_keys(self, exchange="x"):
        """Of the bindings that links have made to an exchange here."""
        bindings = self.call("GET", "bindings", self.vhost)
        copies = [each for each in bindings if "x-bound-from" in each["arguments"]]
        return sorted(each["routing_key"] for each in copies if each["source"] == exchange)

    def await_copies(self, *keys, exchange="x"):
        wait_until(lambda: self.copied_keys(exchange) == sorted(keys), 30)

    def subscribe(self, queue, *keys):
        self.amqp.exchange_declare("x", "topic", durable=True)
        self.declare(queue)
        for key in keys:
            self.amqp.queue_bind(queue, "x", key)

    def shovels(self):
        return {each["name"]: each for each in self.call("GET", "shovels", self.vhost)}

    def await_shovel(self, state="running", reason="", name="s", **fields):
        seen = {}

        def is_so():
            seen.clear()
            seen.update(self.shovels().get(name, {}))
            has_fields = seen.items() >= (fields | {"state": state}).items()
            return has_fields and reason in seen.get("reason", "")

        try:
            wait_until(is_so, 30)
        except AssertionError:
            raise AssertionError(f"the shovel is still {seen}") from None
        return seen
