"""On whose behalf something is done, and what they may do."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Literal

Right = Literal["configure", "write", "read"]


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

    def is_administrator(self) -> bool:
        return "administrator" in self.tags

    def may_sign_as(self, name: str) -> bool:
        """Consumers trust a message's `user_id`, because the broker has checked it."""
        return name == self.name or "impersonator" in self.tags


class _Operator(Principal):
    def __init__(self) -> None:
        self.name = ""
        self.tags = ["administrator", "impersonator"]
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


# Whoever runs the broker, through its control socket, its files or its process. It has every right.
OPERATOR: Principal = _Operator()
