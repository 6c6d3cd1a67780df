"""The segment files that are open for reading. The loop and the workers share them."""

import contextlib
import threading
from typing import Final

from leveret.storage.disk import Disk, File
from leveret.storage.segments import segment_name
from leveret.storage.worker import Worker

MOST_OPEN: Final = 24


class SegmentFile:
    """A segment as it was written once. A rewrite gives the segment a new one of these.

    Offsets that the ledger gave with it stay true for it, since a rewrite keeps it open while the
    name passes to the new file.
    """

    def __init__(self, number: int) -> None:
        self.number = number
        self.dated = True  # Whether its index has the times of arrival.
        self.readers = 0
        self.retired = False
        self.opened: File | None = None
        self._opening = threading.Lock()

    def open(self, disk: Disk) -> File:
        """On any thread, between `OpenFiles.hold` and `release`."""
        with self._opening:
            if self.opened is None:
                self.opened = disk.open(segment_name(self.number))
            return self.opened

    def close(self) -> None:
        file, self.opened = self.opened, None
        if file is not None:
            file.close()


class OpenFiles:
    """Closes the files that nobody has read for longest. It is used on the loop only."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._closing: set[SegmentFile] = set()
        self._held: set[SegmentFile] = set()
        self._idle: dict[SegmentFile, None] = {}  # The longest idle first.

    def hold(self, file: SegmentFile) -> None:
        file.readers += 1
        self._held.add(file)
        self._idle.pop(file, None)

    def release(self, file: SegmentFile) -> None:
        file.readers -= 1
        if not file.readers:
            self._held.remove(file)
            self._idle[file] = None
            if file.retired:
                self._close(file)
            elif len(self._idle) > MOST_OPEN:
                self._close(next(iter(self._idle)))

    def open_idle(self, file: SegmentFile, disk: Disk) -> File | None:
        """For a read on the loop, which ends before anything could close the file."""
        if file.opened is None:
            self.hold(file)
            with contextlib.suppress(OSError):
                file.open(disk)
            self.release(file)
        return file.opened

    def retire(self, file: SegmentFile) -> None:
        """The file's name is gone or taken, and its space is freed once it is closed."""
        file.retired = True
        if file in self._idle:
            self._close(file)

    def _close(self, file: SegmentFile) -> None:
        del self._idle[file]
        if file.retired:
            # Closing a removed file frees its space, which can take many milliseconds.
            self._closing.add(file)
            self._worker.submit(file.close, lambda _: self._closing.discard(file))
        else:
            file.close()

    def close(self) -> None:
        """Call it only once the workers have stopped."""
        for file in (*self._held, *self._idle, *self._closing):
            file.close()
