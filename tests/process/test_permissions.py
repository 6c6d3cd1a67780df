"""Users, permissions and limits over AMQP. tests/reference runs these on RabbitMQ too."""

import pytest

from tests.support import definitions
from tests.support.amqp import channel_error, connection_error, drain, publish, wait_for_close
from tests.support.operator import own_vhost

LOGIN_REFUSED = (
    "ACCESS_REFUSED - Login was refused using authentication mechanism PLAIN. "
    "For details see the broker logfile."
)


@pytest.fixture
def operator(managed, unique):
    with own_vhost(managed, unique("v")) as operator:
        channel = operator.channel()
        channel.queue_declare("q", durable=True)
        channel.exchange_declare("x", "fanout")
        channel.queue_bind("q", "x")
        yield operator


def is_3(operator):
    """Leveret's texts are those of RabbitMQ 4.x."""
    return getattr(operator.broker, "major", 4) == 3


def refused(operator, user, right, subject):
    where = f"in vhost '{operator.vhost}' refused for user '{user}'"
    access = "access" if is_3(operator) else f"{right} access"
    return channel_error(403, f"{access} to {subject} {where}")


@pytest.mark.parametrize("algorithm", ["sha256", "sha512", "md5"])
def test_each_kind_of_hash_logs_in(operator, unique, algorithm):
    user = definitions.user(unique(), algorithm, password="naïve 鍵")
    operator.call("PUT", "users", user["name"], body=user)
    operator.permit(user["name"])
    assert operator.connect(user["name"], "naïve 鍵").is_open
    assert LOGIN_REFUSED in operator.refusal(user["name"], "naive 鍵")


def test_an_empty_hash_takes_no_password(operator, unique):
    operator.call("PUT", "users", user := unique(), body={"password_hash": "", "tags": ""})
    operator.permit(user)
    assert LOGIN_REFUSED in operator.refusal(user, "")


def test_an_unknown_user_hears_the_same_as_a_wrong_password(operator, unique):
    assert LOGIN_REFUSED in operator.refusal(unique())


def test_a_new_password_bars_the_old_and_keeps_connections(operator, unique):
    connection = operator.connect(user := operator.add_user(unique()))
    operator.call("PUT", "users", user, body={"password": "another", "tags": ""})
    assert LOGIN_REFUSED in operator.refusal(user, "secret")
    assert operator.connect(user, "another").is_open and connection.channel().is_open


def test_a_vhost_needs_a_permission_and_must_exist(operator, unique):
    user = operator.add_user(unique())
    assert f"access to vhost '/' refused for user '{user}'" in operator.refusal(user, vhost="/")
    assert "NOT_ALLOWED - vhost absent not found" in operator.refusal(user, vhost="absent")


def dead_lettering(channel):
    channel.queue_declare("new", durable=True, arguments={"x-dead-letter-exchange": "x"})


def alternating(channel):
    channel.exchange_declare("new", arguments={"alternate-exchange": "x"})


@pytest.mark.parametrize(
    ("right", "subject", "action"),
    [
        ("configure", "queue 'q'", lambda c: c.queue_declare("q", durable=True)),
        ("configure", "queue 'q'", lambda c: c.queue_delete("q")),
        ("configure", "exchange 'x'", lambda c: c.exchange_declare("x", "fanout")),
        ("configure", "exchange 'x'", lambda c: c.exchange_delete("x")),
        ("write", "exchange 'x'", lambda c: publish(c, "", b"", exchange="x")),
        ("write", "exchange 'amq.default'", lambda c: publish(c, "q", b"")),
        ("write", "queue 'q'", lambda c: c.queue_bind("q", "x")),
        ("write", "queue 'q'", lambda c: c.queue_unbind("q", "x")),
        ("write", "exchange 'x'", lambda c: c.exchange_bind("x", "amq.direct")),
        ("write", "exchange 'x'", dead_lettering),
        ("write", "exchange 'x'", alternating),
        ("read", "exchange 'x'", lambda c: c.queue_bind("q", "x")),
        ("read", "exchange 'amq.direct'", lambda c: c.exchange_bind("x", "amq.direct")),
        ("read", "queue 'q'", lambda c: c.basic_get("q")),
        ("read", "queue 'q'", lambda c: c.basic_consume("q", print)),
        ("read", "queue 'q'", lambda c: c.queue_purge("q")),
        ("read", "queue 'new'", dead_lettering),
        ("read", "exchange 'new'", alternating),
    ],
)
def test_each_operation_needs_its_right(operator, unique, right, subject, action):
    user = operator.add_user(unique(), **{right: ""})
    with refused(operator, user, right, subject):
        action(operator.channel(user))
    operator.permit(user)
    action(operator.channel(user))


def test_a_pattern_matches_anywhere_unless_anchored(operator, unique):
    channel = operator.channel(user := operator.add_user(unique(), configure="mid|^start"))
    channel.queue_declare("in-mid-name", durable=True)
    with refused(operator, user, "configure", "queue 'restart'"):
        channel.queue_declare("restart", durable=True)


def test_a_passive_declare_needs_no_right(operator, unique):
    channel = operator.channel(operator.add_user(unique(), "", "", ""))
    assert channel.queue_declare("q", passive=True).method.queue == "q"


def test_topic_permissions_check_keys_and_fill_in_the_user(operator, unique):
    user = operator.add_user(unique())
    operator.permit_topics(user, write=r"^{username}\.", read=r"^{username}\.")
    channel = operator.channel(user)
    channel.queue_bind("q", "amq.topic", f"{user}.#")
    publish(channel, f"{user}.a", b"mine", exchange="amq.topic")
    assert drain(channel, "q") == [b"mine"]
    with refused(operator, user, "write", "topic 'other.a' in exchange 'amq.topic'"):
        publish(channel, "other.a", b"", exchange="amq.topic")
    with refused(operator, user, "read", "topic '#' in exchange 'amq.topic'"):
        operator.channel(user).queue_bind("q", "amq.topic", "#")


def test_vhost_limits(operator):
    operator.call("PUT", "vhost-limits", operator.vhost, "max-queues", body={"value": 1})
    channel = operator.channel()
    channel.queue_declare("q", durable=True)
    limit = f"queue limit in vhost '{operator.vhost}' (1) is reached"
    with channel_error(406, f"cannot declare queue 'more': {limit}"):
        channel.queue_declare("more", durable=True)
    operator.call("PUT", "vhost-limits", operator.vhost, "max-connections", body={"value": 0})
    assert "refused for user 'guest': connection limit (0) is reached" in operator.refusal()
    operator.call("PUT", "vhost-limits", operator.vhost, "max-connections", body={"value": -1})
    assert operator.connect().is_open


def test_user_limits(operator, unique):
    user = operator.add_user(unique())
    for limit in ("max-connections", "max-channels"):
        operator.call("PUT", "user-limits", user, limit, body={"value": 1})
    connection = operator.connect(user)
    connection.channel()
    reached = f"connection refused for user '{user}': user connection limit (1) is reached"
    assert reached in operator.refusal(user)
    # RabbitMQ 4.2 goes on with its node's name in place of the user's.
    with connection_error(530, "number of channels opened for user '..."):
        connection.channel()


def test_deleting_a_user_closes_its_connections(operator, unique):
    connection = operator.connect(user := operator.add_user(unique()))
    operator.call("DELETE", "users", user)
    with connection_error(320, f"user '{user}' is deleted"):
        wait_for_close(connection)


def test_deleting_a_vhost_closes_its_connections(operator):
    connection = operator.connect()
    operator.call("DELETE", "vhosts", operator.vhost)
    with connection_error(320):
        wait_for_close(connection)


@pytest.mark.parametrize(
    "body, status, stays",
    [
        ({"tags": ""}, 204, False),
        ({"tags": "", "hashing_algorithm": "rabbit_password_hashing_sha512"}, 204, False),
        ({"tags": "", "password": ""}, 204, False),
        ({"tags": "", "password_hash": ""}, 204, False),
        ({}, 400, True),
    ],
)
def test_putting_a_user_with_no_password_removes_the_old_one(operator, unique, body, status, stays):
    name = operator.add_user(unique())
    assert operator.request("PUT", "users", name, body=body)[0] == status
    if stays:
        operator.connect(name)
    else:
        for password in ("secret", ""):
            assert LOGIN_REFUSED in operator.refusal(name, password)


def test_putting_a_user_adds_to_the_limits(operator, unique):
    name = operator.add_user(unique())
    operator.call("PUT", "user-limits", name, "max-channels", body={"value": 5})
    body = {"tags": "", "password": "secret", "limits": {"max-connections": 3}}
    operator.call("PUT", "users", name, body=body)
    assert operator.call("GET", "users", name)["limits"] == {
        "max-channels": 5,
        "max-connections": 3,
    }
