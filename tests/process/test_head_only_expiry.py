"""`message_expiry = head` expires messages as RabbitMQ does."""

import subprocess

import pytest

from tests.support.amqp import drain, message_count, publish, take, wait_for_count
from tests.support.daemon import Daemon
from tests.support.topology import HOUR, deaths, outcome, outwait, queue_and_dead_letters


@pytest.fixture(scope="module")
def head_only_url(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("head"), config="message_expiry = head\n") as daemon:
        yield daemon.url


@pytest.fixture
def channel(head_only_url, connect):
    channel = connect(head_only_url).channel()
    channel.confirm_delivery()
    return channel


def test_a_stale_message_is_counted_until_it_reaches_the_head_but_never_delivered(channel):
    queue, dead = queue_and_dead_letters(channel)
    for body, ttl in (b"head", HOUR), (b"stale", 10), (b"tail", HOUR):
        publish(channel, queue, body, expiration=str(ttl))
    outwait(channel, 60)
    assert (message_count(channel, queue), drain(channel, dead)) == (3, [])
    assert drain(channel, queue) == [b"head", b"tail"]
    _, properties, body = take(channel, dead)
    assert (body, deaths(properties)) == (b"stale", [(queue, "expired", 1)])


def test_a_short_ttl_waits_for_a_longer_one_ahead(channel):
    queue, dead = queue_and_dead_letters(channel)
    publish(channel, queue, b"long", expiration="300")
    publish(channel, queue, b"short", expiration="10")
    wait_for_count(channel, dead, 2)
    assert drain(channel, dead) == [b"long", b"short"]


def test_a_stale_message_still_takes_room(channel):
    queue, _ = queue_and_dead_letters(channel, {"x-max-length": 2, "x-overflow": "reject-publish"})
    publish(channel, queue, b"head")
    publish(channel, queue, b"stale", expiration="10")
    outwait(channel, 60)
    assert outcome(channel, queue) == "nacked"


def test_the_head_of_a_priority_queue_is_its_highest_priority(channel):
    queue, dead = queue_and_dead_letters(channel, {"x-max-priority": 5})
    publish(channel, queue, b"high", priority=5)
    publish(channel, queue, b"low", expiration="10")
    outwait(channel, 60)
    assert (message_count(channel, queue), drain(channel, dead)) == (2, [])


def test_the_default_can_be_spelled_out(tmp_path, connect):
    with Daemon(tmp_path, config="message_expiry = each\n") as daemon:
        channel = connect(daemon.url).channel()
        queue, dead = queue_and_dead_letters(channel)
        publish(channel, queue, b"head")
        publish(channel, queue, b"short", expiration="10")
        assert take(channel, dead)[2] == b"short"


def test_any_other_value_stops_the_start(tmp_path):
    command = Daemon(tmp_path, config="message_expiry = tail\n").command()
    result = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert result.returncode != 0
    output = result.stdout + result.stderr
    assert "message_expiry" in output and "Traceback" not in output
