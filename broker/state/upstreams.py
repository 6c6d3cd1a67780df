"""What federation's parameters ask for, and which upstreams a policy names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from leveret.broker.access.patterns import finds
from leveret.broker.core.intake import MAX_TTL_MS
from leveret.broker.state.parameter_keys import ParameterKeys, invalid
from leveret.broker.state.records import ParameterRecord
from leveret.protocol.uris import Uri

UPSTREAM = "federation-upstream"
UPSTREAM_SET = "federation-upstream-set"
UPSTREAM_PATTERN = "federation-upstream-pattern"
POLICY_KEYS = (UPSTREAM, UPSTREAM_SET, UPSTREAM_PATTERN)


@dataclass(frozen=True)
class Upstream:
    name: str
    maker: str | None
    # Who else has chosen what it reads, through a set or a policy. It reads only what all may.
    choosers: tuple[str, ...]
    uris: tuple[Uri, ...]
    exchange: str | None
    queue: str | None
    consumer_tag: str | None
    ack_mode: str
    prefetch: int
    reconnect_delay: float
    max_hops: int
    expires: int | None
    message_ttl: int | None
    queue_type: str
    trusts_user_id: bool
    cleans_up: bool


def read_upstream(
    vhost: str, name: str, value: object, maker: str | None = None, choosers: tuple[str, ...] = ()
) -> Upstream:
    """Raises AmqpError."""
    given = ParameterKeys(value)
    upstream = Upstream(
        name,
        maker,
        choosers,
        given.uris("uri", vhost),
        given.name("exchange") or None,
        given.name("queue") or None,
        given.name("consumer-tag") or None,
        given.ack_mode(),
        given.prefetch("prefetch-count"),
        given.reconnect_delay(),
        given.count(1, "max-hops", least=1, most=32767),
        given.count(None, "expires", most=MAX_TTL_MS) or None,
        given.count(None, "message-ttl", most=MAX_TTL_MS),
        given.choice("queue-type", "classic", "quorum"),
        given.flag("trust-user-id"),
        given.choice("resource-cleanup-mode", "default", "never") == "default",
    )
    # These tune how RabbitMQ sends bindings. Here they always go ahead of their replies.
    given.flag("bind-nowait")
    given.choice("channel-use-mode", "multiple", "single")
    given.check_all_read()
    return upstream


def read_set(value: object) -> list[tuple[str, dict[str, Any]]]:
    """Each member's upstream, and the keys of it that the member replaces. Raises AmqpError."""
    if not isinstance(value, list) or not all(isinstance(member, dict) for member in value):
        raise invalid("the value must be a list of objects")
    members = []
    for member in value:
        own = dict(member)
        if not isinstance(name := own.pop("upstream", None), str):
            raise invalid('Key "upstream" not found')
        if "uri" in own:
            raise invalid("Unrecognised terms: uri")
        read_upstream("/", name, own | {"uri": "amqp://"})
        members.append((name, own))
    return members


def upstreams_for(
    definition: Mapping[str, object],
    policy_maker: str | None,
    parameters: Mapping[tuple[str, str], ParameterRecord],
) -> list[Upstream]:
    """A name that has no parameter stands for nothing, until it has one."""
    set_maker = None
    members: list[tuple[str, dict[str, Any]]] = []
    if UPSTREAM in definition:
        members = [(str(definition[UPSTREAM]), {})]
    elif UPSTREAM_PATTERN in definition or definition[UPSTREAM_SET] == "all":
        pattern = str(definition.get(UPSTREAM_PATTERN, ""))
        members = [(n, {}) for kind, n in parameters if kind == UPSTREAM and finds(pattern, n)]
    elif found := parameters.get((UPSTREAM_SET, str(definition[UPSTREAM_SET]))):
        members, set_maker = read_set(found.value), found.user
    upstreams = []
    for name, own in members:
        if (record := parameters.get((UPSTREAM, name))) and isinstance(record.value, dict):
            others = dict.fromkeys((set_maker, policy_maker))
            choosers = tuple(each for each in others if each not in (None, record.user) and each)
            value = record.value | own
            upstreams.append(read_upstream(record.vhost, name, value, record.user, choosers))
    return upstreams
