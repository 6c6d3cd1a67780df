"""What can be set on a broker, with the defaults."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:  # A broker with no login back end starts sooner without them.
    from leveret.broker.core.login_settings import HttpLogins, LdapLogins
    from leveret.broker.core.oauth_settings import OAuth

MIB = 1 << 20
RABBITMQ_VERSION = "4.2.0"  # The level of RabbitMQ that clients may assume.

DRAINED = "the node is drained for maintenance"


class Address(NamedTuple):
    """`host` may be `localhost`, which stands for both loopback addresses. Port 0 is any."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Origin(NamedTuple):
    """Of a connection that a standby or a proxy has relayed."""

    peer: Address
    local: Address  # The address that the client has dialled.
    standby: str = ""


@dataclass
class Tls:
    certfile: Path
    keyfile: Path | None = None  # None if the key is in `certfile`.
    password: str = field(default="", repr=False)  # Of the key.
    cacertfile: Path | None = None  # The authorities that clients' certificates must come from.
    verify_peer: bool = False
    require_certificate: bool = False
    versions: tuple[str, ...] = ("tlsv1.2", "tlsv1.3")
    ciphers: tuple[str, ...] = ()  # OpenSSL's names; none stands for Python's choice.
    depth: int | None = None  # The most authorities between a client's certificate and the root.


class ChainStep(NamedTuple):
    """The login back end that says who a user is, and those that say what the user may do."""

    authn: str
    authz: tuple[str, ...]


INTERNAL = "internal"
CACHE = "cache"
BUILT_IN = ChainStep(INTERNAL, (INTERNAL,))


class Listener(NamedTuple):
    """An address that speaks TLS."""

    address: Address
    tls: Tls


@dataclass
class WebSockets:
    group: str  # Of its keys, such as `web_stomp`.
    subprotocols: tuple[str, ...]
    path: str | None = "/ws"  # None is any.
    allowed_origins: tuple[str, ...] = ()  # In lower case. With none, any page may connect.
    sends_text: bool = False
    max_frame_bytes: int | None = None
    idle_timeout_ms: int | None = None


class Upgrade(NamedTuple):
    """What the HTTP request that opened a WebSocket says of its client."""

    not_local: str  # Why it does not count as local even if it comes from loopback, if it does not.
    authorization: str | None


@dataclass
class Listeners:
    """Where a plugin listens."""

    plain: list[Address]
    secured: list[Listener] = field(default_factory=list)
    proxy_protocol: bool = False
    max_connections: int | None = None
    websockets: WebSockets | None = None


@dataclass
class DefaultUser:
    vhost_pattern: str
    name: str
    tags: list[str]
    permissions: tuple[str, str, str]  # Configure, write, read.
    password: str = field(repr=False)  # An empty one bars logging in by password.


class DefaultPolicy(NamedTuple):
    """An operator policy."""

    vhost_pattern: str
    name: str
    pattern: str
    apply_to: str
    definition: dict[str, object]


class DefaultLimits(NamedTuple):
    vhost_pattern: str
    limits: dict[str, int]


@dataclass
class Settings:
    listeners: list[Address] = field(default_factory=lambda: [Address("localhost", 5672)])
    management_listeners: list[Address] = field(default_factory=list)
    metrics_listeners: list[Address] = field(default_factory=list)  # These ask for no login.
    tls_listeners: list[Listener] = field(default_factory=list)
    management_tls_listeners: list[Listener] = field(default_factory=list)
    metrics_tls_listeners: list[Listener] = field(default_factory=list)
    # Of the plugins that are on, by kind: `stomp`, `web_stomp` and so on.
    plugin_listeners: dict[str, Listeners] = field(default_factory=dict)
    proxy_protocol: bool = False  # Each AMQP connection begins with a PROXY header.
    management_is_optional: bool = False  # If its port is taken, warn and go on without.
    management_hosts: list[str] = field(default_factory=list)  # More names allowed in `Host`.
    management_prefix: str = ""  # Such as `/rabbit`: the path that the API and console lie under.
    per_object_metrics: bool = False
    testing: bool = False  # Puts the test controls on the HTTP API.
    keeps_history: bool = False  # Of what is routed. The test controls set it.
    data_dir: Path | None = None  # None keeps everything in memory.
    cluster_name: str = "leveret"
    cluster_url: str | None = field(default=None, repr=False)  # None for a single node.
    node_name: str = "leveret@localhost"
    target_cluster_size: int = 1
    # Where the other nodes reach this one. By default, a free port on the way to the database.
    cluster_host: str | None = None
    cluster_port: int = 0
    cluster_allows_fsync_off: bool = False  # For a database that is only for tests.

    # What a blank data folder starts with.
    default_user: str = "guest"
    default_pass: str = field(default="guest", repr=False)
    default_vhost: str = "/"
    default_user_tags: list[str] = field(default_factory=lambda: ["administrator"])
    default_permissions: tuple[str, str, str] = (".*", ".*", ".*")  # Configure, write, read.
    # Definitions that bring users replace the default user, except in an embedded broker.
    keep_default_user: bool = False
    # Imported at every start: documents, files, or folders of them.
    definitions: list[Path | dict[str, Any]] = field(default_factory=list, repr=False)
    skip_unchanged_definitions: bool = True

    # What each new virtual host starts with, if its name matches. Of limits, the first that do.
    default_users: list[DefaultUser] = field(default_factory=list)
    default_policies: list[DefaultPolicy] = field(default_factory=list)
    default_limits: list[DefaultLimits] = field(default_factory=list)

    protected_users: set[str] = field(default_factory=set)  # Beside those tagged `protected`.
    loopback_users: set[str] = field(default_factory=lambda: {"guest"})
    auth_mechanisms: list[str] = field(default_factory=lambda: ["PLAIN", "AMQPLAIN", "ANONYMOUS"])
    anonymous_user: str = "guest"
    anonymous_pass: str = field(default="guest", repr=False)
    # Which part of a client's certificate names the user, for EXTERNAL.
    certificate_login_from: str = "distinguished_name"
    certificate_san_type: str = "dns"
    certificate_san_index: int = 0
    password_hashing: str = "sha256"
    auth_backends: list[ChainStep] = field(default_factory=lambda: [BUILT_IN])
    http_auth_backends: list[ChainStep] = field(default_factory=list)  # If the API has its own.
    cached_backend: ChainStep = BUILT_IN
    auth_cache_ms: int = 15_000
    auth_cache_refusals: bool = False
    auth_ldap: "LdapLogins | None" = None
    auth_http: "HttpLogins | None" = None
    oauth: "OAuth | None" = None
    api_takes_only_tokens: bool = False

    heartbeat_seconds: int = 60
    channel_max: int = 2047
    frame_max: int = 128 * 1024
    initial_frame_max: int = 8192  # Until the client has logged in.
    handshake_timeout_ms: int = 10_000
    tls_handshake_timeout_ms: int = 5_000
    connection_max: int | None = None  # The limit on open files applies as well.
    max_message_size: int = 128 * MIB
    max_transaction_size: int = 256 * MIB
    commit_units: int = 48_000  # Of a turn's budget. A longer commit takes several turns.
    consumer_timeout_ms: int | None = 30 * 60 * 1000
    default_consumer_prefetch: int = 0  # Until a channel sends `basic.qos`. 0 is no limit.
    default_prefetch_is_global: bool = False  # The channel's consumers share it, too.
    # Whether a stamp replaces the publisher's own. None is for no such stamp.
    stamp_overwrites_time: bool | None = None
    stamp_overwrites_node: bool | None = None
    default_queue_type: str = "classic"
    expire_at_head_only: bool = False
    event_exchange: bool = False  # Off by default, since events tell of every vhost.
    event_exchange_vhost: str | None = None  # Where it is, if not in the default one.

    stomp_user: str = "guest"  # For a CONNECT that names none.
    stomp_pass: str = field(default="guest", repr=False)
    stomp_vhost: str = "/"
    stomp_topic_exchange: str = "amq.topic"
    stomp_nack_requeues: bool = True
    stomp_implicit_connect: bool = False
    stomp_certificate_login: bool = False
    stomp_uses_http_auth: bool = False
    stomp_hides_server: bool = False
    stomp_frame_bytes: int = 4 * MIB
    stomp_initial_frame_bytes: int = 64 * 1024  # Until the client has logged in.
    stomp_login_timeout_ms: int = 10_000

    mqtt_allows_anonymous: bool = True
    mqtt_vhost: str = "/"
    mqtt_exchange: str = "amq.topic"
    mqtt_prefetch: int = 10  # 0 leaves it to the client.
    mqtt_max_session_seconds: int | None = 86400
    # RabbitMQ 3's settings. They win over that expiry, unless 0, and over the anonymous login.
    mqtt_ttl_ms: int | None = 0
    mqtt_default_user: str | None = None
    mqtt_default_pass: str | None = field(default=None, repr=False)
    mqtt_queue_type: str = "classic"
    mqtt_most_waiting: int = 200  # For a QoS 0 subscriber with no lasting session. 0 is no limit.
    mqtt_max_connect_bytes: int = 64 * 1024
    mqtt_max_packet_bytes: int = 16 * MIB
    mqtt_max_aliases: int = 16
    mqtt_disconnects_unauthorized: bool = True
    mqtt_login_timeout_ms: int = 10_000
    mqtt_sparkplug: bool = False
    mqtt_ignores_colons: bool = False
    mqtt_certificate_login: bool = False
    # Which part of a client's certificate its client id must be, if any.
    mqtt_client_id_from: str | None = None
    mqtt_san_type: str = "dns"
    mqtt_san_index: int = 0
    mqtt_retained_store: str = "dets"  # As RabbitMQ names it. All but `noop` stand for the log.
    # For each vhost.
    mqtt_max_retained: int | None = None
    mqtt_max_retained_bytes: int | None = 2048 * MIB

    total_memory_bytes: int | None = None  # In place of the machine's or the container's.
    memory_limit_ratio: float = 0.6
    memory_limit_bytes: int | None = None  # Wins over the ratio.
    # Enough for what is written between two measurements, and for one compaction.
    disk_free_limit_bytes: int = 64 * MIB
    disk_free_limit_ratio: float | None = None  # Of all memory. Wins over the bytes.
    # For waiting messages in all queues together; the rest wait on disk.
    message_memory_bytes: int = 64 * MIB
    dropped_messages_bytes: int = 256 * MIB  # On the disk, for all that are set aside.
    segment_bytes: int = 32 * MIB
    # None leaves it to `leveret serve`. An embedded broker shares its interpreter, and never polls.
    busy_poll_microseconds: int | None = None

    def login_backends(self) -> list[str]:
        """Those in use that are not built in."""
        steps = [*self.auth_backends, *self.http_auth_backends]
        steps += [self.cached_backend for step in steps if CACHE in (step.authn, *step.authz)]
        names = {name for step in steps for name in (step.authn, *step.authz)}
        return sorted(names - {INTERNAL, CACHE})
