"""What the API says of a message's fate, of why a queue is stuck, and of one virtual host."""

import pytest

from tests.support.amqp import publish
from tests.support.waiting import wait_until

FULL = {"x-max-length": 1}
# Each queue has one message already, of the same id. The number is what it has after the second.
QUEUES = {
    "plain": ({}, "queued", 2, {}),
    "refusing": (FULL | {"x-overflow": "reject-publish"}, "refused", 1, {"refused": 1}),
    "unique": ({"x-message-deduplication": True}, "duplicate", 1, {"duplicate": 1}),
    "ring": (FULL, "displaced_others", 1, {"maxlen": 1}),
    "ranked": (FULL | {"x-max-priority": 5}, "overflowed", 1, {"maxlen": 1}),
    "tiny": ({"x-max-length-bytes": 1}, "overflowed", 0, {"maxlen": 2}),
    "instant": ({"x-message-ttl": 0}, "expired", 0, {"expired": 2}),
    "watched": ({"x-message-ttl": 0}, "queued", 2, {}),
}


def hints(api, queue="q"):
    return {hint["kind"]: hint["text"] for hint in api.get(f"queues/V/{queue}")["hints"]}


def test_a_publish_reports_what_each_queue_did(api, channel):
    for name, (arguments, *_) in QUEUES.items():
        channel.queue_declare(name, arguments=arguments)
        channel.queue_bind(name, "amq.fanout")
    channel.basic_consume("watched", print)
    headers = {"x-deduplication-header": "id"}
    api.publish("", "old", "amq.fanout", headers=headers)
    message = {
        "routing_key": "",
        "payload": "new",
        "properties": {"headers": headers, "priority": 1},
    }
    foreseen = api.post("exchanges/V/amq.fanout/explain", **message)["outcomes"]
    report = api.post("exchanges/V/amq.fanout/publish", **message, report=True)
    for name, (_, outcome, count, dropped) in QUEUES.items():
        queue = api.get(f"queues/V/{name}")
        assert (queue["messages"], queue["dropped"]) == (count, dropped), name
        # An explanation has no body, so it cannot be too large.
        assert name in report["outcomes"][outcome] and (name in foreseen[outcome] or name == "tiny")
    for name, kept in {"ring": "new", "ranked": "old"}.items():
        assert api.browse(f"queues/V/{name}/messages")[0]["payload"] == kept
    assert "Unable to publish" in api.refusal(
        400, "POST", "exchanges/V/amq.fanout/publish", message
    )


def test_a_publish_reports_a_delay_and_an_exchange_that_has_seen_it(api, channel):
    channel.exchange_declare("once", "x-message-deduplication", arguments={"x-cache-size": 9})
    channel.exchange_declare("later", "x-delayed-message", arguments={"x-delayed-type": "fanout"})
    channel.exchange_bind("later", "once")
    for queue, exchange in {"now": "once", "then": "later"}.items():
        channel.queue_declare(queue)
        channel.queue_bind(queue, exchange)
    headers = {"x-deduplication-header": "id", "x-delay": 10**8}
    message = {"routing_key": "", "payload": "", "properties": {"headers": headers}, "report": True}
    first, second = (api.post("exchanges/V/once/publish", **message) for _ in range(2))
    assert (first["outcomes"], first["duplicate_at"]) == (
        {"queued": ["now"], "delayed": ["then"]},
        None,
    )
    assert (second["outcomes"], second["duplicate_at"]) == ({}, "once")


def test_a_report_on_thousands_of_queues_has_them_all(api):
    names = [f"q{number}" for number in range(5001)]
    queues = [{"name": name, "durable": False} for name in names]
    queues[-1]["arguments"] = {"x-max-length": 0, "x-overflow": "reject-publish"}
    ends = {"source": "amq.fanout", "destination_type": "queue"}
    api.post("definitions/V", queues=queues, bindings=[ends | {"destination": n} for n in names])
    report = api.post("exchanges/V/amq.fanout/publish", routing_key="", payload="", report=True)
    assert (len(report["outcomes"]["queued"]), report["outcomes"]["refused"]) == (5000, names[-1:])
    assert api.get("vhosts/V")["messages"] == 5000


def test_a_global_prefetch_and_the_lack_of_any_are_named(api, connect, channel):
    channel.queue_declare("q")
    channel.basic_qos(prefetch_count=2, global_qos=True)
    channel.basic_consume("q", print)
    publish(channel, "q", *[b"job"] * 9)
    assert "channel's global prefetch" in wait_until(lambda: hints(api))["consumers_at_prefetch"]
    [consumer] = api.get("consumers/V")
    assert (consumer["held_back_by"], consumer["global_prefetch_count"]) == ("global_prefetch", 2)
    connect(api.amqp_url).channel().basic_consume("q", print, consumer_tag="greedy")
    wait_until(lambda: "'greedy' has no prefetch limit, and holds 7 of 9" in str(hints(api)))
    assert hints(api).keys() == {"unlimited_consumer"}


def test_a_queue_that_is_full_by_bytes_says_so(api):
    api.put("queues/V/q", arguments={"x-max-length-bytes": 1000, "x-overflow": "reject-publish"})
    for _ in range(3):
        assert "full" not in hints(api)
        api.publish("q", "." * 300)
    assert "900 of the 1000 bytes it may hold, so new messages are refused" in hints(api)["full"]


@pytest.mark.parametrize("known_from", ["its key", "a binding", "its head", "a dead letter"])
def test_dead_letters_that_match_no_binding_get_a_hint(api, channel, known_from):
    arguments = {"x-dead-letter-exchange": "dead"}
    if known_from == "its key":
        arguments["x-dead-letter-routing-key"] = "secret"
    channel.exchange_declare("dead", "topic")
    channel.queue_declare("q", arguments=arguments)
    channel.queue_declare("failed")
    channel.queue_bind("failed", "dead", "other")
    channel.queue_bind("q", "amq.direct" if known_from == "a binding" else "amq.topic", "secret")
    if is_from_message := known_from in ("its head", "a dead letter"):
        assert hints(api) == {}
        api.publish("secret", exchange="amq.topic")
    if known_from == "a dead letter":
        api.post("queues/V/q/get", count=1, ackmode="reject_requeue_false")
    assert ("secret" in hints(api)["unmatched_dead_letters"]) != is_from_message
    channel.queue_bind("failed", "dead", "#")
    assert "unmatched_dead_letters" not in hints(api)


def test_the_overview_of_one_virtual_host(api, channel, connect, unique):
    connect(api.broker.url).channel().queue_declare(unique(), exclusive=True)
    channel.queue_declare("q")
    api.publish("q")
    for client in (api, api.user(unique(), "monitoring")):
        overview = client.get("overview/V", lengths_age=60, lengths_incr=5)
        totals, depths = overview["object_totals"], overview["queue_totals"]
        assert (totals["queues"], totals["connections"], depths["messages"]) == (1, 1, 1)
        assert depths["messages_details"]["samples"]


def test_an_object_named_like_a_list_is_found(api):
    api.put("queues/V/q")
    assert "q" in [queue["name"] for queue in api.get("queues/detailed")]
    for path in ("vhosts/detailed", "queues/detailed/own"):
        api.put(path)
    api.user("without-permissions", "")
    try:
        assert [queue["name"] for queue in api.get("queues/detailed")] == ["own"]
        assert api.get("users/without-permissions")["name"] == "without-permissions"
    finally:
        api.delete("vhosts/detailed")
        api.delete("users/without-permissions")
