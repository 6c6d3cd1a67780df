"""Why a connection is not being read, as flags."""

from typing import Final

BLOCKED: Final = 1  # The client publishes while an alarm is raised.
BACKLOGGED: Final = 2  # The client publishes faster than the disk or a queue takes it.
YIELDED: Final = 4  # The client has had its turn.
WAITING: Final = 8  # A request waits for the disk, for later turns, or for a refusal's delay.
NOT_READING: Final = 16  # The client sends requests and does not read the replies.
ASKING: Final = 32  # A login or a request waits for a login back end.
ANY: Final = 63
