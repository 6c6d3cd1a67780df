"""Eight bytes for each message of a queue with groups: a tag, and a link to another such cell.

Neighbouring ranks share a page. Pages are evicted to the log like messages, so a backlog of any
depth fits the budget. A start makes them anew.
"""

from collections import OrderedDict
from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i32

from leveret.broker.core.context import Context
from leveret.broker.core.memory import Holder
from leveret.broker.lanes.numbers import EVICTED_LANE
from leveret.storage.records import NEVER

_PAGE_BITS: Final = 9
PAGE_CELLS: Final = 1 << _PAGE_BITS
_CELL_MASK: Final = PAGE_CELLS - 1
_CELL_SIZE: Final = 8
_PAGE_BYTES: Final = PAGE_CELLS * _CELL_SIZE
_PAGE_UNITS: Final = 40


@final
class _Page:
    def __init__(self, number: int, first: int) -> None:
        self.number = number
        self.first = first  # The rank of its first cell.
        self.used = 0
        # For each cell its tag, and how far on the linked cell is. Empty while it is evicted.
        self.numbers = vec[i32]([0] * (2 * PAGE_CELLS))
        self.is_wanted = True  # Since the last look for a page to evict.
        self.position = 0  # Of a record that has it as it is now.
        self.batch = 0  # Of that record.
        # Its bytes until that record is durable, or else the two cells that say all of it.
        self.kept = b""


@final
class Cells(Holder):
    """A cell's number is never 0, and neither is the tag of a cell that is in use."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self._pages: list[_Page | None] = [None]  # By number.
        self._spare_numbers: list[int] = []
        self._by_rank: dict[int, _Page] = {}
        self._loaded: OrderedDict[_Page, None] = OrderedDict()
        self._unsynced: list[_Page] = []
        self._newest: _Page | None = None  # It stays while it is empty, for the next message.

    def _page(self, cell: int) -> _Page:
        page = self._pages[cell >> _PAGE_BITS]
        assert page is not None
        return page

    def _readable(self, cell: int) -> _Page:
        page = self._page(cell)
        if not len(page.numbers):
            self._load(page)
        page.is_wanted = True
        return page

    def _writable(self, cell: int) -> _Page:
        page = self._readable(cell)
        if page.position:
            self._drop_record(page)
        return page

    def find(self, rank: int) -> int:
        """The cell of this rank, or 0."""
        page = self._by_rank.get(rank >> _PAGE_BITS)
        if page is None:
            return 0
        cell = page.number << _PAGE_BITS | rank & _CELL_MASK
        return cell if self.tag(cell) else 0

    def rank(self, cell: int) -> int:
        return self._page(cell).first | cell & _CELL_MASK

    def tag(self, cell: int) -> int:
        return int(self._readable(cell).numbers[2 * (cell & _CELL_MASK)])

    def set_tag(self, cell: int, tag: int) -> None:
        self._writable(cell).numbers[2 * (cell & _CELL_MASK)] = tag

    def following(self, cell: int) -> int:
        """The cell that it links to, or 0."""
        step = int(self._readable(cell).numbers[2 * (cell & _CELL_MASK) + 1])
        return cell + step if step else 0

    def link(self, cell: int, following: int) -> None:
        step = following - cell if following else 0
        self._writable(cell).numbers[2 * (cell & _CELL_MASK) + 1] = step

    def add(self, rank: int, tag: int, count: int) -> int:
        """Cells for `count` ranks of one page, each linked to the next. Returns the first."""
        page = self._newest
        if page is None or page.first != rank & ~_CELL_MASK:
            page = self._by_rank.get(rank >> _PAGE_BITS) or self._add_page(rank)
        slot = rank & _CELL_MASK
        cell = page.number << _PAGE_BITS | slot
        numbers = self._writable(cell).numbers
        for at in range(slot, slot + count):
            numbers[2 * at] = tag
            numbers[2 * at + 1] = 1
        numbers[2 * (slot + count) - 1] = 0
        page.used += count
        return cell

    def free(self, cell: int) -> None:
        page = self._writable(cell)
        page.numbers[2 * (cell & _CELL_MASK)] = 0
        page.used -= 1
        if not page.used and page is not self._newest:
            self._remove_page(page)

    def clear(self) -> None:
        for page in list(self._by_rank.values()):
            self._remove_page(page)

    # Pages

    def _add_page(self, rank: int) -> _Page:
        if self._newest is not None and not self._newest.used:
            self._remove_page(self._newest)
        if not self._spare_numbers:
            self._spare_numbers.append(len(self._pages))
            self._pages.append(None)
        page = self._newest = _Page(self._spare_numbers.pop(), rank & ~_CELL_MASK)
        self._pages[page.number] = self._by_rank[rank >> _PAGE_BITS] = page
        self._hold(page)
        return page

    def _remove_page(self, page: _Page) -> None:
        if page.position:
            self._drop_record(page)
        if len(page.numbers):
            self._let_go(page)
        if page is self._newest:
            self._newest = None
        del self._by_rank[page.first >> _PAGE_BITS]
        self._pages[page.number] = None
        self._spare_numbers.append(page.number)
        if not self._by_rank:
            self._pages, self._spare_numbers, self._by_rank = [None], [], {}

    def _hold(self, page: _Page) -> None:
        self._loaded[page] = None
        self._context.memory.charge(self, _PAGE_BYTES)

    def _let_go(self, page: _Page) -> None:
        page.numbers = vec[i32]()
        del self._loaded[page]
        self._context.memory.release(self, _PAGE_BYTES)

    def _drop_record(self, page: _Page) -> None:
        self._context.store.settle(page.position, 1, _PAGE_BYTES)
        page.position, page.kept = 0, b""

    def _load(self, page: _Page) -> None:
        """Unless the system has the record cached, the loop waits for the disk."""
        self._context.turns.spent += _PAGE_UNITS
        data = page.kept or self._context.store.reader.record_now(page.position).body
        if not page.position:
            data = data[:_CELL_SIZE] * (PAGE_CELLS - 1) + data[_CELL_SIZE:]
        page.numbers = vec[i32](memoryview(data).cast("i"))
        self._hold(page)

    def evict(self) -> bool:
        if not self._loaded or self._context.store.is_backlogged():
            return False
        page = next(iter(self._loaded))
        while page.is_wanted:
            page.is_wanted = False
            self._loaded.move_to_end(page)
            page = next(iter(self._loaded))
        self._context.turns.spent += _PAGE_UNITS
        if not page.used:
            self._remove_page(page)
            return True
        if not page.position:
            self._save(page)
        self._let_go(page)
        return True

    def _save(self, page: _Page) -> None:
        store, data = self._context.store, bytes(memoryview(page.numbers))
        if data.startswith(data[:_CELL_SIZE] * (PAGE_CELLS - 1)):  # As in one key's flood.
            page.kept = data[:_CELL_SIZE] + data[-_CELL_SIZE:]
            return
        page.kept = data
        page.position = store.append(EVICTED_LANE, b"", data, 0, NEVER, False)
        page.batch = store.batch
        self._unsynced.append(page)
        if len(self._unsynced) == 1:
            store.when_durable(self._synced)

    def _synced(self) -> None:
        store, pages = self._context.store, self._unsynced
        self._unsynced = [page for page in pages if page.batch > store.durable]
        for page in pages:
            if page.position and page.batch <= store.durable:
                page.kept = b""
        if self._unsynced:
            store.when_durable(self._synced)
