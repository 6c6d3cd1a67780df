"""Every method that does not come once per message, through pamqp.

pamqp trusts lengths, loses the wire types of table values and refuses names that RabbitMQ takes.
So a payload is checked here first, tables go around pamqp, and methods are built without the
constructors and `validate`.
"""

from typing import Any, NamedTuple

from pamqp import base, commands

from leveret.protocol.errors import Code, StrayFrameError, frame_error
from leveret.protocol.strings import short_string
from leveret.protocol.tables import (
    Table,
    check_table,
    decode_table,
    encode_table,
    sized,
    sized_end,
)

_WIDTHS = {"octet": 1, "short": 2, "long": 4, "longlong": 8}
_NOTHING = bytes(4)


class _AccessRequest(base.Frame):
    """Dropped from the specification, and so from pamqp, but old clients still send it."""

    __slots__ = ["realm", "rights"]
    name = "Access.Request"
    index = 0x1E000A
    _realm = "shortstr"
    _rights = "octet"


class _AccessRequestOk(base.Frame):
    __slots__ = ["ticket"]
    name = "Access.RequestOk"
    index = 0x1E000B
    _ticket = "short"


def _spec_name(kind: type[base.Frame]) -> str:
    """`Queue.DeclareOk` is the specification's `queue.declare-ok`."""
    group, method = kind.name.split(".")
    words = "".join(f"-{letter}" if letter.isupper() else letter for letter in method)
    return f"{group}.{words[1:]}".lower()


_KINDS: list[Any] = [*commands.INDEX_MAPPING.values(), _AccessRequest, _AccessRequestOk]
_BY_ID = {kind.index: (_spec_name(kind), kind) for kind in _KINDS}
_BY_NAME = dict(_BY_ID.values())
_LAYOUTS = {kind: [(slot, kind.amqp_type(slot)) for slot in kind.__slots__] for kind in _KINDS}


class Method(NamedTuple):
    """`fields` has the specification's arguments, under pamqp's names.

    A table among them is a `Table`, and a long string is `bytes`.
    """

    name: str
    fields: Any


def method_name(method_id: int) -> str:
    return _BY_ID[method_id][0] if method_id in _BY_ID else "unknown method"


def decode_method(payload: bytes) -> Method:
    method_id = int.from_bytes(payload[:4])
    if method_id not in _BY_ID:
        raise frame_error(f"unknown method {method_id >> 16}.{method_id & 0xFFFF}")
    name, kind = _BY_ID[method_id]
    plain, own = _set_aside(name, _LAYOUTS[kind], payload)
    fields = kind.__new__(kind)
    try:
        fields.unmarshal(plain)
    except UnicodeDecodeError:
        raise StrayFrameError(Code.FRAME_ERROR, "Malformed UTF-8 in shortstr") from None
    for slot, value in own.items():
        setattr(fields, slot, value)
    return Method(name, fields)


def _set_aside(
    name: str, layout: list[tuple[str, str]], payload: bytes
) -> tuple[bytes, dict[str, Table | bytes]]:
    """Check the arguments' bounds, and take out the tables and long strings."""
    plain = []
    own: dict[str, Table | bytes] = {}
    at = 4
    previous = ""
    for slot, kind in layout:
        packed = kind == previous == "bit"  # No method has more than eight in a row.
        previous = kind
        if packed:
            continue
        if at >= len(payload):
            raise frame_error(f"cannot decode {name}: it ends before '{slot}'")
        if kind in ("table", "longstr"):
            end = sized_end(payload, at, len(payload))
            own[slot] = value = payload[at + 4 : end]
            if kind == "table":
                check_table(value)
                own[slot] = decode_table(value)
            plain.append(_NOTHING)
        else:
            end = at + (1 + payload[at] if kind == "shortstr" else _WIDTHS.get(kind, 1))
            plain.append(payload[at:end])
        at = end
    if at != len(payload):
        raise frame_error(f"cannot decode {name}: its arguments do not fill the frame")
    return b"".join(plain), own


def encode_method(name: str, /, **fields: Any) -> bytes:
    """A method frame's payload. Arguments that are left out are zero, false or empty."""
    kind = _BY_NAME[name]
    parts = [kind.index.to_bytes(4)]
    bit = 0
    for slot, field_type in _LAYOUTS[kind]:
        value = fields.pop(slot, None)
        if field_type == "bit":
            packed = parts.pop()[0] if bit else 0
            parts.append(bytes([packed | bool(value) << bit]))
        elif field_type == "shortstr":
            parts.append(short_string(value or ""))
        elif field_type == "longstr":
            parts.append(sized(value or b""))
        elif field_type == "table":
            parts.append(sized(encode_table(value or {})))
        else:
            parts.append((value or 0).to_bytes(_WIDTHS[field_type]))
        bit = bit + 1 if field_type == "bit" else 0
    if fields:
        raise TypeError(f"{name} has no {', '.join(fields)}")
    return b"".join(parts)
