"""Whether a queue's dead letters would reach another queue, under the present bindings."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from leveret.broker.core.message import Message
from leveret.broker.queues.forwarding import Forward, Forwarding
from leveret.broker.queues.queue import Queue
from leveret.broker.routing.exchange import Exchange
from leveret.broker.routing.router import DEAD_LETTER
from leveret.broker.routing.transfer import NO_ROUTE, Transfer
from leveret.broker.state.vhost import VirtualHost
from leveret.protocol.properties import get_headers, header_from_python
from leveret.protocol.strings import address_key, make_address
from leveret.protocol.tables import as_text

_MOST_SAMPLES = 20
_NO_PROPERTIES = header_from_python(0, {})


class DeadEnd(NamedTuple):
    kind: str
    text: str


def _known_keys(queue: Queue, forwarding: Forwarding) -> Iterator[str]:
    """Keys that the definitions say its dead letters will have."""
    if forwarding.key is not None:
        yield forwarding.key
        return
    if not queue.inbound:
        yield queue.name
    for binding in islice(queue.inbound, _MOST_SAMPLES):
        if isinstance(binding.source, Exchange) and binding.source.routes_as == "direct":
            yield binding.key


def _known_messages(vhost: VirtualHost, queue: Queue) -> Iterator[tuple[str, bytes]]:
    """The key and the header of its first message, and of its dead letters that went astray."""
    stretches = queue.front().stretches
    if stretches and (entries := stretches[0].entries):
        yield address_key(entries[0].loaded().address), entries[0].loaded().header
    if queue.losses.dead_lettered:
        for stray in islice(reversed(vhost.router.unroutable), _MOST_SAMPLES):
            headers = get_headers(stray.header) if stray.cause == DEAD_LETTER else {}
            if as_text(headers.get("x-last-death-queue")) == queue.name:
                yield address_key(stray.address), stray.header


def dead_end_of(vhost: VirtualHost, queue: Queue, forwarding: Forwarding) -> DeadEnd | None:
    """The text names no message's key, since reading that takes a permission."""
    name, exchange = forwarding.exchange, vhost.exchanges.get(forwarding.exchange)
    subject = f"dead-letter exchange '{name}'" if name else "default exchange"
    if exchange is None:
        return DeadEnd("missing_dead_letter_exchange", f"the {subject} does not exist")
    if name and not exchange.bindings and not exchange.alternate:
        return DeadEnd("unbound_dead_letter_exchange", f"the {subject} has no bindings")

    def goes_nowhere(key: str, header: bytes | None) -> bool:
        letter = Message(make_address("", key), header or _NO_PROPERTIES, b"", 0)
        forward = Forward(vhost.router, letter, forwarding, 0)
        is_sure = header is not None or forward.route.by_key_alone
        return is_sure and Transfer(forward.message, forward.route, forwarding).outcome == NO_ROUTE

    for key in _known_keys(queue, forwarding):
        if goes_nowhere(key, None):
            text = f"no binding of the {subject} matches the key '{key}'"
            return DeadEnd("unmatched_dead_letters", text)
    if any(goes_nowhere(*each) for each in _known_messages(vhost, queue)):
        text = f"no binding of the {subject} matches some of this queue's messages"
        return DeadEnd("unmatched_dead_letters", text)
    return None
