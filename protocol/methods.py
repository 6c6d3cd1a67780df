"""Every method that does not come once per message, by the layouts in pamqp.

pamqp's own codec trusts lengths, loses the wire types of table values and refuses names that
RabbitMQ takes, so the arguments are read and written here.
"""

from struct import Struct
from types import SimpleNamespace
from typing import Any, Final, NamedTuple

from pamqp import commands

from leveret.protocol.errors import Code, StrayFrameError, frame_error
from leveret.protocol.strings import short_string
from leveret.protocol.tables import check_table, decode_table, encode_table, sized, sized_end

# The name and the type of each argument.
_Layout = list[tuple[str, str]]

_WIDTHS: Final = {"octet": 1, "short": 2, "long": 4, "longlong": 8}


def _described(kind: Any) -> tuple[str, _Layout]:
    """pamqp's `Queue.DeclareOk` is the specification's `queue.declare-ok`."""
    group, method = kind.name.split(".")
    words = "".join(f"-{letter}" if letter.isupper() else letter for letter in method)
    return f"{group}.{words[1:]}".lower(), [(slot, kind.amqp_type(slot)) for slot in kind.__slots__]


_BY_ID: Final[dict[int, tuple[str, _Layout]]] = {
    **{method_id: _described(kind) for method_id, kind in commands.INDEX_MAPPING.items()},
    # These were dropped from the specification, and so from pamqp, but old clients still use them.
    0x1E000A: ("access.request", [("realm", "shortstr"), ("rights", "octet")]),
    0x1E000B: ("access.request-ok", [("ticket", "short")]),
}
_BY_NAME: Final = {name: (method_id, layout) for method_id, (name, layout) in _BY_ID.items()}
_DECLARE_OK: Final = _BY_NAME["queue.declare-ok"][0].to_bytes(4)
_COUNTS: Final = Struct(">II")


class Method(NamedTuple):
    """`fields` has the specification's arguments as attributes, under pamqp's names.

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
    name, layout = _BY_ID[method_id]
    fields: dict[str, object] = {}
    at = 4
    bit = 0  # Bits in a row share one byte, and no method has more than eight.
    for slot, field_type in layout:
        if field_type != "bit" or not bit:
            if at >= len(payload):
                raise frame_error(f"cannot decode {name}: it ends before '{slot}'")
            start, at = at, _end_of(field_type, payload, at)
            if at > len(payload):
                break
        if field_type == "bit":
            fields[slot] = payload[start] >> bit & 1 == 1
            bit += 1
        else:
            fields[slot] = _value_of(field_type, payload, start, at)
            bit = 0
    if at != len(payload):
        raise frame_error(f"cannot decode {name}: its arguments do not fill the frame")
    return Method(name, SimpleNamespace(**fields))


def _end_of(field_type: str, payload: bytes, start: int) -> int:
    if field_type == "shortstr":
        return start + 1 + payload[start]
    if field_type in ("table", "longstr"):
        return sized_end(payload, start, len(payload))
    return start + _WIDTHS.get(field_type, 1)


def _value_of(field_type: str, payload: bytes, start: int, end: int) -> object:
    if field_type == "shortstr":
        try:
            return payload[start + 1 : end].decode()
        except UnicodeDecodeError:
            raise StrayFrameError(Code.FRAME_ERROR, "Malformed UTF-8 in shortstr") from None
    if field_type == "longstr":
        return payload[start + 4 : end]
    if field_type == "table":
        entries = payload[start + 4 : end]
        check_table(entries)
        return decode_table(entries)
    return int.from_bytes(payload[start:end])


def encode_declare_ok(queue: str, messages: int, consumers: int) -> bytes:
    """As `encode_method`, for the one answer that some clients ask for before each publish."""
    return _DECLARE_OK + short_string(queue) + _COUNTS.pack(min(messages, 0xFFFFFFFF), consumers)


def encode_method(name: str, /, **fields: Any) -> bytes:
    """A method frame's payload. Arguments that are left out are zero, false or empty."""
    method_id, layout = _BY_NAME[name]
    parts = [method_id.to_bytes(4)]
    bit = 0
    for slot, field_type in layout:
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
