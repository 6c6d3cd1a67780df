"""The messages that the broker writes itself: the firehose's copies, and events.

They arise while some queue may be busy, so each waits until the end of the step. That is still in
the batch of the change that it tells of, unless the log is backlogged.
"""

from collections import deque
from typing import Final, final

from leveret.broker.core.context import Context
from leveret.broker.core.jobs import Job
from leveret.broker.core.message import Message
from leveret.broker.routing.exchange import Exchange
from leveret.broker.routing.router import Router
from leveret.protocol.frames import FRAME_MIN, FRAME_OVERHEAD
from leveret.protocol.properties import header_from_python, with_headers
from leveret.protocol.strings import SHORT_STRING_MAX, make_address, to_bytes, to_text
from leveret.protocol.tables import Table, from_python

# Consumers can take messages faster than a slow disk takes their copies.
_MOST_WAITING_BYTES: Final = 32 << 20
_NOTICE_UNITS: Final = 40


@final
class Notices:
    """For one internal exchange. `cause` is the router's word for them."""

    def __init__(self, context: Context, router: Router, exchange: Exchange, cause: str) -> None:
        self.lost = 0
        self._context = context
        self._router = router
        self._exchange = exchange
        self._cause = cause
        self._waiting: deque[Message] = deque()
        self._waiting_bytes = 0
        self._job = Job(context.turns, self._send_if_room, True)

    def are_wanted(self) -> bool:
        has_way_on = bool(self._exchange.bindings) or self._exchange.alternate is not None
        return has_way_on and not self._context.stopping

    def add(self, key: str, headers: Table, body: bytes, properties: dict[str, object]) -> None:
        context = self._context
        if self._waiting_bytes > _MOST_WAITING_BYTES and context.store.is_backlogged():
            self.lost += 1
            return
        address = make_address(self._exchange.name, to_text(to_bytes(key)[:SHORT_STRING_MAX]))
        header = self._fitted(header_from_python(len(body), properties), headers)
        message = Message(address, header, body, context.clock.now)
        message.persistent = properties.get("delivery_mode") == 2
        context.turns.spend(_NOTICE_UNITS, len(body))
        self._waiting.append(message)
        self._waiting_bytes += message.cost()
        self._job.wake()

    def _fitted(self, bare: bytes, headers: Table) -> bytes:
        """No client could read properties that outgrow a frame, so the largest headers go."""
        room = max(self._context.settings.frame_max, FRAME_MIN) - FRAME_OVERHEAD
        header = with_headers(bare, headers)
        while len(header) > room:
            del headers[max([(len(field), name) for name, field in headers.items()])[1]]
            headers["truncated"] = from_python(True)
            header = with_headers(bare, headers)
        return header

    def _send_if_room(self) -> None:
        if self._waiting and self._context.store.is_backlogged():
            self._job.wake_soon()
        else:
            self.send_now()

    def send_now(self) -> None:
        """Never call it from within a queue. A full queue refuses its copy, and counts that."""
        exchange = self._exchange
        while self._waiting:
            message = self._waiting.popleft()
            self._waiting_bytes -= message.cost()
            route = self._router.route(exchange, message, False, self._cause)
            if route.sinks:
                if not exchange.active:
                    exchange.activate(self._context)
                exchange.publish_in += 1
                exchange.publish_out += len(route.sinks)
                self._router.send(message, route)
