"""What a cluster keeps in its database, and the few things that it asks of it.

The database holds the lease, and a copy of the leader's data folder. Each file lies in chunks in a
*slot*, which is a table that is emptied and used again. The time for which one node leads is a
*term*. Each change names its term, so that a deposed leader can change nothing. That check is the
*fence*.

Every call blocks, has a deadline, and is atomic. One that raises `Unavailable` may or may not have
happened, and may even happen later, so each is safe to repeat and harmless when late.
"""

import enum
from typing import Any, NamedTuple, Protocol

from leveret.broker.state.alarms import Cause
from leveret.storage.errors import StorageError, TryAgain

LEASE_SECONDS = 2.5
# A node that has not checked in for this long counts as down.
SILENT_SECONDS = 1.5


class Fault(enum.Enum):
    """Why the database has not done what it was asked."""

    UNREACHABLE = "the cluster's database cannot be reached"
    SILENT = "the cluster's database does not answer"
    CONNECTIONS = "the cluster's database has no connection to spare"
    SLOW = "the cluster's database is too slow"
    LOCKED = "a table in the cluster's database is locked"
    FULL = "the cluster's database is out of disk space"
    UNREPLICATED = "the cluster's database waits for its synchronous standby"
    UNSAFE = "the cluster's database has fsync off"
    MISSING = "the cluster's database lacks the cluster's data"
    ERROR = "the cluster's database reports an error"

    def cause(self, detail: str = "") -> Cause:
        return Cause(f"database_{self.name.lower()}", self.value, detail)

    @property
    def may_spare_others(self) -> bool:
        """Whether the fault may lie on this node's own way to the database."""
        return self in (Fault.UNREACHABLE, Fault.SILENT, Fault.CONNECTIONS)


class Unavailable(TryAgain):
    """Any error of the database. A node waits for each to pass."""

    def __init__(self, fault: Fault, detail: str = "") -> None:
        self.fault = fault
        self.cause = fault.cause(detail)
        super().__init__(str(self.cause))


class ClusterError(StorageError):
    """This node cannot be in this cluster, until a person has acted."""


class NameTaken(ClusterError):
    def __init__(self, name: str) -> None:
        super().__init__(f"a node named '{name}' is running in this cluster already")


class Position(NamedTuple):
    """The end of the log."""

    segment: int
    size: int


class Term(NamedTuple):
    epoch: int
    token: int  # Random, since a database that goes back in time gives out an epoch twice.


class Fence(NamedTuple):
    token: int
    changes: int  # The number of the last change that the leader knows to be committed.


class StoredFile(NamedTuple):
    name: str
    slot: int
    mark: bytes  # Differs between two files that have had one name.
    size: int | None  # None for the segment that is still growing.


class Leader(NamedTuple):
    term: Term
    name: str  # Empty if nobody leads.
    address: str  # Where the leader takes the other nodes' connections.


class NodeStatus(NamedTuple):
    """What a node said of itself when it last checked in."""

    name: str
    process: int  # Random, for each start.
    silent_seconds: float | None  # None if the node has stopped.
    report: dict[str, Any]

    @property
    def is_running(self) -> bool:
        return self.silent_seconds is not None and self.silent_seconds < SILENT_SECONDS


class View(NamedTuple):
    """A cluster at one moment."""

    # Random. Names the one line of events that the data has come from. Each time that an operator
    # accepts a loss, a plus sign and another random word are added.
    history: str
    secret: bytes  # By which the nodes know each other.
    is_seeded: bool
    halted: str  # Why nobody may lead.
    leader: Leader
    silent_seconds: float  # Since the lease was last renewed or given up, by the database's clock.
    heir: str  # Whom the last leader has named.
    changes: int
    files: list[StoredFile]
    free_slots: list[int]
    position: Position
    nodes: list[NodeStatus]


class Database(Protocol):
    """One cluster's. Any thread may call."""

    def set_up(self) -> list[str]:
        """Make the tables if need be. Returns warnings. Raises ClusterError if it is unsafe."""

    def own_host(self) -> str | None:
        """This machine's address on the way to the database. None for a Unix socket."""

    def create(self, history: str, secret: bytes, is_seeded: bool) -> None:
        """Unless the cluster exists."""

    def look(self, own: NodeStatus | None) -> View | None:
        """None if there is no such cluster.

        With `own` the node checks in, and that commit makes all of the view as durable as itself.
        Raises NameTaken if another process has just checked in under the same name.
        """

    def end_of(self, term: Term) -> Position | None:
        """Where the next term began. None if this one is unknown, or the latest."""

    def read(self, file: StoredFile, start: int, end: int) -> bytes:
        """The chunks that end after `start` and by `end`, and at least the first of them.

        A file that is gone has none.
        """

    def acquire(self, last: Term, new: Leader, early: bool) -> bool:
        """If `last` is still the term, and its lease has ended or `early` is set."""

    def halt(self, reason: str) -> None:
        """Depose the leader, and let nobody lead."""

    def forget(self, node: str) -> None: ...

    def grow_reserve(self, size: int) -> bool:
        """Set more disk space aside, and return whether `size` bytes were so already.

        Space is only freed after acknowledgements are written. So any call that finds the
        database's disk full gives the reserve up.
        """

    # These raise `Deposed` at the fence.

    def renew(self, fence: Fence) -> None: ...

    def resign(self, fence: Fence, heir: str) -> None: ...

    def append(self, fence: Fence, file: StoredFile, offset: int, data: bytes) -> None: ...

    def attach(self, fence: Fence, file: StoredFile, offset: int, staged: bytes, size: int) -> None:
        """Add to `file`, all at once, the `size` bytes that its slot has under another mark."""

    def change(
        self, fence: Fence, number: int, put: list[StoredFile], removed: list[str], is_seeded: bool
    ) -> None:
        """Give names to files whose chunks are all there. Nothing happens after a higher number."""

    def clear(self, fence: Fence, slot: int, keep: bool) -> bool:
        """Empty a slot, which is made if need be, or drop it. False if it is in use."""

    def abort(self) -> None:
        """End the calls that are under way, and refuse all later ones."""
