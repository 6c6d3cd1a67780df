"""Goes through the changes in a batch, for recovery and for the offline tools alike."""

from abc import abstractmethod

from mypy_extensions import mypyc_attr

from leveret.storage.errors import DamageError
from leveret.storage.records import (
    SETTLE,
    append_at,
    placement,
    placement_count,
    record_size,
    settled_range,
)
from leveret.storage.runs import RUN_SLOTS, SLOT_MASK


@mypyc_attr(allow_interpreted_subclasses=True)
class Replayer:
    """Of one file. A subclass says what an append and a settle mean to it."""

    def __init__(self, path: str) -> None:
        self.path = path

    @abstractmethod
    def settled(self, position: int, count: int) -> None:
        """A range of one run."""

    @abstractmethod
    def placed(self, lane: int, position: int, data: bytes, at: int, offset: int, of: int) -> None:
        """One placement of an append that has `of` placements in all.

        The append lies at `at` in `data`, and at `offset` in the file.
        """

    def replay(self, payload: bytes, offset: int) -> None:
        """The payload lies at `offset` in the file."""
        at = 0
        while at < len(payload):
            size = record_size(payload, at)
            if not size:
                raise DamageError(self.path, offset + at, "the record is malformed")
            self.replay_record(payload, at, offset)
            at += size

    def replay_record(self, data: bytes, at: int, offset: int) -> None:
        """`data` lies at `offset` in the file."""
        if data[at] == SETTLE:
            position, count = settled_range(data, at)
            while count:
                within_run = min(count, RUN_SLOTS - (position & SLOT_MASK))
                self.settled(position, within_run)
                position += within_run
                count -= within_run
            return
        append = append_at(data, at)
        placements = placement_count(data, at)
        for which in range(placements):
            lane, position = placement(data, at, which)
            self.placed(lane, position, data, append, offset + append, placements)
