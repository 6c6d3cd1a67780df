"""A channel's methods that do not come once per message."""

from collections.abc import Callable
from typing import Any

from leveret.broker.amqp.channel import Channel
from leveret.broker.amqp.gets import queue_named
from leveret.broker.core.turns import Waiters
from leveret.broker.operations.operations import generated_name
from leveret.broker.operations.publisher import PUBLISH_INTO
from leveret.broker.queues.arguments import check_consumer_arguments
from leveret.broker.sessions.confirms import Confirms
from leveret.broker.sessions.deliveries import Subscription
from leveret.broker.sessions.direct_reply import REPLY_TO_QUEUE, ReplyConsumer
from leveret.broker.sessions.events import consumer_event
from leveret.broker.sessions.transaction import Transaction
from leveret.protocol.errors import (
    AmqpError,
    Code,
    not_allowed,
    not_found,
    not_implemented,
    precondition_failed,
)
from leveret.protocol.methods import Method, encode_method

# If one returns something, the connection is not read until then.
Handler = Callable[[Channel, Any], Waiters | None]

_MAX_COUNT = 0xFFFFFFFF
_HANDLERS: dict[str, Handler] = {}


def handle(channel: Channel, method: Method) -> Waiters | None:
    if method.name not in _HANDLERS:
        raise AmqpError(Code.COMMAND_INVALID, "unimplemented method")
    return _HANDLERS[method.name](channel, method.fields)


def _handles(name: str) -> Callable[[Handler], Handler]:
    return lambda handler: _HANDLERS.setdefault(name, handler)


def _reply(channel: Channel, request: Any, name: str, /, **fields: object) -> None:
    """After the sync, if the request touched something durable."""
    if not getattr(request, "nowait", False):
        channel.output.hold_for(channel.operations.batch)
        channel.output.method(channel.number, encode_method(name, **fields))


def _queue_name(channel: Channel, request: Any) -> str:
    return queue_named(request.queue, channel.last_queue)


@_handles("access.request")
def _access_request(channel: Channel, request: Any) -> None:
    _reply(channel, request, "access.request-ok", ticket=1)


@_handles("channel.flow")
def _flow(channel: Channel, request: Any) -> None:
    if not request.active:
        raise not_implemented("active=false")
    _reply(channel, request, "channel.flow-ok", active=True)


@_handles("exchange.declare")
def _declare_exchange(channel: Channel, request: Any) -> None:
    if request.passive:
        channel.operations.passive_exchange(request.exchange)
    else:
        channel.operations.declare_exchange(
            request.exchange,
            request.exchange_type,
            request.durable,
            request.auto_delete,
            request.internal,
            request.arguments,
        )
    _reply(channel, request, "exchange.declare-ok")


@_handles("exchange.delete")
def _delete_exchange(channel: Channel, request: Any) -> None:
    channel.operations.delete_exchange(request.exchange, request.if_unused)
    _reply(channel, request, "exchange.delete-ok")


def _exchange_binding(request: Any) -> tuple[str, str, str, str, Any]:
    return request.source, "exchange", request.destination, request.routing_key, request.arguments


@_handles("exchange.bind")
def _bind_exchange(channel: Channel, request: Any) -> None:
    channel.operations.bind(*_exchange_binding(request))
    _reply(channel, request, "exchange.bind-ok")


@_handles("exchange.unbind")
def _unbind_exchange(channel: Channel, request: Any) -> None:
    channel.operations.unbind(*_exchange_binding(request))
    _reply(channel, request, "exchange.unbind-ok")


@_handles("queue.declare")
def _declare_queue(channel: Channel, request: Any) -> None:
    operations = channel.operations
    name = request.queue
    if name == REPLY_TO_QUEUE or name.startswith(REPLY_TO_QUEUE + "."):
        # This is how a server asks whether the client that wanted a reply is still there.
        if name != REPLY_TO_QUEUE and name not in operations.vhost.router.by_name:
            raise not_found(f"no {operations.subject('queue', name)}")
        _reply(channel, request, "queue.declare-ok", queue=name, consumer_count=1)
        return
    if request.passive:
        queue = operations.passive_queue(name)
        if PUBLISH_INTO in request.arguments:
            channel.publish_into(queue)
    else:
        queue = operations.declare_queue(
            name, request.durable, request.exclusive, request.auto_delete, request.arguments
        )
    channel.last_queue = queue.name
    _reply(
        channel,
        request,
        "queue.declare-ok",
        queue=queue.name,
        message_count=min(queue.depth.count, _MAX_COUNT),
        consumer_count=len(queue.consumers.all),
    )


def _queue_binding(channel: Channel, request: Any) -> tuple[str, str, str, str, Any]:
    queue = _queue_name(channel, request)
    key = request.routing_key if request.queue or request.routing_key else queue
    return request.exchange, "queue", queue, key, request.arguments


@_handles("queue.bind")
def _bind_queue(channel: Channel, request: Any) -> None:
    channel.operations.bind(*_queue_binding(channel, request))
    _reply(channel, request, "queue.bind-ok")


@_handles("queue.unbind")
def _unbind_queue(channel: Channel, request: Any) -> None:
    channel.operations.unbind(*_queue_binding(channel, request))
    _reply(channel, request, "queue.unbind-ok")


@_handles("queue.purge")
def _purge_queue(channel: Channel, request: Any) -> None:
    count = channel.operations.purge_queue(_queue_name(channel, request))
    _reply(channel, request, "queue.purge-ok", message_count=min(count, _MAX_COUNT))


@_handles("queue.delete")
def _delete_queue(channel: Channel, request: Any) -> None:
    name = _queue_name(channel, request)
    count = channel.operations.delete_queue(name, request.if_unused, request.if_empty)
    _reply(channel, request, "queue.delete-ok", message_count=min(count, _MAX_COUNT))


@_handles("basic.qos")
def _qos(channel: Channel, request: Any) -> None:
    if request.prefetch_size:
        raise not_implemented(f"prefetch_size!=0 ({request.prefetch_size})")
    deliveries = channel.deliveries
    deliveries.shared_prefetch = request.prefetch_count if request.global_ else 0
    if not request.global_:
        deliveries.prefetch = request.prefetch_count
    _reply(channel, request, "basic.qos-ok")
    deliveries.wake_all()


@_handles("basic.consume")
def _consume(channel: Channel, request: Any) -> None:
    tag = request.consumer_tag or generated_name("amq.ctag-")
    replies = channel.reply_consumer
    if tag in channel.deliveries.subscriptions or (replies and replies.tag == tag):
        raise not_allowed(f"attempt to reuse consumer tag '{tag}'")
    if request.queue == REPLY_TO_QUEUE:
        if replies:
            raise precondition_failed("reply consumer already set")
        if not request.no_ack:
            raise precondition_failed("reply consumer cannot acknowledge")
        channel.set_reply_consumer(
            ReplyConsumer(channel.deliveries, tag, channel.operations.vhost.router)
        )
        _reply(channel, request, "basic.consume-ok", consumer_tag=tag)
        return
    queue = channel.operations.readable_queue(_queue_name(channel, request))
    subject = channel.operations.subject("queue", queue.name)
    check_consumer_arguments(request.arguments, queue.kind, subject)
    subscription = Subscription(
        channel.deliveries, queue, tag, request.no_ack, request.exclusive, request.arguments
    )
    queue.check_consumer(subject, subscription, channel.deliveries.shared_prefetch > 0)
    queue.add_consumer(subscription)
    channel.deliveries.subscriptions[tag] = subscription
    consumer_event("consumer.created", channel.operations.vhost, subscription)
    _reply(channel, request, "basic.consume-ok", consumer_tag=tag)


@_handles("basic.cancel")
def _cancel(channel: Channel, request: Any) -> None:
    tag = request.consumer_tag
    if subscription := channel.deliveries.subscriptions.get(tag):
        channel.cancel(subscription)
    elif channel.reply_consumer and channel.reply_consumer.tag == tag:
        channel.set_reply_consumer(None)
    _reply(channel, request, "basic.cancel-ok", consumer_tag=tag)


@_handles("basic.recover-async")
def _recover_async(channel: Channel, request: Any) -> Waiters | None:
    if not request.requeue:
        raise not_implemented("requeue=false")
    return channel.recover()


@_handles("basic.recover")
def _recover(channel: Channel, request: Any) -> Waiters | None:
    if request.requeue:
        _reply(channel, request, "basic.recover-ok")
    return _recover_async(channel, request)


@_handles("confirm.select")
def _select_confirms(channel: Channel, request: Any) -> None:
    if channel.transaction:
        raise precondition_failed("cannot switch from tx to confirm mode")
    channel.confirms = channel.confirms or Confirms(
        channel.number, channel.output, channel.context.store, channel.traffic, channel.totals
    )
    _reply(channel, request, "confirm.select-ok")


@_handles("tx.select")
def _select_transactions(channel: Channel, request: Any) -> None:
    if channel.confirms:
        raise precondition_failed("cannot switch from confirm to tx mode")
    if not channel.transaction:
        channel.begin_transaction()
    _reply(channel, request, "tx.select-ok")


def _transaction(channel: Channel) -> Transaction:
    if not channel.transaction:
        raise precondition_failed("channel is not transactional")
    return channel.transaction


@_handles("tx.commit")
def _commit(channel: Channel, request: Any) -> Waiters | None:
    def done() -> None:
        channel.begin_transaction()
        _reply(channel, request, "tx.commit-ok")

    return _transaction(channel).commit(done)


@_handles("tx.rollback")
def _rollback(channel: Channel, request: Any) -> None:
    _transaction(channel)
    channel.begin_transaction()
    _reply(channel, request, "tx.rollback-ok")
