"""`x-expires` deletes a queue that nobody uses."""

import time

import pytest

from tests.support.amqp import Inbox, drain, exists, publish, take, temporary_queue
from tests.support.topology import (
    bound_queue,
    dead_letters_to,
    new_exchange,
    outcome,
    shared_queue,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("confirming")

LEASE = {"x-expires": 400}


def is_gone(channel, queue):
    """Found out by publishing, because a passive declare would renew the lease."""
    return outcome(channel, queue) == "returned"


def test_an_unused_queue_goes_after_its_time_though_it_is_published_to(channel):
    start = time.monotonic()
    queue = shared_queue(channel, LEASE, durable=True)
    wait_until(lambda: is_gone(channel, queue))
    assert time.monotonic() - start >= 0.39
    assert not exists(channel.connection, queue)


@pytest.mark.parametrize("use", ["get", "declare", "passive declare"])
def test_use_renews_the_lease(channel, use):
    queue, unused = shared_queue(channel, LEASE), shared_queue(channel, {"x-expires": 600})

    def use_until_the_other_is_gone():
        if use == "get":
            channel.basic_nack(take(channel, queue, auto_ack=False)[0].delivery_tag)
        else:
            channel.queue_declare(queue, passive=use != "declare", arguments=LEASE)
        return is_gone(channel, unused)

    publish(channel, queue, b"kept")
    wait_until(use_until_the_other_is_gone)
    assert drain(channel, queue) == [b"kept"]


@pytest.mark.parametrize("end", ["cancel", "close"])
def test_a_consumer_holds_it_and_the_time_runs_from_its_end(channel, end):
    queue = shared_queue(channel, LEASE)
    inbox = Inbox(channel.connection.channel(), queue)
    unused = shared_queue(channel, {"x-expires": 450})
    wait_until(lambda: is_gone(channel, unused))
    assert not is_gone(channel, queue)
    start = time.monotonic()
    if end == "cancel":
        inbox.channel.basic_cancel(inbox.tag)
    else:
        inbox.channel.close()
    wait_until(lambda: is_gone(channel, queue))
    assert time.monotonic() - start >= 0.39


def test_its_messages_go_with_it_unacked_or_not_and_are_not_dead_lettered(channel):
    dead = temporary_queue(channel)
    queue = shared_queue(channel, LEASE | dead_letters_to(dead))
    publish(channel, queue, b"unacked", b"ready")
    take(channel, queue, auto_ack=False)
    wait_until(lambda: is_gone(channel, queue))
    channel.basic_reject(1, requeue=False)
    assert drain(channel, dead) == []


def test_its_bindings_go_too_and_so_does_an_auto_delete_exchange(channel):
    exchange = new_exchange(channel, auto_delete=True)
    bound_queue(channel, exchange, "k", LEASE)
    wait_until(lambda: not exists(channel.connection, exchange=exchange))


def test_the_lease_of_a_deleted_queue_does_not_end_its_namesake(channel):
    queue = shared_queue(channel, LEASE)
    channel.queue_delete(queue)
    channel.queue_declare(queue, exclusive=True)
    unused = shared_queue(channel, {"x-expires": 450})
    wait_until(lambda: is_gone(channel, unused))
    assert not is_gone(channel, queue)
