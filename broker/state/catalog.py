"""Durable definitions, kept as records in lane 0 of the log.

A record's envelope is the JSON array `[key, value]`, and a key is a kind followed by names.
Sharing the log puts a definition in order with the messages around it, under the same sync.
"""

import json
from functools import partial
from typing import Any

from leveret.broker.core.commons import lane_number
from leveret.storage.records import NEVER
from leveret.storage.runs import Run
from leveret.storage.store import Store

Key = tuple[str, ...]
Value = dict[str, Any]

CATALOG_OWNER = 0
_LANE = lane_number(CATALOG_OWNER, 0)


class Catalog:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._positions: dict[Key, int] = {}
        self._unsynced: dict[int, set[Key]] = {}  # By batch.

    def recover(self, runs: list[Run]) -> dict[Key, Value]:
        """Of two records for one key, which only a repair leaves, the later one counts."""
        values: dict[Key, Value] = {}
        for record in self._store.read_recovered(runs):
            parts, value = json.loads(record.envelope)
            key = tuple(parts)
            self.delete(key)
            values[key], self._positions[key] = value, record.position
        return values

    def __contains__(self, key: Key) -> bool:
        return key in self._positions

    def put(self, key: Key, value: Value) -> None:
        envelope = json.dumps([key, value], separators=(",", ":")).encode()
        self.delete(key)
        self._positions[key] = self._store.append(_LANE, envelope, b"", 0, NEVER, True)
        self._changed(key)

    def delete(self, key: Key) -> None:
        if position := self._positions.pop(key, 0):
            self._store.settle(position, 1, 0)
            self._changed(key)

    def _changed(self, key: Key) -> None:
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
        return max((batch for batch, keys in self._unsynced.items() if key in keys), default=0)
