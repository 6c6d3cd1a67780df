"""Random work on a Store, with crashes.

After each, the log must hold exactly what it held at the end of some turn of the loop, and that
turn must be no older than the last one that was reported durable.
"""

from functools import partial
from random import Random

from leveret.storage.errors import StorageError, SyncError
from leveret.storage.records import NEVER
from leveret.storage.runs import RUN_SLOTS
from leveret.storage.store import Store
from tests.crash import faults
from tests.crash.disk import PLENTY, SimulatedDisk
from tests.crash.loop import Crash, VirtualLoop
from tests.support.log import read_all

LIVES = 5


class StoreSimulation:
    def __init__(self, seed, **disk_options):
        self.random = Random(seed)
        self.disk = SimulatedDisk(Random(seed), **disk_options)
        self.segment_bytes = self.random.choice([600, 2000, 8000, 16_000])
        self.live = {}  # By position: lane, persistent, envelope, body, deadline.
        self.turns = [{}]  # The persistent part of `live` after each turn.
        self.durable_turn = 0
        self.serial = 0

    def run(self):
        for _ in range(LIVES):
            try:
                self.start(with_faults=True)
                self.work()
            except Crash:
                pass
            faults.end_life(self.disk, self.random)
        self.start(with_faults=False)
        self.drain()
        return self.disk.seen

    def start(self, with_faults):
        self.loop = VirtualLoop()
        if with_faults and self.random.random() < 0.3:
            faults.arm(self.disk, self.random, within=40)
        try:
            self.store = Store(self.loop, self.disk, self.failed, self.segment_bytes)
        except (OSError, SyncError) as error:
            self.disk.seen.add("failed recovery")
            self.failed(error)
        except Crash:
            self.disk.seen.add("crashed recovery")
            raise
        self.disk.disarm()
        if any(s.last > s.number for s in self.store.ledger.segments.values()):
            self.disk.seen.add("merged segments")
        self.live = self.recovered()
        assert self.live in self.turns[self.durable_turn :]
        self.turns = [dict(self.live)]
        self.durable_turn = 0

    def failed(self, error):
        assert "Input/output error" in str(error)
        raise Crash

    def recovered(self):
        live = {}
        for lane, runs in self.store.lanes().items():
            records = read_all(self.store, runs)
            # Envelopes count up, so this is the order of appending.
            assert [r.envelope for r in records] == sorted(r.envelope for r in records)
            assert sum(run.live_bytes for run in runs) == sum(len(r.body) for r in records)
            assert min(run.earliest for run in runs) == min(r.deadline for r in records)
            live |= {r.position: (lane, *contents(r)) for r in records}
        return live

    def work(self):
        random = self.random
        faults.arm(self.disk, random, within=160)
        for _ in range(random.randrange(60)):
            for _ in range(random.randint(1, 4)):
                random.choice([self.append, self.append, self.settle, self.settle, self.read])()
            self.turns.append({at: kept for at, kept in self.live.items() if kept[1]})
            if random.random() < 0.6:
                self.store.when_durable(partial(self.confirmed, len(self.turns) - 1))
            if random.random() < 0.1:
                self.store._roll_early = True  # Small segments, for merging.
            if random.random() < 0.03:
                faults.fill_for_a_while(self.disk, self.loop, random)
            self.loop.run_for(random.choice([0, 0.001, 0.01, 0.05, 0.05, 1.5]))
        if random.random() < 0.3:
            self.close()

    def close(self):
        closed = []
        self.store.close(lambda: closed.append(True))
        self.loop.run_until(lambda: closed)
        self.confirmed(len(self.turns) - 1)
        self.store.release()
        assert self.disk.open_files == 0

    def confirmed(self, turn):
        self.durable_turn = max(self.durable_turn, turn)

    def append(self):
        random = self.random
        self.serial += 1
        lanes = random.sample(range(6), random.choice([1, 1, 1, 2, 6]))
        persistent = random.random() < 0.8
        envelope = self.serial.to_bytes(4)
        body = random.randbytes(random.choice([0, 10, 100, 400]))
        deadline = random.choice([NEVER, random.randrange(100)])
        positions = self.store.append_shared(lanes, envelope, body, 0, deadline, persistent)
        for lane, position in zip(lanes, positions, strict=True):
            assert position not in self.live
            self.live[position] = (lane, persistent, envelope, body, deadline)

    def settle(self):
        if self.live:
            first = self.random.choice(list(self.live))
            count = min(self.random.choice([1, 1, 3, RUN_SLOTS]), RUN_SLOTS - first % RUN_SLOTS)
            gone = [self.live.pop(at) for at in list(self.live) if first <= at < first + count]
            self.store.settle(first, count, sum(len(kept[3]) for kept in gone))

    def read(self):
        lane = self.random.randrange(6)
        wanted = [(at, kept[1:]) for at, kept in sorted(self.live.items()) if kept[0] == lane]

        def done(records):
            if isinstance(records, StorageError):
                assert "Input/output error" in str(records)
            else:
                assert records
                assert [(r.position, contents(r)) for r in records] == wanted[: len(records)]

        if wanted:
            self.store.reader.read([at for at, _ in wanted], self.random.choice([1, 5000]), done)

    def drain(self):
        """With nothing live, all the space comes back."""
        while self.live:
            self.settle()
        self.disk.room = PLENTY
        self.loop.run_until(lambda: sum("segment" in name for name in self.disk.names()) == 1)
        self.close()


def contents(record):
    return record.persistent, record.envelope, record.body, record.deadline
