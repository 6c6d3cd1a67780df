"""TLS for AMQP and HTTP, client certificates and EXTERNAL."""

import http.client
import os
import socket
import ssl
from datetime import datetime
from pathlib import Path

import pika
import pytest

from leveret.broker.core.settings import Settings, Tls
from leveret.broker.runtime.listeners import ListenError
from leveret.broker.runtime.tls import certificate_name, make_context
from tests.support.amqp import Inbox, connection_error, publish, temporary_queue, wait_for_close
from tests.support.certificates import Authority, openssl
from tests.support.daemon import Daemon
from tests.support.operator import Operator
from tests.support.waiting import wait_until

SUBJECT = "/C=DE/L=Köln/O=Bread, Inc./CN=till"
DISTINGUISHED_NAME = r"CN=till,O=Bread\, Inc.,L=K\C3\B6ln,C=DE"


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    authority = Authority(tmp_path_factory.mktemp("authority"))
    authority.issue("server", "/CN=localhost", "IP:127.0.0.1")
    authority.issue("till", SUBJECT, "DNS:one.test,email:till@bakery.test,DNS:two.test")
    authority.issue("nobody", "/CN=nobody", "DNS:nobody.test")
    return authority


def configured(authority, more):
    files = {"certfile": "server.pem", "keyfile": "server.key", "cacertfile": "ca.pem"}
    lines = [
        f"{group}.{key} = {authority.folder / name}\n"
        for group in ("ssl_options", "management.ssl")
        for key, name in files.items()
    ]
    return "".join(lines) + "listeners.ssl.default = 0\nmanagement.ssl.port = 0\n" + more


@pytest.fixture(scope="module")
def strict(tmp_path_factory, authority):
    more = """
        ssl_options.verify = verify_peer
        ssl_options.versions.1 = tlsv1.3
        management.ssl.verify = verify_peer
        auth_mechanisms.1 = EXTERNAL
        auth_mechanisms.2 = PLAIN
    """
    with Daemon(tmp_path_factory.mktemp("strict"), config=configured(authority, more)) as daemon:
        Operator(daemon).add_user(DISTINGUISHED_NAME)
        yield daemon


@pytest.fixture(scope="module")
def lenient(tmp_path_factory, authority):
    more = """
        ssl_options.verify = verify_peer
        ssl_options.fail_if_no_peer_cert = false
        ssl_cert_login_from = common_name
        ssl_handshake_timeout = 700
        handshake_timeout = 700
        auth_mechanisms.1 = EXTERNAL
        auth_mechanisms.2 = PLAIN
    """
    with Daemon(tmp_path_factory.mktemp("lenient"), config=configured(authority, more)) as daemon:
        Operator(daemon).add_user("till")
        yield daemon


def dial(daemon, context, external=False):
    options = {"credentials": pika.credentials.ExternalCredentials()} if external else {}
    return pika.BlockingConnection(
        pika.ConnectionParameters(
            "127.0.0.1",
            daemon.port_of("TLS (SSL)"),
            ssl_options=pika.SSLOptions(context),
            **options,
        )
    )


def whoami(daemon, context):
    port = daemon.port_of("management TLS")
    client = http.client.HTTPSConnection("127.0.0.1", port, context=context, timeout=15)
    try:
        client.request("GET", "/api/whoami", headers={"Authorization": "Basic Z3Vlc3Q6Z3Vlc3Q="})
        return client.getresponse().status
    finally:
        client.close()


def test_small_and_large_messages_pass_through_tls(lenient, authority):
    bodies = [b"", b"small", *(os.urandom(3_000_000) for _ in range(3))]
    with dial(lenient, authority.client_context()) as connection:
        channel = connection.channel()
        inbox = Inbox(channel, queue := temporary_queue(channel), auto_ack=True)
        publish(channel, queue, *bodies)
        assert inbox.wait_for(len(bodies)) == bodies


def test_external_logs_in_by_distinguished_or_common_name(strict, lenient, authority):
    for daemon, user in ((strict, DISTINGUISHED_NAME), (lenient, "till")):
        with dial(daemon, authority.client_context("till"), external=True):
            assert f"user '{user}' opened vhost '/'" in daemon.log


def test_external_needs_a_certificate_that_names_a_user(lenient, authority):
    with pytest.raises(pika.exceptions.ProbableAuthenticationError, match="mechanism EXTERNAL"):
        dial(lenient, authority.client_context("nobody"), external=True)
    with pytest.raises(pika.exceptions.AuthenticationError, match="EXTERNAL"):
        dial(lenient, authority.client_context(), external=True)


def test_a_certificate_from_another_authority_is_refused(lenient, authority, tmp_path):
    stranger = Authority(tmp_path)
    stranger.issue("till", SUBJECT, "DNS:one.test")
    with pytest.raises((pika.exceptions.AMQPConnectionError, OSError)):
        dial(lenient, authority.client_context("till", stranger), external=True)
    wait_until(lambda: "TLS handshake failed: [SSL: CERTIFICATE_VERIFY_FAILED]" in lenient.log)


def test_verify_peer_requires_a_certificate_unless_told_not_to(strict, authority):
    with pytest.raises((pika.exceptions.AMQPConnectionError, OSError)):
        dial(strict, authority.client_context())
    wait_until(lambda: "PEER_DID_NOT_RETURN_A_CERTIFICATE" in strict.log)


def test_only_the_listed_versions_are_offered(strict, lenient, authority):
    context = authority.client_context("till")
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    dial(lenient, context).close()
    with pytest.raises((pika.exceptions.AMQPConnectionError, OSError)):
        dial(strict, context)


def test_https(strict, lenient, authority):
    assert whoami(lenient, authority.client_context()) == 200
    assert whoami(strict, authority.client_context("till")) == 200
    with pytest.raises(OSError):
        whoami(strict, authority.client_context())


@pytest.mark.parametrize("listener", ["TLS (SSL)", "management TLS"])
@pytest.mark.parametrize("shakes_hands", [False, True])
def test_a_silent_client_is_dropped(lenient, authority, listener, shakes_hands):
    client = socket.create_connection(("127.0.0.1", lenient.port_of(listener)), timeout=4)
    if shakes_hands:
        client = authority.client_context().wrap_socket(client, server_hostname="127.0.0.1")
    with client:
        assert client.recv(1) == b""


def test_plain_amqp_on_the_tls_port_is_logged(strict):
    with socket.create_connection(("127.0.0.1", strict.port_of("TLS (SSL)"))) as client:
        client.sendall(b"AMQP\x00\x00\x09\x01")
        name = f"closed connection 127.0.0.1:{client.getsockname()[1]} "
        wait_until(lambda: name in strict.log)


def test_stopping_closes_tls_clients_and_unfinished_handshakes(tmp_path, authority):
    with Daemon(tmp_path, config=configured(authority, "ssl_handshake_timeout = 99000")) as daemon:
        silent = socket.create_connection(("127.0.0.1", daemon.port_of("TLS (SSL)")))
        connection = dial(daemon, authority.client_context())
        daemon.process.terminate()
        with silent, connection_error(320):
            wait_for_close(connection)
        assert daemon.process.wait(15) == 0


@pytest.mark.parametrize(
    ("kind", "index", "name"),
    [("dns", 0, "a"), ("dns", 1, "c"), ("email", 0, "b"), ("uri", 0, None)],
)
def test_a_name_from_the_alternative_names(kind, index, name):
    class Transport:
        def get_extra_info(self, _):
            return {"subject": (), "subjectAltName": (("DNS", "a"), ("email", "b"), ("DNS", "c"))}

    settings = Settings(
        certificate_login_from="subject_alternative_name",
        certificate_san_type=kind,
        certificate_san_index=index,
    )
    assert certificate_name(settings, Transport()) == name


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"keyfile": "absent.key"}, "cannot read TLS file absent.key: No such file"),
        ({"keyfile": "till.key"}, "they are not a pair"),
        ({"keyfile": "locked.key"}, "the password is wrong"),
        ({"cacertfile": "ca.key"}, "ca.key holds no PEM certificate"),
        ({"ciphers": ("ROT13",)}, "none of the ciphers ROT13"),
        ({"ciphers": ("TLS_AES_256_GCM_SHA384",)}, "all of TLS 1.3's ciphers or none"),
    ],
)
def test_a_mistake_is_named(authority, monkeypatch, change, complaint):
    monkeypatch.chdir(authority.folder)
    openssl("pkey", "-in", "server.key", "-out", "locked.key", "-aes128", "-passout", "pass:open")
    good = {"certfile": Path("server.pem"), "keyfile": Path("locked.key"), "password": "open"}
    assert make_context(Tls(**good)).minimum_version == ssl.TLSVersion.TLSv1_2
    wrong = {key: Path(value) if key.endswith("file") else value for key, value in change.items()}
    with pytest.raises(ListenError, match=complaint):
        make_context(Tls(**good | wrong | ({"password": ""} if "keyfile" in change else {})))


def test_listed_ciphers_are_the_only_ones(authority):
    cipher = "ECDHE-ECDSA-AES256-GCM-SHA384"
    files = (authority.folder / "server.pem", authority.folder / "server.key")
    context = make_context(Tls(*files, ciphers=(cipher,)))
    assert [c["name"] for c in context.get_ciphers() if c["protocol"] != "TLSv1.3"] == [cipher]
    assert context.maximum_version == ssl.TLSVersion.TLSv1_2


def test_a_connection_shows_its_cipher_and_its_clients_certificate(strict, authority):
    with dial(strict, authority.client_context("till"), external=True):
        [row] = [c for c in Operator(strict).call("GET", "connections") if c["ssl"]]
    assert (row["peer_cert_subject"], row["peer_cert_issuer"]) == (
        DISTINGUISHED_NAME,
        f"CN={authority.folder.name}",
    )
    assert (row["ssl_key_exchange"], row["ssl_hash"]) == ("any", row["ssl_cipher"][-6:].lower())
    start, end = map(datetime.fromisoformat, row["peer_cert_validity"].split(" - "))
    assert (end - start).days == 2
