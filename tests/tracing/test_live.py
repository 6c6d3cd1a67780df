"""The live trace, with every waiting message in memory and with every one on disk."""

import contextlib
import re

import pika
import pytest

from tests.management import conftest as management
from tests.support.amqp import Inbox, drain, message_count, publish, take, wait_for_count
from tests.support.api import Api
from tests.support.daemon import Daemon
from tests.support.topology import dead_letters_to
from tests.support.waiting import wait_until
from tests.tracing.following import Trace, story

TO_DEAD = dead_letters_to("dead")

api = management.api  # The fixture, on this file's `broker`.


@pytest.fixture(scope="module", params=["64MiB", "0"], ids=["in memory", "paged"])
def broker(request, tmp_path_factory):
    config = f"message_memory = {request.param}"
    with Daemon(tmp_path_factory.mktemp("live"), "--testing", config=config) as running:
        yield running


@pytest.fixture
def channel(api, connect):
    channel = connect(api.amqp_url).channel()
    channel.confirm_delivery()
    channel.queue_declare("dead", durable=True)
    return channel


@pytest.fixture
def follow(api):
    with contextlib.ExitStack() as stack:
        yield lambda caller=api, **query: stack.enter_context(
            contextlib.closing(Trace(caller, **query))
        )


def jobs(channel, name="jobs", **arguments):
    channel.queue_declare(name, durable=True, arguments=arguments)
    channel.queue_bind(name, "amq.topic", "#")


def answer(channel, queue, how, **options):
    how(take(channel, queue, auto_ack=False)[0].delivery_tag, **options)


def advance(api, seconds):
    api.post("testing/clock/advance", seconds=seconds)


def metric(api, name):
    text = api.request("GET", "/metrics").text
    return float(re.search(rf"^leveret_{name} (\S+)", text, re.MULTILINE)[1])


# Fates


def test_a_message_from_its_publish_to_its_acknowledgement(channel, follow):
    jobs(channel)
    trace = follow(truncate=3)
    publish(channel, "a.b", b"hello", exchange="amq.topic", message_id="m1")
    inbox = Inbox(channel, "jobs")
    inbox.wait_for(1)
    channel.basic_ack(inbox.deliveries[0][0].delivery_tag)
    routed, delivered, acked = lines = trace.take(3)
    common = {"message": 1, "exchange": "amq.topic", "routing_key": "a.b", "payload_bytes": 5}
    for line in lines:
        assert (common | {"user": "guest", "channel": 1}).items() <= line.items()
    assert (routed["cause"], routed["queues"]) == ("publish", ["jobs"])
    assert (routed["payload"], routed["truncated"]) == ("hel", True)
    assert routed["properties"] == {"message_id": "m1"}
    assert story([delivered, acked]) == ["1 delivered jobs", "1 acknowledged jobs"]
    assert delivered["consumer_tag"] == acked["consumer_tag"] == inbox.tag


def test_it_takes_nothing_and_meets_older_messages_as_they_leave(channel, follow):
    jobs(channel)
    publish(channel, "jobs", b"old")
    trace = follow(queue="jobs")
    publish(channel, "jobs", b"new")
    got = [take(channel, "jobs") for _ in range(2)]
    assert [(body, each.redelivered) for each, _, body in got] == [(b"old", False), (b"new", False)]
    lines = trace.take(3)
    assert story(lines) == ["1 routed", "2 delivered jobs", "1 delivered jobs"]
    assert (lines[1]["payload"], lines[1]["no_ack"]) == ("old", True)


def test_a_dead_letter_keeps_its_number_out_of_the_watched_queue(channel, follow):
    jobs(channel, **TO_DEAD)
    trace = follow(queue="jobs")
    publish(channel, "jobs", b"same", b"same")
    publish(channel, "dead", b"not watched")
    assert drain(channel, "dead") == [b"not watched"]
    answer(channel, "jobs", channel.basic_ack)
    answer(channel, "jobs", channel.basic_reject, requeue=False)
    answer(channel, "dead", channel.basic_ack)
    assert trace.story(9)[2:] == [
        *("1 delivered jobs", "1 acknowledged jobs", "2 delivered jobs"),
        *("2 dead_lettered jobs rejected", "2 routed", "2 delivered dead", "2 acknowledged dead"),
    ]


def test_returns_up_to_the_delivery_limit(channel, follow):
    jobs(channel, **{"x-queue-type": "quorum", "x-delivery-limit": 2})
    trace = follow()
    publish(channel, "jobs", b"poison")
    other = channel.connection.channel()
    take(other, "jobs", auto_ack=False)
    other.close()
    for _ in range(2):
        answer(channel, "jobs", channel.basic_nack)
    lines = trace.take(7)
    assert story(lines[2::2]) == [
        *("1 requeued jobs channel_closed", "1 requeued jobs nacked"),
        "1 dropped jobs delivery_limit",
    ]
    assert [line["redelivered"] for line in lines[1::2]] == [False, True, True]


@pytest.mark.parametrize(("own", "queues"), [("1000000", {}), (None, {"x-message-ttl": 1_000_000})])
def test_expiry_names_the_message_whatever_its_priority(api, channel, follow, own, queues):
    jobs(channel, **{"x-max-priority": 5}, **queues)
    trace = follow(routing_key="high")
    publish(channel, "low", b"low", exchange="amq.topic", expiration=own)
    advance(api, 500)
    publish(channel, "high", b"high", exchange="amq.topic", expiration=own, priority=5)
    advance(api, 600)
    publish(channel, "high", b"marker", exchange="amq.direct")
    advance(api, 600)
    assert trace.story(4)[2:] == ["2 dropped unroutable", "1 dropped jobs expired"]


@pytest.mark.parametrize(
    ("overflow", "fates"),
    [
        ("drop-head", ["1 dead_lettered jobs maxlen", "1 routed"]),
        ("reject-publish", ["2 dropped jobs refused"]),
        ("reject-publish-dlx", ["2 dead_lettered jobs maxlen", "2 routed"]),
    ],
)
def test_a_full_queue(channel, follow, overflow, fates):
    jobs(channel, **{"x-max-length": 1, "x-overflow": overflow}, **TO_DEAD)
    trace = follow()
    with contextlib.suppress(pika.exceptions.NackError):
        publish(channel, "jobs", b"1", b"2")
    lines = trace.take(2 + len(fates))
    assert story(lines[2:]) == fates
    assert lines[1]["queues"] == (["jobs"] if overflow == "drop-head" else [])


def test_no_route_and_duplicates(channel, follow):
    jobs(channel, **{"x-message-deduplication": True})
    trace = follow()
    with pytest.raises(pika.exceptions.UnroutableError):
        channel.basic_publish("amq.direct", "nobody", b"", mandatory=True)
    publish(channel, "jobs", b"1", b"2", headers={"x-deduplication-header": "id"})
    assert trace.story(5)[1:] == [
        *("1 returned unroutable", "2 routed", "3 routed", "3 dropped jobs duplicate")
    ]


@pytest.mark.parametrize(("strategy", "fate"), [("most", "dropped"), ("least", "kept")])
def test_a_dead_letter_with_nowhere_to_go(channel, follow, strategy, fate):
    arguments = {"x-queue-type": "quorum", "x-dead-letter-strategy": f"at-{strategy}-once"}
    arguments |= {"x-overflow": "reject-publish", "x-dead-letter-exchange": "amq.direct"}
    jobs(channel, **arguments)
    trace = follow(queue="jobs")
    publish(channel, "jobs", b"1")
    answer(channel, "jobs", channel.basic_reject, requeue=False)
    assert trace.story(4)[2:] == ["1 dead_lettered jobs rejected", f"1 {fate} jobs unroutable"]
    if fate == "kept":
        channel.queue_bind("dead", "amq.direct", "jobs")
        assert trace.story(1) == ["1 routed"]


def test_a_delay_and_a_move(api, channel, follow):
    channel.exchange_declare("later", "x-delayed-message", arguments={"x-delayed-type": "fanout"})
    jobs(channel)
    channel.queue_bind("jobs", "later")
    trace = follow(exchange="later")
    publish(channel, "k", b"1", exchange="later", headers={"x-delay": 1_000_000})
    advance(api, 1001)
    api.post("queues/V/jobs/move", all=True, destination="dead")
    lines = trace.take(4)
    assert story(lines) == ["1 routed", "1 routed", "1 moved jobs", "1 routed"]
    assert [
        (line["cause"], line["queues"], line["delayed"]) for line in (*lines[:2], lines[3])
    ] == [
        ("publish", [], True),
        ("delay", ["jobs"], False),
        ("move", ["dead"], False),
    ]


def test_a_purge_names_those_that_it_saw_and_counts_the_rest(channel, follow):
    jobs(channel)
    publish(channel, "jobs", *[b"old"] * 600)
    trace = follow()
    publish(channel, "jobs", b"new")
    channel.queue_purge("jobs")
    lines = trace.take(3)
    assert story(lines[1:]) == ["1 dropped jobs purged", "dropped jobs purged"]
    assert lines[2]["count"] == 600


def test_a_stream_s_message_goes_to_each_reader_and_leaves_by_age(api, channel, follow):
    jobs(channel, **{"x-queue-type": "stream", "x-max-age": "1h"})
    trace = follow(queue="jobs")
    publish(channel, "jobs", b"1")
    channel.basic_qos(prefetch_count=1)
    for _ in range(2):
        Inbox(channel, "jobs", arguments={"x-stream-offset": "first"}).wait_for(1)
    advance(api, 3601)
    lines = trace.take(4)
    assert story(lines[1:]) == [*["1 delivered jobs"] * 2, "1 dropped jobs expired"]
    assert lines[1]["consumer_tag"] != lines[2]["consumer_tag"] and "user" not in lines[3]


def test_a_direct_reply(channel, follow):
    inbox = Inbox(channel, "amq.rabbitmq.reply-to", auto_ack=True)
    publish(channel, "dead", b"question", reply_to="amq.rabbitmq.reply-to")
    address = take(channel, "dead")[1].reply_to
    trace = follow()
    publish(channel, address, b"reply")
    assert inbox.wait_for(1) == [b"reply"]
    assert trace.story(2) == ["1 routed", f"1 delivered {address}"]


# Filters and rights


def payloads(trace, channel):
    """Of all lines, up to a marker that every watcher here sees."""
    publish(channel, "eu.end", b"end", exchange="amq.topic")
    return [line.get("payload", line["event"]) for line in trace.until(payload="end")]


def test_filters_narrow_together(channel, follow):
    jobs(channel)
    by_key, by_all = follow(routing_key="eu.*"), follow(exchange="amq.topic", queue="jobs")
    for exchange, key in (("amq.topic", "eu.a"), ("amq.topic", "us.a"), ("", "jobs")):
        publish(channel, key, key.encode(), exchange=exchange)
    assert payloads(by_key, channel) == ["eu.a"]
    assert payloads(by_all, channel)[:2] == ["eu.a", "us.a"]


def test_a_user_sees_only_what_they_may_read(api, channel, follow, unique):
    for name in ("mine", "theirs"):
        jobs(channel, name)
    caller = api.user(unique("u"), "management", read="^(mine|amq.default|amq.fanout)$")
    trace = follow(caller)
    publish(channel, "theirs", b"secret")
    publish(channel, "k", b"secret", exchange="amq.direct")
    publish(channel, "k", b"shared", exchange="amq.topic")
    assert drain(channel, "theirs") == [b"secret", b"shared"]
    channel.queue_delete("theirs")
    publish(channel, "k", b"open", exchange="amq.fanout")
    lines = trace.until(event="dropped")
    assert [line["payload"] for line in lines] == ["shared", "open"]
    assert (lines[0]["queues"], lines[0]["other_queues"]) == (["mine"], 1)
    assert lines[0]["user"] == "guest" and "connection" not in lines[0]
    for query in ("queue=dead", "exchange=amq.topic"):
        assert caller.refusal(401, "GET", f"trace/V?{query}").startswith("read access")


def test_topic_permissions_hold_from_the_moment_they_are_set(api, channel, follow, unique):
    jobs(channel, **TO_DEAD)
    caller = api.user(name := unique("u"), "management", read=".*")
    trace = follow(caller, routing_key="#")
    publish(channel, "us.a", b"before", exchange="amq.topic")
    api.put(f"topic-permissions/V/{name}", exchange="amq.topic", write="", read=r"^eu\.")
    publish(channel, "us.a", b"secret", exchange="amq.topic")
    for _ in range(2):
        answer(channel, "jobs", channel.basic_reject, requeue=False)
    wait_for_count(channel, "dead", 2)
    drain(channel, "dead")
    assert payloads(trace, channel) == ["before"]


@pytest.mark.parametrize(
    ("method", "path", "body", "why"),
    [
        ("PUT", "permissions/V/{}", {"configure": "", "write": "", "read": "^x"}, "read access"),
        ("DELETE", "permissions/V/{}", None, "revoked"),
        ("DELETE", "users/{}", None, "is deleted"),
        ("PATCH", "users/{}", {"tags": ""}, "management tag"),
        ("PATCH", "users/{}", {"password": "another"}, "password"),
        ("DELETE", "vhosts/V", None, "is deleted"),
    ],
)
def test_it_ends_with_the_right(api, channel, follow, unique, method, path, body, why):
    trace = follow(api.user(name := unique("u"), "management", read=".*"), queue="dead")
    api.call(method, path.format(name), body)
    assert why in trace.next()["reason"]
    assert metric(api, "trace_watchers") == 0


@pytest.mark.parametrize(
    ("query", "status", "named"),
    [
        ("queue=nothing", 404, "no queue 'nothing'"),
        ("exchange=nothing", 404, "no exchange 'nothing'"),
        ("key=a", 400, "'key'"),
        ("truncate=-1", 400, "'truncate'"),
        ("seconds=soon", 400, "'seconds'"),
        ("routing_key=" + "k" * 256, 400, "255"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_refused(api, query, status, named):
    assert named in api.refusal(status, "GET", f"trace/V?{query}")


# Bounds


def test_a_watcher_that_reads_nothing_holds_nobody_up_and_is_told_its_loss(api, connect, follow):
    channel, count = connect(api.amqp_url).channel(), 12_000
    jobs(channel)
    trace = follow(truncate=4000)
    publish(channel, "jobs", *[b"x" * 4000] * count)
    wait_for_count(channel, "jobs", count)
    shown = lost = 0
    while shown + lost < count:
        line = trace.next()
        lost += line["count"] if line["event"] == "lost" else 0
        shown += line["event"] == "routed"
    assert shown + lost == count and shown and lost
    assert metric(api, "trace_lines_lost_total") >= lost
    assert message_count(channel, "jobs") == count


def test_watchers_are_limited_and_end_when_they_leave(api, follow, unique):
    wait_until(lambda: metric(api, "trace_watchers") == 0)
    first, second, third = (api.user(unique("u"), "management", read=".*") for _ in range(3))
    traces = [follow(first) for _ in range(8)]
    assert "too many" in first.refusal(503, "GET", "trace/V")
    traces += [follow(second) for _ in range(8)]
    assert "too many" in third.refusal(503, "GET", "trace/V")
    for trace in traces:
        trace.close()
    wait_until(lambda: metric(api, "trace_watchers") == 0)
    assert api.status("HEAD", "trace/V") == 200
    assert follow(third, seconds=0).next()["reason"] == "its time is up"


def test_a_stop_ends_it(daemon):
    trace = Trace(Api(daemon))
    assert daemon.stop() == 0
    assert trace.next()["reason"] == "the broker is stopping"


def test_one_message_is_followed_by_its_id(channel, follow):
    jobs(channel, **TO_DEAD)
    publish(channel, "jobs", b"earlier", message_id="order-7")
    trace = follow(message_id="order-7")
    publish(channel, "jobs", b"other", message_id="order-70", headers={"about": "order-7"})
    for _ in range(2):
        channel.basic_reject(take(channel, "jobs", False)[0].delivery_tag, False)
    wait_for_count(channel, "dead", 2)
    publish(channel, "dead", b"last", message_id="order-7")
    assert story(trace.until(payload="last")) == [
        *("1 delivered jobs", "1 dead_lettered jobs rejected", "1 routed")
    ]


def test_a_message_is_followed_through_its_retries(api, channel, follow):
    jobs(channel, **{"x-retry-delays": [3_600_000]}, **TO_DEAD)
    trace = follow(queue="jobs")
    publish(channel, "jobs", b"x")
    answer(channel, "jobs", channel.basic_nack)
    *before, postponed = trace.take(3)
    assert (postponed["due_at"] - postponed["at"], postponed["failures"]) == (3_600_000, 1)
    advance(api, 3600)
    answer(channel, "jobs", channel.basic_nack)
    assert story([*before, postponed, *trace.take(2)]) == [
        "1 routed",
        "1 delivered jobs",
        "1 postponed jobs",
        "1 delivered jobs",
        "1 dead_lettered jobs delivery_limit",
    ]
