"""A quorum queue drops a message that comes back too often, even from a migration.

So few of its messages are taken until one has gone through, and one that has to go back for the
last time is saved in a file.
"""

import os
import tempfile

from leveret.broker.cli.migrate.queues import Move
from leveret.broker.cli.pipeline import to_json
from leveret.broker.client.blocking import Received
from leveret.broker.core.message import Message
from leveret.broker.links.pump import Source
from leveret.protocol.properties import get_headers
from leveret.protocol.tables import as_int

_DEFAULT_LIMIT = 20
_FEW_DELIVERIES = 5


class LastChances:
    def __init__(self, move: Move) -> None:
        self._move = move
        queue = move.queue
        self._limit = queue.limit("delivery-limit")
        if queue.kind != "quorum":
            self._limit = None
        elif not queue.settings("delivery-limit"):
            self._limit = _DEFAULT_LIMIT

    def takes_singly(self, has_moved_one: bool) -> bool:
        """A run that stops at its first message then costs those behind it nothing."""
        return self._limit is not None and (self._limit < _FEW_DELIVERIES or not has_moved_one)

    def held_by(self, source: Source) -> list[Message]:
        """Those that will not survive being given back."""
        if self._limit is None:
            return []
        entries = list(iter(source.take, None))
        messages = [entry.loaded() for entry in entries]
        for entry in reversed(entries):
            source.give_back(entry)
        return [each for each in messages if _deliveries(each) >= self._limit]

    def save(self, messages: list[Message]) -> None:
        if not messages:
            return
        try:
            descriptor, path = tempfile.mkstemp(".jsonl", "leveret-migrate-", ".")
            with os.fdopen(descriptor, "wb") as file:
                for each in messages:
                    file.write(to_json(Received(0, True, each.address, each.header, each.body)))
                    file.write(b"\n")
            fate = f"saved in {path}"
        except OSError as error:
            fate = f"not saved in the current folder: {error.strerror}"
        self._move.over_limit.append((len(messages), fate))


def _deliveries(message: Message) -> int:
    return as_int(get_headers(message.header).get("x-delivery-count")) or 0
