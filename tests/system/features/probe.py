"""A publisher beside all flows, whom nothing but the broker itself can hold up."""

import time

import pika

from tests.system.features.client import Client

PROBE_BODY = b"is anybody there?"


class Probe(Client):
    def __init__(self, node):
        super().__init__(None, node.root)
        self.confirmed_at = time.monotonic()

    def work(self):
        with self.channel() as channel:
            channel.confirm_delivery()
            channel.queue_declare("probe", durable=True, arguments={"x-max-length": 1})
            while not self.stopping.wait(0.4):
                channel.basic_publish(
                    "", "probe", PROBE_BODY, pika.BasicProperties(delivery_mode=2)
                )
                self.confirmed_at = time.monotonic()
