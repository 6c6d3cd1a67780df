"""The broker's objects as the JSON that RabbitMQ's API gives for them."""

import base64
import hashlib
import re
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import quote_plus

from leveret.broker.access.subjects import distinguished_name
from leveret.broker.core.clock import MILLISECOND
from leveret.broker.management.answers import Row
from leveret.broker.management.calls import Call
from leveret.broker.management.counts import (
    CHANNEL_STATS,
    DEPTHS,
    EXCHANGE_STATS,
    OCTETS,
    QUEUE_STATS,
)
from leveret.broker.management.heads import Head
from leveret.broker.management.holds import Hold
from leveret.broker.queues.arguments import CLASSIC
from leveret.broker.queues.queue import Queue
from leveret.broker.queues.scheduling.schedule import Schedule
from leveret.broker.routing.exchange import Exchange
from leveret.broker.routing.resources import Binding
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

_NO_TLS: Row = {
    "ssl": False,
    **dict.fromkeys(("ssl_protocol", "ssl_cipher", "ssl_key_exchange", "ssl_hash")),
    **dict.fromkeys(("peer_cert_subject", "peer_cert_issuer", "peer_cert_validity")),
}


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


def _seconds(microseconds: int) -> float:
    return round(microseconds / MILLISECOND) / 1000


def head_age(queue: Queue, head: Head) -> float:
    return _seconds(max(queue.context.clock.now - head.stored_at, 0))


def hold_age(call: Call, hold: Hold | None) -> float | None:
    return _seconds(call.web.statuses.holds.age(hold)) if hold else None


def ages_row(call: Call, queue: Queue) -> Row:
    statuses = call.web.statuses
    head, hold = call.web.heads.of(queue), statuses.holds.oldest_of(queue)
    status = statuses.given(queue, head, hold)
    return {
        "status": status.name,
        "stuck_because": status.cause or None,
        "unacknowledged_age": hold_age(call, hold),
        "head_message_age": head and head_age(queue, head),
        "head_message_timestamp": head and head.timestamp,
    }


def _schedule_row(schedule: Schedule) -> Row:
    row = Row()
    if schedule.paused_at:
        row |= {"state": "paused", "paused_at": schedule.paused_at // MILLISECOND}
    if schedule.retries is not None:
        due = schedule.retries.next_due()
        row["next_retry_at"] = None if due == NEVER else due // MILLISECOND
    if schedule.grouping is not None:
        row["groups"] = schedule.grouping.groups.count
    return row


def brief_queue_row(call: Call, vhost: VirtualHost, queue: Queue) -> Row:
    """The fields that cost next to nothing, which are those that autoscalers poll."""
    total, ready, unacked = queue.depths()
    return {
        "name": queue.name,
        "vhost": vhost.name,
        "type": queue.kind,
        "durable": queue.declared_durable,
        "auto_delete": queue.auto_delete,
        "exclusive": queue.exclusive_to is not None,
        "internal": False,
        "node": call.node.name,
        "consumers": len(queue.consumers.all),
        "messages": total,
        "messages_ready": ready,
        "messages_unacknowledged": unacked,
    }


def queue_row(call: Call, vhost: VirtualHost, queue: Queue, with_traffic: bool = True) -> Row:
    # A dict of this size is built fastest key by key.
    stats, row = queue.statistics(), brief_queue_row(call, vhost, queue)
    in_memory = stats.ready + stats.retrying - stats.paged_out
    waiting_size = stats.ready_size + stats.retrying_size
    row["arguments"] = queue_arguments(queue)
    row["state"] = "running"
    row["consumer_capacity"] = row["consumer_utilisation"] = float(stats.keeps_up)
    row["publishers"] = queue.publisher_count()
    row["exclusive_consumer_tag"] = queue.consumers.exclusive_tag()
    row["single_active_consumer_tag"] = queue.consumers.active_tag()
    row["idle_since"] = call.rates.idle_since(queue)
    row["messages_paged_out"] = stats.paged_out
    row["message_bytes_paged_out"] = stats.paged_out_size
    row["messages_ready_ram"] = in_memory
    row["messages_unacknowledged_ram"] = stats.unacked
    row["messages_ram"] = in_memory + stats.unacked
    row["message_bytes_ram"] = waiting_size - stats.paged_out_size + stats.unacked_size
    row["messages_persistent"] = stats.persistent
    row["message_bytes_persistent"] = stats.persistent_size
    row["message_bytes"] = waiting_size + stats.unacked_size + stats.held_size
    row["message_bytes_ready"] = stats.ready_size
    row["message_bytes_unacknowledged"] = stats.unacked_size
    row["messages_retrying"] = stats.retrying
    row["message_bytes_retrying"] = stats.retrying_size
    row["messages_dlx"] = stats.held
    row["message_bytes_dlx"] = stats.held_size
    row["dead_letters_on_their_way"] = stats.on_their_way
    row["dropped"] = dict(stats.dropped)
    row["dead_lettered"] = dict(stats.dead_lettered)
    row["memory"] = stats.memory
    row |= ages_row(call, queue)
    row |= _policies(vhost, queue)
    row |= call.rates.stats(queue, DEPTHS, call.span("lengths"))
    if queue.schedule is not None:
        row |= _schedule_row(queue.schedule)
    # As in RabbitMQ, a queue that has never been used has none.
    if with_traffic and stats.has_been_used:
        row["message_stats"] = call.rates.stats(queue, QUEUE_STATS, call.span("msg_rates"))
    if isinstance(owner := queue.exclusive_to, Session):
        row["owner_pid_details"] = _connection_details(owner)
    if queue.kind != CLASSIC:
        row |= {"leader": call.node.name, "members": [call.node.name], "online": [call.node.name]}
    if offsets := queue.offset_range():
        row["first_offset"], row["next_offset"] = offsets
        row["readers"] = {call.node.name: stats.consumers}
    if (limit := queue.delivery_limit()) is not None:
        row["delivery_limit"] = "unlimited" if limit == NEVER else limit
        row |= {f"messages_ready_{kind}": n for kind, n in queue.ready_by_kind().items()}
    return row


def losses_row(vhosts: list[VirtualHost]) -> Row:
    """Of all their queues and exchanges, the deleted ones too."""
    routers = [vhost.router for vhost in vhosts]
    of_queues = [router.queue_losses for router in routers]
    every = of_queues + [router.exchange_losses for router in routers]
    return {
        "dropped": _added_up([losses.dropped for losses in every]),
        "dead_lettered": _added_up([losses.dead_lettered for losses in of_queues]),
    }


def _added_up(several: list[Mapping[str, int]]) -> dict[str, int]:
    sums: dict[str, int] = {}
    for counts in several:
        for reason, count in counts.items():
            sums[reason] = sums.get(reason, 0) + count
    return sums


def exchange_row(call: Call, vhost: VirtualHost, exchange: Exchange) -> Row:
    stats = exchange.statistics()
    row: Row = {
        "name": exchange.name,
        "vhost": vhost.name,
        "type": exchange.kind,
        "durable": exchange.durable,
        "auto_delete": exchange.auto_delete,
        "internal": exchange.internal,
        "arguments": table_to_python(exchange.arguments),
        "user_who_performed_action": exchange.declared_by,
        "dropped": dict(stats.dropped),
        **_policies(vhost, exchange),
    }
    if stats.publish_in:
        row["message_stats"] = call.rates.stats(exchange, EXCHANGE_STATS, call.span("msg_rates"))
    if stats.delayed is not None:
        row["messages_delayed"] = stats.delayed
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
    host, port = session.peer
    row: Row = {"name": session.name, "peer_host": host, "peer_port": port}
    if given := session.connection_name:
        row["user_provided_name"] = given
    return row


def _identity(session: Session) -> Row:
    user, vhost = session.principal and session.principal.name, session.vhost
    return {
        "user": user,
        "user_who_performed_action": user,
        "vhost": vhost and vhost.name,
        "node": session.node.name,
    }


def _tls(tls: "SSLObject") -> Row:
    cipher = (tls.cipher() or ("",))[0]
    peer: Any = tls.getpeercert()
    # OpenSSL's names, as in ECDHE-RSA-AES128-GCM-SHA256. Those of TLS 1.3 name no key exchange.
    named = re.match("(?:EC)?DHE-[A-Z]+", cipher)
    key_exchange = named[0] if named else "any" if cipher.startswith("TLS_") else "rsa"
    digest = re.search("SHA[0-9]*$", cipher)
    return {
        "ssl": True,
        "ssl_protocol": (tls.version() or "").lower(),
        "ssl_cipher": cipher or None,
        "ssl_key_exchange": key_exchange.lower().replace("-", "_"),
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
    stats = session.statistics()
    return {
        **_connection_details(session),
        **_identity(session),
        "host": session.local.host,
        "port": session.local.port,
        "state": stats.state,
        "type": "network",
        "protocol": session.protocol,
        "auth_mechanism": session.mechanism,
        "auth_backend": session.principal and session.principal.backend,
        "uses_old_password": session.uses_old_password(),
        **(_tls(tls) if (tls := session.tls()) else _NO_TLS),
        "channels": stats.channels,
        "channel_max": session.channel_max,
        "frame_max": session.frame_max,
        "timeout": session.heartbeat,
        "connected_at": session.connected_at // MILLISECOND,
        "client_properties": table_to_python(session.properties()),
        "recv_cnt": stats.reads,
        "send_cnt": stats.writes,
        "send_pend": stats.unsent_bytes,
        **call.rates.stats(session, OCTETS, call.span("data_rates")),
    }


def channel_name(session: Session, number: int) -> str:
    return f"{session.name} ({number})"


def channel_details(session: Session, number: int) -> Row:
    row = _connection_details(session)
    row["name"], row["number"] = channel_name(session, number), number
    row["connection_name"] = session.name
    row["user"] = session.principal and session.principal.name
    row["node"] = session.node.name
    return row


def channel_row(call: Call, session: Session, channel: Channel) -> Row:
    stats = channel.statistics()
    return {
        "name": channel_name(session, channel.number),
        "number": channel.number,
        **_identity(session),
        "connection_details": _connection_details(session),
        "state": "flow" if session.flow_state() == "flow" else "running",
        "confirm": stats.confirms,
        "transactional": stats.is_transactional,
        "consumer_count": stats.consumers,
        "prefetch_count": stats.prefetch,
        "global_prefetch_count": stats.shared_prefetch,
        "messages_unacknowledged": stats.unacked,
        "messages_unconfirmed": stats.unconfirmed,
        "messages_uncommitted": stats.uncommitted_publishes,
        "acks_uncommitted": stats.uncommitted_answers,
        "idle_since": call.rates.idle_since(channel),
        "message_stats": call.rates.stats(channel, CHANNEL_STATS, call.span("msg_rates")),
    }


def consumer_row(call: Call, session: Session, channel: Channel, subscription: Subscription) -> Row:
    stats, holds = subscription.statistics(), call.web.statuses.holds
    hold = holds.of_consumer(subscription)
    row: Row = {
        "consumer_tag": subscription.tag,
        "queue": {"name": subscription.queue.name, "vhost": subscription.queue.vhost},
        "channel_details": channel_details(session, channel.number),
        "ack_required": not subscription.no_ack,
        "exclusive": subscription.exclusive,
        "prefetch_count": subscription.prefetch,
        "global_prefetch_count": stats.shared_prefetch,
        "held_back_by": stats.held_back_by,
        "active": stats.status != "waiting",
        "activity_status": stats.status,
        "arguments": table_to_python(subscription.arguments),
        "messages_unacknowledged": stats.unacked,
        "unacknowledged_age": hold_age(call, hold),
        "stuck": bool(hold and holds.is_overdue(hold)),
    }
    if stats.timeout is not None:
        row["consumer_timeout"] = stats.timeout // MILLISECOND
    if (destination := channel.destination_of(subscription.tag)) is not None:
        row["destination"] = destination
    if stats.offset is not None:
        row |= {"offset": stats.offset, "offset_lag": stats.offset_lag}
    return row
