"""The consumer at each end of a flow. It writes down every copy that it acknowledges."""

import time
from random import Random
from typing import NamedTuple

from tests.system.features.client import Client


class Delivery(NamedTuple):
    number: int
    is_redelivered: bool
    time: float


class Consumer(Client):
    def __init__(self, flow, station, queue, prefetch):
        super().__init__(flow, station.site)
        self.queue = queue
        self.prefetch = prefetch
        self.is_last = queue == station.queue
        self.offset = 0 if self.is_last and station.is_stream else None
        before = flow.carriers[: flow.stations.index(station)]
        self.keeps_signature = all(carrier.keeps_signature for carrier in before)
        self.deliveries = []
        self.strangers = []  # Messages that nobody sent, or that were changed on their way.
        self.over_limit = []  # Messages that came while their key was at its concurrency.
        # Conditions set these.
        self.is_away = False
        self.pause_seconds = 0
        self.requeue_share = 0
        self.leaving_share = 0
        self._random = Random(queue)

    def numbers(self):
        return [delivery.number for delivery in list(self.deliveries)]

    def work(self):
        if self.is_away:
            self.stopping.wait(0.1)
            return
        with self.channel() as channel:
            channel.basic_qos(prefetch_count=self.prefetch)
            for delivery in self.deliveries_on(channel):
                if self.is_away or self.stopping.is_set():
                    return
                if delivery[0]:
                    self._handle(channel, *delivery)
                    if self._random.random() < self.leaving_share:
                        return

    def deliveries_on(self, channel):
        start = None if self.offset is None else {"x-stream-offset": self.offset}
        return channel.consume(self.queue, arguments=start, inactivity_timeout=0.2)

    def _fails_at_first(self, message, method):
        every = self.is_last and self.flow.fails_every
        return every and message.number % every == 1 and not method.redelivered

    def _handle(self, channel, method, properties, body):
        time.sleep(self.pause_seconds)
        if self.offset is not None:
            self.offset = properties.headers["x-stream-offset"] + 1
        message = self.flow.traffic.identify(properties, body, self.keeps_signature)
        every = self.is_last and self.flow.rejects_every
        if message is None:
            self.strangers.append(f"{properties.message_id!r}: {len(body)} B, {body[:20]!r}")
        elif self._random.random() < self.requeue_share or self._fails_at_first(message, method):
            return channel.basic_reject(method.delivery_tag, requeue=True)
        elif every and message.number % every == every - 1:
            return channel.basic_reject(method.delivery_tag, requeue=False)
        else:
            self.deliveries.append(Delivery(message.number, method.redelivered, time.monotonic()))
        channel.basic_ack(method.delivery_tag)
        if message and self.is_last and properties.reply_to:
            # An alarm would block this connection, and its acks behind the reply, until it ends.
            channel.basic_publish("", properties.reply_to, b"%d" % message.number)
