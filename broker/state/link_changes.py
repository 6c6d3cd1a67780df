"""How a change of definitions reaches the shovels and federation links, which lie above them."""

from collections.abc import Callable

from leveret.broker.routing.resources import Resource

# A vhost's name, and in it a shovel's name or a queue or exchange that may be federated. None
# stands for the upstreams.
Subject = tuple[str, str | Resource | None]


class LinkChanges:
    def __init__(self) -> None:
        # Nobody listens in a rehearsal, or before the broker serves.
        self.listener: Callable[[Subject], None] | None = None

    def note(self, vhost: str, what: str | Resource | None) -> None:
        if self.listener is not None:
            self.listener((vhost, what))
