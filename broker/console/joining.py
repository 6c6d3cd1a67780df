"""Joins the console's modules into one, in which each is a function that returns its exports.

That is the same program as long as no import is renamed, no export is assigned again, and no
modules import each other in a circle. `tests/unit/test_console_imports.py` checks those.
"""

import posixpath
import re
from collections.abc import Mapping

IMPORT = re.compile(r'^import (?:\* as )?(\w+|\{[\w\s,]+\}) from "(.+)";$', re.M)
EXPORT = re.compile(r"^export (?=(?:const|class|function|async function) (\w+))", re.M)


def join_modules(texts: Mapping[str, str], first: str) -> str:
    """`texts` are by path. Only the `first` module may use `await` outside a function."""
    parts = ["const $modules = {};\n"]
    added: set[str] = set()

    def with_imports_added(path: str) -> str:
        def add(statement: re.Match[str]) -> str:
            other = posixpath.normpath(posixpath.join(posixpath.dirname(path), statement[2]))
            if other not in added:
                added.add(other)
                text = with_imports_added(other)
                body = f"{EXPORT.sub('', text)}return {{ {', '.join(EXPORT.findall(text))} }};"
                parts.append(f'$modules["{other}"] = (() => {{\n{body}\n}})();\n')
            return f'const {statement[1]} = $modules["{other}"];'

        return IMPORT.sub(add, texts[path])

    # The block keeps the first module's names from the others.
    parts.append(f"{{\n{with_imports_added(first)}}}\n")
    return "".join(parts)
