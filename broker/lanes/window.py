"""Copies of some consecutive messages that the log has, kept for readers who leave them there."""

from typing import final

from leveret.broker.core.memory import Holder, Memory
from leveret.broker.lanes.entry import Entry


@final
class Window(Holder):
    """A window counts towards the memory budget, and an eviction simply empties it."""

    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self._memory = memory

    def at(self, order: int) -> Entry | None:
        entries = self.entries
        place = order - entries[0].order if entries else -1
        return (
            entries[place] if 0 <= place < len(entries) and entries[place].order == order else None
        )

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        self._memory.charge(self, entry.cost)

    def drop_before(self, order: int) -> None:
        entries = self.entries
        count = cost = 0
        while count < len(entries) and entries[count].order < order:
            cost += entries[count].cost
            count += 1
        self.entries = entries[count:]
        self._memory.release(self, cost)

    def evict(self) -> bool:
        self.entries = []
        self._memory.release(self, self.resident)
        return True
