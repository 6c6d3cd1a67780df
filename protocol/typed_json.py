"""Fields and properties as JSON that gives the same bytes back.

A value keeps the plain form that scripts expect, and what JSON cannot say of it goes in a second
value of the same shape, its types:

    {"at": 1700000000, "price": 9.5, "tags": ["a", "/w=="], "n": 1}
    {"at": "timestamp", "price": "decimal:2", "tags": [null, "longstr:base64"]}

Text, booleans, null and 64-bit integers need no type. Whatever has no exact plain form, such as
bytes that are not UTF-8 or a NaN, is its bytes in base64.

The *readable* form, which the HTTP API gives, says in the value itself that text is in base64, in
RabbitMQ's words, and has "NaN", "Infinity" and "-Infinity". Both forms are read.
"""

import base64
import binascii
import json
import math
import struct
from fractions import Fraction
from typing import Any

from leveret.protocol import tables
from leveret.protocol.properties import (
    HEADERS,
    NAMES,
    get_headers,
    get_property,
    header_from_python,
    header_to_python,
    with_headers,
)
from leveret.protocol.strings import to_text
from leveret.protocol.tables import MAX_DEPTH, Field

# The tag of each type, and the `struct` format of those with a fixed width.
_TYPES = {
    "bool": (b"t", ">?"),
    "byte": (b"b", ">b"),
    "unsignedbyte": (b"B", ">B"),
    "short": (b"s", ">h"),
    "unsignedshort": (b"u", ">H"),
    "signedint": (b"I", ">i"),
    "unsignedint": (b"i", ">I"),
    "long": (b"l", ">q"),
    "longlong": (b"L", ">q"),
    "float": (b"f", ">f"),
    "double": (b"d", ">d"),
    "timestamp": (b"T", ">Q"),
    "longstr": (b"S", ""),
    "binary": (b"x", ""),
}
_NAMES = {tag: name for name, (tag, _) in _TYPES.items()}
_IMPLIED = ("bool", "long", "longstr")
_DECIMAL = ">Bi"  # The number of decimal places, and the digits. Clients take them to be signed.
_BASE64 = "base64"
_NOT_TEXT = "Not UTF-8, base64 is: "
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


def field_to_json(field: Field, readable: bool = False) -> tuple[Any, Any]:
    """The value and its types, which are None if it needs none."""
    if (table := tables.as_table(field)) is not None:
        return _by_name({name: field_to_json(item, readable) for name, item in table.items()})
    if (array := tables.as_array(field)) is not None:
        pairs = [field_to_json(item, readable) for item in array]
        types = [types for _, types in pairs]
        return [value for value, _ in pairs], types if any(types) else None
    if field == tables.VOID:
        return None, None
    if field.startswith(b"D"):
        places, digits = struct.unpack(_DECIMAL, field[1:])
        return digits / 10**places, f"decimal:{places}"
    name = _NAMES[field[:1]]
    form = _TYPES[name][1]
    data = field[1:] if form else field[5:]
    value = _exact_number(form, data) if form else _exact_text(data)
    if value is None and name == "bool" and readable:
        return True, None  # Any byte but 0 is.
    if value is None and form and readable:
        return json.dumps(struct.unpack(form, data)[0]), name
    if value is None:
        return _to_base64(data, readable), f"{name}:{_BASE64}"
    return value, None if name in _IMPLIED else name


def _by_name(pairs: dict[str, tuple[Any, Any]]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    types = {name: types for name, (_, types) in pairs.items() if types}
    return {name: value for name, (value, _) in pairs.items()}, types or None


def _exact_number(form: str, data: bytes) -> object:
    (number,) = struct.unpack(form, data)
    return number if math.isfinite(number) and struct.pack(form, number) == data else None


def _exact_text(data: bytes) -> str | None:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None


def field_from_json(value: Any, types: Any, depth: int = 0) -> Field:
    """Raises ValueError. A type for a name or place that has no value is passed over."""
    if types is None:
        return tables.from_python(value, depth)
    if depth >= MAX_DEPTH and isinstance(types, dict | list):
        raise ValueError(f"tables are nested more than {MAX_DEPTH} deep")
    if isinstance(types, dict) and isinstance(value, dict):
        return tables.table_field(
            {key: field_from_json(item, types.get(key), depth + 1) for key, item in value.items()}
        )
    if isinstance(types, list) and isinstance(value, list):
        pairs = zip(value, types + [None] * len(value), strict=False)
        return tables.array_field([field_from_json(item, kind, depth + 1) for item, kind in pairs])
    try:
        return _scalar(value, types)
    except (TypeError, ValueError, OverflowError, struct.error):
        raise ValueError(f"the type {types!r:.40} does not fit the value {value!r:.40}") from None


def _scalar(value: Any, kind: object) -> Field:
    match str(kind).split(":"):
        case ["decimal", places] if type(value) in (int, float) and 0 <= int(places) <= 255:
            # Through its text, as 0.1 is not a tenth in binary.
            digits = Fraction(repr(value)) * 10 ** int(places)
            if digits.denominator == 1:
                return b"D" + struct.pack(_DECIMAL, int(places), digits.numerator)
        case [name, "base64"] if name in _TYPES:
            (tag, form), data = _TYPES[name], _from_base64(value)
            if not form or len(data) == struct.calcsize(form):
                return tag + (data if form else tables.sized(data))
        case ["longstr" | "binary" as name] if isinstance(value, str):
            return _TYPES[name][0] + tables.sized(value.encode())
        case ["float" | "double" as name] if value in _NOT_FINITE:
            return _TYPES[name][0] + struct.pack(_TYPES[name][1], float(value))
        case [name] if name in _TYPES and isinstance(value, bool) == (name == "bool"):
            tag, form = _TYPES[name]
            return tag + struct.pack(form, value)
    raise ValueError


def _to_base64(data: bytes, readable: bool) -> str:
    return _NOT_TEXT * readable + base64.b64encode(data).decode()


def _from_base64(value: Any) -> bytes:
    try:
        return base64.b64decode(str.removeprefix(value, _NOT_TEXT), validate=True)
    except (binascii.Error, TypeError):
        raise ValueError(f"{value!r:.40} is not base64") from None


def properties_to_json(
    header: bytes, readable: bool = False
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The properties of a content header by name, and their types."""
    pairs: dict[str, tuple[Any, Any]] = {}
    for name, value in header_to_python(header).items():
        data = get_property(header, NAMES.index(name))[1:]
        if name == NAMES[HEADERS]:
            pairs[name] = field_to_json(tables.table_field(get_headers(header)), readable)
        elif isinstance(value, str) and _exact_text(data) is None:
            pairs[name] = _to_base64(data, readable), _BASE64
        else:
            pairs[name] = value, None
    return _by_name(pairs)


def properties_from_json(body_size: int, values: dict[str, Any], types: dict[str, Any]) -> bytes:
    """A content header. Raises ValueError."""
    plain, headers = dict(values), None
    for name in values.keys() & types.keys():
        if name == NAMES[HEADERS] and isinstance(values[name], dict):
            headers = tables.as_table(field_from_json(plain.pop(name), types[name]))
        elif types[name] == _BASE64:
            plain[name] = to_text(_from_base64(values[name]))
        elif types[name] is not None:
            raise ValueError(f"the type {types[name]!r:.40} does not fit the property '{name}'")
    header = header_from_python(body_size, plain)
    return header if headers is None else with_headers(header, headers)
