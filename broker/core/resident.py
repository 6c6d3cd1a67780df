"""The memory that the process holds, as the system counts it."""

import os
import resource
import sys


class ResidentMemory:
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


def return_freed_memory() -> None:
    """glibc keeps what was freed, which would count towards the alarm and hold it on."""
    import ctypes

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
