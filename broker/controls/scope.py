"""What a control acts on: one virtual host, or the whole broker."""

from leveret.broker.core.clock import Clock, VhostClock
from leveret.broker.sessions.session import Session
from leveret.broker.sessions.sessions import Sessions
from leveret.broker.state.vhost import VirtualHost


class Scope:
    """With no name it is the whole broker. An unknown name raises LookupError."""

    def __init__(self, connections: Sessions, name: str | None) -> None:
        self.connections = connections
        self.node = node = connections.node
        self.name = name
        if name is not None and name not in node.vhosts:
            raise LookupError(f"no vhost {name!r}; there are {sorted(node.vhosts)}")
        self.vhost = None if name is None else node.vhosts[name]

    @property
    def clock(self) -> Clock | VhostClock:
        return self.node.clock if self.vhost is None else self.vhost.context.clock

    def vhosts(self) -> list[VirtualHost]:
        return list(self.node.vhosts.values()) if self.vhost is None else [self.vhost]

    def sessions(self) -> list[Session]:
        return [each for each in self.connections.all if self.vhost in (None, each.vhost)]
