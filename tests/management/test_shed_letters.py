"""A preview follows the messages that a lower limit sheds, and agrees with what then happens."""

from random import Random

import pytest

from leveret.broker.operations.shed_letters import MOST_READ
from tests.support.amqp import publish
from tests.support.topology import AT_LEAST_ONCE, HOUR, dead_letters_to
from tests.support.waiting import wait_until

TEN, REFUSING = {"x-max-length": 10}, {"x-overflow": "reject-publish"}
TO_DEAD = dead_letters_to("dead")


def set_up(channel, **queues):
    """Each is given as its arguments and its bodies."""
    for name, (arguments, bodies) in queues.items():
        channel.queue_declare(name, durable=True, arguments=arguments)
        publish(channel, name, *bodies)
    channel.queue_declare("q", passive=True)


def carry_out(api, method, path, body):
    """The preview, once the change has dropped and set aside as many as that says."""
    preview = api.call(method, f"preview/{path}", body)
    before = sum(api.get("vhosts/V")["dropped"].values())
    api.call(method, path, body)
    wait_until(lambda: not any(q["dead_letters_on_their_way"] for q in api.get("queues/V")), 30)
    assert sum(api.get("vhosts/V")["dropped"].values()) - before == preview["dropped"]
    assert sum(row["messages"] for row in api.get("dropped/V")) == preview["set_aside"]
    return preview


@pytest.mark.parametrize(
    ("own", "dead", "held", "dropped", "dead_lettered", "why"),
    [
        (TO_DEAD, {}, 0, 0, 60, None),
        (TO_DEAD, TEN | REFUSING, 0, 50, 10, "queue 'dead' would be full"),
        (TO_DEAD, TEN | REFUSING, 10, 60, 0, "queue 'dead' would be full"),
        (TO_DEAD, {"x-max-length-bytes": 45} | REFUSING, 1, 57, 3, "would be full"),
        (TO_DEAD, TEN, 4, 54, 10, "queue 'dead' would drop"),
        (TO_DEAD, TEN | {"x-keep-dropped": HOUR}, 4, 54, 10, "queue 'dead' would drop"),
        (TO_DEAD, {"x-message-ttl": 0}, 0, 60, 0, "queue 'dead' would drop"),
        (dead_letters_to("q"), {}, 0, 60, 0, "come back"),
        (TO_DEAD, TEN | dead_letters_to("q"), 0, 50, 10, "come back"),
        (TO_DEAD, TEN | dead_letters_to("last"), 4, 0, 60, None),
        (
            TO_DEAD,
            TEN | {"x-overflow": "reject-publish-dlx"} | dead_letters_to("no"),
            0,
            50,
            10,
            "'no'",
        ),
        (TO_DEAD | AT_LEAST_ONCE | {"x-overflow": "drop-head"}, TEN | REFUSING, 0, 0, 60, None),
        (TO_DEAD | {"x-keep-dropped": 0}, TEN | REFUSING, 0, 50, 10, "would be full"),
    ],
)
def test_a_lower_limit(api, channel, own, dead, held, dropped, dead_lettered, why):
    body = [b"ten bytes."]
    set_up(channel, last=({}, []), dead=(dead, body * held), q=(own, body * 70))
    [row] = carry_out(api, "PATCH", "queues/V/q/arguments", TEN)["touched"]
    assert (row["dropped"], row["dead_lettered"], row["estimated"]) == (
        dropped,
        dead_lettered,
        False,
    )
    assert why in row["dead_end"] if why else row["dead_end"] is None


def test_each_message_takes_its_own_route(api, channel):
    arguments = {"x-dead-letter-exchange": "amq.headers"}
    set_up(channel, dead=({}, []), q=(arguments, []))
    channel.queue_bind("dead", "amq.headers", arguments={"kind": 0})
    for number in range(600):
        publish(channel, "q", bytes(300), headers={"kind": number % 3})
    wait_until(lambda: api.get("queues/V/q")["messages"] == 600)
    preview = carry_out(api, "PATCH", "queues/V/q/arguments", {"x-max-length": 0})
    assert (preview["dropped"], preview["dead_lettered"]) == (400, 200)


def test_more_than_it_reads_are_taken_to_be_like_the_last(api, channel):
    room = {"x-max-length": MOST_READ + 100} | REFUSING
    set_up(channel, dead=(room, []), q=(TO_DEAD, [b"."] * (MOST_READ + 310)))
    [row] = carry_out(api, "PATCH", "queues/V/q/arguments", TEN)["touched"]
    assert (row["dropped"], row["estimated"]) == (200, True)


def test_one_policy_limits_both_the_queues_and_their_dead_letter_queue(api, channel):
    set_up(channel, dead=({}, [b"."] * 15), q=(TO_DEAD, [b"."] * 30), r=(TO_DEAD, [b"."] * 12))
    policy = {"pattern": "", "apply-to": "queues", "definition": {"max-length": 10}}
    assert carry_out(api, "PUT", "policies/V/p", policy)["dropped"] == 27


def test_an_import_that_also_makes_the_route_meets_the_full_queue_at_its_end(api, channel):
    arguments = {"x-dead-letter-exchange": "first"}
    set_up(channel, dead=(TEN | REFUSING, [b"."] * 3), q=(arguments, [b"."] * 30))
    document = {
        "exchanges": [{"name": name, "type": "fanout"} for name in ("first", "second")],
        "bindings": [
            {"source": "first", "destination": "second", "destination_type": "exchange"},
            {"source": "second", "destination": "dead", "destination_type": "queue"},
        ],
        "policies": [{"name": "p", "pattern": "^q$", "definition": {"max-length": 10}}],
    }
    preview = carry_out(api, "POST", "definitions/V", document)
    assert (preview["dropped"], preview["dead_lettered"]) == (13, 7)


@pytest.mark.parametrize("seed", range(15))
def test_a_drawn_chain_of_limited_queues(api, channel, seed):
    random, names, queues = Random(seed), ["q", "a", "b", "c"], {}
    for at, name in enumerate(names):
        limit = random.randint(5, 40)
        arguments = dead_letters_to(random.choice([*names[at + 1 :] * 3, name, "none"]))
        if at:
            overflow = random.choice(["drop-head", "reject-publish", "reject-publish-dlx"])
            arguments = random.choice([arguments, arguments, {}]) | {"x-overflow": overflow}
            arguments |= random.choice(
                [{"x-max-length": limit}, {"x-max-length-bytes": 20 * limit}]
            )
        queues[name] = arguments, [bytes(20)] * (random.randint(0, limit) if at else 100)
    set_up(channel, **queues)
    carry_out(api, "PATCH", "queues/V/q/arguments", TEN)


def test_a_dead_letter_is_told_of_its_cycle_or_its_missing_exchange(api, channel):
    dying = {"x-message-ttl": 0}
    gone = dying | {"x-dead-letter-exchange": "gone"}
    set_up(channel, q=(dying | dead_letters_to("q"), [b"."]), other=(gone, [b"."]))
    wait_until(lambda: len(api.get("unroutable/V")) == 2)
    reasons = {}
    for row in api.get("unroutable/V"):
        path = f"exchanges/V/{row['exchange'] or 'amq.default'}/explain"
        route = api.post(path, routing_key=row["routing_key"], died_in=row["died_in"])
        reasons[row["reason"]] = route["queues"], route["reason"]
    assert reasons == {
        "cycle": ([], "it has died in queue 'q', so going there would be a cycle"),
        "unroutable": ([], "exchange 'gone' does not exist"),
    }
    assert "no exchange 'gone'" in api.refusal(404, "POST", "exchanges/V/gone/explain", {})
