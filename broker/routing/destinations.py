"""What a binding can lead to."""

from typing import Final

from leveret.broker.core.commons import Commons
from leveret.broker.core.message import Message
from leveret.protocol.tables import Table, encode_table

# A sink's answers to `admit`.
REFUSE: Final = 0
DUPLICATE: Final = 1
KEEP: Final = 2  # In memory only.
SPILL: Final = 3  # In the log, but not across a restart.
PERSIST: Final = 4
SELF_PERSIST: Final = 5  # The sink writes a record of its own.


class Destination:
    def __init__(self, name: str, durable: bool) -> None:
        self.name = name
        self.durable = durable
        self.deleted = False
        self.inbound: dict[Binding, None] = {}  # An ordered set.
        self.stamp = 0  # Of the last routing that came here, so that none comes twice.
        self.stirred = False  # In use lately, and so sampled for its rates.

    def stir(self, commons: Commons) -> None:
        self.stirred = True
        if commons.on_stirred is not None:
            commons.on_stirred(self)


class Sink(Destination):
    """Where routing ends. A message is offered to `admit` and then, if it is taken, to `put`."""

    def __init__(self, name: str, durable: bool) -> None:
        super().__init__(name, durable)
        self.moved_in = 0  # The batch that last moved a message here.

    def refuses(self, message: Message) -> bool:
        return False

    def admit(self, message: Message) -> int:
        return KEEP

    def lane_for(self, message: Message) -> int:
        raise NotImplementedError

    def put(self, message: Message, position: int) -> None:
        """`position` is where the log has the message, or 0."""
        raise NotImplementedError


class Binding:
    def __init__(
        self, source: Destination, destination: Destination, key: str, arguments: Table
    ) -> None:
        self.source = source
        self.destination = destination
        self.key = key
        self.arguments = arguments
        # The order of the arguments makes no difference.
        self.packed_arguments = encode_table(dict(sorted(arguments.items()))) if arguments else b""

    def identity(self) -> tuple[Destination, str, bytes]:
        return self.destination, self.key, self.packed_arguments
