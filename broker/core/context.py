"""The broker's services, as they are handed to every queue, exchange and connection."""

from collections.abc import Callable
from typing import final

from leveret.broker.core.buffers import Buffers
from leveret.broker.core.clock import VhostClock
from leveret.broker.core.flows import Flows
from leveret.broker.core.memory import Memory
from leveret.broker.core.settings import Settings
from leveret.broker.core.timers import Timers
from leveret.broker.core.turns import Turns, Waiters
from leveret.broker.core.waits import Waits
from leveret.storage.store import Store


@final
class Shared:
    """What a broker has once, whatever the vhost."""

    def __init__(self, settings: Settings, turns: Turns, store: Store) -> None:
        self.settings = settings
        self.turns = turns
        self.store = store
        self.waits = Waits(turns)
        self.buffers = Buffers(turns, self.waits)
        self.memory = Memory(turns, store, self.buffers, settings.message_memory_bytes)
        self.flows = Flows()
        self.disk_reads = 0  # Messages read back from the log.
        self.stopping = False
        # Counts changes of the definitions. A remembered route or permission holds until the next.
        self.version = 0
        self.on_changed = Waiters(turns)
        self.in_outboxes = 0  # The messages that are on their way in all outboxes together.
        # For tests only: how many publishes in confirm mode to refuse next, and who is told of
        # every message that is routed. It gets the vhost's name, the message, the route, the
        # outcome and the sinks that declined it.
        self.nacks_ahead = 0
        self.on_sent: Callable[..., None] | None = None
        # Told of a queue or exchange that is not `active`, just before its counters move, and of
        # one that has just been deleted.
        self.on_active: Callable[..., None] | None = None
        # An owner's number is never used twice, because a repair can bring a deleted queue back.
        # Starting from the time keeps that true across restarts.
        self.next_owner = turns.clock.real


@final
class Context:
    """Each vhost has its own, for its clock and timers. What is in no vhost uses the node's."""

    def __init__(self, shared: Shared, vhost: str = "") -> None:
        self.shared = shared
        self.settings = shared.settings
        self.turns = shared.turns
        self.store = shared.store
        self.memory = shared.memory
        self.buffers = shared.buffers
        self.waits = shared.waits
        self.flows = shared.flows
        self.on_changed = shared.on_changed
        self.clock = VhostClock(shared.turns.clock, vhost)
        self.timers = Timers(shared.turns, self.clock)
        self.nacks_ahead = 0  # For tests only: like the broker's, and used up before those.

    @property
    def stopping(self) -> bool:
        return self.shared.stopping

    def changed(self) -> None:
        self.shared.version += 1
        self.on_changed.wake()

    def take_nack(self) -> bool:
        """Whether a test wants this publish refused."""
        if self.nacks_ahead:
            self.nacks_ahead -= 1
        elif self.shared.nacks_ahead:
            self.shared.nacks_ahead -= 1
        else:
            return False
        return True

    def new_owner(self) -> int:
        self.shared.next_owner += 1
        return self.shared.next_owner - 1
