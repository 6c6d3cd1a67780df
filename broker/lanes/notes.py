"""Small facts about single messages in a queue, kept in a lane of their own."""

from collections.abc import Callable
from functools import partial
from typing import Final, final

from leveret.broker.core.commons import Commons
from leveret.storage.records import NEVER
from leveret.storage.runs import Run

_STEP_COUNT: Final = 4096

# Told the position and the value of each note that goes.
Dropped = Callable[[int, bytes], None]


@final
class Notes:
    """By the message's position. A note's record is that position (u64) and then the value."""

    def __init__(self, commons: Commons, lane: int) -> None:
        self.values: dict[int, bytes] = {}
        self._records: dict[int, int] = {}
        self._commons = commons
        self._lane = lane

    def recover(self, runs: list[Run]) -> None:
        store = self._commons.store
        for record in store.read_recovered(runs):
            position = int.from_bytes(record.envelope[:8], "big")
            self.drop(position)
            self.values[position] = record.envelope[8:]
            self._records[position] = record.position
        self._drop_settled(list(self.values), None)

    def put(self, position: int, value: bytes, persistent: bool) -> None:
        self.drop(position)
        self.values[position] = value
        if persistent:
            envelope = position.to_bytes(8, "big") + value
            store = self._commons.store
            self._records[position] = store.append(self._lane, envelope, b"", 0, NEVER, True)

    def drop(self, position: int) -> bytes | None:
        record = self._records.pop(position, 0)
        if record:
            self._commons.store.settle(record, 1, 0)
        return self.values.pop(position, None)

    def _drop_settled(self, positions: list[int], dropped: Dropped | None) -> None:
        for position in positions:
            if not self._commons.store.is_live(position):
                value = self.drop(position)
                if value is not None and dropped is not None:
                    dropped(position, value)

    def drop_purged(self, dropped: Dropped | None) -> None:
        """In steps, since there may be a note for each message of a deep queue."""
        if self.values:
            self._step(list(self.values), 0, dropped)

    def _step(self, positions: list[int], start: int, dropped: Dropped | None) -> None:
        end = start + _STEP_COUNT
        self._drop_settled(positions[start:end], dropped)
        if end < len(positions):
            self._commons.clock.soon(partial(self._step, positions, end, dropped))
