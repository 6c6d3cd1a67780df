"""Watches memory and disk. While either is short, publishers are blocked and consumers go on."""

import logging
import os
import resource
import sys
from collections.abc import Callable

from leveret.broker.core.memory import Memory
from leveret.broker.core.settings import MIB, Settings
from leveret.broker.state.vhost import VirtualHost
from leveret.storage.store import Store

MEMORY = "memory"
DISK = "disk"
DATABASE = "database"

_TRIM_STEP = 16 * MIB

log = logging.getLogger("leveret.alarms")


class _ResidentMemory:
    """Keeps its file open, so that it still works when descriptors have run out."""

    def __init__(self) -> None:
        self._statm = os.open("/proc/self/statm", os.O_RDONLY) if sys.platform == "linux" else None

    def read(self) -> int:
        if self._statm is None:
            # Other systems offer only the peak, which would never clear the alarm.
            return 0
        return int(os.pread(self._statm, 100, 0).split()[1]) * resource.getpagesize()

    def close(self) -> None:
        if self._statm is not None:
            os.close(self._statm)
            self._statm = None


def _return_freed_memory() -> None:
    """glibc keeps what was freed, which would count towards the alarm and hold it on."""
    import ctypes

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Alarms:
    def __init__(self, settings: Settings, store: Store, memory: Memory, total_memory: int) -> None:
        self.total_memory = total_memory
        self.memory_limit = settings.memory_limit_bytes or int(
            settings.memory_limit_ratio * total_memory
        )
        ratio = settings.disk_free_limit_ratio
        self.disk_free_limit = (
            settings.disk_free_limit_bytes if ratio is None else int(ratio * total_memory)
        )
        self.raised: set[str] = set()
        self.forced: set[str] = set()  # Raised whatever the measurements say, for tests.
        self.lacks_database = False  # The leader of a cluster cannot renew its lease.
        self.on_change: list[Callable[[], None]] = []
        self._store = store
        self._memory = memory
        self._resident = _ResidentMemory()
        self._trimmed_at = self.memory_used() + 2 * _TRIM_STEP

    def memory_used(self) -> int:
        """Resident memory on Linux. Elsewhere only messages are counted."""
        return self._resident.read() or self._memory.used

    def blocks(self, vhost: VirtualHost) -> bool:
        return bool(self.raised) or vhost.blocked

    def reason(self, vhost: VirtualHost | None = None) -> str:
        """As `connection.blocked` gives it."""
        if not self.raised and vhost is not None and vhost.blocked:
            return f"low on {MEMORY}"
        if DATABASE in self.raised:
            return "the cluster's database cannot be reached"
        return f"low on {' & '.join(sorted(self.raised))}" if self.raised else ""

    def check(self) -> None:
        if self.memory_used() > min(self.memory_limit, self._trimmed_at + _TRIM_STEP):
            _return_freed_memory()
            self._trimmed_at = self.memory_used() + _TRIM_STEP // 2
        used, free = self.memory_used(), self._store.free_bytes()
        raised = set(self.forced)
        if used > self.memory_limit:
            raised.add(MEMORY)
        if free < self.disk_free_limit or self._store.is_disk_full():
            raised.add(DISK)
        if self.lacks_database:
            raised.add(DATABASE)
        self._memory.follow_alarm(self.memory_limit, MEMORY in raised)
        if raised == self.raised:
            return
        figures = {
            MEMORY: f"{used // MIB} MiB used, limit {self.memory_limit // MIB} MiB",
            DATABASE: "by the cluster's lease",
            DISK: f"{free // MIB} MiB free, limit {self.disk_free_limit // MIB} MiB",
        }
        for alarm in sorted(raised - self.raised):
            log.warning("%s alarm raised (%s): publishers are blocked", alarm, figures[alarm])
        for alarm in sorted(self.raised - raised):
            log.info("%s alarm cleared (%s)", alarm, figures[alarm])
        self.raised = raised
        self.announce()

    def announce(self) -> None:
        """Which publishers are blocked has changed."""
        for callback in self.on_change:
            callback()

    def close(self) -> None:
        self._resident.close()
