"""Paging, filters, sorting and columns."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.amqp import message_count


@pytest.fixture
def queues(api):
    names = ["delta", "Alpha", "charlie", "bravo", "echo.alpha"]
    for depth, name in enumerate(names):
        api.put(f"queues/V/{name}")
        for _ in range(depth):
            api.publish(name)


def names(api, **query):
    return [queue["name"] for queue in api.get("queues/V", **query)]


def test_pages(api, queues):
    assert api.get("queues/V/", page=2, page_size=1, name="ALPHA", columns="name") == {
        "items": [{"name": "echo.alpha"}],
        "item_count": 1,
        "filtered_count": 2,
        "total_count": 5,
        "page": 2,
        "page_size": 1,
        "page_count": 2,
    }
    assert api.get("queues/V", page=1, name="nothing")["page_count"] == 0
    assert "out of range" in api.refusal(400, "GET", "queues/V?page=2")
    assert "501" in api.refusal(400, "GET", "queues/V?page=1&page_size=501")
    assert "'page'" in api.refusal(400, "GET", "queues/V?page=one")


def test_sorting(api, queues):
    assert names(api) == ["Alpha", "bravo", "charlie", "delta", "echo.alpha"]
    deepest_first = ["echo.alpha", "bravo", "charlie", "Alpha", "delta"]
    assert names(api, sort="messages", sort_reverse="true") == deepest_first
    assert names(api, sort="message_stats.publish") == deepest_first[::-1]
    assert "up to 4 columns" in api.refusal(400, "GET", "queues/V?sort=type,a,b,c,messages")


def test_columns_reach_into_objects(api, queues):
    columns = "name,message_stats.publish,nonsense"
    assert api.get("queues/V/bravo", columns=columns) == {
        "name": "bravo",
        "message_stats": {"publish": 3},
    }


def test_regular_expressions(api, queues):
    assert names(api, name="^(?!echo).*A$", use_regex="true") == ["Alpha", "delta"]
    assert "invalid regular" in api.refusal(400, "GET", "queues/V?name=(&use_regex=true")
    assert names(api, name=r"^[\w-.]+(?<!avo|ta|ie)$", use_regex="true") == ["Alpha", "echo.alpha"]


def test_an_endless_regular_expression_is_refused(api, channel):
    channel.queue_declare("a" * 100 + "!")
    query = {"name": "(a+)+$", "use_regex": "true"}
    assert "takes too long" in api.refusal(400, "GET", "queues/V", params=query)
    assert "longer than" in api.refusal(400, "GET", "queues/V", params=query | {"name": "a" * 1001})


def test_a_regular_expression_that_is_slow_on_many_names_is_ended_and_holds_up_nobody(api, channel):
    slow = [{"name": f"{'a' * 13}!{number}", "durable": False} for number in range(20_000)]
    api.post("definitions/V", queues=slow)
    query = {"name": "(a+)+$", "use_regex": "true"}
    answered_meanwhile = 0
    with ThreadPoolExecutor() as pool:
        reason = pool.submit(api.refusal, 400, "GET", "queues/V", params=query)
        while not reason.done():
            answered_meanwhile += message_count(channel, slow[0]["name"]) == 0
    assert "takes too long" in reason.result()
    assert answered_meanwhile > 20


def test_a_list_too_long_for_one_piece_is_whole_and_in_order(api):
    wanted = [f"q{n * 7919 % 5003}" for n in range(5000)]
    api.post("definitions/V", queues=[{"name": name, "durable": False} for name in wanted])
    assert names(api, columns="name,vhost") == sorted(wanted)
    assert len(api.get("definitions/V")["queues"]) == len(wanted)


def test_the_columns_that_are_quick_to_give_are_those_of_the_whole_row(api, channel):
    channel.confirm_delivery()
    for name, count in (("a", 3), ("b", 1)):
        channel.queue_declare(name)
        for _ in range(count):
            channel.basic_publish("", name, b"x")
    channel.basic_get("a")
    columns = ["name", "vhost", "consumers", "messages", "messages_unacknowledged"]
    whole = [{name: row[name] for name in columns} for row in api.get("queues/V")]
    assert api.get("queues/V", columns=",".join(columns)) == whole
    by_size = api.get("queues/V", columns="name", sort="message_bytes")
    assert by_size == [{"name": "b"}, {"name": "a"}]


@pytest.mark.parametrize("count", [0, 16, 17, 32, 33])
def test_a_list_is_whole_however_its_rows_are_grouped(api, channel, count):
    wanted = [channel.queue_declare(f"q{number:02}").method.queue for number in range(count)]
    assert names(api) == names(api, columns="name") == wanted
