"""Finds a remembered id's record. Beyond their share of memory, the rows are kept in the log.

It is a hash table that grows by splitting one bucket at a time. A bucket has its newest rows in
memory, and the others in a *page*, which is one record. So a look-up reads one page at most,
however many ids there are. A row counts only while its id's record is live.

    row    id (20 bytes) | deadline i64 | position of its record i64 | persistent u8
    page   bucket u32 | buckets u32 | the position through which it has the bucket's ids i64 | rows
"""

import logging
from typing import Final, final

from librt.strings import BytesWriter, read_i64_be, read_u32_be, write_i64_be, write_u32_be

from leveret.broker.core.context import Context
from leveret.broker.lanes.numbers import ID_PAGES, lane_number
from leveret.broker.lanes.recovered import Recovered
from leveret.storage.errors import StorageError
from leveret.storage.records import NEVER

ID_SIZE: Final = 20

_ROW_SIZE: Final = 37
_ROW_COST: Final = 48
_HEAD_SIZE: Final = 16
_BUCKET_IDS: Final = 64  # On average.
_ADDS_PER_TIDYING: Final = 16
# A table keeps this many in memory, however much the others take.
_FEWEST_KEPT: Final = 1000
_PRIME: Final = (1 << 31) - 1
_PAGE_UNITS: Final = 60

log: Final = logging.getLogger("leveret.queues")


def deadline_of(row: bytes) -> int:
    return int(read_i64_be(row, ID_SIZE))


def position_of(row: bytes) -> int:
    return int(read_i64_be(row, ID_SIZE + 8))


def is_persistent(row: bytes) -> bool:
    return row[_ROW_SIZE - 1] == 1


def _last_row(rows: bytes, identity: bytes) -> bytes | None:
    at = rows.rfind(identity)
    while at > 0 and at % _ROW_SIZE:
        at = rows.rfind(identity, 0, at + ID_SIZE - 1)
    return None if at < 0 else rows[at : at + _ROW_SIZE]


@final
class IdTable:
    def __init__(self, context: Context, owner: int, durable: bool) -> None:
        self._context = context
        self._store = context.store
        self._lane = lane_number(owner, ID_PAGES)
        self._durable = durable
        # Publishers choose the ids, and must not be able to choose their buckets.
        self._salt = owner % (_PRIME - 1) + 1
        self._newest = [b""]
        self._pages = [0]  # Their positions, or 0.
        self._in_memory = 0  # Rows.
        self._last_position = 0
        self._adds = 0
        self._tidied = 0  # The bucket that was tidied last.
        # By position, the pages that the file may not have yet: each one's batch and its rows.
        self._unwritten: dict[int, tuple[int, bytes]] = {}
        self._awaited = 0  # The batch that the last of those is in.
        self._last_read = 0
        self._last_rows = b""
        self._paged_through: dict[int, int] = {}  # By bucket, during a start.
        self._is_damaged = False

    def _bucket(self, rows: bytes, at: int) -> int:
        size = len(self._pages)
        mask = (1 << size.bit_length()) - 1
        number = (int(read_u32_be(rows, at)) >> 1) * self._salt % _PRIME & mask
        return number if number < size else number & mask >> 1

    def find(self, identity: bytes) -> bytes | None:
        """Its row, if its record is live."""
        number = self._bucket(identity, 0)
        row = _last_row(self._newest[number], identity)
        if row is None and self._pages[number]:
            row = _last_row(self._page(number) or b"", identity)
        return row if row is not None and self._store.is_live(position_of(row)) else None

    def add(self, identity: bytes, deadline: int, position: int, persistent: bool, of: int) -> None:
        """Positions must rise. `of` is how many ids are live."""
        self._put(identity, deadline, position, persistent, of)
        self._adds += 1
        is_over = self._in_memory > _FEWEST_KEPT and self._context.memory.remembers_too_much()
        if is_over or not self._adds % _ADDS_PER_TIDYING:
            self._tidied = (self._tidied + 1) % len(self._pages)
            self._tidy(self._tidied, is_over)

    def _put(
        self, identity: bytes, deadline: int, position: int, persistent: bool, of: int
    ) -> None:
        number = self._bucket(identity, 0)
        if position > self._paged_through.get(number, 0):
            row = BytesWriter()
            row.write(identity)
            write_i64_be(row, deadline)
            write_i64_be(row, position)
            row.append(1 if persistent else 0)
            self._set_newest(number, self._newest[number] + row.getvalue())
        self._last_position = position
        if of > _BUCKET_IDS * len(self._pages):
            self._split()

    def _set_newest(self, number: int, rows: bytes) -> None:
        change = (len(rows) - len(self._newest[number])) // _ROW_SIZE
        self._newest[number] = rows
        self._in_memory += change
        self._context.memory.remember(change * _ROW_COST)

    def _live(self, rows: bytes, number: int) -> bytes:
        """Those rows that count, and that belong to this bucket."""
        out = BytesWriter()
        for at in range(0, len(rows), _ROW_SIZE):
            position = int(read_i64_be(rows, at + ID_SIZE + 8))
            if self._store.is_live(position) and self._bucket(rows, at) == number:
                out.write(rows[at : at + _ROW_SIZE])
        self._context.turns.spent += len(rows) >> 7
        return out.getvalue()

    def _tidy(self, number: int, to_log: bool) -> None:
        newest, page = self._live(self._newest[number], number), self._page(number)
        kept = self._live(page or b"", number)
        if page is not None and ((to_log and newest) or 4 * len(kept) < 3 * len(page)):
            self._write(number, kept + newest)
        else:
            self._set_newest(number, newest)

    def _split(self) -> None:
        new = len(self._pages)
        old = new ^ 1 << (new.bit_length() - 1)
        page, newest = self._page(old), self._newest[old]
        if page is None:
            return
        self._newest.append(b"")
        self._pages.append(0)
        for number in [old, new]:
            if page:
                self._write(number, self._live(page + newest, number))
            else:
                self._set_newest(number, self._live(newest, number))

    # Pages

    def _page(self, number: int) -> bytes | None:
        """A bucket's rows in the log, or None if they cannot be read. The loop waits for them."""
        position = self._pages[number]
        if not position:
            return b""
        if position in self._unwritten:
            return self._unwritten[position][1]
        if position != self._last_read:
            self._context.turns.spent += _PAGE_UNITS
            try:
                self._last_rows = self._store.reader.record_now(position).envelope[_HEAD_SIZE:]
            except StorageError as damage:
                if not self._is_damaged:
                    log.error("%s: duplicates of the ids that lie there are let through", damage)
                self._is_damaged = True
                return None
            self._last_read = position
        return self._last_rows

    def _write(self, number: int, rows: bytes) -> None:
        """`rows` is all that the bucket has."""
        store = self._store
        self._set_newest(number, b"")
        self._drop_page(number)
        if not rows:
            return
        out = BytesWriter()
        write_u32_be(out, number)
        write_u32_be(out, len(self._pages))
        write_i64_be(out, self._last_position)
        out.write(rows)
        position = store.append(self._lane, out.getvalue(), b"", 0, NEVER, self._durable)
        self._pages[number] = position
        self._unwritten[position] = store.batch, rows
        if self._awaited != store.batch:
            self._awaited = store.batch
            store.after_batch(store.batch, self._written)

    def _written(self) -> None:
        durable = self._store.durable
        self._unwritten = {at: page for at, page in self._unwritten.items() if page[0] > durable}

    def _drop_page(self, number: int) -> None:
        if self._pages[number]:
            self._store.settle(self._pages[number], 1, 0)
            self._pages[number] = 0

    def clear(self) -> None:
        for number in range(len(self._pages)):
            self._drop_page(number)
        self._context.memory.remember(-self._in_memory * _ROW_COST)
        self._newest, self._pages, self._in_memory = [b""], [0], 0

    # A start reads only those ids into memory that no page has.

    def recover_pages(self, recovered: Recovered) -> None:
        for record in recovered.records(self._lane):
            number, size = (
                int(read_u32_be(record.envelope, 0)),
                int(read_u32_be(record.envelope, 4)),
            )
            while len(self._pages) < size:
                self._newest.append(b"")
                self._pages.append(0)
            self._drop_page(number)  # A repair can bring an older one back.
            self._pages[number] = record.position
            self._paged_through[number] = int(read_i64_be(record.envelope, 8))

    def recover_id(self, identity: bytes, deadline: int, position: int, of: int) -> None:
        self._put(identity, deadline, position, True, of)

    def end_recovery(self) -> None:
        self._paged_through = {}
