"""A declaration that a queue has seen before is answered quickly, but never from old knowledge."""

import pytest

from tests.support.raw import METHOD, RawClient, frame, method_payload

REQUEST = {"queue": "q", "durable": True, "arguments": {"x-max-length": 9}}


@pytest.fixture
def client(api):
    with RawClient(api.amqp_url) as client:
        client.login()
        for _ in range(3):
            client.call("queue.declare", **REQUEST)
        yield client


def test_each_answer_has_the_present_counts(api, client):
    before = api.get("overview")["churn_rates"]["queue_declared"]
    client.publish("q")
    assert client.call("queue.declare", **REQUEST).message_count == 1
    client.call("basic.consume", queue="q", no_ack=True)
    client.expect("basic.deliver")
    answer = client.call("queue.declare", **REQUEST)
    assert (answer.queue, answer.message_count, answer.consumer_count) == ("q", 0, 1)
    assert api.get("overview")["churn_rates"]["queue_declared"] == before + 2


def test_it_makes_the_queue_the_one_that_an_empty_name_means(client):
    client.call("queue.declare", queue="other")
    client.publish("q")
    for request in (REQUEST, {"queue": "other"}, REQUEST):
        client.call("queue.declare", **request)
    assert client.call("queue.purge", queue="").message_count == 1


def test_another_user_needs_the_right(api, client, unique):
    reader = api.user(unique(), "", read=".*")
    with RawClient(reader.amqp_url) as other:
        other.login()
        client.call("queue.declare", **REQUEST)
        other.send("queue.declare", **REQUEST)
        other.expect_close("channel", 403)


def test_changed_arguments_no_longer_fit(api, client):
    api.call("PATCH", "queues/V/q/arguments", {"x-max-length": 5})
    client.send("queue.declare", **REQUEST)
    client.expect_close("channel", 406)


@pytest.mark.parametrize("change, code", [({"durable": False}, 406), ({"exclusive": True}, 405)])
def test_a_refused_request_is_refused_each_time(client, change, code):
    for _ in range(2):
        client.send("queue.declare", **REQUEST | change)
        client.expect_close("channel", code)
        client.call("channel.open")


def test_a_deleted_queue_is_made_again(api, client):
    api.delete("queues/V/q")
    client.call("queue.declare", **REQUEST)
    assert api.get("queues/V/q")["arguments"]["x-max-length"] == 9


def test_nowait_gets_no_answer(client):
    for _ in range(3):
        client.send("queue.declare", nowait=True, **REQUEST)
    client.call("basic.qos")


@pytest.mark.parametrize("size", [6, 7, 8, 9])
def test_a_request_that_is_cut_short_is_a_frame_error(client, size):
    client.write(frame(METHOD, 1, method_payload("queue.declare", **REQUEST)[:size]))
    client.expect_close("connection", 501)
