"""A channel's deliveries that await an answer, by tag."""

from collections import OrderedDict
from typing import Final, final

from leveret.broker.lanes.entry import Entry

# The window is left alone until it has this many more holes than entries.
_SLACK: Final = 256


def _by_tag(entry: Entry) -> int:
    return entry.tag


@final
class Unacked:
    """Tags count up and are mostly answered in order, so recent ones are slots in a list.

    Those left behind move to a dictionary, or one slow message would keep the list growing.
    """

    def __init__(self) -> None:
        self._count = 0
        self._window: list[Entry | None] = []
        self._base = 1  # The tag of the window's first slot.
        self._start = 0  # The slots before this are empty.
        # All before the window. A plain dictionary would be slow to find its first after deletions.
        self._stragglers: OrderedDict[int, Entry] = OrderedDict()

    def __len__(self) -> int:
        return self._count

    def add(self, entry: Entry) -> None:
        gap = entry.tag - self._base - len(self._window)  # Tags that needed no answer.
        if len(self._window) + gap > 2 * (self._count - len(self._stragglers)) + _SLACK:
            self._shrink(entry.tag)
            gap = entry.tag - self._base - len(self._window)
        for _ in range(gap):
            self._window.append(None)
        self._window.append(entry)
        self._count += 1

    def _shrink(self, next_tag: int) -> None:
        """Keep the end of the window, as far back as it is dense."""
        window = self._window
        keep_from = max(next_tag - self._base - (self._count - len(self._stragglers)), 0)
        for slot in range(self._start, min(keep_from, len(window))):
            entry = window[slot]
            if entry is not None:
                self._stragglers[entry.tag] = entry
        self._window = window[keep_from:]
        self._base += keep_from
        self._start = max(self._start - keep_from, 0)

    def take(self, tag: int) -> Entry | None:
        slot = tag - self._base
        entry: Entry | None = None
        if slot < 0:
            entry = self._stragglers.pop(tag, None)
        elif slot < len(self._window):
            entry = self._window[slot]
            self._window[slot] = None
        if entry is not None:
            self._count -= 1
        return entry

    def take_before(self, tag: int) -> list[Entry]:
        taken: list[Entry] = []
        for entry in self._stragglers.values():
            if entry.tag >= tag:
                break
            taken.append(entry)
        for entry in taken:
            del self._stragglers[entry.tag]
        while self._start < min(tag - self._base, len(self._window)):
            found = self._window[self._start]
            if found is not None:
                taken.append(found)
                self._window[self._start] = None
            self._start += 1
        self._count -= len(taken)
        return taken

    def entries(self) -> list[Entry]:
        return [*self._stragglers.values(), *[e for e in self._window if e is not None]]

    def restore(self, entries: list[Entry]) -> None:
        """Put back what a transaction had taken."""
        self._count += len(entries)
        self._start = 0
        old = [entry for entry in entries if entry.tag < self._base]
        if old:
            merged = sorted([*self._stragglers.values(), *old], key=_by_tag)
            self._stragglers = OrderedDict([(entry.tag, entry) for entry in merged])
        for entry in entries:
            if entry.tag >= self._base:
                self._window[entry.tag - self._base] = entry
