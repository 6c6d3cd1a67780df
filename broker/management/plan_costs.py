"""The messages that each step of a plan would drop or dead-letter, as previews count them.

Those that it moves or cuts off are at risk, unless they are sure to survive.
"""

from collections import Counter, defaultdict

from leveret.broker.core.pacing import Pace
from leveret.broker.definitions.planning import Plan, Step
from leveret.broker.management.impact import Impact
from leveret.broker.management.plan_risks import Prospect, unsettled_by
from leveret.broker.management.rerouting import Rerouting
from leveret.broker.queues.queue import Queue
from leveret.broker.routing.exchange import Exchange
from leveret.broker.state.changes import messages_in
from leveret.broker.state.node import Node
from leveret.broker.state.records import (
    BindingRecord,
    ExchangeRecord,
    Key,
    PolicyRecord,
    QueueRecord,
    key_of,
)
from leveret.broker.state.vhost import messages_of


class Costs:
    """`by_key` has the fields of `totals`, and `expires_with`, for the steps that have any."""

    def __init__(self, node: Node, pace: Pace) -> None:
        self.by_key: dict[Key, Counter[str]] = defaultdict(Counter)
        self.totals = Counter(dropped=0, set_aside=0, dead_lettered=0, at_risk=0)
        self._node = node
        self._pace = pace
        self._rerouting = Rerouting(node, pace)
        self._impact = Impact(pace, self._rerouting)
        self._prospects: dict[str, Prospect] = {}  # By vhost.

    async def count(self, plan: Plan) -> None:
        async for step in self._pace.over(plan.steps):
            self._note(step)
        async for record, verb, _ in self._pace.over(plan.steps):
            if verb == "add" and isinstance(record, BindingRecord):
                self._count_replayed(record)
        with self._rerouting:
            for prospect in self._prospects.values():
                async for queue in self._pace.over(list(prospect.vhost.queues.values())):
                    if queue.total():
                        await self._count_shed(prospect, queue)
                async for exchange in self._pace.over(list(prospect.vhost.exchanges.values())):
                    if exchange.delays is not None:
                        await self._count_delayed(prospect, exchange)

    def _charge(self, key: Key, cost: str, messages: int) -> None:
        if messages:
            self.by_key[key][cost] += messages
            self.totals[cost] += messages

    def _note(self, step: Step) -> None:
        record, verb, _ = step
        self._rerouting.note(record, verb == "remove")
        if verb == "remove":
            self._charge(key_of(record), "dropped", messages_in(self._node.registry, record))
        if isinstance(record, PolicyRecord | QueueRecord | ExchangeRecord | BindingRecord) and (
            vhost := self._node.vhosts.get(record.vhost)
        ):
            if vhost.name not in self._prospects:
                self._prospects[vhost.name] = Prospect(vhost, self._pace)
            self._prospects[vhost.name].note(step)

    def _count_replayed(self, binding: BindingRecord) -> None:
        """A history that goes to a new binding may push out as many others."""
        if (prospect := self._prospects.get(binding.vhost)) is None:
            return
        source = prospect.vhost.exchanges.get(binding.source)
        if source is None or source.history is None:
            return
        if not prospect.keeps_all(binding.destination_type, binding.destination):
            self._charge(key_of(binding), "at_risk", len(source.history.messages))

    async def _count_delayed(self, prospect: Prospect, exchange: Exchange) -> None:
        is_waiting = messages_of(exchange) and prospect.governance(exchange) is not None
        if is_waiting and (cause := await prospect.cut_after(exchange)):
            self._charge(cause, "at_risk", messages_of(exchange))

    async def _count_shed(self, prospect: Prospect, queue: Queue) -> None:
        governance = prospect.governance(queue)
        if governance is None:
            return
        row = await self._impact.of_one(prospect.vhost, queue, prospect.governance)
        if not row:
            return
        costs: dict[str, int] = {}
        for cost in ("dropped", "set_aside", "dead_lettered", "expires_with"):
            messages = row.get(cost, 0)
            assert isinstance(messages, int)
            costs[cost] = messages
        rules = queue.rules_for(governance.settings(queue))
        leaving = costs["dead_lettered"] + unsettled_by(queue, rules)
        if costs["expires_with"]:
            costs["at_risk"] = max(costs["expires_with"] - costs["dropped"], 0)
        elif leaving and not await prospect.is_sure(rules.dead_letters):
            costs["at_risk"] = leaving
        cause = prospect.cause(queue)
        for cost, messages in costs.items():
            self._charge(cause, cost, messages)
