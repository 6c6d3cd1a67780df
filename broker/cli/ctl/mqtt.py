"""MQTT's clients, subscriptions and retained messages."""

import math
from collections.abc import Iterator

from leveret.broker.cli.ctl.api import path
from leveret.broker.cli.ctl.call import Call, Topic, chosen_columns
from leveret.broker.cli.ctl.listings import list_connections_of, list_items
from leveret.broker.cli.ctl.messages import message_columns, with_times
from leveret.broker.cli.ctl.tables import Row

topic = Topic("MQTT")
command = topic.command

_PAGE = 500


@command("list_mqtt_connections [COLUMN...]", "List MQTT connections")
def list_mqtt_connections(call: Call, *asked: str) -> None:
    columns = chosen_columns(
        asked,
        "client_id conn_name",
        "protocol vhost user connection_state peer_host peer_port host port ssl ssl_protocol "
        "ssl_cipher ssl_key_exchange ssl_hash recv_oct send_oct",
    )
    call.banner("Listing MQTT connections ...")
    list_connections_of(call, "MQTT", columns, lambda each: each["client_properties"])


@command("list_mqtt_clients [COLUMN...] [--vhost VHOST]", "List sessions, connected or not")
def list_mqtt_clients(call: Call, *asked: str) -> None:
    columns = chosen_columns(
        asked,
        "client_id connected subscription_count messages_ready messages_dropped",
        "user connection protocol keep_alive session_expiry expires_at will_due_at queues "
        "messages_unacknowledged",
    )
    call.banner(f"Listing MQTT clients in vhost '{call.vhost}' ...")
    list_items(call, ("mqtt", "clients", call.vhost), columns)


@command("list_mqtt_subscriptions [COLUMN...] [--vhost VHOST]", "List subscriptions")
def list_mqtt_subscriptions(call: Call, *asked: str) -> None:
    others = "queue no_local retain_as_published retain_handling identifier"
    columns = chosen_columns(asked, "client_id filter qos", others)
    call.banner(f"Listing MQTT subscriptions in vhost '{call.vhost}' ...")
    list_items(call, ("mqtt", "subscriptions", call.vhost), columns)


@command("delete_mqtt_client CLIENT_ID [--vhost VHOST]", "End a session, with its messages")
def delete_mqtt_client(call: Call, client_id: str) -> None:
    call.banner(f"Ending the session of MQTT client '{client_id}' in vhost '{call.vhost}' ...")
    call.api.delete("mqtt", "clients", call.vhost, client_id)


def _retained(call: Call, text: str) -> Iterator[Row]:
    left = math.inf if "all" in call.options else call.number("count", 20, least=1)
    query = {"filter": text, "truncate": call.number("truncate", 50_000)}
    after = None
    while left > 0:
        page = call.api.get(
            "mqtt", "retained", call.vhost, count=min(left, _PAGE), after=after, **query
        )
        yield from (with_times(call, message) for message in page["items"])
        left, after = left - len(page["items"]), page["next_after"]
        if after is None:
            return
    call.banner("More follow: narrow the filter, or give --count or --all")


@command(
    "list_retained FILTER [COLUMN...] [--vhost VHOST] [--count N | --all] [--truncate BYTES]",
    "List the retained messages that a filter such as '#' matches",
)
def list_retained(call: Call, text: str, *asked: str) -> None:
    others = "published_at expires_at properties payload_bytes payload_encoding truncated"
    columns = message_columns(call, asked, "topic qos payload", others)
    call.banner(f"Listing retained messages in vhost '{call.vhost}' ...")
    call.table(columns, _retained(call, text))


@command(
    "delete_retained FILTER [--vhost VHOST]",
    "Delete the retained messages that a filter matches",
    timeout=math.inf,
)
def delete_retained(call: Call, text: str) -> None:
    call.banner(f"Deleting retained messages in vhost '{call.vhost}' ...")
    count = call.api.request("DELETE", path("mqtt", "retained", call.vhost), filter=text)["deleted"]
    call.say(f"Deleted {count}", result="ok", deleted=count)
