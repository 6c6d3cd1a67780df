"""Short forms of what most tests do with a blocking pika channel."""

import contextlib

import pika
import pytest

from tests.support.waiting import wait_until

REPLY_NAMES = {
    311: "CONTENT_TOO_LARGE",
    320: "CONNECTION_FORCED",
    403: "ACCESS_REFUSED",
    404: "NOT_FOUND",
    405: "RESOURCE_LOCKED",
    406: "PRECONDITION_FAILED",
    501: "FRAME_ERROR",
    502: "SYNTAX_ERROR",
    503: "COMMAND_INVALID",
    504: "CHANNEL_ERROR",
    505: "UNEXPECTED_FRAME",
    506: "RESOURCE_ERROR",
    530: "NOT_ALLOWED",
    540: "NOT_IMPLEMENTED",
    541: "INTERNAL_ERROR",
}


def assert_reply(reply_code, reply_text, code, text):
    """`text` is all that follows the code's name, or only its start if it ends in "..."."""
    expected = f"{REPLY_NAMES[code]} - {text}"
    if text.endswith("..."):
        matches = reply_text.startswith(expected.removesuffix("..."))
    else:
        matches = reply_text == expected
    assert reply_code == code and matches, f"got {reply_code} {reply_text!r}, not {expected!r}"


@contextlib.contextmanager
def channel_error(code, text="..."):
    """The block must end with the broker closing the channel. See `assert_reply` for `text`."""
    with pytest.raises(pika.exceptions.ChannelClosedByBroker) as caught:
        yield
    assert_reply(caught.value.reply_code, caught.value.reply_text, code, text)


@contextlib.contextmanager
def connection_error(code, text="..."):
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker) as caught:
        yield
    assert_reply(caught.value.reply_code, caught.value.reply_text, code, text)


def named_connection(url, name):
    parameters = pika.URLParameters(url)
    parameters.client_properties = {"connection_name": name}
    return pika.BlockingConnection(parameters)


def wait_for_close(connection):
    """Read until the broker closes the connection, which raises. For use in `connection_error`."""
    wait_until(lambda: connection.process_data_events(0.01))


def temporary_queue(channel, arguments=None):
    """Declare a queue that ends with the connection, and return its name."""
    return channel.queue_declare("", exclusive=True, arguments=arguments).method.queue


def publish(channel, routing_key, *bodies, exchange="", **properties):
    for body in bodies:
        channel.basic_publish(exchange, routing_key, body, pika.BasicProperties(**properties))


def message_count(channel, queue):
    return channel.queue_declare(queue, passive=True).method.message_count


def consumer_count(channel, queue):
    return channel.queue_declare(queue, passive=True).method.consumer_count


def wait_for_count(channel, queue, count):
    wait_until(lambda: message_count(channel, queue) == count)


def exists(connection, queue=None, exchange=None):
    """Whether the queue, or else the exchange, is there. A locked queue is."""
    probe = connection.channel()
    try:
        if queue is not None:
            probe.queue_declare(queue, passive=True)
        else:
            probe.exchange_declare(exchange, passive=True)
    except pika.exceptions.ChannelClosedByBroker as error:
        assert error.reply_code in (404, 405), error
        return error.reply_code == 405
    probe.close()
    return True


def take(channel, queue, auto_ack=True):
    """Wait for a message and return its (method, properties, body)."""
    return wait_until(lambda: (got := channel.basic_get(queue, auto_ack))[0] and got)


def drain(channel, queue):
    """Take all that is in the queue now, and return the bodies."""
    bodies = []
    while (got := channel.basic_get(queue, auto_ack=True))[0]:
        bodies.append(got[2])
    return bodies


class Inbox:
    """A consumer that keeps each (method, properties, body). Options are `basic_consume`'s."""

    def __init__(self, channel, queue, **options):
        self.channel = channel
        self.deliveries = []
        self.tag = channel.basic_consume(
            queue, lambda _, *delivery: self.deliveries.append(delivery), **options
        )

    @property
    def bodies(self):
        return [body for _, _, body in self.deliveries]

    def wait_for(self, count):
        """Wait until at least `count` messages have come in all, and return their bodies."""

        def arrived():
            self.channel.connection.process_data_events(0)
            return len(self.deliveries) >= count

        wait_until(arrived)
        return self.bodies
