"""The syntax of rabbitmq.conf: `key = value`, `#` comments, quotes, `$(NAME)` and `include`."""

import glob
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from leveret.broker.config.assignments import Assignment, ConfigError, read_text

_SETTING = re.compile(r"((?:[^\s=#\\]|\\\.)+)\s*=\s*(.*)")
_QUOTED = re.compile(r"'((?:\\.|[^'\\])*)'\s*(?:#.*)?")
_INCLUDE = re.compile(r"include\s+([^=#]+?)\s*(?:#.*)?")


def read_conf(
    path: Path, environ: Mapping[str, str], notes: list[str], within: tuple[Path, ...] = ()
) -> Iterator[Assignment]:
    if path.resolve() in within:
        raise ConfigError(f"{path} includes itself")
    for number, raw in enumerate(read_text(path).split("\n"), 1):
        line, source = raw.strip(), f"{path}:{number}"
        if not line or line.startswith("#"):
            continue
        if include := _INCLUDE.fullmatch(line):
            for found in matching_files(path.parent, include[1]):
                yield from read_conf(found, environ, notes, (*within, path.resolve()))
        elif setting := _SETTING.fullmatch(line):
            text = _value(setting[1], setting[2], source, notes)
            yield Assignment(setting[1], _filled_in(text, environ, source), source, path.parent)
        else:
            # The line is not shown, as it may hold a password.
            raise ConfigError(f"{source}: expected 'key = value', or a comment that begins with #")


def matching_files(folder: Path, pattern: str) -> list[Path]:
    """A plain name is returned even if it is missing, so that reading it fails."""
    names = glob.glob(pattern, root_dir=folder) if glob.has_magic(pattern) else [pattern]
    return [folder / name for name in sorted(names)]


def _value(key: str, text: str, source: str, notes: list[str]) -> str:
    if quoted := _QUOTED.fullmatch(text):
        return re.sub(r"\\(['\\])", r"\1", quoted[1])
    value, comment, _ = text.partition("#")
    if not value:
        raise ConfigError(f"{source}: {key} has no value; put one that begins with # in 'quotes'")
    if comment and not value[-1].isspace():
        notes.append(f"{source}: the # ends the value of {key}; to keep it, use 'single quotes'")
    if re.fullmatch(r'".*"\s*', value):
        notes.append(f"{source}: the double quotes are part of the value of {key}")
    return value.rstrip()


def _filled_in(text: str, environ: Mapping[str, str], source: str) -> str:
    def variable(match: re.Match[str]) -> str:
        if match[1] not in environ:
            raise ConfigError(f"{source}: the variable {match[1]} is not set")
        return environ[match[1]]

    return re.sub(r"\$\(\s*(\w+)\s*\)", variable, text)
