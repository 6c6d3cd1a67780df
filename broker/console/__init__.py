"""The web console: plain ES modules and CSS, which the management listener serves."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

from leveret.broker.console.joining import join_modules

_FOLDER = Path(__file__).parent
_MEDIA_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
_STYLE_SHEET = re.compile(r' *<link rel="stylesheet" href="(.+)">\n')


class File(NamedTuple):
    content: bytes
    media_type: str
    never_changes: bool  # Its name has its digest, so a browser may keep it.


def read_files() -> dict[str, File]:
    """By their paths in a URL. They are read once, so no request's path reaches the file system.

    A browser takes longer to ask for a file than to run it, so the page gets all the modules as one
    script, and all the styles as one sheet.
    """
    texts = {
        path.relative_to(_FOLDER).as_posix(): path.read_text("utf-8")
        for path in _FOLDER.rglob("*")
        if path.suffix in _MEDIA_TYPES
    }
    page = texts["index.html"]
    script = join_modules(texts, "main.js")
    styles = "".join(texts[name] for name in _STYLE_SHEET.findall(page))
    script_name, styles_name = f"all-{_digest(script)}.js", f"styles/all-{_digest(styles)}.css"
    joined = {script_name: script, styles_name: styles}
    head = f'  <link rel="stylesheet" href="{styles_name}">\n  </head>'
    page = _STYLE_SHEET.sub("", page).replace("main.js", script_name).replace("</head>", head)
    return {
        f"/{name}": File(text.encode(), _MEDIA_TYPES[Path(name).suffix], name in joined)
        for name, text in (texts | joined | {"index.html": page}).items()
    }


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
