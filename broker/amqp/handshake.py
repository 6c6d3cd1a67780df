"""From the protocol header to an open virtual host: login, tuning and their limits."""

import platform
from typing import Any

from leveret import __version__
from leveret.broker.access.backend import Credentials
from leveret.broker.core.settings import RABBITMQ_VERSION
from leveret.broker.sessions.session import Session
from leveret.protocol.errors import AmqpError, Code, access_refused, not_allowed
from leveret.protocol.extensions import PUBLISHES_INTO_QUEUES, WHOLE_PUBLISHES
from leveret.protocol.frames import FRAME_MIN, PROTOCOL_HEADER
from leveret.protocol.methods import Method, encode_method
from leveret.protocol.strings import to_bytes, to_text
from leveret.protocol.tables import (
    as_bool,
    as_table,
    as_text,
    check_table,
    decode_table,
    table_from_python,
)

# The second is how some old clients spell 0-9-1.
ACCEPTED_HEADERS = (PROTOCOL_HEADER, b"AMQP\x01\x01\x00\x09")

_CAPABILITIES = (
    "publisher_confirms",
    "exchange_exchange_bindings",
    "basic.nack",
    "consumer_cancel_notify",
    "connection.blocked",
    "consumer_priorities",
    "authentication_failure_close",
    "per_consumer_qos",
    "direct_reply_to",
    PUBLISHES_INTO_QUEUES,
    WHOLE_PUBLISHES,
)
_PROPERTIES = table_from_python(
    {
        "capabilities": dict.fromkeys(_CAPABILITIES, True),
        "copyright": "The Leveret authors",
        "information": "Leveret, an AMQP 0-9-1 broker for RabbitMQ's clients",
        "leveret_version": __version__,
        "platform": f"Python {platform.python_version()}",
        # Clients choose their behaviour by these two. kombu, for one, picks its kind of prefetch.
        "product": "RabbitMQ",
        "version": RABBITMQ_VERSION,
    }
)


def login_refusal(mechanism: str, hint: str) -> AmqpError:
    return access_refused(
        f"Login was refused using authentication mechanism {mechanism}. "
        + (hint or "For details see the broker logfile.")
    )


class Handshake:
    """Tells the session what its client has agreed to."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._node = session.node
        self._expected = "connection.start-ok"

    def can(self, capability: str) -> bool:
        capabilities = as_table(self._session.client_properties.get("capabilities")) or {}
        return as_bool(capabilities.get(capability)) is True

    def _mechanisms(self) -> list[str]:
        offered = self._node.settings.auth_mechanisms
        return [name for name in offered if name != "EXTERNAL" or self._session.certificate_name()]

    def start(self) -> bytes:
        node = self._node
        identity = {"cluster_name": node.public_name, "cluster_id": node.cluster_id}
        properties = _PROPERTIES | table_from_python(dict(identity))
        return encode_method(
            "connection.start",
            version_minor=9,
            server_properties=properties,
            mechanisms=" ".join(self._mechanisms()).encode(),
            locales=b"en_US",
        )

    def check_order(self, method: Method) -> None:
        if method.name != self._expected:
            raise AmqpError(Code.COMMAND_INVALID, f"expected '{self._expected}'")

    def credentials(self, request: Any) -> Credentials:
        """Those of a `connection.start-ok`."""
        session, settings = self._session, self._node.settings
        session.client_properties = request.client_properties
        session.mechanism = mechanism = request.mechanism
        if mechanism not in self._mechanisms():
            raise AmqpError(Code.COMMAND_INVALID, f"unknown authentication mechanism '{mechanism}'")
        if mechanism == "EXTERNAL":
            return Credentials(session.certificate_name() or "", None)
        if mechanism == "ANONYMOUS":
            return Credentials(settings.anonymous_user, to_bytes(settings.anonymous_pass))
        return Credentials(*_credentials(mechanism, request.response))

    def offer(self) -> bytes:
        """Once the client has logged in."""
        settings = self._node.settings
        self._expected = "connection.tune-ok"
        return encode_method(
            "connection.tune",
            channel_max=settings.channel_max,
            frame_max=settings.frame_max,
            heartbeat=settings.heartbeat_seconds,
        )

    def tune(self, request: Any) -> None:
        settings = self._node.settings
        for name, least in (("frame_max", FRAME_MIN), ("channel_max", 1)):
            value, most = getattr(request, name), getattr(settings, name)
            if most and not 0 < value <= most:
                raise not_allowed(
                    f"negotiated {name} = {value or '0 (no limit)'} "
                    f"is higher than the maximum allowed value ({most})"
                )
            if 0 < value < least:
                raise not_allowed(
                    f"negotiated {name} = {value} is lower than the minimum allowed value ({least})"
                )
        self._session.channel_max = request.channel_max
        self._session.frame_max = request.frame_max
        self._session.heartbeat = request.heartbeat
        self._expected = "connection.open"


def _credentials(mechanism: str, response: bytes) -> tuple[str, bytes]:
    """A response that cannot be read gives a name that no user has."""
    if mechanism == "AMQPLAIN":
        check_table(response)
        table = decode_table(response)
        return as_text(table.get("LOGIN")) or "", to_bytes(as_text(table.get("PASSWORD")) or "")
    parts = response.split(b"\0")
    if len(parts) != 3 or parts[0] not in (b"", parts[1]):
        return "", b""
    return to_text(parts[1]), parts[2]
