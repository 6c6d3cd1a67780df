"""A map of short keys to short values that takes little more memory than their bytes."""

from typing import Final, final

from leveret.broker.core.memory import Memory

_MOST_ROWS: Final = 12  # In a bucket, on average.
_ROW_OVERHEAD_BYTES: Final = 8


@final
class PackedMap:
    """All keys have one size, and so have all values.

    A bucket is its rows joined. The map grows by splitting one bucket at a time (linear hashing),
    so it never stops to copy them all, as a dict of millions does.
    """

    def __init__(self, memory: Memory, key_size: int, value_size: int) -> None:
        self.count = 0
        self._memory = memory
        self._key_size = key_size
        self._row_size = key_size + value_size
        self._buckets = [b""]

    def _number(self, key: bytes) -> int:
        size = len(self._buckets)
        mask = (1 << size.bit_length()) - 1
        number = hash(key) & mask
        return number if number < size else number & mask >> 1

    def _find(self, bucket: bytes, key: bytes) -> int:
        at = bucket.find(key)
        while at > 0 and at % self._row_size:
            at = bucket.find(key, at + 1)
        return at

    def get(self, key: bytes) -> bytes | None:
        bucket = self._buckets[self._number(key)]
        at = self._find(bucket, key)
        return None if at < 0 else bucket[at + self._key_size : at + self._row_size]

    def add(self, key: bytes, value: bytes) -> None:
        """The key must not be in the map yet."""
        self._buckets[self._number(key)] += key + value
        self._count(1)
        if self.count > _MOST_ROWS * len(self._buckets):
            size = len(self._buckets)
            self._buckets.append(b"")
            self._spread(size ^ 1 << (size.bit_length() - 1))

    def _spread(self, number: int) -> None:
        bucket, self._buckets[number] = self._buckets[number], b""
        for at in range(0, len(bucket), self._row_size):
            row = bucket[at : at + self._row_size]
            self._buckets[self._number(row[: self._key_size])] += row

    def pop(self, key: bytes) -> bytes | None:
        number = self._number(key)
        bucket = self._buckets[number]
        at = self._find(bucket, key)
        if at < 0:
            return None
        self._buckets[number] = bucket[:at] + bucket[at + self._row_size :]
        self._count(-1)
        if self.count < 2 * (len(self._buckets) - 1):
            self._merge_last()
        return bucket[at + self._key_size : at + self._row_size]

    def _merge_last(self) -> None:
        last = self._buckets.pop()
        size = len(self._buckets)
        self._buckets[size ^ 1 << (size.bit_length() - 1)] += last

    def any_key(self) -> bytes:
        """The map must not be empty."""
        while not self._buckets[-1]:
            self._merge_last()
        return self._buckets[-1][: self._key_size]

    def _count(self, change: int) -> None:
        self.count += change
        self._memory.pin(change * (self._row_size + _ROW_OVERHEAD_BYTES))
