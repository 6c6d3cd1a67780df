"""`basic.get` on one channel. Clients repeat one request, so it is decoded and checked once."""

from typing import Final, final

from leveret.broker.core.counters import Traffic
from leveret.broker.core.turns import Waiters
from leveret.broker.operations.operations import Operations
from leveret.broker.sessions.deliveries import Deliveries, Subscription
from leveret.protocol.errors import not_found
from leveret.protocol.methods import decode_method, encode_method

_EMPTY: Final = encode_method("basic.get-empty")


def queue_named(given: str, last_declared: str) -> str:
    if not given and not last_declared:
        raise not_found("no previously declared queue")
    return given or last_declared


@final
class Gets:
    def __init__(
        self, channel: int, operations: Operations, deliveries: Deliveries, traffic: Traffic
    ) -> None:
        self._channel = channel
        self._operations = operations
        self._deliveries = deliveries
        self._traffic = traffic
        self._receiver: Subscription | None = None
        # What `_receiver` was made from. It holds until the definitions change.
        self._request = b""
        self._last_declared = ""
        self._version = -1

    def _receiver_for(self, request: bytes, last_declared: str) -> Subscription:
        receiver, version = self._receiver, self._deliveries.context.shared.version
        is_same = request == self._request and last_declared == self._last_declared
        if receiver is None or not is_same or version != self._version:
            fields = decode_method(request).fields
            queue = self._operations.gettable_queue(queue_named(fields.queue, last_declared))
            receiver = Subscription(self._deliveries, queue, "", fields.no_ack, False, {})
            self._receiver, self._request = receiver, request
            self._last_declared, self._version = last_declared, version
        return receiver

    def answer(self, request: bytes, last_declared: str) -> Waiters | None:
        """If it returns something, the request must be made again after that."""
        receiver = self._receiver_for(request, last_declared)
        queue = receiver.queue
        entry = queue.take()
        if entry is not None:
            queue.hand_out(receiver, entry, True)
        elif queue.depth.count:
            return queue.on_advanced()
        else:
            for traffic in [queue.traffic, queue.totals, self._traffic]:
                traffic.get_empty += 1
            self._deliveries.output.hold_for(self._operations.batch)
            self._deliveries.output.method(self._channel, _EMPTY)
        return None
