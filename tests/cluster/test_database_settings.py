"""What a database's owner may have set up: roles' limits, encodings, statistics, TLS, a pooler."""

import shutil
import socket

import psycopg
import pytest

from leveret.broker.cluster.own_address import reachable_host
from tests.cluster.conftest import (
    MIB,
    assert_reported,
    await_commits,
    await_confirm,
    await_health,
    database_of,
    publisher,
    put,
    take,
    through,
)
from tests.support.certificates import Authority
from tests.support.cluster import Cluster
from tests.support.network import Network
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import AS_OWNER, PASSWORD, Postgres
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(180)


def set_for_role(postgres, cluster, **settings):
    for name, value in settings.items():
        where = f"in database {database_of(cluster)}"
        postgres.primary.query(f"alter role leveret {where} set {name} = '{value}'")


def test_locked_tables_are_reported_and_waited_for_whatever_the_role_s_lock_timeout(
    each_postgres, tmp_path
):
    with Cluster(tmp_path, each_postgres.new_database()) as cluster:
        set_for_role(each_postgres, cluster, lock_timeout="100ms")
        a, b = cluster.start("ab")
        with publisher(b) as client, each_postgres.primary.connect(database_of(cluster)) as owner:
            owner.execute("begin; lock table leveret_clusters")
            client.publish("q", b"1", delivery_mode=2)
            assert "database" in client.expect("connection.blocked").reason
            assert_reported(a, "database_locked", "is locked")
            wait_until(lambda: "is locked" in b.log)
            owner.execute("commit")
            await_confirm(client)
        await_health(b)
        assert take(b, "q") == [b"1"]
        assert all(node.is_running and "empty" not in node.log for node in (a, b))


def test_a_large_message_passes_a_role_s_timeouts_in_a_database_in_sql_ascii(
    each_postgres, tmp_path
):
    url = each_postgres.new_database("template template0 encoding 'SQL_ASCII' locale 'C'")
    with Cluster(tmp_path, url) as cluster:
        set_for_role(
            each_postgres,
            cluster,
            statement_timeout="150ms",
            idle_session_timeout="500ms",
            default_transaction_isolation="serializable",
            bytea_output="escape",
        )
        a, b = cluster.start("ab", "--cluster-name", "größe")
        put(a, "q", body := bytes(range(256)) * (MIB // 4))
        a.kill()
        assert take(b, "q") == [body]
        assert "timeout" not in a.log


def test_a_cancelled_wait_for_the_standby_confirms_nothing_whatever_the_role_hides(
    each_programs, tmp_path
):
    with (
        Postgres(standby=True, programs=each_programs) as postgres,
        Cluster(tmp_path, postgres.new_database()) as cluster,
    ):
        set_for_role(postgres, cluster, synchronous_commit="off", client_min_messages="error")
        [a] = cluster.start("a")
        with publisher(a) as client:
            postgres.other.stop()
            client.publish("q", b"1", delivery_mode=2)
            cancel = """select pg_cancel_backend(pid) from pg_stat_activity
                where wait_event = 'SyncRep' and query like '%with fence%'"""
            for _ in range(3):  # It tries again each time.
                wait_until(lambda: postgres.primary.query(cancel))
            client.expect("connection.blocked")
            assert_reported(a, "database_unreplicated", "waits for its synchronous standby")
            client.call("basic.qos")  # It fails if an ack has come.
            # A call that is given up must not leave its session waiting.
            sessions = "select count(*) from pg_stat_activity where usename = 'leveret'"
            assert postgres.primary.query(sessions)[0][0] <= 4
            postgres.other.start()
            await_confirm(client)


def test_statistics_of_a_small_table_do_not_make_appends_scan_it(each_postgres, tmp_path):
    with Cluster(tmp_path, each_postgres.new_database()) as cluster:
        name = database_of(cluster)
        a, b = cluster.start("ab")
        put(a, "q", b"first")
        each_postgres.primary.query("analyze", name)
        put(a, "q", *[b"x"] * 1000)
        assert b.stop() == a.stop() == 0
        sessions = f"select pid from pg_stat_activity where datname = '{name}'"
        wait_until(lambda: not each_postgres.primary.query(sessions))  # They report as they end.
        counts = """select sum(n_tup_ins), sum(seq_tup_read + idx_tup_fetch)
            from pg_stat_user_tables where relname like 'leveret\\_shelf\\_%'"""
        [(written, read)] = each_postgres.primary.query(counts, name)
        assert written > 1000 and read < 20 * written


def test_fsync_off_is_refused_unless_allowed_and_stops_a_cluster_that_runs(tmp_path):
    with Postgres() as postgres, Cluster(tmp_path, postgres.new_database()) as cluster:
        [a] = cluster.start("a")
        postgres.primary.configure("fsync = off")
        postgres.primary.query("select pg_reload_conf()")
        assert_reported(a, "database_unsafe", "has fsync off")
        assert "cluster.allow_fsync_off" in cluster.node("b").refusal()
        allowed = {"LEVERET_CLUSTER_ALLOW_FSYNC_OFF": "true"}
        put(cluster.node("c", "--cluster-name", "tests", env=allowed).start(), "q", b"1")
        postgres.primary.configure("fsync = on")
        postgres.primary.query("select pg_reload_conf()")
        await_health(a)


def test_pgbouncer_carries_many_segments_and_a_promotion(each_programs, tmp_path):
    with (
        Postgres(standby=True, programs=each_programs) as postgres,
        PgBouncer(postgres.other) as standby_s,
        PgBouncer(postgres.primary) as primary_s,
    ):
        url = through(postgres.new_database(), standby_s.port, primary_s.port)
        with Cluster(tmp_path, url) as cluster:
            a, b = cluster.start("ab", config="segment_size = 64KiB\n")
            put(b, "q", *(bodies := [b"%4d" % number * 2500 for number in range(100)]))
            assert "cannot be reached" not in a.log and "already" not in primary_s.log
            # Newer PgBouncers track named statements, and hang up at one that comes twice.
            with psycopg.connect(through(url, primary_s.port), autocommit=True) as pooled:
                for _ in range(4):
                    assert not pooled.execute("select name from pg_prepared_statements").fetchall()
            assert "login attempt" in standby_s.log  # So it knows its server as a standby.
            postgres.promote()
            await_commits(b)
            cluster.await_standbys(1)
            with publisher(b) as client:
                client.publish("q", b"after", delivery_mode=2)
                await_confirm(client)
            assert take(b, "q") == [*bodies, b"after"]


@pytest.mark.parametrize("query", ["", "?sslmode=require"])
def test_tls_to_the_database_is_used_where_the_home_folder_is_hidden(tmp_path, query):
    """As under the systemd unit's ProtectHome and CapabilityBoundingSet."""
    with Postgres() as postgres, Cluster(tmp_path, postgres.new_database() + query) as cluster:
        Authority(tmp_path).issue("server", "/CN=localhost", "IP:127.0.0.1")
        for source, name in (("server.pem", "server.crt"), ("server.key", "server.key")):
            shutil.chown(
                shutil.copy(tmp_path / source, postgres.primary.folder / name), AS_OWNER["user"]
            )
        postgres.primary.configure("ssl = on")
        postgres.primary.stop()
        postgres.primary.start()
        (tmp_path / "home").mkdir(mode=0)
        node = cluster.node("a", env={"HOME": str(tmp_path / "home")})
        node.launcher = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
        node.start()
        secured = "select distinct ssl from pg_stat_ssl join pg_stat_activity using (pid)"
        assert postgres.primary.query(f"{secured} where usename = 'leveret'") == [(True,)]


def test_a_node_whose_database_is_on_a_unix_socket_can_be_reached_from_elsewhere(tmp_path):
    with Network() as network, Postgres() as postgres:
        name, server = postgres.new_database().rpartition("/")[2], postgres.primary
        url = f"postgresql://leveret:{PASSWORD}@/{name}?host={server.folder.parent}&port={server.port}"
        with Cluster(tmp_path, url, network) as cluster:
            a, b = cluster.start("ab")
            put(b, "q", b"1")
            assert f"cluster listener on {a.host}:" in a.log


@pytest.mark.parametrize(
    ("towards_database", "listening", "own_name", "expected"),
    [
        ("10.0.0.1", ["10.0.0.2"], "10.0.0.3", "10.0.0.1"),
        ("127.0.0.1", ["0.0.0.0", "::"], "10.0.0.3", "10.0.0.3"),
        (None, ["0.0.0.0"], "127.0.1.1", "127.0.0.1"),
        (None, ["127.0.0.1"], "10.0.0.3", "127.0.0.1"),
    ],
)
def test_the_address_that_a_node_gives_out(
    monkeypatch, towards_database, listening, own_name, expected
):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [((own_name, 0),)])
    assert reachable_host(towards_database, listening) == expected
