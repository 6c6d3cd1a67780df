"""Starts Chromium, and talks to the broker behind the console's back."""

import base64
import json
import shutil
import urllib.request
from urllib.parse import quote

# Without these, Chromium calls its maker's servers at every start.
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


def launch(playwright):
    program = shutil.which("chromium")
    assert program, "these tests need chromium on PATH"
    return playwright.chromium.launch(executable_path=program, args=FLAGS)


def path(*names):
    return "/".join(quote(name, safe="") for name in names)


def call(daemon, method, target, body=None):
    """A request to the HTTP API, as guest."""
    request = urllib.request.Request(
        f"{daemon.http_url}/api/{target}",
        None if body is None else json.dumps(body).encode(),
        {
            "Authorization": "Basic " + base64.b64encode(b"guest:guest").decode(),
            "Content-Type": "application/json",
        },
        method=method,
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        return json.loads(answer.read() or "null")


def log_in(page, name="guest", password="guest"):
    page.get_by_label("User name").fill(name)
    page.get_by_label("Password").fill(password)
    page.keyboard.press("Enter")
