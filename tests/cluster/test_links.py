"""Links run on the leader alone, and move with the lead."""

import contextlib

from tests.cluster.conftest import put
from tests.links.migrating import Migration
from tests.links.sites import Site, numbers
from tests.support.waiting import wait_until


def drain_through(site, queue, last):
    """The bodies, in the order in which each first came."""
    seen = []
    wait_until(lambda: seen.extend(site.drain(queue)) or last in seen, 40)
    return list(dict.fromkeys(seen))


def test_a_shovel_goes_on_from_the_new_leader_and_loses_nothing(cluster, daemon):
    first, second = cluster.start("ab")
    put(first, "in", *numbers(600))
    with Site(daemon, "/") as far:
        near = Site(first, "/")
        far.declare("out", "back")
        far.fill("back", numbers(600))
        near.shovel(near, far, "push", src_prefetch_count=1)
        near.shovel(far, near, "pull", src_queue="back", dest_queue="here", src_prefetch_count=1)
        wait_until(lambda: all(each["forwarded"] > 20 for each in near.shovels().values()))
        first.kill()
        assert far.ready("out") < 600
        assert cluster.leader(but=first) is second
        with Site(second, "/") as near:
            for site, queue in ((far, "out"), (near, "here")):
                assert drain_through(site, queue, b"599") == numbers(600)


def test_a_deposed_leader_sends_nothing_when_it_wakes(cluster, daemon):
    first, second = cluster.start("ab")
    put(first, "in", *numbers(2000))
    with Site(daemon, "/") as far:
        far.declare("out")
        Site(first, "/").shovel(
            Site(first, "/"), far, src_prefetch_count=1, dest_uri=far.uri(), src_uri="amqp://"
        )
        wait_until(lambda: far.ready("out") > 20)
        first.freeze()
        assert cluster.leader(but=first) is second
        drain_through(far, "out", b"1999")
        first.thaw()
        wait_until(lambda: not first.leads())
        cluster.await_standbys(1)
        assert far.ready("out") == 0


def test_a_migration_into_a_cluster_goes_on_through_a_takeover(cluster, daemon, tmp_path):
    first, second = cluster.start("ab")
    with Site(daemon, "shop") as source:
        source.declare("q")
        source.fill("q", numbers(500))
        migration = Migration(source, second)
        with contextlib.ExitStack() as stack:
            target = stack.push(migration.target)
            stack.enter_context(migration.started(tmp_path, "--follow", "--rescan", "0.5"))
            target.await_ready("q", 500)
            first.kill()
            source.fill("q", numbers(500, 500))
            assert cluster.leader(but=first) is second
            target.reconnect()
            assert drain_through(target, "q", b"999") == numbers(1000)
