"""Builds a broker's state from what recovery found in the log."""

import logging

from leveret.broker.access.users import Permission, TopicPermission, User
from leveret.broker.core.commons import Commons, Recovered, split_lane_number
from leveret.broker.operations.administration import Administration
from leveret.broker.queues.arguments import QUORUM
from leveret.broker.queues.delays import Delays
from leveret.broker.routing.destinations import Binding
from leveret.broker.routing.exchange import Exchange
from leveret.broker.state.catalog import CATALOG_OWNER, Catalog, Key, Value
from leveret.broker.state.policies import Policy
from leveret.broker.state.vhost import BUILT_IN_EXCHANGES, VirtualHost
from leveret.protocol.tables import Table, decode_table

# Written by a clean stop: for each lane, the last position that had been delivered.
CLEAN_STOP: Key = ("clean_stop",)

# Each kind refers only to those before it.
_KINDS = (
    "global_parameter",
    "vhost",
    "user",
    "permission",
    "topic_permission",
    "policy",
    "operator_policy",
    "exchange",
    "queue",
    "binding",
)

log = logging.getLogger("leveret.storage")


def restore(commons: Commons, catalog: Catalog, administration: Administration) -> None:
    _Restorer(commons, catalog, administration).run()


def _table(packed: str) -> Table:
    return decode_table(bytes.fromhex(packed))


class _Restorer:
    def __init__(self, commons: Commons, catalog: Catalog, administration: Administration) -> None:
        self._commons = commons
        self._catalog = catalog
        self._admin = administration
        self._owned: dict[int, Recovered] = {}
        self._delivered_through: dict[int, int] | None = None

    def run(self) -> None:
        store = self._commons.store
        for lane, runs in store.lanes().items():
            owner, use = split_lane_number(lane)
            self._owned.setdefault(owner, {})[use] = runs
        self._commons.next_owner = max([self._commons.next_owner, *self._owned]) + 1
        definitions = self._catalog.recover(self._owned.pop(CATALOG_OWNER, {}).get(0, []))
        if CLEAN_STOP in definitions:
            self._delivered_through = dict(definitions[CLEAN_STOP]["delivered_through"])
            self._catalog.delete(CLEAN_STOP)
        by_kind: dict[str, list[tuple[Key, Value]]] = {}
        for key, value in definitions.items():
            by_kind.setdefault(key[0], []).append((key, value))
        for kind in _KINDS:
            for key, value in by_kind.get(kind, []):
                try:
                    getattr(self, f"_{kind}")(*key[1:], value)
                except KeyError as missing:
                    log.warning("dropped %s, since a repair lost %s", key, missing)
                    self._catalog.delete(key)
        # The built-in exchanges were there before the policies.
        for vhost in self._admin.vhosts.values():
            for name in BUILT_IN_EXCHANGES:
                vhost.apply_policies(vhost.exchanges[name])
        # What is left belonged to transient queues, or to those deleted with deliveries out.
        for recovered in self._owned.values():
            for runs in recovered.values():
                for run in runs:
                    store.settle(run.base, run.count, run.live_bytes)

    def _claim(self, owner: int) -> Recovered:
        self._commons.next_owner = max(self._commons.next_owner, owner + 1)
        return self._owned.get(owner, {})

    def _global_parameter(self, name: str, value: Value) -> None:
        self._admin.global_parameters[name] = value["value"]

    def _vhost(self, name: str, value: Value) -> None:
        vhost = self._admin.vhosts[name] = VirtualHost(name, self._commons, self._catalog)
        vhost.description, vhost.tags = value["description"], value["tags"]
        vhost.default_queue_type, vhost.limits = value["default_queue_type"], value["limits"]

    def _user(self, name: str, value: Value) -> None:
        self._admin.users[name] = User(name, **value)

    def _permission(self, vhost: str, user: str, value: Value) -> None:
        self._admin.users[user].permissions[self._admin.vhosts[vhost].name] = Permission(**value)

    def _topic_permission(self, vhost: str, user: str, exchange: str, value: Value) -> None:
        key = (self._admin.vhosts[vhost].name, exchange)
        self._admin.users[user].topic_permissions[key] = TopicPermission(**value)

    def _policy(self, vhost: str, name: str, value: Value) -> None:
        self._admin.vhosts[vhost].policies[name] = Policy(**value)

    def _operator_policy(self, vhost: str, name: str, value: Value) -> None:
        self._admin.vhosts[vhost].operator_policies[name] = Policy(**value)

    def _exchange(self, vhost: str, name: str, value: Value) -> None:
        exchange = Exchange(
            name,
            value["type"],
            True,
            value["auto_delete"],
            value["internal"],
            _table(value["arguments"]),
            value["owner"],
        )
        self._admin.vhosts[vhost].add_exchange(exchange)
        recovered = self._claim(exchange.owner)
        if isinstance(exchange.delays, Delays):
            exchange.delays.recover(recovered)
        if exchange.seen is not None:
            exchange.seen.recover(recovered)

    def _queue(self, vhost: str, name: str, value: Value) -> None:
        queue = self._admin.vhosts[vhost].add_queue(
            name,
            value["type"] == QUORUM,
            True,
            value["auto_delete"],
            None,
            _table(value["arguments"]),
            value["owner"],
        )
        queue.recover(self._claim(queue.owner), self._delivered_through)

    def _binding(
        self, vhost: str, source: str, kind: str, target: str, key: str, packed: str, _: Value
    ) -> None:
        host = self._admin.vhosts[vhost]
        exchange = host.exchanges[source]
        destination = host.queues[target] if kind == "queue" else host.exchanges[target]
        exchange.bind(Binding(exchange, destination, key, _table(packed)))
