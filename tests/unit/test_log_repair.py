"""`check` notices any damage, and `repair` keeps all that is intact and owns up to the rest."""

import errno
import functools
from random import Random

import pytest

from leveret.storage.errors import NewerFormatError
from leveret.storage.offline.check import check
from leveret.storage.offline.repair import ORIGINAL, live_records, repair
from leveret.storage.records import NEVER, BatchBuilder
from tests.crash.disk import SimulatedFile
from tests.crash.loop import Crash
from tests.support.log import OpenLog, as_next_version, bodies, disk_with, flipped, recovered

FIRST = "0000000001.segment"


def flat(lanes):
    return {(lane, *record) for lane, records in lanes.items() for record in records.items()}


@functools.cache
def history(seed):
    """The files after a kill, what is live in them, and all that ever was.

    There are compacted, sealed and open segments, and for some seeds several to replay.
    """
    random = Random(seed)
    log = OpenLog(segment_bytes=1500)
    live, ever = [], set()
    for turn in range(40):
        for _ in range(random.randint(1, 3)):
            lanes = random.sample(range(3), random.randint(1, 2))
            body = random.randbytes(random.choice([8, 60]))
            persistent = random.random() < 0.9
            positions = log.store.append_shared(lanes, b"", body, 0, NEVER, persistent)
            live += [(position, len(body)) for position in positions]
            if persistent:
                ever |= {(*place, body) for place in zip(lanes, positions, strict=True)}
        for _ in range(min(random.randint(0, 4), len(live))):
            position, size = live.pop(random.randrange(len(live)))
            log.store.settle(position, 1, size)
        log.sync()
        if turn == 25:
            log.loop.run_for(3)
            if seed % 2:
                log.disk.latency = lambda: 0
                log.store._janitor.close()
    log.wait(lambda done: log.store.after_batch(log.store.batch, done))
    files = {name: data for name, data in log.disk.contents().items() if name != "reserve"}
    return files, flat(recovered(files)), ever


def damage(files, random):
    files = dict(files)
    for _ in range(random.choice([1, 1, 3])):
        name = random.choice(sorted(files))
        data = files.pop(name)
        at = random.choice([0, *random.choices(range(len(data) or 1), k=4)])
        size = len(data[at : at + random.choice([5, 64, 512])])
        match random.randrange(5):
            case 0 if data:
                files[name] = flipped(data, at, 1 << random.randrange(8))
            case 1:
                files[name] = data[:at] + bytes(size) + data[at + size :]
            case 2:
                files[name] = data[:at] + random.randbytes(size) + data[at + size :]
            case 3:
                files[name] = data[:at]
    return files


def repaired(files):
    disk = disk_with(files)
    findings = check(disk)
    assert disk.contents() == files
    kept = repair(disk, findings)
    assert disk.open_files == 0
    after = disk.stored_contents()
    assert not check(disk_with(after)).damage
    for name, data in files.items():
        assert after.get(name) == data or after[f"{name}{ORIGINAL}1"] == data
    assert sorted(kept) == sorted(name for name in after if ORIGINAL in name)
    return findings, after


@pytest.mark.parametrize("seed", range(6))
def test_a_healthy_log_is_found_whole_and_left_alone(seed):
    files, live, _ = history(seed)
    findings, after = repaired(files)
    assert (findings.damage, after) == ([], files)
    assert findings.live_by_lane().total() == len(live)


def test_check_notices_a_change_to_any_byte():
    log = OpenLog(segment_bytes=500)
    positions = []
    for n in range(8):
        positions.append(log.append(b"%d" % n, lanes=[1, 2] if n == 3 else [1]))
        log.sync()
    for position in positions[:3]:
        log.store.settle(position, 1, 1)
    log.loop.run_for(3)
    assert "compaction" in log.disk.seen
    files = log.close()
    files.pop("reserve")
    for name, data in files.items():
        for offset in range(len(data)):
            found = check(disk_with(files | {name: flipped(data, offset)})).damage
            assert found, (name, offset)
            assert {damage.path for damage in found} == {f"/simulated/{name}"}
            assert found[0].offset <= offset


@pytest.mark.parametrize("seed", range(6))
def test_repair_of_random_damage_invents_nothing_and_reports_truly(seed):
    files, live, ever = history(seed)
    random = Random(seed)
    last = max(name for name in files if name.endswith(".segment"))
    for _ in range(40):
        damaged = damage(files, random)
        findings, after = repaired(damaged)
        found = flat(recovered(after))
        assert found <= ever
        assert len(found) == findings.live_by_lane().total()
        # What is cut from the very end of the log looks as if it had never been written, and only
        # the checkpoint knows which segments there should be.
        if damaged.get(last) != files[last]:
            continue
        if findings.checkpoint_damaged and damaged.keys() | {"checkpoint"} != files.keys():
            continue
        assert found <= live or findings.may_revive
        assert len(live - found) <= findings.lost.total() or findings.may_have_lost_more
        surviving = b"".join(damaged.values())
        for _, _, body in live - found:
            assert record_around(body, files) not in surviving


def record_around(body, files):
    data = b"".join(files.values())
    at = data.index(body)
    start = at - 45 if data[at - 44 : at - 40] == (1).to_bytes(4) else at - 61
    return data[start : at + len(body) + 4]


def one_batch(*batch):
    log = OpenLog()
    for body in batch:
        log.append(body)
    log.loop.run_for(1.1)
    return log


@pytest.mark.parametrize("closed", [False, True])
def test_the_other_records_of_a_bad_batch_are_kept(closed):
    log = one_batch(b"first", b"second", b"third")
    files = log.close() if closed else log.disk.contents()
    before = recovered(files)[1]
    findings, after = repaired(files | {FIRST: files[FIRST].replace(b"second", b"SECOND")})
    assert recovered(after)[1] == {at: body for at, body in before.items() if body != b"second"}
    assert findings.lost == {1: 1}
    assert findings.may_revive == findings.may_have_lost_more == (not closed)


def test_a_body_cannot_pose_as_a_record():
    forged = BatchBuilder()
    forged.begin(1, b"", b"forged", 0, NEVER, True)
    forged.place(0, (1 << 32) + 4096)
    forged.finish(b"", b"forged")
    files = one_batch(b"first", b"second" + forged.take().pieces[0], b"third").disk.contents()
    _, after = repaired(files | {FIRST: files[FIRST].replace(b"second", b"SECOND")})
    assert {body for *_, body in flat(recovered(after))} == {b"first", b"third"}


@pytest.mark.parametrize(
    "harm",
    [
        lambda data: bytes(40) + data[40:],
        lambda data: flipped(data, 8),
        lambda data: data[:-60],
        lambda data: data + b"appended",
    ],
    ids=["header", "version", "index", "trailer"],
)
def test_nothing_is_lost_with_a_header_or_an_index(harm):
    files = one_batch(b"first", b"second").close()
    findings, after = repaired(files | {FIRST: harm(files[FIRST])})
    assert findings.damage
    assert bodies(after) == [b"first", b"second"]
    assert not (findings.lost or findings.may_revive or findings.may_have_lost_more)


@pytest.mark.parametrize("header_too", [False, True])
def test_a_merged_segment_of_widely_shared_records_is_salvaged(header_too):
    files = None
    for number in range(5):
        log = OpenLog(files)
        log.append(b"body %d" % number, lanes=range(1, 8))
        log.loop.run_for(0.1 if number < 4 else 3)
        files = log.close()
    assert b"body 3" in files[FIRST]
    damaged = files[FIRST].replace(b"body 1", b"BODY 1")
    findings, after = repaired(files | {FIRST: bytes(40) + damaged[40:] if header_too else damaged})
    assert findings.lost == dict.fromkeys(range(1, 8), 1)
    for lane in range(1, 8):
        assert bodies(after, lane) == [b"body 0", b"body 2", b"body 3", b"body 4"]


def test_without_a_checkpoint_nothing_is_lost():
    files, live, _ = history(0)
    findings, after = repaired({name: files[name] for name in files if name != "checkpoint"})
    assert flat(recovered(after)) >= live
    assert findings.may_revive


def test_a_missing_segment_costs_only_its_own_records():
    files, live, _ = history(0)
    gone = min(files)
    findings, after = repaired({name: files[name] for name in files if name != gone})
    left = {record for record in live if record[1] >> 32 != int(gone[:10])}
    assert flat(recovered(after)) == left
    assert findings.lost == {None: len(live - left)}


def test_a_page_that_cannot_be_read_costs_only_its_own_records(monkeypatch):
    files = one_batch(b"first", bytes([7]) * 9000, b"third").close()
    disk = disk_with(files)
    read, bad = SimulatedFile.read, disk._names[FIRST]

    def failing(file, offset, length):
        if file._inode is bad and offset <= 5000 < offset + length:
            raise OSError(errno.EIO, "Input/output error")
        return read(file, offset, length)

    monkeypatch.setattr(SimulatedFile, "read", failing)
    findings = check(disk)
    assert "at offset 4096: the disk cannot read it" in str(findings.damage[-1])
    assert [record.body for record in live_records(disk, findings, 1)] == [b"first", b"third"]
    repair(disk, findings)
    assert bodies(disk.contents()) == [b"first", b"third"]


@pytest.mark.parametrize("seed", range(6))
def test_a_repair_that_is_cut_short_anywhere_can_be_run_again(seed):
    random = Random(seed)
    files = {}
    while not check(disk_with(files)).damage:
        files = damage(history(seed)[0], random)
    expected = recovered(repaired(files)[1])
    findings = check(disk_with(files))
    for step in range(1000):
        disk = disk_with(files, seed=step)
        disk.arm("crash", step, lambda operation, path: operation not in ("read", "open"))
        try:
            repair(disk, findings)
            break
        except Crash:
            disk.cut_power()
        repair(disk, check(disk))
        assert set(files.values()) <= set(disk.contents().values())
        assert recovered(disk=disk) == expected
    assert step > 10


def test_a_newer_format_is_not_judged():
    files = one_batch(b"first").close()
    with pytest.raises(NewerFormatError):
        check(disk_with(files | {FIRST: as_next_version(files[FIRST])}))
