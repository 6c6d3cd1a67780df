"""One line in the log for each administrative or destructive action, with who did it.

Names are put in a line with `!r`, which quotes and escapes them, so none can pass for the line's
own words.
"""

import logging

LOGGER = "leveret.audit"
_LONGEST_TEXT = 2000

log = logging.getLogger(LOGGER)


def counted(count: int, noun: str = "message") -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


class Actor:
    """`who` has the user and the address. With none, the broker acts, and nothing is logged.

    An `application` declares and binds in the course of its work, as often as it connects.
    """

    __slots__ = ("_application", "_who", "connection", "user")

    def __init__(
        self, who: str = "", application: bool = False, user: str = "", connection: str = ""
    ) -> None:
        self.user = user
        self.connection = connection
        self._who = who
        self._application = application

    def tells_routine(self) -> bool:
        """Whether a routine line would be logged. Wording one costs as much as a binding."""
        return not self._application or log.isEnabledFor(logging.DEBUG)

    def did(self, what: str, routine: bool = False, always: bool = False) -> None:
        """`routine` is for an application's everyday work, and `always` passes any log level."""
        if self._who:
            level = logging.DEBUG if routine and self._application else logging.INFO
            text = what if len(what) <= _LONGEST_TEXT else f"{what[:_LONGEST_TEXT]}..."
            log.log(level, "%s: %s", self._who, text, extra={"always": always})


BROKER = Actor()
