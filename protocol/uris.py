"""The URIs of shovels and federation upstreams, with RabbitMQ's options in the query."""

from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from leveret.protocol.frames import FRAME_MIN
from leveret.protocol.strings import SHORT_STRING_MAX, to_bytes

_PORTS = {"amqp": 5672, "amqps": 5671}
_NUMBERS = {
    "heartbeat": range(1 << 16),
    "connection_timeout": range(1, 1 << 32),
    "channel_max": range(1 << 16),
    "frame_max": range(1 << 32),
    "depth": range(256),
}
_CHOICES = {
    "verify": ("verify_peer", "verify_none"),
    "fail_if_no_peer_cert": ("true", "false"),  # Only a server can go without a certificate.
    "customize_hostname_check": ("https",),  # Wildcards in a certificate, which always count.
    "auth_mechanism": ("plain", "amqplain", "external"),
}
_TEXTS = ("cacertfile", "certfile", "keyfile", "password", "server_name_indication")


@dataclass(frozen=True)
class Uri:
    """One with no host means the broker that it was given to. `str` has no credentials in it."""

    text: str
    tls: bool
    host: str
    port: int
    vhost: str
    user: str | None
    password: str | None = field(repr=False)
    options: dict[str, str] = field(repr=False, hash=False)

    def __str__(self) -> str:
        return self.text

    @property
    def login(self) -> str:
        """The user that it logs in as at another broker."""
        return "guest" if self.user is None else self.user

    def number(self, option: str, default: int) -> int:
        return int(self.options.get(option, default))


def parse_uri(text: str, default_vhost: str = "/") -> Uri:
    """Raises ValueError, which quotes none of the URI: any part may be a misplaced password."""
    advice = "percent-encode any / ? # @ [ ] in a password or virtual host"
    try:
        parts = urlsplit(text.strip())
        port = parts.port
        text.encode()
    except ValueError:
        raise ValueError(f"its host or port is malformed; {advice}") from None
    if parts.scheme not in _PORTS or not text.strip()[len(parts.scheme) :].startswith("://"):
        raise ValueError("it must begin with amqp:// or amqps://")
    if parts.fragment or "@" in parts.path + parts.query or "/" in parts.path[1:]:
        raise ValueError(f"its path is malformed; {advice}")
    tls = parts.scheme == "amqps"
    if not parts.hostname and (tls or port is not None):
        raise ValueError("it needs a host")
    vhost = _unquoted(parts.path[1:]) or default_vhost
    if len(to_bytes(vhost)) > SHORT_STRING_MAX:
        raise ValueError(f"its virtual host is longer than {SHORT_STRING_MAX} bytes")
    return Uri(
        f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}",
        tls,
        parts.hostname or "",
        _PORTS[parts.scheme] if port is None else port,
        vhost,
        None if parts.username is None else _unquoted(parts.username),
        None if parts.password is None else _unquoted(parts.password),
        _options(parts.query),
    )


def _unquoted(text: str) -> str:
    return unquote(text, errors="surrogateescape")


def _options(query: str) -> dict[str, str]:
    options: dict[str, str] = {}
    for pair in filter(None, query.split("&")):
        name, _, value = pair.partition("=")
        value = options[name] = _unquoted(value)
        if name in _NUMBERS:
            is_valid = value.isdecimal() and len(value) < 12 and int(value) in _NUMBERS[name]
            if not is_valid or (name == "frame_max" and 0 < int(value) < FRAME_MIN):
                raise ValueError(f"its {name} is not a number that is in range")
        elif name in _CHOICES:
            if value not in _CHOICES[name]:
                raise ValueError(f"its {name} must be one of {', '.join(_CHOICES[name])}")
        elif name not in _TEXTS:
            known = ", ".join((*_NUMBERS, *_CHOICES, *_TEXTS))
            raise ValueError(f"it has an unknown option; Leveret takes {known}")
    return options
