"""The TLS identity that all nodes of a cluster share, and by which they know each other.

Its key is derived from the secret in the cluster's database, so there is nothing to set up, store
or renew. Each side shows the one certificate, and trusts no other.
"""

import contextlib
import os
import ssl
from collections.abc import Iterator
from datetime import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

_PEM = serialization.Encoding.PEM


class Identity:
    def __init__(self, secret: bytes) -> None:
        seed = HKDF(hashes.SHA256(), 32, None, b"leveret cluster TLS key").derive(secret)
        key = Ed25519PrivateKey.from_private_bytes(seed)
        self.server = _context(ssl.PROTOCOL_TLS_SERVER, key)
        self.server.num_tickets = 0
        self.client = _context(ssl.PROTOCOL_TLS_CLIENT, key)


def _certificate(key: Ed25519PrivateKey) -> bytes:
    """The same on every node, since Ed25519 signs without chance."""
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Leveret cluster")])
    span = datetime(2000, 1, 1), datetime(9999, 12, 31)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *span)
    return builder.sign(key, None).public_bytes(_PEM)


def _context(side: "ssl._SSLMethod", key: Ed25519PrivateKey) -> ssl.SSLContext:
    context, certificate = ssl.SSLContext(side), _certificate(key)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=certificate.decode())
    pem = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    with _as_file(certificate) as certfile, _as_file(pem) as keyfile:
        context.load_cert_chain(certfile, keyfile)
    return context


@contextlib.contextmanager
def _as_file(data: bytes) -> Iterator[str]:
    """`ssl` reads keys only from a path. A pipe has one, and leaves nothing on a disk."""
    reader, writer = os.pipe()
    try:
        with open(writer, "wb") as pipe:
            pipe.write(data)
        yield f"/dev/fd/{reader}"
    finally:
        os.close(reader)
