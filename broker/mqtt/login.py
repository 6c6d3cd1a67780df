"""Who a CONNECT says that its client is, and which vhost it enters."""

from functools import lru_cache

from leveret.broker.access.backend import Credentials
from leveret.broker.access.subjects import name_in
from leveret.broker.mqtt.clients import LONGEST_CLIENT_ID
from leveret.broker.operations.names import generated_name, one_line
from leveret.broker.sessions.session import Session
from leveret.protocol.mqtt.codes import BAD_CLIENT_ID, BAD_LOGIN, V5
from leveret.protocol.mqtt.errors import MqttError
from leveret.protocol.mqtt.requests import Connect
from leveret.protocol.strings import to_bytes


def client_id_of(session: Session, connect: Connect, version: int) -> str:
    settings, given = session.node.settings, connect.client_id
    if settings.mqtt_client_id_from:
        certificate = session.wire.transport.get_extra_info("peercert")
        source = settings.mqtt_client_id_from, settings.mqtt_san_type, settings.mqtt_san_index
        if certificate and name_in(certificate, *source) != given:
            raise MqttError(BAD_CLIENT_ID, f"its certificate does not name {given[:100]!r}")
    if not given and not connect.clean_start and version < V5:
        raise MqttError(BAD_CLIENT_ID, "a session that lasts needs a client id")
    # The id is part of the names of its queues.
    if len(given.encode()) > LONGEST_CLIENT_ID or one_line(given) != given:
        text = f"a client id must be one line of at most {LONGEST_CLIENT_ID} bytes"
        raise MqttError(BAD_CLIENT_ID, text)
    return given or generated_name("")


def _mapped(session: Session, parameter: str, key: str | None) -> str | None:
    mapping = session.node.registry.global_parameters.get(parameter)
    vhost = mapping.get(key) if isinstance(mapping, dict) else None
    return vhost if isinstance(vhost, str) else None


@lru_cache(maxsize=64)
def _vhost_pair(vhost: str) -> tuple[str, str]:
    """One copy for all the clients of a vhost."""
    return "vhost", vhost


def credentials_of(session: Session, connect: Connect, client_id: str) -> tuple[Credentials, str]:
    """With the vhost. It also sets the session's `mechanism`."""
    settings, certified = session.node.settings, session.certificate_name()
    name, password = connect.user, connect.password
    anonymous = settings.mqtt_default_user or settings.anonymous_user
    if name is not None and password:
        session.mechanism = "PLAIN"
    elif name is not None or password is not None:
        raise MqttError(BAD_LOGIN, "a login needs both a user name and a password")
    elif settings.mqtt_certificate_login and certified:
        session.mechanism, name = "EXTERNAL", certified
    elif settings.mqtt_allows_anonymous and anonymous != "none":
        session.mechanism, name = "ANONYMOUS", anonymous
        password = to_bytes(settings.mqtt_default_pass or settings.anonymous_pass)
    else:
        raise MqttError(BAD_LOGIN, "it has given no login, and anonymous ones are turned off")
    by_port = _mapped(session, "mqtt_port_to_vhost_mapping", str(session.local.port))
    vhost = (_mapped(session, "mqtt_default_vhosts", certified) or by_port) if certified else None
    if vhost is None and ":" in name and not settings.mqtt_ignores_colons:
        vhost, _, name = name.rpartition(":")
    vhost = vhost or by_port or settings.mqtt_vhost
    return Credentials(name, password, (("client_id", client_id), _vhost_pair(vhost))), vhost
