"""A database that is full, silent, half gone or crowded is reported, and then ridden out."""

import itertools
import shutil

import pytest

from tests.cluster.conftest import (
    assert_reported,
    await_confirm,
    await_health,
    database_of,
    publisher,
    put,
    take,
    through,
)
from tests.support.cluster import Cluster
from tests.support.disks import small_disk
from tests.support.network import Network
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import PASSWORD, Postgres
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(180)


def epoch(postgres, cluster):
    return postgres.primary.query("select epoch from leveret_clusters", database_of(cluster))[0][0]


def test_a_full_database_blocks_publishers_until_consumers_have_made_room(each_programs, tmp_path):
    with (
        Postgres(programs=each_programs) as postgres,
        small_disk(postgres.primary.folder.with_name("small"), 48) as disk,
    ):
        shutil.chown(disk, "postgres")
        postgres.primary.query(f"create tablespace small location '{disk}'")
        with Cluster(tmp_path, postgres.new_database("tablespace small")) as cluster:
            a, b = cluster.start("ab", config="segment_size = 4MiB\n")
            reserve = "select pg_relation_size(to_regclass('leveret_reserve_1')) = 8 << 20"
            wait_until(lambda: postgres.primary.query(reserve, database_of(cluster))[0][0])
            with publisher(b) as client, b.client(60) as consumer:
                for sent in itertools.count(1):
                    client.publish("q", b"%8d" % sent * 8000, delivery_mode=2)
                    if client.receive().name == "connection.blocked":
                        break
                assert_reported(a, "database_full", "out of disk space")
                for number in range(1, sent - 5):
                    assert consumer.get("q").body[:8] == b"%8d" % number
                await_confirm(client)
            await_health(a)
            put(b, "q", b"last")
            assert epoch(postgres, cluster) == 1
            a.kill()
            assert [int(body[:8]) for body in take(b, "q")[:-1]] == [*range(sent - 5, sent + 1)]


def test_a_commit_that_is_always_late_is_given_more_time(cluster, postgres):
    [a] = cluster.start("a")
    with publisher(a) as client:
        tail = "select shelf from leveret_shelves where name is not null and size is null"
        [(slot,)] = postgres.primary.query(tail, database_of(cluster))
        postgres.primary.query(
            f"""create function dawdle() returns trigger language plpgsql
            as 'begin perform pg_sleep(4); return new; end';
            create trigger dawdle before insert on leveret_shelf_1_{slot} for each row
            when (length(new.data) > 5000) execute function dawdle()""",
            database_of(cluster),
        )
        client.publish("q", bytes(5000), delivery_mode=2)
        assert "too slow" in client.expect("connection.blocked").reason
        await_confirm(client)
    assert "is too slow" in a.log and a.terms() == 1


def test_a_proxy_that_stops_forwarding_is_left_for_new_connections(postgres, tmp_path):
    with (
        Proxy(postgres.primary.port) as proxy,
        Cluster(tmp_path, through(postgres.new_database(), proxy.port)) as cluster,
    ):
        a, b = cluster.start("ab")
        with publisher(b) as client:
            # The session has then written the batch, and holds its locks until it hears more.
            once = iter([True])
            proxy.stalls_at = lambda data: b"stalls one" in data and next(once, False)
            client.publish("q", b"stalls one", delivery_mode=2)
            await_confirm(client)
        assert "does not answer" in a.log
        proxy.stall_old()
        wait_until(lambda: "in step with the database again" in b.log, 40)
        await_health(b)
        put(b, "q", b"after all stalled")
        assert take(b, "q") == [b"stalls one", b"after all stalled"]


def test_a_commit_that_stalls_on_its_way_to_a_pooler_is_ended(postgres, tmp_path):
    with (
        PgBouncer(postgres.primary) as pooler,
        Proxy(pooler.port) as proxy,
        Cluster(tmp_path, through(postgres.new_database(), proxy.port)) as cluster,
    ):
        [a] = cluster.start("a")
        with publisher(a) as client:
            once = iter([True])
            proxy.stalls_at = lambda data: b"stalls one" in data and next(once, False)
            client.publish("q", b"stalls one", delivery_mode=2)
            await_confirm(client)
        await_health(a)
        assert take(a, "q") == [b"stalls one"]


def test_a_leader_whose_commits_alone_do_not_get_through_gives_way(postgres, tmp_path):
    with (
        Proxy(postgres.primary.port) as proxy,
        Cluster(tmp_path, postgres.new_database()) as cluster,
    ):
        a = cluster.node("a", "--cluster", through(cluster.url, proxy.port)).start()
        b = cluster.node("b").start()
        with publisher(b) as client:
            proxy.stalls_at = lambda data: b"never arrives" in data
            client.publish("q", b"never arrives", delivery_mode=2)
            client.expect("connection.blocked")
            assert cluster.leader(but=a) is b
        put(a, "q", b"relayed")
        assert take(b, "q") == [b"relayed"] and "node 'b' takes over" in a.log


def test_a_first_host_that_is_switched_off_does_not_hinder_a_takeover(tmp_path):
    with Network() as network, Postgres(network.host) as postgres:
        dead, address = network.add_host()
        network.add_host()  # A bridge with no port carries nothing.
        network.cut(dead)
        url = postgres.new_database().replace("@", f"@{address}:5432,")
        with Cluster(tmp_path, url) as cluster:
            a, b, c = cluster.start("abc")
            put(a, "q", b"1")
            a.kill()
            put(b, "q", b"2")
            assert take(c, "q") == [b"1", b"2"] and epoch(postgres, cluster) == 2


def test_a_takeover_needs_no_free_connection(tmp_path):
    with Postgres() as postgres, Cluster(tmp_path, postgres.new_database()) as cluster:
        a, b = cluster.start("ab", config="segment_size = 64KiB\n")
        put(a, "q", b"before")
        with postgres.primary.connect(database_of(cluster)) as owner:
            # No login succeeds any more, and each node is left with a single connection.
            owner.execute("alter role leveret connection limit 0")
            pids = (
                "select pid from pg_stat_activity where usename = 'leveret' order by backend_start"
            )
            held = wait_until(lambda: len(found := owner.execute(pids).fetchall()) == 8 and found)
            for (pid,) in held[1:-1]:
                owner.execute(f"select pg_terminate_backend({pid})")
            put(b, "q", *(bodies := [bytes(10_000)] * 30))
            a.kill()
            put(b, "q", *bodies)
            assert take(b, "q") == [b"before", *bodies, *bodies] and epoch(postgres, cluster) == 2


def test_each_new_error_is_logged_and_none_ends_a_node(tmp_path):
    with Postgres() as postgres, Cluster(tmp_path, postgres.new_database()) as cluster:
        a, b = cluster.start("ab")
        put(a, "q", b"kept")
        sessions = (
            "select pg_terminate_backend(pid) from pg_stat_activity where usename = 'leveret'"
        )
        faults = [
            ("permission denied", "revoke all on leveret_nodes from leveret"),
            ("lacks the cluster's data", "alter table leveret_clusters rename to away"),
            ("no connection to spare", f"alter role leveret connection limit 0; {sessions}"),
            ("password authentication failed", "alter role leveret password 'other'"),
        ]
        for words, statement in faults:
            postgres.primary.query(statement, database_of(cluster))
            wait_until(lambda: words in a.log and words in b.log, 30)  # noqa: B023
        assert b.log.count("permission denied") == 1
        postgres.primary.query(
            "grant all on leveret_nodes to leveret; alter table away rename to leveret_clusters;"
            f"alter role leveret connection limit -1 password '{PASSWORD}'",
            database_of(cluster),
        )
        await_health(b)
        assert take(b, "q") == [b"kept"]
        assert all(node.is_running and "empty" not in node.log for node in (a, b))


def test_a_node_that_cannot_start_to_lead_tries_again_ever_more_rarely(cluster, postgres):
    a, b = cluster.start("ab")
    put(a, "q", b"kept")
    postgres.primary.query("revoke update on leveret_shelves from leveret", database_of(cluster))
    a.kill()
    wait_until(lambda: epoch(postgres, cluster) >= 7, 40)
    waited = "select extract(epoch from now() - renewed_at) > 1 from leveret_clusters"
    wait_until(lambda: postgres.primary.query(waited, database_of(cluster))[0][0])
    assert b.log.count("cannot start to lead") == 1
    postgres.primary.query("grant all on leveret_shelves to leveret", database_of(cluster))
    assert take(b, "q") == [b"kept"]
