"""A cluster of release 0.2.0 is upgraded one node at a time, while messages flow through each."""

import subprocess
from pathlib import Path

import pytest

from tests.cluster.conftest import put, take
from tests.cluster.test_failures import Traffic
from tests.support.waiting import wait_until

RELEASE = "210e45312a275aceb98ad7b8d3dfe82455e2e75f"


@pytest.fixture(scope="module")
def old_release(tmp_path_factory):
    """The variables that make a node run that release's source."""
    folder, repository = tmp_path_factory.mktemp("release"), Path(__file__).parents[2]
    command = ["git", "-C", repository, "archive", RELEASE, "src", "broker", "protocol", "storage"]
    archive = subprocess.run(command, capture_output=True)
    assert not archive.returncode, f"the clone lacks release 0.2.0: {archive.stderr}"
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": str(folder / "src")}


@pytest.mark.timeout(300)
@pytest.mark.parametrize("leader_ends", ["stop", "kill"])
def test_the_standbys_go_first_and_nothing_confirmed_is_lost(cluster, old_release, leader_ends):
    config = "segment_size = 256KiB\nmessage_memory = 256KiB\n"
    nodes = a, b, c = cluster.start("abc", config=config, env=old_release)
    assert "problem" not in a.api("nodes/a").json()  # So it is the old release that runs.
    a.api("users/clerk", "PUT", json={"password": "secret", "tags": "monitoring"})
    put(b, "old", *(bodies := [b"small", bytes(range(256)) * 20_000]))
    traffic = Traffic(nodes)
    try:
        for node in (c, b, a):
            traffic.await_progress(nodes)
            wait_until(lambda: a.api("health/checks/standby").ok)
            node.kill() if node is a and leader_ends == "kill" else node.stop()
            node.env = {}
            node.start()
        traffic.await_progress(nodes)
        assert not a.terms()
        # What the new release has written must reach a folder that the old one began.
        cluster.await_standbys(2)
        assert cluster.leader().api("cluster/hand-over", "POST", json={"node": "a"}).ok
        wait_until(a.leads, 30)
        traffic.await_progress(nodes)
        traffic.check(a)
    finally:
        traffic.publishing = traffic.consuming = False
    assert take(b, "old") == bodies and b.api("users/clerk").json()["tags"] == ["monitoring"]
