"""Each broker imports the other's export, and then has the same objects and logins."""

import pytest

from tests.support.amqp import publish, take
from tests.support.definitions import PASSWORDS, bakery, binding, contained, queue
from tests.support.operator import Operator


@pytest.fixture
def brokers(daemon, managed_rabbitmq):
    with Operator(daemon) as leveret, Operator(managed_rabbitmq) as rabbitmq:
        yield leveret, rabbitmq


@pytest.mark.parametrize("direction", [1, -1], ids=["to RabbitMQ", "from RabbitMQ"])
def test_an_export_is_imported_whole(brokers, unique, direction):
    source, target = brokers[::direction]
    target.vhost = unique("bakery/")
    document = bakery(target.vhost)
    source.call("POST", "definitions", body=document)
    for user in PASSWORDS:
        target.request("DELETE", "users", user)
    target.call("POST", "definitions", body=source.call("GET", "definitions"))
    assert contained(document, target.call("GET", "definitions")) == contained(document, document)
    for user, password in PASSWORDS.items():
        channel = target.channel(user, password)
        publish(channel, "loaf.rye", user.encode(), exchange="sales")
        assert take(channel, "loaves")[2] == user.encode()
    source.call("DELETE", "vhosts", target.vhost)
    target.call("DELETE", "vhosts", target.vhost)


@pytest.mark.parametrize("direction", [1, -1], ids=["to RabbitMQ", "from RabbitMQ"])
def test_one_vhosts_export_goes_into_another(brokers, unique, direction):
    source, target = brokers[::direction]
    old, new = unique(), unique()
    source.call("POST", "definitions", body=bakery(old))
    target.call("PUT", "vhosts", new, body={})
    target.call("POST", "definitions", new, body=source.call("GET", "definitions", old))
    wanted = bakery(new)
    found, expected = (
        contained(wanted, target.call("GET", "definitions")),
        contained(wanted, wanted),
    )
    for section in ("queues", "exchanges", "bindings", "policies"):
        assert found[section] == expected[section]


def test_a_stream_in_rabbitmqs_export_is_imported_with_its_binding(brokers, unique):
    leveret, rabbitmq = brokers
    vhost = unique()
    document = {
        "vhosts": [{"name": vhost}],
        "queues": [queue("ledger", vhost, queue_type="stream"), queue("plain", vhost)],
        "bindings": [binding("amq.fanout", name, "", vhost) for name in ("ledger", "plain")],
    }
    rabbitmq.call("POST", "definitions", body=document)
    leveret.call("POST", "definitions", body=rabbitmq.call("GET", "definitions"))
    imported = leveret.call("GET", "definitions", vhost)
    assert leveret.call("GET", "queues", vhost, "ledger")["type"] == "stream"
    assert {item["destination"] for item in imported["bindings"]} == {"ledger", "plain"}
