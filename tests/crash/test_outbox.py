"""Whatever the broker sends on by itself arrives, is kept, or is counted. Each runs paged too."""

import pytest

from leveret.broker.core.message import Message
from leveret.broker.core.settings import Settings
from leveret.broker.operations import moves
from leveret.broker.state.policies import Policy
from leveret.protocol.properties import header_from_python
from tests.crash.machine import Machine
from tests.support.log import disk_with
from tests.support.topology import dead_letters_to

FULL_AT_ONE = {"x-max-length": 1, "x-overflow": "reject-publish"}
CAREFUL = {
    "x-queue-type": "quorum",
    "x-overflow": "reject-publish",
    "x-dead-letter-strategy": "at-least-once",
    "x-dead-letter-exchange": "amq.direct",
}


class Broker:
    """One client of a broker that can lose its power."""

    def __init__(self, budget):
        self.settings = Settings(message_memory_bytes=budget)
        self.disk = disk_with()
        self.start(0)

    def start(self, now):
        self.machine = Machine(self.settings, self.disk, pytest.fail, now)
        self.client = self.machine.connect()
        self.vhost = self.machine.node.vhosts["/"]
        self.wait(0.1)

    def cut_power(self):
        self.wait(0.1)
        self.machine.__exit__()
        self.disk = disk_with(self.disk.stored_contents())
        self.start(self.machine.loop.now)

    def wait(self, seconds=1.5):
        self.machine.loop.run_for(seconds)

    def queue(self, name, arguments=None, *bindings):
        self.client.call("queue.declare", queue=name, durable=True, arguments=arguments)
        for exchange, key in bindings:
            self.client.call("queue.bind", queue=name, exchange=exchange, routing_key=key)

    def delayed(self, name, kind="fanout"):
        declare = {"type": "x-delayed-message", "arguments": {"x-delayed-type": kind}}
        self.client.call("exchange.declare", exchange=name, durable=True, **declare)

    def publish(self, key, *bodies, exchange="", **properties):
        for body in bodies:
            self.client.publish(key, body, exchange, **{"delivery_mode": 2} | properties)
        self.client.call("basic.qos")

    def delay(self, *bodies, milliseconds=100):
        self.publish("", *bodies, exchange="later", headers={"x-delay": milliseconds})

    def take(self, queue):
        """All that comes, with time for each to make room for the next."""
        bodies = []
        while self.wait(0.05) or (message := self.client.get(queue)):
            bodies.append(message.body)
        return bodies

    def reject(self, queue):
        self.client.send(
            "basic.reject", delivery_tag=self.client.get(queue, no_ack=False).delivery_tag
        )
        self.wait(0.1)

    def ask(self, operation, *arguments):
        return self.machine.ask(operation(self.machine.operations(), *arguments, None, lambda: ""))

    def held(self):
        return self.vhost.exchanges["later"].delays.total()

    def kept(self, queue):
        return self.vhost.queues[queue].removals.held_count()

    def dropped(self):
        router = self.vhost.router
        return router.queue_losses.dropped | router.exchange_losses.dropped


@pytest.fixture(params=[64 << 20, 1], ids=["in memory", "paged"])
def broker(request):
    broker = Broker(request.param)
    yield broker
    broker.machine.__exit__()


def test_a_delayed_exchange_named_like_the_queue_is_no_cycle(broker):
    broker.delayed("jobs")
    broker.queue("jobs", {"x-message-ttl": 10, "x-dead-letter-exchange": "jobs"})
    broker.queue("retry", None, ("jobs", ""))
    broker.publish("jobs", b"job", headers={"x-delay": 100})
    broker.wait()
    assert (broker.take("retry"), broker.dropped()) == ([b"job"], {})


@pytest.mark.parametrize("crash", [False, True])
def test_a_due_message_waits_for_each_full_queue_and_the_others_get_it_once(broker, crash):
    broker.delayed("later")
    for name, arguments in {"full": FULL_AT_ONE, "also full": FULL_AT_ONE, "free": {}}.items():
        broker.queue(name, arguments, ("later", ""))
        broker.publish(name, b"filler")
    broker.delay(b"a", b"b", b"c")
    broker.wait()
    if crash:
        broker.cut_power()
    assert broker.held() == 6
    everything = [b"filler", b"a", b"b", b"c"]
    assert [broker.take(name) for name in ("also full", "free", "full")] == [everything] * 3
    broker.cut_power()
    assert (broker.take("free"), broker.held(), broker.dropped()) == ([], 0, {})


def test_a_due_message_passes_an_exchange_that_deduplicates_once_for_all_its_queues(broker):
    broker.delayed("later")
    once = {"type": "x-message-deduplication", "arguments": {"x-cache-size": 9}}
    broker.client.call("exchange.declare", exchange="once", **once)
    broker.client.call("exchange.bind", source="later", destination="once")
    broker.queue("full", FULL_AT_ONE, ("once", ""))
    broker.queue("free", None, ("once", ""))
    broker.publish("full", b"filler")
    broker.publish("", b"a", exchange="later", headers={"x-delay": 9, "x-deduplication-header": 1})
    broker.wait()
    assert (broker.take("free"), broker.take("full")) == ([b"a"], [b"filler", b"a"])


def test_a_due_message_that_can_never_fit_holds_up_no_other(broker):
    broker.delayed("later")
    broker.queue("q", {"x-max-length-bytes": 5, "x-overflow": "reject-publish"}, ("later", ""))
    broker.delay(b"far too large", b"small", b"tiny")
    broker.wait()
    assert (broker.take("q"), broker.held()) == ([b"small", b"tiny"], 1)


def test_a_due_message_finds_the_queue_that_replaced_the_full_one(broker):
    broker.delayed("later")
    broker.queue("old", FULL_AT_ONE, ("later", ""))
    broker.delay(b"a", b"b")
    broker.wait()
    broker.queue("new", None, ("later", ""))
    broker.client.call("queue.delete", queue="old")
    broker.wait()
    assert (broker.take("new"), broker.dropped()) == ([b"b"], {"deleted": 1})


def test_a_due_message_that_a_queue_refuses_into_its_dead_letters_survives_there(broker):
    broker.delayed("later")
    broker.queue("dead")
    overflow = {"x-max-length": 0, "x-overflow": "reject-publish-dlx"}
    broker.queue("q", overflow | dead_letters_to("dead"), ("later", ""))
    broker.delay(b"a")
    broker.wait()
    broker.cut_power()
    assert (broker.take("dead"), broker.take("q"), broker.held()) == ([b"a"], [], 0)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [(FULL_AT_ONE, "queue 'q' is full"), (None, "no queue is bound for it")],
)
def test_a_release_by_hand_leaves_what_cannot_go(broker, arguments, reason):
    broker.delayed("later")
    broker.queue("q", arguments, *[("later", "")] * bool(arguments))
    broker.publish("q", b"filler")
    broker.delay(b"a", milliseconds=10**6)
    outcome = broker.ask(moves.release_delayed, "later")
    assert (outcome.done, outcome.skipped, broker.held()) == (0, {reason: 1}, 1)
    broker.take("q")
    broker.client.call("queue.bind", queue="q", exchange="later")
    assert (broker.ask(moves.release_delayed, "later").done, broker.take("q")) == (1, [b"a"])


@pytest.mark.parametrize("exchange", ["amq.direct", "missing", "x" * 255], ids=lambda x: x[:10])
def test_what_finds_no_route_is_listed_and_counted(broker, exchange):
    broker.delayed("later")
    broker.queue("q", {"x-message-ttl": 0, "x-dead-letter-exchange": exchange})
    broker.publish("q", b"dead")
    broker.delay(b"late")
    broker.wait()
    assert [(each.cause, each.size) for each in broker.vhost.router.unroutable] == [
        ("dead-letter", 4),
        ("delay", 4),
    ]
    assert broker.vhost.queues["q"].losses.dropped == {"unroutable": 1}
    assert broker.vhost.exchanges["later"].losses.dropped == {"unroutable": 1}


def test_at_least_once_keeps_a_letter_whose_only_route_is_a_cycle(broker):
    broker.queue("q", CAREFUL | {"x-message-ttl": 10}, ("amq.direct", "q"))
    broker.publish("q", b"a")
    broker.wait()
    broker.cut_power()
    assert broker.kept("q") == 1
    broker.queue("dead", None, ("amq.direct", "q"))
    broker.wait()
    assert (broker.take("dead"), broker.kept("q"), broker.dropped()) == ([b"a"], 0, {})


def test_at_least_once_keeps_a_letter_whose_delay_would_lead_nowhere(broker):
    broker.delayed("later")
    broker.queue("q", CAREFUL | {"x-message-ttl": 10, "x-dead-letter-exchange": "later"})
    broker.publish("q", b"a", headers={"x-delay": 50})
    broker.wait()
    assert broker.kept("q") == 1
    broker.queue("dead", None, ("later", ""))
    broker.wait()
    assert (broker.take("dead"), broker.kept("q"), broker.dropped()) == ([b"a"], 0, {})


@pytest.mark.parametrize("obstacle", ["no route", "a full queue"])
def test_a_kept_letter_holds_up_none_behind_it(broker, obstacle):
    broker.queue("q", CAREFUL | {"x-message-ttl": 10}, ("amq.fanout", ""))
    if obstacle == "a full queue":
        broker.queue("full", FULL_AT_ONE | {"x-max-length": 0}, ("amq.direct", "stuck"))
    bodies = [b"%d" % number for number in range(200)]
    broker.publish("stuck", b"first", exchange="amq.fanout")
    broker.publish("free", *bodies, exchange="amq.fanout")
    broker.wait()
    assert broker.kept("q") == 201
    broker.queue("dead", None, ("amq.direct", "free"))
    broker.wait(3)
    assert (broker.take("dead"), broker.kept("q")) == (bodies, 1)


def test_kept_letters_count_towards_the_limit_until_they_are_purged(broker):
    broker.queue("q", CAREFUL | {"x-max-length": 2, "x-message-ttl": 10})
    broker.publish("q", b"a", b"b")
    broker.wait()
    broker.publish("q", b"refused")
    assert broker.client.call("queue.purge", queue="q").message_count == 2
    broker.publish("q", b"c")
    broker.wait()
    assert (broker.kept("q"), broker.dropped()) == (1, {"refused": 1, "purged": 2})


def test_kept_letters_outlast_a_moment_with_no_policy(broker):
    definition = {
        key.removeprefix("x-"): value for key, value in CAREFUL.items() if key != "x-queue-type"
    }
    policy = Policy("p", "^q$", "queues", 0, definition)
    broker.queue("q", {"x-queue-type": "quorum"})
    broker.machine.admin.set_policy("/", policy)
    broker.publish("q", b"a")
    broker.reject("q")
    broker.machine.admin.clear_policy("/", "p")
    broker.wait()
    broker.queue("dead", None, ("amq.direct", "q"))
    broker.machine.admin.set_policy("/", policy)
    broker.wait()
    assert broker.take("dead") == [b"a"]


@pytest.mark.parametrize("filter_", ["queue", "exchange"])
def test_one_survives_of_a_transient_message_and_its_persistent_duplicate(broker, filter_):
    once = {"type": "x-message-deduplication", "arguments": {"x-cache-size": 9}, "durable": True}
    broker.client.call("exchange.declare", exchange="once", **once)
    broker.queue("q", {"x-message-deduplication": filter_ == "queue"}, ("once", ""))
    to = {
        "exchange": "once" if filter_ == "exchange" else "",
        "headers": {"x-deduplication-header": 1},
    }
    broker.publish("q", b"transient", delivery_mode=1, **to)
    broker.publish("q", b"persistent", b"again", **to)
    assert broker.vhost.queues["q"].depth.count == (1 if filter_ == "queue" else 2)
    broker.cut_power()
    broker.publish("q", b"once more", **to)
    assert broker.take("q") == [b"persistent"]


@pytest.mark.parametrize("how", ["consumed", "purged"])
def test_the_persistent_duplicate_goes_with_the_transient_message(broker, how):
    broker.queue("q", {"x-message-deduplication": True})
    for mode in (1, 2):
        broker.publish("q", b"m", delivery_mode=mode, headers={"x-deduplication-header": 1})
    broker.take("q") if how == "consumed" else broker.client.call("queue.purge", queue="q")
    broker.cut_power()
    assert broker.take("q") == []


def test_a_new_weight_spreads_keys_the_same_after_a_restart(broker):
    def spread():
        for key in range(100):
            broker.publish(str(key), b"%d" % key, exchange="ring")
        return [broker.take(name) for name in "abc"]

    broker.client.call("exchange.declare", exchange="ring", type="x-consistent-hash", durable=True)
    for name in "abc":
        broker.queue(name, None, ("ring", "1"))
    broker.client.call("queue.bind", queue="a", exchange="ring", routing_key="2")
    broker.client.call("queue.unbind", queue="a", exchange="ring", routing_key="1")
    before = spread()
    broker.cut_power()
    assert all(before) and spread() == before


def test_only_a_death_that_the_broker_recorded_is_replayed(broker):
    broker.queue("dead")
    broker.queue("payroll")
    forged = [{"queue": "payroll", "reason": "rejected", "exchange": "", "routing-keys": ["x"]}]
    broker.publish("dead", b"forged", headers={"x-death": forged})
    broker.cut_power()
    assert broker.ask(moves.replay, "dead").skipped == {"this broker did not dead-letter it": 1}
    assert broker.take("payroll") == []


def test_a_replay_takes_the_key_of_the_latest_death(broker):
    broker.queue("dead")
    broker.queue("q", dead_letters_to("dead"), ("amq.topic", "#"))
    broker.publish("first", b"m", exchange="amq.topic")
    broker.reject("q")
    broker.publish("later", b"m", exchange="amq.topic", headers=broker.client.get("dead").headers)
    broker.reject("q")
    broker.cut_power()
    assert broker.ask(moves.replay, "dead").done == 1
    replayed = broker.client.get("q")
    assert (replayed.exchange, replayed.routing_key) == ("amq.topic", "later")


def test_a_message_that_is_moved_back_can_die_its_old_way_again(broker):
    broker.queue("dead")
    broker.queue("second", dead_letters_to("dead") | {"x-message-ttl": 200})
    broker.queue("first", dead_letters_to("second") | {"x-message-ttl": 200})
    broker.publish("first", b"m")
    broker.wait()
    assert broker.ask(moves.move, "dead", "first").done == 1
    broker.wait()
    assert (broker.take("dead"), broker.dropped()) == ([b"m"], {})


@pytest.mark.parametrize("stop", [False, True])
def test_a_move_keeps_the_redelivered_flag(broker, stop):
    broker.queue("from")
    broker.queue("to")
    broker.publish("from", b"seen", b"new")
    tag = broker.client.get("from", no_ack=False).delivery_tag
    broker.client.send("basic.reject", delivery_tag=tag, requeue=True)
    broker.wait(0.1)
    assert broker.ask(moves.move, "from", "to").done == 2
    if stop:
        broker.machine.stop()
        broker.start(broker.machine.loop.now)
    assert [broker.client.get("to").redelivered for _ in range(2)] == [True, False]


def test_a_long_line_of_dead_letters_holds_up_no_other_queue_s(broker):
    for name in ("deep", "quiet"):
        broker.queue(f"{name} dead")
        broker.queue(name, dead_letters_to(f"{name} dead"))
    broker.publish("deep", *[b"m"] * 5000)
    broker.publish("quiet", b"m")
    broker.wait(0.1)
    with broker.machine.node.turns:
        broker.machine.admin.set_policy(
            "/", Policy("p", "^(deep|quiet)$", "all", 0, {"max-length": 0})
        )
    queues = broker.vhost.queues
    assert queues["deep"].depth.count == 0
    broker.machine.loop.run_until(lambda: queues["quiet dead"].depth.count)
    assert queues["deep dead"].depth.count < 2500


def test_a_message_expires_on_time_after_the_clock_is_set_back(broker):
    broker.queue("dead")
    broker.queue("q", {"x-message-ttl": 1000} | dead_letters_to("dead"))
    broker.publish("q", b"before")
    broker.machine.wall_offset = -3600
    broker.publish("q", b"after")
    broker.wait(0.9)
    assert broker.vhost.queues["q"].depth.count == 2
    broker.wait(0.2)
    assert broker.client.get("dead").body == b"after"


def test_a_move_keeps_a_flag_that_a_message_got_after_its_page_was_read(broker):
    broker.queue("q")
    broker.queue("other")
    broker.publish("q", b"1")
    machine, queue = broker.machine, broker.vhost.queues["q"]

    def deliver_meanwhile():
        entry = queue.levels.lowest.peek_unread()
        queue.levels.lowest.pop(entry)
        queue.unacked += 1
        queue.requeue(entry, False)
        return ""

    machine.ask(moves.move(machine.operations(), "q", "other", None, deliver_meanwhile))
    assert broker.client.get("other").redelivered


def test_a_release_by_hand_drops_no_other_to_make_room(broker):
    broker.delayed("later")
    broker.queue("q", {"x-max-length": 1}, ("later", ""))
    broker.publish("q", b"waiting")
    broker.delay(b"held", milliseconds=60_000)
    assert broker.ask(moves.release_delayed, "later").done == 0
    assert broker.take("q") == [b"waiting"]


def test_a_commit_finds_the_queue_that_replaced_its_own(broker):
    broker.queue("q")
    broker.client.call("tx.select")
    broker.publish("q", b"1")
    broker.client.call("queue.delete", queue="q")
    broker.queue("q")
    broker.client.call("tx.commit")
    assert broker.take("q") == [b"1"]


def test_a_long_line_of_large_reads_holds_up_no_small_one(broker):
    broker.queue("dead", {"x-max-length": 1})
    broker.queue("small")
    for number in range(100):
        broker.queue(
            f"q{number}", {"x-message-ttl": 500} | dead_letters_to("dead"), ("amq.fanout", "")
        )
    broker.publish("small", b"1")
    broker.publish("", bytes(1 << 20), exchange="amq.fanout")
    broker.cut_power()
    context = broker.machine.node.context
    broker.machine.loop.run_until(lambda: context.shared.in_outboxes > 90)
    assert broker.client.get("small").body == b"1"
    assert context.shared.in_outboxes > 50


def test_reasons_that_alternate_do_not_take_a_handover_each():
    broker = Broker(1000)
    broker.queue("dead")
    broker.queue("q", {"x-max-length": 1} | dead_letters_to("dead"))
    queue, forwarding = broker.vhost.queues["q"], broker.vhost.queues["q"].rules.dead_letters
    with broker.machine.node.turns:
        for number in range(1000):
            message = Message(b"\0\0", header_from_python(0, {}), b"", 0)
            entry = queue.levels.lowest.aside(message, True)
            queue.removals.open_outbox().add(entry, ("expired", "maxlen")[number % 2], forwarding)
        assert len(queue.removals.outbox._handovers) < 12
    broker.wait(30)
    assert broker.vhost.queues["dead"].depth.count == 1000
    broker.machine.__exit__()


def test_a_letter_kept_for_three_full_queues_is_not_sent_on_again_as_they_go(broker):
    broker.queue("q", CAREFUL | {"x-dead-letter-exchange": "amq.fanout"})
    broker.queue("healthy", None, ("amq.fanout", ""))
    for name in "abc":
        broker.queue(name, FULL_AT_ONE, ("amq.fanout", ""))
        broker.publish(name, b"fills it")
    broker.publish("q", b"letter")
    broker.reject("q")
    for left, name in zip((2, 1, 0), "abc", strict=True):
        broker.cut_power()
        broker.client.call("queue.delete", queue=name)
        broker.wait()
        assert (broker.kept("q"), broker.dropped()) == (left, {"deleted": 2})
    assert broker.take("healthy") == [b"letter"]


@pytest.mark.parametrize("overflow", ["drop-head", "reject-publish-dlx", None])
def test_at_least_once_keeps_a_letter_whatever_the_overflow_mode(broker, overflow):
    arguments = CAREFUL | {"x-overflow": overflow}
    broker.queue("q", {name: value for name, value in arguments.items() if value})
    broker.publish("q", b"letter")
    broker.reject("q")
    broker.cut_power()
    broker.queue("dead", None, ("amq.direct", "q"))
    broker.wait()
    assert (broker.take("dead"), broker.dropped()) == ([b"letter"], {})


def test_a_move_into_a_stream_at_its_size_limit_goes_through(broker):
    broker.queue("log", {"x-queue-type": "stream", "x-max-length-bytes": 10})
    broker.queue("q")
    broker.publish("log", b"0123456789")
    broker.publish("q", b"moved")
    assert broker.ask(moves.move, "q", "log") == moves.Outcome(1)


def test_a_transient_message_that_passes_on_at_once_waits_until_its_first_move_is_durable(broker):
    broker.delayed("later")
    broker.queue("dead")
    broker.queue("q", {"x-message-ttl": 0, **dead_letters_to("dead")}, ("later", ""))
    store, unsynced = broker.machine.node.store, []

    def on_event(method):
        if method.name == "basic.deliver":
            unsynced.append(broker.vhost.queues["q"].moved_in > store.durable)

    broker.machine.connect(on_event).call("basic.consume", queue="dead", no_ack=True)
    broker.publish("", b"a", exchange="later", headers={"x-delay": 100}, delivery_mode=1)
    broker.wait()
    assert unsynced == [False]
