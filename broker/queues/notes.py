"""Small facts about single messages in a queue, kept in a lane of their own."""

from typing import final

from leveret.broker.commons import Commons
from leveret.storage.records import NEVER
from leveret.storage.runs import Run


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
        self.drop_settled()

    def put(self, position: int, value: bytes, persistent: bool) -> None:
        self.drop(position)
        self.values[position] = value
        if persistent:
            envelope = position.to_bytes(8, "big") + value
            store = self._commons.store
            self._records[position] = store.append([self._lane], envelope, b"", 0, NEVER, True)[0]

    def drop(self, position: int) -> bytes | None:
        record = self._records.pop(position, 0)
        if record:
            self._commons.store.settle(record, 1, 0)
        return self.values.pop(position, None)

    def drop_settled(self) -> list[bytes]:
        store = self._commons.store
        gone = [position for position in self.values if not store.is_live(position)]
        return [self.drop(position) or b"" for position in gone]
