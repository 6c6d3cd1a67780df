"""Which of a channel's publishes the broker has taken, and which it has refused or returned."""

from collections.abc import Callable
from typing import Final, final

# What became of a publish.
TAKEN: Final = 0
NACKED: Final = 1
RETURNED: Final = 2
UNMATCHED: Final = 3  # Returned by a Leveret, whose exchange has bindings for other messages.


def fingerprint(address: bytes, header: bytes, body: bytes) -> int:
    """A return names no publish, so it is known by its content, which may have left memory."""
    return (hash(address) >> 4) ^ (hash(header) >> 5) ^ (hash(body) >> 6)


@final
class Receipts:
    """`on_outcome` gets each publish's number, from 1, what became of it, and its returned header.

    That header is empty if it is not certain that this message is the one that came back.
    """

    def __init__(self, on_outcome: Callable[[int, int, bytes], None]) -> None:
        self.sent = 0
        self._on_outcome = on_outcome
        self._awaited: dict[int, int] = {}  # Their fingerprints.
        self._lowest = 1  # Every publish before this one has its answer.
        self._returned: dict[int, tuple[int, bytes]] = {}
        self._searched = 0  # Returns come in the order of their publishes.
        self._doubted = 0  # Any publish up to this one may have been returned.

    def add(self, mark: int) -> int:
        self.sent += 1
        self._awaited[self.sent] = mark
        return self.sent

    def returned(self, mark: int, header: bytes, is_unmatched: bool) -> None:
        for number in range(max(self._searched + 1, self._lowest), self.sent + 1):
            if self._awaited.get(number) == mark:
                self._returned[number] = UNMATCHED if is_unmatched else RETURNED, header
                self._searched = number
                return
        # The broker has changed the message. Sending too many again loses none.
        self._doubted = self._searched = self.sent

    def answer(self, number: int, multiple: bool, accepted: bool) -> None:
        if multiple:
            last = min(number, self.sent) if number else self.sent
            while self._lowest <= last:
                self._lowest += 1
                self._settle(self._lowest - 1, accepted)
        else:
            self._settle(number, accepted)
        while self._lowest <= self.sent and self._lowest not in self._awaited:
            self._lowest += 1

    def _settle(self, number: int, accepted: bool) -> None:
        if self._awaited.pop(number, None) is None:
            return
        outcome, header = TAKEN if accepted else NACKED, b""
        if self._returned and number in self._returned:
            outcome, header = self._returned.pop(number)
        elif number <= self._doubted:
            outcome = RETURNED
        self._on_outcome(number, outcome, header)
