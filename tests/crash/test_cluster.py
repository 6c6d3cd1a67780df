"""A whole cluster on virtual time, with a database in memory."""

import pytest

from tests.crash.cluster_simulation import ClusterSimulation
from tests.crash.faults import run_seeds, seed_groups, unseen


@pytest.mark.parametrize("seeds", seed_groups(40, size=10), ids=str)
def test_nothing_confirmed_is_lost_and_no_deposed_leader_serves(seeds):
    run_seeds(ClusterSimulation, seeds)


def test_the_faults_reach_every_case():
    wanted = {"takeover", "two believe that they lead", "all wiped", "clean stop", "compaction"}
    wanted |= {"lost", "unanswered", "late", "crash at a disk operation"}
    assert not unseen(ClusterSimulation, wanted)


@pytest.mark.parametrize(
    ("safeguard", "complaint"),
    [("fenced", "has confirmed data that it lacks"), ("heeds_lease", "a deposed leader")],
)
def test_it_fails_without(safeguard, complaint):
    def complains(seed):
        try:
            ClusterSimulation(seed, **{safeguard: False}).run()
        except AssertionError as error:
            return complaint in str(error)
        return False

    assert any(map(complains, range(500)))
