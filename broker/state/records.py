"""The catalog's records: one type for each kind of definition.

In the log a record is the JSON array `[key, value]`. The key is its kind and its first fields, and
the value an object with the others.
"""

import json
from typing import Any, NamedTuple, get_origin

from leveret.protocol.errors import AmqpError
from leveret.protocol.tables import Table, check_table, decode_table, encode_table
from leveret.storage.errors import StorageError

Key = tuple[str, ...]

# An argument of the queue of an MQTT shared subscription, which ends with its last member.
SHARED = "x-mqtt-shared"


class Seeded(NamedTuple):
    """The first start has added the default virtual host and user."""

    definitions_hash: str | None  # Of what a start last imported. None if that is unknown.


class CleanStop(NamedTuple):
    delivered_through: list[tuple[int, int]]  # For each lane, its last position that went out.


class GlobalParameterRecord(NamedTuple):
    name: str
    value: object


class VhostRecord(NamedTuple):
    name: str
    description: str
    tags: list[str]
    default_queue_type: str | None
    limits: dict[str, int]
    protected: bool  # From deletion.
    tracing: bool | None = None  # None leaves the firehose as it is.


class VhostDeletion(NamedTuple):
    """Takes the place of a vhost's record while the vhost is being emptied."""

    name: str


class UserRecord(NamedTuple):
    name: str
    password_hash: str
    algorithm: str
    tags: list[str]
    limits: dict[str, int]
    old_password: dict[str, Any]  # As `User` has it.


class SessionRecord(NamedTuple):
    """A login to the console."""

    digest: str  # Of the two secrets that the browser holds.
    user: str
    tags: list[str]
    credential: str  # A digest of a built-in user's password hash.
    used_at: int
    sealed: str  # Any other user's password or tokens, which only those two secrets decrypt.


class PermissionRecord(NamedTuple):
    vhost: str
    user: str
    configure: str
    write: str
    read: str


class TopicPermissionRecord(NamedTuple):
    vhost: str
    user: str
    exchange: str
    write: str
    read: str


class PolicyRecord(NamedTuple):
    vhost: str
    name: str
    pattern: str
    apply_to: str
    priority: int
    definition: dict[str, object]
    user: str | None  # Who set a policy that federates, unless that was an administrator.


class OperatorPolicyRecord(PolicyRecord):
    pass


class ParameterRecord(NamedTuple):
    """A shovel, a federation upstream or a set of those."""

    vhost: str
    component: str
    name: str
    value: object
    user: str | None  # Who made it. None is the operator, who has every right.
    remaining: int | None  # What a shovel that ends by itself has still to move, once it has begun.
    # Of a shovel that reads a stream: where it goes on, and the second in which it began.
    offset: int | None
    began_at: int | None
    # What shows whether that stream has been replaced. See `links/bookmark.py`.
    stream_id: str
    last_read: list[Any]
    ends_at: int | None  # The second in which a shovel with a duration deletes itself.
    bound: list[list[str]]  # Each exchange and key that its queue at another broker is bound to.
    own_names: list[str]  # Under which its links have kept queues. See `links/own_names.py`.


class ExchangeRecord(NamedTuple):
    vhost: str
    name: str
    owner: int
    type: str
    auto_delete: bool
    internal: bool
    arguments: Table
    durable: bool = True


class QueueRecord(NamedTuple):
    vhost: str
    name: str
    owner: int
    type: str
    auto_delete: bool
    arguments: Table
    durable: bool = True
    exclusive_to: object = None


class BindingRecord(NamedTuple):
    vhost: str
    source: str
    destination_type: str
    destination: str
    routing_key: str
    arguments: Table


Definition = (
    Seeded
    | CleanStop
    | GlobalParameterRecord
    | VhostRecord
    | VhostDeletion
    | UserRecord
    | SessionRecord
    | PermissionRecord
    | TopicPermissionRecord
    | PolicyRecord
    | ParameterRecord
    | ExchangeRecord
    | QueueRecord
    | BindingRecord
)

# Each kind's type, and how many of its fields are in its key. A kind refers only to earlier ones.
KINDS: dict[str, tuple[Any, int]] = {
    "seeded": (Seeded, 0),
    "clean_stop": (CleanStop, 0),
    "global_parameter": (GlobalParameterRecord, 1),
    "vhost": (VhostRecord, 1),
    "vhost_deletion": (VhostDeletion, 1),
    "user": (UserRecord, 1),
    "session": (SessionRecord, 1),
    "permission": (PermissionRecord, 2),
    "topic_permission": (TopicPermissionRecord, 3),
    "policy": (PolicyRecord, 2),
    "operator_policy": (OperatorPolicyRecord, 2),
    "parameter": (ParameterRecord, 3),
    "exchange": (ExchangeRecord, 2),
    "queue": (QueueRecord, 2),
    "binding": (BindingRecord, 6),
}
_KIND_OF = {record_type: kind for kind, (record_type, _) in KINDS.items()}


# The fields that format 4 has added, with what stands for them in older records.
_ADDED_FIELDS: dict[str, dict[str, object]] = {
    "seeded": {"definitions_hash": None},
    "vhost": {"protected": False},
    "user": {"old_password": {}},
    "policy": {"user": None},
    "operator_policy": {"user": None},
    "parameter": {"stream_id": "", "last_read": [], "ends_at": None, "bound": [], "own_names": []},
}


_NO_ARGUMENTS = encode_table({}).hex()


def _stored_fields(record_type: Any) -> list[str]:
    """Those with a default are for what is not durable, and never reach the log."""
    return [name for name in record_type._fields if name not in record_type._field_defaults]


def key_of(record: Definition) -> Key:
    kind = _KIND_OF[type(record)]
    if isinstance(record, BindingRecord):
        # The order of the arguments makes no difference.
        arguments = record.arguments
        packed = encode_table(dict(sorted(arguments.items()))).hex() if arguments else _NO_ARGUMENTS
        return kind, *record[:5], packed
    return kind, *map(str, record[: KINDS[kind][1]])


def policy_key(vhost: str, name: str, operator: bool) -> Key:
    return "operator_policy" if operator else "policy", vhost, name


def encode(record: Definition) -> bytes:
    key = key_of(record)
    value = {name: getattr(record, name) for name in _stored_fields(record)[len(key) - 1 :]}
    if "arguments" in value:
        value["arguments"] = encode_table(value["arguments"]).hex()
    return json.dumps([key, value], separators=(",", ":")).encode()


def decode(data: bytes) -> Definition:
    """Raises StorageError, since going on without a definition would drop its messages."""
    key: Any = data[:100]
    try:
        key, value = json.loads(data)
        if key[0] not in KINDS:
            raise ValueError("its kind is unknown")
        record_type, key_size = KINDS[key[0]]
        fields = _ADDED_FIELDS.get(key[0], {}) | value
        fields |= dict(zip(record_type._fields[:key_size], key[1:], strict=True))
        if odd := fields.keys() ^ _stored_fields(record_type):
            raise ValueError(f"the field '{min(odd)}' is missing or unknown")
        if "arguments" in fields:
            check_table(packed := bytes.fromhex(fields["arguments"]))
            fields["arguments"] = decode_table(packed)
        for name, field in fields.items():
            wanted = record_type.__new__.__annotations__[name]
            plain = get_origin(wanted) if get_origin(wanted) in (list, dict) else wanted
            if not isinstance(field, plain):
                raise ValueError(f"the field '{name}' has the wrong type")
        record: Definition = record_type(**fields)
    except (ValueError, TypeError, LookupError, AmqpError) as error:
        raise StorageError(f"cannot read the definition {key}: {error}") from None
    return record
