"""What a node gets as it starts: the default user, and the definitions in its settings."""

import logging
from collections.abc import Iterator
from typing import Any

from leveret.broker.core.settings import Settings
from leveret.broker.definitions.document import read_definitions
from leveret.broker.definitions.importing import import_definitions
from leveret.broker.operations.administration import Administration
from leveret.broker.state.node import Node
from leveret.protocol.errors import AmqpError, precondition_failed

log = logging.getLogger("leveret.definitions")


def _documents(settings: Settings) -> Iterator[tuple[str, dict[str, Any]]]:
    for source in settings.definitions:
        if isinstance(source, dict):
            yield "the given document", source
            continue
        paths = sorted(source.glob("*.json")) if source.is_dir() else [source]
        if not paths:
            # Docker makes a folder when the file to be mounted is missing.
            raise precondition_failed(f"{source} is a folder with no .json file in it")
        for path in paths:
            yield str(path), read_definitions(path)


def seed(node: Node) -> None:
    """Raises AmqpError. Release the node in the same turn then, and none of this is written."""
    settings = node.settings
    documents = list(_documents(settings))
    brings_users = any(document.get("users") for _, document in documents)
    wants_user = settings.keep_default_user or not brings_users
    if node.is_blank and not wants_user:
        log.info("the definitions have users, so user '%s' is not added", settings.default_user)
    admin = Administration(node)
    admin.seed(wants_user)
    # A password that was chosen for the default user wins over a document's.
    chosen = settings.keep_default_user and settings.default_pass != Settings.default_pass
    kept = node.users.get(settings.default_user) if chosen else None
    password = (kept.password_hash, kept.algorithm) if kept else None
    for name, document in documents:
        try:
            notes = import_definitions(node, document, rehearse=False)
        except AmqpError as error:
            raise precondition_failed(f"invalid definitions in {name}: {error.reason}") from None
        log.info("imported definitions from %s", name)
        for note in notes:
            log.warning("definitions: %s", note)
    if kept and password and password != (kept.password_hash, kept.algorithm):
        admin.put_user(kept.name, password_hash=password[0], algorithm=password[1])
