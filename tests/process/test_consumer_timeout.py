"""A delivery left unacknowledged for too long closes its channel."""

import time

import pytest

from tests.support.daemon import Daemon
from tests.support.raw import RawClient
from tests.support.topology import HOUR

TIMEOUT_MS = 500


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    config = f"consumer_timeout = {TIMEOUT_MS}\n"
    with Daemon(tmp_path_factory.mktemp("timeout"), config=config) as daemon:
        yield daemon


@pytest.fixture
def client(impatient):
    with RawClient(impatient.url).login() as client:
        yield client


def hold(client, channel, arguments=None, how="consume"):
    """Leave a message of a new queue unacknowledged on this channel, and return the queue."""
    queue = client.call("queue.declare", channel, exclusive=True, arguments=arguments).queue
    client.publish(queue, b"held", channel=channel)
    if how == "get":
        client.get(queue, channel, no_ack=False)
    else:
        client.call("basic.consume", channel, queue=queue, no_ack=how == "auto-ack")
        client.expect("basic.deliver")
    return queue


def expect_timeout(client, channel):
    # Client libraries recognise the timeout by how RabbitMQ's text starts.
    text = f"delivery acknowledgement on channel {channel} timed out..."
    return client.expect_close("channel", 406, text, method="").reply_text


@pytest.mark.parametrize("how", ["consume", "get"])
def test_the_error_names_queue_and_setting_and_the_message_is_requeued(client, how):
    start = time.monotonic()
    queue = hold(client, 1, how=how)
    text = expect_timeout(client, 1)
    assert time.monotonic() - start >= TIMEOUT_MS / 1000 - 0.005
    assert queue in text and "consumer_timeout" in text
    client.call("channel.open")
    message = client.get(queue)
    assert (message.body, message.redelivered) == (b"held", True)


def test_only_an_overdue_delivery_closes_a_channel(client):
    for channel in range(2, 6):
        client.call("channel.open", channel)
    hold(client, 2, how="auto-ack")
    hold(client, 3)
    client.send("basic.ack", 3, delivery_tag=1)
    hold(client, 4, {"x-consumer-timeout": HOUR})
    client.call("basic.consume", 5, queue=client.call("queue.declare", 5, exclusive=True).queue)
    hold(client, 1)
    expect_timeout(client, 1)
    for channel in range(2, 6):
        client.call("basic.qos", channel)


def test_acking_newer_deliveries_does_not_excuse_an_old_one(client):
    patient = hold(client, 1, {"x-consumer-timeout": HOUR})
    overdue = hold(client, 1)
    hold(client, 1)
    client.send("basic.ack", delivery_tag=3)
    text = expect_timeout(client, 1)
    assert overdue in text and patient not in text


def test_a_queue_can_set_a_shorter_time_than_the_default(daemon):
    with RawClient(daemon.url).login() as client:
        client.call("channel.open", 2)
        hold(client, 2)
        queue = hold(client, 1, {"x-consumer-timeout": 100})
        assert queue in expect_timeout(client, 1)
        client.send("basic.ack", 2, delivery_tag=1)
        client.call("basic.qos", 2)
