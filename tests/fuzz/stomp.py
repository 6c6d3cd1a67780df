"""The target for STOMP's codec, and conversations for the fuzzer to start from."""

import contextlib

from leveret.protocol.errors import AmqpError
from leveret.protocol.properties import Summary
from leveret.protocol.stomp.destinations import parse_destination
from leveret.protocol.stomp.frames import Parser, StompError, Writer
from leveret.protocol.stomp.properties import content_header, write_properties
from tests.support.stomp import encode


def _check_send(headers, body):
    with contextlib.suppress(StompError):
        parse_destination(headers.get(b"destination", b""))
    with contextlib.suppress(StompError):
        header, writer = content_header(headers, len(body)), Writer()
        Summary().read(header)
        write_properties(writer.out, header)
        lines = writer.out.getvalue()
        assert b"\0" not in lines and all(line.count(b":") == 1 for line in lines.splitlines())


def fuzz_stomp_frames(data):
    """The first byte says how the stream is cut, which must make no difference."""

    def read(step):
        parser, found, body = Parser(4096), [], b""
        with contextlib.suppress(AmqpError):
            for at in range(1, len(data), step):
                parser.feed(data[at : at + step])
                while parser.read_head():
                    body += parser.read_body()
                    if not parser.is_whole:
                        break
                    found.append((parser.command, parser.headers, body))
                    parser.finish()
                    body = b""
        return found

    if data:
        frames = read(len(data))
        assert read(data[0] + 1) == frames
        for _, headers, body in frames:
            _check_send(headers, body)


def _conversation(destination, mode):
    """`SESSION` stands for the id that the broker gives."""
    first, second = (f"T_s@@SESSION@@{tag}" for tag in (1, 2))
    properties = {"priority": 1, "expiration": 5, "persistent": "true", "a:b": "c\n"}
    return b"".join(
        [
            encode("SUBSCRIBE", destination=destination, id="s", ack=mode, prefetch_count=2),
            encode("SEND", properties, b"\0", destination=destination, receipt="1"),
            encode("SEND", body=b"x", destination=destination, reply_to="/temp-queue/r"),
            encode("BEGIN", transaction="t"),
            encode("SEND", destination=destination, transaction="t", receipt="2"),
            encode("NACK", id=first, transaction="t", requeue="false"),
            encode("COMMIT" if mode == "client" else "ABORT", transaction="t"),
            encode("ACK", id=second, receipt="3"),
            encode("SUBSCRIBE", destination="/topic/#", id="d", durable="true", x_expires=9),
            encode("UNSUBSCRIBE", id="d", durable="true"),
            encode("DISCONNECT", receipt="4"),
        ]
    )


def masked(first_byte, payload):
    """A short WebSocket frame. Its mask of zeros leaves the payload as it is."""
    return bytes([first_byte, 0x80 | len(payload)]) + bytes(4) + payload


UPGRADE = (
    b"GET /ws HTTP/1.1\r\nHost: localhost\r\nOrigin: http://[::1]:80\r\nUpgrade: websocket\r\n"
    b"Connection: Upgrade\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Protocol: a, v12.stomp\r\n\r\n"
)
WEB_FRAMES = b"".join(
    [
        masked(0x01, b"CONN"),
        masked(0x89, b"ping"),
        masked(0x80, b"ECT\n\n\0"),
        masked(0x82, encode("SEND", destination="q", receipt=1)),
        masked(0x88, b"\x03\xe8bye"),
    ]
)
CONVERSATIONS = [
    _conversation(destination, mode)
    for destination in ("/queue/q", "/topic/a.b", "/exchange/amq.fanout")
    for mode in ("auto", "client", "client-individual")
]
