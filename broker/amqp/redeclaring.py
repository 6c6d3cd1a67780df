"""Many clients declare a queue before each publish, so a queue remembers the request that fits it.

That holds until the definitions change. The right to declare is checked each time.
"""

from typing import Final

from leveret.broker.amqp.channel import AmqpChannel
from leveret.broker.queues.queue import Queue
from leveret.protocol.methods import encode_declare_ok
from leveret.protocol.strings import to_text

_NAME_AT: Final = 7  # After the method, the ticket and the name's length.
_LONGEST_REQUEST: Final = 1024
_PASSIVE_EXCLUSIVE_OR_NOWAIT: Final = 0b10101


def queue_in(channel: AmqpChannel, request: bytes) -> Queue | None:
    """The queue that a plain `queue.declare` names, if it exists. The request may be malformed."""
    if not _NAME_AT < len(request) <= _LONGEST_REQUEST:
        return None
    end = _NAME_AT + request[_NAME_AT - 1]
    if end >= len(request) or request[end] & _PASSIVE_EXCLUSIVE_OR_NOWAIT:
        return None
    return channel.operations.vhost.queues.get(to_text(request[_NAME_AT:end]))


def remember(queue: Queue, request: bytes) -> None:
    """The request has just been granted."""
    queue.fitting_request, queue.fitting_version = request, queue.context.shared.version


def answer_again(channel: AmqpChannel, queue: Queue, request: bytes) -> bool:
    """Returns False, having done nothing, unless the queue remembers this request."""
    if queue.fitting_version != queue.context.shared.version or queue.fitting_request != request:
        return False
    operations = channel.operations
    operations.declare_again(queue)
    channel.last_queue = queue.name
    channel.output.catch_up()
    channel.output.hold_for(operations.batch)
    channel.send_method(encode_declare_ok(queue.name, queue.depth.count, len(queue.consumers.all)))
    return True
