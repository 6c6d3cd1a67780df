"""Carries out many changes over many turns, so that a crash leaves all of them or none."""

from collections.abc import Callable, Iterable, Iterator

from leveret.broker.core.coroutines import in_steps
from leveret.broker.lanes.numbers import STAGED_DEFINITIONS
from leveret.broker.lanes.staging import Staging
from leveret.broker.state.changes import Change, carry_out
from leveret.broker.state.node import Node
from leveret.broker.state.records import ExchangeRecord, PolicyRecord, QueueRecord, encode
from leveret.broker.state.vhost_policies import VhostPolicies


class Commit:
    """The changes of each group are carried out in one step.

    `objection` is asked in the step that would commit, and stops everything by giving a reason.
    """

    def __init__(
        self,
        node: Node,
        groups: Iterable[list[Change]],
        who: str,
        objection: Callable[[], str] = str,
    ) -> None:
        self.refusal = ""
        self.overtaken: list[Change] = []  # Those that others got in the way of, once committed.
        self._node = node
        self._groups = groups
        self._who = who
        self._objection = objection
        self._staging = Staging(node.context, node.context.new_owner(), "")

    async def run(self) -> None:
        """Goes on to its end even if it is cancelled."""
        await in_steps(self._node.turns, self._steps())

    def _steps(self) -> Iterator[None]:
        staging, registry = self._staging, self._node.registry
        staged: list[list[tuple[Change, int]]] = []
        for group in self._groups:
            staged.append([(change, self._stage(change)) for change in group])
            yield None
        self.refusal = self._objection()
        if not self.refusal:
            staging.commit()
            registry.commits_under_way += 1
            staged.reverse()
            yield from self._carry_out(staged)
            registry.commits_under_way -= 1
        staging.end()

    def _stage(self, change: Change) -> int:
        """Returns the staged record's position, or 0 for what a restart would drop anyway."""
        action, record = change
        if isinstance(record, QueueRecord | ExchangeRecord) and not record.durable:
            return 0
        return self._staging.add_record(STAGED_DEFINITIONS, encode(record), action.value)

    def _carry_out(self, staged: list[list[tuple[Change, int]]]) -> Iterator[None]:
        held: dict[str, VhostPolicies] = {}
        while staged:
            for change, position in staged.pop():
                record = change.record
                name = record.vhost if isinstance(record, PolicyRecord) else ""
                if name in self._node.vhosts and name not in held:
                    held[name] = self._node.vhosts[name].policies
                    held[name].hold()
                if not carry_out(self._node.registry, change, self._who):
                    self.overtaken.append(change)
                if position:
                    self._staging.settle(position)
            yield None
        for policies in held.values():
            policies.release()
