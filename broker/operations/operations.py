"""The operations on queues and exchanges together, and on the bindings between them.

AMQP, HTTP, the command line and definitions all come through here.
"""

from leveret.broker.operations.exchanges import ExchangeOperations
from leveret.broker.operations.names import check_length, not_default, one_line
from leveret.broker.operations.queues import QueueOperations
from leveret.broker.operations.scope import arguments_text
from leveret.broker.routing.resources import Binding
from leveret.broker.state.records import BindingRecord, key_of
from leveret.protocol.tables import Table


def _source_text(source: str, key: str, arguments: Table) -> str:
    return f"exchange {source!r}, key {key!r}{arguments_text(arguments)}"


class Operations(QueueOperations, ExchangeOperations):
    """`kind` says whether a binding's destination is a `queue` or an `exchange`."""

    __slots__ = ()

    def _binding_ends(self, source: str, kind: str, destination: str, key: str) -> tuple[str, str]:
        destination = not_default(destination) if kind == "exchange" else one_line(destination)
        self.check("write", kind, destination)
        source = not_default(source)
        self.check("read", "exchange", source)
        if exchange := self.vhost.exchanges.get(source):
            self.check_topic("read", exchange, key)
        return source, destination

    def bind(self, source: str, kind: str, destination: str, key: str, arguments: Table) -> Binding:
        check_length("routing key", key)
        source, destination = self._binding_ends(source, kind, destination, key)
        exchange = self.exchange(source)
        target = self.queue(destination) if kind == "queue" else self.exchange(destination)
        record = BindingRecord(self.vhost.name, source, kind, destination, key, arguments)
        identity = Binding(exchange, target, key, arguments).identity()
        if identity not in exchange.bindings:
            self._registry.define(record, self._who)
            if self.actor.tells_routine():
                self.did("bound", target, f" to {_source_text(source, key, arguments)}", True)
        self._depends_on(key_of(record))
        return exchange.bindings[identity]

    def unbind(self, source: str, kind: str, destination: str, key: str, arguments: Table) -> None:
        """A missing binding is not an error."""
        source, destination = self._binding_ends(source, kind, destination, key)
        exchange = self.vhost.exchanges.get(source)
        target = (self.vhost.queues if kind == "queue" else self.vhost.exchanges).get(destination)
        if exchange is None or target is None:
            return
        wanted = Binding(exchange, target, key, arguments)
        binding = exchange.bindings.get(wanted.identity())
        if binding is not None:
            if kind == "queue":
                self.queue(destination)
            self.vhost.unbind([binding], self._who)
            self.did("unbound", target, f" from {_source_text(source, key, arguments)}")
        self._depends_on(key_of(self.vhost.binding_record(wanted)))
