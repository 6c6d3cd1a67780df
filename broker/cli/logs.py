"""The daemon's log: one line for each event, whatever names clients put in it."""

import json
import logging
import sys
from datetime import datetime
from functools import lru_cache
from pathlib import Path

from leveret.broker.cli.terminal import printable
from leveret.broker.config.assignments import ConfigError
from leveret.broker.config.configuration import Configuration
from leveret.broker.operations import audit

# Scripts wait for this logger's lines, so they pass whatever the level.
STARTUP = "leveret.startup"
_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "notice": logging.INFO + 5,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "critical": logging.CRITICAL,
    "none": logging.CRITICAL + 1,
}
_KEPT_FILES = 5


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{_time(record)} [{record.levelname.lower()}] {printable(self._text(record))}"

    def _text(self, record: logging.LogRecord) -> str:
        return super().format(record) if record.exc_info else record.getMessage()


class _Json(_Lines):
    def format(self, record: logging.LogRecord) -> str:
        level, text = record.levelname.lower(), self._text(record)
        return json.dumps(
            {"time": _time(record), "level": level, "msg": text, "domain": record.name}
        )


def _time(record: logging.LogRecord) -> str:
    second, zone = _second(int(record.created))
    return f"{second}.{int(record.msecs):03}{zone}"


@lru_cache(maxsize=1)
def _second(second: int) -> tuple[str, str]:
    """The local time, and its zone, which is too slow to find for each line."""
    text = datetime.fromtimestamp(second).astimezone().isoformat(" ")
    return text[:19], text[19:]


class Logs:
    """Opens the outputs, or raises ConfigError."""

    def __init__(self, configuration: Configuration) -> None:
        self._get = get = configuration.get
        self._outputs: dict[str, logging.Handler] = {}
        self.places: list[str] = []
        if get("log.file"):
            path = Path(get("log.dir") or "", get("log.file"))
            self._outputs["file"] = _file_handler(configuration, path)
            self.places.append(str(path.absolute()))
        if get("log.console"):
            self._outputs["console"] = logging.StreamHandler(getattr(sys, get("log.console.stdio")))
            self.places.append(f"<{get('log.console.stdio')}>")

    def start(self, level: str | None = None) -> None:
        """In place of any outputs before. `level` replaces all levels but `log.audit.level`."""
        levels = [self._set_up(output, level) for output in self._outputs]
        # No line names these, and finding them out is a third of what a line costs.
        logging._srcfile = None
        logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
        root = logging.getLogger()
        old, root.handlers = root.handlers, [*self._outputs.values()] or [logging.NullHandler()]
        for handler in set(old) - set(root.handlers):
            handler.close()
        # Libraries have nothing to say to an operator below a warning.
        root.setLevel(logging.WARNING)
        lowest = min(levels, default=_LEVELS["none"])
        logging.getLogger("leveret").setLevel(lowest)
        logging.getLogger(STARTUP).setLevel(logging.INFO)
        logging.getLogger(audit.LOGGER).setLevel(min(lowest, logging.INFO))

    def _set_up(self, output: str, level: str | None) -> int:
        """Returns the lowest level that the output lets through."""
        get, handler = self._get, self._outputs[output]
        general = _LEVELS[level or get(f"log.{output}.level") or get("log.default.level")]
        own = {
            "leveret.connection": _LEVELS.get(level or get("log.connection.level"), general),
            audit.LOGGER: _LEVELS.get(get("log.audit.level"), general),
        }
        least = {STARTUP: logging.INFO, **own}

        def passes(record: logging.LogRecord) -> bool:
            always: bool = getattr(record, "always", False)
            return always or record.levelno >= least.get(record.name, general)

        handler.filters = [passes]
        handler.setFormatter(_Json() if get(f"log.{output}.formatter") == "json" else _Lines())
        return min(general, *own.values())


def _file_handler(configuration: Configuration, path: Path) -> logging.Handler:
    from logging.handlers import RotatingFileHandler, WatchedFileHandler

    get = configuration.get
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if size := get("log.file.rotation.size"):
            count = get("log.file.rotation.count") or _KEPT_FILES
            return RotatingFileHandler(path, "a", size, count, "utf-8")
        return WatchedFileHandler(path, "a", "utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write the log file {path}: {error.strerror}") from None
