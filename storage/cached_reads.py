"""Reads on the event loop itself, as far as the system has the bytes in its cache.

A worker costs several times as much as such a read. Only the rows that are needed are read of an
index, so its checksum cannot be checked; each record must agree with its row instead. Whatever is
not written yet, is missing or looks wrong is left to `Reader.read`, which waits for it and reports
damage.
"""

from typing import Final, final

from leveret.storage.disk import File
from leveret.storage.index import Index
from leveret.storage.records import Record, is_intact, may_have_position, placement_count
from leveret.storage.runs import ROW_SIZE, SLOT_MASK, Run

# Reading over a gap this small is cheaper than another system call.
GAP_BYTES: Final = 2048
READ_BYTES: Final = 1 << 20
# How far from its even share of a compacted run a slot's row is looked for.
_MARGIN_ROWS: Final = 40
_MOST_SHARED_BYTES: Final = 2 << 20
_SHARED_OVERHEAD_BYTES: Final = 150


@final
class SharedRecords:
    """Some that were read lately and that many lanes share.

    The placements of a wide fanout lie between its records, so each takes a system call to read.
    """

    def __init__(self) -> None:
        self._by_file: dict[File, dict[int, bytes]] = {}
        self._size = 0

    def of(self, file: File) -> dict[int, bytes]:
        """By their offsets."""
        return self._by_file.get(file) or {}

    def add(self, file: File, offset: int, data: bytes) -> None:
        if self._size > _MOST_SHARED_BYTES:
            self.clear()
        self._size += len(data) + _SHARED_OVERHEAD_BYTES
        self._by_file.setdefault(file, {})[offset] = data

    def clear(self) -> None:
        self._by_file = {}
        self._size = 0


def read_cached(
    file: File,
    run: Run,
    positions: list[int],
    room: int,
    records: list[Record],
    shared: SharedRecords,
) -> int:
    """Add the first records at these rising positions of one run. Returns their size."""
    index = _rows_around(file, run, positions[0] & SLOT_MASK, positions[-1] & SLOT_MASK)
    if index is None:
        return 0
    rows: list[int] = []
    size = 0
    for position in positions:
        row = index.find(position & SLOT_MASK)
        if row < 0 or index.record_size(row) > READ_BYTES:
            break
        if size + index.record_size(row) > room and (rows or records):
            break
        size += index.record_size(row)
        rows.append(row)
    done, known = 0, shared.of(file)
    while done < len(rows):
        start = index.offset(rows[done])
        end, after = _adjacent(index, rows, done)
        is_alone = after == done + 1
        data = known.get(start) if known and is_alone else None
        is_new = data is None or len(data) != end - start
        if is_new:
            data = file.read_cached(start, end - start) if start > 0 else None
        while done < after:
            row, position = rows[done], positions[done]
            at = index.offset(row) - start
            if data is None or (is_new and not is_intact(data, at, index.record_size(row))):
                return size
            if is_new and is_alone and not placement_count(data, 0):
                shared.add(file, start, data)
            record = Record(position, data, at)
            if record.stored_at != index.stored_at(row) or not may_have_position(
                data, at, position
            ):
                return size
            records.append(record)
            done += 1
    return size


def _rows_around(file: File, run: Run, first_slot: int, last_slot: int) -> Index | None:
    if run.rows is not None:
        return Index(run.rows.first(run.filed))
    margin = 0 if run.filed == run.count else _MARGIN_ROWS
    first = max(first_slot * run.filed // run.count - margin, 0)
    end = min(last_slot * run.filed // run.count + margin + 1, run.filed)
    data = file.read_cached(run.index_at + first * ROW_SIZE, (end - first) * ROW_SIZE)
    return None if data is None else Index(data)


def _adjacent(index: Index, rows: list[int], first: int) -> tuple[int, int]:
    """The end, in the file and in `rows`, of the records that lie close behind `rows[first]`."""
    start = index.offset(rows[first])
    end = start + index.record_size(rows[first])
    after = first + 1
    while after < len(rows) and end - start < READ_BYTES:
        offset = index.offset(rows[after])
        if not end <= offset <= end + GAP_BYTES:
            break
        end = offset + index.record_size(rows[after])
        after += 1
    return end, after
