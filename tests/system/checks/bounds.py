"""Memory stays under its limit and disk near the live data, and both return to where they began."""

from tests.system.drawing import MIB
from tests.system.nodes import SEGMENT_BYTES
from tests.system.patience import lasting

# Python keeps some of what it frees, and the broker its history of rates.
MEMORY_SLACK = 64 * MIB


def peaks(nodes):
    for node in nodes:
        if (peak := node.peak_memory()) > node.memory_limit:
            limit = node.memory_limit // MIB
            yield f"Bounds: {node.name} took {peak // MIB} MiB of memory, with a limit of {limit}"


def disk_near_live_data(world):
    """Once all has drained, only streams hold messages, beside those that are set aside."""

    def excess():
        for node in world.nodes:
            streams = [each for each in world.stations if each.is_stream and each.node is node]
            aside = min(
                sum(flow.set_aside.bytes_on(node) for flow in world.flows), node.dropped_limit
            )
            yield from _disk_excess(node, aside + sum(each.flow.traffic.bytes for each in streams))

    return lasting(excess)


def _disk_excess(node, live):
    # A segment may be half dead before it is compacted, and one large message overfills it.
    most = 2 * live + 4 * SEGMENT_BYTES + node.message_limit
    if (used := node.disk_used()) > most:
        yield f"Bounds: {node.name} keeps {used // MIB} MiB on disk for {live // MIB} MiB of data"


def return_to_start(nodes):
    """Once the virtual hosts are deleted."""

    def excess():
        for node in nodes:
            yield from _disk_excess(node, 0)
            if (growth := node.memory() - node.first_memory) > MEMORY_SLACK:
                yield f"Bounds: {node.name} is empty, and keeps {growth // MIB} MiB more memory"

    return lasting(excess)
