"""The metrics of the firehose, the event exchange and live traces."""

from leveret.broker.management.calls import Call
from leveret.broker.management.metrics.exposition import Collected


def collect(call: Call) -> Collected:
    watchers, events = call.web.watchers, call.node.registry.events.notices
    firehoses = [vhost.firehose for vhost in call.node.vhosts.values()]
    figures = {
        "firehose_vhosts": ("Virtual hosts whose firehose is on", sum(f.is_on for f in firehoses)),
        "firehose_copies_lost_total": (
            "Copies that the disk was too far behind to take",
            sum(each.copies.lost for each in firehoses),
        ),
        "events_lost_total": (
            "Events that the disk was too far behind to take",
            events.lost if events else 0,
        ),
        "trace_watchers": ("Live traces that are open", len(watchers.all)),
        "trace_lines_lost_total": (
            "Lines that their watchers were too slow for",
            watchers.lines_lost,
        ),
    }
    collected = Collected()
    for name, (text, value) in figures.items():
        collected.add(f"leveret_{name}", text, [({}, value)])
    return collected
