"""Lets a coroutine wait for a blocking job on one of the disk's workers."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from leveret.storage.worker import Worker

T = TypeVar("T")


def work(worker: Worker, job: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    """If the future is cancelled, the job runs all the same."""
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()

    def done(result: Any) -> None:
        if not future.done():
            (future.set_exception if isinstance(result, Exception) else future.set_result)(result)

    worker.submit(partial(job, *arguments), done)
    return future


async def pause(until: asyncio.Event, seconds: float) -> None:
    """The event cuts the pause short, and is cleared."""
    timer = asyncio.get_running_loop().call_later(seconds, until.set)
    try:
        await until.wait()
    finally:
        timer.cancel()
        until.clear()
