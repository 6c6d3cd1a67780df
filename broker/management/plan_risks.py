"""Whether messages are sure to survive a plan. Only the plainest routes count as sure."""

from collections import defaultdict

from leveret.broker.core.pacing import Pace
from leveret.broker.definitions.planning import Step
from leveret.broker.management.impact import Governance
from leveret.broker.queues.forwarding import Forwarding
from leveret.broker.queues.queue import Queue
from leveret.broker.queues.rules import Rules
from leveret.broker.routing.exchange import Exchange
from leveret.broker.state.policies import (
    Policy,
    best_match,
    effective_arguments,
    effective_definition,
)
from leveret.broker.state.records import (
    BindingRecord,
    ExchangeRecord,
    Key,
    OperatorPolicyRecord,
    PolicyRecord,
    QueueRecord,
    key_of,
    policy_key,
)
from leveret.broker.state.vhost import VirtualHost, kind_of
from leveret.broker.state.vhost_policies import type_of
from leveret.protocol.tables import as_text

# With one of these, a queue may lose what arrives, or what it has to make room for that.
_LOSSY = {
    "x-max-length",
    "x-max-length-bytes",
    "x-message-ttl",
    "x-max-age",
    "x-expires",
    "x-message-deduplication",
    "x-dead-letter-exchange",  # A letter that has been there before is dropped as a cycle.
}


class Prospect:
    """A virtual host as a plan would leave it. `note` all of its steps before asking."""

    def __init__(self, vhost: VirtualHost, pace: Pace) -> None:
        self.vhost = vhost
        self.steps: dict[Key, Step] = {}  # But for those of bindings.
        self._pace = pace
        self._binding_steps: dict[str, dict[Key, Step]] = defaultdict(dict)  # By their source.
        self._policies = [dict(vhost.policies.by_name(operator)) for operator in (False, True)]
        self._sure: dict[tuple[str, str | None], bool] = {}

    def note(self, step: Step) -> None:
        record = step.record
        if isinstance(record, BindingRecord):
            self._binding_steps[record.source][key_of(record)] = step
            return
        self.steps[key_of(record)] = step
        if isinstance(record, PolicyRecord):
            policies = self._policies[isinstance(record, OperatorPolicyRecord)]
            if step.verb == "remove":
                policies.pop(record.name, None)
            else:
                policies[record.name] = Policy(*record[1:])

    def _matches(self, name: str, kind: str) -> list[Policy | None]:
        return [best_match(each.values(), name, kind) for each in self._policies]

    def governance(self, target: Queue | Exchange) -> Governance | None:
        """None if it is removed."""
        arguments = target.arguments
        if step := self.steps.get(self.vhost.key(kind_of(target), target.name)):
            if step.verb == "remove":
                return None
            assert isinstance(step.record, QueueRecord | ExchangeRecord)
            arguments = step.record.arguments
        return Governance(arguments, *self._matches(target.name, type_of(target)))

    def cause(self, target: Queue | Exchange) -> Key:
        """Its own step, or else that of a policy which it gains or loses."""
        own = self.vhost.key(kind_of(target), target.name)
        causes = [
            policy_key(self.vhost.name, policy.name, operator)
            for pair in (
                self._matches(target.name, type_of(target)),
                self.vhost.policies.matching(target),
            )
            for operator, policy in zip((False, True), pair, strict=True)
            if policy is not None
        ]
        return next((key for key in (own, *causes) if key in self.steps), own)

    def keeps_all(self, kind: str, name: str) -> bool:
        """Whether it is a queue that loses nothing, whichever of the steps come first."""
        if kind != "queue":
            return False
        if (queue := self.vhost.queues.get(name)) is not None:
            now = Governance(queue.arguments, *self.vhost.policies.matching(queue))
            then = self.governance(queue)
            return then is not None and _LOSSY.isdisjoint(
                now.settings(queue) | then.settings(queue)
            )
        step = self.steps.get(self.vhost.key("queue", name))
        if step is None or not isinstance(new := step.record, QueueRecord):
            return False
        # It is made under the old policies.
        old = [self.vhost.policies.by_name(operator).values() for operator in (False, True)]
        return all(
            _LOSSY.isdisjoint(
                effective_arguments(new.arguments, effective_definition(*matches), new.type)
            )
            for matches in (
                [best_match(each, name, new.type) for each in old],
                self._matches(name, new.type),
            )
        )

    async def is_sure(self, forwarding: Forwarding | None) -> bool:
        """Whether every dead letter goes straight to queues that keep all, and to no others."""
        if forwarding is None:
            return False
        way = name, key = forwarding.exchange, forwarding.key
        if not name:
            return key is not None and self.keeps_all("queue", key)
        if way not in self._sure:
            self._sure[way] = await self._is_sure_through(name, key)
        return self._sure[way]

    async def _is_sure_through(self, name: str, key: str | None) -> bool:
        kind, bindings = "", {}
        if (exchange := self.vhost.exchanges.get(name)) is not None:
            kind = exchange.kind
            async for binding in self._pace.over(list(exchange.bindings.values())):
                record = self.vhost.binding_record(binding)
                bindings[key_of(record)] = Step(record, "keep", {})
        if (step := self.steps.get(self.vhost.key("exchange", name))) is not None:
            assert isinstance(step.record, ExchangeRecord)
            kind = "" if step.verb == "remove" else step.record.type
        if kind not in ("direct", "topic", "fanout"):
            return False
        arrives = False
        async for bound, verb, _ in self._pace.over(
            (bindings | self._binding_steps[name]).values()
        ):
            assert isinstance(bound, BindingRecord)
            if verb == "remove" or (kind == "direct" and bound.routing_key != key):
                continue
            if not self.keeps_all(bound.destination_type, bound.destination):
                return False
            takes_any = kind == "fanout" or (kind, bound.routing_key) == ("topic", "#")
            arrives = arrives or takes_any or bound.routing_key == key
        return arrives

    async def cut_after(self, start: Exchange) -> Key | None:
        """A step that takes away one of the ways on from this exchange, however far along."""
        pending, seen = [start], {start}
        while pending:
            exchange = pending.pop()
            then = self.governance(exchange)
            if then is None or (
                exchange.alternate
                and exchange.alternate != as_text(then.settings(exchange).get("alternate-exchange"))
            ):
                return self.cause(exchange)
            async for key, step in self._pace.over(self._binding_steps[exchange.name].items()):
                if step.verb == "remove":
                    return key
            ends = [
                each.destination async for each in self._pace.over([*exchange.bindings.values()])
            ]
            if exchange.alternate and exchange.alternate in self.vhost.exchanges:
                ends.append(self.vhost.exchanges[exchange.alternate])
            onward = [end for end in dict.fromkeys(ends) if isinstance(end, Exchange)]
            pending += [end for end in onward if end not in seen]
            seen.update(onward)
        return None


def unsettled_by(queue: Queue, new: Rules) -> int:
    """Its messages that are not ready, and so not counted as shed, but that may have to leave."""
    old = queue.rules
    if_returned = queue.waiting_count() + queue.unacked, queue.waiting_size() + queue.unacked_size
    is_shorter = (
        new.max_length < old.max_length or new.max_bytes < old.max_bytes or old.refuses
    ) and new.sheds(*if_returned)
    is_stricter = is_shorter or new.ttl < old.ttl or new.delivery_limit < old.delivery_limit
    ways = [
        way and (way.exchange, way.key, way.at_least_once)
        for way in (old.dead_letters, new.dead_letters)
    ]
    return queue.unacked * is_stricter + queue.removals.held_count() * (ways[0] != ways[1])
