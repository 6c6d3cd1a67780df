"""Builds a broker's state from what recovery found in the log."""

import logging

from leveret.broker.core.context import Context
from leveret.broker.lanes.numbers import CATALOG_LANE, HANDOVER_LANE
from leveret.broker.lanes.recovered import Recovered
from leveret.broker.queues.delays import Delays
from leveret.broker.queues.handovers import label_of
from leveret.broker.state.records import KINDS, CleanStop, ExchangeRecord, QueueRecord
from leveret.broker.state.registry import Dangling, Registry
from leveret.protocol.errors import AmqpError
from leveret.storage.errors import StorageError

log = logging.getLogger("leveret.storage")


def restore(context: Context, registry: Registry) -> None:
    """Raises StorageError at a definition that makes no sense. Nothing must be written then."""
    recovered = Recovered(context.store)
    context.next_owner = max(context.next_owner, recovered.last_owner() + 1)
    delivered_through = _define(context, registry, recovered)
    # Before the queues, which get all that has not been handed over.
    for record in recovered.records(HANDOVER_LANE):
        label = label_of(record)
        if vhost := registry.vhosts.get(label.vhost):
            vhost.outbox_of(label.queue, label.owner).recover_handover(label, record, recovered)
        else:
            context.store.settle(record.position, 1, len(record.body))
    for vhost in registry.vhosts.values():
        for queue in vhost.queues.values():
            queue.recover(recovered, delivered_through)
        for exchange in vhost.exchanges.values():
            vhost.apply_policies(exchange)  # The built-in ones were there before the policies.
            if isinstance(exchange.delays, Delays):
                exchange.delays.recover(recovered)
            if exchange.seen is not None:
                exchange.seen.recover(recovered)
    recovered.settle_rest()


def _define(context: Context, registry: Registry, recovered: Recovered) -> dict[int, int] | None:
    """Returns how far each lane had been delivered, if the last stop was a clean one."""
    catalog = registry.catalog
    definitions = catalog.recover(recovered.records(CATALOG_LANE))
    rank = {kind: number for number, kind in enumerate(KINDS)}
    delivered_through = None
    for key in sorted(definitions, key=lambda key: rank[key[0]]):
        record = definitions[key]
        if isinstance(record, QueueRecord | ExchangeRecord):
            context.next_owner = max(context.next_owner, record.owner + 1)
        elif isinstance(record, CleanStop):
            delivered_through = dict(record.delivered_through)
            catalog.delete(key)
        try:
            registry.apply(record)
        except Dangling as missing:
            log.warning("dropped %s, since a repair lost %s", key, missing)
            catalog.delete(key)
        except AmqpError as error:
            raise StorageError(f"cannot use the definition {list(key)}: {error.reason}") from None
    return delivered_through
