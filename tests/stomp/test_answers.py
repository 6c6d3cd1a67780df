"""Acknowledgements, receipts and transactions."""

import threading

import pytest

from tests.support.stomp import encode
from tests.support.waiting import wait_until


def fill(client, queue, count):
    frames = [encode("SEND", body=b"%d" % number, destination=queue) for number in range(count - 1)]
    client.socket.sendall(b"".join(frames))
    client.call("SEND", body=b"%d" % (count - 1), destination=queue)


def take(client, queue, count, id="s", **headers):
    client.send("SUBSCRIBE", destination=queue, id=id, **headers)
    return client.messages(count)


def left_in(channel, name, count):
    """The numbers of the messages, once there are so many."""
    wait_until(lambda: channel.queue_declare(name, passive=True).method.message_count == count)
    return [int(channel.basic_get(name, auto_ack=True)[2]) for _ in range(count)]


@pytest.mark.parametrize("version", ["1.0", "1.1", "1.2"])
@pytest.mark.parametrize(("mode", "left"), [("client", [2]), ("client-individual", [0, 2])])
def test_what_an_ack_covers(dial, channel, name, queue, version, mode, left):
    client = dial().connect(version)
    fill(client, queue, 3)
    client.answer(take(client, queue, 3, ack=mode)[1])
    client.disconnect()
    assert left_in(channel, name, len(left)) == left


@pytest.mark.differs("RabbitMQ acknowledges the other subscription's messages too, and loses them")
@pytest.mark.parametrize("in_transaction", [False, True])
@pytest.mark.parametrize("count", [3, 2500])
def test_an_ack_covers_only_its_own_subscription(client, channel, name, count, in_transaction):
    other = f"{name}-other"
    for each in (name, other):
        client.subscribe(f"/queue/{each}", each, ack="client")
    sends = [encode("SEND", body=b"1", destination=f"/queue/{each}") for each in (other, name)]
    client.socket.sendall(b"".join(sends) * count)
    last = [each for each in client.messages(2 * count) if each["subscription"] == name][-1]
    if in_transaction:
        for ending in ("ABORT", "COMMIT"):
            client.send("BEGIN", transaction="t")
            client.answer(last, transaction="t")
            client.call(ending, transaction="t")
    else:
        client.answer(last)
    client.disconnect()
    assert channel.queue_declare(name, passive=True).method.message_count == 0
    wait_until(lambda: channel.queue_declare(other, passive=True).method.message_count == count)


@pytest.mark.differs("RabbitMQ acknowledges whichever message has that number now")
def test_an_id_from_an_earlier_connection_acknowledges_nothing(dial, channel, name, queue):
    first, second = dial().connect(), dial().connect()
    fill(first, queue, 1)
    [stale] = take(first, queue, 1, ack="client")
    first.disconnect()
    take(second, queue, 1, ack="client")
    second.answer(stale)
    assert second.expect("ERROR")["message"] == "Subscription not found"
    second.disconnect()
    assert left_in(channel, name, 1) == [0]


@pytest.mark.parametrize("mode", ["client", "client-individual"])
def test_a_second_ack_ends_the_connection(client, queue, mode):
    fill(client, queue, 1)
    [message] = take(client, queue, 1, ack=mode)
    client.answer(message)
    client.answer(message)
    assert b"unknown delivery tag 1" in client.expect("ERROR").body
    client.expect_end()


def test_a_nack_requeues_unless_it_says_otherwise(client, channel, name, queue):
    fill(client, queue, 1)
    client.answer(take(client, queue, 1, ack="client-individual")[0], "NACK")
    again = client.expect()
    assert again["redelivered"] == "true"
    client.answer(again, "NACK", requeue="false")
    client.disconnect()
    assert left_in(channel, name, 0) == []


def test_prefetch(client, channel, name, queue):
    fill(client, queue, 5)
    first, _ = take(client, queue, 2, ack="client-individual", prefetch_count=2)
    client.answer(first)
    assert client.expect().body == b"2"
    assert left_in(channel, name, 2) == [3, 4]


def test_transactions_are_independent(client, queue):
    client.subscribe(queue)
    for each in "abc":
        client.send("BEGIN", transaction=each)
        client.publish(queue, each.encode(), transaction=each)
    client.publish(queue, b"outside")
    for ending, each in (("COMMIT", "c"), ("ABORT", "b"), ("COMMIT", "a")):
        client.send(ending, transaction=each)
    client.publish(queue, b"end")
    assert [each.body for each in client.messages(4)] == [b"outside", b"c", b"a", b"end"]


@pytest.mark.parametrize(("ending", "left"), [("COMMIT", [1]), ("ABORT", [0, 1])])
def test_an_ack_in_a_transaction(client, channel, name, queue, ending, left):
    fill(client, queue, 2)
    client.send("BEGIN", transaction="t")
    client.answer(take(client, queue, 2, ack="client")[0], transaction="t")
    client.call(ending, transaction="t")
    client.disconnect()
    assert left_in(channel, name, len(left)) == left


def test_the_receipt_of_a_send_waits_for_its_commit(client, queue):
    client.send("BEGIN", transaction="t")
    client.publish(queue, transaction="t", persistent="true", receipt="inside")
    assert client.call("SEND", destination=queue, persistent="true") == []
    client.send("COMMIT", transaction="t")
    assert client.expect("RECEIPT")["receipt-id"] == "inside"


def test_a_transaction_too_long_for_one_turn(client, channel, name, queue):
    client.send("BEGIN", transaction="t")
    client.socket.sendall(encode("SEND", destination=queue, transaction="t") * 5000)
    client.call("COMMIT", transaction="t")
    wait_until(lambda: channel.queue_declare(name, passive=True).method.message_count == 5000)


@pytest.mark.differs("RabbitMQ lets other receipts overtake a SEND's, and drops it on DISCONNECT")
def test_receipts_keep_the_order_of_their_frames(client, queue):
    frames = [
        encode("SEND", destination=queue, persistent="true", receipt=0),
        encode("BEGIN", transaction="t", receipt=1),
        encode("SEND", destination=queue, receipt=2),
        encode("SEND", destination=queue, persistent="true", receipt=3),
        encode("DISCONNECT", receipt=4),
    ]
    client.socket.sendall(b"".join(frames))
    assert [int(client.expect("RECEIPT")["receipt-id"]) for _ in frames] == [0, 1, 2, 3, 4]
    client.expect_end()


def test_more_receipts_than_may_wait_at_once(client, queue):
    names = [f"{number:5000}".replace(" ", "0") for number in range(1000)]
    sends = [encode("SEND", destination=queue, persistent="true", receipt=each) for each in names]
    sending = threading.Thread(target=client.socket.sendall, args=[b"".join(sends)])
    sending.start()
    assert sorted(client.expect("RECEIPT")["receipt-id"] for _ in names) == names
    sending.join()


@pytest.mark.differs("RabbitMQ's connection crashes")
def test_a_full_queue_is_an_error_for_that_message_alone(client, channel, name, queue):
    client.call("SEND", body=b"0", destination=queue, x_max_length=1, x_overflow="reject-publish")
    client.publish(queue, b"1", receipt="refused")
    error = client.expect("ERROR")
    assert (error["message"], error["receipt-id"]) == ("Message refused", "refused")
    client.send("BEGIN", transaction="t")
    client.publish(queue, b"2", transaction="t")
    client.send("COMMIT", transaction="t")
    assert client.expect("ERROR")["message"] == "Transaction refused"
    assert left_in(channel, name, 1) == [0]
    client.call("SEND", destination=queue)
