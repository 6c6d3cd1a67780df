"""A STOMP connection's one channel: SEND, ACK, NACK, receipts and transactions, and MESSAGE."""

from collections.abc import Callable
from functools import partial
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.core.counters import STOMP_VERSIONS
from leveret.broker.core.message import Message
from leveret.broker.core.turns import Waiters
from leveret.broker.operations.operations import Operations
from leveret.broker.queues.queue import Queue
from leveret.broker.sessions.channel import Channel
from leveret.broker.sessions.deliveries import ACK, REJECT, REQUEUE, subscription_of, unknown_tag
from leveret.broker.sessions.pauses import WAITING
from leveret.broker.sessions.statistics import ChannelStatistics
from leveret.broker.sessions.transaction import Transaction
from leveret.broker.sessions.wire import Wire
from leveret.broker.stomp.declarations import Declarations
from leveret.broker.stomp.receipts import Receipts
from leveret.broker.stomp.receivers import Receiver, Run
from leveret.protocol.errors import AmqpError
from leveret.protocol.stomp.destinations import QUEUE, TEMP_PREFIX, destination_of
from leveret.protocol.stomp.frames import (
    Headers,
    StompError,
    Writer,
    escaped,
    flag_in,
    natural,
    shown,
    write_natural,
)
from leveret.protocol.stomp.properties import content_header, write_properties
from leveret.protocol.strings import SHORT_STRING_MAX, make_address, short_string, to_bytes, to_text
from leveret.protocol.tables import Table
from leveret.storage.records import NEVER

_REMEMBERED_DESTINATIONS: Final = 256
_MOST_TRANSACTIONS: Final = 1000
_ANSWERS_PER_STEP: Final = 1024
_PARSING_UNITS: Final = 12

# Writes an ERROR frame that has these further headers.
Refuse = Callable[[StompError, Headers], None]


@final
class _Target:
    def __init__(self, address: bytes, queue: Queue | None) -> None:
        self.address = address
        self.queue = queue  # The one that the destination declares.


@final
class _Open:
    """A transaction, the receipts of its SENDs, and the tags of its cumulative answers."""

    def __init__(self, transaction: Transaction) -> None:
        self.transaction = transaction
        self.receipts: list[bytes] = []
        self.covered: dict[Receiver, list[Run]] = {}


@final
class StompChannel(Channel):
    def __init__(
        self,
        operations: Operations,
        wire: Wire,
        writer: Writer,
        session_id: bytes,
        version: bytes,
        on_error: Callable[[Channel, AmqpError], None],
        refuse: Refuse,
    ) -> None:
        super().__init__(1, operations, wire.output, on_error, STOMP_VERSIONS[version])
        self.declarations = Declarations(operations)
        self._wire = wire
        self._writer = writer
        self._session_id = session_id
        self._answer_header = b"id" if version == b"1.2" else b"message-id"
        self._refuse = refuse
        self._targets: dict[bytes, _Target] = {}
        self._receivers: dict[bytes, Receiver] = {}  # By the consumer's tag as a short string.
        self._by_id_start: dict[bytes, Receiver] = {}
        self._reply_queues: dict[bytes, Queue] = {}
        self.receipts = Receipts(wire, writer)
        self._transactions: dict[bytes, _Open] = {}
        # The last delivery's address, and the `destination` for it.
        self._address = b""
        self._destination = b""

    def statistics(self) -> ChannelStatistics:
        opened = [each.transaction for each in self._transactions.values()]
        usual, answered = super().statistics(), sum([each.answered_count() for each in opened])
        return usual._replace(
            is_transactional=len(opened) > 0,
            unacked=max(usual.unacked - answered, 0),
            uncommitted_publishes=sum([each.published for each in opened]),
            uncommitted_answers=answered,
        )

    # SEND

    def take_send(self, headers: Headers, body: bytes) -> Waiters | None:
        """As `Channel.publish`."""
        if b"message-id" in headers:
            raise StompError("Invalid header", "'message-id' is not allowed on 'SEND'.\n")
        opened = self._transaction_in(headers)
        address = self._target(headers).address
        reply_to = headers.get(b"reply-to")
        if reply_to is not None and reply_to.startswith(TEMP_PREFIX):
            headers[b"reply-to"] = to_bytes(self._reply_queue(reply_to).name)
        header = content_header(headers, len(body))
        self.publisher.read_header(header)
        receipt = headers.get(b"receipt")
        if opened is not None:
            self.transaction = opened.transaction
            try:
                self.publish(address, header, body, False)
            finally:
                self.transaction = None
            if receipt is not None:
                opened.receipts.append(receipt)
            return None
        if receipt is None:
            return self.publish(address, header, body, False)
        self.use_confirms()
        confirms = self.confirms
        assert confirms is not None
        # The confirm may come within `publish`.
        self.receipts.promise(receipt, confirms.published + 1)
        try:
            return self.publish(address, header, body, False)
        except AmqpError:
            self.receipts.withdraw()
            raise

    def _target(self, headers: Headers) -> _Target:
        text = headers.get(b"destination", b"")
        target = self._targets.get(text)
        if target is not None and (target.queue is None or not target.queue.deleted):
            return target
        self.context.turns.spent += _PARSING_UNITS
        destination = self.declarations.destination("SEND", headers)
        queue: Queue | None = None
        if destination.kind == QUEUE:
            queue = self.declarations.named_queue(destination.key, headers, True)
        if len(self._targets) >= _REMEMBERED_DESTINATIONS:
            self._targets = {}
        key = destination.key if queue is None else queue.name
        target = self._targets[text] = _Target(make_address(destination.exchange, key), queue)
        return target

    def _reply_queue(self, name: bytes) -> Queue:
        tag = self.checked_tag(b"T_" + name)
        queue = self._reply_queues.get(name)
        if queue is None or queue.deleted:
            queue = self._reply_queues[name] = self.operations.declare_queue(
                "", False, True, True, {}
            )
        if tag not in self.deliveries.subscriptions:
            self.subscribe(queue.name, Receiver(tag, self._session_id, False, False), True, {})
        return queue

    # Receipts

    def acknowledge(self, headers: Headers) -> None:
        """Of any frame but a SEND."""
        name = headers.get(b"receipt")
        if name is not None:
            self._give_receipt(name)

    def _give_receipt(self, name: bytes) -> None:
        self.output.hold_for(self.operations.batch)
        self.receipts.give(name)

    def write_confirm(self, tag: int, accepted: bool, multiple: bool) -> None:
        while (refused := self.receipts.write_through(tag, accepted)) is not None:
            detail = "A queue has refused the message, as it does when it is full.\n"
            self._refuse(StompError("Message refused", detail), {b"receipt-id": refused})

    # Subscriptions

    def checked_tag(self, tag: bytes) -> str:
        if len(tag) > SHORT_STRING_MAX or b"\0" in tag:
            most = SHORT_STRING_MAX - 2
            raise StompError("Invalid id", f"An id may have up to {most} bytes, and no NUL\n")
        return to_text(tag)

    def subscribe(self, queue: str, receiver: Receiver, no_ack: bool, arguments: Table) -> None:
        self.consume(queue, receiver.tag, no_ack, False, arguments)
        self._receivers[short_string(receiver.tag)] = receiver
        self._by_id_start[receiver.id_start] = receiver

    def receiver(self, tag: str) -> Receiver | None:
        return self._receivers.get(short_string(tag))

    def destination_of(self, tag: str) -> str | None:
        receiver = self.receiver(tag)
        return None if receiver is None else receiver.destination

    def subscribed_keys(self) -> dict[str, list[str]]:
        keys: dict[str, list[str]] = {}
        for receiver in self._receivers.values():
            if (source := receiver.source) is not None and source.exchange:
                keys.setdefault(source.exchange, []).append(source.key)
        return keys

    def cancel(self, tag: str) -> None:
        super().cancel(tag)
        receiver = self._receivers.pop(short_string(tag), None)
        if receiver is not None:
            del self._by_id_start[receiver.id_start]

    def write_cancel(self, consumer: str) -> None:
        name = to_bytes(consumer[2:])
        detail = "The server has canceled a subscription.\n"
        detail += f"No more messages will be delivered for '{shown(name)}'.\n"
        self._refuse(StompError("Server cancelled subscription", detail), {b"subscription": name})

    def write_delivery(
        self, consumer: bytes, tag: i64, redelivered: bool, message: Message, header: bytes
    ) -> None:
        receiver, out = self._receivers[consumer], self._writer.out
        receiver.note(tag)
        if message.address != self._address:
            self._address = message.address
            self._destination = escaped(destination_of(message.address)) + b"\nmessage-id:"
        out.write(receiver.frame_start)
        out.write(self._destination)
        out.write(receiver.written_id_start)
        write_natural(out, tag)
        out.write(b"\nredelivered:true\n" if redelivered else b"\nredelivered:false\n")
        if receiver.names_ack:
            out.write(b"ack:")
            out.write(receiver.written_id_start)
            write_natural(out, tag)
            out.write(b"\n")
        write_properties(out, header)
        self._writer.end_frame(message.body)

    def write_fetched(
        self, tag: int, redelivered: bool, message: Message, header: bytes, left: int
    ) -> None:
        raise AssertionError("STOMP has no way to ask for one message")

    def write_return(self, message: Message, is_ruled_out: bool) -> None:
        raise AssertionError("no SEND is mandatory")

    # ACK and NACK

    def verdict_of_nack(self, headers: Headers) -> int:
        usual = self.context.settings.stomp_nack_requeues
        return REQUEUE if flag_in(headers, b"requeue", usual) else REJECT

    def take_answer(self, headers: Headers, verdict: int) -> bool:
        """Returns False if it covers too many for one step, and must come again."""
        name = headers.get(self._answer_header)
        digits_at = 0 if name is None else name.rfind(b"@") + 1
        tag = -1 if name is None else natural(name[digits_at:])
        if name is None or not digits_at or tag <= 0:
            raise _bad_answer(verdict, self._answer_header, name is None)
        receiver = self._by_id_start.get(name[:digits_at])
        if receiver is None:
            detail = f'Message with id "{shown(name)}" has no subscription'
            raise StompError("Subscription not found", detail)
        opened = self._transaction_in(headers)
        answered: Waiters | None = None
        if receiver.unanswered is not None:
            answered = self._answer_earlier(receiver, tag, verdict, opened)
            if receiver.has_before(tag):
                self._wait_for(answered)
                return False
        elif opened is not None:
            opened.transaction.answer(tag, False, verdict)
        else:
            self.deliveries.answer(tag, False, verdict)
        self._wait_for(answered)
        self.acknowledge(headers)
        return True

    def _answer_earlier(
        self, receiver: Receiver, tag: int, verdict: int, opened: _Open | None
    ) -> Waiters | None:
        """This tag, and those before it that went to the same subscription."""
        deliveries = self.deliveries
        named = deliveries.unacked.get(tag)
        if named is None:
            raise unknown_tag(tag)
        if opened is None and subscription_of(named).unacked == deliveries.unacked.count:
            receiver.take_through(tag, NEVER)
            return deliveries.answer(tag, True, verdict)
        runs = receiver.take_through(tag, _ANSWERS_PER_STEP)
        # There are none if the message went to an earlier subscription of the same id.
        tags = [each for run in runs for each in range(run.first, run.last + 1)] or [tag]
        if opened is None:
            return deliveries.answer_all([(each, False, verdict) for each in tags], False)
        opened.covered.setdefault(receiver, []).extend(runs)
        self.context.turns.spent += len(tags)
        for each in tags:
            if deliveries.unacked.get(each) is not None:
                opened.transaction.answer(each, False, verdict)
        return None

    def _wait_for(self, waiters: Waiters | None) -> None:
        if waiters is not None:
            self._wire.pause_until(WAITING, waiters)

    # Transactions. Any number can be open, beside frames that belong to none.

    def _transaction_in(self, headers: Headers) -> _Open | None:
        name = headers.get(b"transaction")
        return None if name is None else self._opened(name)

    def _opened(self, name: bytes) -> _Open:
        opened = self._transactions.get(name)
        if opened is None:
            raise StompError(
                "Bad transaction", f'Invalid transaction identifier: "{shown(name)}"\n'
            )
        return opened

    def begin(self, name: bytes) -> None:
        if name in self._transactions:
            raise StompError("Bad transaction", f'Transaction "{shown(name)}" has begun already\n')
        if len(self._transactions) >= _MOST_TRANSACTIONS or len(name) > SHORT_STRING_MAX:
            raise StompError(
                "Bad transaction",
                f"Up to {_MOST_TRANSACTIONS} transactions may be open, "
                f"with names of up to {SHORT_STRING_MAX} bytes\n",
            )
        self._transactions[name] = _Open(
            Transaction(self.context, self._router, self.deliveries, self._send)
        )

    def abort(self, name: bytes) -> None:
        opened = self._opened(name)
        del self._transactions[name]
        opened.transaction.end()
        for receiver, runs in opened.covered.items():
            receiver.put_back(runs)

    def commit_named(self, name: bytes, headers: Headers) -> None:
        transaction = self._opened(name).transaction
        try:
            self._wait_for(transaction.commit(partial(self._committed_named, name, headers)))
        except AmqpError:
            self.abort(name)
            detail = "A queue is too full for the transaction, so it has been aborted.\n"
            raise StompError("Transaction refused", detail) from None

    def _committed_named(self, name: bytes, headers: Headers) -> None:
        opened = self._transactions.pop(name)
        opened.transaction.end()
        for receipt in opened.receipts:
            self._give_receipt(receipt)
        self.acknowledge(headers)

    def end(self) -> None:
        for opened in self._transactions.values():
            opened.transaction.end()
        self._transactions = {}
        super().end()


def _bad_answer(verdict: int, header: bytes, is_missing: bool) -> StompError:
    command, name = "ACK" if verdict == ACK else "NACK", header.decode()
    if is_missing:
        return StompError("Missing header", f'"{command}" must include the "{name}" header\n')
    return StompError("Invalid header", f'"{command}" must include a valid "{name}" header\n')
