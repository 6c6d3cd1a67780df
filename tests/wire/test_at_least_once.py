"""Quorum queues that keep a dead letter until a queue takes it."""

import pytest

from tests.support.amqp import message_count, publish, take
from tests.support.topology import deaths


@pytest.fixture
def source(channel, declare, unique):
    """The name of a queue that is not there yet, and a way to reject a message towards it."""
    target = unique("target")

    def reject():
        arguments = {
            "x-queue-type": "quorum",
            "x-overflow": "reject-publish",
            "x-dead-letter-strategy": "at-least-once",
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": target,
        }
        queue = declare.queue(arguments, durable=True)
        publish(channel, queue, b"dead")
        channel.basic_reject(take(channel, queue, auto_ack=False)[0].delivery_tag, requeue=False)
        assert message_count(channel, queue) == 0
        return queue

    yield target, reject
    channel.queue_delete(target)


def test_dead_letter_with_a_route_goes_at_once(channel, source):
    target, reject = source
    channel.queue_declare(target, durable=True)
    queue = reject()
    assert deaths(take(channel, target)[1]) == [(queue, "rejected", 1)]


@pytest.mark.differs("RabbitMQ waits three minutes between tries")
def test_dead_letter_waits_for_a_route(channel, source):
    target, reject = source
    reject()
    channel.queue_declare(target, durable=True)
    method, properties, body = take(channel, target)
    assert (method.routing_key, body) == (target, b"dead")
    assert [death["count"] for death in properties.headers["x-death"]] == [1]


@pytest.mark.differs("RabbitMQ waits three minutes between tries")
def test_dead_letter_waits_for_room(channel, source):
    target, reject = source
    channel.queue_declare(target, arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
    publish(channel, target, b"filler")
    reject()
    assert [take(channel, target)[2] for _ in range(2)] == [b"filler", b"dead"]
