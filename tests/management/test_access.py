"""What each user sees and may touch. The rights of each endpoint are in `test_rights.py`."""

from collections import Counter
from urllib.parse import quote

import pytest

from tests.support.amqp import Inbox, channel_error, drain, publish, wait_for_count
from tests.support.topology import dead_letters_to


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


def test_topic_permissions_limit_which_delayed_messages_are_seen_and_changed(api, channel, unique):
    api.put("exchanges/V/x", type="x-delayed-message", arguments={"x-delayed-type": "topic"})
    api.put("queues/V/q")
    api.post("bindings/V/e/x/q/q", routing_key="#")
    channel.confirm_delivery()
    later = {"x-delay": 10**8}
    for _ in range(300):  # More than the memory holds.
        for key in ("a.own", "b.foreign", "r.readable"):
            publish(channel, key, b"." * 200, exchange="x", headers=later)
    publish(channel, "a.copied", b"", exchange="x", headers=later | {"BCC": ["b.foreign"]})
    name, delayed = unique(), "exchanges/V/x/delayed"
    user = api.user(name, "management", "", ".*", ".*")
    api.put(f"topic-permissions/V/{name}", exchange="x", write=r"^a\.", read=r"^[ar]\.")

    def keys(client):
        return Counter(each["routing_key"] for each in client.browse(delayed))

    assert keys(user) == {"a.own": 300, "r.readable": 300, "a.copied": 1}
    assert user.browse(delayed, search="b.foreign") == []
    own, *others = [each["id"] for each in api.browse(delayed)[:3]]
    reason = "the user's topic permissions do not cover its key"
    released = user.post(f"{delayed}/release", ids=[own, *others])
    assert released == {"done": 1, "skipped": [{"reason": reason, "count": 2}]}
    cancelled = user.post(f"{delayed}/cancel", all=True)
    assert cancelled == {"done": 299, "skipped": [{"reason": reason, "count": 601}]}
    assert keys(api) == {"b.foreign": 300, "r.readable": 300, "a.copied": 1}
    assert len(drain(channel, "q")) == 1


@pytest.mark.parametrize("action", ["move", "replay"])
def test_only_an_impersonator_sends_on_what_another_user_has_signed(api, channel, unique, action):
    channel.queue_declare("dead")
    channel.queue_declare("q", arguments=dead_letters_to("dead"))
    name = unique()
    mover = api.user(name, "administrator", ".*", ".*", ".*")
    for sender, signer in ((api, "guest"), (mover, name), (api, None)):
        sender.publish("q", str(signer), user_id=signer)
    api.post("queues/V/q/get", count=3, ackmode="reject_requeue_false")
    wait_for_count(channel, "dead", 3)

    def signers():
        return [each["properties"].get("user_id") for each in api.browse("queues/V/q/messages")]

    outcome = mover.post(f"queues/V/dead/{action}", all=True, destination="q")
    assert outcome["done"] == 2 and "impersonator" in outcome["skipped"][0]["reason"]
    assert signers() == [name, None]
    api.user(name, "management,impersonator")
    assert mover.post(f"queues/V/dead/{action}", all=True, destination="q")["done"] == 1
    assert signers() == [name, None, "guest"]


def test_patching_a_user_changes_only_what_is_given(api, unique):
    name = unique()
    assert api.status("PATCH", f"users/{name}", {"tags": "administrator"}) == 404
    user = api.user(name, "management")
    api.call("PATCH", f"users/{name}", {"tags": "monitoring"})
    assert user.get("whoami")["tags"] == ["monitoring"]
    api.call("PATCH", f"users/{name}", {"password": "newer"})
    assert user.status("GET", "whoami") == 401
    assert user.call("GET", "whoami", auth=(name, "newer"))["tags"] == ["monitoring"]
