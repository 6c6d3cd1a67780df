"""A client may connect to any node."""

import asyncio
import json
import re

import pika
import pytest
import requests

from leveret.broker.cluster import relay
from tests.cli.conftest import leveret
from tests.cluster.conftest import put, take
from tests.support.certificates import Authority
from tests.support.cluster import Cluster
from tests.support.network import Network
from tests.support.postgres import Postgres
from tests.support.raw import RawClient
from tests.support.waiting import wait_until


def test_the_client_s_own_address_is_listed_and_logged(cluster):
    a, b = cluster.start("ab")
    with b.client() as client:
        port = client.socket.getsockname()[1]
        name = f"127.0.0.1:{port} -> 127.0.0.1:{b.port}"
        assert name in [each["name"] for each in b.api("connections").json()]
    assert name in a.log


def test_guest_is_kept_to_loopback_through_a_standby_on_the_leader_s_machine(tmp_path):
    with Network() as network, Postgres() as postgres:
        network.add_host()  # A bridge with no port carries nothing.
        with Cluster(tmp_path, postgres.new_database()) as cluster:
            a, b = cluster.start("ab", "--bind", "0.0.0.0")
            b.client().close()
            with RawClient(f"amqp://guest:guest@{network.host}:{b.port}/") as client:
                client.authenticate()
                client.expect_close("connection", 403)
            url = f"http://{network.host}:{b.management_port}/api/overview"
            assert requests.get(url, auth=("guest", "guest"), timeout=15).status_code == 401
            assert f"HTTP login from {network.host} refused" in a.log


def test_tls_runs_through_to_the_leader(cluster, tmp_path):
    authority = Authority(tmp_path)
    authority.issue("server", "/CN=localhost", "IP:127.0.0.1")
    authority.issue("till", "/CN=till", "DNS:till.test")
    files = {"certfile": "server.pem", "keyfile": "server.key", "cacertfile": "ca.pem"}
    config = "".join(f"ssl_options.{key} = {tmp_path / name}\n" for key, name in files.items())
    config += "listeners.ssl.default = 0\nssl_options.verify = verify_peer\n"
    config += "auth_mechanisms.1 = EXTERNAL\nssl_cert_login_from = common_name\n"
    a, b = cluster.start("ab", config=config)
    a.api("users/till", "PUT", json={"password_hash": "", "tags": ""})
    a.api("permissions/%2F/till", "PUT", json={"configure": ".*", "write": ".*", "read": ".*"})
    parameters = pika.ConnectionParameters(
        "127.0.0.1",
        b.port_of("TLS (SSL)"),
        credentials=pika.credentials.ExternalCredentials(),
        ssl_options=pika.SSLOptions(authority.client_context("till")),
    )
    with pika.BlockingConnection(parameters):
        [connection] = a.api("connections").json()
    assert (connection["user"], connection["ssl"]) == ("till", True)


def test_nobody_can_pose_as_a_relay(cluster):
    [a] = cluster.start("a")
    address = re.search(r"cluster listener on (\S+)", a.log)[1]
    local = ["127.0.0.1", 1]
    request = {"kind": "control", "tls": False, "peer": local, "local": local, "standby": "b"}
    with pytest.raises(ConnectionError):
        asyncio.run(relay.dial(address, bytes(32), request))
    wait_until(lambda: "it is no node of this cluster" in a.log)


def test_large_messages_pass_in_both_directions(cluster):
    _, b = cluster.start("ab")
    put(b, "q", *(bodies := [bytes([number]) * (20 << 20) for number in range(2)]))
    assert take(b, "q") == bodies


def test_what_is_meant_for_a_standby_s_process_is_not_done_to_the_leader_s(cluster):
    a, b = cluster.start("ab")
    ctl = ("ctl", "--data-dir", b.data_dir)
    assert leveret(*ctl, "add_vhost", "shop").status == 0
    assert "the control socket of node 'b'" in a.log
    assert leveret(*ctl, "ping").status == leveret(*ctl, "reload").status == 0
    assert "reloaded" in b.log and "reloaded" not in a.log
    assert leveret(*ctl, "set_log_level", "debug").status == 0
    assert "log.default.level" in b.log and "log.default.level" not in a.log
    assert "must be one of" in leveret(*ctl, "set_log_level", "loud").err
    leveret(*ctl, "set_disk_free_limit", "1GB").assert_fails(65, "would act on the leader")
    leveret(*ctl, "stop_app").assert_fails(69, "use hand_over or stop")
    assert "would act on the leader" in json.loads(b.api("reload", "POST").text)["reason"]
    assert leveret(*ctl, "stop").status == 0
    assert b.process.wait(30) == 0 and a.leads()
    assert leveret("ctl", "--data-dir", a.data_dir, "stop").status == 0
    assert a.process.wait(30) == 0


def test_a_backup_of_a_standby_has_all_that_was_confirmed(cluster, tmp_path):
    a, b = cluster.start("ab")
    put(a, "q", b"just now")
    assert leveret("storage", "backup", tmp_path / "c/data", "--data-dir", b.data_dir).status == 0
    assert take(cluster.node("c", "--cluster-name", "restored").start(), "q") == [b"just now"]
