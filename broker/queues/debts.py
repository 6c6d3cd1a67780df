"""Dead letters that a paged queue owes under rules that it no longer has.

A message over the limit is dropped only once it has been read, and the rules can change meanwhile.
"""

from typing import final

from leveret.broker.core.commons import Commons
from leveret.broker.queues.rules import Rules


@final
class _Debt:
    """What is left of the queue as it was. Whatever of that exceeds `rules` is owed."""

    def __init__(self, rules: Rules, count: int, size: int) -> None:
        self.rules = rules
        self.count = count
        self.size = size


@final
class Debts:
    def __init__(self, commons: Commons) -> None:
        self._commons = commons
        self._debts: list[_Debt] = []

    def are_open(self) -> bool:
        return bool(self._debts)

    def add(self, rules: Rules, count: int, size: int) -> None:
        self._debts.append(_Debt(rules, count, size))
        self._commons.owing.add(self)

    def pay(self, size: int) -> Rules:
        """The rules under which the queue's first message, of this size, was dropped."""
        rules = self._debts[0].rules
        for debt in self._debts:
            debt.count -= 1
            debt.size -= size
        self._debts = [d for d in self._debts if d.rules.exceeded_by(d.count, d.size)]
        if not self._debts:
            self.clear()
        return rules

    def clear(self) -> None:
        self._debts = []
        self._commons.owing.discard(self)
