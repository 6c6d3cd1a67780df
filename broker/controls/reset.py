"""Takes a running node back to what a blank one would be with the same settings."""

from typing import Any

from leveret.broker.definitions.exporting import export_definitions
from leveret.broker.definitions.importing import Import
from leveret.broker.definitions.seeding import seed
from leveret.broker.operations.administration import Administration
from leveret.broker.state.node import CLUSTER_ID, Node
from leveret.broker.state.vhost import VirtualHost


def loaded_definitions(node: Node) -> dict[str, Any]:
    """With the default user and vhost, as a blank node would export them."""
    blank = node.scratch()
    try:
        seed(blank)
        return export_definitions(blank)
    finally:
        blank.release()


def reset(node: Node) -> None:
    """Users, virtual hosts and permissions that stay are never deleted, so connections stay too."""
    document = loaded_definitions(node)  # Before the turn, where an error would stop the broker.
    with node.turns:
        _reset(node, document)


def _reset(node: Node, document: dict[str, Any]) -> None:
    admin = Administration(node)
    for name in admin.users.keys() - {user["name"] for user in document["users"]}:
        admin.delete_user(name)
    for name in admin.vhosts.keys() - {vhost["name"] for vhost in document["vhosts"]}:
        admin.delete_vhost(name)
    for name in admin.global_parameters.keys() - {CLUSTER_ID}:
        admin.clear_global_parameter(name)
    permitted = {(each["user"], each["vhost"]) for each in document["permissions"]}
    for user in admin.users.values():
        admin.put_user(user.name, tags=[], limits={})
        for name in list(user.permissions):
            if (user.name, name) not in permitted:
                admin.clear_permission(name, user.name)
        for name, exchange in list(user.topic_permissions):
            admin.clear_topic_permissions(name, user.name, exchange)
    for vhost in admin.vhosts.values():
        empty(admin, vhost)
    Import(node, document).at_once()


def empty(admin: Administration, vhost: VirtualHost) -> None:
    """Leave it as it was when it was made. Permissions and connections stay."""
    vhost.clear()
    vhost.router.unroutable.clear()
    vhost.default_queue_type = None
    admin.put_vhost(
        vhost.name,
        description="",
        tags=[],
        limits=admin.blank_vhost(vhost.name).limits,
        protected=False,
    )
    for operator in (False, True):
        for name in list(admin.policies(vhost.name, operator)):
            admin.clear_policy(vhost.name, name, operator)
    admin.give_defaults(vhost.name)
