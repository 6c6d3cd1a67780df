"""Streams under the test clock, and across a restart."""

from datetime import UTC, datetime

from tests.support.amqp import message_count, publish
from tests.support.streams import STREAM, offsets, read


def numbers(*span):
    return [b"%d" % number for number in range(*span)]


def test_an_idle_stream_loses_what_is_too_old_and_its_offsets_go_on(broker, channel, connect):
    channel.queue_declare("s", durable=True, arguments=STREAM | {"x-max-age": "1h"})
    publish(channel, "s", *numbers(3000))
    assert message_count(channel, "s") == 3000
    broker.clock.advance(1800)
    publish(channel, "s", *numbers(3000, 3010))
    broker.clock.advance(1790)
    assert message_count(channel, "s") == 3010
    broker.clock.advance(20)
    assert message_count(channel, "s") == 10
    broker.restart()
    channel = connect().channel()
    assert read(channel, "s", "first").wait_for(10) == numbers(3000, 3010)
    broker.clock.advance(1800)
    assert message_count(channel, "s") == 0
    broker.restart()
    channel = connect().channel()
    inbox = read(channel, "s", "first")
    publish(channel, "s", b"new")
    assert (inbox.wait_for(1), offsets(inbox)) == ([b"new"], [3010])


def test_a_time_or_an_age_finds_the_very_message(broker, channel, connect):
    channel.queue_declare("s", durable=True, arguments=STREAM)
    times = {}
    for first in range(0, 4900, 700):
        broker.clock.advance(50)
        times[first] = datetime.fromtimestamp(broker.clock.now(), UTC)
        broker.clock.advance(10)
        publish(channel, "s", *numbers(first, first + 700), timestamp=1)
        assert message_count(channel, "s") == first + 700
    for _ in range(2):
        for first, time in times.items():
            assert read(connect().channel(), "s", time, 1).wait_for(1) == numbers(first, first + 1)
        assert read(connect().channel(), "s", "90s", 1).wait_for(1) == [b"3500"]
        broker.restart()


def test_a_reader_that_retention_overtakes_goes_on_from_the_oldest(broker, channel):
    channel.queue_declare("s", durable=True, arguments=STREAM | {"x-max-age": "1m"})
    publish(channel, "s", *[bytes(1 << 20)] * 3)  # Too large to be read ahead.
    inbox = read(channel, "s", "first", prefetch=1)
    inbox.wait_for(1)
    broker.clock.advance(70)
    publish(channel, "s", b"new")
    channel.basic_ack(1)
    inbox.wait_for(2)
    assert offsets(inbox) == [0, 3]
