"""The types that packets are made of: numbers, sized bytes and text."""

from typing import Final, final

from librt.strings import BytesWriter, read_u16_be, read_u32_be, write_u16_be

from leveret.protocol.mqtt.errors import malformed

LONGEST_FIELD: Final = 0xFFFF


def is_text(data: bytes) -> bool:
    """Whether MQTT allows these bytes as a string."""
    is_ascii = True
    for at in range(len(data)):
        if not data[at]:
            return False
        is_ascii = is_ascii and data[at] < 0x80
    try:
        return is_ascii or bool(data.decode())
    except UnicodeDecodeError:
        return False


def varint_size(number: int) -> int:
    return 1 if number < 1 << 7 else 2 if number < 1 << 14 else 3 if number < 1 << 21 else 4


def write_varint(out: BytesWriter, number: int) -> None:
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)


def write_sized(out: BytesWriter, data: bytes) -> None:
    write_u16_be(out, len(data))
    out.write(data)


@final
class Fields:
    """A cursor over `data[at:end]`. Reading past the end raises MqttError."""

    def __init__(self, data: bytes, at: int, end: int) -> None:
        self.data = data
        self.at = at
        self.end = end
        self.tail: bytes | None = None  # A large body, which follows `end` as bytes of its own.

    def has_more(self) -> bool:
        return self.at < self.end

    def finish(self) -> None:
        if self.at < self.end:
            raise malformed("the packet is longer than its fields")

    def _skip(self, size: int) -> int:
        at = self.at
        if at + size > self.end:
            raise malformed("the packet ends within a field")
        self.at = at + size
        return at

    def byte(self) -> int:
        return self.data[self._skip(1)]

    def short(self) -> int:
        return int(read_u16_be(self.data, self._skip(2)))

    def long(self) -> int:
        return int(read_u32_be(self.data, self._skip(4)))

    def varint(self) -> int:
        number = 0
        for which in range(4):
            byte = self.byte()
            number |= (byte & 0x7F) << 7 * which
            if byte < 0x80:
                return number
        raise malformed("a length has more than four bytes")

    def packet_id(self) -> int:
        number = self.short()
        if not number:
            raise malformed("the packet id is 0")
        return number

    def take(self, size: int) -> bytes:
        at = self._skip(size)
        return self.data[at : at + size]

    def binary(self) -> bytes:
        return self.take(self.short())

    def text(self) -> bytes:
        data = self.binary()
        if not is_text(data):
            raise malformed("a string is not UTF-8, or has a null character")
        return data

    def block(self) -> bytes:
        """The properties of version 5, without their length."""
        size = self.varint()
        return self.take(size) if size else b""

    def rest(self) -> bytes:
        return self.take(self.end - self.at) if self.tail is None else self.tail
