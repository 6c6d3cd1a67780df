"""Reading a stream with a blocking pika channel."""

from tests.support.amqp import Inbox

STREAM = {"x-queue-type": "stream"}


def read(channel, stream, offset, prefetch=100, **arguments):
    channel.basic_qos(prefetch_count=prefetch)
    start = {} if offset is None else {"x-stream-offset": offset}
    return Inbox(channel, stream, arguments=start | arguments)


def offsets(inbox):
    return [properties.headers["x-stream-offset"] for _, properties, _ in inbox.deliveries]
