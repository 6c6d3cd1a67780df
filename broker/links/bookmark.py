"""How far a link has come in a stream, which does not remember that for its readers."""

from typing import final


@final
class Bookmark:
    def __init__(self) -> None:
        self.next: int | None = None  # What its source reads next. None until the link has begun.
        self._unsettled: dict[int, int] = {}  # Offsets, by their entries' orders.

    def offset(self) -> int | None:
        """Where the link must go on. All before it have arrived, or have left the stream."""
        if not self._unsettled:
            return self.next
        lowest = min(self._unsettled.values())
        return lowest if self.next is None else min(lowest, self.next)

    def move_to(self, offset: int | None) -> None:
        self.next = offset
        self._unsettled = {}

    def taken(self, order: int, offset: int) -> None:
        self._unsettled[order] = offset
        self.next = offset + 1

    def forget(self, order: int) -> None:
        """The message is settled, or its source will read it again."""
        self._unsettled.pop(order, None)
