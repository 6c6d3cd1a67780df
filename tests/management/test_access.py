"""Who may call each endpoint, and what each user sees."""

from urllib.parse import quote

import pytest

from leveret.broker.management.endpoints import API
from tests.support.amqp import Inbox, channel_error

TAGS = ("management", "policymaker", "monitoring", "administrator")

# By the start of the path. The first that fits counts, and all else takes any of the tags.
NEEDS = [
    ("GET /nodes", "monitoring"),
    ("GET /vhosts/{vhost}/c", "management"),
    ("GET /vhosts/", "administrator"),
    ("GET /operator-policies/{vhost}/", "administrator"),
    ("GET /operator-policies", "management"),
    ("GET /vhost-limits", "management"),
    ("GET /user-limits", "management"),
    ("GET /cluster-name", "management"),
    *[(f"* /{start}", "policymaker") for start in ("policies/{vhost}/", "parameters", "global-")],
    *[
        (f"* /{start}", "administrator")
        for start in (
            *("vhosts/", "user", "permissions", "topic-permissions", "vhost-limits"),
            *("operator-policies", "definitions", "cluster-name", "authenticate"),
            *("stop", "suspension"),
        )
    ],
]


def needed_tag(endpoint):
    asked = (f"{endpoint.method} {endpoint.path}", f"* {endpoint.path}")
    fitting = (tag for start, tag in NEEDS if any(each.startswith(start) for each in asked))
    return next(fitting, "management")


class Names(dict):
    def __missing__(self, name):
        return "q" if name == "kind" else "absent"


def path_of(endpoint, **names):
    return endpoint.path.format_map(Names(names))[1:]


def test_every_endpoint_takes_a_login(api):
    for endpoint in API:
        response = api.request(endpoint.method, path_of(endpoint), auth=None)
        assert response.status_code == 401, endpoint
        assert response.headers["www-authenticate"].startswith("Basic")


@pytest.mark.parametrize("tag", ["impersonator", *TAGS])
def test_every_endpoint_takes_its_tag(api, unique, tag):
    name = unique()
    user = api.user(name, tag)
    for endpoint in API:
        needed = needed_tag(endpoint)
        allowed = tag in TAGS and (needed in ("management", tag) or tag == "administrator")
        own = name if "username" in endpoint.path else "absent"
        # A body that is not JSON keeps an allowed change from being made.
        status = user.status(endpoint.method, path_of(endpoint, user=own), data="?")
        assert status < 500 or "listener" in endpoint.path, endpoint
        assert (status != 401) == allowed, endpoint


def test_every_endpoint_of_a_virtual_host_takes_permissions_there(api, unique):
    outsider = api.user(unique(), "policymaker")
    for endpoint in API:
        if "{vhost}" in endpoint.path:
            assert outsider.status(endpoint.method, path_of(endpoint, vhost="V")) == 401, endpoint


def test_lists_leave_out_other_virtual_hosts(api, channel, unique):
    channel.queue_declare("q")
    Inbox(channel, "q")
    api.put("policies/V/p", pattern="q", definition={"max-length": 1})
    api.put("vhost-limits/V/max-queues", value=9)
    api.publish("nowhere")
    monitored = {"vhosts", "vhost-limits", "connections", "channels", "consumers"}
    lists = monitored | {"queues", "exchanges", "bindings", "policies", "unroutable"}

    def showing(user):
        return {path for path in lists if api.vhost in user.request("GET", path).text}

    assert showing(api) == lists
    assert showing(api.user(unique(), "management")) == set()
    assert showing(api.user(unique(), "monitoring")) == monitored
    assert showing(api.user(unique(), "administrator")) == lists - {"unroutable"}
    member = api.user(unique(), "management", read=".*")
    assert showing(member) == lists - {"connections", "channels", "consumers"}


def test_only_its_user_or_an_administrator_closes_a_connection(api, connect, unique):
    owner = api.user(unique(), "management", read=".*")
    connect(owner.amqp_url)
    [connection] = owner.get("connections")
    path = f"connections/{quote(connection['name'])}"
    other, monitor = api.user(unique(), "management", read=".*"), api.user(unique(), "monitoring")
    assert [user.status("GET", path) for user in (other, monitor)] == [401, 200]
    for closing in (path, f"connections/username/{owner.login[0]}"):
        assert [user.status("DELETE", closing) for user in (other, monitor)] == [401, 401]
    assert owner.status("DELETE", path) == 204


ALL = {"all": True}
RIGHTS = [
    ("PUT", "queues/V/new", {}, {"configure": "new"}),
    ("DELETE", "queues/V/q", None, {"configure": "q"}),
    ("PATCH", "queues/V/q/arguments", {"x-max-length": 9}, {"configure": "q"}),
    (
        "PATCH",
        "queues/V/q/arguments",
        {"x-dead-letter-exchange": "x"},
        {"configure": "q", "read": "q", "write": "x"},
    ),
    ("DELETE", "queues/V/q/contents", None, {"read": "q"}),
    ("POST", "queues/V/q/get", {"count": 1, "ackmode": "ack_requeue_true"}, {"read": "q"}),
    ("GET", "queues/V/q/messages", None, {"read": "q"}),
    (
        "POST",
        "queues/V/q/move",
        {**ALL, "destination": "to"},
        {"read": "q", "write": "amq.default"},
    ),
    ("POST", "queues/V/q/replay", ALL, {"read": "q", "write": "amq.default"}),
    ("PUT", "exchanges/V/new", {}, {"configure": "new"}),
    ("DELETE", "exchanges/V/x", None, {"configure": "x"}),
    ("POST", "exchanges/V/x/publish", {"routing_key": "", "payload": ""}, {"write": "x"}),
    ("GET", "exchanges/V/x/delayed", None, {"read": "x"}),
    ("POST", "exchanges/V/x/delayed/cancel", ALL, {"read": "x"}),
    ("POST", "exchanges/V/x/delayed/release", ALL, {"read": "x", "write": "x"}),
    ("POST", "bindings/V/e/x/q/to", {}, {"read": "x", "write": "to"}),
    ("DELETE", "bindings/V/e/x/q/q/~", None, {"read": "x", "write": "q"}),
]


@pytest.mark.parametrize("method, path, body, rights", RIGHTS)
def test_even_an_administrator_needs_each_right(api, unique, method, path, body, rights):
    api.put("queues/V/q")
    api.put("queues/V/to")
    api.put("exchanges/V/x", type="x-delayed-message", arguments={"x-delayed-type": "direct"})
    api.post("bindings/V/e/x/q/q")
    name = unique()
    for lacking in rights:
        everything_else = {"configure": ".*", "write": ".*", "read": ".*", lacking: "^other$"}
        user = api.user(name, "administrator", **everything_else)
        assert f"{lacking} access" in user.refusal(401, method, path, body)
    exactly = {right: f"^{resource}$" for right, resource in rights.items()}
    api.user(name, "management", **exactly).call(method, path, body)


def test_topic_permissions_hold_for_publishing_and_binding(api, unique):
    name = unique()
    user = api.user(name, "management", ".*", ".*", ".*")
    user.put("queues/V/q")
    path = f"topic-permissions/V/{name}"
    api.put(path, exchange="amq.topic", write="^ours", read="^ours")
    user.post("bindings/V/e/amq.topic/q/q", routing_key="ours.#")
    assert user.publish("ours.1", exchange="amq.topic")
    body = {"routing_key": "theirs", "payload": ""}
    for refused in ("bindings/V/e/amq.topic/q/q", "exchanges/V/amq.topic/publish"):
        assert "access to topic" in user.refusal(401, "POST", refused, body)
    api.delete(path)
    assert api.status("GET", path) == 404
    user.post("exchanges/V/amq.topic/publish", **body)


def test_revoking_reaches_an_open_connection(api, connect, unique):
    name = unique()
    channel = connect(api.user(name, "", ".*", ".*", ".*").amqp_url).channel()
    channel.confirm_delivery()
    channel.basic_publish("amq.direct", "k", b"")
    api.user(name, "", read=".*")
    with channel_error(403):
        channel.basic_publish("amq.direct", "k", b"")


def test_a_policymaker_cannot_lift_limits_through_parameters(api, unique):
    api.put("vhost-limits/V/max-queues", value=1)
    user = api.user(unique(), "policymaker", read=".*")
    path = "parameters/vhost-limits/V/limits"
    assert user.get(path)["value"] == {"max-queues": 1}
    assert user.status("PUT", path, {"value": {}}) == user.status("DELETE", path) == 401


def test_only_its_own_user_browses_an_exclusive_queue(api, connect, unique):
    owner = api.user(unique("owner"), "management", ".*", ".*", ".*")
    connect(owner.amqp_url).channel().queue_declare("replies", exclusive=True)
    api.publish("replies", "private")
    assert [each["payload"] for each in owner.browse("queues/V/replies/messages")] == ["private"]
    assert "exclusive" in api.refusal(401, "GET", "queues/V/replies/messages")
