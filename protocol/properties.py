"""The content header, which stays as the publisher's bytes:

    class u16 | weight u16 | body size u64 | flags u16 | the properties whose flags are set

`Summary` checks it once and picks out what the broker acts on. The functions below it take a
checked header apart, for the rarer cases that read or change it.
"""

from typing import Final, final

from librt.strings import (
    BytesWriter,
    read_i64_be,
    read_u16_be,
    write_i64_be,
    write_u16_be,
    write_u32_be,
)
from mypy_extensions import i64

from leveret.protocol.errors import frame_error, unexpected_frame
from leveret.protocol.frames import BASIC_CLASS
from leveret.protocol.strings import short_string, short_string_at
from leveret.protocol.tables import (
    Table,
    check_field,
    decode_table,
    encode_table,
    field_end,
    long_field,
    sized,
    sized_end,
    table_from_python,
    table_to_python,
)

NAMES: Final = (
    "content_type",
    "content_encoding",
    "headers",
    "delivery_mode",
    "priority",
    "correlation_id",
    "reply_to",
    "expiration",
    "message_id",
    "timestamp",
    "type",
    "user_id",
    "app_id",
    "cluster_id",
)
HEADERS: Final = 2
DELIVERY_MODE: Final = 3
PRIORITY: Final = 4
REPLY_TO: Final = 6
EXPIRATION: Final = 7
MESSAGE_ID: Final = 8
TIMESTAMP: Final = 9
USER_ID: Final = 11

FLAGS_AT: Final = 12
FIRST_AT: Final = 14
FIRST_FLAG: Final = 0x8000
_COUNT: Final = 14
_LONG_SIZE: Final = 9  # With its type.


def property_end(header: bytes, at: i64, which: i64) -> i64:
    if at >= len(header):
        raise frame_error(f"the content header ends before its {NAMES[which]}")
    if which == HEADERS:
        return sized_end(header, at, len(header))
    if which == DELIVERY_MODE or which == PRIORITY:  # noqa: SIM109
        return at + 1
    return at + 8 if which == TIMESTAMP else at + 1 + header[at]


@final
class Summary:
    """Reused from message to message. An offset of 0 stands for an absent property."""

    def __init__(self) -> None:
        self.body_size = 0
        self.delivery_mode: i64 = 1
        self.priority: i64 = -1
        self.reply_to_at: i64 = 0
        self.expiration_at: i64 = 0
        self.user_id_at: i64 = 0
        self.has_copies = False

    def read(self, header: bytes) -> None:
        if len(header) < FIRST_AT:
            raise frame_error("the content header is too short")
        class_id = int(read_u16_be(header, 0))
        if class_id != BASIC_CLASS:
            raise unexpected_frame(
                f"expected content header for class 60, got one for class {class_id} instead"
            )
        size = int(read_i64_be(header, 4))
        self.body_size = size if size >= 0 else size + (1 << 64)
        self.delivery_mode = 1
        self.priority = -1
        self.reply_to_at = self.expiration_at = self.user_id_at = 0
        self.has_copies = False
        flags: i64 = int(read_u16_be(header, FLAGS_AT))
        if flags & 3:
            raise frame_error("the content header announces unknown properties")
        at: i64 = FIRST_AT
        which: i64 = 0
        while flags:
            if flags & FIRST_FLAG:
                end = property_end(header, at, which)
                if which == DELIVERY_MODE:
                    self.delivery_mode = header[at]
                elif which == HEADERS:
                    self._read_headers(header, at + 4, end)
                elif which == PRIORITY:
                    self.priority = header[at]
                elif which == REPLY_TO:
                    self.reply_to_at = at
                elif which == EXPIRATION:
                    self.expiration_at = at
                elif which == USER_ID:
                    self.user_id_at = at
                at = end
            flags = (flags << 1) & 0xFFFF
            which += 1
        if at != len(header):
            raise frame_error("the properties do not fill the content header")

    def _read_headers(self, header: bytes, at: i64, end: i64) -> None:
        while at < end:
            length = header[at]
            after = check_field(header, at + 1 + length, end, 1)
            if length <= 3 and header[at + 1 : at + 1 + length] in (b"CC", b"BCC"):
                self.has_copies = True
            at = after


def _span(header: bytes, wanted: i64) -> tuple[i64, i64]:
    """Where a property lies, or the empty span where it would."""
    flags: i64 = int(read_u16_be(header, FLAGS_AT))
    at: i64 = FIRST_AT
    for which in range(wanted):
        if flags & (FIRST_FLAG >> which):
            at = property_end(header, at, which)
    return at, property_end(header, at, wanted) if flags & (FIRST_FLAG >> wanted) else at


def get_property(header: bytes, which: i64) -> bytes:
    """A property in wire form, or no bytes if it is absent."""
    if not int(read_u16_be(header, FLAGS_AT)) & (FIRST_FLAG >> which):
        return b""
    start, end = _span(header, which)
    return header[start:end]


def get_text(header: bytes, which: int) -> str | None:
    value = get_property(header, which)
    return short_string_at(value, 0) if value else None


def get_headers(header: bytes) -> Table:
    start, end = _span(header, HEADERS)
    return decode_table(header[start + 4 : end])


def get_header(header: bytes, name: bytes) -> bytes:
    """One of the `headers` in wire form, or no bytes if it is absent."""
    start, end = _span(header, HEADERS)
    at = start + 4
    while at < end:
        value = at + 1 + header[at]
        after = field_end(header, value, end)
        if header[at] == len(name) and header[at + 1 : value] == name:
            return header[value:after]
        at = after
    return b""


def with_property(header: bytes, which: i64, value: bytes) -> bytes:
    """The header with one property replaced by `value`, or removed if that is empty."""
    start, end = _span(header, which)
    flag = FIRST_FLAG >> which
    flags = int(read_u16_be(header, FLAGS_AT))
    if bool(flags & flag) == bool(value):
        return b"".join([header[:start], value, header[end:]])
    marked = int(flags ^ flag).to_bytes(2, "big")
    return b"".join([header[:FLAGS_AT], marked, header[FIRST_AT:start], value, header[end:]])


def with_body_size(header: bytes, size: int) -> bytes:
    return header[:4] + size.to_bytes(8, "big") + header[FLAGS_AT:]


def with_headers(header: bytes, headers: Table) -> bytes:
    return with_property(header, HEADERS, sized(encode_table(headers)))


def _is_named(header: bytes, at: i64, names: list[bytes]) -> bool:
    """Most names differ in length, which spares taking them out of the header."""
    length: i64 = header[at]
    return any(len(name) == length and header[at + 1 : at + 1 + length] == name for name in names)


def split_headers(header: bytes, names: list[bytes]) -> tuple[bytes, bytes]:
    """The `headers` property as two tables without lengths: all others, and those named."""
    start, end = _span(header, HEADERS)
    others: list[bytes] = []
    named: list[bytes] = []
    # Neighbours of one kind are taken together, from `start` on.
    at = start = start + 4
    part = others
    while at < end:
        belongs = named if _is_named(header, at, names) else others
        if belongs is not part:
            part.append(header[start:at])
            start, part = at, belongs
        at = field_end(header, at + 1 + header[at], end)
    part.append(header[start:end])
    return b"".join(others), b"".join(named)


def with_number(header: bytes, name: bytes, number: int) -> bytes:
    """The header with one more among its `headers`, a long. `name` is a short string."""
    start, end = _span(header, HEADERS)
    if end - start > len(name) and name in header:
        return with_headers(
            header, get_headers(header) | {short_string_at(name, 0): long_field(number)}
        )
    out = BytesWriter()
    out.write(header[:FLAGS_AT])
    write_u16_be(out, int(read_u16_be(header, FLAGS_AT)) | FIRST_FLAG >> HEADERS)
    out.write(header[FIRST_AT:start])
    write_u32_be(out, int(max(end - start - 4, 0)) + len(name) + _LONG_SIZE)
    out.write(header[start + 4 : end])
    out.write(name)
    out.write(b"l")
    write_i64_be(out, number)
    out.write(header[end:])
    return out.getvalue()


def header_to_python(header: bytes) -> dict[str, object]:
    """The properties that are present, by name."""
    values: dict[str, object] = {}
    for which in range(_COUNT):
        value = get_property(header, which)
        if not value:
            continue
        if which == HEADERS:
            values[NAMES[which]] = table_to_python(decode_table(value[4:]))
        elif which in (DELIVERY_MODE, PRIORITY, TIMESTAMP):
            values[NAMES[which]] = int.from_bytes(value, "big")
        else:
            values[NAMES[which]] = short_string_at(value, 0)
    return values


def header_to_table(header: bytes) -> Table:
    """The properties that are present, by name. The headers among them keep their wire types."""
    table: Table = {}
    flags = int(read_u16_be(header, FLAGS_AT))
    at = FIRST_AT
    for which in range(_COUNT):
        if not flags & (FIRST_FLAG >> which):
            continue
        end = property_end(header, at, which)
        value, at = header[at:end], end
        if which == HEADERS:
            table[NAMES[which]] = b"F" + value
        elif which == TIMESTAMP:
            table[NAMES[which]] = b"l" + value
        elif which in (DELIVERY_MODE, PRIORITY):
            table[NAMES[which]] = b"I\0\0\0" + value
        else:
            table[NAMES[which]] = b"S" + sized(value[1:])
    return table


def header_from_python(body_size: int, values: dict[str, object]) -> bytes:
    """Raises ValueError for a property that is unknown or has a value it cannot hold."""
    header = b"\x00\x3c\x00\x00" + body_size.to_bytes(8, "big") + b"\x00\x00"
    for name, value in values.items():
        if name not in NAMES:
            raise ValueError(f"unknown property '{name}'")
        which = NAMES.index(name)
        header = with_property(header, which, _encode_property(which, value))
    return header


def _encode_property(which: int, value: object) -> bytes:
    if which == HEADERS:
        if isinstance(value, dict):
            return sized(encode_table(table_from_python(value)))
        raise ValueError("property 'headers' must be a table")
    if which in (DELIVERY_MODE, PRIORITY, TIMESTAMP):
        width = 8 if which == TIMESTAMP else 1
        if isinstance(value, int) and 0 <= value < 1 << 8 * width:
            return value.to_bytes(width, "big")
        raise ValueError(f"property '{NAMES[which]}' must be an unsigned {8 * width}-bit integer")
    if isinstance(value, str):
        return short_string(value)
    raise ValueError(f"property '{NAMES[which]}' must be a string")
