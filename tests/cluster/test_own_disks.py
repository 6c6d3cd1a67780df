"""A node's own disk fills or stalls."""

import pytest

from tests.cluster.conftest import MIB, publisher, put, take
from tests.support.disks import filled, freezable_disk, frozen, small_disk
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(180)

SMALL = "segment_size = 1MiB\ndisk_free_limit.absolute = 1MiB\n"


def test_a_leader_whose_disk_is_full_gives_way_as_soon_as_there_is_a_standby(cluster):
    a = cluster.node("a", config=SMALL)
    with small_disk(a.data_dir, 16):
        put(a.start(), "q", b"before")
        with filled(a.data_dir):
            assert wait_until(lambda: a.api("health/checks/alarms").status_code == 503)
            b = cluster.node("b", config=SMALL).start()
            assert cluster.leader(but=a) is b
            put(a, "q", body := bytes(3 * MIB))
            wait_until(lambda: "No space left" in b.api("nodes/a").json()["problem"])
            assert b.api("health/checks/standby").status_code == 503
        wait_until(lambda: b.api("health/checks/standby").ok)
        b.kill()
        assert take(a, "q") == [b"before", body]


def test_a_leader_whose_disk_stalls_says_so_and_gives_way(cluster):
    a, b = (cluster.node(name, config=SMALL) for name in "ab")
    with freezable_disk(a.data_dir, 32):
        a.start()
        b.start()
        assert a.api("health/checks/alarms").ok
        with publisher(b) as client, frozen(a.data_dir):
            client.publish("q", b"committed", delivery_mode=2)
            assert "disk" in client.expect("connection.blocked").reason
            assert cluster.leader(but=a) is b
            put(b, "q", b"after")
        assert "stall alarm raised" in a.log
        cluster.await_standbys(1)
        assert take(a, "q") == [b"committed", b"after"]


def test_a_standby_that_returns_after_the_backlog_has_turned_over_needs_room_for_one(cluster):
    a, b = (cluster.node(name, config=SMALL) for name in "ab")
    with small_disk(b.data_dir, 32):
        put(a.start(), "q", *[bytes(MIB // 4)] * 88)
        b.start()
        cluster.await_standbys(1)
        assert b.stop() == 0
        assert len(take(a, "q")) == 88
        put(a, "q", *(bodies := [bytes([number]) * (MIB // 4) for number in range(88)]))
        b.start()
        wait_until(lambda: a.api("nodes/b").json()["lag_bytes"] == 0)
        cluster.await_standbys(1)
        a.kill()
        assert take(b, "q") == bodies


def test_an_idle_standby_whose_disk_stalls_does_not_count_as_one(cluster):
    a, b = (cluster.node(name, config=SMALL) for name in "ab")
    with freezable_disk(b.data_dir, 32):
        a.start()
        b.start()
        cluster.await_standbys(1)
        with frozen(b.data_dir):
            wait_until(lambda: a.api("health/checks/standby").status_code == 503, 30)
            put(b, "q", b"still relayed")
        wait_until(lambda: a.api("health/checks/standby").ok, 30)
