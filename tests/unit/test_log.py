"""Appending, reading, settling and freeing space."""

import errno
from random import Random
from unittest.mock import Mock

import pytest

from leveret.storage.errors import SyncError
from leveret.storage.files import OpenFiles, SegmentFile
from leveret.storage.records import NEVER
from leveret.storage.runs import RUN_SLOTS, ranges_in, slots_in
from leveret.storage.worker import LoopWorker
from tests.crash.disk import PLENTY
from tests.crash.loop import VirtualLoop
from tests.support.log import OpenLog, bodies, recovered


def fields(record):
    return record.envelope, record.body, record.stored_at, record.deadline, record.persistent


@pytest.mark.parametrize("seed", range(5))
def test_records_read_back_as_they_were_appended(seed):
    random = Random(seed)
    log = OpenLog(segment_bytes=100_000)
    lanes = {lane: {} for lane in (0, 1, 2, 3, 4, 1 << 61)}
    for _ in range(150):
        chosen = random.sample(list(lanes), random.randint(1, 6))
        record = (
            random.randbytes(random.choice([0, 30])),
            random.randbytes(random.choice([0, 1, 100, 2047, 2048, 32 * 1024 - 1, 32 * 1024])),
            random.randrange(1 << 50),
            random.choice([NEVER, 0, random.randrange(1 << 50)]),
            random.random() < 0.7,
        )
        for lane, position in zip(chosen, log.store.append_shared(chosen, *record), strict=True):
            lanes[lane][position] = record
        log.loop.run_for(random.choice([0, 0, 0.03]))

    for records in lanes.values():
        assert list(records) == sorted(records)
        assert {r.position: fields(r) for r in log.read(list(records))} == records
    log.sync()
    persistent = {
        lane: {position: record[1] for position, record in records.items() if record[4]}
        for lane, records in lanes.items()
    }
    assert recovered(log.disk.stored_contents()) == persistent
    assert recovered(log.close()) == persistent


def test_a_record_in_many_lanes_is_stored_once():
    log = OpenLog()
    log.append(b"shared body", lanes=range(100))
    files = log.close()
    assert b"".join(files.values()).count(b"shared body") == 1
    assert len(recovered(files)) == 100


def test_a_read_brings_what_fits_and_always_one():
    log = OpenLog()
    positions = [log.append(bytes(1000)) for _ in range(10)]
    assert len(log.read(positions, max_bytes=1)) == 1
    assert len(log.read(positions, max_bytes=3500)) == 3


def test_settles_that_cross_runs_are_replayed():
    log = OpenLog()
    positions = [log.append(b"%d" % n) for n in range(3 * RUN_SLOTS + 5)]
    for position in positions[3:-2]:
        log.store.settle(position, 1, 0)
    log.sync()
    assert list(recovered(log.disk.stored_contents())[1]) == positions[:3] + positions[-2:]


def test_settling_a_whole_run_spares_what_is_appended_next():
    log = OpenLog()
    log.store.settle(log.append(b"old"), RUN_SLOTS, 3)
    log.append(b"new")
    log.sync()
    assert bodies(log.disk.stored_contents()) == [b"new"]


def test_records_outlive_many_clean_restarts():
    files = None
    for n in range(4):
        log = OpenLog(files)
        log.append(b"%d" % n)
        files = log.close()
    assert bodies(files) == [b"0", b"1", b"2", b"3"]


def test_what_nobody_waits_for_reaches_the_disk_within_200_ms():
    log = OpenLog()
    position = log.append(b"unconfirmed")
    log.loop.run_for(0.2)
    assert bodies(log.disk.stored_contents()) == [b"unconfirmed"]
    log.store.settle(position, 1, 11)
    log.loop.run_for(0.2)
    assert bodies(log.disk.stored_contents()) == []


def filled(count=200, size=500):
    log = OpenLog(segment_bytes=10_000)
    positions = []
    for n in range(count):
        positions.append(log.append(b"%*d" % (size, n)))
        log.sync()
    return log, positions


def test_consumed_segments_are_deleted():
    log, positions = filled()
    assert len(log.segments()) > 10
    for position in positions:
        log.store.settle(position, 1, 500)
    log.loop.run_for(3)
    assert sum(map(len, log.segments().values())) < 1000


def test_a_worker_closes_a_removed_file_since_that_is_what_frees_its_space():
    loop, opened = VirtualLoop(), Mock()
    files, file = OpenFiles(LoopWorker(loop)), SegmentFile(1)
    file.opened = opened
    files.hold(file)
    files.release(file)
    files.retire(file)
    opened.close.assert_not_called()
    loop.run_for(0.1)
    files.close()
    opened.close.assert_called_once()


def test_scattered_records_do_not_pin_the_log_and_keep_their_positions():
    log, positions = filled()
    kept = positions[::17]
    for position in set(positions) - set(kept):
        log.store.settle(position, 1, 500)
    log.loop.run_for(5)
    assert sum(map(len, log.segments().values())) < 1000 * (len(kept) + 1)
    expected = {positions[n]: b"%500d" % n for n in range(0, 200, 17)}
    assert {record.position: record.body for record in log.read(kept)} == expected
    assert recovered(log.disk.stored_contents()) == {1: expected}


def test_what_is_settled_during_a_compaction_is_compacted_too():
    log, positions = filled(count=18)
    for position in positions[:10]:
        log.store.settle(position, 1, 500)
    log.disk.latency = lambda: 1.2 if "compaction" in log.disk.seen else 0.001
    log.loop.run_until(lambda: "compaction" in log.disk.seen)
    for position in positions[10:16]:
        log.store.settle(position, 1, 500)
    log.disk.latency = lambda: 0.001
    log.loop.run_for(5)
    assert len(log.segments()["0000000001.segment"]) < 3 * 500


def test_compaction_waits_until_the_settles_are_on_the_disk():
    log, positions = filled(count=18)
    log.loop.run_for(2)
    log.disk.latency = iter([30, *[0.001] * 1000]).__next__  # The next batch stalls.
    for position in positions[:15]:
        log.store.settle(position, 1, 500)
    log.loop.run_for(20)
    assert len(bodies(log.disk.stored_contents())) == 18
    log.loop.run_until(lambda: "compaction" in log.disk.seen)


def test_a_start_does_not_read_checkpointed_bodies():
    log, _ = filled()
    files = log.close()
    blanked = {name: data.replace(b" " * 400, bytes(400)) for name, data in files.items()}
    assert sum(run.live for run in OpenLog(blanked).store.lanes()[1]) == 200


@pytest.mark.parametrize("seed", range(5))
def test_a_set_of_slots_gives_its_members_and_its_ranges(seed):
    random = Random(seed)
    for _ in range(50):
        members = sorted(random.sample(range(RUN_SLOTS), random.choice([0, 1, 70, RUN_SLOTS])))
        slots = sum(1 << slot for slot in members)
        assert slots_in(slots) == members
        ranges = ranges_in(slots)
        assert [slot for first, count in ranges for slot in range(first, first + count)] == members
        assert not {first for first, _ in ranges} & {first + count for first, count in ranges}


@pytest.mark.parametrize("sealed", [False, True])
def test_the_index_gives_sizes_and_times_with_no_body_read(sealed):
    log = OpenLog()
    for number in range(1, 4):
        log.store.append(1, b"", b"body" * number, 100 + number, 200 - number, True)
    if sealed:
        log = OpenLog({name: data.replace(b"body", b"BODY") for name, data in log.close().items()})
    [run] = log.store.lanes()[1]
    index = log.store.reader.index_now(run)
    rows = [(index.body_size(n), index.stored_at(n), index.deadline(n)) for n in range(index.count)]
    assert rows == [(4, 101, 199), (8, 102, 198), (12, 103, 197)]
    assert (run.oldest, run.earliest) == (101, 197)


def test_a_read_of_a_shared_record_does_not_grow_with_its_lanes():
    def bytes_read(width):
        log = OpenLog()
        positions = [log.append(bytes(64), lanes=range(1, width + 1)) for _ in range(10)]
        log = OpenLog(log.close())
        before = log.disk.bytes_read
        assert len(log.read(positions)) == 10
        return log.disk.bytes_read - before

    assert bytes_read(2000) == bytes_read(200) < 10 * 200


def test_one_stuck_lane_of_many_keeps_only_its_own_share():
    log = OpenLog(segment_bytes=100_000)
    lanes = list(range(1, 501))
    for _ in range(20):
        for position in log.store.append_shared(lanes, b"", bytes(64), 0, NEVER, True)[1:]:
            log.store.settle(position, 1, 64)
        log.sync()
    log.loop.run_for(5)
    assert sum(map(len, log.segments().values())) < 20 * 300
    assert bodies(log.disk.stored_contents()) == [bytes(64)] * 20


@pytest.mark.parametrize("seed", range(8))
def test_runs_that_share_their_rows_and_part_ways_read_back_in_any_order(seed):
    random, log, bodies = Random(seed), OpenLog(segment_bytes=60_000), {}
    for number in range(1500):
        lanes = list(range(1, 9)) if random.random() < 0.98 else random.sample(range(1, 9), 3)
        body = b"%d" % number
        bodies |= dict.fromkeys(log.store.append_shared(lanes, b"", body, 0, 0, True), body)
        if not number % 50:
            log.sync()
    for step in ("as written", "compacted", "recovered"):
        log.loop.run_for(15)
        log.disk.cache_hits = 1
        positions = random.sample(list(bodies), 300)
        at_once = log.store.reader.read_cached(positions, 1 << 20)
        assert at_once and all(record.body == bodies[record.position] for record in at_once)
        assert [record.body for record in log.read(positions[:20])] == [
            bodies[position] for position in positions[:20]
        ]
        for position in random.sample(list(bodies), len(bodies) * 2 // 3):
            log.store.settle(position, 1, len(bodies.pop(position)))
        if step == "compacted":
            log.sync()
            log = OpenLog(log.disk.contents())


def test_a_damaged_row_never_yields_another_record():
    log = OpenLog(segment_bytes=2000)
    positions = [log.append(b"%02d" % number) for number in range(40)]
    log.sync()
    files, run = log.close(), log.store.ledger.run_at(positions[0])
    data = bytearray(files["0000000001.segment"])
    data[run.index_at + 3 : run.index_at + 11] = data[run.index_at + 38 : run.index_at + 46]
    log = OpenLog(files | {"0000000001.segment": bytes(data)})
    log.disk.cache_hits = 1
    assert log.store.reader.read_cached(positions[:1], 1000) == []
    assert log.store.reader.read_cached(positions[1:2], 1000)[0].body == b"01"


def test_a_segment_of_many_short_runs_grows_so_that_there_are_fewer_of_them():
    log = OpenLog(segment_bytes=100_000)
    for _ in range(20):
        for lane in range(300):
            log.append(bytes(100), lanes=[lane])
        log.sync()
    assert len(log.store.lanes()[0]) == 2


def test_small_segments_merge_and_keep_their_positions():
    log = OpenLog(segment_bytes=64_000)
    stuck = {}
    for number in range(60):
        stuck[log.append(b"%d" % number, lanes=[2])] = b"%d" % number
        log.store.settle(log.append(bytes(64_000)), 1, 64_000)
        log.loop.run_for(0.5)
    log.loop.run_for(5)
    assert len(log.segments()) <= 6
    assert {record.position: record.body for record in log.read(list(stuck))} == stuck
    assert recovered(log.disk.stored_contents()) == {2: stuck}


def test_a_read_is_tried_again_when_descriptors_run_out(monkeypatch):
    log = OpenLog()
    position = log.append(b"body")
    log.sync()

    def refuse_once(name):
        monkeypatch.undo()
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(log.disk, "open", refuse_once)
    assert [record.body for record in log.read([position])] == [b"body"]


def test_a_full_disk_delays_writes_but_not_reads():
    log = OpenLog()
    early = log.append(b"early")
    log.sync()
    log.disk.room = 0
    log.append(bytes(5000), lanes=[2])
    durable = []
    log.store.when_durable(lambda: durable.append(True))
    log.loop.run_for(5)
    assert log.store.is_disk_full()
    assert not durable
    assert log.read([early])[0].body == b"early"

    log.disk.room = PLENTY
    log.loop.run_until(lambda: durable)
    assert not log.store.is_disk_full()
    assert bodies(log.disk.stored_contents(), lane=2) == [bytes(5000)]


def test_using_the_reserve_counts_as_having_no_space_left():
    log = OpenLog()
    log.loop.run_until(lambda: "reserve" in log.disk.names())
    log.loop.run_for(0.1)
    log.disk.room = 0
    log.append(b"fits in the reserve")
    log.sync()
    assert "reserve" not in log.disk.names()
    assert log.store.free_bytes() == 0


def test_after_a_failed_sync_nothing_becomes_durable():
    log = OpenLog()
    log.disk.arm("EIO", 0, lambda operation, path: operation == "sync")
    durable = []
    for _ in range(3):
        log.append(b"doomed")
        log.store.when_durable(lambda: durable.append(True))
        log.loop.run_for(2)
    assert not durable
    assert [type(failure) for failure in log.failures] == [SyncError]


def test_after_a_failure_nobody_is_told_that_there_is_room():
    log = OpenLog()
    log.append(b"waiting")
    log.store.failed = True
    called = []
    log.store.when_room(lambda: called.append(True))
    log.loop.run_for(0.5)
    assert not called
