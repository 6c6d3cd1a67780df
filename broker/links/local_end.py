"""This broker as one end of a link, with no connection between them."""

import contextlib
from collections.abc import Callable, Iterator

from leveret.broker.client.errors import BrokerError
from leveret.broker.core.coroutines import in_steps
from leveret.broker.links.ends import Bind, End, ExchangeShape, QueueState
from leveret.broker.links.local_destination import LocalDestination
from leveret.broker.links.local_source import LocalSource
from leveret.broker.links.pump import Destination, Pump, Source
from leveret.broker.operations.link_rights import LinkRights
from leveret.broker.operations.operations import Operations
from leveret.broker.queues.queue import Queue
from leveret.broker.state.node import Node
from leveret.protocol.errors import AmqpError, access_refused
from leveret.protocol.tables import Table
from leveret.protocol.uris import Uri


@contextlib.contextmanager
def as_broker_error() -> Iterator[None]:
    try:
        yield
    except AmqpError as error:
        raise BrokerError(error.reason, error.code) from None


def _state_of(queue: Queue) -> QueueState:
    held = queue.total() - queue.depth.count
    return QueueState(queue.name, queue.depth.count, len(queue.consumers.all), held)


class LocalEnd(End):
    """It has the link's rights as they are at each moment."""

    def __init__(self, node: Node, uri: Uri, rights: LinkRights) -> None:
        super().__init__(uri, node.public_name, node.cluster_id)
        self._node = node
        self._rights = rights
        self._reads: str | None = None
        with as_broker_error():
            self.operations = Operations(node, uri.vhost, rights.within(uri))

    def check_rights(self) -> None:
        node, operations = self._node, self.operations
        try:
            now = self._rights.within(self.uri)
            is_same = operations.principal.is_current(node.users)
            if not is_same or node.vhosts.get(self.uri.vhost) is not operations.vhost:
                raise access_refused("its user or its vhost has been replaced")
            if self._reads is not None:
                now.check("read", self.uri.vhost, "queue", self._reads)
        except AmqpError as error:
            self.fail(BrokerError(error.reason, error.code))

    def reads(self, vhost: str, queue: str) -> bool:
        return self.failure is None and (self.uri.vhost, self._reads) == (vhost, queue)

    @contextlib.contextmanager
    def _acting(self) -> Iterator[Operations]:
        if self.failure is not None:
            raise BrokerError(str(self.failure), self.failure.code)
        with as_broker_error():
            yield self.operations

    async def find_queue(self, name: str) -> QueueState:
        with self._acting() as operations:
            return _state_of(operations.passive_queue(name))

    async def declare_queue(
        self, name: str, arguments: Table, durable: bool = True, auto_delete: bool = False
    ) -> QueueState:
        with self._acting() as operations:
            return _state_of(operations.declare_queue(name, durable, False, auto_delete, arguments))

    async def delete_queue(self, name: str) -> None:
        with self._acting() as operations:
            operations.delete_queue(name)

    async def is_stream(self, queue: str) -> bool:
        with self._acting() as operations:
            return operations.queue(queue).is_replayable()

    async def find_exchange(self, name: str) -> None:
        with self._acting() as operations:
            operations.passive_exchange(name)

    async def declare_exchange(self, name: str, shape: ExchangeShape) -> None:
        with self._acting() as operations:
            operations.declare_exchange(name, *shape)

    async def delete_exchange(self, name: str) -> None:
        with self._acting() as operations:
            operations.delete_exchange(name)

    async def bind(self, kind: str, bindings: list[Bind], adding: bool = True) -> None:
        refusals: list[BrokerError] = []

        def steps() -> Iterator[None]:
            try:
                for source, destination, key, arguments in bindings:
                    with self._acting() as operations:
                        act = operations.bind if adding else operations.unbind
                        act(source, kind, destination, key, arguments)
                    yield None
            except BrokerError as refusal:
                refusals.append(refusal)

        await in_steps(self._node.turns, steps())
        if refusals:
            raise refusals.pop()

    async def source(self, pump: Pump, queue: str, tag: str, arguments: Table) -> Source:
        with self._acting() as operations:
            found = operations.consumable_queue(queue, arguments)
            self._reads = queue
            return LocalSource(pump, found, tag, arguments, lambda why: self.fail(BrokerError(why)))

    async def destination(
        self, pump: Pump, confirms: bool, on_missing: Callable[[], None]
    ) -> Destination:
        return LocalDestination(pump, self.operations, self._node.alarms, confirms, on_missing)
