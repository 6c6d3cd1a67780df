"""Which core a thread runs on. Only Linux lets us ask and choose."""

import contextlib
import ctypes
import os
import sys

ANY_CORE = -1

_LIBC = ctypes.CDLL(None)


def give_way() -> None:
    """Let other threads have this core. Python 3.11's `os.sched_yield` keeps the interpreter."""
    _LIBC.sched_yield()


if sys.platform == "linux":

    def current_core() -> int:
        return int(_LIBC.sched_getcpu())

    def confine(thread_id: int, core: int) -> None:
        """Keep a thread to one core or, with `ANY_CORE`, to those that the caller may use."""
        # Pinning is only ever a gain in speed, which a sandbox is free to refuse.
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                # A thread that pushed the caller aside would only find the interpreter taken.
                policy = os.SCHED_OTHER if core == ANY_CORE else os.SCHED_BATCH
                os.sched_setscheduler(thread_id, policy, os.sched_param(0))
            os.sched_setaffinity(thread_id, os.sched_getaffinity(0) if core == ANY_CORE else {core})

else:

    def current_core() -> int:
        return ANY_CORE

    def confine(thread_id: int, core: int) -> None:
        pass
