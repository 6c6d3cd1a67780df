"""channel.flow, access.request and connection.update-secret."""

import pytest


def test_flow_can_be_switched_on(raw):
    assert raw.call("channel.flow", active=True).active


def test_access_request_grants_a_ticket_that_nothing_checks(raw):
    assert raw.call("access.request", realm="/data", read=True, write=True).ticket == 1
    assert raw.call("queue.declare", ticket=77, exclusive=True).queue.startswith("amq.gen-")


@pytest.mark.differs("RabbitMQ takes any secret for a built-in user")
@pytest.mark.parametrize("secret", ["something else", ""])
def test_update_secret_refuses_what_is_not_the_password(raw, secret):
    raw.send("connection.update-secret", new_secret=secret, reason="rotation")
    raw.expect_close("connection", 530)


def test_update_secret_changes_neither_the_connection_nor_the_password(raw, dial):
    queue = raw.call("queue.declare", exclusive=True).queue
    raw.publish(queue, b"before")
    raw.call("connection.update-secret", new_secret="guest", reason="rotation")
    assert raw.get(queue).body == b"before"
    dial().login()
