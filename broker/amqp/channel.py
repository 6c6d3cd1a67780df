"""A channel: puts messages together from their frames, and publishes and answers them.

The methods that do not come once per message are in `requests.py`.
"""

from collections.abc import Callable
from functools import partial
from typing import Final, final

from leveret.broker.amqp.gets import Gets
from leveret.broker.core.context import Context
from leveret.broker.core.counters import Traffic
from leveret.broker.core.flows import Sender
from leveret.broker.core.message import Message
from leveret.broker.core.turns import Waiters
from leveret.broker.operations.operations import Operations
from leveret.broker.operations.publisher import NO_ROUTE, Publisher
from leveret.broker.queues.queue import Queue
from leveret.broker.routing.router import AWAITS_SYNC, NACKED, Route, Router
from leveret.broker.sessions.confirms import Confirms
from leveret.broker.sessions.deliveries import REQUEUE, Deliveries, Subscription
from leveret.broker.sessions.direct_reply import REPLY_TO_QUEUE, ReplyConsumer
from leveret.broker.sessions.events import consumer_event
from leveret.broker.sessions.output import Output
from leveret.broker.sessions.transaction import Transaction
from leveret.protocol.errors import AmqpError, frame_error, not_implemented, precondition_failed
from leveret.protocol.frames import BODY, HEADER, IMMEDIATE, MANDATORY, METHOD
from leveret.protocol.methods import encode_method
from leveret.protocol.properties import REPLY_TO, with_property
from leveret.protocol.strings import short_string, short_string_at

# A body that comes in many small frames is joined as it goes, or the pieces would outweigh it.
_MAX_LOOSE_PARTS: Final = 1024


@final
class Channel:
    """`on_error` closes the channel, or its connection, for a cause that no frame brought."""

    def __init__(
        self,
        number: int,
        operations: Operations,
        output: Output,
        cancel_notify: bool,
        on_error: Callable[["Channel", AmqpError], None],
    ) -> None:
        self.number = number
        self.operations = operations
        self.output = output
        self.context: Context = operations.vhost.context
        self.traffic = Traffic()
        self.totals: Traffic = operations.vhost.traffic
        self.deliveries = Deliveries(
            number, self.context, output, self.traffic, self.totals, self._dismissed
        )
        self._gets: Gets | None = None
        self.confirms: Confirms | None = None
        self.transaction: Transaction | None = None
        self.reply_consumer: ReplyConsumer | None = None
        self.last_queue = ""
        self.closing = False  # We have sent `channel.close`, and wait for the answer.
        self.expects = METHOD  # The kind of frame that must come next.
        self.received = 0  # Of the body that is coming in.
        self.stored = False  # Whether the last message went to the log.
        self.crowded: Waiters | None = None  # What to wait for, if it found a queue crowded.
        self._cancel_notify = cancel_notify
        self._on_error = on_error
        self._router: Router = operations.vhost.router
        self.sender = Sender(operations.connection, number)
        self._publisher = Publisher(operations, self.traffic, self.sender)
        self.deliveries.party = self._publisher.party
        self._address = b""
        self._bits = 0
        self._header = b""
        self._parts: list[bytes] = []
        self._joined_parts = 0

    def publish_into(self, queue: Queue) -> None:
        self._publisher.aim_at(queue)

    def begin_publish(self, address: bytes, bits: int) -> None:
        self._address = address
        self._bits = bits
        self.expects = HEADER

    def take_header(self, header: bytes) -> None:
        self._publisher.read_header(header)
        self._header = header
        self.expects = BODY
        if not self._publisher.summary.body_size:
            self._publish(b"")

    def take_body(self, part: bytes) -> None:
        size = self._publisher.summary.body_size
        if not self.received and len(part) == size:
            self._publish(part)
            return
        if self.received + len(part) > size:
            raise frame_error(f"the body is longer than the {size} bytes that its header said")
        self.received += len(part)
        self.context.memory.hold_unfinished(len(part), self.received)
        parts = self._parts
        if part:
            parts.append(part)
        if self.received == size:
            self._drop_parts()
            self._publish(b"".join(parts))
        elif len(parts) - self._joined_parts >= _MAX_LOOSE_PARTS:
            self._parts = [*parts[: self._joined_parts], b"".join(parts[self._joined_parts :])]
            self._joined_parts += 1

    def _drop_parts(self) -> None:
        self.context.memory.unfinished -= self.received
        self._parts = []
        self.received = self._joined_parts = 0

    def _publish(self, body: bytes) -> None:
        self.expects = METHOD
        if self._bits & IMMEDIATE:
            raise not_implemented("immediate=true")
        mandatory = self._bits & MANDATORY != 0
        publisher = self._publisher
        message = publisher.message(self._address, self._header, body)
        route = publisher.route(message, mandatory)
        context, confirms = self.context, self.confirms
        self.crowded = None
        context.take_crowded()  # Clear what an earlier message may have left there.
        if publisher.summary.reply_to_at:
            self._name_reply_consumer(message)
        if self.transaction is not None:
            self.transaction.publish(message, route, mandatory)
            # Its commits may be filling the log, so it waits as one that stores messages does.
            self.stored = True
            return
        if confirms is not None and context.take_nack():
            confirms.add(0, False)
            if context.shared.on_sent is not None:
                context.shared.on_sent(self._router.vhost, message, route, NACKED, route.sinks)
            return
        appended = context.store.appended
        outcome = self._send(message, route, mandatory)
        self.stored = context.store.appended != appended
        self.crowded = context.take_crowded()
        if confirms is not None:
            batch = context.store.latest_batch() if outcome & AWAITS_SYNC else 0
            confirms.add(batch, not outcome & NACKED)

    def _name_reply_consumer(self, message: Message) -> None:
        if short_string_at(self._header, self._publisher.summary.reply_to_at) == REPLY_TO_QUEUE:
            if self.reply_consumer is None:
                raise precondition_failed("fast reply consumer does not exist")
            address = short_string(self.reply_consumer.name)
            message.header = with_property(message.header, REPLY_TO, address)

    def _send(self, message: Message, route: Route, mandatory: bool) -> int:
        outcome = self._publisher.send(message, route, mandatory)
        if mandatory and outcome & NO_ROUTE and not self.closing:
            self.output.writer.no_route(self.number, message.address)
            self.output.writer.content(self.number, message.header, message.body)
            self.output.wrote()
        return outcome

    def get(self, request: bytes) -> Waiters | None:
        """As `Gets.answer`."""
        if self._gets is None:
            self._gets = Gets(self.number, self.operations, self.deliveries, self.traffic)
        return self._gets.answer(request, self.last_queue)

    def answer(self, tag: int, multiple: bool, verdict: int) -> Waiters | None:
        """As `Deliveries.answer`."""
        if self.transaction is None:
            return self.deliveries.answer(tag, multiple, verdict)
        self.transaction.answer(tag, multiple, verdict)
        return None

    def recover(self) -> Waiters | None:
        """Requeue all that is unacknowledged, but for what an open transaction has answered."""
        transaction, deliveries = self.transaction, self.deliveries
        if transaction is None or not transaction.answers:
            return deliveries.answer(0, True, REQUEUE)
        entries = transaction.unanswered(transaction.answered_through, deliveries.last_tag)
        answers = [(entry.tag, False, REQUEUE) for entry in entries]
        return deliveries.answer_all(answers, False)

    def overdue(self) -> Subscription | None:
        if self.transaction is None:
            return self.deliveries.overdue(0, set())
        return self.deliveries.overdue(self.transaction.answered_through, self.transaction.answered)

    def begin_transaction(self) -> None:
        if self.transaction is not None:
            self.transaction.end()
        self.transaction = Transaction(self.context, self._router, self.deliveries, self._send)

    def cancel(self, subscription: Subscription) -> None:
        del self.deliveries.subscriptions[subscription.tag]
        consumer_event("consumer.deleted", self.operations.vhost, subscription)
        subscription.queue.remove_consumer(subscription)

    def set_reply_consumer(self, consumer: ReplyConsumer | None) -> None:
        if self.reply_consumer is not None:
            self.reply_consumer.deleted = True
            self._router.set_name(self.reply_consumer.name, None)
        if consumer is not None:
            self._router.set_name(consumer.name, consumer)
        self.reply_consumer = consumer

    def _dismissed(self, subscription: Subscription, error: AmqpError | None) -> None:
        if subscription.tag not in self.deliveries.subscriptions:
            return
        if error is not None:
            self._on_error(self, error)
            return
        self.cancel(subscription)
        if self._cancel_notify:
            # Later in the turn, so that it follows this channel's own `delete-ok`.
            self.output.write_later(partial(self._notify_cancel, subscription.tag))

    def _notify_cancel(self, tag: str) -> None:
        if not self.closing:
            cancel = encode_method("basic.cancel", consumer_tag=tag, nowait=True)
            self.output.method(self.number, cancel)

    def end(self) -> None:
        """Give up everything."""
        self.closing = True
        self.expects = METHOD
        self._drop_parts()
        if self.confirms is not None:
            self.confirms.close()
        if self.transaction is not None:
            self.begin_transaction()
        if self.reply_consumer is not None:
            self.set_reply_consumer(None)
        for subscription in list(self.deliveries.subscriptions.values()):
            self.cancel(subscription)
        self.sender.close(self.context.flows)
        self.deliveries.give_back()
