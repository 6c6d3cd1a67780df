"""The metrics of shovels and federation links."""

from collections import Counter
from collections.abc import AsyncIterator, Callable

from leveret.broker.links.federation import FederationLink
from leveret.broker.links.link import BLOCKED, DOWN, RUNNING, STARTING, Link
from leveret.broker.links.shovel import Shovel
from leveret.broker.management.calls import Call
from leveret.broker.management.metrics.exposition import Collected, Labels, heading, labelled_lines

_MEASURES: dict[str, tuple[str, Callable[[Link], float]]] = {
    "stuck": ("1 if the link is down or blocked", lambda link: link.is_stuck),
    "messages_forwarded_total": ("Messages that have arrived", lambda link: link.pump.forwarded),
    "refusals_total": ("Tries that the destination refused", lambda link: link.pump.refusals),
    "messages_unroutable_total": (
        "Messages that fit no binding",
        lambda link: link.pump.unroutable,
    ),
    "messages_pending": ("Messages taken and not yet confirmed", lambda link: link.pump.held()),
}


def _by_status(links: list[Link], down: str) -> list[tuple[Labels, float]]:
    """RabbitMQ counts a blocked link as running."""
    counts = Counter(link.state for link in links)
    statuses = {
        STARTING: counts[STARTING],
        RUNNING: counts[RUNNING] + counts[BLOCKED],
        down: counts[DOWN],
    }
    return [({"status": status}, count) for status, count in statuses.items()]


async def pieces(call: Call, vhosts: set[str], labelled: bool) -> AsyncIterator[bytes]:
    links = call.service.links
    stuck = sum(link.is_stuck for link in links.all())
    shovels = _by_status(list(links.shovels.values()), Shovel.down_status)
    federation = _by_status([*links.federation()], FederationLink.down_status)
    totals = Collected().add("rabbitmq_shovel_dynamic", "Dynamic shovels", shovels)
    totals.add("rabbitmq_federation_links", "Federation links", federation)
    dropped: list[tuple[Labels, float]] = [({}, links.unroutable())]
    totals.add("leveret_links_messages_unroutable_total", "Messages that fit no binding", dropped)
    yield totals.add("leveret_links_stuck", "Links that are down or blocked", [({}, stuck)]).text()
    shown = [link for link in links.all() if labelled and link.vhost.name in vhosts]
    for suffix, (text, read) in _MEASURES.items() if shown else ():
        name = f"leveret_link_{suffix}"
        yield heading(name, text).encode()
        async for chunk in call.pace.chunks(shown, 64):
            samples = [({"vhost": link.vhost.name} | link.labels(), read(link)) for link in chunk]
            yield labelled_lines(name, samples).encode()
