"""`basic.get` on one channel. Clients repeat one request, so it is decoded and checked once."""

from typing import Final, final

from leveret.broker.core.turns import Waiters
from leveret.broker.queues.work_queue import WorkQueue
from leveret.broker.sessions.channel import Channel
from leveret.broker.sessions.deliveries import Subscription
from leveret.protocol.errors import not_found
from leveret.protocol.frames import METHOD
from leveret.protocol.methods import decode_method, encode_method
from leveret.protocol.writer import FrameWriter

_EMPTY: Final = encode_method("basic.get-empty")


def queue_named(given: str, last_declared: str) -> str:
    if not given and not last_declared:
        raise not_found("no previously declared queue")
    return given or last_declared


@final
class Gets:
    def __init__(self, channel: Channel, writer: FrameWriter) -> None:
        self._channel = channel
        self._writer = writer
        self._receiver: Subscription | None = None
        # What `_receiver` was made from. It holds until the definitions change.
        self._request = b""
        self._last_declared = ""
        self._version = -1

    def _receiver_for(self, request: bytes, last_declared: str) -> Subscription:
        receiver, version = self._receiver, self._channel.context.shared.version
        is_same = request == self._request and last_declared == self._last_declared
        if receiver is None or not is_same or version != self._version:
            fields = decode_method(request).fields
            name = queue_named(fields.queue, last_declared)
            queue = self._channel.operations.gettable_queue(name)
            receiver = Subscription(self._channel.deliveries, queue, "", fields.no_ack, False, {})
            self._receiver, self._request = receiver, request
            self._last_declared, self._version = last_declared, version
        return receiver

    def answer(self, request: bytes, last_declared: str) -> Waiters | None:
        """If it returns something, the request must be made again after that."""
        receiver = self._receiver_for(request, last_declared)
        channel, queue = self._channel, receiver.queue
        assert isinstance(queue, WorkQueue)
        entry = queue.take()
        if entry is not None:
            queue.hand_out(receiver, entry, True)
        elif queue.has_turn():
            return queue.on_advanced()
        else:
            queue.count_empty_get()
            channel.traffic.get_empty += 1
            channel.output.hold_for(channel.operations.batch)
            self._writer.frame(METHOD, channel.number, _EMPTY)
            channel.output.wrote()
        return None
