"""The log alone, on a disk that misbehaves."""

import pytest

from leveret.storage.errors import DamageError
from tests.crash.faults import run_seeds, seed_groups, unseen
from tests.crash.store_simulation import StoreSimulation


@pytest.mark.parametrize("seeds", seed_groups(200), ids=str)
def test_a_crash_leaves_a_whole_turn_no_older_than_the_last_durable_one(seeds):
    run_seeds(StoreSimulation, seeds)


def test_faults_strike_everywhere():
    wanted = {
        "ENOSPC",
        "compaction",
        "merged segments",
        "crashed recovery",
        "failed recovery",
        *(
            f"{fault} in {operation} of {file}"
            for fault in ("crash", "EIO")
            for operation in ("write", "sync")
            for file in ("segment", "segment.new", "checkpoint.new")
        ),
        "crash in rename of segment.new",
        "crash in rename of checkpoint.new",
        "crash in remove of segment",
        "crash in sync of folder",
        "EIO in sync of folder",
    }
    assert not unseen(StoreSimulation, wanted)


@pytest.mark.parametrize("unsynced", [".segment", ".segment.new", "checkpoint.new", "folder"])
def test_the_simulation_notices_a_missing_sync(unsynced):
    with pytest.raises((AssertionError, DamageError)):
        run_seeds(StoreSimulation, range(50), ignores_sync=lambda path: path.endswith(unsynced))
