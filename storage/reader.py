"""Reads records and indexes back, on a worker, so that the loop does not wait for the disk."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, Final, final

from mypy_extensions import mypyc_attr
from zlib_ng.zlib_ng import crc32

from leveret.storage.cached_reads import GAP_BYTES, READ_BYTES, SharedRecords, read_cached
from leveret.storage.disk import Disk, File
from leveret.storage.errors import DamageError, StorageError, is_out_of_descriptors
from leveret.storage.files import MOST_OPEN, OpenFiles, SegmentFile
from leveret.storage.index import Index, IndexSource
from leveret.storage.ledger import Ledger
from leveret.storage.records import Record, is_intact, read_large
from leveret.storage.runs import ROW_SIZE, RUN_SLOTS, SEGMENT_SHIFT, SLOT_MASK, Run, slots_in
from leveret.storage.worker import Job, Loop, outcome

_RETRY_SECONDS: Final = 0.1
_CACHED_INDEX_BYTES: Final = 2 << 20
_INDEX_OVERHEAD_BYTES: Final = 200
_MOST_RECENT_BYTES: Final = 8 << 20

ReadDone = Callable[[list[Record] | StorageError], None]
IndexDone = Callable[[Index | StorageError], None]


@final
@mypyc_attr(acyclic=True)
class _Source:
    """All that a worker needs to read from one run."""

    def __init__(self, run: Run, file: SegmentFile) -> None:
        self.file = file
        self.index = IndexSource(run, file.dated)


@final
@mypyc_attr(acyclic=True)
class _Extent:
    def __init__(self, position: int, file: File, index: Index, row: int) -> None:
        self.position = position
        self.file = file
        self.offset = index.offset(row)
        self.size = index.record_size(row)
        self.body_size = index.body_size(row)


@final
class _Recent:
    """The last large records, so that the queues of a fanout share one copy of each body."""

    def __init__(self) -> None:
        # Each record's front and body.
        self.records: dict[tuple[File, int], tuple[bytes, bytes]] = {}
        self.is_used = False  # Since the last tick.

    def read(self, extent: _Extent) -> Record:
        self.is_used = True
        found = self.records.get((extent.file, extent.offset))
        if found is None:
            held = sum([len(body) for _, body in self.records.values()])
            if held + extent.size > _MOST_RECENT_BYTES:
                self.records = {}
            found = read_large(extent.file, extent.offset, extent.size, extent.body_size)
            if found is None:
                raise DamageError(extent.file.path, extent.offset, "the record fails its checksum")
            self.records[extent.file, extent.offset] = found
        record = Record(extent.position, found[0], 0)
        record.body = found[1]
        return record


@final
class Reader:
    """`after_batch` calls back when a batch is in its file."""

    def __init__(
        self,
        loop: Loop,
        disk: Disk,
        ledger: Ledger,
        files: OpenFiles,
        after_batch: Callable[[int, Callable[[], None]], None],
    ) -> None:
        self.under_way = 0
        self.last_file = max(ledger.segments)  # A later segment may not have its file yet.
        self._loop = loop
        self._disk = disk
        self._ledger = ledger
        self._files = files
        self._after_batch = after_batch
        self._worker = disk.worker(loop, "reader")
        # By base, the least recently used first. With each, how many slots its run had used.
        self._indexes: OrderedDict[int, tuple[Index, int]] = OrderedDict()
        self._index_bytes = 0
        self._last_index = Index(b"")
        self._last_source: object = None
        self._last_index_at = 0
        self._recent = _Recent()
        self._shared = SharedRecords()

    def read(self, positions: list[int], max_bytes: int, done: ReadDone) -> None:
        """Fetch the first of these live records: one at least, and no more than fit."""
        sources: dict[int, _Source] = {}
        files: dict[SegmentFile, None] = {}
        written = count = 0
        for position in positions:
            if position & ~SLOT_MASK not in sources:
                run = self._ledger.run_at(position)
                assert run is not None
                file = self._ledger.home_of(run).file
                if len(files) == MOST_OPEN and file not in files:
                    break
                files[file] = None
                sources[run.base] = _Source(run, file)
                written = max(written, run.last_batch)
            count += 1
        job = partial(_read, self._disk, positions[:count], sources, max_bytes, self._recent)
        self._start(list(files), written, job, done)

    def read_cached(self, positions: list[int], max_bytes: int) -> list[Record]:
        """As `read`, but at once, and with none if the first would have to be waited for."""
        records: list[Record] = []
        room = min(max_bytes, READ_BYTES)
        while len(records) < len(positions):
            run = self._ledger.run_at(positions[len(records)])
            assert run is not None
            end = len(records) + 1
            while (
                end < len(positions) and positions[end - 1] < positions[end] < run.base + RUN_SLOTS
            ):
                end += 1
            file = self._ledger.home_of(run).file
            if file.number > self.last_file or not file.dated:
                break
            opened = self._files.open_idle(file, self._disk)
            if opened is not None:
                wanted = positions[len(records) : end]
                room -= read_cached(opened, run, wanted, room, records, self._shared)
            if len(records) < end:
                break
        return records

    def read_now(self, run: Run) -> list[Record]:
        """Every live record of a run, while the loop waits. It is for a start."""
        return self._read_now(run, [run.base + slot for slot in slots_in(run.live_slots())])

    def record_now(self, position: int) -> Record:
        """One that is durable. Unless it is cached, the loop waits. Raises StorageError."""
        run = self._ledger.run_at(position)
        assert run is not None
        return (self.read_cached([position], READ_BYTES) or self._read_now(run, [position]))[0]

    def _read_now(self, run: Run, positions: list[int]) -> list[Record]:
        source = _Source(run, self._ledger.home_of(run).file)
        records: list[Record] = []
        while len(records) < len(positions):
            rest = positions[len(records) :]
            job = partial(_read, self._disk, rest, {run.base: source}, READ_BYTES, _Recent())
            records += self._run_now(source.file, job)
        return records

    # Indexes, for the sizes and times in them. Those hold even after the file is rewritten.

    def cached_index(self, run: Run) -> Index | None:
        # The runs of a fanout share their rows, and thousands of them ask one after the other.
        source = self._ledger.home_of(run).file if run.rows is None else run.rows
        is_alike = source is self._last_source and run.index_at == self._last_index_at
        if is_alike and run.filed == self._last_index.count:
            return self._last_index
        cached = self._indexes.get(run.base)
        if cached is not None:
            self._indexes.move_to_end(run.base)
            if cached[1] == run.count:
                return cached[0]
        data = self._cached_rows(run) if run.rows is None else run.rows.first(run.filed)
        if data is None:
            return None
        self._last_source, self._last_index_at = source, run.index_at
        self._last_index = index = Index(data)
        return self._cache(run.base, run.count, index)

    def _cached_rows(self, run: Run) -> bytes | None:
        """From the system's cache."""
        file = self._ledger.home_of(run).file
        opened = self._files.open_idle(file, self._disk) if file.dated else None
        data = None if opened is None else opened.read_cached(run.index_at, run.filed * ROW_SIZE)
        return data if data is not None and crc32(data) == run.index_checksum else None

    def lies_before(self, position: int, other: int) -> bool:
        """Whether one live record was appended before another, which may be of another lane.

        This is a best effort. It is False if an index would have to be waited for, and can be wrong
        if only one of the two indexes was cached before a rewrite of their file.
        """
        if position >> SEGMENT_SHIFT != other >> SEGMENT_SHIFT:
            return position < other
        return 0 < self._cached_offset(position) < self._cached_offset(other)

    def _cached_offset(self, position: int) -> int:
        """Where the record lies in its file, or 0 if its index is not cached."""
        run = self._ledger.run_at(position)
        index = None if run is None else self.cached_index(run)
        return 0 if index is None else index.offset(index.find(position & SLOT_MASK))

    def fetch_index(self, run: Run, done: IndexDone) -> None:
        source = _Source(run, self._ledger.home_of(run).file)
        job = partial(_read_index, self._disk, source)
        fetched = partial(self._fetched, run.base, run.count, done)
        self._start([source.file], run.last_batch, job, fetched)

    def _fetched(
        self, base: int, slots: int, done: IndexDone, result: Index | StorageError
    ) -> None:
        done(self._cache(base, slots, result) if isinstance(result, Index) else result)

    def index_now(self, run: Run) -> Index:
        """Unless it is cached, the loop waits for the disk. Raises StorageError."""
        index = self.cached_index(run)
        if index is None:
            source = _Source(run, self._ledger.home_of(run).file)
            job = partial(_read_index, self._disk, source)
            index = self._cache(run.base, run.count, self._run_now(source.file, job))
        return index

    def _cache(self, base: int, slots: int, index: Index) -> Index:
        self._uncache(base)
        self._indexes[base] = index, slots
        self._index_bytes += len(index.data) + _INDEX_OVERHEAD_BYTES
        while self._index_bytes > _CACHED_INDEX_BYTES:
            self._uncache(next(iter(self._indexes)))
        return index

    def _uncache(self, base: int) -> None:
        cached = self._indexes.pop(base, None)
        if cached is not None:
            self._index_bytes -= len(cached[0].data) + _INDEX_OVERHEAD_BYTES

    # Jobs

    def _run_now(self, file: SegmentFile, job: Job) -> Any:
        self._files.hold(file)
        result = outcome(job)
        self._files.release(file)
        if isinstance(result, Exception):
            raise _unreadable(file, result)
        return result

    def _start(
        self, files: list[SegmentFile], written: int, job: Job, done: Callable[[Any], None]
    ) -> None:
        for file in files:
            self._files.hold(file)
        self.under_way += 1
        # Only these runs need have reached the file: consumers go on while a full disk stalls it.
        self._after_batch(written, partial(self._submit, files, job, done))

    def _submit(self, files: list[SegmentFile], job: Job, done: Callable[[Any], None]) -> None:
        self._worker.submit(job, partial(self._finished, files, job, done))

    def _finished(
        self, files: list[SegmentFile], job: Job, done: Callable[[Any], None], result: object
    ) -> None:
        if isinstance(result, Exception) and is_out_of_descriptors(result):
            self._loop.call_later(_RETRY_SECONDS, self._submit, files, job, done)
            return
        for file in files:
            self._files.release(file)
        self.under_way -= 1
        done(_unreadable(files[0], result) if isinstance(result, Exception) else result)

    def tick(self) -> None:
        self._shared.clear()
        if not self._recent.is_used:
            self._recent = _Recent()
        self._recent.is_used = False

    def close(self) -> None:
        self._worker.stop()


def _unreadable(file: SegmentFile, error: Exception) -> StorageError:
    if isinstance(error, StorageError):
        return error
    return StorageError(f"cannot read segment {file.number}: {error!r}")


def _read_index(disk: Disk, source: _Source) -> Index:
    return source.index.read_dated(source.file.open(disk))


def _read(
    disk: Disk, positions: list[int], sources: dict[int, _Source], max_bytes: int, recent: _Recent
) -> list[Record]:
    """Stops short of damage, so that the records before it can still be had."""
    extents: list[_Extent] = []
    records: list[Record] = []
    try:
        _locate(disk, positions, sources, max_bytes, extents)
    except DamageError:
        if not extents:
            raise
    try:
        while len(records) < len(extents):
            _read_adjacent(extents, records, recent)
    except DamageError:
        if not records:
            raise
    return records


def _locate(
    disk: Disk, positions: list[int], sources: dict[int, _Source], room: int, extents: list[_Extent]
) -> None:
    opened: dict[int, tuple[File, Index]] = {}
    for position in positions:
        base = position & ~SLOT_MASK
        if base not in opened:
            file = sources[base].file.open(disk)
            opened[base] = file, sources[base].index.read(file)
        file, index = opened[base]
        row = index.find(position & SLOT_MASK)
        if row < 0:
            raise DamageError(file.path, file.size(), "the index lacks live records")
        room -= index.record_size(row)
        if room < 0 and extents:
            return
        extents.append(_Extent(position, file, index, row))


def _read_adjacent(extents: list[_Extent], records: list[Record], recent: _Recent) -> None:
    """Add the next record, and those that lie close behind it, with one system call."""
    first = extents[len(records)]
    if first.size > READ_BYTES:
        records.append(recent.read(first))
        return
    end = first.offset + first.size
    after = len(records) + 1
    while after < len(extents) and end - first.offset < READ_BYTES:
        extent = extents[after]
        if extent.size > READ_BYTES:
            break
        if extent.file is not first.file or not end <= extent.offset <= end + GAP_BYTES:
            break
        end = extent.offset + extent.size
        after += 1
    data = first.file.read(first.offset, end - first.offset)
    for extent in extents[len(records) : after]:
        at = extent.offset - first.offset
        if not is_intact(data, at, extent.size):
            raise DamageError(first.file.path, extent.offset, "the record fails its checksum")
        records.append(Record(extent.position, data, at))
