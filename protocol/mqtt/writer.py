"""Writes a broker's packets."""

from typing import Final, final

from librt.strings import BytesWriter, write_u16_be

from leveret.protocol.buffer import Buffer, Piece
from leveret.protocol.mqtt.codes import (
    CONNACK,
    DISCONNECT,
    FAILED,
    LONGEST_LENGTH,
    PINGRESP,
    PUBLISH,
    PUBREL,
    SUBACK,
    V3_1,
    V3_1_1,
    V5,
    old_connack_code,
)
from leveret.protocol.mqtt.fields import varint_size, write_sized, write_varint
from leveret.protocol.mqtt.properties import REASON_STRING, Properties
from leveret.protocol.strings import clip

PINGRESP_PACKET: Final = bytes([PINGRESP << 4, 0])

# Stands in for the buffer of every connection that has nothing to send, and stays empty.
_IDLE: Final = BytesWriter()
# The most that a CONNACK or a DISCONNECT takes beside the text of its reason.
_REFUSAL_BYTES: Final = 10


@final
class PacketWriter(Buffer):
    def __init__(self) -> None:
        super().__init__()
        self.out = _IDLE
        self.version = V3_1_1
        self.limit = LONGEST_LENGTH  # The largest packet that the client takes.

    def take(self, more_follows: bool = False) -> list[Piece]:
        pieces = super().take(True)
        if not more_follows:
            self.out = _IDLE
        return pieces

    def _begin(self, head: int, length: int) -> BytesWriter:
        if self.out is _IDLE:
            self.out = BytesWriter()
        out = self.out
        out.append(head)
        write_varint(out, length)
        return out

    def _block_size(self, properties: bytes) -> int:
        return varint_size(len(properties)) + len(properties) if self.version == V5 else 0

    def _write_block(self, properties: bytes) -> None:
        if self.version == V5:
            write_varint(self.out, len(properties))
            self.out.write(properties)

    def publish(
        self, flags: int, topic: bytes, packet_id: int, properties: bytes, body: bytes
    ) -> bool:
        """A packet id of 0 is left out. Writes nothing, and says so, if the packet is too large."""
        length = (4 if packet_id else 2) + len(topic) + self._block_size(properties) + len(body)
        if 1 + varint_size(length) + length > self.limit:
            return False
        out = self._begin(PUBLISH << 4 | flags, length)
        write_sized(out, topic)
        if packet_id:
            write_u16_be(out, packet_id)
        self._write_block(properties)
        self.body(body)
        return True

    def answer(self, kind: int, packet_id: int, reason: int) -> None:
        """A PUBACK, PUBREC, PUBREL or PUBCOMP."""
        has_reason = reason != 0 and self.version == V5
        out = self._begin(kind << 4 | (2 if kind == PUBREL else 0), 3 if has_reason else 2)
        write_u16_be(out, packet_id)
        if has_reason:
            out.append(reason)

    def pingresp(self) -> None:
        self._begin(PINGRESP << 4, 0)

    def verdicts(self, kind: int, packet_id: int, reasons: list[int]) -> None:
        """A SUBACK or an UNSUBACK."""
        if self.version < V5:
            reasons = [min(reason, FAILED) for reason in reasons] if kind == SUBACK else []
        write_u16_be(self._begin(kind << 4, 2 + self._block_size(b"") + len(reasons)), packet_id)
        self._write_block(b"")
        self.out.write(bytes(reasons))

    def connack(self, session_present: bool, reason: int, properties: bytes) -> None:
        out = self._begin(CONNACK << 4, 2 + self._block_size(properties))
        out.append(1 if session_present and self.version > V3_1 else 0)
        out.append(reason if self.version == V5 else old_connack_code(reason))
        self._write_block(properties)

    def refuse_connect(self, reason: int, text: str) -> None:
        self.connack(False, reason, self._explanation(text))

    def disconnect(self, reason: int, text: str) -> None:
        """Before version 5 a broker has no such packet."""
        if self.version == V5:
            properties = self._explanation(text)
            self._begin(DISCONNECT << 4, 1 + self._block_size(properties)).append(reason)
            self._write_block(properties)

    def _explanation(self, text: str) -> bytes:
        properties, data = Properties(), clip(text).replace("\0", "").encode()
        if data and len(data) + _REFUSAL_BYTES <= self.limit:
            properties.strings[REASON_STRING] = data
        return properties.encode()
