"""The broker's objects as the JSON that RabbitMQ's API gives for them."""

import base64
import hashlib
import re
import time
from collections import Counter
from typing import TYPE_CHECKING, Any
from urllib.parse import quote_plus

from leveret.broker.access.subjects import distinguished_name
from leveret.broker.core.clock import MILLISECOND, SECOND
from leveret.broker.lanes.lane import FIRST_ORDER
from leveret.broker.management.answers import Row
from leveret.broker.management.calls import Call
from leveret.broker.management.counts import (
    CHANNEL_STATS,
    DEPTHS,
    EXCHANGE_STATS,
    OCTETS,
    QUEUE_STATS,
    delivered,
)
from leveret.broker.management.heads import Head
from leveret.broker.queues.arguments import CLASSIC
from leveret.broker.queues.delays import Delays
from leveret.broker.queues.queue import Queue
from leveret.broker.routing.exchange import Exchange
from leveret.broker.routing.resources import Binding
from leveret.broker.sessions import pauses
from leveret.broker.sessions.channel import Channel
from leveret.broker.sessions.deliveries import Subscription
from leveret.broker.sessions.session import Session
from leveret.broker.state.policies import effective_definition
from leveret.broker.state.vhost import VirtualHost, kind_of
from leveret.protocol.strings import to_bytes
from leveret.protocol.tables import table_to_python
from leveret.storage.records import NEVER

if TYPE_CHECKING:
    from ssl import SSLObject


def _policies(vhost: VirtualHost, target: Queue | Exchange) -> Row:
    policy, operator = vhost.policies.matching(target)
    return {
        "policy": policy and policy.name,
        "operator_policy": operator and operator.name,
        "effective_policy_definition": effective_definition(policy, operator),
    }


def queue_arguments(queue: Queue) -> Row:
    """RabbitMQ 4 spells the type out, even where it was left to the default."""
    return table_to_python(queue.arguments) | {"x-queue-type": queue.kind}


def consumer_capacity(queue: Queue) -> float:
    """1 if its consumers keep up at this moment, and 0 if not."""
    consumers = queue.consumers
    return float(bool(consumers.all) and not (queue.depth.count and consumers.room() <= 0))


def _consumer_tags(queue: Queue) -> Row:
    first, active = next(iter(queue.consumers.all), None), queue.consumers.active
    alone = first.tag if isinstance(first, Subscription) and first.exclusive else None
    return {
        "exclusive_consumer_tag": alone,
        "single_active_consumer_tag": active.tag if isinstance(active, Subscription) else None,
    }


def head_age(queue: Queue, head: Head) -> float:
    return round(max(queue.context.clock.now - head.stored_at, 0) / SECOND, 3)


def _head(queue: Queue, head: Head | None) -> Row:
    return {
        "head_message_age": head and head_age(queue, head),
        "head_message_timestamp": head and head.timestamp,
    }


def paged_out(queue: Queue) -> tuple[int, int]:
    """The ready messages that only the disk has, and their bytes."""
    count = size = 0
    for lane in queue.levels.lanes:
        for stretch in lane.stretches:
            if stretch.entries is None:
                count += stretch.count
                size += stretch.size
    return count, size


def _persistent(queue: Queue) -> Row:
    """Those that a restart would keep."""
    count, size = queue.unacked_durable, queue.unacked_durable_size
    for lane in queue.levels.lanes:
        for stretch in lane.stretches:
            count += stretch.durable_count
            size += stretch.durable_size
    if queue.durable:
        count += queue.removals.held_count()
        size += queue.removals.held_size()
    return {"messages_persistent": count, "message_bytes_persistent": size}


def _ready_by_kind(queue: Queue) -> Row:
    """Of a quorum queue."""
    counts = dict.fromkeys(("normal", "high", "returned"), 0)
    for lane in queue.levels.lanes:
        returned = lane.count_before(FIRST_ORDER)
        counts["returned"] += returned
        counts["high" if lane.level else "normal"] += lane.count - returned
    return {f"messages_ready_{kind}": count for kind, count in counts.items()}


def _places(queue: Queue) -> Row:
    count, size = paged_out(queue)
    return {
        "messages_paged_out": count,
        "message_bytes_paged_out": size,
        "messages_ready_ram": queue.depth.count - count,
        "messages_unacknowledged_ram": queue.unacked,
        "messages_ram": queue.depth.count - count + queue.unacked,
        "message_bytes_ram": queue.depth.size - size + queue.unacked_size,
    }


def queue_row(call: Call, vhost: VirtualHost, queue: Queue, stats: bool = True) -> Row:
    row: Row = {
        "name": queue.name,
        "vhost": vhost.name,
        "type": queue.kind,
        "durable": queue.declared_durable,
        "auto_delete": queue.auto_delete,
        "exclusive": queue.exclusive_to is not None,
        "internal": False,
        "arguments": queue_arguments(queue),
        "node": call.node.name,
        "state": "running",
        "consumers": len(queue.consumers.all),
        **dict.fromkeys(("consumer_capacity", "consumer_utilisation"), consumer_capacity(queue)),
        "publishers": sum(i.sender is not None for i in queue.inflow.tallies)
        if queue.inflow
        else 0,
        **_consumer_tags(queue),
        "idle_since": call.rates.idle_since(queue),
        **_head(queue, call.web.heads.of(queue)),
        **_places(queue),
        **_persistent(queue),
        "message_bytes": queue.depth.size + queue.unacked_size + queue.removals.held_size(),
        "message_bytes_ready": queue.depth.size,
        "message_bytes_unacknowledged": queue.unacked_size,
        "messages_dlx": queue.removals.held_count(),
        "message_bytes_dlx": queue.removals.held_size(),
        "dead_letters_on_their_way": queue.removals.on_their_way(),
        "dropped": dict(queue.losses.dropped),
        "dead_lettered": dict(queue.losses.dead_lettered),
        "memory": sum([lane.resident for lane in queue.levels.lanes]),
        **_policies(vhost, queue),
        **call.rates.stats(queue, DEPTHS, call.span("lengths")),
    }
    # As in RabbitMQ, a queue that has never been used has none.
    if stats and has_been_used(queue):
        row["message_stats"] = call.rates.stats(queue, QUEUE_STATS, call.span("msg_rates"))
    if isinstance(owner := queue.exclusive_to, Session):
        row["owner_pid_details"] = _connection_details(owner)
    if queue.kind != CLASSIC:
        row |= {"leader": call.node.name, "members": [call.node.name], "online": [call.node.name]}
    if offsets := queue.offset_range():
        row["first_offset"], row["next_offset"] = offsets
        row["readers"] = {call.node.name: len(queue.consumers.all)}
    if (limit := queue.delivery_limit()) is not None:
        row["delivery_limit"] = "unlimited" if limit == NEVER else limit
        row |= _ready_by_kind(queue)
    return row


def losses_row(vhosts: list[VirtualHost]) -> Row:
    """Of all their queues and exchanges, the deleted ones too."""
    dropped: Counter[str] = Counter()
    dead_lettered: Counter[str] = Counter()
    for vhost in vhosts:
        dropped.update(vhost.router.queue_losses.dropped)
        dropped.update(vhost.router.exchange_losses.dropped)
        dead_lettered.update(vhost.router.queue_losses.dead_lettered)
    return {"dropped": dropped, "dead_lettered": dead_lettered}


def has_been_used(queue: Queue) -> bool:
    traffic = queue.traffic
    return bool(traffic.publish or traffic.get_empty or queue.active or delivered(traffic))


def exchange_row(call: Call, vhost: VirtualHost, exchange: Exchange) -> Row:
    row: Row = {
        "name": exchange.name,
        "vhost": vhost.name,
        "type": exchange.kind,
        "durable": exchange.durable,
        "auto_delete": exchange.auto_delete,
        "internal": exchange.internal,
        "arguments": table_to_python(exchange.arguments),
        "user_who_performed_action": exchange.declared_by,
        "dropped": dict(exchange.losses.dropped),
        **_policies(vhost, exchange),
    }
    if exchange.publish_in:
        row["message_stats"] = call.rates.stats(exchange, EXCHANGE_STATS, call.span("msg_rates"))
    if isinstance(exchange.delays, Delays):
        row["messages_delayed"] = exchange.delays.count()
    return row


def properties_key(binding: Binding) -> str:
    """What tells a binding from the others between the same two ends."""
    key = quote_plus(to_bytes(binding.key)).replace("~", "%7E")
    if not binding.arguments:
        return key or "~"
    digest = hashlib.sha256(binding.packed_arguments).digest()[:9]
    return f"{key}~{base64.urlsafe_b64encode(digest).decode()}"


def binding_row(vhost: VirtualHost, binding: Binding) -> Row:
    target = binding.destination
    is_locked = isinstance(target, Queue) and target.exclusive_to is not None
    return {
        "source": binding.source.name,
        "vhost": vhost.name,
        "destination": binding.destination.name,
        "destination_type": kind_of(binding.destination),
        "routing_key": binding.key,
        "arguments": table_to_python(binding.arguments),
        "properties_key": properties_key(binding),
        **({"destination_exclusive": True} if is_locked else {}),
    }


def default_binding(vhost: VirtualHost, queue: Queue) -> Binding:
    return Binding(vhost.exchanges[""], queue, queue.name, {})


def _connection_details(session: Session) -> Row:
    peer = session.peer
    row: Row = {"name": session.name, "peer_host": peer.host, "peer_port": peer.port}
    if given := session.connection_name:
        row["user_provided_name"] = given
    return row


def _identity(session: Session) -> Row:
    user, vhost = session.principal, session.vhost
    names = dict.fromkeys(("user", "user_who_performed_action"), user and user.name)
    return {**names, "vhost": vhost and vhost.name, "node": session.node.name}


def _state(session: Session) -> str:
    connection = session.wire
    if connection.alarmed:
        return "blocked" if connection.pauses & pauses.BLOCKED else "blocking"
    return "flow" if connection.pauses & pauses.BACKLOGGED else "running"


def _tls(tls: "SSLObject | None") -> Row:
    cipher = (tls and tls.cipher()) or ("",)
    peer: Any = tls and tls.getpeercert()
    # OpenSSL's names, as in ECDHE-RSA-AES128-GCM-SHA256. Those of TLS 1.3 name no key exchange.
    named = re.match("(?:EC)?DHE-[A-Z]+", cipher[0])
    key_exchange = named[0] if named else "any" if cipher[0].startswith("TLS_") else "rsa"
    digest = re.search("SHA[0-9]*$", cipher[0])
    return {
        "ssl": tls is not None,
        "ssl_protocol": tls and (tls.version() or "").lower(),
        "ssl_cipher": cipher[0] or None,
        "ssl_key_exchange": tls and key_exchange.lower().replace("-", "_"),
        "ssl_hash": digest and digest[0].lower(),
        "peer_cert_subject": distinguished_name(peer["subject"]) if peer else None,
        "peer_cert_issuer": distinguished_name(peer["issuer"]) if peer else None,
        "peer_cert_validity": _validity(peer) if peer else None,
    }


def _validity(certificate: Any) -> str:
    from ssl import cert_time_to_seconds

    ends = (
        time.gmtime(cert_time_to_seconds(certificate[end])) for end in ("notBefore", "notAfter")
    )
    return " - ".join(time.strftime("%Y-%m-%dT%H:%M:%SZ", end) for end in ends)


def connection_row(call: Call, session: Session) -> Row:
    transport = session.wire.transport
    is_open = not transport.is_closing()
    return {
        **_connection_details(session),
        **_identity(session),
        "host": session.local.host,
        "port": session.local.port,
        "state": _state(session),
        "type": "network",
        "protocol": session.protocol,
        "auth_mechanism": session.mechanism,
        **_tls(transport.get_extra_info("ssl_object") if is_open else None),
        "channels": len(session.channels),
        "channel_max": session.channel_max,
        "frame_max": session.frame_max,
        "timeout": session.heartbeat,
        "connected_at": session.connected_at // MILLISECOND,
        "client_properties": table_to_python(session.client_properties),
        "recv_cnt": session.wire.reads,
        "send_cnt": session.wire.output.writes,
        "send_pend": transport.get_write_buffer_size() if is_open else 0,
        **call.rates.stats(session, OCTETS, call.span("data_rates")),
    }


def channel_name(session: Session, number: int) -> str:
    return f"{session.name} ({number})"


def channel_details(session: Session, number: int) -> Row:
    return {
        **_connection_details(session),
        "name": channel_name(session, number),
        "number": number,
        "connection_name": session.name,
        "user": _identity(session)["user"],
        "node": session.node.name,
    }


def channel_row(call: Call, session: Session, channel: Channel) -> Row:
    deliveries, confirms, transaction = channel.deliveries, channel.confirms, channel.transaction
    uncommitted = transaction.answered_count() if transaction else 0
    return {
        "name": channel_name(session, channel.number),
        "number": channel.number,
        **_identity(session),
        "connection_details": _connection_details(session),
        "state": "flow" if _state(session) == "flow" else "running",
        "confirm": confirms is not None,
        "transactional": transaction is not None,
        "consumer_count": len(deliveries.subscriptions),
        "prefetch_count": deliveries.prefetch,
        "global_prefetch_count": deliveries.shared_prefetch,
        "messages_unacknowledged": deliveries.unacked.count - uncommitted,
        "messages_unconfirmed": confirms.published - confirms.answered if confirms else 0,
        "messages_uncommitted": transaction.published if transaction else 0,
        "acks_uncommitted": uncommitted,
        "idle_since": call.rates.idle_since(channel),
        "message_stats": call.rates.stats(channel, CHANNEL_STATS, call.span("msg_rates")),
    }


def held_back_by(subscription: Subscription) -> str | None:
    """Why it would get no message now, if so."""
    deliveries = subscription.deliveries
    if subscription.room() > 0:
        return None
    if deliveries.output.congested:
        return "socket"
    if 0 < subscription.prefetch <= subscription.unacked:
        return "prefetch"
    return "global_prefetch" if 0 < deliveries.shared_prefetch <= deliveries.pushed else "memory"


def _place_in(queue: Queue, subscription: Subscription) -> Row:
    offset, offsets = queue.offset_of(subscription), queue.offset_range()
    if offset is None or offsets is None:
        return {}
    return {"offset": offset, "offset_lag": max(offsets[1] - offset, 0)}


def consumer_row(session: Session, channel: Channel, subscription: Subscription) -> Row:
    queue = subscription.queue
    active = not queue.consumers.single_active or queue.consumers.active is subscription
    status = "up" if not queue.consumers.single_active else "single_active" if active else "waiting"
    timeout = queue.rules.consumer_timeout
    return {
        "consumer_tag": subscription.tag,
        "queue": {"name": queue.name, "vhost": channel.operations.vhost.name},
        "channel_details": channel_details(session, channel.number),
        "ack_required": not subscription.no_ack,
        "exclusive": subscription.exclusive,
        "prefetch_count": subscription.prefetch,
        "global_prefetch_count": channel.deliveries.shared_prefetch,
        "held_back_by": held_back_by(subscription),
        "active": active,
        "activity_status": status,
        "arguments": table_to_python(subscription.arguments),
        "messages_unacknowledged": subscription.unacked,
        **({} if timeout == NEVER else {"consumer_timeout": timeout // MILLISECOND}),
        **_place_in(queue, subscription),
    }
