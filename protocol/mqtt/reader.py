"""Cuts a byte stream into packets.

    kind and flags u8 | length, in one to four bytes | fields

The reader is a cursor, so that a packet costs no object.
"""

from typing import Final, final

from librt.strings import BytesWriter

from leveret.protocol.mqtt.codes import PUBLISH, TOO_LARGE
from leveret.protocol.mqtt.errors import MqttError, malformed
from leveret.protocol.mqtt.fields import Fields, write_varint

_LAST_LENGTH_SHIFT: Final = 21


@final
class PacketReader:
    """After `advance` returns True, `fields` reads the packet whose first byte is `head`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit  # For a whole packet.
        self.head = 0
        self.fields = Fields(b"", 0, 0)
        self.awaited = 0  # The size of a packet that has come in part, less what is taken.
        self._first = 0
        self._next = 0

    def feed(self, data: bytes) -> None:
        fields = self.fields
        fields.data = fields.data[self._next :] + data if self._next < len(fields.data) else data
        self._next = 0

    def advance(self) -> bool:
        fields = self.fields
        data, first = fields.data, self._next
        at, size, shift = first + 1, 0, 0
        self.awaited = 0
        while at < len(data):
            byte = data[at]
            at += 1
            size |= (byte & 0x7F) << shift
            if byte < 0x80:
                self.head = data[first]
                whole = at + size - first
                if whole > self.limit:
                    text = f"a packet of {whole} bytes is over the limit of {self.limit}"
                    raise MqttError(TOO_LARGE, text)
                if at + size > len(data):
                    self.awaited = whole
                    break
                self._first = first
                fields.at = at
                fields.end = self._next = at + size
                return True
            if shift == _LAST_LENGTH_SHIFT:
                raise malformed("the packet's length has more than four bytes")
            shift += 7
        if 2 * first > len(data):
            # An idle connection should not keep its last read alive.
            fields.data = data[first:]
            self._next = 0
        return False

    def step_back(self) -> None:
        """Make `advance` find the current packet again."""
        self._next = self._first

    def held(self) -> int:
        return len(self.fields.data)

    # A large packet is better gathered elsewhere, since `feed` would copy it at every read.

    def left(self) -> int:
        return len(self.fields.data) - self._next

    def take_front(self, has_properties: bool) -> bytes:
        """Take the awaited PUBLISH up to its body, and return that much as a packet of its own.

        Of any other packet, or until that much has come, it takes and returns nothing.
        """
        data = self.fields.data
        fields, out = Fields(data, self._next + 1, len(data)), BytesWriter()
        if self.head >> 4 != PUBLISH:
            return b""
        fields.varint()
        start = fields.at
        try:
            fields.take(fields.short() + (2 if self.head & 6 else 0))
            if has_properties:
                fields.block()
        except MqttError:
            return b""
        self.awaited -= fields.at - self._next
        self._next = fields.at
        out.append(self.head)
        write_varint(out, fields.at - start)
        out.write(data[start : fields.at])
        return out.getvalue()

    def take_left(self) -> bytes:
        data, at = self.fields.data, self._next
        self.fields.data, self._next = b"", 0
        return data[at:] if at else data

    def lend(self, size: int) -> memoryview:
        """Take the next bytes, without a copy."""
        self._next += size
        return memoryview(self.fields.data)[self._next - size : self._next]
