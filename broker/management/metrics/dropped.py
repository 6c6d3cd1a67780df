"""The metrics of the dropped messages that are set aside."""

from leveret.broker.management.calls import Call
from leveret.broker.management.metrics.exposition import Collected


def collect(call: Call) -> Collected:
    room = call.node.registry.dropped_room
    figures = {
        "messages": ("Dropped messages that are set aside now", room.count()),
        "bytes": ("What they take in the log", room.taken),
        "limit_bytes": ("What they may take, which is less while space is short", room.most),
        "added_total": ("Dropped messages that have been set aside", room.added),
    }
    collected = Collected()
    for name, (text, value) in figures.items():
        collected.add(f"leveret_set_aside_{name}", text, [({}, value)])
    ended = [({"reason": reason}, count) for reason, count in room.ended.items()]
    return collected.add("leveret_set_aside_ended_total", "Those that are kept no longer", ended)
