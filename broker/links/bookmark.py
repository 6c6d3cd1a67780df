"""How far a link has come in a stream, which does not remember that for its readers."""

from typing import final


@final
class Bookmark:
    def __init__(self, offset: int | None) -> None:
        self._next = offset
        self._unsettled: dict[int, int] = {}  # Offsets by their entries' orders, the lowest first.

    def offset(self) -> int | None:
        """All before it have arrived. None until the link has begun."""
        return next(iter(self._unsettled.values()), self._next)

    def move_to(self, offset: int | None) -> None:
        self._next = offset
        self._unsettled = {}

    def delivered(self, order: int, offset: int) -> None:
        self._unsettled[order] = offset
        self._next = max(self._next or 0, offset + 1)

    def settled(self, order: int) -> None:
        self._unsettled.pop(order, None)
