"""rabbitmq-env.conf, a shell script whose assignments are read as `sh` would read them.

It is never run. Checking a configuration must not execute whatever lies beside it, and root reads
this file too. Anything but an assignment is therefore refused.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from leveret.broker.config.assignments import Assignment, ConfigError, read_text

_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_SPACE = r"(?:[ \t]|\\\n)"
_WORD_END = r"(?=[ \t\n;]|\Z)"


def read_env_file(
    path: Path, environ: Mapping[str, str], notes: list[str]
) -> dict[str, Assignment]:
    """The variables that it sets, by name."""
    return _Script(path, environ, notes).run()


class _Script:
    def __init__(self, path: Path, environ: Mapping[str, str], notes: list[str]) -> None:
        self._path = path
        self._text = read_text(path)
        self._at = 0
        self._variables = dict(environ)
        self._notes = notes

    def run(self) -> dict[str, Assignment]:
        found: dict[str, Assignment] = {}
        while self._take(rf"(?:{_SPACE}|[\n;]|#.*)*") and self._at < len(self._text):
            exports = self._take(rf"export{_SPACE}+")
            while not self._take(r"(?=[\n;#]|\Z)"):
                source = self._source()
                if assigned := self._take(f"({_NAME})="):
                    name = assigned[1]
                    found[name] = Assignment(name, self._word(_WORD_END), source)
                    if not exports:
                        self._variables[name] = found[name].text
                elif not (exports and self._take(_NAME + _WORD_END)):
                    self._refuse("expected NAME=value, with quotes around any spaces")
                self._take(f"{_SPACE}*")
            # `export` is a command, so its words are all expanded before any is assigned.
            self._variables |= {name: each.text for name, each in found.items()}
        return found

    def _take(self, pattern: str) -> re.Match[str] | None:
        if match := re.compile(pattern).match(self._text, self._at):
            self._at = match.end()
        return match

    def _source(self) -> str:
        line = self._text.count("\n", 0, self._at) + 1
        return f"{self._path}:{line}"

    def _refuse(self, problem: str) -> NoReturn:
        # The line is not shown, as it may hold a password.
        raise ConfigError(f"{self._source()}: {problem}")

    def _word(self, end: str) -> str:
        value = self._home(end)
        while not self._take(end):
            if quoted := self._take("'([^']*)'"):
                value += quoted[1]
            elif self._take(r'"(?=(?:[^"\\]|\\[\s\S])*")'):
                value += self._double_quoted()
            elif escaped := self._take(r"\\\n|\\(.)"):
                value += escaped[1] or ""
            elif self._take(":"):
                value += ":" + self._home(end)
            elif plain := self._take(r"""[^'"$`|&<>()]"""):
                value += plain[0]
            elif self._take(r"""(?=['"]|\Z)"""):
                self._refuse("a quote or a brace is never closed")
            else:
                value += self._expansion()
        return value

    def _double_quoted(self) -> str:
        value = ""
        while not self._take('"'):
            if part := self._take(r'\\\n|\\([$`"\\])|([^$`])'):
                value += part[1] or part[2] or ""
            else:
                value += self._expansion(quoted=True)
        return value

    def _home(self, end: str) -> str:
        tilde = self._take(rf"~[\w.-]*(?=(?:\\\n)*(?:[/:]|{end}))")
        if tilde is None:
            return ""
        if tilde[0] == "~":
            return self._variables.get("HOME", "~")
        return os.path.expanduser(tilde[0])

    def _expansion(self, quoted: bool = False) -> str:
        if named := self._take(rf"\$(?:({_NAME}(?:\\\n[A-Za-z0-9_]*)*)|\{{({_NAME})\}})"):
            name = (named[1] or named[2]).replace("\\\n", "")
            if name not in self._variables:
                self._notes.append(
                    f"{self._source()}: a variable that is not set stands for nothing; "
                    "to keep a $, use 'single quotes'"
                )
            return self._variables.get(name, "")
        if named := self._take(rf"\$\{{({_NAME})(:?)-"):
            value = self._variables.get(named[1])
            fallback = self._fallback() if quoted else self._word(r"\}")
            return fallback if value is None or (named[2] and not value) else value
        # A lone $ is itself, but some shells give $'...' and $"..." a meaning.
        if self._take(r"\$(?![\[({0-9@*#?$!\\-])" + ("" if quoted else "(?!['\"])")):
            return "$"
        self._refuse(
            "Leveret runs no commands, and expands only ~, $NAME and ${NAME:-default}; "
            "write the value out, in 'single quotes'"
        )

    def _fallback(self) -> str:
        """The default in `"${NAME:-default}"`. Shells disagree on quotes and backslashes in it."""
        value = ""
        while not self._take(r"\}"):
            plain = self._take(r"""[^'"\\$`]""")
            value += plain[0] if plain else self._expansion(quoted=True)
        return value
