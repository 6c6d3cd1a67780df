"""A TLS listener's certificates: when they expire, and taking up new ones while it runs."""

import asyncio
import base64
import contextlib
import logging
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from leveret.broker.core.settings import Tls
from leveret.broker.management.running import CertificateFile
from leveret.broker.runtime.listeners import ListenError
from leveret.broker.runtime.tls import make_context

_WATCH_SECONDS = 1
_PEM = re.compile(rb"-----BEGIN (?:TRUSTED |X509 )?CERTIFICATE-----([^-]+)-----END")
_VERSION, _SHORT_TIME = 0xA0, 0x17  # Tags in DER.

log = logging.getLogger("leveret.tls")


def _elements(der: bytes) -> Iterator[tuple[int, bytes]]:
    """The tag and the content of each."""
    at = 0
    while at < len(der):
        tag, size = der[at], der[at + 1]
        at += 2
        if size & 0x80:
            width = size & 0x7F
            size = int.from_bytes(der[at : at + width], "big")
            at += width
        yield tag, der[at : at + size]
        at += size


def _expiry(der: bytes) -> datetime:
    """Python's `ssl` describes only a peer's certificate and authorities, and not our own."""
    signed = next(_elements(next(_elements(der))[1]))[1]
    _serial, _algorithm, _issuer, validity, *_ = (
        content for tag, content in _elements(signed) if tag != _VERSION
    )
    _, (tag, text) = _elements(validity)
    if tag == _SHORT_TIME:
        text = (b"20" if text < b"50" else b"19") + text
    return datetime.strptime(text[:14].decode(), "%Y%m%d%H%M%S").replace(tzinfo=UTC)


def _read(path: Path) -> CertificateFile:
    try:
        bodies = _PEM.findall(path.read_bytes())
        return CertificateFile(path, [_expiry(base64.b64decode(body)) for body in bodies])
    except (OSError, ValueError, IndexError, StopIteration):
        raise ListenError(f"cannot read when the certificates in {path} expire") from None


def _stamps(tls: Tls) -> list[object]:
    """Values that change when a file is written, replaced, made readable, or linked to another."""
    stamps: list[object] = []
    for path in filter(None, (tls.certfile, tls.keyfile, tls.cacertfile)):
        with contextlib.suppress(OSError):
            stat = path.stat()
            stamps.append((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return stamps


class Certificates:
    """What the files held at one moment. Raises ListenError."""

    def __init__(self, tls: Tls) -> None:
        self.tls = tls
        self.stamps = _stamps(tls)
        self.context = make_context(tls)
        paths = {"certfile": tls.certfile, "cacertfile": tls.cacertfile}
        self.files = {name: _read(path) for name, path in paths.items() if path}


class Renewable:
    """New connections get the `current` certificates. Open ones keep those that they began with."""

    def __init__(self, tls: Tls) -> None:
        self.current = Certificates(tls)

    @property
    def files(self) -> dict[str, CertificateFile]:
        return self.current.files

    async def watch(self) -> None:
        refused: list[object] | None = None
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            old = self.current
            # The files may be on a slow mount, and a list of authorities takes long to parse.
            stamps = await asyncio.to_thread(_stamps, old.tls)
            if stamps in (old.stamps, refused):
                continue
            try:
                new = await asyncio.to_thread(Certificates, old.tls)
            except ListenError as error:
                refused = stamps
                log.warning("%s; the certificates that were read before stay in use", error)
                continue
            if self.current is old:  # Or a reload has come between.
                self.current = new
                until = min(new.files["certfile"].expiries).isoformat(" ")
                log.info("read the TLS files of %s anew; valid until %s", new.tls.certfile, until)
