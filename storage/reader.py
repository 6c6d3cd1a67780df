"""Reads records back. It runs on a worker, so it sees only the files and what a request brings."""

from typing import Final, final

from mypy_extensions import mypyc_attr

from leveret.storage.disk import Disk, File
from leveret.storage.errors import DamageError
from leveret.storage.index import Entries, Listing, read_directory, read_entries
from leveret.storage.records import NEVER, Record, is_intact
from leveret.storage.runs import SEGMENT_SHIFT, SLOT_MASK, is_set
from leveret.storage.segments import segment_name

_OPEN_FILES: Final = 16
# Reading over a gap this small is cheaper than another system call.
_GAP_BYTES: Final = 8 * 1024
_READ_BYTES: Final = 1 << 20


@final
@mypyc_attr(acyclic=True)
class Span:
    """Positions `start` up to `end` of one run, and a bound on their earliest deadline."""

    def __init__(self, start: int, end: int, earliest: int) -> None:
        self.start = start
        self.end = end
        self.earliest = earliest
        self.settled = b""


@final
@mypyc_attr(acyclic=True)
class Place:
    """Where a record lies."""

    def __init__(self, position: int, entries: Entries, which: int) -> None:
        self.position = position
        self.offset = entries.offset(which)
        self.size = entries.record_size(which)
        self.deadline = entries.deadline(which)


def _by_deadline(place: Place) -> tuple[int, int]:
    return place.deadline, place.position


def _by_earliest(span: Span) -> tuple[int, int]:
    return span.earliest, span.start


def _within(places: list[Place], max_bytes: int) -> list[Place]:
    """As many as fit, and always one."""
    for count in range(len(places)):
        max_bytes -= places[count].size
        if max_bytes < 0:
            return places[: max(count, 1)]
    return places


@final
class Reader:
    """`unsealed` arguments carry the entries of runs whose segments have no index yet, by base."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        # An open file and its directory stay true to each other when compaction replaces the name.
        self._files: dict[int, File] = {}
        self._directories: dict[int, dict[int, Listing]] = {}

    def read(
        self, positions: list[int], unsealed: dict[int, bytes], max_bytes: int
    ) -> list[Record]:
        """The records at the first of `positions`: at least one, and no more than fit."""
        places = []
        base = -1
        entries = Entries(b"")
        room = max_bytes
        for position in positions:
            if position & ~SLOT_MASK != base:
                base = position & ~SLOT_MASK
                entries = self._entries(base, unsealed)
            which = entries.find(position & SLOT_MASK)
            if which < 0:
                raise self._missing(position)
            places.append(Place(position, entries, which))
            room -= entries.record_size(which)
            if room < 0:
                break
        return self._records(_within(places, max_bytes))

    def read_due(
        self, spans: list[Span], unsealed: dict[int, bytes], now: int, limit: int, max_bytes: int
    ) -> list[Record]:
        """The live records that were due first, in that order.

        Each span's `earliest` becomes a bound for the records that it has left.
        """
        by_base: dict[int, list[Span]] = {}
        due: list[Place] = []
        records: list[Record] = []
        horizon = now
        horizon_position = NEVER
        try:
            for span in sorted(spans, key=_by_earliest):
                # Positions break ties, or records that share a deadline would all be looked at.
                if span.earliest > horizon or (
                    span.earliest == horizon and span.start > horizon_position
                ):
                    break
                base = span.start & ~SLOT_MASK
                by_base.setdefault(base, []).append(span)
                self._collect(span, self._entries(base, unsealed), horizon, due)
                if len(due) > 2 * limit:
                    due.sort(key=_by_deadline)
                    _put_back(due[limit:], by_base)
                    del due[limit:]
                    horizon, horizon_position = _by_deadline(due[-1])
            due.sort(key=_by_deadline)
            records = self._records(_within(due[:limit], max_bytes))
        finally:
            # After an error too, because the read may be tried again.
            _put_back(due[len(records) :], by_base)
        return records

    def _collect(self, span: Span, entries: Entries, horizon: int, due: list[Place]) -> None:
        base = span.start & ~SLOT_MASK
        span.earliest = NEVER
        for which in range(entries.count):
            slot = entries.slot(which)
            if span.start <= base + slot < span.end and not is_set(span.settled, slot):
                deadline = entries.deadline(which)
                if deadline <= horizon:
                    due.append(Place(base + slot, entries, which))
                elif deadline < span.earliest:
                    span.earliest = deadline

    def _records(self, places: list[Place]) -> list[Record]:
        """Stops short of a damaged record, so that those before it can still be had."""
        records: list[Record] = []
        while len(records) < len(places):
            first = places[len(records)]
            number = first.position >> SEGMENT_SHIFT
            end = first.offset + first.size
            after = len(records) + 1
            while after < len(places) and end - first.offset < _READ_BYTES:
                place = places[after]
                if place.position >> SEGMENT_SHIFT != number:
                    break
                if not end <= place.offset <= end + _GAP_BYTES:
                    break
                end = place.offset + place.size
                after += 1
            file = self._file(number)
            data = file.read(first.offset, end - first.offset)
            for place in places[len(records) : after]:
                at = place.offset - first.offset
                if not is_intact(data, at, place.size):
                    if records:
                        return records
                    raise DamageError(file.path, place.offset, "the record fails its checksum")
                records.append(Record(place.position, data, at))
        return records

    def _entries(self, base: int, unsealed: dict[int, bytes]) -> Entries:
        if base in unsealed:
            return Entries(unsealed[base])
        number = base >> SEGMENT_SHIFT
        file = self._file(number)
        if number not in self._directories:
            self._directories[number] = read_directory(file)
        listing = self._directories[number].get(base)
        if listing is None:
            raise self._missing(base)
        return read_entries(file, listing)

    def _missing(self, position: int) -> DamageError:
        file = self._file(position >> SEGMENT_SHIFT)
        return DamageError(file.path, file.size(), "the index lacks live records")

    def _file(self, number: int) -> File:
        if number not in self._files:
            if len(self._files) >= _OPEN_FILES:
                self.forget(next(iter(self._files)))
            self._files[number] = self._disk.open(segment_name(number))
        return self._files[number]

    def forget(self, number: int) -> None:
        """Close a segment's file, so that its space is freed if it was removed or replaced."""
        self._directories.pop(number, None)
        if number in self._files:
            self._files.pop(number).close()

    def close(self) -> None:
        for number in list(self._files):
            self.forget(number)


def _put_back(places: list[Place], by_base: dict[int, list[Span]]) -> None:
    for place in places:
        for span in by_base[place.position & ~SLOT_MASK]:
            if span.start <= place.position < span.end:
                span.earliest = min(span.earliest, place.deadline)
