"""The CC and BCC headers add routing keys."""

import pytest

from tests.support.amqp import channel_error, drain, publish, take, temporary_queue
from tests.support.topology import bound_queue, new_exchange, outcome, round_trip

COPIES = {"CC": ["cc"], "BCC": ["bcc"]}


@pytest.mark.parametrize("kind", ["direct", "topic"])
def test_all_recipients_see_the_published_key_and_no_bcc(channel, kind):
    exchange = new_exchange(channel, kind)
    *queues, other = (bound_queue(channel, exchange, key) for key in ("to", "cc", "bcc", "other"))
    publish(channel, "to", b"a", exchange=exchange, headers=COPIES | {"n": 1}, app_id="kept")
    for queue in queues:
        method, properties, _ = take(channel, queue)
        assert (method.routing_key, properties.app_id) == ("to", "kept")
        assert properties.headers == {"CC": ["cc"], "n": 1}
    assert drain(channel, other) == []


def test_on_the_default_exchange_they_name_queues(channel, unique):
    queues = to, cc, bcc = [temporary_queue(channel) for _ in range(3)]
    publish(channel, to, b"a", headers={"CC": [unique(), cc, to], "BCC": [bcc, bcc, cc]})
    assert [drain(channel, queue) for queue in queues] == [[b"a"]] * 3


def test_a_queue_matching_several_keys_gets_one_copy(channel):
    exchange = new_exchange(channel, "topic")
    queue = bound_queue(channel, exchange, "*")
    publish(channel, "to", b"a", exchange=exchange, headers=COPIES)
    assert drain(channel, queue) == [b"a"]


def test_copies_do_not_carry_over_to_the_next_message(channel):
    to, cc = temporary_queue(channel), temporary_queue(channel)
    publish(channel, to, b"before")
    publish(channel, to, b"copied", headers={"CC": [cc]})
    publish(channel, to, b"after")
    assert drain(channel, cc) == [b"copied"]


def test_all_keys_cross_exchange_bindings(channel):
    front, back = new_exchange(channel), new_exchange(channel)
    channel.exchange_bind(back, front, "cc")
    queue = bound_queue(channel, back, "bcc")
    publish(channel, "to", b"a", exchange=front, headers=COPIES)
    assert drain(channel, queue) == [b"a"]


def test_one_routed_key_satisfies_mandatory(channel, unique):
    queue = temporary_queue(channel)
    channel.confirm_delivery()
    assert outcome(channel, unique(), headers={"BCC": [queue]}) == "acked"
    assert take(channel, queue)[1].headers == {}


def test_a_return_has_no_bcc(raw, unique):
    raw.publish(unique(), mandatory=True, headers={"CC": [unique()], "BCC": [unique()]})
    assert list(raw.expect("basic.return").headers) == ["CC"]


def test_a_headers_exchange_cannot_see_bcc(channel):
    exchange = new_exchange(channel, "headers")
    queues = {name: temporary_queue(channel) for name in COPIES}
    for name, queue in queues.items():
        channel.queue_bind(queue, exchange, arguments={name: None})
    publish(channel, "", b"a", exchange=exchange, headers=COPIES)
    assert (drain(channel, queues["CC"]), drain(channel, queues["BCC"])) == ([b"a"], [])


def test_other_spellings_and_other_elements_are_ignored(channel):
    to, other = temporary_queue(channel), temporary_queue(channel)
    headers = {"cc": [other], "Bcc": [other], "CC": [1, None, [other]], "inner": {"BCC": [other]}}
    publish(channel, to, b"a", headers=headers)
    assert take(channel, to)[1].headers == headers
    assert drain(channel, other) == []


@pytest.mark.parametrize("headers", [{"CC": "key"}, {"BCC": 1}, {"CC": None}], ids=str)
def test_they_must_be_arrays(channel, unique, headers):
    with channel_error(406, "invalid message: ..."):
        publish(channel, unique(), b"", headers=headers)
        round_trip(channel)


def reject_with_copies(channel, arguments):
    """Dead-letter a message sent with COPIES, and return the dead-letter queue of each key."""
    exchange, dead_letters = new_exchange(channel), new_exchange(channel)
    dead = {key: bound_queue(channel, dead_letters, key) for key in ("to", "cc", "bcc", "dead")}
    arguments = {"x-dead-letter-exchange": dead_letters} | arguments
    queue = bound_queue(channel, exchange, "to", arguments)
    publish(channel, "to", b"a", exchange=exchange, headers=COPIES)
    channel.basic_reject(take(channel, queue, auto_ack=False)[0].delivery_tag, requeue=False)
    return dead


def test_a_dead_letter_keeps_all_its_keys_but_does_not_reveal_bcc(channel):
    dead = reject_with_copies(channel, {})
    for key in "to", "cc", "bcc":
        method, properties, _ = take(channel, dead[key])
        assert method.routing_key == "to"
        assert properties.headers["x-death"][0]["routing-keys"] == ["to", "cc"]
        assert properties.headers["CC"] == ["cc"]
        assert "BCC" not in properties.headers


def test_a_dead_letter_key_replaces_all_keys(channel):
    dead = reject_with_copies(channel, {"x-dead-letter-routing-key": "dead"})
    method, properties, _ = take(channel, dead.pop("dead"))
    assert method.routing_key == "dead"
    assert properties.headers["x-death"][0]["routing-keys"] == ["to", "cc"]
    assert [drain(channel, queue) for queue in dead.values()] == [[], [], []]
