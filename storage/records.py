"""The records in a batch. Integers are big-endian.

    append   kind u8 (1 persistent, 2 transient) | placements u32 | envelope size u32
             | body size u32 | stored at i64 | deadline i64 | (lane u64, position u64)...
             | envelope | body | CRC-32 of all that u32
    settle   kind u8 (3) | first position u64 | count u16
    index    kind u8 (4) | see index.py; alone in the batch that seals a segment
    share    kind u8 (5) | placements u32 | (lane u64, position u64)... | CRC-32 of all that u32
             | an append with no placements

An append has a checksum of its own so that it can be read back without its whole batch. A share
keeps many placements out of that read. A payload's digest is its settles and all those checksums,
in order. The batch's checksum covers that in place of the payload, so that no body is summed twice.
"""

from typing import Final, final

from librt.strings import (
    BytesWriter,
    read_i64_be,
    read_u16_be,
    read_u32_be,
    write_i64_be,
    write_u16_be,
    write_u32_be,
)
from mypy_extensions import i64, mypyc_attr
from zlib_ng.zlib_ng import crc32

from leveret.storage.disk import Readable

PERSISTENT: Final = 1
TRANSIENT: Final = 2
SETTLE: Final = 3
INDEX: Final = 4
SHARE: Final = 5

# The deadline of a record that has none. It is the largest integer that mypyc keeps unboxed.
NEVER: Final = (1 << 62) - 1

SETTLE_SIZE: Final = 11
_FIXED_SIZE: Final = 29
_SHARE_FIXED_SIZE: Final = 5
PLACEMENT_SIZE: Final = 16
_MOST_INLINE_PLACEMENTS: Final = 4
_CRC_SIZE: Final = 4
# From this size, a body goes to the disk as a piece of its own instead of being copied.
_COPY_LIMIT: Final = 32 * 1024
# Below this size, copying a body twice is cheaper than a second call for its checksum.
_JOIN_LIMIT: Final = 2048
# Up to this size the buffer is used again, which spares it growing from nothing for each batch.
_KEPT_BUFFER_BYTES: Final = 2 << 20


@final
@mypyc_attr(acyclic=True)
class Record:
    """An appended record, as one of its lanes sees it."""

    def __init__(self, position: int, data: bytes, at: int) -> None:
        envelope = at + _FIXED_SIZE + PLACEMENT_SIZE * placement_count(data, at)
        body = envelope + int(read_u32_be(data, at + 5))
        self.position = position
        self.persistent = data[at] == PERSISTENT
        self.stored_at = arrival_at(data, at)
        self.deadline = deadline_at(data, at)
        self.envelope = data[envelope:body]
        self.body = data[body : body + body_size(data, at)]


def append_size(placements: i64, envelope_size: i64, body_size: i64) -> i64:
    """Without its share, if it has one."""
    inline = placements if placements <= _MOST_INLINE_PLACEMENTS else 0
    return _FIXED_SIZE + PLACEMENT_SIZE * inline + envelope_size + body_size + _CRC_SIZE


def placement_share(size: i64, placements: i64) -> int:
    """What each placement of an append of this size takes of the file."""
    if placements == 1:
        return size
    return size // placements + (PLACEMENT_SIZE if placements > _MOST_INLINE_PLACEMENTS else 0)


def _share_size(placements: int) -> int:
    return _SHARE_FIXED_SIZE + PLACEMENT_SIZE * placements + _CRC_SIZE


def append_at(data: bytes, at: int) -> int:
    """Where the append of the append or share at `at` begins."""
    return at + _share_size(placement_count(data, at)) if data[at] == SHARE else at


def placement_count(data: bytes, at: int) -> int:
    return int(read_u32_be(data, at + 1))


def body_size(data: bytes, at: int) -> int:
    return int(read_u32_be(data, at + 9))


def arrival_at(data: bytes, at: int) -> int:
    return int(read_i64_be(data, at + 13))


def deadline_at(data: bytes, at: int) -> int:
    return int(read_i64_be(data, at + 21))


def placement(data: bytes, at: int, which: int) -> tuple[int, int]:
    """A lane, and the record's position in it."""
    at += (_SHARE_FIXED_SIZE if data[at] == SHARE else _FIXED_SIZE) + PLACEMENT_SIZE * which
    return int(read_i64_be(data, at)), int(read_i64_be(data, at + 8))


def may_have_position(data: bytes, at: int, position: int) -> bool:
    """An append that follows a share does not say which positions it has."""
    count = placement_count(data, at)
    for which in range(count):
        if int(read_i64_be(data, at + _FIXED_SIZE + PLACEMENT_SIZE * which + 8)) == position:
            return True
    return not count


def settled_range(data: bytes, at: int) -> tuple[int, int]:
    """The first position and the count."""
    return int(read_i64_be(data, at + 1)), int(read_u16_be(data, at + 9))


def record_size(data: bytes, at: int) -> int:
    """The size of the append, share or settle at `at`, or 0 if there is no whole one."""
    if len(data) - at < SETTLE_SIZE:
        return 0
    if data[at] == SETTLE:
        return SETTLE_SIZE
    append = append_at(data, at)
    if len(data) - append < _FIXED_SIZE or not PERSISTENT <= data[append] <= TRANSIENT:
        return 0
    end = append + _FIXED_SIZE + PLACEMENT_SIZE * placement_count(data, append)
    end += int(read_u32_be(data, append + 5)) + body_size(data, append) + _CRC_SIZE
    return end - at if end <= len(data) else 0


def is_intact(data: bytes, at: int, size: int) -> bool:
    """Whether an append or share of this size lies at `at` and matches its checksums."""
    if size <= SETTLE_SIZE or record_size(data, at) != size:
        return False
    append = append_at(data, at)
    return _is_summed(data, append, at + size) and (append == at or _is_summed(data, at, append))


def read_large(
    file: Readable, offset: int, size: int, body_size: int
) -> tuple[bytes, bytes] | None:
    """An append's front and its body, or None if it is not intact. The body is never copied."""
    front = file.read(offset, size - body_size - _CRC_SIZE)
    body = file.read(offset + len(front), body_size)
    checksum = file.read(offset + size - _CRC_SIZE, _CRC_SIZE)
    is_whole = len(front) >= _FIXED_SIZE and len(checksum) == _CRC_SIZE
    is_summed = is_whole and crc32(body, crc32(front)) == int(read_u32_be(checksum, 0))
    return (front, body) if is_summed else None


def _is_summed(data: bytes, start: int, end: int) -> bool:
    end -= _CRC_SIZE
    checked = data[start:end] if end - start < _COPY_LIMIT else memoryview(data)[start:end]
    return crc32(checked) == int(read_u32_be(data, end))


def digest_of(payload: bytes) -> bytes | None:
    """None unless it is all settles, and intact appends and shares."""
    digest = BytesWriter()
    at = 0
    while at < len(payload):
        size = record_size(payload, at)
        if size == SETTLE_SIZE:
            digest.write(payload[at : at + size])
        elif is_intact(payload, at, size):
            if payload[at] == SHARE:
                write_u32_be(digest, read_u32_be(payload, append_at(payload, at) - _CRC_SIZE))
            write_u32_be(digest, read_u32_be(payload, at + size - _CRC_SIZE))
        else:
            return None
        at += size
    return digest.getvalue()


@final
@mypyc_attr(acyclic=True)
class Payload:
    """The records of one batch, ready to be written."""

    def __init__(self, pieces: list[bytes], size: int, digest: bytes) -> None:
        self.pieces = pieces
        self.size = size
        self.digest = digest


@final
class BatchBuilder:
    """Gathers the records of the next batch. An append is `begin`, each `place`, and `finish`."""

    def __init__(self) -> None:
        self._buffer = BytesWriter()
        self._front = BytesWriter()  # Of the append that has begun.
        self._share = BytesWriter()  # Of that append, if it has many placements.
        self._placements = self._front
        self._digest = BytesWriter()
        self._pieces: list[bytes] = []
        self._pieces_size: i64 = 0
        # Settles mostly come in order, so the latest range stays open to grow.
        self._settle_from = 0
        self._settle_count = 0

    def size(self) -> i64:
        """Of the payload so far."""
        return self._pieces_size + len(self._buffer)

    def is_empty(self) -> bool:
        return not self.size() and not self._settle_count

    def begin(
        self,
        placements: int,
        envelope: bytes,
        body: bytes,
        stored_at: i64,
        deadline: i64,
        persistent: bool,
    ) -> i64:
        """Returns where in the payload the append will lie."""
        shared = placements > _MOST_INLINE_PLACEMENTS
        front = self._front
        front.truncate(0)
        front.append(PERSISTENT if persistent else TRANSIENT)
        write_u32_be(front, 0 if shared else placements)
        write_u32_be(front, len(envelope))
        write_u32_be(front, len(body))
        write_i64_be(front, stored_at)
        write_i64_be(front, deadline)
        if not shared:
            return self.size()
        self._placements = self._share
        self._share.append(SHARE)
        write_u32_be(self._share, placements)
        return self.size() + _share_size(placements)

    def place(self, lane: i64, position: i64) -> None:
        write_i64_be(self._placements, lane)
        write_i64_be(self._placements, position)

    def finish(self, envelope: bytes, body: bytes) -> None:
        if self._placements is self._share:
            share = self._share.getvalue()
            self._buffer.write(share)
            self._write_checksum(crc32(share))
            self._share.truncate(0)
            self._placements = self._front
        self._front.write(envelope)
        joined = len(body) < _JOIN_LIMIT
        if joined:
            self._front.write(body)
        front = self._front.getvalue()
        checksum = crc32(front) if joined else crc32(body, crc32(front))
        out = self._buffer
        out.write(front)
        if len(body) >= _COPY_LIMIT:
            self._pieces += [out.getvalue(), body]
            self._pieces_size += len(out) + len(body)
            out.truncate(0)
        elif not joined:
            out.write(body)
        self._write_checksum(checksum)

    def _write_checksum(self, checksum: int) -> None:
        write_u32_be(self._buffer, checksum)
        write_u32_be(self._digest, checksum)

    def settle(self, position: int, count: int) -> None:
        if position != self._settle_from + self._settle_count or self._settle_count >= 0x8000:
            self._close_range()
            self._settle_from = position
        self._settle_count += count

    def _close_range(self) -> None:
        if self._settle_count:
            _write_settle(self._buffer, self._settle_from, self._settle_count)
            _write_settle(self._digest, self._settle_from, self._settle_count)
            self._settle_count = 0

    def take(self) -> Payload:
        self._close_range()
        self._pieces.append(self._buffer.getvalue())
        payload = Payload(self._pieces, self.size(), self._digest.getvalue())
        if len(self._buffer) < _KEPT_BUFFER_BYTES:
            self._buffer.truncate(0)
        else:
            self._buffer = BytesWriter()
        self._digest = BytesWriter()
        self._pieces = []
        self._pieces_size = 0
        return payload


def _write_settle(out: BytesWriter, position: int, count: int) -> None:
    out.append(SETTLE)
    write_i64_be(out, position)
    write_u16_be(out, count)
