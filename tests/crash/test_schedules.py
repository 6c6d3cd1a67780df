"""Groups, retries, a rate and pauses, on a disk that misbehaves."""

import pytest

from tests.crash.faults import run_seeds, seed_groups, unseen
from tests.crash.schedule_simulation import ScheduleSimulation


@pytest.mark.parametrize("seeds", seed_groups(20, size=20), ids=str)
def test_order_and_waits_hold_across_crashes(seeds):
    run_seeds(ScheduleSimulation, seeds)


def test_the_workers_meet_every_delay():
    wanted = {f"a delivery after {failures} failures" for failures in range(4)}
    assert not unseen(ScheduleSimulation, wanted | {"a wait outlasts a crash"})
