"""A simulation of one broker that crashes several times, and then is left in peace."""

import contextlib
from random import Random

from leveret.broker.core.settings import Settings
from leveret.storage.errors import StorageError
from tests.crash import faults
from tests.crash.disk import PLENTY, SimulatedDisk
from tests.crash.loop import Crash
from tests.crash.machine import Machine

LIVES = 4


class Lives:
    """A subclass connects its clients in `begin`. Then comes `trouble` or, at last, `calm`."""

    def __init__(self, seed):
        self.random = random = Random(seed)
        self.disk = SimulatedDisk(Random(seed))
        self.disk.cache_hits = random.choice([0, 0.8, 1])
        self.settings = Settings(
            segment_bytes=random.choice([4000, 64_000]),
            message_memory_bytes=random.choice([1, 20_000, 64 << 20]),
            disk_free_limit_bytes=0,
            memory_limit_bytes=PLENTY,
        )
        self.now = 0.0
        self.seen = self.disk.seen

    def run(self):
        for _ in range(LIVES):
            with contextlib.suppress(Crash):
                self.live(self.trouble)
            faults.end_life(self.disk, self.random)
        self.live(self.calm)
        return self.seen

    def live(self, act):
        self.machine, self.clients = None, []  # The AMQP clients, which keep their errors.
        try:
            with Machine(self.settings, self.disk, self.failed, self.now) as self.machine:
                self.begin()
                act()
        except StorageError as error:
            assert "Input/output error" in str(error), error
        finally:
            self.now = self.machine.loop.now + 0.01 if self.machine else self.now
            for client in self.clients:
                if client.errors:
                    raise client.errors[0]

    def failed(self, error):
        assert "Input/output error" in str(error), error
        raise Crash
