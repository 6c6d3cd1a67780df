"""`ssl_options.depth` counts the authorities between a client's certificate and the root."""

import socket
import ssl

import pytest

from tests.support.certificates import Authority
from tests.support.daemon import Daemon
from tests.support.waiting import wait_until


def is_greeted(port, context, version):
    """Twice, the second time offering to resume the first session."""
    context.maximum_version = version
    session, greeted = None, []
    for _ in range(2):
        with socket.create_connection(("127.0.0.1", port), timeout=10) as plain:
            try:
                with context.wrap_socket(
                    plain, server_hostname="localhost", session=session
                ) as tls:
                    session = tls.session
                    tls.sendall(b"AMQP\x00\x00\x09\x01")
                    greeted.append(bool(tls.recv(1)))
                    session = tls.session
            except (ssl.SSLError, ConnectionError):
                greeted.append(False)
    assert greeted[0] == greeted[1]
    return greeted[0]


@pytest.mark.parametrize("depth", [0, 1])
def test_a_longer_chain_is_refused(tmp_path, depth):
    root = Authority(tmp_path)
    root.issue("server", "/CN=localhost", "DNS:localhost")
    root.issue("near", "/CN=near", "DNS:near")
    middle = root.issue_through_an_intermediate("far", "DNS:far")
    config = f"""
        listeners.ssl.default = 127.0.0.1:0
        ssl_options.cacertfile = ca.pem
        ssl_options.certfile = server.pem
        ssl_options.keyfile = server.key
        ssl_options.verify = verify_peer
        ssl_options.depth = {depth}
    """
    with Daemon(tmp_path, config=config) as daemon:
        port = daemon.port_of("TLS (SSL)")
        for version in (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3):
            assert is_greeted(port, root.client_context("near"), version)
            assert is_greeted(port, root.client_context("far", middle), version) == (depth == 1)
        if not depth:
            wait_until(lambda: "chain is deeper than 0" in daemon.log)
