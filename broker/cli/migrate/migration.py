"""A whole migration: the report, the definitions, the messages and the final counts."""

import asyncio
import signal
from collections.abc import Callable
from typing import NamedTuple

from leveret.broker.cli.ctl.failure import USAGE, Failure
from leveret.broker.cli.migrate import counting, report
from leveret.broker.cli.migrate.brokers import Broker
from leveret.broker.cli.migrate.mover import Mover, Movers
from leveret.broker.cli.migrate.plan import Plan
from leveret.broker.cli.migrate.queues import PAUSED, Move
from leveret.broker.cli.migrate.report import say
from leveret.broker.cli.migrate.rewriting import Signers
from leveret.broker.client.errors import BrokerError
from leveret.protocol.errors import Code

SOME_REMAIN = 3
INTERRUPTED = 130
# `timeout` and other wrappers pass one signal on twice. A repeat within this time is no new one.
_ECHO_SECONDS = 2


class Options(NamedTuple):
    vhosts: tuple[str, ...]
    follows: bool
    rescan_seconds: float
    drops_user_id: bool
    takes_links: bool
    go_ahead: Callable[[], bool]  # Asked after the report.


class Migration:
    """The coroutines raise Failure."""

    def __init__(self, source: Broker, target: Broker, options: Options) -> None:
        self._source = source
        self._target = target
        self._options = options
        self._plan = Plan(source, target, options.vhosts, options.takes_links)
        self._signers = Signers(target.uri.login, options.drops_user_id)
        self._moves: dict[tuple[str, str], Move] = {}

    async def run(self) -> int:
        """Returns the exit status."""
        try:
            return await self._run()
        finally:
            await self._hang_up()

    async def _hang_up(self) -> None:
        await self._source.close()
        await self._target.close()

    async def _run(self) -> int:
        source, target, plan, options = self._source, self._target, self._plan, self._options
        await source.identify()
        await target.identify()
        if source.cluster_id is not None and source.cluster_id == target.cluster_id:
            raise Failure(USAGE, "the source and the target are the same broker")
        await plan.make()
        await self._check_logins()
        await self._find_queues()
        await asyncio.gather(*map(self._look_at, self._movable()))
        delayed = await counting.delayed_messages(plan)
        report.say_plan(plan, self._sorted(), delayed, options.drops_user_id)
        await self._hang_up()  # A person may take longer than a broker waits for a heartbeat.
        if not options.go_ahead():
            return 0
        report.say_list("The target has refused:", await plan.copy())
        await target.identify()  # The target may have taken the source's name.
        await self._follow_target()
        say()
        say("The definitions are copied.")
        interrupted = await self._move()
        await self._hang_up()  # Once that is answered, the source has every acknowledgement.
        await self._find_queues()
        if plan.links_left:
            await plan.make()  # The target may have taken them, or refused.
        tallies = await counting.tally(source, target, self._sorted())
        is_clear = report.say_outcome(plan, tallies, await counting.delayed_messages(plan))
        if interrupted and not options.follows:
            return INTERRUPTED
        return 0 if is_clear else SOME_REMAIN

    async def _check_logins(self) -> None:
        """Before anything is changed. A vhost that is closed to one is named later."""
        for broker in (self._source, self._target):
            try:
                (await broker.channel(broker.uri.vhost)).close()
            except BrokerError as error:
                if error.code != Code.NOT_ALLOWED:
                    raise Failure(USAGE, f"the {broker.role} at {broker.uri}: {error}") from None

    # What there is to move

    def _sorted(self) -> list[Move]:
        return [move for _, move in sorted(self._moves.items())]

    def _movable(self) -> list[Move]:
        listed = self._source.queues
        return [m for m in self._sorted() if not m.is_left_out and m.queue.key in listed]

    async def _find_queues(self, looks_again: bool = False) -> None:
        plan = self._plan
        await self._source.list_queues()
        for key, queue in self._source.queues.items():
            if key in self._moves:
                self._moves[key].queue = queue
            elif plan.covers(queue.vhost):
                problem = ""
                if queue.is_exclusive:
                    problem = "it is exclusive to a connection, and ends with that"
                elif not plan.has_queue(*key):
                    if looks_again and (queue.vhost, "queue", queue.name) not in plan.absent:
                        continue  # The queue is newer than the plan, and comes with the next look.
                    problem = "it is not among the definitions that carry over"
                self._moves[key] = Move(queue, is_left_out=bool(problem), problem=problem)

    async def _look_at(self, move: Move) -> None:
        try:
            move.backlog = (await self._source.counts(move.queue)).ready
            if move.backlog and move.queue.is_paused:
                move.problem = PAUSED
        except BrokerError as error:
            move.problem = str(error)

    async def _follow_target(self) -> None:
        """The limits of the target's queues, and what its login may do."""
        await self._target.list_queues()
        if self._signers.may_impersonate != self._plan.may_impersonate:
            self._signers.may_impersonate = self._plan.may_impersonate
            self._target.log_in_again()

    # Moving

    async def _move(self) -> bool:
        """Returns whether it was interrupted."""
        options, loop = self._options, asyncio.get_running_loop()
        movers = Movers(self._source, self._target, self._signers, options.follows)

        def let_signals_kill() -> None:
            for number in (signal.SIGINT, signal.SIGTERM):
                loop.remove_signal_handler(number)

        def interrupt() -> None:
            movers.stopping.set()
            loop.call_later(_ECHO_SECONDS, let_signals_kill)

        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, interrupt)
        progress = asyncio.create_task(report.show_progress(self._moves.values()))
        try:
            async with asyncio.TaskGroup() as group:
                while not movers.stopping.is_set():
                    for move in self._movable():
                        if move not in movers.running:
                            movers.running.add(move)
                            mover = Mover(movers, move, self._plan.rehash(move.queue))
                            group.create_task(mover.run())
                    if not options.follows:
                        break
                    await movers.rest(options.rescan_seconds)
                    if not movers.stopping.is_set():
                        await self._rescan()
            return movers.stopping.is_set()
        finally:
            progress.cancel()
            await asyncio.wait([progress])
            if not movers.stopping.is_set():
                movers.stopping.set()
                let_signals_kill()

    async def _rescan(self) -> None:
        """Applications that are still on the source go on declaring things."""
        plan = self._plan
        try:
            await plan.make()
            refused = await plan.copy()
            report.say_list("Will not carry over:", [*plan.left_out, *refused])
            await self._follow_target()
            await self._find_queues(True)
        except Failure as failure:
            say(f"Could not look for new definitions: {' '.join(failure.lines)}")
