"""A change that depends on what its sender saw is refused once that has changed."""

import json

import pytest

from tests.support.amqp import publish

POLICY = {"pattern": "^é", "definition": {"max-length": 2**63 - 1}, "priority": 1}
RIGHTS = {"configure": "", "write": "^w", "read": "^r"}
TOPICS = {"exchange": "x", "write": "^w", "read": "^r"}


def expecting(fields):
    return {"headers": {"X-Expected": json.dumps(fields)}}


@pytest.mark.parametrize(
    "path, body, change",
    [
        ("policies/V/p", POLICY, {"priority": 2}),
        ("operator-policies/V/p", POLICY, {"definition": {"max-length": 2**63 - 2}}),
        ("users/U-new", {"tags": ["management"]}, {"tags": []}),
        ("permissions/V/U", RIGHTS, {"read": ".*"}),
        ("topic-permissions/V/U/x", TOPICS, {"read": ".*"}),
        ("vhost-limits/V/max-queues", {"value": 5}, {"value": 6}),
        ("user-limits/U/max-channels", {"value": 5}, {"value": 6}),
    ],
)
def test_a_stale_change_is_refused(api, unique, path, body, change):
    user = api.user(unique(), "").login[0]
    own = path.replace("U", user)
    put = own.removesuffix("/x")
    seen = {name: value for name, value in body.items() if name != "exchange"}
    assert "no longer exists" in api.refusal(412, "PUT", put, body, **expecting(seen))
    api.call("PUT", put, body, **expecting(None))
    assert "already exists" in api.refusal(412, "PUT", put, body, **expecting(None))
    api.call("PUT", put, body | change, **expecting(seen))
    for method, target in (("PUT", put), ("DELETE", own)):
        reason = api.refusal(412, method, target, body, **expecting(seen))
        assert f"{next(iter(change))} is now" in reason
    api.call("DELETE", own, **expecting(seen | change))


@pytest.mark.parametrize("path", ["queues/V/q", "exchanges/V/x", "vhosts/V"])
def test_creating_does_not_pass_for_done_if_it_exists(api, path):
    api.put(path)
    assert "already exists" in api.refusal(412, "PUT", path, {}, **expecting(None))


def test_only_the_named_arguments_must_be_unchanged(api):
    path, ttl = "queues/V/q/arguments", {"x-message-ttl": 5}
    api.put("queues/V/q", arguments={"x-max-length": 1000})
    reason = api.refusal(412, "PATCH", path, ttl, **expecting({"x-max-length": 10}))
    assert reason.endswith("x-max-length is now 1000, and was 10")
    api.call("PATCH", path, ttl, **expecting({"x-message-ttl": None}))
    assert api.status("PATCH", path, ttl, **expecting({"x-message-ttl": None})) == 412
    for header in ("{", "[]"):
        assert api.status("PATCH", path, ttl, headers={"X-Expected": header}) == 400


def test_a_refusal_does_not_show_a_password_hash(api, unique):
    path = f"users/{api.user(unique(), '').login[0]}"
    reason = api.refusal(412, "PATCH", path, {"password": "p"}, **expecting({"password_hash": ""}))
    assert reason.endswith("the password is another")


@pytest.mark.parametrize(
    "path, count",
    [("queues/V/q", 3), ("queues/V/q/contents", 2), ("exchanges/V/x", 1), ("vhosts/V", 4)],
)
def test_no_more_messages_are_destroyed_than_were_counted(api, channel, path, count):
    channel.confirm_delivery()
    channel.queue_declare("q", durable=True, arguments={"x-queue-type": "quorum"})
    channel.exchange_declare("x", "x-delayed-message", arguments={"x-delayed-type": "fanout"})
    channel.queue_bind("q", "x")
    publish(channel, "q", b"held", b"1", b"2")
    channel.basic_get("q")
    api.publish("", exchange="x", headers={"x-delay": 10**8})
    assert api.delete(f"preview/{path}")["messages"] == count
    assert f"now has {count} message" in api.refusal(
        412, "DELETE", f"{path}?if-at-most={count - 1}"
    )
    assert api.delete("preview/vhosts/V")["messages"] == 4
    assert api.status("DELETE", f"{path}?if-at-most={count}") == 204
