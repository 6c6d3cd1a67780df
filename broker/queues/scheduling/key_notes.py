"""The digests of the keys in each run of messages, noted in the log so that a start reads no body.

Notes only save time: a message that none covers is read. A record's envelope is the run's base
(u64), the number of slots covered (u16) and the `group-by`. Its body is a digest (u64) for each of
those slots, 0 where it is unknown, or a single digest that all of them have.
"""

from collections import OrderedDict
from typing import Final, final

from librt.strings import BytesWriter, read_i64_be, read_u16_be, write_i64_be, write_u16_be

from leveret.broker.lanes.recovered import Recovered
from leveret.broker.queues.scheduling.keys import UNKNOWN
from leveret.protocol.strings import to_bytes
from leveret.storage.records import NEVER, Record
from leveret.storage.runs import SLOT_MASK
from leveret.storage.store import Store

_DIGEST_SIZE: Final = 8
_SOURCE_AT: Final = 10
_FEWEST_NOTED: Final = 16
_SWEPT_AT_ONCE: Final = 3


@final
class Note:
    def __init__(self, record: Record) -> None:
        self.base = int(read_i64_be(record.envelope, 0))
        self.covered = int(read_u16_be(record.envelope, 8))
        self.is_uniform = len(record.body) == _DIGEST_SIZE
        self._digests = record.body

    def digest(self, slot: int) -> int:
        if slot >= self.covered:
            return UNKNOWN
        return int(read_i64_be(self._digests, 0 if self.is_uniform else slot * _DIGEST_SIZE))


@final
class Draft:
    """Gathers the note of one run."""

    def __init__(self) -> None:
        self.base = 0
        self.digests = BytesWriter()


@final
class KeyNotes:
    def __init__(self, store: Store, lane: int, source: str) -> None:
        self._store = store
        self._lane = lane
        self._source = to_bytes(source)
        self._records: OrderedDict[int, tuple[int, int]] = OrderedDict()  # Position and body size.

    def recover(self, recovered: Recovered) -> None:
        for record in recovered.records(self._lane):
            base = Note(record).base
            if record.envelope[_SOURCE_AT:] == self._source and self._is_needed(base):
                self.drop(base)
                self._records[base] = record.position, len(record.body)
            else:
                self._store.settle(record.position, 1, len(record.body))

    def position_of(self, base: int) -> int:
        """Where the note of this run is, or 0."""
        return self._records[base][0] if base in self._records else 0

    def add(self, draft: Draft, position: int, digest: int) -> None:
        if position & ~SLOT_MASK != draft.base:
            self.finish(draft)
            draft.base = position & ~SLOT_MASK
        at = (position & SLOT_MASK) * _DIGEST_SIZE
        while len(draft.digests) < at:
            write_i64_be(draft.digests, UNKNOWN)
        if len(draft.digests) == at:
            write_i64_be(draft.digests, digest)

    def finish(self, draft: Draft) -> None:
        base, digests = draft.base, draft.digests.getvalue()
        draft.base = 0
        draft.digests.truncate(0)
        run = self._store.ledger.run_at(base)
        if run is None or run.live < _FEWEST_NOTED or base in self._records:
            return
        covered = len(digests) // _DIGEST_SIZE
        if digests == digests[:_DIGEST_SIZE] * covered:
            digests = digests[:_DIGEST_SIZE]
        envelope = BytesWriter()
        write_i64_be(envelope, base)
        write_u16_be(envelope, covered)
        envelope.write(self._source)
        position = self._store.append(self._lane, envelope.getvalue(), digests, 0, NEVER, True)
        self._records[base] = position, len(digests)
        self.sweep(_SWEPT_AT_ONCE)

    def _is_needed(self, base: int) -> bool:
        run = self._store.ledger.run_at(base)
        return run is not None and run.live > 0

    def sweep(self, most: int) -> None:
        """Look at some notes in turn, and settle those whose messages have all gone."""
        for _ in range(min(most, len(self._records))):
            base = next(iter(self._records))
            if self._is_needed(base):
                self._records.move_to_end(base)
            else:
                self.drop(base)

    def drop(self, base: int) -> None:
        if base in self._records:
            position, size = self._records.pop(base)
            self._store.settle(position, 1, size)

    def clear(self) -> None:
        while self._records:
            self.drop(next(iter(self._records)))
