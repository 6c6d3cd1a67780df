"""What a cluster keeps in its database, and the few things that it asks of it.

The database holds the lease, and a copy of the leader's data folder. Each file lies on a *slot*,
in chunks. The time for which one node leads is a *term*, and each change names its term, so that a
deposed leader can change nothing. That check is the *fence*.

Every call blocks, and is atomic. One that raises `Unavailable` may or may not have happened, and
may even happen later, so each is safe to repeat and harmless when late.
"""

from typing import Any, NamedTuple, Protocol

from leveret.storage.errors import StorageError, TryAgain

LEASE_SECONDS = 2.5


class Unavailable(TryAgain):
    pass


class Deposed(StorageError):
    """The term is over, or the database lacks something that it had committed."""


class ClusterError(StorageError):
    """This node cannot be in this cluster, until a person has acted."""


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
    address: str  # Where it takes the other nodes' connections.


class NodeStatus(NamedTuple):
    name: str
    process: int  # Random, for each start.
    silent_seconds: float | None  # None if it has stopped.
    report: dict[str, Any]


class View(NamedTuple):
    """A cluster at one moment. All of it is as durable as a commit."""

    history: str  # Random. It names the one line of events that the data has come from.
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
    """One connection, for one cluster and one thread at a time."""

    def set_up(self) -> list[str]:
        """Make the tables if need be. Returns warnings about the database."""

    def own_host(self) -> str:
        """This machine's address on the way to the database."""

    def create(self, history: str, secret: bytes, is_seeded: bool) -> None:
        """Unless the cluster exists."""

    def look(self, own: NodeStatus | None) -> View | None:
        """None if there is no such cluster. `own` is noted for the others to see."""

    def end_of(self, term: Term) -> Position | None:
        """Where the next term began. None if this one is unknown, or the latest."""

    def read(self, file: StoredFile, start: int, end: int) -> bytes:
        """The chunks that end after `start` and by `end`, and at least the first of them.

        It gives none if the file is gone.
        """

    def acquire(self, last: Term, new: Leader, early: bool) -> bool:
        """If `last` is still the term, and its lease has ended or `early` is set."""

    def halt(self, reason: str) -> None:
        """Depose the leader, and let nobody lead."""

    def forget(self, node: str) -> None: ...

    # These raise `Deposed` at the fence.

    def renew(self, fence: Fence) -> None: ...

    def resign(self, fence: Fence, heir: str) -> None: ...

    def append(self, fence: Fence, file: StoredFile, offset: int, data: bytes) -> None: ...

    def change(
        self, fence: Fence, number: int, put: list[StoredFile], removed: list[str], is_seeded: bool
    ) -> None:
        """Give names to files whose chunks are all there. Nothing happens after a higher number."""

    def clear(self, fence: Fence, slot: int, keep: bool) -> bool:
        """Empty a slot, which is made if need be, or drop it. False if it is in use."""

    def abort(self) -> None:
        """From any thread: end the call that is under way, and refuse all later ones."""
