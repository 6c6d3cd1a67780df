"""Ordinary uses that once took too much memory, disk or time, with default settings."""

import contextlib
import itertools
import json
import time
from dataclasses import replace
from functools import partial

from tests.benchmarks import verdicts
from tests.benchmarks.brokers import segments_mib
from tests.benchmarks.loads import fresh_broker, require
from tests.benchmarks.stage import Stage
from tests.support import raw
from tests.support.definitions import binding, queue
from tests.support.shapes import Play, Shape

MIB = 1 << 20
BUDGET_MIB = 64
WAIT_MS = 50


@contextlib.contextmanager
def playing(shape, messages, span_seconds=1):
    with fresh_broker("busy_poll = 0\n") as daemon:
        play = Play(Stage(daemon), shape, messages, span_seconds)
        play.declare()
        yield play


def _bounded(sheet, what, cost, memory=True):
    if memory:
        sheet.at_most(f"Memory added by {what}", cost["memory_mib"], BUDGET_MIB, " MiB")
    sheet.at_most(f"Longest wait during {what}", cost["wait_ms"], WAIT_MS, " ms")


def _message(key, size, **properties):
    header = raw.header_frame(size, raw.encode_properties(delivery_mode=2, **properties))
    method = raw.method_frame("basic.publish", exchange="in", routing_key=key)
    return method + header + raw.frame(raw.BODY, 1, bytes(size))


def limit(sheet, dead_letters, seconds=10):
    most = sheet.scaled(50_000)
    with playing(Shape(limit="count", dead_letters=dead_letters), 2 * most) as play:
        consumer, watcher = play.consume(play.names, 10), play.connect()
        publishers = {play.connect(): 0 for _ in range(16)}
        for publisher in publishers:
            publisher.ask("confirm.select")
        burst, deepest, gap = _message("0", 1024) * 100, 0, 0
        began = delivered_at = time.monotonic()

        def go_on():
            nonlocal deepest, gap, delivered_at
            for publisher, sent in publishers.items():
                if not publisher.unsent and sent < publisher.confirmed + 1000:
                    publisher.unsent += burst
                    publishers[publisher] += 100
            if watcher.is_answered():
                deepest = max(deepest, *watcher.depths[-1:], 0)
                watcher.ask("queue.declare", queue="q0", passive=True)
            gap = max(gap, time.monotonic() - delivered_at)
            if consumer.acked < consumer.delivered:
                delivered_at = time.monotonic()
                consumer.ack()

        play.until(lambda: time.monotonic() > began + seconds, go_on)
    what = f"a queue at its limit{' that dead-letters' * dead_letters}, with 16 publishers"
    detail = f"{sum(publishers.values()):,} published and {consumer.delivered:,} delivered"
    sheet.at_most(f"Depth of {what}", deepest, most, "")
    sheet.at_most(f"Longest wait of the consumer of {what}", 1000 * gap, 100, " ms", detail)


def _filled(sheet, what, shape, messages):
    with playing(shape, messages) as play, play.stage.measured() as cost:
        play.fill()
        time.sleep(1)
    _bounded(sheet, what, cost)


def large_fanout(sheet):
    shape = Shape(queues=200, width=200, size=5 * MIB, queue_ttl="long")
    _filled(sheet, "two 5 MiB messages in 200 queues with a TTL", shape, 2)


def leavers(sheet):
    shape = Shape(queues=30, size=100_000, consumers="leaving")
    _filled(sheet, "30 consumers that take 250 messages of 100 kB and leave", shape, 30 * 300)


def wide_delays(sheet):
    shape, count = Shape(queues=5000, width=5000, size=64, delay="even"), sheet.scaled(2000)
    with playing(shape, count) as play, play.stage.measured() as cost:
        play.fill()
        watcher = play.connect()
        while watcher.depths[-1:] < [count]:
            watcher.ask("queue.declare", queue=play.names[-1], passive=True)
            play.until(watcher.is_answered)
            time.sleep(0.1)
    _bounded(sheet, f"{count:,} delays that end together in 5,000 queues", cost)


def _cost_per_copy(shape, messages, span_seconds=1, fill_counts=False):
    """Of a drain: microseconds of CPU, and bytes read."""
    with playing(shape, messages, span_seconds) as play:
        if not fill_counts:
            play.fill()
        with play.stage.measured() as cost:
            if fill_counts:
                play.fill()
            play.drain()
    return 1e6 * cost["cpu"] / play.copies, cost["bytes_read"] / play.copies


def _at_most_twice(sheet, what, easy, hard):
    detail = "{:.1f} µs and {:,.0f} B read for each, against {:.1f} µs and {:,.0f} B"
    sheet.at_most(what, hard[0] / easy[0], 2, "×", detail.format(*hard, *easy))


def interleaved(sheet):
    shape, count = Shape(queues=500, size=6500, one_at_a_time=True), sheet.scaled(100_000)
    costs = [_cost_per_copy(each, count) for each in (shape, replace(shape, queues=5000))]
    _at_most_twice(sheet, "CPU to drain 5,000 interleaved queues, over 500", *costs)


def wide_backlog(sheet):
    copies = sheet.scaled(2_000_000)
    costs = [
        _cost_per_copy(Shape(queues=width, width=width, size=64), copies // width)
        for width in (50, 5000)
    ]
    _at_most_twice(sheet, "CPU to drain a fanout of 5,000, over one of 50", *costs)


def stuck_queue(sheet):
    count = sheet.scaled(2000)
    with playing(Shape(queues=2000, width=2000, size=64), count) as play:
        play.fill()
        data_dir = play.stage.daemon.data_dir
        full, client = segments_mib(data_dir), play.connect()
        for name in play.names[1:]:
            client.ask("queue.purge", queue=name)
        play.until(client.is_answered)
        time.sleep(15)
        left = segments_mib(data_dir)
    sheet.at_most("Disk that one stuck queue of 2,000 keeps", left, 8, " MiB", f"of {full:.0f} MiB")


def random_delays(sheet):
    costs = [
        _cost_per_copy(Shape(size=64, delay=delay), sheet.scaled(1_000_000), 10, True)
        for delay in ("even", "random")
    ]
    _at_most_twice(sheet, "CPU for delays that end in random order, over in order", *costs)


def unacknowledged(sheet):
    count = sheet.scaled(1_000_000)
    what = f"{count:,} unacknowledged deliveries and their requeue"
    _filled(sheet, what, Shape(consumers="requeueing"), count)


def commit(sheet):
    count = sheet.scaled(180_000)
    with playing(Shape(), count) as play:
        play.fill()
        with play.stage.measured() as cost:
            client = play.consume(play.names, 0)
            play.until(lambda: client.delivered == count)
            client.ask("basic.cancel", consumer_tag="q0")
            client.ask("tx.select")
            client.ack()
            for _ in range(count // 10):
                client.unsent += _message("0", 1024) * 10
                play.until(lambda: len(client.unsent) < MIB)
            client.ask("tx.commit")
            client.ask("queue.declare", queue="q0", passive=True)
            play.until(client.is_answered)
    require(client.depths == [count], f"the commit left {client.depths[0]:,} messages")
    _bounded(sheet, f"a commit of {count:,} messages of 1 KiB and as many acks", cost)


def definitions(sheet):
    names = [f"q{number}" for number in range(sheet.scaled(50_000))]
    bound = names[: 2 * len(names) // 5]
    document = {"queues": [*map(queue, bound)], "bindings": [binding("in", n, n) for n in bound]}
    with playing(Shape(), 1) as play:
        stage = play.stage
        with stage.measured() as cost:
            stage.api("POST", "definitions", document)
        _bounded(sheet, f"an import of {2 * len(bound):,} definitions", cost, memory=False)
        stage.api("POST", "definitions", {"queues": [*map(queue, names)]})
        with stage.measured() as cost:
            stage.api("PUT", "policies/%2F/p", {"pattern": "q", "definition": {"max-length": 5}})
        found = stage.api("GET", f"queues/%2F/{names[-1]}")["effective_policy_definition"]
    require(found == {"max-length": 5}, f"the policy gave {json.dumps(found)}")
    _bounded(sheet, f"a change of policy over {len(names):,} queues", cost)


def vhost_deletion(sheet):
    names = [f"q{number}" for number in range(sheet.scaled(50_000))]
    bindings = [binding("amq.direct", name, name) for name in names]
    with playing(Shape(), 1) as play:
        stage = play.stage
        stage.api("PUT", "vhosts/large")
        stage.api(
            "POST", "definitions/large", {"queues": [*map(queue, names)], "bindings": bindings}
        )
        with stage.measured() as cost:
            stage.api("DELETE", "vhosts/large")
        require(len(stage.api("GET", "vhosts")) == 1, "the vhost is still there")
    _bounded(sheet, f"the deletion of a vhost with {len(names):,} bound queues", cost)


def ids(sheet):
    count = sheet.scaled(1_000_000)
    with playing(Shape(), count) as play:
        policy = {"pattern": "q", "definition": {"x-message-deduplication": True}}
        play.stage.api("PUT", "policies/%2F/p", policy)
        head, tail = _message("0", 16, headers={"x-deduplication-header": "#" * 9}).split(b"#" * 9)
        client, numbers = play.connect(), iter(range(count))
        client.ask("confirm.select")

        def go_on():
            if not client.unsent:
                some = itertools.islice(numbers, 1000)
                client.unsent += b"".join(head + b"%09d" % number + tail for number in some)

        with play.stage.measured() as cost:
            play.until(lambda: client.confirmed == count, go_on)
    what = f"{count:,} waiting messages with deduplication ids"
    sheet.at_most(f"Memory added by {what}", cost["memory_mib"], 2 * BUDGET_MIB, " MiB")
    _bounded(sheet, what, cost, memory=False)


PARTS = {
    "limit": partial(limit, dead_letters=False),
    "dead-letters": partial(limit, dead_letters=True),
    "large-fanout": large_fanout,
    "leavers": leavers,
    "wide-delays": wide_delays,
    "interleaved": interleaved,
    "wide-backlog": wide_backlog,
    "stuck-queue": stuck_queue,
    "random-delays": random_delays,
    "unacknowledged": unacknowledged,
    "commit": commit,
    "definitions": definitions,
    "vhost-deletion": vhost_deletion,
    "ids": ids,
}

if __name__ == "__main__":
    verdicts.main(__spec__.name, __doc__, PARTS)
