"""Brokers of a test's own, and the means to push them."""

import contextlib
import socket

import pytest

from tests.support.daemon import Daemon
from tests.support.raw import BODY, RawClient, encode_properties, frame, header_frame, method_frame

MIB = 1 << 20


def message(queue, body, channel=1, **properties):
    """The frames of one publish, for a body that fits one."""
    return (
        method_frame("basic.publish", channel, routing_key=queue)
        + header_frame(len(body), encode_properties(**properties), channel)
        + frame(BODY, channel, body)
    )


def count(client, queue):
    return client.call("queue.declare", queue=queue, passive=True).message_count


def send_until_stalled(client, data, most):
    """Repeat `data` until the broker stops reading. Returns how many bytes it took."""
    sent = 0
    client.socket.settimeout(1.5)
    with contextlib.suppress(TimeoutError):
        while sent < most:
            sent += client.socket.send(memoryview(data)[sent % len(data) :])
    client.socket.settimeout(30)
    return sent


@pytest.fixture
def start(tmp_path):
    """`start(config)` gives a daemon whose `login()` opens raw clients."""
    with contextlib.ExitStack() as stack:

        def start(config="", *flags):
            daemon = stack.enter_context(Daemon(tmp_path, *flags, config=config))

            def login(*capabilities, **tuning):
                client = stack.enter_context(RawClient(daemon.url, timeout=30))
                client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 256 * 1024)
                return client.login(capabilities, **tuning)

            daemon.login = login
            return daemon

        yield start
