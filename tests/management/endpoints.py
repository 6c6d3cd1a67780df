"""Every endpoint, the rights that it takes, and a virtual host in which a call of it succeeds."""

from typing import NamedTuple
from urllib.parse import quote

import pika

from tests.support.topology import AT_LEAST_ONCE, dead_letters_to

ANY, POLICY, MONITOR, ADMIN = TAGS = ("management", "policymaker", "monitoring", "administrator")
KEY = "a.1"


class Row(NamedTuple):
    endpoint: str
    tag: str
    body: object = None
    # Each right, and the one name that it must cover.
    rights: dict[str, str] = {}  # noqa: RUF012
    topics: str = ""  # The topic rights that must cover `KEY`.
    outsider: str = ADMIN  # The tag that needs no permissions in the path's virtual host.
    names: dict[str, str] = {}  # In the path, in place of the scene's usual ones.  # noqa: RUF012
    query: str = ""
    filters: dict[str, str] = {}  # Rights without which it finds nothing.  # noqa: RUF012
    status: int = 0  # If the answer to a call with every right is no success.
    is_empty: bool = False  # The scene has nothing for it to find.


def gets(tag, paths, **options):
    return [Row(f"GET {path}", tag, **options) for path in paths.split()]


ALL = {"all": True}
QUEUE, EXCHANGE = "/queues/{vhost}/{queue}", "/exchanges/{vhost}/{exchange}"
BETWEEN = "/bindings/{vhost}/e/{source}/{kind}/{destination}"
PARAMETER = "/parameters/{component}/{vhost}/{name}"
SHOVEL = "/shovels/vhost/{vhost}/{name}"
FEDERATION_LINK = "/federation-links/vhost/{vhost}/{id}/{node}"
READ_Q, MOVE = {"read": "q"}, {"read": "q", "write": "amq.default"}
X_BOTH, BIND = {"read": "x", "write": "x"}, {"read": "x", "write": "to"}
A_POLICY = {"pattern": "^none$", "definition": {"max-length": 9}}
PATTERNS = {"configure": "", "write": "^w", "read": "^r"}
LIMITS = {"name": "limits"}
DROPPED, LOSSY = "/dropped/{vhost}/{kind}/{name}", {"kind": "queue", "name": "lossy"}
WORKER = {"queue": "worker"}

# These take no login.
PROBES = [
    "health/checks/is-in-service",
    "health/checks/ready-to-serve-clients",
    "health/checks/below-node-connection-limit",
    "health/checks/reached-target-cluster-size",
]

# Nor do these, which `tests/logins` tries.
SIGN_ON = ["GET /sign-on", "POST /sign-on", "POST /sign-on/attempts", "POST /login"]

ROWS = [
    *gets(
        ANY,
        """/overview /whoami /version /cluster-name /feature-flags /extensions /deprecated-features
        /deprecated-features/used /healthchecks/node /healthchecks/node/{node}
        /aliveness-test/{vhost} /health/checks/virtual-hosts
        /health/checks/metadata-store/initialized /health/checks/node-is-quorum-critical
        /health/checks/alarms /health/checks/local-alarms /health/checks/port-listener/{port}
        /health/checks/protocol-listener/{protocols}
        /health/checks/certificate-expiration/{within}/{unit}""",
    ),
    *gets(MONITOR, "/nodes /nodes/{node} /nodes/{node}/memory /nodes/{node}/memory/relative"),
    Row("GET /overview/{vhost}", ANY, outsider=MONITOR),
    *gets(ANY, "/stuck /stuck/{vhost}"),
    Row("POST /session", ANY),
    Row("DELETE /session", ANY, status=400),
    Row("PUT /feature-flags/{flag}/enable", ADMIN),
    *gets(MONITOR, "/metrics /metrics/per-object /metrics/detailed"),
    Row("PUT /cluster-name", ADMIN, {"name": "renamed"}),
    Row("POST /reload", ADMIN),
    # A single node has no standby.
    Row("POST /cluster/hand-over", ADMIN, {}, status=400),
    Row("DELETE /nodes/{node}", ADMIN, status=400),
    Row("GET /health/checks/standby", ANY, status=503),
    Row("PUT /settings/{setting}", ADMIN, {"value": "1MB"}),
    Row("POST /stop", ADMIN, status=404),
    Row("PUT /maintenance", ADMIN, status=404),
    Row("DELETE /maintenance", ADMIN, status=404),
    Row("PUT /suspension", ADMIN, status=404),
    Row("DELETE /suspension", ADMIN, status=404),
    # MQTT. It is off in the scene, so that there is no client; tests/mqtt has one.
    *gets(ANY, "/mqtt/clients /mqtt/subscriptions"),
    *gets(ANY, "/mqtt/clients/{vhost} /mqtt/subscriptions/{vhost}", outsider=MONITOR),
    Row("GET /mqtt/clients/{vhost}/{client}", ANY, outsider=MONITOR, status=404),
    Row("DELETE /mqtt/clients/{vhost}/{client}", ANY, status=404),
    Row("GET /mqtt/retained/{vhost}", ANY, None, {"read": "amq.topic"}, is_empty=True),
    Row("DELETE /mqtt/retained/{vhost}", ANY, None, {"write": "amq.topic"}, query="?filter=%23"),
    # Queues
    *gets(ANY, f"/queues /queues/detailed /queues/{{vhost}} {QUEUE} {QUEUE}/bindings"),
    Row(f"PUT {QUEUE}", ANY, {}, {"configure": "new"}, names={"queue": "new"}),
    Row(f"DELETE {QUEUE}", ANY, None, {"configure": "q"}),
    Row(
        f"PATCH {QUEUE}/arguments",
        ANY,
        {"x-dead-letter-exchange": "x"},
        {"configure": "q", "read": "q", "write": "x"},
    ),
    Row(f"DELETE {QUEUE}/contents", ANY, None, READ_Q),
    Row(f"POST {QUEUE}/get", ANY, {"count": 1, "ackmode": "ack_requeue_false"}, READ_Q),
    Row(f"GET {QUEUE}/messages", ANY, None, READ_Q),
    Row(f"POST {QUEUE}/move", ANY, {**ALL, "destination": "to"}, MOVE),
    Row(f"POST {QUEUE}/replay", ANY, ALL, MOVE),
    Row(f"GET {QUEUE}/dead-letters", ANY, None, {"read": "keeper"}, names={"queue": "keeper"}),
    Row(
        f"POST {QUEUE}/dead-letters/purge", ANY, ALL, {"read": "keeper"}, names={"queue": "keeper"}
    ),
    *gets(ANY, "/dropped /dropped/{vhost}"),
    Row(f"GET {DROPPED}", ANY, None, {"read": "lossy"}, names=LOSSY),
    Row(
        f"POST {DROPPED}/put-back",
        ANY,
        {**ALL, "destination": "to"},
        MOVE | {"read": "lossy"},
        names=LOSSY,
    ),
    Row(f"POST {DROPPED}/discard", ANY, ALL, {"read": "lossy"}, names=LOSSY),
    Row("GET /find/{vhost}", ANY, filters={"read": "q"}, query="?message_id=m"),
    Row(f"GET {QUEUE}/retries", ANY, None, {"read": "worker"}, names=WORKER),
    Row(f"POST {QUEUE}/retries/release", ANY, ALL, {"read": "worker"}, names=WORKER),
    Row(f"POST {QUEUE}/retries/purge", ANY, ALL, {"read": "worker"}, names=WORKER),
    Row(f"GET {QUEUE}/groups", ANY, None, {"read": "worker"}, names=WORKER),
    Row(f"PUT {QUEUE}/pause", ANY, None, {"configure": "q"}),
    Row(f"PUT {QUEUE}/resume", ANY, None, {"configure": "q"}),
    Row("GET /trace/{vhost}", ANY, None, {"read": "q"}, query="?queue=q&seconds=0"),
    # Exchanges and bindings
    *gets(
        ANY,
        f"""/exchanges /exchanges/{{vhost}} {EXCHANGE} {EXCHANGE}/bindings/source
        {EXCHANGE}/bindings/destination /bindings /bindings/{{vhost}} {BETWEEN} {BETWEEN}/{{key}}
        /unroutable /unroutable/{{vhost}}""",
    ),
    Row(f"PUT {EXCHANGE}", ANY, {}, {"configure": "new"}, names={"exchange": "new"}),
    Row(f"DELETE {EXCHANGE}", ANY, None, {"configure": "x"}),
    Row(f"POST {EXCHANGE}/explain", ANY, {"routing_key": KEY}),
    Row(
        f"POST {EXCHANGE}/publish",
        ANY,
        {"routing_key": KEY, "payload": ""},
        {"write": "x"},
        "write",
    ),
    Row(f"GET {EXCHANGE}/delayed", ANY, None, {"read": "x"}, "read"),
    Row(f"POST {EXCHANGE}/delayed/cancel", ANY, ALL, X_BOTH, "read write"),
    Row(f"POST {EXCHANGE}/delayed/release", ANY, ALL, X_BOTH, "read write"),
    Row(f"POST {BETWEEN}", ANY, {"routing_key": KEY, "arguments": {"new": 1}}, BIND, "read"),
    Row(f"DELETE {BETWEEN}/{{key}}", ANY, None, BIND, "read"),
    # Clients. The connection is another user's.
    *gets(
        ANY,
        "/connections /channels /consumers /vhosts/{vhost}/connections /vhosts/{vhost}/channels",
    ),
    Row("GET /consumers/{vhost}", ANY, outsider=MONITOR),
    *gets(
        MONITOR,
        """/connections/{connection} /connections/{connection}/channels /channels/{channel}
        /connections/username/{user}""",
    ),
    Row("DELETE /connections/{connection}", ADMIN),
    Row("DELETE /connections/username/{user}", ADMIN),
    # Virtual hosts, users and permissions
    *gets(ANY, "/vhosts /vhost-limits /user-limits /user-limits/{user}"),
    Row("GET /vhost-limits/{vhost}", ANY, outsider=MONITOR),
    *gets(
        ADMIN,
        """/vhosts/{vhost} /users /users/without-permissions /users/{user} /permissions
        /vhosts/{vhost}/permissions /users/{user}/permissions /permissions/{vhost}/{user}
        /topic-permissions /vhosts/{vhost}/topic-permissions /users/{user}/topic-permissions
        /topic-permissions/{vhost}/{user} /topic-permissions/{vhost}/{user}/{exchange}""",
    ),
    Row("POST /logins/try", ADMIN, {"username": "guest", "password": "guest"}),
    Row("DELETE /logins/cache", ADMIN),
    Row("POST /authenticate", ADMIN, {"username": "guest", "password": "guest"}),
    Row("PUT /vhosts/{vhost}", ADMIN, {"description": "new"}),
    Row("DELETE /vhosts/{vhost}", ADMIN),
    Row("POST /vhosts/{vhost}/deletion/protection", ADMIN),
    Row("DELETE /vhosts/{vhost}/deletion/protection", ADMIN),
    Row("PUT /users/{user}", ADMIN, {"tags": "monitoring"}),
    Row("PATCH /users/{user}", ADMIN, {"password": "hunter2"}),
    Row("DELETE /users/{user}", ADMIN),
    Row("POST /users/bulk-delete", ADMIN, {"users": ["other"]}),
    Row("PUT /permissions/{vhost}/{user}", ADMIN, PATTERNS),
    Row("DELETE /permissions/{vhost}/{user}", ADMIN),
    Row("PUT /topic-permissions/{vhost}/{user}", ADMIN, {"exchange": "x", **PATTERNS}),
    Row("DELETE /topic-permissions/{vhost}/{user}", ADMIN),
    Row("DELETE /topic-permissions/{vhost}/{user}/{exchange}", ADMIN),
    Row("PUT /vhost-limits/{vhost}/{limit}", ADMIN, {"value": 7}),
    Row("DELETE /vhost-limits/{vhost}/{limit}", ADMIN),
    Row("PUT /user-limits/{user}/{limit}", ADMIN, {"value": 7}),
    Row("DELETE /user-limits/{user}/{limit}", ADMIN),
    # Policies, parameters and definitions
    *gets(ANY, "/policies /policies/{vhost} /operator-policies /operator-policies/{vhost}"),
    *gets(
        POLICY,
        """/policies/{vhost}/{name} /parameters /parameters/{component}
        /parameters/{component}/{vhost} /global-parameters /global-parameters/{name}""",
    ),
    *gets(ADMIN, "/operator-policies/{vhost}/{name} /definitions /definitions/{vhost}"),
    Row("PUT /policies/{vhost}/{name}", POLICY, A_POLICY),
    Row("DELETE /policies/{vhost}/{name}", POLICY),
    Row("PUT /operator-policies/{vhost}/{name}", ADMIN, A_POLICY),
    Row("DELETE /operator-policies/{vhost}/{name}", ADMIN),
    Row(f"GET {PARAMETER}", POLICY, names=LIMITS),
    Row(f"PUT {PARAMETER}", ADMIN, {"value": {"max-queues": 7}}, names=LIMITS),
    Row(f"DELETE {PARAMETER}", ADMIN, names=LIMITS),
    *gets(MONITOR, "/shovels /shovels/{vhost}"),
    *gets(
        MONITOR,
        """/federation-links /federation-links/{vhost} /federation-links/state/down
        /federation-links/{vhost}/state/down""",
    ),
    Row(f"DELETE {FEDERATION_LINK}/restart", MONITOR),
    Row(f"GET {SHOVEL}", POLICY),
    Row(f"DELETE {SHOVEL}", POLICY),
    Row(f"DELETE {SHOVEL}/restart", MONITOR),
    Row("PUT /global-parameters/{name}", POLICY, {"value": "hunter2"}),
    Row("DELETE /global-parameters/{name}", POLICY),
    *(
        Row(f"{method} {path}", ADMIN, {"queues": [{"name": "new", "vhost": "shop"}]})
        for method in ("PUT", "POST")
        for path in ("/definitions", "/definitions/{vhost}")
    ),
    *(
        Row(f"POST /{verb}{path}", ADMIN, {"queues": [{"name": "new", "vhost": "shop"}]})
        for verb in ("plan", "apply")
        for path in ("/definitions", "/definitions/{vhost}")
    ),
    # The test controls
    *gets(ADMIN, f"/testing/queues/{{vhost}} /testing{QUEUE}/messages"),
    Row(f"POST /testing{QUEUE}/wait-for-message", ADMIN),
    Row(f"POST /testing{QUEUE}/wait-until-empty", ADMIN, names={"queue": "to"}),
    Row("POST /testing/restart", ADMIN),
    Row("POST /testing/vhosts/{vhost}/restart", ADMIN, status=400),
    Row("POST /testing/vhosts", ADMIN),
    Row("DELETE /testing/vhosts/{vhost}", ADMIN),
    *(
        row
        for scope in ("/testing", "/testing/vhosts/{vhost}")
        for row in (
            *gets(ADMIN, f"{scope}/clock {scope}/history {scope}/errors {scope}/report"),
            Row(f"POST {scope}/clock/advance", ADMIN, {"seconds": 1}),
            Row(f"POST {scope}/clock/run-for", ADMIN, {"seconds": 1}),
            Row(f"DELETE {scope}/history", ADMIN),
            Row(f"POST {scope}/drop-connections", ADMIN),
            Row(f"POST {scope}/block-publishers", ADMIN),
            Row(f"POST {scope}/unblock-publishers", ADMIN),
            Row(f"POST {scope}/nack-next", ADMIN),
            Row(f"POST {scope}/reset", ADMIN),
        )
    ),
]
# A preview takes the same as the change itself.
PREVIEWED = (
    f"POST {DROPPED}/put-back",
    *(f"DELETE {QUEUE}", f"DELETE {QUEUE}/contents", f"PATCH {QUEUE}/arguments"),
    *(f"DELETE {EXCHANGE}", "DELETE /vhosts/{vhost}"),
    *("PUT /policies/{vhost}/{name}", "PUT /operator-policies/{vhost}/{name}"),
    *("DELETE /policies/{vhost}/{name}", "DELETE /operator-policies/{vhost}/{name}"),
    *("POST /definitions", "POST /definitions/{vhost}"),
    *(f"POST {QUEUE}/move", f"POST {QUEUE}/replay"),
    *("DELETE /users/{user}", "DELETE /permissions/{vhost}/{user}"),
)
PREVIEWS = [
    row._replace(endpoint=row.endpoint.replace(" ", " /preview"))
    for row in ROWS
    if row.endpoint in PREVIEWED
]
ROWS += PREVIEWS


def _queue(name, **arguments):
    return {"name": name, "vhost": "shop", "arguments": arguments}


def _dying_into(queue):
    return {"x-message-ttl": 0, **dead_letters_to(queue)}


_OTHER = {"user": "other", "vhost": "shop", "write": ".*", "read": ".*"}
_POLICY = {"pattern": "^none$", "definition": {"max-length": 1}}
# These never run, so that they add no queue and move nothing.
_SHOVEL = {"src-uri": "amqp:///none", "src-queue": "q", "dest-uri": "amqp:///other"}
_UPSTREAM = {"uri": "amqp:///none"}
_FEDERATING = {"pattern": "^amq.match$", "definition": {"federation-upstream": "u"}}
_SCENE = {
    "vhosts": [{"name": "shop", "limits": {"max-connections": 99}}],
    "users": [{"name": "other", "password": "secret", "limits": {"max-connections": 99}}],
    "permissions": [{**_OTHER, "configure": ".*"}],
    "topic_permissions": [{**_OTHER, "exchange": "x"}],
    "global_parameters": [{"name": "p", "value": 1}],
    "policies": [
        {"name": "p", "vhost": "shop", **_POLICY},
        {"name": "f", "vhost": "shop", **_FEDERATING},
    ],
    "parameters": [
        {"component": "operator_policy", "name": "p", "vhost": "shop", "value": _POLICY},
        {"component": "shovel", "name": "p", "vhost": "shop", "value": _SHOVEL},
        {"component": "federation-upstream", "name": "u", "vhost": "shop", "value": _UPSTREAM},
    ],
    "queues": [
        *map(_queue, ("q", "to")),
        _queue("worker", **{"x-retry-delays": 10**8, "x-group-by": "routing_key"}),
        _queue("origin", **_dying_into("q")),
        _queue("lossy", **_dying_into("nowhere")),
        _queue("keeper", **_dying_into("nowhere"), **AT_LEAST_ONCE),
    ],
    "exchanges": [
        {
            "name": "x",
            "vhost": "shop",
            "type": "x-delayed-message",
            "arguments": {"x-delayed-type": "topic"},
        }
    ],
    "bindings": [
        {
            "source": "x",
            "vhost": "shop",
            "destination": "to",
            "destination_type": "queue",
            "routing_key": KEY,
        }
    ],
}


def set_scene(api, connect):
    """Takes the client of an administrator in `shop`, and returns the names for a path.

    `q` has a dead letter, `keeper` keeps one, `lossy` has dropped one, and `x` holds a delayed
    message for `to`. In `worker` a message waits for a retry.
    """
    api.post("testing/reset")
    api.call("POST", "definitions", _SCENE)
    url = api.amqp_url.replace("guest:guest", "other:secret")
    channel = connect(url).channel()
    channel.confirm_delivery()
    for queue in ("origin", "keeper", "lossy"):
        channel.basic_publish("", queue, b"dead", pika.BasicProperties(message_id="m"))
    channel.basic_publish("x", KEY, b"later", pika.BasicProperties(headers={"x-delay": 10**8}))
    channel.basic_publish("", "worker", b"again")
    channel.basic_nack(channel.basic_get("worker")[0].delivery_tag)
    channel.queue_declare("worker", passive=True)
    api.post("testing/queues/V/q/wait-for-message")
    api.call("PATCH", "queues/V/origin/arguments", {"x-message-ttl": None})
    [connection] = api.get("connections/username/other")
    return {
        "vhost": "shop",
        "client": "c",
        "queue": "q",
        "exchange": "x",
        "user": "other",
        "name": "p",
        "source": "x",
        "kind": "q",
        "destination": "to",
        "key": KEY,
        "connection": quote(connection["name"]),
        "channel": quote(f"{connection['name']} (1)"),
        "node": connection["node"],
        "id": api.get("federation-links")[0]["id"],
        "port": api.broker.port,
        "protocols": "amqp",
        "within": 1,
        "unit": "days",
        "flag": "quorum_queue",
        "setting": "disk_free_limit.absolute",
        "limit": "max-connections",
        "component": "vhost-limits",
    }


def request_for(row, names):
    """The method, the path and the body, as `Api.request` takes them."""
    method, path = row.endpoint.split()
    path = path.format_map(names | row.names) + row.query
    return method, path if path.startswith("/metrics") else path[1:], row.body
