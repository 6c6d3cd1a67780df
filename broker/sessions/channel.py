"""One line of a client's work: its publishes and their confirms, its consumers, its transaction.

A protocol subclasses it, calls it with what the client says, and encodes what it has to tell.
"""

from collections.abc import Callable
from functools import partial
from typing import Final

from leveret.broker.core.context import Context
from leveret.broker.core.counters import AMQP, Traffic
from leveret.broker.core.flows import Sender
from leveret.broker.core.message import Message
from leveret.broker.core.turns import Chore, Waiters
from leveret.broker.operations.operations import Operations
from leveret.broker.operations.publisher import Publisher
from leveret.broker.queues.consumers import RECOVERED
from leveret.broker.routing.router import CROWDED, NACKED, UNROUTED, Route, Router
from leveret.broker.routing.transfer import WAIT, Overflow, Transfer
from leveret.broker.sessions.confirms import Confirms
from leveret.broker.sessions.deliveries import Deliveries, Subscription
from leveret.broker.sessions.direct_reply import REPLY_TO_QUEUE, ReplyConsumer
from leveret.broker.sessions.encoder import Encoder
from leveret.broker.sessions.events import consumer_event
from leveret.broker.sessions.output import Output
from leveret.broker.sessions.statistics import ChannelStatistics
from leveret.broker.sessions.transaction import Transaction
from leveret.protocol.errors import AmqpError, not_allowed, precondition_failed
from leveret.protocol.properties import REPLY_TO, with_property
from leveret.protocol.strings import short_string, short_string_at
from leveret.protocol.tables import Table

_REFUSAL_UNITS: Final = 8


class Channel(Encoder):
    """`on_error` closes the channel, or its connection, for a cause that no request brought."""

    def __init__(
        self,
        number: int,
        operations: Operations,
        output: Output,
        on_error: Callable[["Channel", AmqpError], None],
        protocol: str = AMQP,
        publishes: bool = True,
    ) -> None:
        self.number = number
        self.operations = operations
        self.output = output
        self.context: Context = operations.vhost.context
        self.traffic = Traffic()
        self.protocol = protocol  # As the metrics name it.
        tally = operations.vhost.router.tallies[protocol]
        self.sender = Sender(operations.connection, number)
        self.deliveries = Deliveries(
            self, self.context, output, self.traffic, tally, self._dismissed
        )
        if publishes:
            self.open_publisher()
        self.deliveries.party = self.publisher.party if publishes else operations.party(number)
        self.confirms: Confirms | None = None
        self.transaction: Transaction | None = None
        self.reply_consumer: ReplyConsumer | None = None
        self.closing = False
        self.stored = False  # Whether the last message went to the log.
        # Set for a link, which sends a refused message again. That message then reaches none of
        # its queues, and all later ones are refused too until `use_confirms`, so none overtakes it.
        self.overflow: Overflow | None = None
        self._is_refusing = False
        self._on_error = on_error
        self._router: Router = operations.vhost.router

    def open_publisher(self) -> None:
        """One that was made without `publishes`, to save memory, calls this before it does."""
        self.publisher = Publisher(self.operations, self.traffic, self.sender, self.protocol)

    def destination_of(self, tag: str) -> str | None:
        """What a consumer has subscribed to, in a protocol where that need not be a queue."""
        return None

    def subscribed_keys(self) -> dict[str, list[str]]:
        """By exchange. An AMQP client has none, since a binding is not its maker's own."""
        return {}

    def statistics(self) -> ChannelStatistics:
        deliveries, confirms, transaction = self.deliveries, self.confirms, self.transaction
        answered = 0 if transaction is None else transaction.answered_count()
        return ChannelStatistics(
            confirms=confirms is not None,
            is_transactional=transaction is not None,
            consumers=len(deliveries.subscriptions),
            prefetch=deliveries.prefetch,
            shared_prefetch=deliveries.shared_prefetch,
            unacked=deliveries.unacked.count - answered,
            unconfirmed=0 if confirms is None else confirms.published - confirms.answered,
            uncommitted_publishes=0 if transaction is None else transaction.published,
            uncommitted_answers=answered,
        )

    # Publishing

    def publish(
        self, address: bytes, header: bytes, body: bytes, mandatory: bool
    ) -> Waiters | None:
        """`publisher` has read the header. The client must wait for what this returns."""
        publisher, confirms = self.publisher, self.confirms
        message = publisher.message(address, header, body)
        route = publisher.route(message, mandatory)
        if publisher.summary.reply_to_at:
            self._name_reply_consumer(message, header)
        if self.transaction is not None:
            self.transaction.publish(message, route, mandatory)
            # Commits may be filling the log, so the client waits as if this had been stored.
            self.stored = True
            return None
        outcome = self.offer(message, route, mandatory, confirms is not None)
        if confirms is not None:
            confirms.add(outcome)
        return route.crowding() if outcome & CROWDED else None

    def offer(self, message: Message, route: Route, mandatory: bool, is_answered: bool) -> int:
        """Returns the router's flags. Only a publish that `is_answered` can be refused whole."""
        context = self.context
        if is_answered and self._refuses(message, route):
            self.stored = False
            context.turns.spent += _REFUSAL_UNITS
            if context.shared.on_sent is not None:
                context.shared.on_sent(self._router.vhost, message, route, NACKED, route.sinks)
            return NACKED
        appended = context.store.appended
        outcome = self._send(message, route, mandatory)
        self.stored = context.store.appended != appended
        return outcome

    def _refuses(self, message: Message, route: Route) -> bool:
        overflow = self.overflow
        if overflow is None:
            return self.context.take_nack()
        if not self._is_refusing:
            self._is_refusing = (
                self.context.take_nack() or Transfer(message, route, overflow).outcome == WAIT
            )
        return self._is_refusing

    def _name_reply_consumer(self, message: Message, header: bytes) -> None:
        if short_string_at(header, self.publisher.summary.reply_to_at) == REPLY_TO_QUEUE:
            if self.reply_consumer is None:
                raise precondition_failed("fast reply consumer does not exist")
            address = short_string(self.reply_consumer.name)
            message.header = with_property(message.header, REPLY_TO, address)

    def _send(self, message: Message, route: Route, mandatory: bool) -> int:
        outcome = self.publisher.send(message, route, mandatory)
        if outcome & UNROUTED and mandatory and not self.closing:
            is_ruled_out = route.exchange.rules_out(message.address)
            self._is_refusing = not is_ruled_out  # A link sends such a message again.
            self.write_return(message, is_ruled_out)
            self.output.wrote()
        return outcome

    def use_confirms(self) -> None:
        if self.transaction is not None:
            raise precondition_failed("cannot switch from tx to confirm mode")
        self._is_refusing = False
        if self.confirms is None:
            store, later = self.context.store, self.output.write_later
            totals = self.deliveries.tally.traffic
            self.confirms = Confirms(store, self.traffic, totals, later, self._confirm)

    def _confirm(self, tag: int, accepted: bool, count: int) -> None:
        self.write_confirm(tag, accepted, count > 1)
        if self.confirms is not None and not self.confirms.is_ready():
            self.output.flush()

    # Transactions

    def use_transactions(self) -> None:
        if self.confirms is not None:
            raise precondition_failed("cannot switch from confirm to tx mode")
        if self.transaction is None:
            self._begin_transaction()

    def _begin_transaction(self) -> None:
        if self.transaction is not None:
            self.transaction.end()
        self.transaction = Transaction(self.context, self._router, self.deliveries, self._send)

    def _open_transaction(self) -> Transaction:
        if self.transaction is None:
            raise precondition_failed("channel is not transactional")
        return self.transaction

    def commit(self, done: Chore) -> Waiters | None:
        """As `Transaction.commit`."""
        return self._open_transaction().commit(partial(self._committed, done))

    def _committed(self, done: Chore) -> None:
        self._begin_transaction()
        done()

    def roll_back(self) -> None:
        self._open_transaction()
        self._begin_transaction()

    # Consuming

    def check_new_tag(self, tag: str) -> None:
        replies = self.reply_consumer
        if tag in self.deliveries.subscriptions or (replies is not None and replies.tag == tag):
            raise not_allowed(f"attempt to reuse consumer tag '{tag}'")

    def consume(self, name: str, tag: str, no_ack: bool, exclusive: bool, arguments: Table) -> None:
        """Deliveries begin after this step. The tag has passed `check_new_tag`."""
        deliveries = self.deliveries
        if name == REPLY_TO_QUEUE:
            if self.reply_consumer is not None:
                raise precondition_failed("reply consumer already set")
            if not no_ack:
                raise precondition_failed("reply consumer cannot acknowledge")
            self.reply_consumer = ReplyConsumer(deliveries, tag, self._router)
            self._router.set_name(self.reply_consumer.name, self.reply_consumer)
            return
        queue = self.operations.consumable_queue(name, arguments)
        subscription = Subscription(deliveries, queue, tag, no_ack, exclusive, arguments)
        subject = self.operations.subject("queue", queue.name)
        queue.check_consumer(subject, subscription, deliveries.shared_prefetch > 0)
        queue.add_consumer(subscription)
        deliveries.subscriptions[tag] = subscription
        consumer_event("consumer.created", self.operations, subscription)

    def cancel(self, tag: str) -> None:
        """An unknown tag is no error."""
        subscription = self.deliveries.subscriptions.pop(tag, None)
        if subscription is not None:
            consumer_event("consumer.deleted", self.operations, subscription)
            subscription.queue.remove_consumer(subscription)
        elif self.reply_consumer is not None and self.reply_consumer.tag == tag:
            self.reply_consumer.close()
            self.reply_consumer = None

    def _dismissed(self, subscription: Subscription, error: AmqpError | None) -> None:
        if subscription.tag not in self.deliveries.subscriptions:
            return
        if error is not None:
            self._on_error(self, error)
            return
        self.cancel(subscription.tag)
        # Later in the turn, so that it follows this channel's own answer to the deletion.
        self.output.write_later(partial(self._notify_cancel, subscription.tag))

    def _notify_cancel(self, tag: str) -> None:
        if not self.closing:
            self.write_cancel(tag)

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
            return deliveries.answer(0, True, RECOVERED)
        entries = transaction.unanswered(transaction.answered_through, deliveries.last_tag)
        answers = [(entry.tag, False, RECOVERED) for entry in entries]
        return deliveries.answer_all(answers, False)

    def overdue(self) -> Subscription | None:
        if self.transaction is None:
            return self.deliveries.overdue(0, set())
        return self.deliveries.overdue(self.transaction.answered_through, self.transaction.answered)

    def end(self) -> None:
        """Give up everything."""
        self.closing = True
        if self.confirms is not None:
            self.confirms.close()
        if self.transaction is not None:
            self._begin_transaction()
        if self.reply_consumer is not None:
            self.cancel(self.reply_consumer.tag)
        for tag in list(self.deliveries.subscriptions):
            self.cancel(tag)
        self.sender.close(self.context.flows)
        self.deliveries.give_back()
