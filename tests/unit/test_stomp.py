"""Properties of the STOMP codec, against the tests' own."""

from hypothesis import given, settings
from hypothesis import strategies as st

from leveret.protocol.properties import Summary
from leveret.protocol.stomp.destinations import destination_of, parse_destination
from leveret.protocol.stomp.frames import Parser, Writer
from leveret.protocol.stomp.properties import content_header, write_properties
from leveret.protocol.strings import make_address
from tests.support.stomp import encode

SEEDED = settings(max_examples=100, derandomize=True, deadline=None)
TEXT = st.text("ab:\\\r\n é", max_size=8)
HEADERS = st.dictionaries(TEXT.filter(bool), TEXT, max_size=5)
BODIES = st.binary(max_size=40) | st.just(b"\n\n\0\n")


def as_bytes(headers):
    return {name.encode(): value.encode() for name, value in headers.items()}


def frames_in(data, step):
    parser, frames, body = Parser(1 << 20), [], b""
    parser.is_strict = True
    for at in range(0, len(data), step):
        parser.feed(data[at : at + step])
        while parser.read_head():
            body += parser.read_body()
            if not parser.is_whole:
                break
            parser.headers.pop(b"content-length", None)
            frames.append((parser.command, parser.headers, body))
            parser.finish()
            body = b""
    assert parser.held() == 0
    return frames


@SEEDED
@given(st.lists(st.tuples(HEADERS, BODIES), max_size=4), st.integers(1, 100))
def test_frames_are_read_however_they_are_cut(sent, step):
    data = b"\r\n".join(encode("SEND", headers, body) for headers, body in sent)
    assert frames_in(data, step) == [(b"SEND", as_bytes(headers), body) for headers, body in sent]


@SEEDED
@given(HEADERS, BODIES, st.booleans())
def test_what_is_written_can_be_read(headers, body, is_framed):
    writer = Writer()
    writer.is_framed = is_framed
    writer.frame(b"SEND", as_bytes(headers), body)
    assert frames_in(b"".join(writer.take()), 7) == [(b"SEND", as_bytes(headers), body)]


PROPERTIES = st.fixed_dictionaries(
    {},
    optional={
        **dict.fromkeys(("content-type", "correlation-id", "amqp-message-id", "app-id"), TEXT),
        "priority": st.integers(0, 255).map(str),
        "timestamp": st.integers(0, 10**17).map(str),
        "persistent": st.just("true"),
    },
)


@SEEDED
@given(HEADERS, PROPERTIES)
def test_headers_come_back_from_their_stored_form(own, properties):
    headers = as_bytes(own | properties)
    header = content_header(headers, 0)
    Summary().read(header)
    writer = Writer()
    writer.out.write(b"SEND\n")
    write_properties(writer.out, header)
    writer.end_frame(b"")
    assert frames_in(b"".join(writer.take()), 100) == [(b"SEND", headers, b"")]


NAMES = st.text("ab./ #", min_size=1, max_size=6)


@SEEDED
@given(st.sampled_from(["", "amq.topic"]) | NAMES, NAMES)
def test_a_message_s_destination_leads_to_its_exchange_and_key(exchange, key):
    parsed = parse_destination(destination_of(make_address(exchange, key)))
    assert (parsed.exchange, parsed.key) == (exchange, key)
