"""What a client of a stream says and reads: where to start, and where each message lies."""

from typing import Final

from leveret.protocol.properties import get_headers
from leveret.protocol.tables import as_int

# Both a consumer's argument and a header of each delivery.
STREAM_OFFSET: Final = "x-stream-offset"
STATISTICS_SECONDS: Final = 7  # By which RabbitMQ's count of a stream, and its API, may trail.


def offset_in(header: bytes) -> int | None:
    """The offset in a delivery's content header, if it has one."""
    return as_int(get_headers(header).get(STREAM_OFFSET))
