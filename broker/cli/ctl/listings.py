"""Queues, exchanges, bindings, connections, channels and consumers."""

import math
from collections.abc import Callable, Iterable, Sequence

from leveret.broker.cli.ctl.api import HttpError, path
from leveret.broker.cli.ctl.call import Call, Topic, chosen_columns
from leveret.broker.cli.ctl.failure import UNAVAILABLE, USAGE, Failure
from leveret.broker.cli.ctl.tables import FieldTable, Row

topic = Topic("Queues, exchanges and clients")
command = topic.command

_FIELD_TABLES = ("arguments", "client_properties", "effective_policy_definition")
_COUNTERS = ("publish", "deliver_get", "redeliver", "ack")


def _field(item: Row, dotted: str) -> object:
    outer, _, inner = dotted.partition(".")
    value = item.get(outer)
    if dotted in _FIELD_TABLES:
        return FieldTable(value or {})
    if outer == "message_stats":
        return (value or {}).get(inner, 0)  # A queue that has never been used has none.
    if inner and isinstance(value, dict):
        value = value.get(inner)
    return "" if value is None else value


def list_items(call: Call, where: Sequence[str], columns: Sequence[str], **renamed: str) -> None:
    """`renamed` has the API's name for a column, where that is not rabbitmqctl's."""
    fields = {column: renamed.get(column, column) for column in columns}
    wanted = ",".join({field.partition(".")[0] for field in fields.values()})
    items = call.api.get(*where, columns=wanted)
    call.table(columns, ({c: _field(item, f) for c, f in fields.items()} for item in items))


def list_connections_of(
    call: Call, protocol: str, columns: Sequence[str], more: Callable[[Row], Row]
) -> None:
    """Under the names that RabbitMQ's plugins give the columns. `more` adds the protocol's own."""
    rows = (
        each | more(each) | {"conn_name": each["name"], "connection_state": each["state"]}
        for each in call.api.get("connections")
        if protocol in each["protocol"]
    )
    call.table(columns, ({column: _field(row, column) for column in columns} for row in rows))


@command("list_queues [COLUMN...] [--vhost VHOST] [--online] [--local]", "List queues")
def list_queues(call: Call, *asked: str) -> None:
    columns = chosen_columns(
        asked,
        "name messages",
        "messages_ready messages_unacknowledged message_bytes message_bytes_ready consumers type "
        "message_bytes_unacknowledged memory state durable auto_delete exclusive arguments policy "
        "operator_policy effective_policy_definition messages_dlx message_bytes_dlx dropped "
        "first_offset next_offset dead_letters_on_their_way "
        "messages_retrying message_bytes_retrying next_retry_at groups status unacknowledged_age "
        "dead_lettered head_message_timestamp head_message_age consumer_utilisation "
        "consumer_capacity publishers messages_ram messages_ready_ram messages_unacknowledged_ram "
        "message_bytes_ram messages_paged_out message_bytes_paged_out messages_persistent "
        "message_bytes_persistent " + " ".join(_COUNTERS),
    )
    # Scripts skip a fixed number of lines, so this one is kept.
    call.banner(f"Timeout: {call.api.timeout:.1f} seconds ...")
    call.banner(f"Listing queues for vhost {call.vhost} ...")
    list_items(
        call, ("queues", call.vhost), columns, **{c: f"message_stats.{c}" for c in _COUNTERS}
    )


@command("list_exchanges [COLUMN...] [--vhost VHOST]", "List exchanges")
def list_exchanges(call: Call, *asked: str) -> None:
    others = "durable auto_delete internal arguments policy messages_delayed dropped"
    columns = chosen_columns(asked, "name type", others)
    call.banner(f"Listing exchanges for vhost {call.vhost} ...")
    list_items(call, ("exchanges", call.vhost), columns)


@command("list_bindings [COLUMN...] [--vhost VHOST]", "List bindings")
def list_bindings(call: Call, *asked: str) -> None:
    usual = "source_name source_kind destination_name destination_kind routing_key arguments"
    columns = chosen_columns(asked, usual)
    call.banner(f"Listing bindings for vhost {call.vhost}...")
    rows = (
        {
            "source_name": binding["source"],
            "source_kind": "exchange",
            "destination_name": binding["destination"],
            "destination_kind": binding["destination_type"],
            "routing_key": binding["routing_key"],
            "arguments": FieldTable(binding["arguments"]),
        }
        for binding in call.api.get("bindings", call.vhost)
    )
    call.table(columns, rows)


@command("list_connections [COLUMN...]", "List connections")
def list_connections(call: Call, *asked: str) -> None:
    columns = chosen_columns(
        asked,
        "user peer_host peer_port state",
        "pid name vhost host port channels protocol auth_mechanism ssl timeout frame_max "
        "channel_max client_properties connected_at recv_oct send_oct ssl_protocol ssl_cipher "
        "ssl_key_exchange ssl_hash peer_cert_subject peer_cert_issuer peer_cert_validity recv_cnt "
        "send_cnt send_pend auth_backend uses_old_password",
    )
    call.banner("Listing connections ...")
    list_items(call, ("connections",), columns, pid="name")


@command("list_stomp_connections [COLUMN...]", "List STOMP connections")
def list_stomp_connections(call: Call, *asked: str) -> None:
    columns = chosen_columns(
        asked,
        "conn_name",
        "auth_login auth_mechanism connection_state version protocol vhost peer_host peer_port "
        "host port channels channel_max frame_max client_properties ssl ssl_protocol ssl_cipher "
        "ssl_key_exchange ssl_hash",
    )
    call.banner("Listing STOMP connections ...")

    def more(each: Row) -> Row:
        return {"auth_login": each["user"], "version": each["protocol"].rpartition(" ")[2]}

    list_connections_of(call, "STOMP", columns, more)


@command("list_channels [COLUMN...]", "List channels")
def list_channels(call: Call, *asked: str) -> None:
    columns = chosen_columns(
        asked,
        "pid user consumer_count messages_unacknowledged",
        "name connection number vhost state transactional confirm messages_unconfirmed "
        "messages_uncommitted acks_uncommitted prefetch_count global_prefetch_count",
    )
    call.banner("Listing channels ...")
    list_items(call, ("channels",), columns, pid="name", connection="connection_details.name")


@command("list_consumers [COLUMN...] [--vhost VHOST]", "List consumers")
def list_consumers(call: Call, *asked: str) -> None:
    usual = "queue_name channel_pid consumer_tag ack_required prefetch_count active arguments"
    columns = chosen_columns(asked, usual, "activity_status messages_unacknowledged")
    call.banner(f"Listing consumers in vhost {call.vhost} ...")
    where = ("consumers", call.vhost)
    list_items(call, where, columns, queue_name="queue.name", channel_pid="channel_details.name")


@command("list_publishers QUEUE [COLUMN...] [--vhost VHOST]", "List who publishes into a queue")
def list_publishers(call: Call, queue: str, *asked: str) -> None:
    columns = chosen_columns(asked, "channel_pid user_provided_name user exchange publish rate")
    call.banner(f"Listing publishers of queue '{queue}' in vhost '{call.vhost}' ...")
    found = call.api.get("queues", call.vhost, queue, columns="publisher_details")
    rows = (
        {
            "user_provided_name": "",
            **each["channel_details"],
            "channel_pid": each["channel_details"]["name"],
            "exchange": each["exchange"]["name"],
            "publish": each["stats"]["publish"],
            "rate": each["stats"]["publish_details"]["rate"],
        }
        for each in found.get("publisher_details", [])
    )
    call.table(columns, rows)


@command(
    "purge_queue QUEUE [--vhost VHOST] [--keep]",
    "Drop a queue's ready messages and kept dead letters; --keep sets them aside",
    timeout=math.inf,
)
def purge_queue(call: Call, queue: str) -> None:
    call.banner(f"Purging queue '{queue}' in vhost '{call.vhost}' ...")
    call.api.delete("queues", call.vhost, queue, "contents", keep="keep" in call.options or None)


@command(
    "delete_queue QUEUE [--vhost VHOST] [--if-empty|-e] [--if-unused|-u] [--force]",
    "Delete a queue",
)
def delete_queue(call: Call, queue: str) -> None:
    call.banner(f"Deleting queue '{queue}' on vhost '{call.vhost}' ...")
    found = call.api.find("queues", call.vhost, queue)
    if found is None:
        raise Failure(USAGE, "Queue not found", plain=True)
    conditions = {
        name: "true"
        for name, short in (("if-empty", "-e"), ("if-unused", "-u"))
        if name in call.options or short in call.options
    }
    call.api.delete("queues", call.vhost, queue, **conditions)
    ready = found.get("messages_ready", 0)
    call.say(f"Queue was successfully deleted with {ready} ready messages")


def _close(call: Call, connections: Iterable[Row], reason: str) -> None:
    closed = 0
    for connection in connections:
        try:
            call.api.request("DELETE", path("connections", connection["name"]), None, reason)
            closed += 1
        except HttpError as refusal:
            if refusal.http_status != 404:  # A 404 means that the connection has gone.
                raise
    call.say(f"Closed {closed} connections")


@command("close_connection PID REASON", "Close a connection, by its pid or name column")
def close_connection(call: Call, name: str, reason: str) -> None:
    call.banner(f"Closing connection {name}, reason: {reason}...")
    if call.api.find("connections", name) is None:
        raise Failure(UNAVAILABLE, f"No connection '{name}'; see 'list_connections pid'")
    call.api.request("DELETE", path("connections", name), None, reason)


@command(
    "close_all_connections REASON [--vhost VHOST] [--global] [--limit N]",
    "Close the connections to one virtual host, or to all",
)
def close_all_connections(call: Call, reason: str) -> None:
    limit = call.number("limit", 0) or None
    if "global" in call.options:
        call.banner(f"Closing all connections (across all vhosts), reason: {reason}...")
        connections = call.api.get("connections", columns="name")
    else:
        call.banner(f"Closing all connections in vhost {call.vhost}, reason: {reason}...")
        connections = call.api.get("vhosts", call.vhost, "connections", columns="name")
    _close(call, connections[:limit], reason)


@command("close_all_user_connections USER REASON", "Close a user's connections")
def close_all_user_connections(call: Call, user: str, reason: str) -> None:
    call.banner(f"Closing connections of user {user}, reason: {reason}...")
    connections = call.api.get("connections", columns="name,user")
    _close(call, (each for each in connections if each.get("user") == user), reason)
