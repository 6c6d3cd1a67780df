"""The leader's stock of slots: the tables that hold one file each, and are emptied for the next."""

import itertools
from collections import deque
from collections.abc import Callable

from leveret.broker.cluster.database import View

_SPARE = 3
_MOST_SPARE = 12


class Slots:
    """`clear` is `Database.clear` behind the fence. Any thread may call."""

    def __init__(self, view: View, clear: Callable[[int, bool], bool]) -> None:
        self._clear = clear
        self._empty: deque[int] = deque()
        self._used = deque(view.free_slots)  # These may have chunks of a file that is gone.
        last = max([0, *view.free_slots, *(file.slot for file in view.files)])
        self._new = itertools.count(last + 1)

    def take(self) -> int:
        """An empty slot. The caller must put a file in it, or give it back."""
        while (slot := _first(self._empty)) is None:
            self._add_empty()
        return slot

    def give_back(self, slot: int) -> None:
        self._used.append(slot)

    def tidy(self, is_short: bool) -> bool:
        """Empty the used slots, and have a few ready. Returns whether any was emptied.

        A database that `is_short` of space drops them instead, since truncating makes new files.
        """
        emptied = False
        for _ in range(min(len(self._used), _MOST_SPARE)):
            keep = not is_short and len(self._empty) < _MOST_SPARE
            emptied |= self._empty_out(_first(self._used), keep)
        if len(self._empty) < _SPARE and not is_short:
            self._add_empty()
        return emptied

    def _add_empty(self) -> None:
        if not self._empty_out(_first(self._used), True):
            self._empty_out(next(self._new), True)

    def _empty_out(self, slot: int | None, keep: bool) -> bool:
        if slot is None:
            return False
        cleared = False
        try:
            cleared = self._clear(slot, keep)
        finally:
            if keep or not cleared:
                (self._empty if cleared else self._used).append(slot)
        return cleared


def _first(slots: deque[int]) -> int | None:
    try:
        return slots.popleft()
    except IndexError:
        return None
