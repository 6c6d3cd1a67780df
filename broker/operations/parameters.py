"""The operations on the parameters that define links."""

from leveret.broker.access.users import User
from leveret.broker.operations.administration import Administration
from leveret.broker.operations.audit import BROKER, Actor
from leveret.broker.state.node import Node
from leveret.broker.state.parameter_keys import invalid
from leveret.broker.state.policies import check_storable
from leveret.broker.state.records import ParameterRecord
from leveret.broker.state.shovels import SHOVEL, read_shovel
from leveret.broker.state.upstreams import UPSTREAM, UPSTREAM_SET, read_set, read_upstream
from leveret.protocol.errors import not_found, not_implemented, precondition_failed
from leveret.protocol.uris import Uri

COMPONENTS = (SHOVEL, UPSTREAM, UPSTREAM_SET)


def _uris_in(component: str, value: object, vhost: str) -> tuple[Uri, ...]:
    """Raises AmqpError unless all of the value is valid."""
    if component == SHOVEL:
        shovel = read_shovel(value)
        return shovel.source.uris + shovel.destination.uris
    if component == UPSTREAM:
        return read_upstream(vhost, "", value).uris
    if component == UPSTREAM_SET:
        read_set(value)
        return ()
    raise not_implemented(f"Leveret does not implement the parameter component '{component}'")


def acting_user(maker: User | None, uri: Uri) -> str | None:
    """Whose rights a link has within this broker. None stands for every right.

    An administrator could set any user's password, and so may name any user.
    """
    if maker is None or uri.user is None:
        return uri.user if maker is None else maker.name
    if uri.user != maker.name and "administrator" not in maker.tags:
        raise invalid(f'user "{maker.name}" may not make a link that acts as another user')
    return uri.user


def _reads(shovel: object) -> object:
    """While this stays the same, a shovel keeps its place in a stream."""
    terms = read_shovel(shovel)
    places = [(uri.host, uri.port, uri.vhost) for uri in terms.source.uris]
    return places, terms.source.queue, terms.consumer_arguments


class Parameters:
    """Callers check the user's tags first, and report success only once the log has synced."""

    def __init__(self, node: Node, actor: Actor = BROKER) -> None:
        self._node = node
        self._admin = Administration(node)
        self._did = actor.did
        self._who = actor.user

    def set(self, vhost: str, component: str, name: str, value: object, user: User | None) -> None:
        """As `define`, but first refuse a link that could not enter its vhosts in this broker."""
        for uri in _uris_in(component, value, vhost):
            if not uri.host:
                self._check_entry(uri, acting_user(user, uri))
        self.define(vhost, component, name, value, None if user is None else user.name)

    def _check_entry(self, uri: Uri, name: str | None) -> None:
        user = self._node.users.get(name or "")
        if name is not None and (user is None or uri.vhost not in user.permissions):
            raise invalid(f'user "{name}" may not connect to vhost "{uri.vhost}"')
        if uri.vhost not in self._node.vhosts:
            raise invalid(f'there is no vhost "{uri.vhost}"')

    def define(
        self, vhost: str, component: str, name: str, value: object, user: str | None
    ) -> None:
        old = self._admin.vhost(vhost).parameters.get((component, name))
        if not name:
            raise precondition_failed("a parameter's name must not be empty")
        uris = ", ".join(map(str, _uris_in(component, value, vhost)))
        check_storable("value", value)
        record = ParameterRecord(vhost, component, name, value, user, None, None, None)
        if old is not None and old.began_at is not None and _reads(old.value) == _reads(value):
            record = record._replace(offset=old.offset, began_at=old.began_at)
        self._node.registry.define(record, self._who)
        self._did(f"set {component} {name!r} in vhost {vhost!r}{f': {uris!r}' if uris else ''}")

    def clear(self, vhost: str, component: str, name: str) -> None:
        host = self._admin.vhost(vhost)
        if (component, name) not in host.parameters:
            raise not_found(f"no {component} '{name}' in vhost '{vhost}'")
        host.delete_parameter(component, name, self._who)
        self._did(f"cleared {component} {name!r} in vhost {vhost!r}")
