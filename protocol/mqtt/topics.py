"""Topics and filters, and the routing keys that stand for them.

    MQTT          /   +   #   .   a level that is *
    routing key   .   *   #   /   +

The first three are RabbitMQ's. The others make the mapping reversible, so that a dot stays within
its level and a star is no wildcard.
"""

import re
from typing import Final, final

from librt.strings import BytesWriter

from leveret.protocol.mqtt.codes import BAD_FILTER, BAD_TOPIC
from leveret.protocol.mqtt.errors import MqttError, malformed
from leveret.protocol.mqtt.fields import is_text
from leveret.protocol.strings import SHORT_STRING_MAX

_SHARE: Final = b"$share/"
_SWAP: Final = bytes.maketrans(b"/.", b"./")
# Clients hang up on a topic with one of these, which a routing key may have.
_UNFIT: Final = bytes.maketrans(b"/.+#\0", b"./***")
_SPARKPLUG_TOPIC: Final = re.compile(rb"^(sp[AB]v[0-9]+)\.([0-9]+/)")
_SPARKPLUG_KEY: Final = re.compile(rb"^(sp[AB]v[0-9]+)___([0-9]+\.)")
_STAR: Final = 0x2A
_PLUS: Final = 0x2B
_HASH: Final = 0x23
_DOT: Final = 0x2E
_SLASH: Final = 0x2F


def _is_alone(name: bytes, at: int, separator: int) -> bool:
    """Whether this byte is a whole word or level."""
    begins = at == 0 or name[at - 1] == separator
    return begins and (at + 1 == len(name) or name[at + 1] == separator)


def _swap_stars(key: bytes) -> bytes:
    """Each word that is `+` becomes `*`, and the other way round."""
    out = BytesWriter()
    for at in range(len(key)):
        byte = key[at]
        is_swapped = byte in (_STAR, _PLUS) and _is_alone(key, at, _DOT)
        out.append(_STAR + _PLUS - byte if is_swapped else byte)
    return out.getvalue()


def _is_plain(name: bytes) -> bool:
    """Whether it is ASCII with no null character and nothing that is a wildcard anywhere."""
    for at in range(len(name)):
        byte = name[at]
        if not _PLUS < byte < 0x80 and (byte in (0, _HASH, _STAR, _PLUS) or byte >= 0x80):
            return False
    return True


def _shown(name: bytes) -> str:
    return repr(name[:100].decode(errors="replace"))


def is_shared(text: bytes) -> bool:
    return text.startswith(_SHARE)


def split_share(text: bytes) -> tuple[bytes, bytes]:
    """A filter's group, which is empty unless it is shared, and the filter proper."""
    if not is_shared(text):
        return b"", text
    group, _, rest = text[len(_SHARE) :].partition(b"/")
    if not group or b"+" in group or b"#" in group:
        raise MqttError(BAD_FILTER, f"the shared filter {_shown(text)} has no valid group")
    return group, rest


@final
class Topics:
    """With `sparkplug`, the dot of `spBv1.0/` becomes `___`, as in RabbitMQ."""

    def __init__(self, sparkplug: bool) -> None:
        self._sparkplug = sparkplug

    def loose_key(self, name: bytes) -> bytes:
        """Of a topic or filter that is not checked."""
        if self._sparkplug:
            name = _SPARKPLUG_TOPIC.sub(rb"\1___\2", name)
        key = name.translate(_SWAP)
        return key if _is_plain(key) else _swap_stars(key)

    def _key(self, name: bytes, reason: int) -> bytes:
        key = self.loose_key(name)
        if not 0 < len(key) <= SHORT_STRING_MAX:
            text = f"a topic must have 1 to {SHORT_STRING_MAX} bytes, as a routing key must"
            raise MqttError(reason, f"{text}: {_shown(name)} has {len(key)}")
        return key

    def topic_key(self, topic: bytes) -> bytes:
        """Raises MqttError."""
        if not _is_plain(topic):
            if not is_text(topic):
                raise malformed("the topic is not UTF-8, or has a null character")
            if b"+" in topic or b"#" in topic:
                raise MqttError(BAD_TOPIC, f"the topic {_shown(topic)} has a wildcard")
        return self._key(topic, BAD_TOPIC)

    def filter_key(self, text: bytes) -> bytes:
        """Raises MqttError."""
        for at in range(len(text)):
            if (text[at] in (_PLUS, _HASH) and not _is_alone(text, at, _SLASH)) or (
                text[at] == _HASH and at + 1 < len(text)
            ):
                raise MqttError(BAD_FILTER, f"the filter {_shown(text)} has a misplaced wildcard")
        return self._key(text, BAD_FILTER)

    def _unspark(self, key: bytes) -> bytes:
        return _SPARKPLUG_KEY.sub(rb"\1/\2", key) if self._sparkplug else key

    def topic_of(self, key: bytes) -> bytes:
        """A topic that any client takes, whatever the key."""
        topic = self._unspark(key).translate(_UNFIT)
        if not _is_plain(topic):
            topic = topic.decode(errors="replace").encode()
        return topic or b"/"

    def filter_of(self, key: bytes) -> bytes:
        return _swap_stars(self._unspark(key)).translate(_SWAP)
