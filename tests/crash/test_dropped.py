"""Dropped messages are set aside, in one place whatever crashes, and within their bounds."""

import random

import pytest

from leveret.broker.access.principal import Permission
from leveret.broker.core.settings import MIB, Settings
from leveret.broker.lanes.dropped import MOST_PILES, DropSource
from leveret.broker.operations import browsing
from leveret.broker.operations.dropped import Dropped, purge_and_keep
from leveret.broker.state.policies import Policy
from leveret.protocol.errors import AmqpError
from leveret.storage.runs import ROW_SIZE
from tests.crash.test_outbox import CAREFUL, FULL_AT_ONE, Broker
from tests.support.log import disk_with
from tests.support.topology import HOUR, dead_letters_to

KEEPING = {"x-keep-dropped": HOUR}
DAY = 24 * 3600


class Dropper(Broker):
    def __init__(self, budget=64 * MIB, **settings):
        self.settings = Settings(message_memory_bytes=budget, **settings)
        self.disk = disk_with()
        self.start(0)

    @property
    def room(self):
        return self.machine.node.registry.dropped_room

    def aside(self, name="q", kind="queue"):
        """The bodies by reason."""

        async def read():
            dropped, found = Dropped(self.machine.operations(), kind, name), {}
            async for lane, entries in browsing.pages_of(dropped.lanes):
                bodies = found.setdefault(dropped.piles[lane].reason, [])
                bodies += [entry.loaded().body for entry in entries]
            return found

        self.wait(0.2)
        while self.machine.node.context.shared.in_outboxes:
            self.wait(0.2)
        return self.machine.ask(read())

    def put_back(self, name="q", kind="queue", destination=None):
        dropped = Dropped(self.machine.operations(), kind, name)
        return self.machine.ask(dropped.put_back(destination, None, lambda: ""))

    def bytes_in_index(self, pile):
        size = 0
        for run in map(pile.lane.run_of, pile.lane.stretches):
            index = pile.lane.context.store.reader.index_now(run)
            live = [row for row in range(index.count) if run.is_live(index.slot(row))]
            size += sum(index.record_size(row) + ROW_SIZE for row in live)
        return size

    def skip(self, seconds):
        self.machine.node.clock.shift(round(seconds * 1e6))
        self.wait()


@pytest.fixture
def start():
    brokers = []
    yield lambda *args, **settings: brokers.append(Dropper(*args, **settings)) or brokers[-1]
    for broker in brokers:
        with broker.machine:
            assert broker.room.taken == sum(map(broker.bytes_in_index, broker.room.piles))


@pytest.fixture(params=[64 * MIB, 1], ids=["in memory", "paged"])
def broker(request, start):
    return start(request.param)


def numbered(count, size=0, first=0):
    return [b"%06d" % number + bytes(size) for number in range(first, first + count)]


@pytest.mark.parametrize(
    ("reason", "to"), [("unroutable", "nowhere"), ("cycle", "q"), ("refused", "full")]
)
def test_a_dead_letter_that_arrives_nowhere_stays_for_a_day(broker, reason, to):
    broker.queue("full", FULL_AT_ONE)
    broker.publish("full", b"first")
    broker.queue("q", {"x-message-ttl": 10, **dead_letters_to(to)})
    broker.publish("q", b"a", b"b")
    assert broker.aside() == {reason: [b"a", b"b"]}
    broker.cut_power()
    broker.skip(DAY - 10)
    assert broker.aside() == {reason: [b"a", b"b"]}
    broker.skip(10)
    assert broker.aside() == {} and broker.room.ended["expired"] == 2


def test_a_letter_that_a_full_queue_dead_letters_in_turn_is_not_dropped(broker):
    broker.queue("last")
    passing_on = {"x-max-length": 0, "x-overflow": "reject-publish-dlx", **dead_letters_to("last")}
    broker.queue("full", passing_on)
    broker.queue("q", {"x-message-ttl": 10, **dead_letters_to("full")})
    broker.publish("q", b"a")
    assert (broker.aside(), broker.take("last")) == ({}, [b"a"])


def test_a_due_message_with_no_route_goes_through_its_exchange_again(broker):
    broker.delayed("later")
    broker.delay(b"a")
    assert broker.aside("later", "exchange") == {"unroutable": [b"a"]}
    assert broker.put_back("later", "exchange").skipped == {"no queue is bound for it": 1}
    broker.queue("q", None, ("later", ""))
    assert broker.put_back("later", "exchange").done == 1
    assert (broker.held(), broker.take("q")) == (0, [b"a"])


@pytest.mark.parametrize("keep", [None, 0, HOUR])
def test_what_a_queue_drops_by_its_rules_stays_only_if_asked(broker, keep):
    arguments = {"x-queue-type": "quorum", "x-max-length": 4, "x-delivery-limit": 0}
    broker.queue("q", arguments | ({} if keep is None else {"x-keep-dropped": keep}))
    broker.publish("q", b"over", b"rejected", b"poison", b"purged")
    broker.publish("q", b"expired", expiration="500")
    broker.reject("q")
    tag = broker.client.get("q", no_ack=False).delivery_tag
    broker.client.send("basic.reject", delivery_tag=tag, requeue=True)
    broker.wait()
    broker.client.call("queue.purge", queue="q")
    expected = {"maxlen": [b"over"], "delivery_limit": [b"poison"]}
    expected |= {reason: [reason.encode()] for reason in ("rejected", "purged", "expired")}
    assert broker.dropped() == dict.fromkeys(expected, 1)
    broker.cut_power()
    assert broker.aside() == (expected if keep else {})
    broker.skip(3600)
    assert broker.aside() == {}


def test_a_policy_of_zero_keeps_nothing_at_all(broker):
    with broker.machine.node.turns:
        broker.machine.admin.set_policy("/", Policy("p", "q", "queues", 0, {"keep-dropped": 0}))
    broker.queue("q", {"x-message-ttl": 10, **dead_letters_to("nowhere")})
    broker.publish("q", b"a")
    assert (broker.aside(), broker.dropped()) == ({}, {"unroutable": 1})


@pytest.mark.parametrize("deleted", [False, True])
def test_a_crash_right_after_a_purge_finds_each_message_once(broker, deleted):
    bodies = numbered(2500, 100)
    broker.queue("q", KEEPING)
    broker.publish("q", *bodies)
    broker.wait()
    reads = broker.machine.node.context.shared.disk_reads
    with broker.machine.node.turns:
        broker.machine.operations().purge_queue("q")
        assert broker.machine.node.context.shared.disk_reads == reads
        if deleted:
            broker.machine.operations().delete_queue("q")
        broker.machine.node.turns.stop()  # What this turn leaves undone is left to the next start.
    broker.machine.loop.run_until_complete(broker.machine.service.durable())
    assert broker.room.count() < len(bodies)
    broker.cut_power()
    broker.wait()
    broker.queue("q", KEEPING)
    assert (broker.vhost.queues["q"].total(), broker.aside()) == (0, {"purged": bodies})
    assert broker.put_back().done == len(bodies)
    broker.cut_power()
    assert (broker.vhost.queues["q"].total(), broker.aside()) == (len(bodies), {})


def test_a_purge_that_keeps_is_answered_only_once_it_is_durable(broker):
    bodies = numbered(2500, 100)
    broker.queue("q", KEEPING)
    broker.publish("q", *bodies)
    broker.wait()
    operations, store = broker.machine.operations(), broker.machine.node.store
    with broker.machine.node.turns:
        operations.purge_queue("q")
    assert operations.batch == store.latest_batch() > store.durable


def test_a_purge_that_is_asked_to_keep_takes_the_kept_dead_letters_too(broker):
    broker.queue("q", CAREFUL)
    broker.publish("q", b"kept", b"ready")
    broker.reject("q")
    with broker.machine.node.turns:
        assert purge_and_keep(broker.machine.operations(), "q") == 2
    broker.cut_power()
    assert sorted(broker.aside()["purged"]) == [b"kept", b"ready"]


def test_a_purge_keeps_what_waits_for_a_retry(broker):
    broker.queue("q", KEEPING | {"x-retry-delays": "60000"})
    broker.publish("q", b"retrying", b"ready")
    tag = broker.client.get("q", no_ack=False).delivery_tag
    broker.client.send("basic.reject", delivery_tag=tag, requeue=True)
    broker.wait()
    with broker.machine.node.turns:
        broker.machine.operations().purge_queue("q")
        broker.machine.node.turns.stop()
    broker.cut_power()
    assert (broker.vhost.queues["q"].total(), broker.aside()) == (
        0,
        {"purged": [b"retrying", b"ready"]},
    )


def test_the_rejects_of_a_large_transaction_are_set_aside(start):
    broker = start(commit_units=0)
    broker.queue("q", KEEPING)
    broker.publish("q", b"a")
    assert broker.vhost.queues["q"].removals.label_for("rejected")
    broker.client.call("tx.select")
    broker.reject("q")
    broker.client.call("tx.commit")
    assert broker.aside() == {"rejected": [b"a"]}


@pytest.mark.parametrize("in_headers", [False, True])
def test_the_oldest_go_first_whichever_queue_they_left(start, in_headers):
    broker = start(dropped_messages_bytes=200_000)
    bodies = numbered(600, 0 if in_headers else 1000)
    headers = {"ballast": "." * 1000} if in_headers else None
    for name in "abc":
        broker.queue(name, KEEPING | {"x-max-length": 0})
    for number, body in enumerate(bodies):
        broker.publish("aab"[number % 3] if number else "c", body, headers=headers)
        broker.wait(0.001)
        assert broker.room.taken <= 200_000
    left = sorted(body for name in "abc" for body in broker.aside(name).get("maxlen", []))
    assert 150 < len(left) < 200 and left == bodies[-len(left) :]
    assert broker.room.ended["no_room"] == len(bodies) - len(left)


@pytest.mark.parametrize("seed", range(3))
def test_the_limit_holds_for_headers_and_bodies_of_very_unequal_sizes(start, seed):
    broker, sizes = start(dropped_messages_bytes=65_536), random.Random(seed)
    broker.queue("q", KEEPING | {"x-max-length": 0})
    each_size = []
    for number in range(40):
        header, body = (sizes.choice([0, 100, 4000, 30_000]) for _ in range(2))
        broker.publish("q", bytes(body), headers={"ballast": "." * header})
        each_size.append(header + body)
        broker.wait(5) if number % 10 else broker.cut_power()
        count = broker.room.count()
        assert count and sum(each_size[-count:]) < broker.room.taken <= 65_536
        assert broker.room.taken < sum(each_size[-count:]) + 200 * count


def test_what_could_not_stay_is_not_even_read(start):
    broker = start(1, dropped_messages_bytes=100_000, segment_bytes=100_000)
    bodies = numbered(2000, 1000)
    broker.queue("q", KEEPING)
    for first in range(0, len(bodies), 50):
        broker.publish("q", *bodies[first : first + 50])
        broker.wait(0.05)
    with pytest.raises(AmqpError, match=r"cannot keep what it takes.*dropped_messages_limit"):
        purge_and_keep(broker.machine.operations(), "q")
    broker.client.call("queue.purge", queue="q")
    broker.wait()
    assert broker.machine.node.context.shared.disk_reads < 300
    left = broker.aside()["purged"]
    assert len(left) > 70 and left == bodies[-len(left) :]


def test_many_sources_take_bounded_memory(start):
    broker = start()
    broker.queue("q", KEEPING)
    broker.publish("q", b"a")
    message = broker.vhost.queues["q"].levels.lowest.peek().loaded()
    dropped = broker.vhost.router.dropped
    for first in range(0, MOST_PILES + 500, 500):
        with broker.machine.node.turns:
            for number in range(first, first + 500):
                dropped.add(DropSource("queue", str(number)), "expired", message, 10**12)
        broker.wait(0.01)
    names = {int(source.name) for source in dropped.by_source}
    assert 0.9 * MOST_PILES < len(names) <= MOST_PILES and min(names) > 499


def fill_and_leave(broker, spare):
    """Set a megabyte aside, and then leave so much more free than the disk alarm needs."""
    broker.queue("q", KEEPING | {"x-max-length": 0})
    for first in range(0, 1000, 20):
        broker.publish("q", *numbered(20, 1000, first))
        broker.wait(0.05)
    broker.wait(15)
    broker.disk.room = broker.settings.disk_free_limit_bytes + spare


def test_they_give_way_before_the_disk_alarm(start):
    broker = start(segment_bytes=100_000, disk_free_limit_bytes=200_000)
    fill_and_leave(broker, 150_000)
    broker.queue("live")
    for _ in range(40):
        broker.publish("live", *numbered(15, 1000))
        broker.wait(1)
        assert not broker.machine.node.alarms.raised
    assert 100 < len(broker.aside()["maxlen"]) < 800


def test_an_alarm_that_they_could_not_clear_does_not_cost_them(start):
    broker = start(segment_bytes=100_000, disk_free_limit_bytes=200_000)
    fill_and_leave(broker, 10**6)
    broker.machine.node.alarms.disk_free_limit = 10**12
    broker.wait(20)
    assert broker.machine.node.alarms.raised and broker.room.count() == 1000


def test_a_new_vhost_of_the_same_name_has_none_of_them(broker):
    broker.queue("q", KEEPING | {"x-max-length": 0})
    broker.publish("q", b"secret")
    assert broker.aside()
    with broker.machine.node.turns:
        broker.machine.admin.delete_vhost("/")
        broker.machine.admin.put_vhost("/")
        broker.machine.admin.set_permission("/", "guest", Permission(".*", ".*", ".*"))
    assert broker.aside() == {}
    broker.cut_power()
    assert broker.aside() == {}
