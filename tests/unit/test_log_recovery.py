"""Telling a torn tail from damage, and refusing what is not ours to open."""

import pytest

from leveret.storage.errors import DamageError, NewerFormatError
from leveret.storage.segments import BATCH_HEADER_SIZE, HEADER_SIZE
from tests.crash.loop import Crash
from tests.support.log import OpenLog, as_next_version, bodies, disk_with, flipped

FIRST = "0000000001.segment"


def three_batches():
    """An open log, and where each of its batches starts and the last one ends."""
    log = OpenLog()
    ends = [HEADER_SIZE]
    for batch in ([b"one"], [b"two"], [b"three", b"four"]):
        for body in batch:
            log.append(body)
        log.sync()
        ends.append(log.store.ledger.segments[1].size)
    return log, ends


@pytest.mark.parametrize("preallocated", [False, True])
def test_a_tail_torn_at_any_byte_is_cut_and_logged(preallocated, caplog):
    log, ends = three_batches()
    files = log.disk.contents()
    for cut in range(ends[2] + BATCH_HEADER_SIZE // 4, ends[3]):
        caplog.clear()
        torn = files[FIRST][:cut] + bytes(1000 * preallocated)
        reopened = OpenLog(files | {FIRST: torn})
        assert f"cut a torn tail from /simulated/{FIRST} at offset {ends[2]}" in caplog.text
        reopened.append(b"five")
        assert bodies(reopened.close()) == [b"one", b"two", b"five"]


def test_damage_to_any_byte_before_the_last_batch_is_named_and_left_alone():
    log, ends = three_batches()
    files = log.disk.contents()
    for offset in range(ends[2]):
        damaged = files | {FIRST: flipped(files[FIRST], offset, 0x10)}
        disk = disk_with(damaged)
        with pytest.raises(DamageError) as caught:
            OpenLog(disk=disk)
        start = max(end for end in [0, *ends] if end <= offset)
        assert f"/simulated/{FIRST} is damaged at offset {start}:" in str(caught.value)
        assert disk.contents() == damaged


def test_damage_to_any_byte_of_a_batch_with_settles_and_shared_records_is_found():
    log = OpenLog()
    positions = [log.append(b"early") for _ in range(3)]
    log.sync()
    start = log.store.ledger.segments[1].size
    log.store.settle(positions[0], 1, 5)
    log.store.settle(positions[2], 1, 5)
    log.append(b"shared", lanes=(1, 2))
    log.append(b"widely shared", lanes=range(1, 7))
    log.append(b"")
    log.sync()
    end = log.store.ledger.segments[1].size
    log.loop.run_for(1.1)
    files = log.disk.contents()
    assert bodies(files) == [b"early", b"shared", b"widely shared", b""]
    for offset in range(start, end):
        for bit in (0x01, 0x02, 0x80):
            with pytest.raises(DamageError, match=f"offset {start}:"):
                OpenLog(files | {FIRST: flipped(files[FIRST], offset, bit)})


def test_intact_records_in_another_order_are_no_intact_batch():
    log = OpenLog()
    log.append(b"one", lanes=(1,))
    log.append(b"two", lanes=(2,))
    log.sync()
    start, end = HEADER_SIZE + BATCH_HEADER_SIZE, log.store.ledger.segments[1].size
    log.loop.run_for(1.1)
    files = log.disk.contents()
    data, middle = files[FIRST], (start + end) // 2
    swapped = data[:start] + data[middle:end] + data[start:middle] + data[end:]
    with pytest.raises(DamageError, match="the batch fails its checksum"):
        OpenLog(files | {FIRST: swapped})


def test_soon_after_the_last_batch_damage_to_it_no_longer_passes_for_a_torn_tail():
    log, ends = three_batches()
    log.loop.run_for(1.1)
    files = log.disk.contents()
    with pytest.raises(DamageError, match=f"offset {ends[2]}"):
        OpenLog(files | {FIRST: flipped(files[FIRST], ends[3] - 10)})


def test_no_damage_to_a_closed_log_changes_what_is_read():
    files = three_batches()[0].close()
    noticed = 0
    for name, data in files.items():
        for offset in range(len(data)):
            try:
                found = bodies(files | {name: flipped(data, offset)})
            except DamageError as damage:
                assert damage.path == f"/simulated/{name}"
                assert damage.offset <= offset
                noticed += 1
            else:
                assert found == [b"one", b"two", b"three", b"four"]
    # Only the fronts of the four batches, and the index's kind, are not needed for reading.
    assert noticed == sum(map(len, files.values())) - 4 * BATCH_HEADER_SIZE - 1 - BATCH_HEADER_SIZE


def test_a_cold_read_stops_at_damage_and_names_it():
    log, ends = three_batches()
    positions = list(range(1 << 32, (1 << 32) + 4))
    files = log.close()
    log = OpenLog(files | {FIRST: files[FIRST].replace(b"two", b"TWO")})
    assert [record.body for record in log.read(positions)] == [b"one"]
    damage = log.read(positions[1:])
    assert (damage.path, damage.offset) == (f"/simulated/{FIRST}", ends[1] + BATCH_HEADER_SIZE)


@pytest.mark.parametrize("syncs", [0, 1])
def test_a_segment_whose_name_was_never_synced_is_not_relied_on(syncs):
    def folder(operation, path):
        return path == "folder"

    for seed in range(30):
        log = OpenLog(segment_bytes=50, disk=disk_with(seed=seed))
        log.disk.arm("crash", 0, folder)
        log.append(b"fills a segment")
        with pytest.raises(Crash):
            log.loop.run_for(1)
        log.disk.restart_process()
        log.disk.arm("crash", syncs, folder)
        with pytest.raises(Crash):
            OpenLog(disk=log.disk)
        log.disk.cut_power()
        assert bodies(log.disk.contents()) == [b"fills a segment"]


@pytest.mark.parametrize("name", ["checkpoint", FIRST, "0000000002.segment"])
def test_a_missing_file_is_named(name):
    files = three_batches()[0].close()
    del files[name]
    with pytest.raises(DamageError, match=f"{name} is damaged at offset 0: the file is missing"):
        OpenLog(files)


@pytest.mark.parametrize("name", ["checkpoint", FIRST, "0000000002.segment"])
def test_a_newer_format_is_refused_untouched(name):
    files = three_batches()[0].close() | {"checkpoint.new": b"left over", "reserve": bytes(9)}
    files[name] = as_next_version(files[name])
    disk = disk_with(files)
    with pytest.raises(NewerFormatError, match=f"{name} has format version 5, but this release"):
        OpenLog(disk=disk)
    assert disk.contents() == files
