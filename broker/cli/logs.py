"""The daemon's log: one line for each event, whatever names clients put in it."""

import logging
import sys


class _Lines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        text = record.message
        if not text.isprintable():
            text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
        return f"{self.formatTime(record)} [{record.levelname.lower()}] {text}"


def start_logging() -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_Lines())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
