"""Publishing and getting, browsing and moving, delayed messages, and explained routes."""

import base64
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal
from urllib.parse import quote

import pytest
import requests

from tests.management.test_guards import head, opened
from tests.support.amqp import Inbox, drain, message_count, publish, wait_for_count
from tests.support.api import Api
from tests.support.daemon import Daemon
from tests.support.topology import HOUR, dead_letters_to
from tests.support.waiting import wait_until

BACKLOG = [f"m{n}" for n in range(2500)]
DELAYED = {"type": "x-delayed-message", "arguments": {"x-delayed-type": "fanout"}, "durable": True}
TO_DEAD = dead_letters_to("dead")


def payloads(messages):
    return [message["payload"] for message in messages]


def fill(api, channel, queue, bodies=BACKLOG, **properties):
    channel.queue_declare(queue, durable=True)
    publish(channel, queue, *bodies, **properties)
    wait_for_count(channel, queue, len(bodies))
    assert api.get(f"queues/V/{queue}")["memory"] < 100_000, "most of it should be on disk"


def consume(channel, queue, count):
    return [body.decode() for body in Inbox(channel, queue, auto_ack=True).wait_for(count)]


def test_a_publish_reaches_amqp_with_its_properties(api, channel):
    channel.queue_declare("q")
    properties = {"headers": {"a": [1, {"b": True}]}, "delivery_mode": 2, "unknown": 1}
    payload = {"payload": base64.b64encode(b"\0\xff").decode(), "payload_encoding": "base64"}
    assert api.post("exchanges/V//publish", routing_key="q", properties=properties, **payload) == {
        "routed": True
    }
    _, got, body = channel.basic_get("q")
    assert (got.headers, got.delivery_mode, body) == (properties["headers"], 2, b"\0\xff")
    assert api.publish("nowhere") is False


@pytest.mark.parametrize(
    "change, named",
    [
        ({"routing_key": "k" * 256}, "255"),
        ({"payload": "?!", "payload_encoding": "base64"}, "base64"),
        ({"payload_encoding": "hex"}, "payload_encoding"),
        ({"properties": {"priority": 256}}, "priority"),
        ({"properties": {"expiration": "soon"}}, "expiration"),
        ({"properties": {"user_id": "another"}}, "user_id"),
        ({"properties": {"headers": {"h": "x" * 200_000}}}, "frame"),
        ({"routing_key": "full"}, "queue limits"),
    ],
)
def test_a_bad_publish_is_refused(api, change, named):
    api.put("queues/V/q")
    api.put("queues/V/full", arguments={"x-max-length": 0, "x-overflow": "reject-publish"})
    body = {"routing_key": "q", "payload": "x", **change}
    assert named in api.refusal(400, "POST", "exchanges/V/amq.default/publish", body)
    assert api.get("vhosts/V")["messages"] == 0


@pytest.mark.parametrize(
    "mode, left, dead",
    [
        ("ack_requeue_true", [b"1", b"2", b"3"], []),
        ("reject_requeue_true", [b"1", b"2", b"3"], []),
        ("ack_requeue_false", [b"3"], []),
        ("reject_requeue_false", [b"3"], [b"1", b"2"]),
    ],
)
def test_get_answers_for_messages_as_asked(api, channel, mode, left, dead):
    channel.queue_declare("dead")
    channel.queue_declare("q", arguments=TO_DEAD)
    for payload in "123":
        api.publish("q", payload)
    got = api.post("queues/V/q/get", count="2", ackmode=mode, encoding="auto")
    assert [(each["payload"], each["message_count"]) for each in got] == [("1", 2), ("2", 1)]
    assert api.get("queues/V/q")["messages_unacknowledged"] == 0
    wait_for_count(channel, "dead", len(dead))
    assert (drain(channel, "q"), drain(channel, "dead")) == (left, dead)


def test_get_reads_a_backlog_from_disk(api, channel):
    fill(api, channel, "q")
    got = api.post("queues/V/q/get", count=10_000, ackmode="ack_requeue_true")
    assert payloads(got) == BACKLOG == consume(channel, "q", len(BACKLOG))


def test_truncating_text_keeps_it_text(api):
    api.put("queues/V/q", arguments={"x-message-ttl": HOUR})
    api.publish("q", "aé")
    [message] = api.get("queues/V/q/messages", truncate=2)["items"]
    assert (message["payload"], message["payload_bytes"], message["truncated"]) == ("a", 3, True)
    assert message["expires_at"] == message["stored_at"] + HOUR


@pytest.mark.parametrize("delivery_mode", [1, 2])
def test_browsing_changes_neither_order_nor_flags(api, channel, delivery_mode):
    fill(api, channel, "q", delivery_mode=delivery_mode)
    assert payloads(api.browse("queues/V/q/messages")) == BACKLOG
    page = api.get("queues/V/q/messages", offset=2047, count=3)
    assert payloads(page["items"]) == BACKLOG[2047:2050]
    assert (page["total"], page["next_offset"]) == (2500, 2050)
    assert api.get("queues/V/q/messages", offset=10**19 - 1)["items"] == []
    inbox = Inbox(channel, "q", auto_ack=True)
    assert [body.decode() for body in inbox.wait_for(2500)] == BACKLOG
    assert not any(method.redelivered for method, _, _ in inbox.deliveries)


def test_search_looks_in_key_properties_and_body(api, channel):
    fill(api, channel, "q")
    api.post("bindings/V/e/amq.fanout/q/q")
    api.publish("Needle", "key", "amq.fanout")
    api.publish("q", "header", headers={"h": "a needle", "order": 987654})
    api.publish("q", "NEEDLES")
    found = api.browse("queues/V/q/messages", search="needle", count=1)
    assert payloads(found) == ["key", "header", "NEEDLES"]
    assert payloads(api.browse("queues/V/q/messages", search="987654")) == ["header"]


def test_browsing_follows_priorities_and_requeues(api, channel):
    channel.queue_declare("q", arguments={"x-max-priority": 5})
    for priority in (1, 5, 3):
        api.publish("q", str(priority), priority=priority)
    api.post("queues/V/q/get", count=1, ackmode="ack_requeue_true")
    seen = [(each["payload"], each["redelivered"]) for each in api.browse("queues/V/q/messages")]
    assert seen == [("5", True), ("3", False), ("1", False)]


@pytest.mark.parametrize("delivery_mode", [1, 2])
def test_moving_a_selection_and_then_the_rest(api, channel, delivery_mode):
    fill(api, channel, "from", delivery_mode=delivery_mode)
    channel.queue_declare("to", durable=True)
    chosen = api.browse("queues/V/from/messages")[::97]
    ids = [message["id"] for message in chosen]
    move = "queues/V/from/move"
    assert api.post(move, ids=ids, destination="to") == {"done": len(ids), "skipped": []}
    assert api.post(move, ids=ids, destination="to") == {
        "done": 0,
        "skipped": [{"reason": "it is no longer waiting", "count": len(ids)}],
    }
    rest = [body for body in BACKLOG if body not in payloads(chosen)]
    assert api.get("queues/V/from")["message_bytes"] == len("".join(rest))
    assert api.post(move, all=True, destination="to")["done"] == len(rest)
    assert api.get("queues/V/from", columns="messages,memory") == {"messages": 0, "memory": 0}
    assert consume(channel, "to", 2500) == payloads(chosen) + rest


def test_a_move_drops_nothing_to_make_room(api, channel):
    fill(api, channel, "from")
    api.put("queues/V/to", arguments={"x-max-length": 1500})
    outcome = api.post("queues/V/from/move", all=True, destination="to")
    [skipped] = outcome["skipped"]
    assert (outcome["done"], skipped["count"]) == (1500, 1000)
    assert "is full" in skipped["reason"]
    assert consume(channel, "to", 1500) + consume(channel, "from", 1000) == BACKLOG


def test_a_move_beside_a_consumer_gives_each_message_to_one_of_them(api, channel):
    fill(api, channel, "from", delivery_mode=2)
    api.put("queues/V/to", durable=True)
    channel.basic_qos(prefetch_count=10)
    consumed = []

    def take(_, method, __, body):
        consumed.append(body.decode())
        channel.basic_ack(method.delivery_tag)

    channel.basic_consume("from", take)
    with ThreadPoolExecutor() as pool:
        moving = pool.submit(api.post, "queues/V/from/move", all=True, destination="to")
        while not moving.done() or len(consumed) + moving.result()["done"] < len(BACKLOG):
            channel.connection.process_data_events(0.01)
    assert sorted(consumed + payloads(api.browse("queues/V/to/messages"))) == sorted(BACKLOG)


@pytest.mark.parametrize(
    "status, body",
    [
        (400, {"destination": "to"}),
        (400, {"destination": "to", "all": True, "ids": []}),
        (400, {"destination": "to", "ids": ["one"]}),
        (400, {"destination": "to", "ids": ["1"] * 10_001}),
        (400, {"destination": "from", "all": True}),
        (404, {"destination": "nowhere", "all": True}),
    ],
)
def test_a_bad_move_moves_nothing(api, status, body):
    api.put("queues/V/from")
    api.put("queues/V/to")
    api.publish("from")
    assert api.status("POST", "queues/V/from/move", body) == status
    assert api.get("queues/V/from")["messages"] == 1


def test_dead_letters_go_back_to_the_queue_where_each_died(api, channel):
    channel.queue_declare("dead", durable=True)
    dying = TO_DEAD | {"x-max-length": 0}
    for queue in ("a", "b", "gone"):
        channel.queue_declare(queue, durable=True, arguments=dying)
        channel.queue_bind(queue, "amq.direct", f"to-{queue}")
    publish(channel, "to-a", *BACKLOG, exchange="amq.direct", delivery_mode=2)
    for key in ("b", "gone", "dead"):
        publish(channel, key, key)
    wait_for_count(channel, "dead", 2503)
    channel.queue_delete("gone")
    for queue in "ab":
        changed = api.call("PATCH", f"queues/V/{queue}/arguments", {"x-max-length": None})
        assert "x-max-length" not in changed["arguments"]

    outcome = api.post("queues/V/dead/replay", all=True)
    assert outcome["done"] == 2501
    assert {each["reason"][:15] for each in outcome["skipped"]} == {
        "no queue 'gone'",
        "this broker did",
    }
    replayed = api.browse("queues/V/a/messages")
    assert payloads(replayed) == BACKLOG
    assert (replayed[0]["exchange"], replayed[0]["routing_key"]) == ("amq.direct", "to-a")
    assert (drain(channel, "b"), sorted(drain(channel, "dead"))) == ([b"b"], [b"dead", b"gone"])


def test_changed_arguments_apply_to_the_messages_that_wait(api, channel):
    fill(api, channel, "q")
    path = "queues/V/q/arguments"
    assert "in place" in api.refusal(400, "PATCH", path, {"x-max-priority": 3})
    assert "x-max-length" in api.refusal(400, "PATCH", path, {"x-max-length": -1})
    assert "in place" in api.refusal(400, "PATCH", path, {"x-queue-type": "quorum"})
    changed = api.get("queues/V/q")["arguments"] | {"x-max-length": 5}
    assert api.call("PATCH", path, changed) == {"arguments": changed}
    wait_until(lambda: payloads(api.browse("queues/V/q/messages")) == BACKLOG[-5:])
    assert consume(channel, "q", 5) == BACKLOG[-5:]


@pytest.mark.parametrize(
    "method, path, body",
    [
        ("DELETE", "queues/V/q/contents", None),
        ("DELETE", "queues/V/q", None),
        ("PATCH", "queues/V/q/arguments", dict.fromkeys(TO_DEAD)),
    ],
)
def test_what_a_paged_queue_was_about_to_drop_is_still_dead_lettered(
    api, channel, method, path, body
):
    fill(api, channel, "q")
    channel.queue_declare("dead")
    api.call("PATCH", "queues/V/q/arguments", TO_DEAD | {"x-max-length": 1})
    api.call(method, path, body)
    if method == "PATCH":  # A purge or a delete answers only afterwards.
        wait_for_count(channel, "dead", len(BACKLOG) - 1)
    assert payloads(api.browse("queues/V/dead/messages")) == BACKLOG[:-1]


def test_delayed_messages_are_listed_cancelled_and_released(api, channel):
    api.put("exchanges/V/later", **DELAYED)
    channel.queue_declare("q")
    channel.queue_bind("q", "later")
    publish(channel, "", *BACKLOG, exchange="later", headers={"x-delay": HOUR})
    assert message_count(channel, "q") == 0
    delayed = "exchanges/V/later/delayed"
    held = api.browse(delayed)
    assert payloads(held) == BACKLOG
    assert held[-1]["due_at"] == held[-1]["stored_at"] + HOUR
    assert api.post(f"{delayed}/cancel", ids=[held[1]["id"], held[2000]["id"]])["done"] == 2
    assert api.post(f"{delayed}/release", ids=[held[2400]["id"]])["done"] == 1
    assert api.get("exchanges/V/later")["messages_delayed"] == 2497
    assert api.post(f"{delayed}/release", all=True)["done"] == 2497
    rest = [body for body in BACKLOG if body not in ("m1", "m2000", "m2400")]
    assert consume(channel, "q", 2498) == ["m2400", *rest]
    api.publish("", exchange="later", headers={"x-delay": HOUR})
    assert api.post(f"{delayed}/cancel", all=True)["done"] == 1
    assert api.browse(delayed) == []
    assert "x-delayed-message" in api.refusal(400, "GET", "exchanges/V/amq.topic/delayed")


def test_a_route_is_explained_without_sending_anything(api):
    api.put("exchanges/V/front", type="topic", arguments={"alternate-exchange": "amq.fanout"})
    api.put("queues/V/q")
    api.post("bindings/V/e/front/e/amq.headers", routing_key="order.*")
    api.post("bindings/V/e/amq.headers/q/q", arguments={"region": "eu"})
    explain = "exchanges/V/front/explain"

    found = api.post(explain, routing_key="order.new", headers={"region": "eu"})
    assert (found["queues"], found["reason"]) == (["q"], "")
    assert [step["bindings"][0]["destination"] for step in found["steps"]] == ["amq.headers", "q"]
    assert "matches these headers" in api.post(explain, routing_key="order.new")["reason"]
    astray = api.post(explain, routing_key="refund")
    assert (astray["queues"], astray["steps"][0]["alternate"]) == ([], "amq.fanout")
    assert "matches the key 'refund'" in astray["reason"]
    assert (api.get("queues/V/q")["messages"], api.get("unroutable/V")) == (0, [])


def test_unroutable_publishes_are_listed_to_those_who_may_read_them(api, unique):
    api.publish("first", exchange="amq.topic", message_id="1")
    api.publish("second", "four", "amq.direct")
    newest, oldest = api.get("unroutable/V")
    assert (newest["routing_key"], newest["payload_bytes"], newest["user"]) == (
        "second",
        4,
        "guest",
    )
    assert oldest["properties"] == {"message_id": "1"}
    assert api.user(unique(), "monitoring", read="topic").get("unroutable") == [oldest]


def test_a_kill_leaves_each_message_in_exactly_one_place(tmp_path, connect):
    bodies = [f"m{n}" for n in range(12_000)]
    with Daemon(tmp_path, config="message_memory = 64KiB") as daemon:
        api = Api(daemon)
        fill(api, connect(daemon.url).channel(), "from", bodies, delivery_mode=2)
        api.put("queues/V/to", durable=True)
        api.put("exchanges/V/later", **DELAYED)
        api.post("bindings/V/e/later/q/to")
        for payload in ("cancelled", "held"):
            api.publish("", payload, "later", headers={"x-delay": HOUR})
        cancelled = api.browse("exchanges/V/later/delayed")[0]["id"]
        api.post("exchanges/V/later/delayed/cancel", ids=[cancelled])
        [last] = api.get("queues/V/from/messages", offset=11_999)["items"]
        daemon.crash_and_restart()

        # An id outlives a restart, and an answered move is on the disk.
        assert api.post("queues/V/from/move", ids=[last["id"]], destination="to")["done"] == 1
        daemon.crash_and_restart()
        assert payloads(api.browse("queues/V/to/messages")) == bodies[-1:]
        assert payloads(api.browse("exchanges/V/later/delayed")) == ["held"]

        with ThreadPoolExecutor() as pool:
            moving = pool.submit(api.post, "queues/V/from/move", all=True, destination="to")
            wait_until(lambda: api.get("queues/V/to")["messages"] > 2000)
            daemon.kill()
            with contextlib.suppress(requests.ConnectionError):
                moving.result()
        daemon.start()
        moved, left = (api.browse(f"queues/V/{q}/messages", count=10_000) for q in ("to", "from"))
        assert payloads(moved + left) == bodies[-1:] + bodies[:-1]


def test_an_alarm_stops_publishing_and_moving_but_not_getting(daemon):
    api = Api(daemon)
    for queue in ("q", "to"):
        api.put(f"queues/V/{queue}", durable=True)
    api.publish("q", delivery_mode=2)
    daemon.stop()
    daemon.config = "disk_free_limit.absolute = 1000000GB"
    daemon.start()
    body = {"routing_key": "q", "payload": "x"}
    assert "low on disk" in api.refusal(503, "POST", "exchanges/V/amq.default/publish", body)
    move = {"all": True, "destination": "to"}
    assert "low on disk" in api.refusal(503, "POST", "queues/V/q/move", move)
    assert api.status("GET", "health/checks/alarms") == 503
    assert api.get("overview")["alarms"] == ["disk"]
    assert api.get("nodes")[0]["disk_free_alarm"] is True
    assert len(api.post("queues/V/q/get", count=5, ackmode="ack_requeue_false")) == 1


def test_get_and_browse_give_properties_that_publish_turns_back_into_the_same_bytes(api, channel):
    channel.queue_declare("q")
    channel.confirm_delivery()
    headers = {
        "binary": b"\xff\xfe",
        "nested": {"list": [b"\x80", b"text", "Not UTF-8, base64 is: AA=="]},
        "at": datetime(2024, 1, 1, tzinfo=UTC),
        "price": Decimal("9.50"),
        "small": 7,
    }
    publish(channel, "q", b"x", headers=headers, correlation_id=b"\xfe", message_id="plain")
    [browsed] = api.browse("queues/V/q/messages")
    [got] = api.post("queues/V/q/get", count=1, ackmode="ack_requeue_false")
    # As RabbitMQ words it.
    assert got["properties"]["headers"]["binary"] == "Not UTF-8, base64 is: //4="
    assert (got["properties"]["headers"]["price"], got["properties"]["message_id"]) == (
        9.5,
        "plain",
    )
    for row in (browsed, got):
        api.call("POST", "exchanges/V/amq.default/publish", row)
        _, properties, _ = channel.basic_get("q", auto_ack=True)
        assert (properties.headers, properties.correlation_id) == (headers, b"\xfe")
    wrong = got | {"property_types": {"headers": {"small": "binary:base64"}}}
    assert "does not fit" in api.refusal(400, "POST", "exchanges/V/amq.default/publish", wrong)


def test_a_long_list_of_ids_goes_in_groups_and_in_order(api, channel):
    bodies = [f"{number:0100}" for number in range(5000)]
    for queue in ("q", "to"):
        channel.queue_declare(queue)
    publish(channel, "q", *bodies)
    assert message_count(channel, "q") == len(bodies)
    ids = [each["id"] for each in api.browse("queues/V/q/messages")]
    assert api.post("queues/V/q/move", ids=ids[1:], destination="to")["done"] == len(ids) - 1
    assert payloads(api.browse("queues/V/to/messages")) == bodies[1:]


@pytest.mark.parametrize("mode", ["ack_requeue_false", "reject_requeue_false"])
def test_a_get_that_is_broken_off_removes_nothing(api, channel, mode):
    bodies = [f"{n:02}" * 500_000 for n in range(20)]  # More than the sockets' buffers hold.
    channel.queue_declare("q")
    publish(channel, "q", *bodies)
    wait_for_count(channel, "q", 20)
    body = json.dumps({"count": 20, "ackmode": mode})
    request = f"POST /api/queues/{quote(api.vhost, safe='')}/q/get"
    with opened(api.broker, head(request, f"Content-Length: {len(body)}\r\n") + body) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
    wait_for_count(channel, "q", 20)
    assert payloads(api.post("queues/V/q/get", count=20, ackmode=mode)) == bodies
    assert api.get("queues/V/q")["messages"] == 0
