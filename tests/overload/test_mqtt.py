"""MQTT clients keep to the budgets that all connections share."""

import contextlib
from random import Random

from tests.overload.conftest import MIB
from tests.support.api import Api
from tests.support.memory import memory
from tests.support.mqtt import LISTENERS, Mqtt
from tests.support.waiting import wait_until


def test_half_sent_packets_wait_in_the_log_and_arrive_whole(start):
    daemon = start(LISTENERS + "message_memory = 4MiB")
    with contextlib.ExitStack() as stack:
        reader, *clients = [
            stack.enter_context(Mqtt(daemon.port_of("mqtt"))).connect() for _ in range(31)
        ]
        before, noise = memory(daemon), Random(0).randbytes(4_000_000)
        for number, client in enumerate(clients):
            client.socket.sendall(client.publish_packet("t", noise[number:] + b"!", 1)[:-1])
        api = Api(daemon)
        wait_until(lambda: sum(each["recv_oct"] for each in api.get("connections")) > 120_000_000)
        assert memory(daemon) - before < 80 * MIB  # They have sent 114 MiB.
        reader.subscribe(("t", 1))
        for number, client in enumerate(clients):
            client.socket.sendall(b"!")
            client.expect("PUBACK")
            assert reader.message().body == noise[number:] + b"!"
