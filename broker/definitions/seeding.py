"""What a node gets as it starts: the default user, and the definitions in its settings."""

import hashlib
import json
import logging
from collections.abc import Iterator
from typing import Any

from leveret.broker.core.settings import Settings
from leveret.broker.definitions.document import read_definitions, summary
from leveret.broker.definitions.importing import Import
from leveret.broker.definitions.sections import IMPORTED_HASH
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
    if not wants_user:
        log.info(
            "the definitions have users, so the default user '%s' is not added and its password "
            "has no effect, even if RABBITMQ_DEFAULT_USER and RABBITMQ_DEFAULT_PASS name them",
            settings.default_user,
        )
    admin = Administration(node)
    admin.seed(wants_user)
    # The password that an embedded broker puts in its URL wins over a document's.
    chosen = settings.keep_default_user and settings.default_pass != Settings.default_pass
    kept = node.users.get(settings.default_user) if chosen else None
    password = (kept.password_hash, kept.algorithm) if kept else None
    if _is_unchanged(admin, settings, documents):
        log.info("the definitions are as at the last import, and are skipped as unchanged")
        return
    for name, document in documents:
        try:
            imported = Import(node, document).at_once()
        except AmqpError as error:
            raise precondition_failed(f"invalid definitions in {name}: {error.reason}") from None
        log.info("imported definitions from %s: %s", name, summary(imported.counts))
        for note in imported.notes:
            log.warning("definitions: %s", note)
    if kept and password and password != (kept.password_hash, kept.algorithm):
        admin.put_user(kept.name, password_hash=password[0], algorithm=password[1])


def _is_unchanged(
    admin: Administration, settings: Settings, documents: list[tuple[str, dict[str, Any]]]
) -> bool:
    """Also notes the documents' hash for the next start. Only their content counts."""
    last = admin.global_parameters.get(IMPORTED_HASH)
    if not settings.skip_unchanged_definitions:
        if last is not None:
            admin.clear_global_parameter(IMPORTED_HASH)
        return False
    content = json.dumps([document for _, document in documents], sort_keys=True)
    digest = hashlib.sha256(content.encode()).hexdigest()
    if digest != last:
        admin.set_global_parameter(IMPORTED_HASH, digest)
    return digest == last
