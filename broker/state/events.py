"""RabbitMQ's event exchange: what happens to the broker's objects, as messages."""

from leveret.broker.core.clock import MILLISECOND, SECOND
from leveret.broker.core.context import Context
from leveret.broker.state.notices import Notices
from leveret.protocol.tables import Field, Table, from_python, table_field

EVENT_EXCHANGE = "amq.rabbitmq.event"
INTERNAL_USER = "rmq-internal"

Facts = dict[str, object]


class Arguments:
    """A fact that is a table already, and keeps its wire types."""

    def __init__(self, table: Table) -> None:
        self.table = table


def _field(value: object) -> Field:
    if isinstance(value, Arguments):
        return table_field(value.table)
    try:
        return from_python(value)
    except ValueError:  # JSON has numbers, names and texts that a table cannot hold.
        return from_python(ascii(value))


class Events:
    """One broker's events. The registry sets `notices` when it makes the event exchange."""

    def __init__(self, context: Context) -> None:
        self.notices: Notices | None = None
        self.is_muted = False
        self._context = context

    @property
    def are_on(self) -> bool:
        """Ask this before gathering facts that take any work."""
        return self.notices is not None and not self.is_muted

    def emit(self, key: str, who: str | None, facts: Facts) -> None:
        """An empty `who` is the broker itself. With None, the event names nobody."""
        if self.notices is None or self.is_muted or not self.notices.are_wanted():
            return
        now = self._context.clock.now
        headers = {name: _field(value) for name, value in facts.items()}
        if who is not None:
            headers["user_who_performed_action"] = _field(who or INTERNAL_USER)
        headers["timestamp_in_ms"] = _field(now // MILLISECOND)
        self.notices.add(key, headers, b"", {"delivery_mode": 2, "timestamp": now // SECOND})
