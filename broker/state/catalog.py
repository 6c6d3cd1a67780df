"""Durable definitions, kept as records in a lane of the log.

Sharing the log puts a definition in order with the messages around it, under the same sync.
"""

from collections.abc import Iterable
from functools import partial

from leveret.broker.core.context import Context
from leveret.broker.lanes.numbers import CATALOG_LANE
from leveret.broker.state.records import Definition, Key, decode, encode, key_of
from leveret.storage.records import NEVER, Record


class Catalog:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._store = context.store
        self._positions: dict[Key, int] = {}
        self._unsynced: dict[int, set[Key]] = {}  # By batch.

    def recover(self, records: Iterable[Record]) -> dict[Key, Definition]:
        """Of two records for one key, which only a repair leaves, the later one counts."""
        definitions: dict[Key, Definition] = {}
        for record in records:
            definition = decode(record.envelope)
            key = key_of(definition)
            self.delete(key)
            definitions[key], self._positions[key] = definition, record.position
        return definitions

    def __contains__(self, key: Key) -> bool:
        return key in self._positions

    def put(self, definition: Definition) -> None:
        key, envelope = key_of(definition), encode(definition)
        self.delete(key)
        self._positions[key] = self._store.append(CATALOG_LANE, envelope, b"", 0, NEVER, True)
        self._await_sync(key)

    def delete(self, key: Key) -> None:
        """Call it for transient definitions too, since it also invalidates remembered routes."""
        self._context.changed()
        if position := self._positions.pop(key, 0):
            self._store.settle(position, 1, 0)
            self._await_sync(key)

    def _await_sync(self, key: Key) -> None:
        batch = self._store.batch
        if batch not in self._unsynced:
            self._unsynced[batch] = set()
            self._store.after_batch(batch, partial(self._synced, batch))
        self._unsynced[batch].add(key)

    def _synced(self, batch: int) -> None:
        del self._unsynced[batch]

    def batch_of(self, key: Key) -> int:
        """The batch that a reply about this definition must wait for, or 0.

        That holds for a request that changed nothing, too: another may just have made the change.
        """
        if not self._unsynced:
            return 0
        return max((batch for batch, keys in self._unsynced.items() if key in keys), default=0)
