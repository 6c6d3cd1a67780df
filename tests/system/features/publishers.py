"""The ways to publish. None sends a message again that may have arrived, unless the broker is
to drop the copy, so any repeat is the broker's.
"""

import base64

import pika

from tests.system.drawing import MIB, Registry
from tests.system.features.client import Client
from tests.system.traffic import STRAY_KEY

PUBLISHERS = Registry()


class Publisher(Client):
    def __init__(self, flow):
        station = flow.stations[0]
        super().__init__(flow, station.site)
        self.route = station.route
        self.confirmed = set()
        self.refused = set()
        self.last_number = None  # Set when the run nears its end.
        self.is_done = False

    @staticmethod
    def fits(flow):
        return True

    @property
    def sends_twice(self):
        """A queue remembers only what waits or was consumed, and shields no other queue."""
        flow, station = self.flow, self.flow.stations[0]
        consumes_all = not flow.promise.losses | flow.promise.kept and station.drain in (
            None,
            *flow.links,
        )
        queue_deduplicates = "x-cache-size" in station.arguments and not self.route.twin
        return self.route.deduplicates or (queue_deduplicates and consumes_all)

    def bursts(self, pause):
        traffic = self.flow.traffic
        while not self.stopping.is_set():
            self.is_done = self.last_number is not None and len(traffic.messages) > self.last_number
            if not self.is_done:
                yield traffic.next_burst()
            pause(traffic.pause_seconds)

    def key(self, message):
        return STRAY_KEY if message.is_stray else self.route.key

    def send(self, channel, message, **more):
        properties = pika.BasicProperties(**self.flow.traffic.properties(message), **more)
        channel.basic_publish(self.route.exchange, self.key(message), message.body, properties)

    def unanswered(self, numbers):
        """Those of these delivered messages whose reply it still awaits."""
        return set()


@PUBLISHERS.add(4)
class Confirms(Publisher):
    def prepare(self, channel):
        """Returns more properties for each message."""
        return {}

    def work(self):
        with self.channel() as channel:
            channel.confirm_delivery()
            more = self.prepare(channel)
            for burst in self.bursts(channel.connection.sleep):
                for message in burst:
                    try:
                        self.send(channel, message, **more)
                        self.confirmed.add(message.number)
                        if self.sends_twice and message.number % 4 == 1 and not message.is_stray:
                            self.send(channel, message, **more)
                    except pika.exceptions.NackError:
                        self.refused |= {message.number} - self.confirmed


@PUBLISHERS.add(3)
class DirectReplyTo(Confirms):
    def __init__(self, flow):
        super().__init__(flow)
        self.answered = set()
        flow.promise.has_replies = True

    @staticmethod
    def fits(flow):
        return not flow.links  # A reply cannot leave its virtual host.

    def prepare(self, channel):
        def note(_channel, _method, _properties, body):
            self.answered.add(int(body))

        channel.basic_consume("amq.rabbitmq.reply-to", note, auto_ack=True)
        return {"reply_to": "amq.rabbitmq.reply-to"}

    def unanswered(self, numbers):
        return set() if self.errors or self.flow.promise.interruptions else numbers - self.answered


@PUBLISHERS.add(3)
class Transactions(Publisher):
    def work(self):
        with self.channel() as channel:
            channel.tx_select()
            for burst in self.bursts(channel.connection.sleep):
                numbers = {message.number for message in burst}
                for message in burst:
                    self.send(channel, message)
                if min(numbers) % 11 == 10:
                    self.refused |= numbers
                    channel.tx_rollback()
                    continue
                try:
                    channel.tx_commit()
                except pika.exceptions.ChannelClosedByBroker as error:
                    if error.reply_code != 406 or not self.flow.promise.may_refuse:
                        raise
                    self.refused |= numbers
                    return
                self.confirmed |= numbers


@PUBLISHERS.add()
class Http(Publisher):
    @staticmethod
    def fits(flow):
        return not flow.traffic.is_flood and flow.traffic.largest <= 16 * MIB

    def work(self):
        path = ("exchanges", self.site.vhost, self.route.exchange or "amq.default", "publish")
        for burst in self.bursts(self.stopping.wait):
            for message in burst:
                body = {
                    "routing_key": self.key(message),
                    "properties": self.flow.traffic.properties(message),
                    "payload": base64.b64encode(message.body).decode(),
                    "payload_encoding": "base64",
                }
                status, answer = self.site.request("POST", *path, body=body)
                if status == 200 and answer["routed"]:
                    self.confirmed.add(message.number)
