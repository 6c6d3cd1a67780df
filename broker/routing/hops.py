"""How far a federated message has come, and the exchange that stops one that has come too far.

A link that federates an exchange declares one of type `x-federation-upstream` at its upstream.
"""

from typing import Final, final

from leveret.broker.core.message import Message
from leveret.broker.routing.matchers import FanoutMatcher, Matcher
from leveret.broker.routing.resources import Binding
from leveret.protocol.errors import precondition_failed
from leveret.protocol.properties import get_headers
from leveret.protocol.tables import (
    Field,
    Table,
    as_array,
    as_int,
    as_table,
    as_text,
    table_field,
    text_field,
)

FEDERATION_UPSTREAM: Final = "x-federation-upstream"
RECEIVED_FROM: Final = "x-received-from"


@final
class Stop:
    """A vhost of some broker. Leverets have an id too, which tells those of one name apart."""

    def __init__(self, cluster_name: str, cluster_id: str, vhost: str) -> None:
        self.cluster_name = cluster_name
        self.cluster_id = cluster_id
        self.vhost = vhost

    def fields(self) -> Table:
        named = {"cluster-name": self.cluster_name, "cluster-id": self.cluster_id}
        texts = {key: text for key, text in named.items() if text} | {"vhost": self.vhost}
        return {key: text_field(text) for key, text in texts.items()}

    def is_at(self, other: "Stop") -> bool:
        return self.is_among([table_field(other.fields())])

    def is_among(self, trail: list[Field]) -> bool:
        for item in trail:
            hop = as_table(item) or {}
            if as_text(hop.get("vhost")) != self.vhost:
                continue
            if self.cluster_id and "cluster-id" in hop:
                if as_text(hop["cluster-id"]) == self.cluster_id:
                    return True
            elif as_text(hop.get("cluster-name")) == self.cluster_name:
                return True
        return False

    def may_receive(self, header: bytes, max_hops: int) -> bool:
        if b"x-received-from" not in header:
            return True
        trail = as_array(get_headers(header).get(RECEIVED_FROM))
        return trail is None or (len(trail) < max_hops and not self.is_among(trail))


@final
class HopsMatcher(Matcher):
    def __init__(self, arguments: Table) -> None:
        super().__init__(True)
        max_hops = as_int(arguments.get("x-max-hops"))
        if max_hops is None:
            raise precondition_failed("Argument x-max-hops missing")
        self._max_hops: int = max_hops
        self._downstream = Stop(
            as_text(arguments.get("x-downstream-name")) or "",
            as_text(arguments.get("x-downstream-id")) or "",
            as_text(arguments.get("x-downstream-vhost")) or "",
        )
        self._all = FanoutMatcher()

    def add(self, binding: Binding) -> None:
        self._all.add(binding)

    def remove(self, binding: Binding) -> None:
        self._all.remove(binding)

    def match(self, key: str, message: Message, found: list[Binding]) -> None:
        if self._downstream.may_receive(message.header, self._max_hops):
            self._all.match(key, message, found)
