"""Combinations that could lose a message, or keep the loop or the memory to themselves."""

import pytest

from tests.overload.conftest import MIB, count, message
from tests.support.memory import memory
from tests.support.raw import BODY, frame, header_frame, method_frame
from tests.support.topology import dead_letters_to
from tests.support.waiting import wait_until

TO_DEAD = dead_letters_to("dead")


def test_a_half_sent_message_cannot_hold_the_memory_alarm_on(start):
    daemon = start("vm_memory_high_watermark.absolute = 150MiB\n")
    hog, other = daemon.login(), daemon.login()
    hog.write(method_frame("basic.publish", routing_key="q"), header_frame(128 * MIB))
    hog.write(*[frame(BODY, 1, bytes(MIB // 8))] * 8 * 80)
    hog.expect_close("connection", 506, "half-sent messages and open transactions take more...")
    other.call("confirm.select")
    other.publish("q", b"m")
    other.expect("basic.ack")


def test_a_dead_letter_is_no_duplicate_of_itself(start):
    client = start().login()
    arguments = {"x-message-deduplication": True}
    client.call("exchange.declare", exchange="x", type="direct", arguments=arguments)
    for queue, rules in {"q": TO_DEAD | {"x-dead-letter-exchange": "x"}, "dead": {}}.items():
        client.call("queue.declare", queue=queue, arguments=rules)
        client.call("queue.bind", queue=queue, exchange="x", routing_key=queue)
    client.publish("q", b"m", exchange="x", headers={"x-deduplication-header": "id"})
    client.send("basic.reject", delivery_tag=client.get("q", no_ack=False).delivery_tag)
    assert client.get("dead").body == b"m"


def test_a_commit_dead_letters_what_was_let_go_before_it_answers(start):
    daemon = start("message_memory = 1\n")
    client = daemon.login()
    client.call("queue.declare", queue="dead", durable=True)
    client.call("queue.declare", queue="q", durable=True, arguments=TO_DEAD)
    client.write(*(message("q", bytes([number]), delivery_mode=2) for number in range(50)))
    for _ in range(50):
        client.get("q", no_ack=False)
    client.call("tx.select")
    client.send("basic.nack", multiple=True)
    client.call("tx.commit")
    daemon.crash_and_restart()
    client = daemon.login()
    assert count(client, "q") == 0
    assert [client.get("dead").body[0] for _ in range(50)] == list(range(50))


def test_a_cascade_of_dead_letters_goes_on_over_many_turns(start):
    client = start().login()
    client.call("queue.declare", queue="all")
    client.call("queue.bind", queue="all", exchange="amq.fanout")
    for name in "abcdef":
        arguments = {"x-max-length": 0, "x-dead-letter-exchange": "amq.fanout"}
        client.call("queue.declare", queue=name, arguments=arguments)
        client.call("queue.bind", queue=name, exchange="amq.fanout")
    client.write(
        method_frame("basic.publish", exchange="amq.fanout"),
        header_frame(0),
        method_frame("queue.declare", queue="all", passive=True),
    )
    # One for each ordered choice among the six queues.
    assert client.expect("queue.declare-ok").message_count < 1957
    wait_until(lambda: count(client, "all") == 1957)


@pytest.mark.parametrize("total", [20, 2000])
def test_interleaved_deliveries_come_back_in_order(start, total):
    daemon = start()
    worker, client = daemon.login(), daemon.login()
    worker.call("queue.declare", queue="q")
    worker.call("channel.open", 2)
    for channel in (1, 2):
        worker.call("basic.consume", channel, queue="q")
    client.write(*(message("q", number.to_bytes(2)) for number in range(total)))
    wait_until(lambda: count(client, "q") == 0)
    worker.close()
    wait_until(lambda: count(client, "q") == total)
    client.call("basic.consume", queue="q", no_ack=True)
    assert [int.from_bytes(client.receive().body) for _ in range(total)] == list(range(total))


def test_transient_unacknowledged_messages_keep_to_the_budget_over_many_queues(start):
    daemon = start("message_memory = 16MiB\n")
    client = daemon.login()
    before = memory(daemon)
    for queue in map(str, range(25)):
        client.call("queue.declare", queue=queue)
        client.call("basic.consume", queue=queue)
        for _ in range(60):
            client.write(message(queue, bytes(100_000)))
            client.expect("basic.deliver")
    assert memory(daemon) - before < 70 * MIB


def test_a_fanout_too_wide_for_one_turn_reaches_every_waiting_consumer(start):
    client, queues = start().login(), list(map(str, range(300)))
    for queue in queues:
        client.call("queue.declare", queue=queue)
        client.call("queue.bind", queue=queue, exchange="amq.fanout")
        client.call("basic.consume", queue=queue, consumer_tag=queue, no_ack=True)
    client.publish("", bytes(50_000), "amq.fanout")
    assert {client.expect("basic.deliver").consumer_tag for _ in queues} == set(queues)
