"""An MQTT client's connection: takes all the packets of one read in one turn.

Those that come once per message go to `Publishing` or the channel, the rest to `MqttSession`.
"""

from typing import Final, final

from leveret.broker.access.principal import Undecided
from leveret.broker.core.context import Context
from leveret.broker.mqtt.channel import MqttChannel
from leveret.broker.mqtt.publishing import Publishing
from leveret.broker.mqtt.session import MqttSession, Plugin
from leveret.broker.sessions.half_sent import HalfSent
from leveret.broker.sessions.logging_in import wait_for
from leveret.broker.sessions.pauses import WAITING
from leveret.broker.sessions.wire import Wire
from leveret.protocol.errors import AmqpError, Code
from leveret.protocol.mqtt.codes import PUBACK, PUBCOMP, PUBLISH, PUBREL, V3_1, V5
from leveret.protocol.mqtt.errors import malformed
from leveret.protocol.mqtt.properties import IN_ANSWER
from leveret.protocol.mqtt.reader import PacketReader
from leveret.protocol.mqtt.requests import decode_ending
from leveret.protocol.mqtt.writer import PacketWriter

_PACKET_UNITS: Final = 3
_REQUEST_UNITS: Final = 60
# A larger packet draws on the memory budget while it comes in.
_LARGE_BYTES: Final = 64 << 10


@final
class _Large:
    """A packet that takes several reads. Of a PUBLISH only the body is gathered, to save copies."""

    def __init__(self, context: Context, reader: PacketReader, version: int) -> None:
        self._front = reader.take_front(version == V5)
        self.size = reader.awaited
        self.parts = HalfSent(context)
        self.whole: PacketReader | None = None  # It reads the packet once all of that is in memory.

    def held(self) -> int:
        """Beside what `parts` answers for."""
        return len(self._front) + (0 if self.whole is None else self.size)

    def finish(self, last: memoryview, limit: int) -> None:
        gathered = self.parts.finish(last)
        self.parts.drop()
        whole = self.whole = PacketReader(limit)
        whole.feed(self._front or gathered)
        whole.fields.tail = gathered if self._front else None


@final
class Connection(Wire):
    def __init__(self, plugin: Plugin) -> None:
        sessions = plugin.sessions
        self._writer = PacketWriter()
        super().__init__(sessions.node.context, sessions.flusher, self._writer)
        self.shares_writes = True
        self._plugin = plugin
        self._reader = PacketReader(self.context.settings.mqtt_max_connect_bytes)
        self._channel: MqttChannel | None = None
        self._publishing: Publishing | None = None
        self._large: _Large | None = None

    def opened(self) -> None:
        self.session = MqttSession(self, self._plugin, self._reader, self._writer)

    def lost(self, error: Exception | None) -> None:
        self._channel = self._publishing = None
        self._drop_large()
        self.session.lost(error)

    def has_room(self) -> None:
        self.session.wake_consumers()

    def feed(self, data: bytes) -> None:
        self._reader.feed(data)

    def unread(self) -> int:
        return self._reader.held() + (0 if self._large is None else self._large.held())

    def take_input(self) -> None:
        self.flusher.watcher.heard()
        try:
            self._take_packets()
        except Exception as bug:
            self.turns.caught(bug)
            self.session.crashed(bug)

    def _take_packets(self) -> None:
        reader = self._reader
        try:
            while not self.pauses and not self.deaf:
                if self._large is not None:
                    if not self._take_part(self._large):
                        break
                elif reader.advance():
                    self._take_packet(reader)
                    self.end_step()
                elif reader.awaited > _LARGE_BYTES and self._running_channel() is not None:
                    self._large = _Large(self.context, reader, self._writer.version)
                else:
                    break
        except AmqpError as error:
            self._drop_large()
            self.session.close(error)
        if self._channel is not None:
            self._channel.refill()

    def _running_channel(self) -> MqttChannel | None:
        if self._channel is None:
            self._channel = self.session.channel()
        return self._channel

    def _take_packet(self, reader: PacketReader) -> None:
        self.turns.spent += _PACKET_UNITS
        channel, kind = self._running_channel(), reader.head >> 4
        if channel is None or not PUBLISH <= kind <= PUBCOMP:
            self.turns.spent += _REQUEST_UNITS
            self.output.catch_up()
            self.session.take_packet(reader.head, reader.fields, channel)
            self.replied()
        elif kind != PUBLISH:
            self._take_answer(channel, kind, reader)
        elif self.alarmed and self._large is None:
            reader.step_back()
            self.session.block()
        else:
            self._take_publish(channel, reader)

    def _take_publish(self, channel: MqttChannel, reader: PacketReader) -> None:
        start, publishing = reader.fields.at, self._publishing
        if publishing is None:
            publishing = Publishing(channel, self._plugin.mapping, self._writer.version)
            self._publishing = publishing
        try:
            crowded = publishing.take(reader.head, reader.fields)
        except Undecided as undecided:
            reader.step_back()
            wait_for(self.session, undecided)
            return
        except AmqpError as error:
            is_tolerated = not self.context.settings.mqtt_disconnects_unauthorized
            if error.code != Code.ACCESS_REFUSED or not is_tolerated:
                raise
            self.session.warn_once(error)
            reader.fields.at, crowded = start, None
            publishing.refuse(reader.head, reader.fields)
        self.published(channel.stored, crowded)

    def _take_answer(self, channel: MqttChannel, kind: int, reader: PacketReader) -> None:
        fields, version, reason = reader.fields, self._writer.version, 0
        if reader.head & 0xF != (2 if kind == PUBREL else 0) and version > V3_1:
            raise malformed(f"no packet begins with {reader.head:#04x}")
        packet_id = fields.packet_id()
        if fields.has_more():
            self.turns.spent += fields.end - fields.at >> 2
            reason = decode_ending(fields, version, IN_ANSWER)[0]
        if kind == PUBREL:
            channel.take_release(packet_id)
        else:
            channel.take_answer(kind, packet_id, reason)
        if kind != PUBACK:
            self.replied()

    def _take_part(self, large: _Large) -> bool:
        """Returns whether there was any."""
        reader, parts, whole = self._reader, large.parts, large.whole
        if whole is not None:
            whole.advance()
            self._take_packet(whole)
            if not whole.left():
                self._large = None
            self.end_step()
        elif not reader.left():
            return False
        elif self.alarmed and not parts.is_read_back():
            self.session.block()
        elif reader.left() < large.size - parts.size:
            self.published(parts.add(reader.take_left()), None)
        elif (read := parts.read_back(large.size)) is not None:
            self.pause_until(WAITING, read)
        else:
            large.finish(reader.lend(large.size - parts.size), reader.limit)
        return True

    def _drop_large(self) -> None:
        if self._large is not None:
            self._large.parts.drop()
            self._large = None
