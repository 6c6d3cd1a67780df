"""Policies on live queues and exchanges. tests/reference runs these on RabbitMQ too."""

import contextlib

import pika
import pytest

from tests.support.amqp import drain, exists, publish, take, wait_for_count
from tests.support.operator import own_vhost
from tests.support.waiting import wait_until

OPERATOR = {"kind": "operator-policies", "to": "queues"}
BODIES = [b"1", b"2", b"3", b"4", b"5"]


@pytest.fixture
def operator(managed, unique):
    with own_vhost(managed, unique("v")) as operator:
        yield operator


@pytest.fixture
def needs_4(managed):
    if getattr(managed, "major", 4) < 4:
        pytest.skip("Leveret follows RabbitMQ 4.x here")


def kept(operator, kind="classic", **arguments):
    """Which of five messages a new queue keeps."""
    channel = operator.channel()
    arguments = {f"x-{key.replace('_', '-')}": value for key, value in arguments.items()}
    channel.queue_declare(kind, durable=True, arguments={"x-queue-type": kind, **arguments})
    for body in BODIES:
        with contextlib.suppress(pika.exceptions.NackError):
            publish(channel, kind, body)
    return drain(channel, kind)


def test_a_policy_cuts_a_live_queue_and_clearing_it_lifts_the_limit(operator):
    channel = operator.channel()
    channel.queue_declare("q", durable=True)
    publish(channel, "q", *BODIES)
    operator.set_policy("short", "^q$", {"max-length": 2})
    wait_for_count(channel, "q", 2)
    operator.call("DELETE", "policies", operator.vhost, "short")
    publish(channel, "q", b"6")
    assert drain(channel, "q") == [b"4", b"5", b"6"]


def test_a_policy_gives_a_live_queue_a_ttl_and_dead_letters(operator):
    channel = operator.channel()
    for name in ("q", "dead"):
        channel.queue_declare(name, durable=True)
    rules = {"message-ttl": 1, "dead-letter-exchange": "", "dead-letter-routing-key": "dead"}
    operator.set_policy("brief", "^q$", rules)
    publish(channel, "q", b"late")
    assert take(channel, "dead")[1].headers["x-first-death-reason"] == "expired"


def test_a_policy_expires_a_live_queue(operator):
    connection = operator.connect()
    connection.channel().queue_declare("q", durable=True)
    operator.set_policy("brief", "^q$", {"expires": 1})
    wait_until(lambda: operator.request("GET", "queues", operator.vhost, "q")[0] == 404)
    assert not exists(connection, "q")


def test_a_policy_changes_a_route_that_is_in_use(operator):
    channel = operator.channel()
    channel.exchange_declare("x")
    channel.queue_declare("q", durable=True)
    channel.queue_bind("q", "amq.fanout")
    publish(channel, "k", b"before", exchange="x")
    operator.set_policy("catch", "^x$", {"alternate-exchange": "amq.fanout"}, to="exchanges")
    publish(channel, "k", b"during", exchange="x")
    operator.call("DELETE", "policies", operator.vhost, "catch")
    publish(channel, "k", b"after", exchange="x")
    assert drain(channel, "q") == [b"during"]


def test_only_the_policy_with_the_highest_priority_applies(operator):
    operator.set_policy("high", ".", {"message-ttl": 600_000}, priority=2)
    operator.set_policy("low", ".", {"max-length": 1}, priority=1)
    assert kept(operator) == BODIES


def test_a_policy_for_exchanges_passes_over_queues(operator):
    operator.set_policy("p", ".", {"max-length": 1}, to="exchanges")
    assert kept(operator) == BODIES


def test_a_policy_for_one_type_of_queue(operator, needs_4):
    operator.set_policy("p", ".", {"max-length": 1}, to="quorum_queues")
    assert (kept(operator), kept(operator, "quorum")) == (BODIES, [b"5"])


@pytest.mark.parametrize(("argument", "policy", "ceiling"), [(2, 3, 4), (3, 2, 4), (4, 3, 2)])
def test_the_lowest_limit_wins(operator, argument, policy, ceiling):
    operator.set_policy("p", ".", {"max-length": policy})
    operator.set_policy("o", ".", {"max-length": ceiling}, **OPERATOR)
    assert kept(operator, max_length=argument) == [b"4", b"5"]


@pytest.mark.parametrize(
    ("setting", "passed_over", "other"),
    [({"delivery-limit": 3}, "classic", "quorum"), ({"queue-mode": "lazy"}, "quorum", "classic")],
)
def test_a_key_for_another_type_lets_the_next_policy_apply(operator, setting, passed_over, other):
    operator.set_policy("first", ".", {"max-length": 1, **setting}, priority=2)
    operator.set_policy("next", ".", {"max-length": 2}, priority=1)
    assert (kept(operator, passed_over), kept(operator, other)) == ([b"4", b"5"], [b"5"])


def test_an_overflow_argument_wins_on_classic_queues_only(operator, needs_4):
    operator.set_policy("p", ".", {"max-length": 1, "overflow": "reject-publish"})
    assert kept(operator, overflow="drop-head") == [b"5"]
    assert kept(operator, "quorum", overflow="drop-head")[0] == b"1"


def test_an_operators_overflow_wins_over_a_policys(operator, needs_4):
    operator.set_policy("p", ".", {"max-length": 1, "overflow": "drop-head"})
    operator.set_policy("o", ".", {"overflow": "reject-publish"}, **OPERATOR)
    assert kept(operator) == [b"1"]


@pytest.mark.parametrize(
    ("kind", "pattern", "definition"),
    [
        ("policies", ".", {"max-lenght": 1}),
        ("policies", ".", {"max-length": -1}),
        ("policies", ".", {"message-ttl": 1.5}),
        ("policies", ".", {"overflow": "spill"}),
        ("policies", ".", {}),
        ("policies", "(", {"max-length": 1}),
        ("operator-policies", ".", {"dead-letter-exchange": "x"}),
    ],
)
def test_an_invalid_policy_is_refused(operator, kind, pattern, definition):
    body = {"pattern": pattern, "definition": definition, "apply-to": "queues"}
    assert operator.request("PUT", kind, operator.vhost, "p", body=body)[0] == 400
    assert operator.call("GET", kind, operator.vhost) == []


def test_a_policy_turns_deduplication_on_and_off(managed, operator):
    if hasattr(managed, "major"):
        pytest.skip("RabbitMQ needs a plugin to deduplicate")
    channel = operator.channel()
    channel.queue_declare("q", durable=True)
    same_id = {"headers": {"x-deduplication-header": "one"}, "delivery_mode": 2}
    operator.set_policy("once", "^q$", {"x-message-deduplication": True})
    publish(channel, "q", b"first", b"duplicate", **same_id)
    operator.set_policy("once", "^q$", {"x-message-deduplication": False})
    publish(channel, "q", b"again", **same_id)
    assert drain(channel, "q") == [b"first", b"again"]
