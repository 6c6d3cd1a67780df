"""A channel's methods that do not come once per message."""

from collections.abc import Callable
from functools import partial
from typing import Any

from leveret.broker.amqp.channel import AmqpChannel
from leveret.broker.amqp.gets import queue_named
from leveret.broker.core.turns import Waiters
from leveret.broker.operations.names import generated_name
from leveret.broker.routing.transfer import SPARING
from leveret.broker.sessions.direct_reply import REPLY_TO_QUEUE
from leveret.protocol.errors import (
    AmqpError,
    Code,
    not_found,
    not_implemented,
)
from leveret.protocol.extensions import PUBLISH_INTO, TELL_ID
from leveret.protocol.methods import Method, encode_declare_ok, encode_method

# If one returns something, the connection is not read until then.
Handler = Callable[[AmqpChannel, Any], Waiters | None]

_MAX_COUNT = 0xFFFFFFFF
_HANDLERS: dict[str, Handler] = {}


def handle(channel: AmqpChannel, method: Method) -> Waiters | None:
    if method.name not in _HANDLERS:
        raise AmqpError(Code.COMMAND_INVALID, "unimplemented method")
    return _HANDLERS[method.name](channel, method.fields)


def _handles(name: str) -> Callable[[Handler], Handler]:
    return lambda handler: _HANDLERS.setdefault(name, handler)


def _reply(channel: AmqpChannel, request: Any, name: str, /, **fields: object) -> None:
    _send(channel, request, encode_method(name, **fields))


def _send(channel: AmqpChannel, request: Any, reply: bytes) -> None:
    """After the sync, if the request touched something durable."""
    if not getattr(request, "nowait", False):
        channel.output.hold_for(channel.operations.batch)
        channel.send_method(reply)


def _queue_name(channel: AmqpChannel, request: Any) -> str:
    return queue_named(request.queue, channel.last_queue)


@_handles("access.request")
def _access_request(channel: AmqpChannel, request: Any) -> None:
    _reply(channel, request, "access.request-ok", ticket=1)


@_handles("channel.flow")
def _flow(channel: AmqpChannel, request: Any) -> None:
    if not request.active:
        raise not_implemented("active=false")
    _reply(channel, request, "channel.flow-ok", active=True)


@_handles("exchange.declare")
def _declare_exchange(channel: AmqpChannel, request: Any) -> None:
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
def _delete_exchange(channel: AmqpChannel, request: Any) -> None:
    channel.operations.delete_exchange(request.exchange, request.if_unused)
    _reply(channel, request, "exchange.delete-ok")


def _exchange_binding(request: Any) -> tuple[str, str, str, str, Any]:
    return request.source, "exchange", request.destination, request.routing_key, request.arguments


@_handles("exchange.bind")
def _bind_exchange(channel: AmqpChannel, request: Any) -> None:
    channel.operations.bind(*_exchange_binding(request))
    _reply(channel, request, "exchange.bind-ok")


@_handles("exchange.unbind")
def _unbind_exchange(channel: AmqpChannel, request: Any) -> None:
    channel.operations.unbind(*_exchange_binding(request))
    _reply(channel, request, "exchange.unbind-ok")


@_handles("queue.declare")
def _declare_queue(channel: AmqpChannel, request: Any) -> None:
    operations = channel.operations
    name = request.queue
    if name == REPLY_TO_QUEUE or name.startswith(REPLY_TO_QUEUE + "."):
        # This is how a server asks whether the client that wanted a reply is still there.
        if name != REPLY_TO_QUEUE and name not in operations.vhost.router.by_name:
            raise not_found(f"no {operations.subject('queue', name)}")
        _send(channel, request, encode_declare_ok(name, 0, 1))
        return
    if request.passive:
        queue = operations.passive_queue(name)
        if PUBLISH_INTO in request.arguments:
            channel.publisher.aim_at(queue)
            channel.overflow = channel.overflow and SPARING
    else:
        queue = operations.declare_queue(
            name, request.durable, request.exclusive, request.auto_delete, request.arguments
        )
    channel.last_queue = queue.name
    told = str(queue.owner) if request.passive and TELL_ID in request.arguments else queue.name
    _send(channel, request, encode_declare_ok(told, queue.depth.count, len(queue.consumers.all)))


def _queue_binding(channel: AmqpChannel, request: Any) -> tuple[str, str, str, str, Any]:
    queue = _queue_name(channel, request)
    key = request.routing_key if request.queue or request.routing_key else queue
    return request.exchange, "queue", queue, key, request.arguments


@_handles("queue.bind")
def _bind_queue(channel: AmqpChannel, request: Any) -> None:
    channel.operations.bind(*_queue_binding(channel, request))
    _reply(channel, request, "queue.bind-ok")


@_handles("queue.unbind")
def _unbind_queue(channel: AmqpChannel, request: Any) -> None:
    channel.operations.unbind(*_queue_binding(channel, request))
    _reply(channel, request, "queue.unbind-ok")


@_handles("queue.purge")
def _purge_queue(channel: AmqpChannel, request: Any) -> None:
    count = channel.operations.purge_queue(_queue_name(channel, request))
    _reply(channel, request, "queue.purge-ok", message_count=min(count, _MAX_COUNT))


@_handles("queue.delete")
def _delete_queue(channel: AmqpChannel, request: Any) -> None:
    name = _queue_name(channel, request)
    count = channel.operations.delete_queue(name, request.if_unused, request.if_empty)
    _reply(channel, request, "queue.delete-ok", message_count=min(count, _MAX_COUNT))


@_handles("basic.qos")
def _qos(channel: AmqpChannel, request: Any) -> None:
    if request.prefetch_size:
        raise not_implemented(f"prefetch_size!=0 ({request.prefetch_size})")
    deliveries = channel.deliveries
    deliveries.shared_prefetch = request.prefetch_count if request.global_ else 0
    if not request.global_:
        deliveries.prefetch = request.prefetch_count
    _reply(channel, request, "basic.qos-ok")
    deliveries.wake_all()


@_handles("basic.consume")
def _consume(channel: AmqpChannel, request: Any) -> None:
    tag = request.consumer_tag or generated_name("amq.ctag-")
    channel.check_new_tag(tag)
    name = _queue_name(channel, request)
    channel.consume(name, tag, request.no_ack, request.exclusive, request.arguments)
    _reply(channel, request, "basic.consume-ok", consumer_tag=tag)


@_handles("basic.cancel")
def _cancel(channel: AmqpChannel, request: Any) -> None:
    channel.cancel(request.consumer_tag)
    _reply(channel, request, "basic.cancel-ok", consumer_tag=request.consumer_tag)


@_handles("basic.recover-async")
def _recover_async(channel: AmqpChannel, request: Any) -> Waiters | None:
    if not request.requeue:
        raise not_implemented("requeue=false")
    return channel.recover()


@_handles("basic.recover")
def _recover(channel: AmqpChannel, request: Any) -> Waiters | None:
    if request.requeue:
        _reply(channel, request, "basic.recover-ok")
    return _recover_async(channel, request)


@_handles("confirm.select")
def _select_confirms(channel: AmqpChannel, request: Any) -> None:
    channel.use_confirms()
    _reply(channel, request, "confirm.select-ok")


@_handles("tx.select")
def _select_transactions(channel: AmqpChannel, request: Any) -> None:
    channel.use_transactions()
    _reply(channel, request, "tx.select-ok")


@_handles("tx.commit")
def _commit(channel: AmqpChannel, request: Any) -> Waiters | None:
    return channel.commit(partial(_reply, channel, request, "tx.commit-ok"))


@_handles("tx.rollback")
def _rollback(channel: AmqpChannel, request: Any) -> None:
    channel.roll_back()
    _reply(channel, request, "tx.rollback-ok")
