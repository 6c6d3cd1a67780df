"""Searching as the reader shows, finding by id, and acting on just what a listing covered."""

import base64
import json
import time

import pika
import pytest

from leveret.broker.operations.searching import _WINDOW_BYTES
from tests.support.waiting import wait_until

BINARY = bytes(range(200, 240)) + b"AB\x00CD"
MESSAGES = {
    "escaped": (json.dumps({"customer": "张伟 😀", "url": "a/b\n", "n": [1, 2]}), {}),
    "compact": ('{"id":7,"tags":["x","y"],"path":"c\\/d\\u00e9"}', {}),
    "german": ("Herr Müller, Straße", {}),
    "decomposed": ("Cafe\u0301", {}),
    "binary": (BINARY, {"raw": b"\xff token"}),
    "headers": ("", {"retries": -12, "urgent": True, "nested": {"town": "Zürich", "k": [False]}}),
}
HEX_VIEW = (
    "0000  c8 c9 ca cb cc cd ce cf d0 d1 d2 d3 d4 d5 d6 d7  ................ "
    "0010  d8 d9 da db dc dd de df e0 e1 e2 e3 e4 e5 e6 e7  ................"
    "0020  e8 e9 ea eb ec ed ee ef 41 42 00 43 44           ........AB.CD"
)
SEARCHES = {
    "escaped": ["张伟", "😀", "\\u5f20", '"customer": "张伟', '"n": [    1,    2  ]', 'b\\n"'],
    "compact": ['"id": 7', '{   "id": 7,   "tags": [     "x",', "c/dé", "7b 22 69 64"],
    "german": ["MÜLLER", "STRASSE", "herr müller"],
    "decomposed": ["CAFÉ"],
    "binary": [
        *("c9 ca cb", "C9CACB", "41 42 00 43", "AB.CD", "TOKEN", HEX_VIEW, HEX_VIEW[12:100]),
        base64.b64encode(BINARY).decode()[5:30],
    ],
    "headers": ["-12", "true", "retries: -12", "urgent true", "ZÜRICH", '"k":[false]', "nested"],
    None: [
        "张三",
        "-13",
        "herrmüller",
        "herr mü ",
        '"id": 8',
        "c9 cb",
        "message_id",
        " " * 9 + "?",
    ],
}


def fill(channel, numbers, queue="q", exchange="", **properties):
    """Of both delivery modes, since their ids are of different kinds."""
    for number in numbers:
        given = pika.BasicProperties(delivery_mode=1 + number % 3 // 2, **properties)
        channel.basic_publish(exchange, queue, f"{number} {'odd' * (number % 2)}".ljust(300), given)
    channel.queue_declare("q", passive=True)


def numbers_in(api, path):
    return [int(message["payload"].split()[0]) for message in api.browse(path)]


@pytest.fixture
def channel(channel):
    channel.queue_declare("q", durable=True, arguments={"x-max-priority": 3})
    channel.queue_declare("to", durable=True)
    return channel


def test_a_search_finds_what_the_reader_shows(api, channel):
    channel.confirm_delivery()
    for body, headers in MESSAGES.values():
        channel.basic_publish("", "q", body, pika.BasicProperties(headers=headers or None))
    names = dict(zip((m["id"] for m in api.browse("queues/V/q/messages")), MESSAGES, strict=True))
    for name, texts in SEARCHES.items():
        for text in texts:
            found = [names[each["id"]] for each in api.browse("queues/V/q/messages", search=text)]
            assert found == [name] * bool(name), text


def test_a_match_may_lie_across_two_steps_of_a_large_body(api, channel):
    channel.confirm_delivery()
    for cut in range(0, 24, 5):
        padding = " " * (2 * _WINDOW_BYTES - cut)
        channel.basic_publish("", "q", padding + json.dumps("张伟😀") + padding)
    assert api.get("queues/V/q/messages", search="张伟😀", tally=True)["matched"] == 5


def test_a_search_goes_on_where_it_stopped_though_messages_have_left(api, channel):
    fill(channel, range(600))
    first = api.get("queues/V/q/messages", search="odd", count=100, truncate=3)
    assert (first["searched"], first["matched"], first["next_offset"]) == (200, 100, 200)
    api.post("queues/V/q/get", count=150, ackmode="ack_requeue_false")
    fill(channel, [601])
    query = {"search": "odd", "tally": True, "as_of": first["as_of"], "from": first["next"]}
    rest = api.get("queues/V/q/messages", **query)
    assert (rest["matched"], rest["total"], rest["items"], rest["next"]) == (200, 450, [], None)


def test_a_message_is_found_by_its_id_without_reading_the_rest(api, channel):
    def reads():
        return api.get("overview")["message_stats"]["disk_reads"]

    fill(channel, range(3000))
    listed = api.browse("queues/V/q/messages")
    api.post("queues/V/q/get", count=3, ackmode="ack_requeue_false")
    before = reads()
    for message in (listed[3], listed[5], listed[2000], listed[2001], listed[-1]):
        assert api.get("queues/V/q/messages", id=message["id"])["items"] == [message]
    for gone in (listed[0]["id"], listed[2]["id"], "0", "-1", "9" * 40):
        assert api.get("queues/V/q/messages", id=gone)["items"] == []
    assert api.get("queues/V/to/messages", id=listed[2000]["id"])["items"] == []
    assert reads() - before < 100


def test_all_of_a_listing_leaves_out_later_arrivals_and_exceptions(api, channel):
    fill(channel, range(900))
    page = api.get("queues/V/q/messages")
    fill(channel, [901])
    fill(channel, [903], priority=2)
    spared = [page["items"][1]["id"], page["items"][5]["id"]]
    selection = {"all": True, "as_of": page["as_of"], "search": "ODD", "except": spared}
    for done in (448, 0):
        assert api.post("queues/V/q/move", destination="to", **selection)["done"] == done
    assert numbers_in(api, "queues/V/to/messages") == [3, *range(7, 900, 2)]
    assert (
        api.post("queues/V/q/move", destination="to", all=True, as_of=page["as_of"])["done"] == 452
    )
    assert numbers_in(api, "queues/V/q/messages") == [903, 901]


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_what_a_consumer_held_during_the_listing_is_not_taken_for_listed(api, channel, kind):
    channel.queue_declare(kind, durable=True, arguments={"x-queue-type": kind})
    fill(channel, range(4), kind)
    held, _, _ = channel.basic_get(kind)
    mark = api.get(f"queues/V/{kind}/messages")["as_of"]
    channel.basic_get(kind, auto_ack=True)  # So that the count is the same afterwards.
    channel.basic_nack(held.delivery_tag)
    channel.queue_declare("q", passive=True)
    api.post(f"queues/V/{kind}/move", all=True, as_of=mark, destination="to")
    assert numbers_in(api, "queues/V/to/messages") == [2, 3]


def test_a_listing_is_refused_if_held_messages_may_have_come_back_into_it(api, channel):
    fill(channel, range(3))
    first, second = [channel.basic_get("q")[0].delivery_tag for _ in range(2)]
    channel.basic_nack(first)
    channel.queue_declare("q", passive=True)
    selection = {"all": True, "as_of": api.get("queues/V/q/messages")["as_of"], "destination": "to"}
    channel.basic_get("q", auto_ack=True)
    channel.basic_nack(second)
    channel.queue_declare("q", passive=True)
    assert "given back" in api.refusal(412, "POST", "queues/V/q/move", selection)


def test_a_stream_is_opened_at_an_offset_or_a_time(api, channel):
    def start(**query):
        page = api.get("queues/V/s/messages", count=2, **query)
        return page["offset"], [each["offset"] for each in page["items"]]

    channel.queue_declare("s", durable=True, arguments={"x-queue-type": "stream"})
    fill(channel, range(1500), "s")
    [last] = api.get("queues/V/s/messages", stream_offset=-1)["items"]
    wait_until(lambda: time.time() * 1000 > last["stored_at"] + 2)
    fill(channel, range(3), "s")
    assert start(since=last["stored_at"] + 1) == (1500, [1500, 1501])
    assert start(stream_offset=1234) == (1234, [1234, 1235])
    assert start(stream_offset=-9999) == (0, [0, 1])
    assert start(stream_offset=10**19 - 1) == start(since=10**18) == (1503, [])
    assert "only a stream" in api.refusal(400, "GET", "queues/V/q/messages?since=1")


def test_a_listing_covers_nothing_of_a_new_queue_of_that_name(api, channel):
    fill(channel, range(3))
    selection = {"all": True, "as_of": api.get("queues/V/q/messages")["as_of"], "destination": "to"}
    channel.queue_delete("q")
    channel.queue_declare("q")
    fill(channel, range(3))
    assert api.post("queues/V/q/move", **selection)["done"] == 0
    for flaw in (
        {"as_of": "yesterday"},
        {"as_of": ""},
        {"all": False, "ids": []},
        {"except": [[]]},
    ):
        assert api.status("POST", "queues/V/q/move", selection | flaw) == 400


def test_cancelling_all_of_a_listing_spares_later_ones(api, channel):
    channel.exchange_declare("x", "x-delayed-message", arguments={"x-delayed-type": "fanout"})
    later = {"exchange": "x", "headers": {"x-delay": 10**8}}
    fill(channel, range(500), **later)
    for count, arrivals in ((500, [500]), (1, [])):
        mark = api.get("exchanges/V/x/delayed")["as_of"]
        fill(channel, arrivals, **later)
        assert api.post("exchanges/V/x/delayed/cancel", all=True, as_of=mark)["done"] == count
        assert numbers_in(api, "exchanges/V/x/delayed") == arrivals


def test_a_listing_of_groups_is_refused_once_a_held_message_has_come_back(api, channel):
    channel.queue_declare("g", arguments={"x-group-by": "type"})
    for number, key in enumerate("aabc"):
        fill(channel, [number], "g", type=key)
    _, overtaker = [channel.basic_get("g")[0].delivery_tag for _ in range(2)]
    selection = {"all": True, "as_of": api.get("queues/V/g/messages")["as_of"], "destination": "to"}
    channel.basic_get("g", auto_ack=True)
    channel.basic_nack(overtaker)
    channel.queue_declare("q", passive=True)
    assert "given back" in api.refusal(412, "POST", "queues/V/g/move", selection)
