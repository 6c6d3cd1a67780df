"""A channel's deliveries that await an answer, by tag."""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.core.context import Context
from leveret.broker.lanes.entry import Entry, can_evict
from leveret.broker.queues.consumers import Consumer, Holdings
from leveret.broker.sessions.blocks import BLOCK_ENTRIES, Block
from leveret.storage.records import NEVER

# The window is left alone until it has this many more holes than entries.
_SLACK: Final = 256


def _note_oldest(oldest: dict[object, Entry], entry: Entry) -> int:
    """Returns how many entries its consumer has, if it is the first of them, and otherwise 0."""
    consumer = entry.consumer
    if consumer in oldest or not isinstance(consumer, Consumer):
        return 0
    oldest[consumer] = entry
    return consumer.unacked


@final
class Unacked(Holdings):
    """Tags count up and are mostly answered in order, so recent ones are slots in a list.

    Those left behind move to blocks, or one slow message would keep the list growing. So do the
    oldest when memory is short, since a block can be packed.
    """

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.count: i64 = 0
        self._context = context
        self._memory = context.memory
        self._window: list[Entry | None] = []
        self._in_window: i64 = 0
        self._base: i64 = 1  # The tag of the window's first slot.
        self._start: i64 = 0  # The slots before this are empty.
        self._blocks: list[Block] = []  # All before the window, in order.
        self._unpacked: dict[Block, None] = {}

    def add(self, entry: Entry) -> None:
        gap = entry.tag - self._base - len(self._window)  # Tags that needed no answer.
        if len(self._window) + gap > 2 * self._in_window + _SLACK:
            # Keep the end of the window, as far back as it is dense.
            self._cut_window(entry.tag - self._in_window - self._base)
            gap = entry.tag - self._base - len(self._window)
        for _ in range(gap):
            self._window.append(None)
        self._window.append(entry)
        self._in_window += 1
        self.count += 1
        self._memory.charge(self, entry.cost)

    def _cut_window(self, slots: i64) -> None:
        self._empty_window(min(slots, len(self._window)), NEVER)
        self._window = self._window[slots:]
        self._base += slots
        self._start = max(self._start - slots, 0)

    def _empty_window(self, end: i64, most: i64) -> None:
        """Move its first entries to blocks."""
        while self._start < end and most:
            entry = self._window[self._start]
            self._window[self._start] = None
            self._start += 1
            if entry is None:
                continue
            block = self._blocks[-1] if self._blocks else None
            if block is None or block.packed or len(block.entries) >= BLOCK_ENTRIES:
                block = Block()
                self._blocks.append(block)
                self._unpacked[block] = None
            block.add(entry)
            self._in_window -= 1
            most -= 1

    def evict(self) -> bool:
        if not self._unpacked:
            self._empty_window(len(self._window), BLOCK_ENTRIES)
        if not self._unpacked:
            return False
        block = next(iter(self._unpacked))
        if not can_evict(block.entries, self._context.store):
            return False
        del self._unpacked[block]
        for entry in block.entries:
            self._context.turns.spend(3, 0 if entry.position else entry.size)
            self._memory.release(self, entry.cost)
            entry.evict(self._context.store)
        block.pack()
        self._memory.charge(self, block.cost())
        self._memory.packed += block.cost()
        return True

    def abandon(self) -> None:
        # The collector cannot see from a compiled `Entry` to its consumer, so it would take that
        # consumer, and through it the whole broker, to be still in use.
        self._window = []
        self._blocks = []
        self._unpacked = {}
        self.count = self._in_window = self._start = 0

    def _entries_of(self, block: Block) -> list[Entry]:
        if block.packed:
            self._memory.release(self, block.cost())
            self._memory.packed -= block.cost()
            block.unpack()
            self._context.turns.spent += 2 * len(block.entries)
            self._memory.charge(self, sum([entry.cost for entry in block.entries]))
            self._unpacked[block] = None
        return block.entries

    def _block_at(self, tag: int) -> int:
        """The number of the first block that does not end before this tag."""
        low = 0
        high = len(self._blocks)
        while low < high:
            middle = (low + high) >> 1
            if self._blocks[middle].last_tag < tag:
                low = middle + 1
            else:
                high = middle
        return low

    def get(self, tag: int) -> Entry | None:
        slot = min(tag, NEVER) - self._base  # A peer can name a tag of any size.
        if slot >= self._start:
            return self._window[slot] if slot < len(self._window) else None
        at = self._block_at(tag)
        if at == len(self._blocks):
            return None
        block = self._blocks[at]
        if block.packed:
            row = block.find(tag)
            return None if row < 0 else block.entry_at(row)
        for entry in block.entries:
            if entry.tag == tag:
                return entry
        return None

    def take(self, tag: int) -> Entry | None:
        entry = self.get(tag)
        if entry is None:
            return None
        self.count -= 1
        if tag - self._base >= self._start:
            self._window[tag - self._base] = None
            self._in_window -= 1
            self._memory.release(self, entry.cost)
            return entry
        at = self._block_at(tag)
        block = self._blocks[at]
        if block.packed:
            block.strike(block.find(tag))
            if block.is_sparse():
                self._entries_of(block)
        else:
            block.entries.remove(entry)
            self._memory.release(self, entry.cost)
        self._drop_if_empty(at)
        return entry

    def _drop_if_empty(self, at: int) -> None:
        if not self._blocks[at].count():
            del self._unpacked[self._blocks.pop(at)]

    def take_through(self, tag: int) -> list[Entry]:
        """Take some of the oldest entries up to this tag. An empty list means that none is left."""
        taken: list[Entry] = []
        if self._blocks:
            entries = self._entries_of(self._blocks[0])
            taken = [entry for entry in entries if entry.tag <= tag]
            del entries[: len(taken)]
            self._drop_if_empty(0)
        else:
            end = min(tag - self._base + 1, len(self._window))
            while self._start < end and len(taken) < BLOCK_ENTRIES:
                found = self._window[self._start]
                if found is not None:
                    taken.append(found)
                    self._window[self._start] = None
                self._start += 1
            self._in_window -= len(taken)
        self.count -= len(taken)
        for entry in taken:
            self._memory.release(self, entry.cost)
        return taken

    def count_through(self, tag: int) -> int:
        at = self._block_at(tag)
        whole = sum([block.count() for block in self._blocks[:at]])
        rest = self._entries_of(self._blocks[at]) if at < len(self._blocks) else self._recent()
        return whole + len([entry for entry in rest if entry.tag <= tag])

    def following(self, tag: int) -> list[Entry]:
        for at in range(self._block_at(tag + 1), len(self._blocks)):
            entries = [entry for entry in self._entries_of(self._blocks[at]) if entry.tag > tag]
            if entries:
                return entries
        entries = []
        for slot in range(max(tag + 1 - self._base, self._start), len(self._window)):
            found = self._window[slot]
            if found is not None:
                entries.append(found)
                if len(entries) == BLOCK_ENTRIES:
                    break
        return entries

    def oldest_of_each(self, most: int) -> list[Entry]:
        """The oldest entry of each consumer, for `most` consumers. No block is unpacked."""
        oldest: dict[object, Entry] = {}
        unseen = self.count  # The entries of the consumers that have not come up yet.
        for block in self._blocks:
            if unseen > 0 and len(oldest) < most:
                for entry in block.entries_unless_all_of(oldest):
                    unseen -= _note_oldest(oldest, entry)
        for slot in range(self._start, len(self._window)):
            if unseen <= 0 or len(oldest) >= most:
                break
            if (found := self._window[slot]) is not None:
                unseen -= _note_oldest(oldest, found)
        return list(oldest.values())

    def _recent(self) -> list[Entry]:
        return [entry for entry in self._window if entry is not None]

    def due_by(self, time: int, after_tag: int) -> tuple[list[Entry], int]:
        """Some entries whose answers were due by `time`, and a time before which no other is."""
        due: list[Entry] = []
        following = NEVER
        for block in self._blocks[self._block_at(after_tag + 1) :]:
            if block.ack_by <= time and len(due) < _SLACK:
                entries = self._entries_of(block)
                block.ack_by = min([entry.ack_by for entry in entries])
                due += [entry for entry in entries if entry.ack_by <= time]
            following = min(following, block.ack_by)
        for entry in self._recent():
            following = min(following, entry.ack_by)
            if entry.ack_by <= time:
                due.append(entry)
        return due, following
