"""The operations on exchanges, with their checks."""

from leveret.broker.lanes.deduplication import check_cache_arguments
from leveret.broker.operations.audit import counted
from leveret.broker.operations.names import check_length, not_default
from leveret.broker.operations.scope import Scope, arguments_text
from leveret.broker.queues.arguments import (
    check_exchange_argument,
    check_same,
    check_same_argument,
)
from leveret.broker.routing.exchange import DEDUPLICATING, Exchange, check_type
from leveret.broker.state.records import ExchangeRecord
from leveret.broker.state.vhost import deduplicates
from leveret.protocol.errors import (
    access_refused,
    not_found,
    precondition_failed,
)
from leveret.protocol.tables import Table, as_text


class ExchangeOperations(Scope):
    __slots__ = ()

    def exchange(self, name: str) -> Exchange:
        exchange = self.vhost.exchanges.get(name)
        if exchange is None:
            raise not_found(f"no {self.subject('exchange', name)}")
        return exchange

    def passive_exchange(self, name: str) -> Exchange:
        exchange = self.exchange(not_default(name))
        self._depends_on(self.vhost.key("exchange", exchange.name))
        return exchange

    def declare_exchange(
        self,
        name: str,
        kind: str,
        durable: bool,
        auto_delete: bool,
        internal: bool,
        arguments: Table,
    ) -> Exchange:
        check_type(kind)
        name = not_default(name)
        check_length("exchange name", name)
        self.check("configure", "exchange", name)
        subject = self.subject("exchange", name)
        exchange = self.vhost.exchanges.get(name)
        if exchange is not None:
            check_same(subject, "type", kind, exchange.kind)
            check_same(subject, "durable", durable, exchange.durable)
            check_same(subject, "auto_delete", auto_delete, exchange.auto_delete)
            check_same(subject, "internal", internal, exchange.internal)
            for argument in ("alternate-exchange", "x-message-deduplication"):
                check_same_argument(subject, argument, arguments, exchange.arguments)
        else:
            if name.startswith("amq."):
                raise access_refused(f"exchange name '{name}' contains reserved prefix 'amq.*'")
            check_exchange_argument(arguments, "alternate-exchange", subject)
            alternate = as_text(arguments.get("alternate-exchange"))
            if alternate is not None:
                self.check("read", "exchange", name)
                self.check("write", "exchange", alternate)
            if deduplicates(kind, arguments):
                check_cache_arguments(arguments, kind == DEDUPLICATING)
            owner = self.vhost.context.new_owner()
            self._registry.define(
                ExchangeRecord(
                    self.vhost.name, name, owner, kind, auto_delete, internal, arguments, durable
                ),
                self._who,
            )
            exchange = self.vhost.exchanges[name]
            exchange.declared_by = self.principal.name or "rmq-cli"
            self.did(f"declared {kind}", exchange, arguments_text(arguments), routine=True)
        self._depends_on(self.vhost.key("exchange", name))
        return exchange

    def delete_exchange(self, name: str, if_unused: bool = False) -> None:
        """A missing exchange is not an error."""
        name = not_default(name)
        subject = self.subject("exchange", name)
        if name.startswith("amq."):
            raise access_refused(f"deletion of system {subject} not allowed")
        self.check("configure", "exchange", name)
        exchange = self.vhost.exchanges.get(name)
        if exchange is not None:
            if if_unused and exchange.bindings:
                raise precondition_failed(f"{subject} in use")
            held = exchange.statistics().delayed
            self.vhost.delete_exchange(exchange, self._who)
            self.did("deleted", exchange, f", with {counted(held)}" if held else "")
        self._depends_on(self.vhost.key("exchange", name))
