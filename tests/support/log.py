"""A Store that a test drives step by step, on virtual time and a simulated disk."""

from random import Random

from leveret.storage.records import NEVER
from leveret.storage.segments import FORMAT_VERSION, HEADER_SIZE, with_checksum
from leveret.storage.store import Store
from tests.crash.disk import SimulatedDisk
from tests.crash.loop import VirtualLoop


def disk_with(files=None, seed=0):
    disk = SimulatedDisk(Random(seed), files)
    disk.latency = lambda: 0.001
    return disk


def flipped(data, offset, bit=1):
    return data[:offset] + bytes([data[offset] ^ bit]) + data[offset + 1 :]


def as_next_version(data):
    checked = HEADER_SIZE if data.startswith(b"LEVERETS") else len(data)
    return (
        with_checksum(data[:8] + (FORMAT_VERSION + 1).to_bytes(2) + data[10 : checked - 4])
        + data[checked:]
    )


class OpenLog:
    def __init__(self, files=None, segment_bytes=1 << 20, disk=None):
        self.disk = disk or disk_with(files)
        self.loop = VirtualLoop()
        self.failures = []
        self.store = Store(self.loop, self.disk, self.failures.append, segment_bytes)

    def append(self, body, lanes=(1,), deadline=NEVER, persistent=True):
        """Returns the position in the first lane."""
        return self.store.append_shared(list(lanes), b"envelope", body, 0, deadline, persistent)[0]

    def wait(self, start):
        """Returns the arguments that `start` calls back with."""
        results = []
        start(lambda *result: results.append(result))
        self.loop.run_until(lambda: results)
        return results[0]

    def sync(self):
        self.wait(self.store.when_durable)

    def read(self, positions, max_bytes=1 << 30):
        return self.wait(lambda done: self.store.reader.read(positions, max_bytes, done))[0]

    def close(self):
        self.wait(self.store.close)
        self.store.release()
        return self.disk.contents()

    def segments(self):
        return {name: data for name, data in self.disk.contents().items() if ".segment" in name}


def recovered(files=None, disk=None):
    """What a start finds: bodies by position, by lane."""
    store = OpenLog(files, disk=disk).store
    return {
        lane: {record.position: record.body for record in read_all(store, runs)}
        for lane, runs in store.lanes().items()
    }


def bodies(files, lane=1):
    return list(recovered(files).get(lane, {}).values())


def read_all(store, runs):
    return [record for run in runs for record in store.reader.read_now(run)]
