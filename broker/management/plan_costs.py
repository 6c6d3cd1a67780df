"""The messages that each step of a plan would drop or dead-letter, as previews count them."""

from collections import Counter, defaultdict

from leveret.broker.core.pacing import Pace
from leveret.broker.definitions.planning import Plan, Step
from leveret.broker.management.impact import Governance, Impact
from leveret.broker.management.rerouting import Rerouting
from leveret.broker.queues.queue import Queue
from leveret.broker.state.changes import messages_in
from leveret.broker.state.node import Node
from leveret.broker.state.policies import Policy, best_match
from leveret.broker.state.records import (
    Key,
    OperatorPolicyRecord,
    PolicyRecord,
    QueueRecord,
    key_of,
    policy_key,
)
from leveret.broker.state.vhost import VirtualHost


class Costs:
    """`by_key` has `dropped`, `dead_lettered` and `expires_with` for the steps that have any."""

    def __init__(self, node: Node, pace: Pace) -> None:
        self.by_key: dict[Key, Counter[str]] = defaultdict(Counter)
        self.totals = Counter(dropped=0, dead_lettered=0)
        self._node = node
        self._pace = pace
        self._rerouting = Rerouting(node, pace)
        self._impact = Impact(pace, self._rerouting)
        self._steps: dict[Key, Step] = {}  # Those that bear on the rules of existing queues.
        self._policies: dict[tuple[str, bool], dict[str, Policy]] = {}  # As they will be.

    async def count(self, plan: Plan) -> None:
        async for step in self._pace.over(plan.steps):
            self._note(step)
        with self._rerouting:
            for name in sorted({key[1] for key in self._steps}):
                if vhost := self._node.vhosts.get(name):
                    async for queue in self._pace.over(list(vhost.queues.values())):
                        if queue.total():
                            await self._count_shed(vhost, queue)

    def _charge(self, key: Key, cost: str, messages: int) -> None:
        if messages:
            self.by_key[key][cost] += messages
            self.totals[cost] += messages

    def _policies_of(self, vhost: VirtualHost, operator: bool) -> dict[str, Policy]:
        if (vhost.name, operator) not in self._policies:
            self._policies[vhost.name, operator] = dict(vhost.policies.by_name(operator))
        return self._policies[vhost.name, operator]

    def _note(self, step: Step) -> None:
        record, verb, _ = step
        self._rerouting.note(record, verb == "remove")
        if verb == "remove":
            self._charge(key_of(record), "dropped", messages_in(self._node.registry, record))
        if isinstance(record, PolicyRecord) and (vhost := self._node.vhosts.get(record.vhost)):
            self._steps[key_of(record)] = step
            policies = self._policies_of(vhost, isinstance(record, OperatorPolicyRecord))
            if verb == "remove":
                policies.pop(record.name, None)
            else:
                policies[record.name] = Policy(*record[1:])
        elif isinstance(record, QueueRecord) and verb != "add":
            self._steps[key_of(record)] = step

    async def _count_shed(self, vhost: VirtualHost, queue: Queue) -> None:
        """Charged to the queue's own step, or else to that of a policy which it gains or loses."""
        own, arguments = vhost.key("queue", queue.name), queue.arguments
        if step := self._steps.get(own):
            if step.verb == "remove":
                return
            assert isinstance(step.record, QueueRecord)
            arguments = step.record.arguments
        matches = [
            best_match(self._policies_of(vhost, operator).values(), queue.name, queue.kind)
            for operator in (False, True)
        ]
        row = await self._impact.of_one(vhost, queue, Governance(arguments, *matches))
        causes = [
            policy_key(vhost.name, policy.name, operator)
            for pair in (matches, vhost.policies.matching(queue))
            for operator, policy in zip((False, True), pair, strict=True)
            if policy is not None
        ]
        cause = next((key for key in (own, *causes) if key in self._steps), own)
        for cost in ("dropped", "dead_lettered", "expires_with"):
            messages = row.get(cost, 0)
            assert isinstance(messages, int)
            self._charge(cause, cost, messages)
