"""How work that has failed is tried again: after growing pauses, with each new cause logged."""

import logging

_FIRST_SECONDS = 0.1
_MOST_CAUSES = 64


class Retries:
    """Of one kind of work. `recovered` is logged when that succeeds after a failure."""

    def __init__(self, log: logging.Logger, recovered: str, longest_seconds: float = 1) -> None:
        self.cause = ""  # Of the latest failure. Empty after a success.
        self._log = log
        self._recovered = recovered
        self._longest_seconds = longest_seconds
        self._seconds = 0.0
        self._logged: set[str] = set()

    def failed(self, cause: str) -> float:
        """Returns how many seconds to pause before the next try."""
        if cause not in self._logged:
            if len(self._logged) == _MOST_CAUSES:
                self._logged.clear()
            self._logged.add(cause)
            self._log.warning("%s", cause)
        self.cause = cause
        self._seconds = min(2 * self._seconds or _FIRST_SECONDS, self._longest_seconds)
        return self._seconds

    def succeeded(self) -> None:
        if self.cause:
            self.cause, self._seconds = "", 0.0
            self._logged.clear()
            self._log.info("%s", self._recovered)
