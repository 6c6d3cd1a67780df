"""Why a connection is not being read, as flags."""

from typing import Final

BLOCKED: Final = 1  # It publishes while an alarm is raised.
BACKLOGGED: Final = 2  # It publishes faster than the disk or a queue takes it.
YIELDED: Final = 4  # It has had its turn.
WAITING: Final = 8  # Its request waits for the disk, for later turns, or for a refusal's delay.
NOT_READING: Final = 16  # It sends requests and does not read the replies.
ANY: Final = 31
