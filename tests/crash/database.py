"""A cluster's database in memory. It loses requests and answers, and carries some out late."""

from leveret.broker.cluster.database import (
    LEASE_SECONDS,
    Fault,
    Leader,
    Position,
    Term,
    Unavailable,
    View,
)
from leveret.storage.errors import Deposed
from leveret.storage.segments import segment_number


class Tables:
    """What `statements.py` does, for one cluster. Unless it is `fenced`, any leader may write."""

    def __init__(self, now, fenced):
        self.now = now
        self.fenced = fenced
        self.history = None
        self.leader, self.heir, self.halted = Leader(Term(0, 0), "", ""), "", ""
        self.renewed_at = self.changes = 0
        self.terms = {}  # Where each began.
        self.files = {}
        self.slots = {}  # For each, the chunks by their mark and their end.
        self.written_late = set()  # Slots, until they are cleared.
        self.nodes = {}

    def set_up(self):
        return []

    def create(self, history, secret, is_seeded):
        if self.history is None:
            self.history, self.secret, self.is_seeded = history, secret, is_seeded

    def _position(self):
        for file in self.files.values():
            if file.size is None:
                ends = [end for mark, end in self.slots[file.slot] if mark == file.mark]
                return Position(segment_number(file.name), max(ends))
        return Position(0, 0)

    def look(self, own):
        if self.history is None:
            return None
        now, files = self.now(), sorted(self.files.values())
        if own is not None:
            self.nodes[own.name] = own, now
        nodes = [
            node._replace(silent_seconds=None if node.silent_seconds is None else now - seen_at)
            for node, seen_at in self.nodes.values()
        ]
        free = sorted(self.slots.keys() - {file.slot for file in files})
        lease = self.leader, now - self.renewed_at, self.heir
        head = self.history, self.secret, self.is_seeded, self.halted, *lease, self.changes
        return View(*head, files, free, self._position(), nodes)

    def end_of(self, term):
        following = [start for each, start in self.terms.items() if each.epoch == term.epoch + 1]
        return following[0] if following and term in self.terms else None

    def read(self, file, start, end):
        chunks = self.slots.get(file.slot, {})
        ends = sorted(until for mark, until in chunks if mark == file.mark and until > start)
        return b"".join(chunks[file.mark, until] for until in ends if until <= max(end, ends[0]))

    def acquire(self, last, new, early):
        has_ended = early or not self.leader.name or self.now() - self.renewed_at > LEASE_SECONDS
        if last != self.leader.term or self.halted or not has_ended:
            return False
        self.leader, self.heir, self.renewed_at = new, "", self.now()
        self.changes += 1
        self.terms[new.term] = self._position()
        return True

    def halt(self, reason):
        self.halted, self.leader = reason, self.leader._replace(name="")

    def _pass(self, fence, *more):
        is_own = self.leader.name and fence.token == self.leader.term.token
        if (self.fenced and not is_own) or fence.changes > self.changes or not all(more):
            raise Deposed("this node no longer leads")

    def renew(self, fence):
        self._pass(fence)
        self.renewed_at = self.now()

    def resign(self, fence, heir):
        if fence.token == self.leader.term.token:
            self.leader, self.heir, self.renewed_at = (
                self.leader._replace(name=""),
                heir,
                self.now(),
            )

    def append(self, fence, file, offset, data):
        chunks = self.slots.get(file.slot)
        self._pass(fence, chunks is not None and (not offset or (file.mark, offset) in chunks))
        chunks.setdefault((file.mark, offset + len(data)), data)

    def attach(self, fence, file, offset, staged, size):
        chunks = self.slots.get(file.slot, {})
        self._pass(fence)
        is_next = max((end for mark, end in chunks if mark == file.mark), default=0) == offset
        if is_next and (staged, size) in chunks:
            for _, end in [key for key in chunks if key[0] == staged]:
                chunks[file.mark, offset + end] = chunks.pop((staged, end))
        self._pass(fence, (file.mark, offset + size) in chunks)

    def grow_reserve(self, size):
        return True

    def carry_out_late(self, name, arguments):
        getattr(self, name)(*arguments)
        if name == "append":
            self.written_late.add(arguments[1].slot)

    def change(self, fence, number, put, removed, is_seeded):
        whole = [len(self.read(file, 0, 1 << 60)) >= (file.size or 1) for file in put]
        self._pass(fence, number > self.changes, *whole)
        self.changes, self.is_seeded = number, is_seeded
        self.files = {name: file for name, file in self.files.items() if name not in removed}
        self.files.update({file.name: file for file in put})

    def clear(self, fence, slot, keep):
        self._pass(fence)
        if any(file.slot == slot for file in self.files.values()):
            return False
        self.slots[slot] = {}
        self.written_late.discard(slot)
        if not keep:
            del self.slots[slot]
        return True


class Connection:
    """`trouble()` says what becomes of a call: "", "lost", "unanswered" or "late"."""

    def __init__(self, tables, trouble, later):
        self._tables, self._trouble, self._later = tables, trouble, later
        self._aborted = False

    def abort(self):
        self._aborted = True

    def __getattr__(self, name):
        def call(*arguments):
            trouble = "lost" if self._aborted else self._trouble()
            if trouble == "late":
                self._later(lambda: self._tables.carry_out_late(name, arguments))
            elif trouble != "lost":
                result = getattr(self._tables, name)(*arguments)
            if trouble:
                raise Unavailable(Fault.UNREACHABLE, f"the call was {trouble}")
            return result

        return call
