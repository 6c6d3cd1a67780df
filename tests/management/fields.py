"""The fields of each endpoint's answer and their types, from Leveret or from RabbitMQ.

`python -m tests.management.fields` starts a RabbitMQ 4 and writes its fields to `RECORDED`.
"""

import tempfile
import textwrap
from pathlib import Path
from urllib.parse import quote

import pika

from tests.management.endpoints import EXCHANGE, KEY, PROBES, QUEUE, ROWS, Row, request_for
from tests.support.amqp import named_connection
from tests.support.api import Api
from tests.support.rabbitmq import RabbitMQ
from tests.support.waiting import wait_until

RECORDED = Path(__file__).with_name("rabbitmq-fields.txt")

_OURS_ALONE = (
    *("/testing", "/metrics", "/unroutable", "/overview/", "/standby", "/stuck", "/dropped"),
    *("/find/", "/mqtt/"),
    *("/messages", "/dead-letters", "/delayed", "/retries", "/groups", "/trace/"),
)
_GETS = [
    row
    for row in ROWS
    if row.endpoint.startswith("GET") and not any(part in row.endpoint for part in _OURS_ALONE)
]
COMPARED = {
    **{row.endpoint: row for row in _GETS},
    **{f"GET /{path}": Row(f"GET /{path}", "") for path in PROBES[:3]},
    f"GET {QUEUE}, quorum": Row(f"GET {QUEUE}", "", names={"queue": "quorum"}),
    f"GET {QUEUE}, exclusive": Row(f"GET {QUEUE}", "", names={"queue": "exclusive"}),
    "GET /overview, with samples": Row("GET /overview?lengths_age=60&lengths_incr=5", ""),
    f"POST {QUEUE}/get": Row(
        f"POST {QUEUE}/get", "", {"count": 1, "ackmode": "ack_requeue_true", "encoding": "auto"}
    ),
    f"POST {EXCHANGE}/publish": Row(
        f"POST {EXCHANGE}/publish",
        "",
        {"routing_key": KEY, "payload": "", "payload_encoding": "string", "properties": {}},
    ),
}
# Their keys are the user's, or are names of nodes.
_FREE = {
    *("arguments", "client_properties", "definition", "effective_policy_definition", "value"),
    *("limits", "cluster_state", "open_files"),
}
_TYPES = {bool: "bool", int: "number", float: "number", str: "text", list: "list", dict: "object"}


def fields_of(value, path=""):
    """As `a.b:type`. A list's items count as the list itself, and null and "" are of any type."""
    found = set()
    if isinstance(value, list):
        found.update(*(fields_of(item, path) for item in value))
    elif isinstance(value, dict):
        for name, item in value.items():
            found.add(f"{path}{name}:{'any' if item in (None, '', []) else _TYPES[type(item)]}")
            if name not in _FREE and (not isinstance(item, dict) or item.keys() != {"rate"}):
                found |= fields_of(item, f"{path}{name}.")
    return found


def _set_scene(api, channel):
    policy = {"pattern": "^q$", "definition": {"max-length": 99}}
    for path in ("policies/V/p", "operator-policies/V/p"):
        api.put(path, **policy)
    api.put("global-parameters/p", value=1)
    for path in ("vhost-limits/V", "user-limits/other"):
        api.put(f"{path}/max-connections", value=99)
    api.put("topic-permissions/V/other", exchange="x", write=".*", read=".*")
    api.put("users/idle", password="secret", tags="")
    channel.confirm_delivery()
    channel.basic_qos(prefetch_count=1)
    channel.exchange_declare("x", "topic", durable=True)
    channel.exchange_bind("x", "amq.topic", KEY)
    channel.queue_declare("exclusive", exclusive=True)
    for name, kind in (("q", "classic"), ("to", "classic"), ("quorum", "quorum")):
        channel.queue_declare(name, durable=True, arguments={"x-queue-type": kind})
        channel.queue_bind(name, "x", KEY)
        channel.basic_consume(name, lambda *_: None)
    for _ in range(3):
        channel.basic_publish("x", KEY, b"x", pika.BasicProperties(timestamp=1, delivery_mode=2))


def _has_statistics(api, names):
    """RabbitMQ's come some seconds late."""
    queues = [api.get(f"queues/V/{name}") for name in ("q", "quorum", "exclusive")]
    others = ("overview", "vhosts/V", "exchanges/V/x", f"channels/{names['channel']}")
    rows = [*queues[:2], *(api.request("GET", path).json() for path in others)]
    return (
        all(row.get("message_stats", {}).keys() & {"publish", "publish_in"} for row in rows)
        and [queue.get("messages") for queue in queues] == [3, 3, 0]
        and "recv_oct" in api.get(f"connections/{names['connection']}")
        and "mem_used" in api.get("nodes")[0]
    )


def _of_links(api, names):
    """They come last, since a RabbitMQ lists their connections and consumers among the others."""
    here = api.amqp_url
    shovel = {"src-uri": here, "src-queue": "in", "dest-uri": here, "dest-queue": "out"}
    if not api.request("PUT", "parameters/shovel/V/p", {"value": shovel}).ok:
        return {}  # A RabbitMQ without the plugins.
    api.put(
        "parameters/federation-upstream/V/u", value={"uri": here, "exchange": "x", "queue": "q"}
    )
    api.put("policies/V/f", pattern="^(to|amq.topic)$", definition={"federation-upstream": "u"})

    def states():
        links = api.get("shovels/V") + api.get("federation-links/V")
        return [link.get("state") or link["status"] for link in links]

    wait_until(lambda: states() == ["running"] * 3, 30)
    return {
        label: api.request(*request_for(row, names))
        for label, row in COMPARED.items()
        if label.startswith(("GET /shovels", "GET /federation-links"))
    }


def gather(broker):
    api = Api(broker, "fields")
    api.put("vhosts/V")
    other = api.user("other", "management", ".*", ".*", ".*")
    with named_connection(other.amqp_url, "named") as connection:
        _set_scene(api, connection.channel())
        [listed] = wait_until(lambda: api.get("vhosts/V/connections"), 30)
        names = {
            "vhost": "fields",
            "queue": "q",
            "exchange": "x",
            "user": "other",
            "name": "p",
            "source": "x",
            "kind": "q",
            "destination": "to",
            "key": KEY,
            "node": listed["node"],
            "connection": quote(listed["name"]),
            "channel": quote(f"{listed['name']} (1)"),
            "port": broker.port,
            "protocols": "amqp",
            "within": 1,
            "unit": "days",
            "component": "vhost-limits",
        }
        wait_until(lambda: _has_statistics(api, names), 45)
        answers = {label: api.request(*request_for(row, names)) for label, row in COMPARED.items()}
        answers |= _of_links(api, names)
    api.delete("vhosts/V")
    return {label: fields_of(answer.json()) for label, answer in answers.items() if answer.ok}


def recorded():
    blocks = [block.partition("\n") for block in RECORDED.read_text().split("\n\n")[1:]]
    return {label: set(fields.split()) for label, _, fields in blocks}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        plugins = [f"rabbitmq_{name}management" for name in ("", "shovel_", "federation_")]
        with RabbitMQ(folder, plugins=plugins) as rabbitmq:
            version = rabbitmq.wait_for_api()["rabbitmq_version"]
            gathered = gather(rabbitmq)
        blocks = [
            f"{label}\n{textwrap.fill(' '.join(sorted(fields)), 100)}".strip()
            for label, fields in gathered.items()
        ]
        heading = f"The fields that RabbitMQ {version} answered with, as written by fields.py."
        RECORDED.write_text("\n\n".join([heading, *blocks]) + "\n")
