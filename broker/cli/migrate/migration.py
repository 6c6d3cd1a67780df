"""A whole migration: the report, the definitions, the messages and the final counts."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from leveret.broker.cli.ctl.failure import USAGE, Failure
from leveret.broker.cli.migrate import report
from leveret.broker.cli.migrate.brokers import STATISTICS_SECONDS, Broker
from leveret.broker.cli.migrate.mover import Mover
from leveret.broker.cli.migrate.moving import Signing, Task
from leveret.broker.cli.migrate.plan import Plan
from leveret.broker.cli.migrate.report import Tally, say, subject
from leveret.broker.cli.terminal import amount
from leveret.broker.client.errors import BrokerError
from leveret.broker.routing.exchange import DELAYED
from leveret.protocol.errors import Code

SOME_REMAIN = 3
INTERRUPTED = 130

_FEW_DELIVERIES = 5


class Wishes(NamedTuple):
    vhosts: tuple[str, ...]
    follows: bool
    rescan_seconds: float
    drops_user_id: bool
    go_ahead: Callable[[], bool]  # Asked after the report.


class Migration:
    """Its coroutines raise Failure."""

    def __init__(self, source: Broker, target: Broker, wishes: Wishes) -> None:
        self._source = source
        self._target = target
        self._wishes = wishes
        self._plan = Plan(source, target, wishes.vhosts)
        self._tasks: dict[tuple[str, str], Task] = {}
        self._closed_vhosts: dict[str, str] = {}

    async def run(self) -> int:
        """Returns the exit status."""
        try:
            return await self._run()
        finally:
            await self._source.close()
            await self._target.close()

    async def _run(self) -> int:
        source, target, plan = self._source, self._target, self._plan
        await source.identify()
        await target.identify()
        if source.cluster_id is not None and source.cluster_id == target.cluster_id:
            raise Failure(USAGE, "the source and the target are the same broker")
        await plan.make()
        await self._check_logins()
        tasks = await self._find_queues()
        report.say_plan(plan, tasks, (await self._out_of_reach())[0], self._notes(tasks))
        # A person may take longer than the brokers would wait for a heartbeat.
        await source.close()
        await target.close()
        if not self._wishes.go_ahead():
            return 0
        report.say_list("The target has refused:", await plan.copy())
        await target.identify()  # It may have taken the source's name.
        say()
        say("The definitions are copied.")
        for task in tasks:
            if not task.problem:
                await self._look_at(task)  # The counts are from before "Go ahead?" was asked.
        interrupted = await self._move(tasks)
        status = await self._count()
        return INTERRUPTED if interrupted and not self._wishes.follows else status

    async def _check_logins(self) -> None:
        """Before anything is changed. A vhost that is closed to one is named later."""
        for broker in (self._source, self._target):
            try:
                channel = await broker.channel(broker.uri.vhost)
                broker.owner(channel).close_channel(channel)
            except BrokerError as error:
                if error.code != Code.NOT_ALLOWED:
                    raise Failure(USAGE, f"the {broker.role} at {broker.uri}: {error}") from None

    # What there is to move

    async def _find_queues(self, looks_again: bool = False) -> list[Task]:
        """Those that are new since the last call."""
        plan, found = self._plan, []
        for facts in await self._source.queues():
            key = facts["vhost"], facts["name"]
            known = self._tasks.get(key)
            if known is not None and known.is_gone and looks_again:
                known.problem, known.is_gone = "", False
                found.append(known)
            if key[0] not in plan.vhosts or known is not None:
                continue
            task = Task(facts, facts.get("messages") or 0)
            if facts.get("exclusive"):
                task.problem = "it is exclusive to a connection, and ends with that"
            elif key[0] in self._closed_vhosts:
                task.problem = self._closed_vhosts[key[0]]
            else:
                await self._look_at(task)
            if not (plan.has_queue(*key) or task.problem):
                if (key[0], "queue", key[1]) not in plan.absent and looks_again:
                    continue  # It is newer than the definitions, and comes with the next look.
                task.problem = "it is not among the definitions that carry over"
            self._tasks[key] = task
            found.append(task)
        return sorted(found, key=lambda task: (task.vhost, task.name))

    async def _look_at(self, task: Task) -> None:
        try:
            task.ready = (await self._source.counts(task.vhost, task.name))[0]
        except BrokerError as error:
            task.problem = f"the source: {error}"
            if error.code == Code.NOT_ALLOWED:
                self._closed_vhosts[task.vhost] = task.problem

    async def _out_of_reach(self) -> tuple[list[str], int]:
        """Messages that no client can take, and how many of them are known of."""
        lines, known = [], 0
        columns = "vhost,name,type,messages_delayed"
        for each in await self._source.ask("GET", "exchanges", columns=columns):
            count = each.get("messages_delayed")
            if each["type"] == DELAYED and each["vhost"] in self._plan.vhosts and count != 0:
                known += count or 0
                lines.append(
                    f"{amount(count, 'message') if count else 'any messages'} in delayed exchange "
                    f"'{each['name']}' in vhost '{each['vhost']}': each can move only once it is "
                    "due, with --follow or another run"
                )
        for task in self._tasks.values():
            if count := task.facts.get("messages_dlx"):
                known += count
                lines.append(f"{amount(count, 'dead letter')} that {subject(task)} still keeps")
        return lines, known

    def _notes(self, tasks: list[Task]) -> list[str]:
        notes, login = [], self._target.login
        if not (self._plan.may_impersonate or self._wishes.drops_user_id):
            notes.append(
                f"user '{login}' lacks the tag impersonator on the target, so a queue stops at a "
                "message with another user's user_id, unless you add --drop-user-id"
            )
        if self._target.product != "Leveret":
            notes.append("a message keeps its routing key, but not the name of its exchange")
        for task in tasks:
            if task.ready and not task.problem:
                if task.rule("message-ttl") is not None:
                    notes.append(f"the messages of {subject(task)} begin their TTL again")
                limit = task.rule("delivery-limit")
                if isinstance(limit, int) and 0 <= limit < _FEW_DELIVERIES:
                    notes.append(
                        f"{subject(task)} has a delivery limit of {limit}, and a run that is "
                        "killed or refused counts as a delivery of the messages that it held"
                    )
        return notes

    # Moving

    async def _move(self, tasks: list[Task]) -> bool:
        """Returns whether it was interrupted."""
        wishes, loop = self._wishes, asyncio.get_running_loop()
        signing = Signing(self._plan.may_impersonate, wishes.drops_user_id)
        mover = Mover(self._source, self._target, signing, wishes.follows)

        def interrupt() -> None:
            mover.stopping.set()
            for number in (signal.SIGINT, signal.SIGTERM):
                loop.remove_signal_handler(number)  # A second one does not wait.

        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, interrupt)
        progress = asyncio.create_task(report.show_progress(mover.tasks))
        try:
            async with asyncio.TaskGroup() as group:
                while True:
                    for task in tasks:
                        if not task.problem:
                            mover.tasks.add(task)
                            group.create_task(mover.run(task))
                    if not wishes.follows:
                        break
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(wishes.rescan_seconds):
                            await mover.stopping.wait()
                            break
                    tasks = await self._rescan()
            return mover.stopping.is_set()
        finally:
            progress.cancel()
            await asyncio.wait([progress])
            interrupt()

    async def _rescan(self) -> list[Task]:
        """Applications that are still on the source go on declaring things."""
        plan = self._plan
        try:
            await plan.make()
            refused = await plan.copy()
            report.say_list("Will not carry over:", [*plan.left_out, *refused])
            return await self._find_queues(True)
        except Failure as failure:
            say(f"Could not look for new definitions: {' '.join(failure.lines)}")
            return []

    # The end

    async def _count(self) -> int:
        await self._find_queues()
        unacknowledged = await self._unacknowledged()
        tallies = [
            Tally(
                task,
                await _ready_at(self._source, task),
                unacknowledged.get(key, 0),
                await _ready_at(self._target, task),
            )
            for key, task in sorted(self._tasks.items())
        ]
        report.say_tallies(tallies)
        lines, left = await self._out_of_reach()
        report.say_list("Out of reach:", lines)
        for task, at_source, held, _ in tallies:
            if task.problem or not task.is_stream:
                left += held + (task.facts.get("messages") or 0 if at_source is None else at_source)
        moved = amount(sum(task.moved for task in self._tasks.values()), "message")
        say()
        # `left` may miss a stream's messages, since its count trails.
        is_cut_short = any(task.is_stream and task.problem for task in self._tasks.values())
        remain = f"{left:,}" if left else "Some" if is_cut_short else "None"
        say(f"Moved {moved}. {remain} remain on the source.")
        return SOME_REMAIN if left or is_cut_short else 0

    async def _unacknowledged(self) -> dict[tuple[str, str], int]:
        """By queue. RabbitMQ may count our own deliveries for a few seconds more, so this waits."""
        give_up_at = time.monotonic() + STATISTICS_SECONDS * (self._source.product != "Leveret")
        while True:
            counts, is_stale = {}, False
            for facts in await self._source.queues():
                if task := self._tasks.get(key := (facts["vhost"], facts["name"])):
                    task.facts = facts
                    counts[key] = facts.get("messages_unacknowledged") or 0
                    is_stale = is_stale or bool(counts[key] and task.moved)
            if not is_stale or time.monotonic() > give_up_at:
                return counts
            await asyncio.sleep(0.5)


async def _ready_at(broker: Broker, task: Task) -> int | None:
    try:
        return (await broker.counts(task.vhost, task.name))[0]
    except BrokerError as error:
        return 0 if error.code == Code.NOT_FOUND and broker.role == "source" else None
