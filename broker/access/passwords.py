"""Password hashes in RabbitMQ's form: base64 of a 4-byte salt and the digest of salt + password."""

import base64
import hashlib
import hmac
import os
import re

ALGORITHMS = ("sha256", "sha512", "md5")
ALGORITHM_PREFIX = "rabbit_password_hashing_"  # RabbitMQ names an algorithm by its Erlang module.
_SALT_BYTES = 4


def _salted(password: bytes, algorithm: str, salt: bytes) -> bytes:
    return salt + hashlib.new(algorithm, salt + password).digest()


def hash_password(password: bytes, algorithm: str) -> str:
    return base64.b64encode(_salted(password, algorithm, os.urandom(_SALT_BYTES))).decode()


def is_hash(password_hash: str, algorithm: str) -> bool:
    """Whether it has the length that the algorithm gives."""
    return len(base64.b64decode(password_hash)) == _SALT_BYTES + hashlib.new(algorithm).digest_size


def algorithm_in_export(version: object) -> str | None:
    """For hashes that name no algorithm: the exporting RabbitMQ's. None means our default."""
    if version == "3.6.0":
        return "sha256"
    return "md5" if re.match(r"3\.[0-5]\.", str(version)) else None


def is_password(password: bytes, password_hash: str, algorithm: str) -> bool:
    """An empty hash matches no password."""
    stored = base64.b64decode(password_hash)
    return hmac.compare_digest(stored, _salted(password, algorithm, stored[:_SALT_BYTES]))
