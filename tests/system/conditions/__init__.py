"""Importing a module registers its conditions."""

from tests.system.conditions import (
    changes,
    clients,
    crowds,
    database,
    logins,
    machine,
    neighbours,
    replacements,
    rights,
    tokens,
)
from tests.system.conditions.condition import CONDITIONS

__all__ = [
    "CONDITIONS",
    "changes",
    "clients",
    "crowds",
    "database",
    "logins",
    "machine",
    "neighbours",
    "replacements",
    "rights",
    "tokens",
]
