"""The operations on virtual hosts, users, permissions and policies.

Callers check the user's tags first, and report success only once the log has synced.
"""

import base64
import dataclasses
from collections.abc import Callable

from leveret.broker.access.passwords import ALGORITHMS, hash_password
from leveret.broker.access.patterns import check_pattern
from leveret.broker.access.users import Permission, TopicPermission, User
from leveret.broker.core.commons import Commons
from leveret.broker.queues.arguments import CLASSIC, QUORUM
from leveret.broker.state.catalog import Catalog, Key
from leveret.broker.state.policies import Policy, check_storable
from leveret.broker.state.vhost import VirtualHost
from leveret.protocol.errors import not_found, precondition_failed

VHOST_LIMITS = ("max-connections", "max-queues")
USER_LIMITS = ("max-connections", "max-channels")


def _checked_limits(limits: dict[str, int], known: tuple[str, ...]) -> dict[str, int]:
    for name, value in limits.items():
        if name not in known:
            raise precondition_failed(f"unknown limit '{name}'; known are {', '.join(known)}")
        if type(value) is not int:
            raise precondition_failed(f"limit '{name}' must be an integer, or negative for none")
    return dict(limits)


def _policy_key(vhost: str, name: str, operator: bool) -> Key:
    return "operator_policy" if operator else "policy", vhost, name


class Administration:
    def __init__(self, commons: Commons, catalog: Catalog) -> None:
        self.vhosts: dict[str, VirtualHost] = {}
        self.users: dict[str, User] = {}
        self.global_parameters: dict[str, object] = {}
        # Called when someone may have lost a right, so that open connections can be checked.
        self.on_revoked: list[Callable[[], None]] = []
        self._commons = commons
        self._catalog = catalog

    def _revoked(self) -> None:
        self._commons.epoch += 1
        for callback in self.on_revoked:
            callback()

    def vhost(self, name: str) -> VirtualHost:
        if name not in self.vhosts:
            raise not_found(f"no vhost '{name}'")
        return self.vhosts[name]

    def user(self, name: str) -> User:
        if name not in self.users:
            raise not_found(f"no user '{name}'")
        return self.users[name]

    def put_vhost(
        self,
        name: str,
        *,
        description: str | None = None,
        tags: list[str] | None = None,
        default_queue_type: str | None = None,
        limits: dict[str, int] | None = None,
    ) -> VirtualHost:
        """Add a virtual host, or change what is given."""
        if not 0 < len(name.encode(errors="replace")) <= 255:
            raise precondition_failed("a vhost's name must have 1 to 255 bytes")
        if default_queue_type not in (None, CLASSIC, QUORUM):
            raise precondition_failed(f"Leveret does not support {default_queue_type} queues")
        checked = None if limits is None else _checked_limits(limits, VHOST_LIMITS)
        vhost = self.vhosts.get(name) or VirtualHost(name, self._commons, self._catalog)
        self.vhosts[name] = vhost
        vhost.description = vhost.description if description is None else description
        vhost.tags = vhost.tags if tags is None else tags
        vhost.default_queue_type = default_queue_type or vhost.default_queue_type
        vhost.limits = vhost.limits if checked is None else checked
        fields = ("description", "tags", "default_queue_type", "limits")
        self._catalog.put(("vhost", name), {field: getattr(vhost, field) for field in fields})
        return vhost

    def delete_vhost(self, name: str) -> None:
        vhost = self.vhost(name)
        del self.vhosts[name]
        for user in self.users.values():
            self._drop_permissions(user, name)
        self._revoked()
        vhost.clear()
        for operator, policies in ((False, vhost.policies), (True, vhost.operator_policies)):
            for policy in policies:
                self._catalog.delete(_policy_key(name, policy, operator))
        self._catalog.delete(("vhost", name))

    def put_user(
        self,
        name: str,
        *,
        password: str | None = None,
        password_hash: str | None = None,
        algorithm: str | None = None,
        tags: list[str] | None = None,
        limits: dict[str, int] | None = None,
    ) -> User:
        """Add a user, or change what is given. An empty hash bars logging in by password."""
        if not name:
            raise precondition_failed("a user's name must not be empty")
        algorithm = algorithm or self._commons.settings.password_hashing
        if algorithm not in ALGORITHMS:
            raise precondition_failed(f"unknown hashing algorithm '{algorithm}'")
        if password is not None:
            secret = password.encode(errors="surrogatepass")
            password_hash = hash_password(secret, algorithm) if password else ""
        try:
            base64.b64decode(password_hash or "", validate=True)
        except ValueError:
            raise precondition_failed(f"the password hash of '{name}' is not base64") from None
        checked = None if limits is None else _checked_limits(limits, USER_LIMITS)
        user = self.users.setdefault(name, User(name, "", algorithm, []))
        if password_hash is not None:
            user.password_hash, user.algorithm = password_hash, algorithm
        user.tags = user.tags if tags is None else tags
        user.limits = user.limits if checked is None else checked
        fields = ("password_hash", "algorithm", "tags", "limits")
        self._catalog.put(("user", name), {field: getattr(user, field) for field in fields})
        return user

    def delete_user(self, name: str) -> None:
        user = self.user(name)
        del self.users[name]
        for vhost in self.vhosts:
            self._drop_permissions(user, vhost)
        self._catalog.delete(("user", name))
        self._revoked()

    def _drop_permissions(self, user: User, vhost: str) -> None:
        user.permissions.pop(vhost, None)
        self._catalog.delete(("permission", vhost, user.name))
        self._drop_topic_permissions(user, vhost, None)

    def _drop_topic_permissions(self, user: User, vhost: str, exchange: str | None) -> None:
        for key in list(user.topic_permissions):
            if key[0] == vhost and exchange in (None, key[1]):
                del user.topic_permissions[key]
                self._catalog.delete(("topic_permission", vhost, user.name, key[1]))

    def set_permission(self, vhost: str, name: str, permission: Permission) -> None:
        user = self.user(name)
        self.vhost(vhost)
        for pattern in permission:
            check_pattern(pattern)
        if user.permissions.get(vhost) == permission:
            return  # An import repeats thousands, and each change makes all connections check.
        user.permissions[vhost] = permission
        self._catalog.put(("permission", vhost, name), permission._asdict())
        self._revoked()

    def clear_permission(self, vhost: str, name: str) -> None:
        self.user(name).permissions.pop(self.vhost(vhost).name, None)
        self._catalog.delete(("permission", vhost, name))
        self._revoked()

    def set_topic_permission(
        self, vhost: str, name: str, exchange: str, permission: TopicPermission
    ) -> None:
        user = self.user(name)
        self.vhost(vhost)
        for pattern in permission:
            check_pattern(pattern)
        if user.topic_permissions.get((vhost, exchange)) == permission:
            return
        user.topic_permissions[vhost, exchange] = permission
        self._catalog.put(("topic_permission", vhost, name, exchange), permission._asdict())
        self._revoked()

    def clear_topic_permissions(self, vhost: str, name: str, exchange: str | None = None) -> None:
        self._drop_topic_permissions(self.user(name), self.vhost(vhost).name, exchange)
        self._revoked()

    def policies(self, vhost: str, operator: bool) -> dict[str, Policy]:
        return self.vhost(vhost).operator_policies if operator else self.vhost(vhost).policies

    def set_policy(self, vhost: str, policy: Policy, operator: bool = False) -> None:
        self.set_policies(vhost, [(policy, operator)])

    def set_policies(self, vhost: str, changes: list[tuple[Policy, bool]]) -> None:
        """All at once, so that no queue is cut to a limit that the next of them overrides."""
        host = self.vhost(vhost)
        for policy, operator in changes:
            policy.check(operator)
        for policy, operator in changes:
            self.policies(vhost, operator)[policy.name] = policy
            self._catalog.put(_policy_key(vhost, policy.name, operator), dataclasses.asdict(policy))
        host.apply_all_policies()

    def clear_policy(self, vhost: str, name: str, operator: bool = False) -> None:
        if self.policies(vhost, operator).pop(name, None) is None:
            raise not_found(f"no policy '{name}' in vhost '{vhost}'")
        self._catalog.delete(_policy_key(vhost, name, operator))
        self.vhosts[vhost].apply_all_policies()

    def set_global_parameter(self, name: str, value: object) -> None:
        check_storable("value", value)
        self.global_parameters[name] = value
        self._catalog.put(("global_parameter", name), {"value": value})

    def clear_global_parameter(self, name: str) -> None:
        if name not in self.global_parameters:
            raise not_found(f"no global parameter '{name}'")
        del self.global_parameters[name]
        self._catalog.delete(("global_parameter", name))
