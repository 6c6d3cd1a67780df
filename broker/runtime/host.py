"""How much of the machine this process may use, in a container too."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_GROUPS = Path("/sys/fs/cgroup")
_OWN = Path("/proc/self/cgroup")


def _folders(controller: str, groups: Path, own: Path) -> Iterator[Path]:
    """Those of this process's control group and its parents, in either version of cgroups."""
    for line in own.read_text().splitlines() if own.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = groups / controller if controllers else groups
            group = Path(path.lstrip("/"))
            yield from (root / folder for folder in (group, *group.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Empty if a file is absent, as above a container's own group, or says "max" for no limit."""
    with contextlib.suppress(OSError, ValueError):
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    return []


def total_memory(groups: Path = _GROUPS, own: Path = _OWN) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _folders("memory", groups, own):
        limits += _numbers(folder, "memory.max") or _numbers(folder, "memory.limit_in_bytes")
    return min(limits)


def usable_cores(groups: Path = _GROUPS, own: Path = _OWN) -> float:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    limits = [float(cores)]
    for folder in _folders("cpu", groups, own):
        old_names = "cpu.cfs_quota_us", "cpu.cfs_period_us"
        match _numbers(folder, "cpu.max") or _numbers(folder, *old_names):
            case [quota, period] if quota > 0:
                limits.append(quota / period)
    return min(limits)
