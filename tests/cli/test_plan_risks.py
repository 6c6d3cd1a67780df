"""`apply` needs `--destroy-messages` wherever the plan cannot prove that messages survive."""

import pika
import pytest

from tests.support.api import Api
from tests.support.definitions import binding, exchange, policy, queue

TO_DEAD = {"dead_letter_exchange": "", "dead_letter_routing_key": "dead"}
TO_DLX = {"dead_letter_exchange": "dlx"}
DLX, FAR = exchange("dlx", "fanout"), exchange("far", "direct")
HOP = binding("dlx", "far", kind="exchange")
LATER = exchange("later", "x-delayed-message", arguments={"x-delayed-type": "fanout"})
HISTORY = exchange("history", "x-recent-history")


def document(*objects):
    sections = {"queues": [], "exchanges": [], "bindings": [], "policies": []}
    marks = {"source": "bindings", "type": "exchanges", "pattern": "policies", "name": "queues"}
    for each in objects:
        section = next(section for mark, section in marks.items() if mark in each)
        sections[section].append({name: each[name] for name in each.keys() - {"vhost"}})
    return sections


class Site:
    def __init__(self, api, channel):
        self.api, self.channel = api, channel

    def has(self, *objects):
        self.api.call("POST", "definitions/V", document(*objects))

    def publish(self, exchange, key="q", **headers):
        for _ in range(5):
            self.channel.basic_publish(exchange, key, b"m", pika.BasicProperties(headers=headers))

    def risks(self, count, *objects, dropped=0):
        wanted, path = document(*objects), "apply/definitions/V?prune=true"
        plan = self.api.call("POST", "plan/definitions/V?prune=true", wanted)
        assert (plan["problems"], plan["dropped"], plan["at_risk"]) == ([], dropped, count)
        assert sum(step["at_risk"] for step in plan["steps"]) == count
        if count or dropped:
            reason = self.api.refusal(409, "POST", path, wanted)
            assert dropped or f"may destroy {count} messages" in reason
        self.api.call("POST", path + "&destroy-messages=true" * bool(count + dropped), wanted)


@pytest.fixture
def site(shared, vhost, channel):
    return Site(Api(shared, vhost), channel)


@pytest.mark.parametrize(
    ("arguments", "others", "dropped", "count"),
    [
        (TO_DEAD, [queue("dead")], 0, 0),
        (TO_DLX, [queue("dead"), DLX, binding("dlx", "dead")], 0, 0),
        ({"dead_letter_exchange": ""}, [], 3, 0),
        (TO_DEAD, [queue("dead", message_ttl=0)], 3, 0),
        (TO_DEAD, [queue("dead", message_ttl=9000)], 0, 3),
        (TO_DEAD, [queue("dead", max_length=1)], 2, 1),
        (TO_DEAD, [queue("dead"), policy("p", "^dead$", {"max-length": 1})], 2, 1),
        (TO_DLX, [queue("dead"), DLX, FAR, HOP], 3, 0),
        (TO_DLX, [queue("dead"), DLX, FAR, HOP, binding("far", "dead", "other")], 3, 0),
        (TO_DLX, [queue("dead"), DLX, FAR, HOP, binding("far", "dead", "q")], 0, 3),
    ],
)
def test_dead_letters_are_at_risk_off_the_plainest_routes(site, arguments, others, dropped, count):
    site.has(queue("q"), queue("dead"), DLX, FAR, HOP, binding("far", "dead", "q"))
    site.publish("")
    site.risks(count, queue("q", max_length=2, **arguments), *others, dropped=dropped)


def test_a_dead_letter_queue_may_be_full_until_its_own_step(site):
    site.has(queue("q"), queue("dead", max_length=1))
    site.publish("")
    site.risks(3, queue("q", max_length=2, **TO_DEAD), queue("dead"))


@pytest.mark.parametrize(("expires", "count"), [(50_000, 5), (70_000, 0)])
def test_a_shorter_expiry_risks_the_whole_queue(site, expires, count):
    site.has(queue("q", expires=60_000))
    site.publish("")
    site.risks(count, queue("q", expires=expires))


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        ({"message_ttl": 1}, 5),
        ({"max_length": 4}, 5),
        ({"max_length": 5}, 0),
        ({"message_ttl": 1, **TO_DEAD}, 0),
    ],
)
def test_unacknowledged_messages_may_come_back_to_stricter_rules(site, arguments, count):
    site.has(queue("q"), queue("dead"))
    site.publish("")
    for _ in range(5):
        site.channel.basic_get("q")
    site.risks(count, queue("q", **arguments), queue("dead"))


@pytest.mark.parametrize(("pruned", "count"), [(0, 5), (1, 5), (2, 0)])
def test_delayed_messages_need_every_binding_on_their_way(site, pruned, count):
    objects = queue("q"), LATER, DLX
    bindings = [binding("later", "dlx", kind="exchange"), binding("dlx", "q")]
    bindings.append(binding("amq.topic", "q"))
    site.has(*objects, *bindings)
    site.publish("later", **{"x-delay": 600_000})
    del bindings[pruned]
    site.risks(count, *objects, *bindings)


@pytest.mark.parametrize(("arguments", "count"), [({"max_length": 5}, 5), ({}, 0)])
def test_a_replayed_history_may_push_messages_out(site, arguments, count):
    objects = queue("q", **arguments), HISTORY
    site.has(*objects)
    site.publish("")
    site.publish("history")
    site.risks(count, *objects, binding("history", "q"))
