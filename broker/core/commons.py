"""What all the queues and exchanges of one broker share."""

from collections.abc import Callable
from functools import partial
from typing import Final, final

from leveret.broker.core.clock import Clock
from leveret.broker.core.settings import Settings
from leveret.protocol.errors import AmqpError, Code
from leveret.storage.records import NEVER
from leveret.storage.runs import Run
from leveret.storage.store import Store

# A lane's number is its owner's, then nine bits: a priority, or one of the uses below.
# Owner 0 is the catalog.
_USE_BITS: Final = 9
DELIVERY_COUNTS: Final = 256
WAITING_IDS: Final = 257
SEEN_IDS: Final = 258
UNDELIVERED: Final = 259

_SMALL_BYTES: Final = 1 << 20


def lane_number(owner: int, use: int) -> int:
    return owner << _USE_BITS | use


def split_lane_number(lane: int) -> tuple[int, int]:
    return lane >> _USE_BITS, lane & ((1 << _USE_BITS) - 1)


# What recovery found for one owner: its runs, by use.
Recovered = dict[int, list[Run]]


@final
class Commons:
    def __init__(self, settings: Settings, clock: Clock, store: Store) -> None:
        self.settings = settings
        self.clock = clock
        self.store = store
        self.stopping = False
        # Those with dead letters still to read that a restart would forget. A stop waits for them.
        self.owing: set[object] = set()
        # Raised by any change that could make a remembered route or permission wrong.
        self.epoch = 0
        self.memory_budget: int = settings.message_memory_bytes
        self.ready_bytes = 0  # Of waiting messages that are in memory.
        self.unacked_bytes = 0  # Of delivered messages that are in memory.
        self.unfinished_bytes = 0
        self.unfinished_limit = NEVER
        self.memory_short = False
        # Never used twice, because a repair can bring a deleted queue back.
        self.next_owner = clock.real
        # For tests only: how many publishes in confirm mode to refuse next, and who is told of
        # every message that is routed. It gets the router, the message, the route, the outcome
        # and the sinks that declined it.
        self.nacks_owed = 0
        self.on_sent: Callable[..., None] | None = None
        # Told of a queue or exchange that is not `stirred`, just before its counters move.
        self.on_stirred: Callable[..., None] | None = None
        # Starting from the time keeps a message's id from meaning another after a restart.
        self.next_order = clock.real << 8

    def hold_unfinished(self, size: int, own: int) -> None:
        """Count more of a half-sent message or an open transaction, which has `own` bytes in all.

        An alarm stops the frames that would finish these, so they must never be enough to raise it.
        """
        self.unfinished_bytes += size
        if self.unfinished_bytes > self.unfinished_limit and own > _SMALL_BYTES:
            raise AmqpError(
                Code.RESOURCE_ERROR,
                f"half-sent messages and open transactions take more than {self.unfinished_limit} "
                "bytes, half of vm_memory_high_watermark",
            )

    def when_room(self, chore: Callable[[], None]) -> None:
        """Go on with work that adds to the log, in a later turn, once that is not backlogged."""
        self.store.when_room(partial(self.clock.soon, chore))

    def new_owner(self) -> int:
        self.next_owner += 1
        return self.next_owner - 1

    def take_orders(self, count: int) -> int:
        self.next_order += count
        return self.next_order - count
