"""Where Leveret guards more than RabbitMQ does, and that access rules survive a crash."""

import asyncio
import select
import socket
import stat

import aio_pika
import pytest

from leveret.broker.access.backend import Credentials
from leveret.broker.access.logins import LoginRefused, is_loopback
from leveret.broker.config.configuration import Configuration, Flags
from leveret.broker.core.settings import Address, Origin, Settings
from leveret.broker.runtime.listeners import short_path
from leveret.broker.runtime.service import Service
from tests.support.amqp import (
    Inbox,
    channel_error,
    connection_error,
    drain,
    publish,
    wait_for_close,
)
from tests.support.daemon import Daemon
from tests.support.definitions import PASSWORDS, bakery, contained
from tests.support.operator import Operator, own_vhost
from tests.support.raw import RawClient


@pytest.fixture(scope="module")
def managed(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("access"), "--log-level", "debug") as daemon:
        yield daemon


@pytest.fixture
def operator(managed, unique):
    with own_vhost(managed, unique("v")) as operator:
        channel = operator.channel()
        channel.queue_declare("q")
        channel.queue_bind("q", "amq.topic", "#")
        yield operator


@pytest.mark.parametrize("revoke", [Operator.permit, Operator.permit_topics])
def test_revoking_stops_a_publisher_whose_route_is_remembered(operator, unique, revoke):
    channel = operator.channel(user := operator.add_user(unique()))
    publish(channel, "k", b"1", b"2", exchange="amq.topic")
    revoke(operator, user, write="^$")
    with channel_error(403, "write access to ..."):
        publish(channel, "k", b"3", exchange="amq.topic")
    assert drain(operator.channel(), "q") == [b"1", b"2"]


def test_revoking_read_ends_a_consumer_and_returns_its_messages(operator, unique):
    inbox = Inbox(operator.channel(user := operator.add_user(unique())), "q")
    publish(operator.channel(), "q", b"held")
    inbox.wait_for(1)
    operator.permit(user, read="^$")
    publish(operator.channel(), "q", b"new")
    assert drain(operator.channel(), "q") == [b"held", b"new"]
    with channel_error(403, "read access to queue 'q' ..."):
        inbox.channel.queue_declare("q", passive=True)


def test_clearing_a_permission_closes_the_connection(operator, unique):
    connection = operator.connect(user := operator.add_user(unique()))
    operator.call("DELETE", "permissions", operator.vhost, user)
    with connection_error(320, f"access to vhost '{operator.vhost}' revoked for user '{user}'"):
        wait_for_close(connection)


def test_a_copied_key_needs_the_topic_permission_too(operator, unique):
    user = operator.add_user(unique())
    operator.permit_topics(user, write="^mine$")
    with channel_error(403, "write access to topic 'theirs' ..."):
        headers = {"BCC": ["theirs"]}
        publish(operator.channel(user), "mine", b"", exchange="amq.topic", headers=headers)


def test_a_users_name_is_no_pattern_in_a_topic_permission(operator):
    operator.permit_topics(operator.add_user("a.c"), write="^{username}$")
    with channel_error(403):
        publish(operator.channel("a.c"), "abc", b"", exchange="amq.topic")


def test_a_permission_is_a_pcre_pattern(operator):
    channel = operator.channel(operator.add_user("lettered", configure="^[[:alpha:]]+$"))
    channel.queue_declare("letters")
    with channel_error(403):
        channel.queue_declare("a1")


def test_failed_logins_wait_while_others_are_served(managed, operator, unique):
    user = operator.add_user(unique())
    guesses = [RawClient(f"amqp://{user}:wrong@127.0.0.1:{managed.port}") for _ in range(8)]
    for guess in guesses:
        guess.authenticate()
    publish(operator.channel(user), "q", b"served")
    assert len(select.select([guess.socket for guess in guesses], [], [], 0)[0]) < len(guesses)
    guesses[0].expect_close("connection", 403)
    for guess in guesses:
        guess.close()


async def test_the_wait_doubles_up_to_a_limit_for_each_name_and_host():
    service = Service(Settings(listeners=[]))
    await service.start()

    def delay(name, host):
        with pytest.raises(LoginRefused) as caught:
            service.node.logins.at_once(Credentials(name, b"wrong"), host)
        return caught.value.delay_seconds

    assert [delay("guest", "::1") for _ in range(8)] == [0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3, 3]
    assert delay("guest", "127.0.0.2") == delay("other", "::1") == 0.05
    await service.stop()


@pytest.mark.parametrize(
    ("host", "expected"),
    [("127.9.9.9", True), ("::ffff:127.0.0.1", True), ("192.0.2.9", False), ("unknown", False)],
)
def test_what_counts_as_loopback(host, expected):
    assert is_loopback(host) is expected


@pytest.mark.parametrize("mechanism", ["PLAIN", "ANONYMOUS"])
@pytest.mark.parametrize(
    ("environ", "text", "admitted"),
    [
        ({}, "", False),
        ({"RABBITMQ_DEFAULT_VHOST": "/"}, "default_user = guest", False),
        ({"RABBITMQ_DEFAULT_USER": "guest"}, "loopback_users.guest = true", False),
        ({"RABBITMQ_DEFAULT_USER": "guest"}, "", True),
        ({}, "loopback_users.guest = false", True),
        ({}, "loopback_users = none", True),
    ],
)
async def test_guest_is_for_loopback_until_opened(tmp_path, environ, text, admitted, mechanism):
    (tmp_path / "rabbitmq.conf").write_text(text)
    flags = Flags(config=tmp_path, port=0, management_port=0, in_memory=True)
    service = Service(Configuration(flags, environ).settings)
    await service.start()
    loop = asyncio.get_running_loop()

    def log_in(port):
        with RawClient(f"amqp://guest:guest@127.0.0.1:{port}") as client:
            client.authenticate(mechanism=mechanism)
            return client.expect("connection.tune" if admitted else "connection.close")

    afar = Origin(Address("192.0.2.9", 1), service.addresses[0])
    async with await loop.create_server(lambda: service.connect(afar), "127.0.0.1", 0) as door:
        answer = await asyncio.to_thread(log_in, door.sockets[0].getsockname()[1])
    assert admitted or "name it in RABBITMQ_DEFAULT_USER" in answer.reply_text
    async with await aio_pika.connect(host="127.0.0.1", port=service.addresses[0].port) as local:
        assert not local.is_closed
    await service.stop()


def test_anonymous_is_guest_only_while_guest_has_its_usual_password(daemon):
    with RawClient(daemon.url) as client:
        client.authenticate(mechanism="ANONYMOUS", response="")
        client.expect("connection.tune")
    Operator(daemon).call("PUT", "users", "guest", body={"password": "changed", "tags": ""})
    with RawClient(daemon.url) as client:
        client.authenticate(mechanism="ANONYMOUS", response="")
        client.expect_close("connection", 403)


def test_no_password_reaches_the_log_or_the_disk(managed, operator, unique):
    user = unique()
    operator.call("PUT", "users", user, body={"password": "right-s3cr3t", "tags": ""})
    operator.permit(user)
    operator.connect(user, "right-s3cr3t").close()
    operator.refusal(user, "wrong-s3cr3t")
    assert Operator(managed, login=f"{user}:http-s3cr3t").request("GET", "whoami")[0] == 401
    assert f"login refused: user '{user}' - invalid credentials" in managed.log
    assert "s3cr3t" not in managed.log
    assert operator.call("GET", "users", user)["password_hash"] not in managed.log
    stored = b"".join(path.read_bytes() for path in managed.data_dir.iterdir() if path.is_file())
    assert user.encode() in stored and b"s3cr3t" not in stored


@pytest.mark.parametrize("nesting", ["short", "long-" * 40])
def test_the_folder_and_its_control_socket_are_private(tmp_path, nesting):
    with Daemon(tmp_path / nesting) as daemon:
        daemon.crash_and_restart()  # It leaves its socket behind.
        for path in (daemon.data_dir, *daemon.data_dir.iterdir()):
            assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path
        control = daemon.data_dir / "control.sock"
        with socket.socket(socket.AF_UNIX) as client, short_path(control) as name:
            client.connect(name)
            client.sendall(b"GET /api/vhosts HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert client.recv(100).startswith(b"HTTP/1.1 200")
        assert daemon.stop() == 0 and not control.exists()


def test_all_of_it_survives_a_crash(daemon):
    document = bakery()
    vhost = document["vhosts"][0]["name"]
    with Operator(daemon, vhost) as operator:
        operator.call("POST", "definitions", body=document)
        operator.call("DELETE", "users", operator.add_user("gone"))
        operator.set_policy("gone", ".", {"max-length": 0}, priority=9)
        operator.call("DELETE", "policies", vhost, "gone")
        operator.set_policy("short", "^loaves$", {"max-length": 1}, 9, kind="operator-policies")
        before = operator.call("GET", "definitions")
        daemon.crash_and_restart()
        after = operator.call("GET", "definitions")
        assert contained(document, after) == contained(document, before)
        assert "ACCESS_REFUSED" in operator.refusal("gone")
        channel = operator.channel("till", PASSWORDS["till"])
        publish(channel, "loaf.rye", b"1", b"2", exchange="sales")
        assert drain(channel, "loaves") == [b"2"]
        with channel_error(403, "write access to topic 'cake' ..."):
            publish(channel, "cake", b"", exchange="sales")


def test_a_policy_on_a_built_in_exchange_survives_a_crash(daemon):
    with Operator(daemon) as operator:
        operator.set_policy("catch", "^amq.direct$", {"alternate-exchange": "amq.fanout"})
        daemon.crash_and_restart()
        channel = operator.channel()
        channel.queue_declare("q")
        channel.queue_bind("q", "amq.fanout")
        publish(channel, "unbound", b"caught", exchange="amq.direct")
        assert drain(channel, "q") == [b"caught"]
