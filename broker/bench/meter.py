"""Times a run, and reads what it cost this process and the broker's."""

import math
import os
import time
from dataclasses import dataclass
from pathlib import Path

# From this share of a core, the generator had next to no time left to wait for the broker.
_SATURATED = 0.9


@dataclass(frozen=True)
class Result:
    workload: str
    unit: str
    count: int
    seconds: float
    rate: float
    #: The generator's share of one core, and whether that was so high as to cap the rate.
    client_cpu: float
    client_bound: bool
    latency_ms: dict[str, float] | None
    broker_cpu_us_each: float | None
    broker_resident_mib: float | None


def cpu_seconds(pid: int) -> float:
    """The time that all of a process's threads have run, finer than /proc's 10 ms ticks."""
    # Python lacks clock_getcpuclockid, and this is the id that it gives on Linux.
    return time.clock_gettime(~pid << 3 | 2)


def resident_mib(pid: int) -> float:
    pages = int(Path(f"/proc/{pid}/statm").read_bytes().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / (1 << 20)


def percentiles_ms(latencies: list[float]) -> dict[str, float]:
    ranked = sorted(latencies)
    shares = {"p50": 500, "p99": 990, "p99.9": 999, "max": 1000}
    return {
        name: 1000 * ranked[math.ceil(len(ranked) * per_mille / 1000) - 1]
        for name, per_mille in shares.items()
    }


class Meter:
    """Starts when it is made."""

    def __init__(self, broker_pid: int | None) -> None:
        self._pid = broker_pid
        self._broker_cpu = cpu_seconds(broker_pid) if broker_pid else 0.0
        self._resident = 0.0
        self._own_cpu = time.process_time()
        self.started = time.monotonic()

    def sample(self) -> None:
        if self._pid:
            self._resident = max(self._resident, resident_mib(self._pid))

    def result(
        self, workload: str, unit: str, count: int, latencies: list[float] | None = None
    ) -> Result:
        seconds = time.monotonic() - self.started
        share = (time.process_time() - self._own_cpu) / seconds
        self.sample()
        pid = self._pid
        return Result(
            workload,
            unit,
            count,
            seconds,
            rate=count / seconds,
            client_cpu=share,
            client_bound=share >= _SATURATED,
            broker_cpu_us_each=1e6 * (cpu_seconds(pid) - self._broker_cpu) / count if pid else None,
            broker_resident_mib=self._resident if pid else None,
            latency_ms=percentiles_ms(latencies) if latencies else None,
        )
