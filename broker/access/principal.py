"""On whose behalf something is done, and what they may do."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Literal, NamedTuple

from leveret.protocol.errors import AmqpError, Code

Right = Literal["configure", "write", "read"]


class Permission(NamedTuple):
    """Patterns for the names of queues and exchanges. An empty one allows nothing."""

    configure: str
    write: str
    read: str


class Principal:
    """Every operation has one: a user who has logged in, or the `OPERATOR`."""

    name: str
    tags: list[str]
    limits: dict[str, int]
    connections: int
    channels: int

    @abstractmethod
    def is_current(self, users: Mapping[str, "Principal"]) -> bool:
        """False once its user is deleted, even if another has taken the name."""

    @abstractmethod
    def may_enter(self, vhost: str) -> bool: ...

    @abstractmethod
    def check(self, right: Right, vhost: str, kind: str, name: str) -> None:
        """Raises AmqpError unless it has this right to the queue or exchange."""

    @abstractmethod
    def has_topic_rules(self, vhost: str, exchange: str | None = None) -> bool:
        """Whether `check_topic` can refuse at this exchange, or at any of the vhost's."""

    @abstractmethod
    def check_topic(self, right: Right, vhost: str, exchange: str, key: str) -> None: ...

    def is_same_user(self, other: "Principal | None") -> bool:
        """Whether both stand for one user, though they may come from different logins."""
        return other is self

    def listed_permissions(self) -> Mapping[str, Permission]:
        """By vhost, for showing. Only `check` decides."""
        return {}

    def rights_in(self, vhost: str) -> object:
        """A value that changes whenever the checks may give other answers in this vhost."""
        return None

    def credential(self) -> str:
        """A text that changes when the secret of its login does."""
        return ""

    def is_administrator(self) -> bool:
        return "administrator" in self.tags

    def may_sign_as(self, name: str) -> bool:
        """Consumers trust a message's `user_id`, because the broker has checked it."""
        return name == self.name or "impersonator" in self.tags


class _Operator(Principal):
    def __init__(self) -> None:
        self.name = ""
        self.tags = ["administrator"]
        self.limits = {}

    def is_current(self, users: Mapping[str, Principal]) -> bool:
        return True

    def may_enter(self, vhost: str) -> bool:
        return True

    def check(self, right: Right, vhost: str, kind: str, name: str) -> None:
        pass

    def has_topic_rules(self, vhost: str, exchange: str | None = None) -> bool:
        return False

    def check_topic(self, right: Right, vhost: str, exchange: str, key: str) -> None:
        pass

    def may_sign_as(self, name: str) -> bool:
        return True


class _Stranger(Principal):
    def __init__(self) -> None:
        self.name = "a stranger"
        self.tags = []

    def is_current(self, users: Mapping[str, Principal]) -> bool:
        return True

    def may_enter(self, vhost: str) -> bool:
        return False

    def check(self, right: Right, vhost: str, kind: str, name: str) -> None:
        raise AmqpError(Code.ACCESS_REFUSED, "log in first")

    def has_topic_rules(self, vhost: str, exchange: str | None = None) -> bool:
        return True

    def check_topic(self, right: Right, vhost: str, exchange: str, key: str) -> None:
        self.check(right, vhost, "exchange", exchange)

    def may_sign_as(self, name: str) -> bool:
        return False


class Joint(Principal):
    """Several principals behind one action, named after the first. It may do only what all may."""

    def __init__(self, first: Principal, *others: Principal) -> None:
        self.name = first.name
        self._all = (first, *others)

    def is_current(self, users: Mapping[str, Principal]) -> bool:
        return all(each.is_current(users) for each in self._all)

    def may_enter(self, vhost: str) -> bool:
        return all(each.may_enter(vhost) for each in self._all)

    def check(self, right: Right, vhost: str, kind: str, name: str) -> None:
        for each in self._all:
            each.check(right, vhost, kind, name)

    def has_topic_rules(self, vhost: str, exchange: str | None = None) -> bool:
        return any(each.has_topic_rules(vhost, exchange) for each in self._all)

    def check_topic(self, right: Right, vhost: str, exchange: str, key: str) -> None:
        for each in self._all:
            each.check_topic(right, vhost, exchange, key)

    def is_administrator(self) -> bool:
        return all(each.is_administrator() for each in self._all)

    def may_sign_as(self, name: str) -> bool:
        return all(each.may_sign_as(name) for each in self._all)


# Whoever runs the broker, through its control socket, its files or its process. It has every right.
OPERATOR: Principal = _Operator()
# Whoever has not logged in. It has no right.
STRANGER: Principal = _Stranger()
