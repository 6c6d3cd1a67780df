"""A STOMP message's headers as an AMQP content header, and back, under RabbitMQ's names."""

from typing import Final

from librt.strings import (
    BytesWriter,
    read_u16_be,
    write_i64_be,
    write_u16_be,
    write_u32_be,
)

from leveret.protocol.frames import BASIC_CLASS
from leveret.protocol.properties import (
    DELIVERY_MODE,
    FIRST_AT,
    FIRST_FLAG,
    FLAGS_AT,
    HEADERS,
    PRIORITY,
    REPLY_TO,
    TIMESTAMP,
    property_end,
)
from leveret.protocol.stomp.destinations import reply_destination
from leveret.protocol.stomp.frames import Headers, StompError, number_in, shown, write_escaped
from leveret.protocol.strings import SHORT_STRING_MAX
from leveret.protocol.tables import as_int, field_end

# In the order of AMQP's properties. `headers` and `cluster_id` have no name here.
_NAMES: Final = [
    b"content-type",
    b"content-encoding",
    b"",
    b"persistent",
    b"priority",
    b"correlation-id",
    b"reply-to",
    b"expiration",
    b"amqp-message-id",
    b"timestamp",
    b"type",
    b"user-id",
    b"app-id",
    b"",
]
_PROPERTY_OF: Final = {name: which for which, name in enumerate(_NAMES) if name}
# A MESSAGE has these of its own, and a publisher must not be able to put others beside them.
_OWN: Final = frozenset(
    (b"", b"ack", b"content-length", b"destination", b"message-id", b"redelivered", b"subscription")
)
_TEXT: Final = ord("S")
_COLON: Final = ord(":")
_LF: Final = ord("\n")
_LATEST: Final = (1 << 63) - 1


def _too_long(what: str) -> StompError:
    return StompError("Invalid header", f"{what} is longer than {SHORT_STRING_MAX} bytes\n")


def content_header(headers: Headers, body_size: int) -> bytes:
    """Of a SEND. Raises StompError."""
    flags = FIRST_FLAG >> HEADERS
    table = BytesWriter()
    for name, value in headers.items():
        which = _PROPERTY_OF.get(name)
        if which is not None:
            if which != DELIVERY_MODE or value == b"true" or value == b"True":
                flags |= FIRST_FLAG >> which
        elif name != b"destination":
            if len(name) > SHORT_STRING_MAX:
                raise _too_long(f"the name '{shown(name[:40])}...'")
            table.append(len(name))
            table.write(name)
            table.append(_TEXT)
            write_u32_be(table, len(value))
            table.write(value)
    out = BytesWriter()
    write_u32_be(out, BASIC_CLASS << 16)
    write_i64_be(out, body_size)
    write_u16_be(out, flags)
    index = 0
    while flags:
        if flags & FIRST_FLAG:
            if index == HEADERS:
                write_u32_be(out, len(table))
                out.write(table.getvalue())
            else:
                _write_property(out, index, headers[_NAMES[index]])
        flags = (flags << 1) & 0xFFFF
        index += 1
    return out.getvalue()


def _write_property(out: BytesWriter, which: int, value: bytes) -> None:
    if which == DELIVERY_MODE:
        out.append(2)
    elif which == PRIORITY:
        out.append(number_in(_NAMES[which], value, 255))
    elif which == TIMESTAMP:
        write_i64_be(out, number_in(_NAMES[which], value, _LATEST))
    elif len(value) > SHORT_STRING_MAX:
        raise _too_long(f"'{shown(_NAMES[which])}'")
    else:
        out.append(len(value))
        out.write(value)


def _write_line(out: BytesWriter, name: bytes, data: bytes, start: int, end: int) -> None:
    """A header with a NUL in it is left out, since a client would take that for the frame's end."""
    before = len(out)
    is_clean = write_escaped(out, name, 0, len(name))
    out.append(_COLON)
    if is_clean and write_escaped(out, data, start, end):
        out.append(_LF)
    else:
        out.truncate(before)


def _write_value(out: BytesWriter, name: bytes, value: bytes) -> None:
    _write_line(out, name, value, 0, len(value))


def _write_table(out: BytesWriter, header: bytes, at: int, end: int) -> None:
    """Texts and integers. STOMP has no form for the other types."""
    while at < end:
        field = at + 1 + header[at]
        after = field_end(header, field, end)
        name = header[at + 1 : field]
        if name not in _OWN:
            if header[field] == _TEXT:
                _write_line(out, name, header, field + 5, after)
            elif after - field <= 9 and (number := as_int(header[field:after])) is not None:
                _write_value(out, name, b"%d" % number)
        at = after


def write_properties(out: BytesWriter, header: bytes) -> None:
    """As lines of a MESSAGE. The content header has been checked."""
    flags = int(read_u16_be(header, FLAGS_AT))
    at = FIRST_AT
    which = 0
    while flags:
        if flags & FIRST_FLAG:
            end = property_end(header, at, which)
            name = _NAMES[which]
            if which == HEADERS:
                _write_table(out, header, at + 4, end)
            elif which == DELIVERY_MODE:
                out.write(b"persistent:true\n" if header[at] == 2 else b"persistent:1\n")
            elif which == PRIORITY or which == TIMESTAMP:  # noqa: SIM109
                _write_value(out, name, b"%d" % int.from_bytes(header[at:end], "big"))
            elif which == REPLY_TO:
                _write_value(out, name, reply_destination(header[at + 1 : end]))
            elif name:
                _write_line(out, name, header, at + 1, end)
            at = end
        flags = (flags << 1) & 0xFFFF
        which += 1
