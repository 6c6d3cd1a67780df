"""Workers on one queue with groups and retries, while the broker loses its power.

The workers answer in transactions, so they know which answers a crash must not undo. Each key's
messages must come in order, no more of them at once than allowed, and no retry before its time.
"""

from collections import deque
from dataclasses import dataclass

from tests.crash import faults
from tests.crash.lives import Lives
from tests.crash.loop import Crash

DELAYS = [0.05, 2, 30]


@dataclass
class Job:
    key: str
    number: int
    is_confirmed: bool = False
    may_be_done: bool = False  # An ack has been sent.
    is_done: bool = False  # That ack's commit has been answered.
    is_held: bool = False
    failures: int = 0  # As far as their commits have been answered.
    not_before: float = 0


class Worker:
    def __init__(self, simulation, prefetch):
        self.simulation, self.held, self.committing = simulation, {}, deque()
        self.client = simulation.machine.connect(self.on_event)
        simulation.clients.append(self.client)
        self.client.call("tx.select")
        self.client.call("basic.qos", prefetch_count=prefetch)
        self.client.send("basic.consume", queue="q", consumer_tag="w", nowait=True)

    def on_event(self, method):
        if method.name == "basic.deliver":
            self.held[method.delivery_tag] = self.simulation.check(method)
        elif method.name == "tx.commit-ok":
            job, sent_at, is_ack = self.committing.popleft()
            job.is_done |= is_ack
            if not is_ack:
                job.failures += 1
                job.not_before = sent_at + DELAYS[min(job.failures, len(DELAYS)) - 1]
        elif method.name == "connection.close":
            raise Crash

    def answer(self, tag, is_ack):
        job = self.held.pop(tag)
        job.is_held = False
        job.may_be_done |= is_ack
        self.committing.append((job, self.simulation.machine.loop.now, is_ack))
        if is_ack:
            self.client.send("basic.ack", delivery_tag=tag)
        else:
            self.client.send("basic.nack", delivery_tag=tag, requeue=True)
        self.client.send("tx.commit")


class ScheduleSimulation(Lives):
    def __init__(self, seed):
        super().__init__(seed)
        random = self.random
        self.limit = random.choice([1, 1, 3])
        self.arguments = {
            "x-queue-type": random.choice(["classic", "quorum"]),
            "x-group-by": "header:key",
            "x-group-concurrency": self.limit,
            "x-retry-delays": [int(1000 * delay) for delay in DELAYS],
            **random.choice([{}, {"x-delivery-rate": 200}]),
        }
        self.jobs = {key: [] for key in "abcdef"[: random.choice([1, 2, 6])]}
        self.is_paused = False  # None while a crash could leave it either way.

    def begin(self):
        self.unconfirmed, self.confirmed = deque(), 0
        for job in self.all_jobs():
            job.is_held = False
        self.clients.append(publisher := self.machine.connect(self.on_confirm))
        publisher.call("confirm.select")
        publisher.call("queue.declare", queue="q", durable=True, arguments=self.arguments)
        if self.machine.node.vhosts["/"].queues["q"].statistics().retrying:
            self.seen.add("a wait outlasts a crash")
        self.workers = [Worker(self, prefetch) for prefetch in (1, 10)]

    def all_jobs(self):
        return [job for jobs in self.jobs.values() for job in jobs]

    def on_confirm(self, method):
        if method.name == "basic.ack":
            for _ in range(method.delivery_tag - self.confirmed):
                self.unconfirmed.popleft().is_confirmed = True
            self.confirmed = method.delivery_tag

    def check(self, delivery):
        key, number = delivery.body.decode().split()
        jobs, now = self.jobs[key], self.machine.loop.now
        job = jobs[int(number)]
        assert not self.is_paused, f"delivered during a pause: {job}"
        assert not job.is_done and not job.is_held, f"twice: {job}"
        assert now >= job.not_before - 0.001, f"early, at {now}: {job}"
        count = delivery.headers.get("x-acquired-count")
        assert (count.value if count else 0) >= job.failures, f"uncounted: {job}"
        ahead = [each for each in jobs[: job.number] if each.is_confirmed and not each.may_be_done]
        assert len(ahead) < self.limit, f"order: {job} before {ahead}"
        out = [each for each in jobs if each.is_held or each.not_before - 0.001 > now]
        assert len(out) < self.limit, f"concurrency: {job} beside {out}"
        job.is_held = True
        self.seen.add(f"a delivery after {min(job.failures, len(DELAYS))} failures")
        return job

    # What happens in a life

    def trouble(self):
        random, loop = self.random, self.machine.loop
        faults.arm(self.disk, random, within=500)
        actions = {
            lambda: self.publish(random.choice([1, 1, 1, 25])): 4,
            lambda: self.answer(random.random() < 0.6): 12,
            lambda: loop.run_for(random.choice([0, 0.001, 0.01, 0.1, 1.1])): 10,
            lambda: self.pause(random.random() < 0.25): 0.5,
            lambda: faults.fill_for_a_while(self.disk, loop, random): 0.1,
        }
        for action in random.choices(list(actions), actions.values(), k=random.randrange(150)):
            action()

    def publish(self, count):
        for _ in range(count):
            key = self.random.choice(list(self.jobs))
            self.jobs[key].append(job := Job(key, len(self.jobs[key])))
            self.unconfirmed.append(job)
            body = f"{key} {job.number}".encode().ljust(self.random.choice([0, 300]))
            self.clients[0].publish("q", body, delivery_mode=2, headers={"key": key})

    def answer(self, is_ack):
        worker = self.random.choice(self.workers)
        if worker.held:
            worker.answer(self.random.choice(list(worker.held)), is_ack)

    def pause(self, paused):
        async def change():
            self.machine.operations().pause_queue("q", paused)

        self.is_paused = None
        self.machine.ask(change())
        self.machine.loop.run_for(0.2)
        # Deliveries from before the pause may still wait behind an answer to a commit.
        if not any(worker.committing for worker in self.workers):
            self.is_paused = paused

    def calm(self):
        self.pause(False)

        def is_through():
            for worker in self.workers:
                for tag in list(worker.held):
                    worker.answer(tag, True)
            return not self.machine.node.vhosts["/"].queues["q"].total()

        self.machine.loop.run_until(is_through, 600)
        lost = [job for job in self.all_jobs() if job.is_confirmed and not job.may_be_done]
        assert not lost, f"lost: {lost}"
        self.machine.loop.run_for(5)
        owner = self.machine.node.vhosts["/"].queues["q"].owner
        left = [lane & 511 for lane in self.machine.node.store.lanes() if lane >> 9 == owner]
        assert not left, f"the log still has records of these uses: {left}"
