"""Field tables, with every value left in wire form: a type tag and its bytes.

Decoding to Python values and back would change integer widths, floats and timestamps, so values
are only interpreted where the broker acts on them.
"""

import json
import math
import struct
from typing import Final

from librt.strings import read_u32_be
from mypy_extensions import i64

from leveret.protocol.errors import frame_error
from leveret.protocol.strings import short_string, short_string_at, to_bytes, to_text

Field = bytes
Table = dict[str, Field]

MAX_DEPTH: Final = 100
VOID: Final = b"V"

_TABLE: Final = ord("F")
_ARRAY: Final = ord("A")
_SIZED: Final = 0xFE
_UNKNOWN: Final = 0xFF

# Each tag's width in bytes, and the name by which RabbitMQ's error texts know it.
_TYPES: Final = {
    "t": (1, "bool"),
    "b": (1, "byte"),
    "B": (1, "unsignedbyte"),
    "s": (2, "short"),
    "u": (2, "unsignedshort"),
    "I": (4, "signedint"),
    "i": (4, "unsignedint"),
    "l": (8, "long"),
    "L": (8, "long"),
    "f": (4, "float"),
    "d": (8, "double"),
    "D": (5, "decimal"),
    "T": (8, "timestamp"),
    "V": (0, "void"),
    "S": (_SIZED, "longstr"),
    "x": (_SIZED, "binary"),
    "A": (_SIZED, "array"),
    "F": (_SIZED, "table"),
}
_WIDTHS: Final = bytes(_TYPES.get(chr(tag), (_UNKNOWN, ""))[0] for tag in range(256))


def sized_end(data: bytes, at: i64, limit: i64) -> i64:
    """Where the bytes that a 32-bit length at `at` announces end."""
    if at + 4 <= limit:
        end = at + 4 + int(read_u32_be(data, at))
        if end <= limit:
            return end
    raise frame_error("a length overruns its frame or table")


def field_end(data: bytes, at: i64, limit: i64) -> i64:
    """Where the field whose tag is at `at` ends. What it nests is not looked at."""
    if at >= limit:
        raise frame_error("a table ends in a name without a value")
    width: i64 = _WIDTHS[data[at]]
    if width == _SIZED:
        return sized_end(data, at + 1, limit)
    if width == _UNKNOWN:
        raise frame_error(f"unknown field type {data[at]}")
    if at + 1 + width > limit:
        raise frame_error("a value overruns its table")
    return at + 1 + width


def check_field(data: bytes, at: i64, limit: i64, depth: i64) -> i64:
    """`field_end` for a peer's bytes, in a table that lies `depth` deep."""
    end = field_end(data, at, limit)
    tag = data[at]
    if tag == _TABLE or tag == _ARRAY:  # noqa: SIM109
        if depth >= MAX_DEPTH:
            raise frame_error(f"tables are nested more than {MAX_DEPTH} deep")
        at += 5
        while at < end:
            at = check_field(data, at + 1 + data[at] if tag == _TABLE else at, end, depth + 1)
    return end


def check_table(data: bytes) -> None:
    """Refuse a table, given without its length, that a reader could not walk."""
    at: i64 = 0
    while at < len(data):
        at = check_field(data, at + 1 + data[at], len(data), 1)


def decode_table(data: bytes) -> Table:
    """Split a table, given without its length. Of two equal names the first counts."""
    table: Table = {}
    at: i64 = 0
    while at < len(data):
        value = at + 1 + data[at]
        end = field_end(data, value, len(data))
        table.setdefault(short_string_at(data, at), data[value:end])
        at = end
    return table


def encode_table(table: Table) -> bytes:
    return b"".join([short_string(name) + field for name, field in table.items()])


def sized(data: bytes) -> bytes:
    return len(data).to_bytes(4, "big") + data


def text_field(text: str) -> Field:
    return b"S" + sized(to_bytes(text))


def long_field(number: int) -> Field:
    return b"l" + number.to_bytes(8, "big", signed=True)


def timestamp_field(seconds: int) -> Field:
    return b"T" + seconds.to_bytes(8, "big")


def array_field(items: list[Field]) -> Field:
    return b"A" + sized(b"".join(items))


def table_field(table: Table) -> Field:
    return b"F" + sized(encode_table(table))


def type_name(field: Field) -> str:
    return _TYPES[chr(field[0])][1]


def as_int(field: Field | None) -> int | None:
    if field is None or field[0] not in b"bBsuIilL":
        return None
    return int.from_bytes(field[1:], "big", signed=field[0] not in b"Bui")


def as_bool(field: Field | None) -> bool | None:
    return field[1] != 0 if field is not None and field.startswith(b"t") else None


def as_text(field: Field | None) -> str | None:
    return to_text(field[5:]) if field is not None and field.startswith(b"S") else None


def as_table(field: Field | None) -> Table | None:
    return decode_table(field[5:]) if field is not None and field[0] == _TABLE else None


def as_array(field: Field | None) -> list[Field] | None:
    if field is None or field[0] != _ARRAY:
        return None
    items = []
    at = 5
    while at < len(field):
        end = field_end(field, at, len(field))
        items.append(field[at:end])
        at = end
    return items


def canonical(field: Field) -> Field:
    """Integers are equal across widths, and text equals the same bytes sent as binary."""
    number = None if field.startswith(b"S") else as_int(field)
    if number is not None:
        return long_field(number)
    return b"S" + field[1:] if field.startswith(b"x") else field


def comparable(field: Field) -> object:
    """A hashable value that is equal for equal numbers of any width, but not for 1 and true."""
    if field[0] in b"Sx":
        return to_text(field[5:])
    if (items := as_array(field)) is not None:
        return tuple(comparable(item) for item in items)
    if field[0] in b"fd":
        # NaN equals nothing, so its binding could never be found again.
        return field if math.isnan(_as_float(field)) else _as_float(field)
    return to_python(field) if field[0] in b"bBsuIilLT" else field


def _as_float(field: Field) -> float:
    number: float = struct.unpack(">" + chr(field[0]), field[1:])[0]
    return number


def to_python(field: Field) -> object:
    """The value in JSON's types, so NaN and the infinities are words.

    Text keeps bytes that are not UTF-8 as lone surrogates.
    """
    tag = chr(field[0])
    if tag in "Sx":
        return to_text(field[5:])
    if tag == "t":
        return as_bool(field)
    if tag in "fd":
        number = _as_float(field)
        return number if math.isfinite(number) else json.dumps(number)
    if tag == "T":
        return int.from_bytes(field[1:], "big")
    if tag == "D":
        return int.from_bytes(field[2:], "big") / 10 ** field[1]
    if tag == "A":
        return [to_python(item) for item in as_array(field) or []]
    if tag == "F":
        return table_to_python(decode_table(field[5:]))
    return as_int(field)


def table_to_python(table: Table) -> dict[str, object]:
    return {name: to_python(field) for name, field in table.items()}


def from_python(value: object, depth: int = 1) -> Field:
    """A JSON value as a field, in the types that RabbitMQ's HTTP API picks."""
    if value is None:
        return VOID
    if isinstance(value, bool):
        return b"t\x01" if value else b"t\x00"
    if isinstance(value, int):
        if not -(1 << 63) <= value < 1 << 63:
            raise ValueError("an integer does not fit in 64 bits")
        return long_field(value)
    if isinstance(value, float):
        return b"d" + struct.pack(">d", value)
    if isinstance(value, str):
        return text_field(value)
    if isinstance(value, bytes):
        return b"S" + sized(value)
    if depth >= MAX_DEPTH:
        raise ValueError(f"tables are nested more than {MAX_DEPTH} deep")
    if isinstance(value, list):
        return array_field([from_python(item, depth + 1) for item in value])
    if isinstance(value, dict):
        return table_field({name: from_python(item, depth + 1) for name, item in value.items()})
    raise ValueError(f"a table cannot hold a {type(value).__name__}")


def table_from_python(values: dict[str, object]) -> Table:
    """Raises ValueError for a name or value that a table cannot hold."""
    return decode_table(encode_table({name: from_python(item) for name, item in values.items()}))
