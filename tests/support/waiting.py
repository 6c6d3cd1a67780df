"""Waiting on a condition, so that no test depends on how fast the machine is."""

import asyncio
import inspect
import time

POLL_SECONDS = 0.005


def wait_until(condition, timeout=15, pause=POLL_SECONDS):
    """Return the first true result of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout} s"
        time.sleep(pause)
    return result


async def eventually(condition, timeout=15):
    """`wait_until` for async tests; `condition` may be a coroutine function."""
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        assert time.monotonic() < deadline, f"still {result!r} after {timeout} s"
        await asyncio.sleep(POLL_SECONDS)
