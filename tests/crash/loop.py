"""An event loop and disk workers on virtual time, so that a seed replays a run exactly."""

import asyncio
import contextlib
import heapq
import itertools
from collections import deque

from leveret.storage.worker import outcome


class Crash(BaseException):
    """The process is gone, so no `except Exception` may tidy up."""


class Timer:
    def __init__(self, callback, args):
        self.callback = callback
        self.args = args

    def cancel(self):
        self.callback = None


class VirtualLoop(asyncio.AbstractEventLoop):
    """Enough of one to run tasks. What a callback or a spawned task raises ends the run."""

    def __init__(self, now=0.0):
        self.now = now
        self._timers = []
        self._order = itertools.count()
        self._tasks = []

    def call_later(self, delay, callback, *args, context=None):
        timer = Timer(callback, args)
        heapq.heappush(self._timers, (self.now + max(delay, 0), next(self._order), timer))
        return timer

    def call_soon(self, callback, *args, context=None):
        return self.call_later(0, callback, *args)

    call_soon_threadsafe = call_soon

    def call_at(self, when, callback, *args, context=None):
        return self.call_later(when - self.now, callback, *args)

    def time(self):
        return self.now

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        """Only tasks that a crash has left unfinished come here."""

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, work, **options):
        self._tasks = [task for task in self._tasks if not task.done()]
        self._tasks.append(asyncio.Task(work, loop=self))
        return self._tasks[-1]

    def spawn(self, work):
        task = self.create_task(work)
        task.add_done_callback(lambda task: task.result())
        return task

    def run_until_complete(self, work):
        task = self.create_task(work)
        self.run_until(task.done)
        return task.result()

    def close(self):
        """Now, and not whenever the garbage collector finds them."""
        for task in list(self._tasks):
            # One that waits again as it cleans up takes another try.
            while task.get_coro().cr_frame is not None:
                with contextlib.suppress(Exception, Crash):
                    task.get_coro().close()

    def run_for(self, seconds, after_each=lambda: None):
        self._run(after_each, seconds)

    def run_until(self, condition, timeout=60):
        assert self._run(condition, timeout), f"still waiting after {timeout} virtual seconds"

    def next_time(self):
        return self._timers[0][0] if self._timers else float("inf")

    def step(self):
        """Run the first timer now, however late it is."""
        timer, outer = heapq.heappop(self._timers)[2], asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        try:
            if timer.callback:
                timer.callback(*timer.args)
        finally:
            asyncio._set_running_loop(outer)

    def _run(self, condition, seconds):
        outer = asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        try:
            return self._run_timers(condition, self.now + seconds)
        finally:
            asyncio._set_running_loop(outer)

    def _run_timers(self, condition, end):
        while not condition():
            if not self._timers or self._timers[0][0] > end:
                self.now = end
                return False
            self.now, _, timer = heapq.heappop(self._timers)
            if timer.callback:
                timer.callback(*timer.args)
        return True


class VirtualWorker:
    """Stands for a thread: time passes before a job acts, and again before the loop hears of it."""

    def __init__(self, loop, latency):
        self._loop = loop
        self._latency = latency
        self._jobs = deque()
        self._stopped = False

    def submit(self, job, done):
        self._jobs.append((job, done))
        if len(self._jobs) == 1:
            self._loop.call_later(self._latency(), self._work)

    def share_core(self, sharing):
        pass

    def _work(self):
        if not self._stopped:
            self._loop.call_later(self._latency(), self._report, outcome(self._jobs[0][0]))

    def _report(self, result):
        _, done = self._jobs.popleft()
        if self._jobs:
            self._loop.call_later(self._latency(), self._work)
        if not self._stopped:
            done(result)

    def stop(self):
        self._stopped = True
