"""A vhost's retained messages: for each routing key, the last one that MQTT was told to keep.

The messages are in the log. Memory has one *row* for each, and the rows are sorted:

    key | 0 | position i64 | deadline i64 | body size u32 | envelope size u32

A search jumps over the rows that cannot match, and can go on from any key while the rows change.
"""

import logging
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import partial
from typing import Final, final

from librt.strings import BytesWriter, read_i64_be, read_u32_be, write_i64_be, write_u32_be

from leveret.broker.core.buffers import LARGE_BYTES
from leveret.broker.core.clock import SECOND
from leveret.broker.core.context import Context
from leveret.broker.core.jobs import Steps
from leveret.broker.core.memory import Reads
from leveret.broker.core.message import Message, from_record
from leveret.broker.core.timers import Timer
from leveret.broker.lanes.numbers import RETAINED_LANE
from leveret.broker.state.notes import label_of, take_label
from leveret.storage.errors import StorageError
from leveret.storage.records import NEVER, Record

_TAIL_BYTES: Final = 25
_ROW_OVERHEAD_BYTES: Final = 56
_PAGE_ROWS: Final = 512
_SEARCH_STEPS: Final = 256
_STEP_UNITS: Final = 4
_READ_UNITS: Final = 20
_READ_BYTES: Final = 256 << 10
_BETWEEN_SWEEPS: Final = 60 * SECOND

# Gets rows with their messages. Those of the rows asked for that come before the last are gone.
ReadDone = Callable[[list[tuple[bytes, Message]] | StorageError], None]

log: Final = logging.getLogger("leveret.queues")


def key_of_row(row: bytes) -> bytes:
    return row[: len(row) - _TAIL_BYTES]


def _position(row: bytes) -> int:
    return int(read_i64_be(row, len(row) - 24))


def _deadline(row: bytes) -> int:
    return int(read_i64_be(row, len(row) - 16))


def _body_size(row: bytes) -> int:
    return int(read_u32_be(row, len(row) - 8))


def _size(row: bytes) -> int:
    return _body_size(row) + int(read_u32_be(row, len(row) - 4))


def key_in(message: Message) -> bytes:
    return message.address[message.address[0] + 2 :]


def _row(key: bytes, message: Message, position: int, envelope_size: int) -> bytes:
    out = BytesWriter()
    out.write(key)
    out.append(0)
    write_i64_be(out, position)
    write_i64_be(out, message.deadline)
    write_u32_be(out, len(message.body))
    write_u32_be(out, envelope_size)
    return out.getvalue()


@final
class Search:
    """For the keys that an MQTT filter matches. `pattern` is its binding's key.

    As in MQTT, a pattern that begins with a wildcard passes over the keys that begin with `$`.
    Messages whose positions are after `newest` are passed over too.
    """

    def __init__(self, pattern: bytes, hides_dollars: bool = True, newest: int = NEVER) -> None:
        self.newest = newest
        self.start: bytes | None = b""  # No row before this is left. None once none at all is.
        self._words = pattern.split(b".")
        self._hides_dollars = hides_dollars and self._words[0] in (b"*", b"#")

    def go_past(self, key: bytes) -> None:
        self.start = key + b"\1"

    def matches(self, key: bytes) -> bool:
        """Also moves `start` on, as far as this key shows that it can."""
        self.go_past(key)
        if self._hides_dollars and key.startswith(b"$"):
            self.start = b"%"
            return False
        at = 0  # Where the key's next word begins.
        for word in self._words:
            if word == b"#":
                return True
            if at > len(key):
                return False
            end = key.find(b".", at)
            end = len(key) if end < 0 else end
            if word != b"*" and key[at:end] != word:
                self._jump(key, at, word)
                return False
            at = end + 1
        if at <= len(key):
            self.start = key[: at - 1] + b"/"  # The character after the dot.
        return at > len(key)

    def _jump(self, key: bytes, at: int, word: bytes) -> None:
        """The key has another word than this one at `at`."""
        if key[at:] < word:
            self.start = key[:at] + word
        elif key[at:] < word + b".":
            self.start = key[:at] + word + b"."
        else:
            self.start = key[: at - 1] + b"/" if at else None


@final
class Retained:
    def __init__(self, context: Context, vhost: str) -> None:
        self.count = 0
        self.size = 0
        self.refused = 0  # For want of room.
        self.newest = 0  # The highest position that any has had.
        self._context = context
        self._vhost = vhost
        self._label = label_of(vhost)
        self._is_off: bool = context.settings.mqtt_retained_store == "noop"
        self._most: int | None = context.settings.mqtt_max_retained
        self._most_bytes: int | None = context.settings.mqtt_max_retained_bytes
        # Each page has the rows from its bound up to the next page's.
        self._pages: list[list[bytes]] = [[]]
        self._bounds = [b""]
        self._is_full = False
        self._timer = Timer(context.timers, self._sweep)
        self._swept_at = 0

    def _page_of(self, start: bytes) -> int:
        return bisect_right(self._bounds, start) - 1

    def _seek(self, key: bytes) -> tuple[int, int, bytes | None]:
        """The page and the place where the key's row belongs, and that row if it has one."""
        start = key + b"\0"
        number = self._page_of(start)
        page = self._pages[number]
        at: int = bisect_left(page, start)
        return number, at, page[at] if at < len(page) and page[at].startswith(start) else None

    def row_of(self, key: bytes) -> bytes | None:
        return self._seek(key)[2]

    # Changes

    def recover(self, record: Record) -> None:
        """Of two records for one key, which only a repair leaves, the later one counts."""
        message = from_record(record)
        key = key_in(message)
        number, at, old = self._seek(key)
        self._put(number, at, old, _row(key, message, record.position, len(record.envelope)))

    def has_room_for(self, message: Message) -> bool:
        """If not, that is counted, and logged once for each time that it fills up."""
        key, size = key_in(message), len(message.body) + len(message.envelope())
        return not message.body or self._has_room(key, size, self.row_of(key))

    def _has_room(self, key: bytes, size: int, old: bytes | None) -> bool:
        limit = self._limit_passed(key, size, old)
        if limit and not self._is_full:
            log.warning("vhost %r refuses retained messages: %s", self._vhost, limit)
        self._is_full = self._is_full or bool(limit)
        self.refused += 1 if limit else 0
        return not limit

    def _limit_passed(self, key: bytes, size: int, old: bytes | None) -> str:
        growth = size - (0 if old is None else _size(old))
        most_bytes, most = self._most_bytes, self._most
        if most_bytes is not None and growth > 0 and self.size + growth > most_bytes:
            return f"mqtt.retained_message_store.max_size_bytes allows {most_bytes}"
        if old is not None:
            return ""
        if most is not None and self.count >= most:
            return f"mqtt.retained_message_store.max_messages allows {most}"
        if not self._context.memory.has_room_to_pin(len(key) + _ROW_OVERHEAD_BYTES):
            return "their topics take an eighth of vm_memory_high_watermark"
        self._is_full = False
        return ""

    def offer(self, message: Message) -> None:
        """One with no body, or with no room, only deletes the message before it."""
        key, envelope, size = key_in(message), message.envelope(), len(message.body)
        number, at, old = self._seek(key)
        if self._is_off or not size or not self._has_room(key, size + len(envelope), old):
            self.delete(key)
            return
        position = self._context.store.append(
            RETAINED_LANE,
            self._label + envelope,
            message.body,
            message.stored_at,
            message.deadline,
            True,
        )
        self._put(number, at, old, _row(key, message, position, len(envelope)))

    def _put(self, number: int, at: int, old: bytes | None, row: bytes) -> None:
        """Where `_seek` has said."""
        page = self._pages[number]
        self.newest = max(self.newest, _position(row))
        if old is None:
            page.insert(at, row)
            self._account(row, 1)
        else:
            page[at] = row
            self._context.store.settle(_position(old), 1, _body_size(old))
            self._context.turns.spent += 2 * _STEP_UNITS
            self.size += _size(row) - _size(old)
        if len(page) > _PAGE_ROWS:
            half = _PAGE_ROWS >> 1
            self._pages[number : number + 1] = [page[:half], page[half:]]
            self._bounds.insert(number + 1, key_of_row(page[half]))
        self._expect(_deadline(row))

    def delete(self, key: bytes) -> bool:
        number, at, row = self._seek(key)
        if row is None:
            return False
        page = self._pages[number]
        del page[at]
        if not page and number:
            del self._pages[number]
            del self._bounds[number]
        self._account(row, -1)
        self._context.store.settle(_position(row), 1, _body_size(row))
        return True

    def _account(self, row: bytes, change: int) -> None:
        self.count += change
        self.size += change * _size(row)
        self._context.memory.pin(change * (len(row) + _ROW_OVERHEAD_BYTES))
        self._context.turns.spent += _STEP_UNITS

    def clearing(self) -> Iterator[None]:
        """Delete them all, in steps."""
        while self.count:
            for row in self._pages[-1][::-1]:
                self.delete(key_of_row(row))
            yield None

    # Expiry. A search passes over what has expired, so a sweep only has to give the room back.

    def _expect(self, deadline: int) -> None:
        if deadline != NEVER:
            self._timer.fire_by(max(deadline, self._swept_at + _BETWEEN_SWEEPS))

    def _sweep(self) -> None:
        self._swept_at = self._context.clock.now
        Steps(self._context.turns, self._sweeping()).run()

    def _sweeping(self) -> Iterator[None]:
        search = Search(b"#", False)
        while search.start is not None:
            for row in self.find(search, _SEARCH_STEPS):
                self._expect(_deadline(row))
            yield None

    # Reading

    def find(self, search: Search, most: int) -> list[bytes]:
        """The next rows that match. It takes a short step, so there may be none yet."""
        found: list[bytes] = []
        for _ in range(_SEARCH_STEPS):
            if search.start is None or len(found) >= most:
                break
            self._context.turns.spent += _STEP_UNITS
            row = self._first_from(search.start)
            if row is None:
                search.start = None
            elif search.matches(key_of_row(row)) and _position(row) <= search.newest:
                if _deadline(row) > self._context.clock.now:
                    found.append(row)
                else:
                    self.delete(key_of_row(row))
        return found

    def _first_from(self, start: bytes) -> bytes | None:
        number = self._page_of(start)
        page = self._pages[number]
        at = bisect_left(page, start)
        if at < len(page):
            return page[at]
        return self._pages[number + 1][0] if number + 1 < len(self._pages) else None

    def is_current(self, row: bytes) -> bool:
        return self._context.store.is_live(_position(row))

    def read(self, rows: list[bytes], done: ReadDone) -> None:
        """Fetch the first of these rows' messages, once the memory budget has room for them."""
        size = max(min(sum([_size(row) for row in rows]), _READ_BYTES), _size(rows[0]))
        memory = self._context.memory
        reads = memory.large_reads if _size(rows[0]) >= LARGE_BYTES else memory.small_reads
        begin = partial(self._begin_read, rows, reads, size, done)
        memory.before_read(reads, size, partial(self._context.turns.defer, begin))

    def _begin_read(self, rows: list[bytes], reads: Reads, size: int, done: ReadDone) -> None:
        rows = [row for row in rows if self.is_current(row)]
        reader, positions = self._context.store.reader, [_position(row) for row in rows]
        finish = partial(self._finish_read, rows, reads, size, done)
        records = reader.read_cached(positions, _READ_BYTES)
        if records or not rows:
            finish(records)
        else:
            reader.read(positions, _READ_BYTES, finish)

    def _finish_read(
        self,
        rows: list[bytes],
        reads: Reads,
        size: int,
        done: ReadDone,
        result: list[Record] | StorageError,
    ) -> None:
        self._context.memory.after_read(reads, size)
        if isinstance(result, StorageError):
            done(result)
            return
        self._context.turns.spend(_READ_UNITS * len(result), size)
        for record in result:
            take_label(record)
        done([(rows[at], from_record(result[at])) for at in range(len(result))])
