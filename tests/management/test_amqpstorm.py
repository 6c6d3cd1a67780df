"""A stock management client."""

import pytest
from amqpstorm.management import ApiError, ManagementApi


@pytest.fixture
def storm(broker):
    with ManagementApi(broker.http_url, "guest", "guest") as client:
        yield client


def test_the_broker_describes_itself(storm):
    [node] = storm.nodes()
    assert storm.node(node["name"])["running"] is True
    assert storm.overview()["node"] == node["name"]
    assert storm.healthchecks.get(storm.overview()["contexts"][0]["node"]) == {"status": "ok"}
    assert storm.whoami()["name"] == "guest"
    assert storm.cluster_name() == {"name": "leveret"}
    assert storm.aliveness_test("/") == storm.healthchecks.get() == {"status": "ok"}


def test_a_message_goes_through_declared_topology(storm, api):
    here = {"virtual_host": api.vhost}
    storm.exchange.declare("x", "topic", **here)
    storm.exchange.bind("x", "amq.topic", "#", **here)
    for name in ("q1", "q2", "other"):
        storm.queue.declare(name, durable=True, **here)
    storm.queue.bind("q1", "x", "a.b", **here)
    assert storm.basic.publish("hé", "a.b", "amq.topic", properties={"app_id": "a"}, **here)[
        "routed"
    ]
    [message] = storm.basic.get("q1", requeue=True, **here)
    assert (message.body, message.app_id) == ("hé", "a")
    listed = storm.queue.list(name="^q", use_regex=True, page_size=1, **here)
    assert [(queue["name"], queue["messages"]) for queue in listed] == [("q1", 1), ("q2", 0)]
    storm.queue.purge("q1", **here)
    assert storm.basic.get("q1", **here) == []
    storm.queue.unbind("q1", "x", "a.b", **here)
    assert storm.exchange.bindings("x", **here) == []
    storm.exchange.delete("x", **here)
    storm.queue.delete("q1", **here)
    with pytest.raises(ApiError) as refusal:
        storm.queue.declare("q1", passive=True, **here)
    assert refusal.value.error_code == 404


def test_a_new_user_connects_and_is_closed(storm, broker, connect, unique):
    name = unique()
    storm.virtual_host.create(name)
    storm.user.create(name, "secret", tags="management")
    storm.user.set_permission(name, name)
    assert {each["user"] for each in storm.virtual_host.get_permissions(name)} == {"guest", name}
    connect(f"amqp://{name}:secret@127.0.0.1:{broker.port}/{name}").channel()
    [channel] = [each for each in storm.channel.list() if each["user"] == name]
    connection = channel["connection_details"]["name"]
    assert storm.connection.get(connection)["vhost"] == name
    storm.connection.close(connection)
    assert connection not in [each["name"] for each in storm.connection.list()]
    storm.virtual_host.delete(name)
    assert storm.user.get_permissions(name) == []
    storm.user.delete(name)
    assert name not in [each["name"] for each in storm.user.list()]
