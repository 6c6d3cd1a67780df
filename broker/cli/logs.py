"""The daemon's log: one line for each event, whatever names clients put in it."""

import json
import logging
import sys
from datetime import datetime
from pathlib import Path

from leveret.broker.cli.terminal import printable
from leveret.broker.config.assignments import ConfigError
from leveret.broker.config.configuration import Configuration

# Scripts wait for this logger's lines, so they pass whatever the level.
_STARTUP = "leveret.startup"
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
        text = printable(super().format(record))
        return f"{_time(record)} [{record.levelname.lower()}] {text}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level, text = record.levelname.lower(), super().format(record)
        return json.dumps(
            {"time": _time(record), "level": level, "msg": text, "domain": record.name}
        )


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created).astimezone().isoformat(" ", "milliseconds")


def start_logging(configuration: Configuration) -> None:
    get = configuration.get
    outputs: dict[str, logging.Handler] = {}
    if get("log.console"):
        outputs["console"] = logging.StreamHandler(getattr(sys, get("log.console.stdio")))
    if get("log.file"):
        outputs["file"] = _file_handler(configuration)
    levels = [
        _set_up(handler, f"log.{output}", configuration) for output, handler in outputs.items()
    ]
    # Libraries have nothing to say to an operator below a warning.
    handlers = [*outputs.values(), logging.NullHandler()]
    logging.basicConfig(level=logging.WARNING, handlers=handlers)
    logging.getLogger("leveret").setLevel(min(levels, default=_LEVELS["none"]))
    logging.getLogger(_STARTUP).setLevel(logging.INFO)


def _set_up(handler: logging.Handler, prefix: str, configuration: Configuration) -> int:
    """Returns the lowest level that the handler lets through."""
    get = configuration.get
    general = _LEVELS[get(f"{prefix}.level") or get("log.default.level")]
    connections = _LEVELS.get(get("log.connection.level"), general)
    least = {_STARTUP: logging.INFO, "leveret.connection": connections}
    handler.addFilter(lambda record: record.levelno >= least.get(record.name, general))
    handler.setFormatter(_Json() if get(f"{prefix}.formatter") == "json" else _Lines())
    return min(general, connections)


def _file_handler(configuration: Configuration) -> logging.Handler:
    from logging.handlers import RotatingFileHandler, WatchedFileHandler

    get = configuration.get
    path = Path(get("log.dir") or "", get("log.file"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if size := get("log.file.rotation.size"):
            count = get("log.file.rotation.count") or _KEPT_FILES
            return RotatingFileHandler(path, "a", size, count, "utf-8")
        return WatchedFileHandler(path, "a", "utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write the log file {path}: {error.strerror}") from None
