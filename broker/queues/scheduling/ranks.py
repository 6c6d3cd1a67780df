"""A *rank* names a message within its queue. Ranks rise in the order of a queue without groups."""

from typing import Final

from leveret.broker.lanes.entry import Entry
from leveret.broker.lanes.lane import ORDER_BITS

_TOP_LEVEL: Final = 255
_ORDER_MASK: Final = (1 << ORDER_BITS) - 1


def rank_at(level: int, order: int) -> int:
    return (_TOP_LEVEL - level) << ORDER_BITS | order


def rank_of(entry: Entry) -> int:
    return rank_at(entry.level, entry.order)


def level_in(rank: int) -> int:
    return _TOP_LEVEL - (rank >> ORDER_BITS)


def order_in(rank: int) -> int:
    return rank & _ORDER_MASK
