"""What an import's records would add to a broker and replace in it, as the steps of a plan."""

from collections.abc import Iterable
from itertools import chain

from leveret.broker.core.pacing import Pace
from leveret.broker.definitions import holdings
from leveret.broker.definitions.differences import changes_between, identity_of
from leveret.broker.definitions.planning import Step
from leveret.broker.state.node import Node
from leveret.broker.state.records import Definition, Key, VhostRecord


async def steps_of(node: Node, pace: Pace, records: Iterable[Definition]) -> list[Step]:
    """The replacements come first. Of two records of one thing, the later counts."""
    given: dict[Key, Definition] = {}
    vhosts = set()
    async for record in pace.over(records):
        given[identity_of(record)] = record
        vhosts.add(getattr(record, "vhost", None))
    named = [vhost for name, vhost in node.vhosts.items() if name in vhosts]
    replaced = []
    async for old in pace.over(chain(holdings.outside_vhosts(node), *map(holdings.inside, named))):
        if (new := given.pop(identity_of(old), None)) is None:
            continue
        if isinstance(old, VhostRecord) and isinstance(new, VhostRecord) and new.tracing is None:
            old = old._replace(tracing=None)
        if changes := changes_between(old, new):
            replaced.append(Step(new, "change", changes))
    return replaced + [Step(new, "add", {}) async for new in pace.over(given.values())]
