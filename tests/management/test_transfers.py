"""Answers to clients that leave, dawdle or lose their rights, and the cost of a large request."""

import base64
import contextlib
import http.client
import json
import socket
import time
from urllib.parse import quote

import pytest

from tests.management.test_guards import LOGIN, _answers, head, read_to_the_end
from tests.support.amqp import publish
from tests.support.api import Api
from tests.support.daemon import Daemon
from tests.support.memory import memory
from tests.support.waiting import wait_until

TAKE = json.dumps({"count": 9, "ackmode": "ack_requeue_false"})


def asking_to_get(api):
    """A client with little room. Its request leaves when it closes or is uncorked."""
    client = socket.socket()
    client.settimeout(20)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
    client.connect(("127.0.0.1", api.broker.management_port))
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, True)
    path = f"/api/queues/{quote(api.vhost, safe='')}/q/get"
    login = base64.b64encode(":".join(api.login).encode()).decode()
    text = head(f"POST {path}", f"Content-Length: {len(TAKE)}\r\nConnection: close\r\n")
    client.sendall((text.replace(LOGIN, f"Authorization: Basic {login}\r\n") + TAKE).encode())
    return client


def getting(api):
    client = asking_to_get(api)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, False)
    assert client.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
    return client


def fill(channel, size, **arguments):
    channel.queue_declare("q", durable=True, arguments=arguments)
    channel.confirm_delivery()
    publish(channel, "q", *[b"x" * size] * 3)


def wait_for_all_to_be_back(api):
    wait_until(
        lambda: [each["redelivered"] for each in api.browse("queues/V/q/messages")] == [True] * 3
    )


def payloads(client):
    with client, contextlib.closing(http.client.HTTPResponse(client)) as response:
        response.begin()
        return [each["payload"] for each in json.load(response)]


def test_a_get_whose_client_has_gone_keeps_the_messages(api, channel):
    fill(channel, 1)
    asking_to_get(api).close()
    wait_for_all_to_be_back(api)


def test_a_get_whose_client_has_closed_its_half_is_answered(api, channel):
    fill(channel, 1)
    client = asking_to_get(api)
    client.shutdown(socket.SHUT_WR)
    assert payloads(client) == ["x"] * 3
    assert api.get("queues/V/q")["messages"] == 0


def test_an_answer_that_was_not_taken_costs_no_message_and_no_delivery(api, channel):
    fill(channel, 15_000, **{"x-queue-type": "quorum", "x-delivery-limit": 1})
    for _ in range(3):
        getting(api).close()
        wait_for_all_to_be_back(api)
    assert len(payloads(getting(api))) == 3


@pytest.mark.parametrize("path", ["users/{}", "permissions/V/{}"])
def test_an_answer_ends_with_the_right_to_it(api, channel, unique, path):
    fill(channel, 100_000)
    client = getting(api.user(name := unique(), "management", read=".*"))
    api.delete(path.format(name))
    assert not read_to_the_end(client).endswith(b"\r\n0\r\n\r\n")
    wait_for_all_to_be_back(api)


def test_a_slow_reader_is_served_and_one_that_has_stopped_is_logged(tmp_path, connect):
    with Daemon(tmp_path, config="handshake_timeout = 400") as daemon:
        api = Api(daemon)
        wait_until(lambda: _answers(api))
        channel = connect(daemon.url).channel()
        fill(channel, 2_000_000)
        with getting(api):
            publish(channel, "q", *[b"x" * 2_000_000] * 3)
            slow, until = getting(api), time.monotonic() + 3
            while time.monotonic() < until:  # For longer than the broker's patience.
                assert slow.recv(4096)
                time.sleep(0.02)
            assert read_to_the_end(slow).endswith(b"]\r\n0\r\n\r\n")
            wait_until(lambda: "it has stopped reading" in daemon.log)


def test_a_published_body_is_in_memory_twice_at_most(tmp_path):
    with Daemon(tmp_path) as daemon:
        api, size = Api(daemon), 50_000_000
        api.put("queues/V/q", durable=True)
        before = memory(daemon, "VmHWM")
        api.publish("q", "x" * size, delivery_mode=2)
        assert memory(daemon, "VmHWM") - before < 2.6 * size
